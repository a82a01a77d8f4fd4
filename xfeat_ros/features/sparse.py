"""Sparse extraction: the peaks of the keypoint map, distributed over the image, each with its descriptor."""

from dataclasses import replace

import numpy as np

from xfeat_ros.features.image import WorkingImage
from xfeat_ros.features.network import CellMaps, Network
from xfeat_ros.features.peaks import find_corner_candidates, find_peaks, score_corner_candidates
from xfeat_ros.features.points import Features
from xfeat_ros.features.pyramid import PyramidMaps
from xfeat_ros.utils.arrays import Array, Float2D, Int1D
from xfeat_ros.utils.images import get_image_size, rescale_points
from xfeat_ros.utils.jit import kernel
from xfeat_ros.utils.tiles import select_uniformly
from xfeat_ros.utils.workers import Workers

BORDER_PX = 5  # Within this margin no patch fits, and black border lines that move with the camera are common.


def extract_keypoints(
    network: Network, image: WorkingImage, max_keypoints: int, mask: Array | None, workers: Workers
) -> Features:
    """Run `network` on `image`, and return its best `max_keypoints` keypoints outside the zeros of `mask`."""
    size = image.network_size
    network_input = network.compute_input(image, size)
    maps: CellMaps | PyramidMaps
    if network.corner_filters is None:
        maps = network.compute_sparse_maps(network_input)
        assert isinstance(maps, CellMaps) and maps.probabilities is not None
        points, scores = find_peaks(maps.probabilities, maps.reliability)
    else:
        # The image is smoothed here because this thread finishes before the network does.
        outputs = workers.run_concurrently(
            lambda: (find_corner_candidates(network.compute_corner_probabilities(network_input)), image.smooth),
            lambda: network.compute_sparse_maps(network_input),
        )
        ((points, strengths), _), maps = outputs
        scores = score_corner_candidates(points, strengths, maps.reliability)
    allowed = find_allowed_indices(points, size, mask)
    selected = allowed[select_uniformly(points.take(allowed, axis=0), scores[allowed], max_keypoints)]
    points = points.take(selected, axis=0)
    return Features(rescale_points(points, size, image.size), scores[selected], maps.sample_descriptors(points))


def describe_keypoints(network: Network, image: WorkingImage, features: Features) -> Features:
    """Return the sparse `features` of `image` with the descriptors of `network`."""
    maps = network.compute_sparse_maps(network.compute_input(image, image.network_size))
    points = rescale_points(features.keypoints, image.size, image.network_size)
    return replace(features, descriptors=maps.sample_descriptors(points))


def find_allowed_indices(points: Array, size: tuple[int, int], mask: Array | None) -> Array:
    """Return indices of `points` (N, 2) that lie off the border of an image of `size`, and off the zeros of `mask`."""
    indices = _find_interior_indices(points, *size)
    if mask is not None:
        columns, rows = np.rint(rescale_points(points[indices], size, get_image_size(mask))).astype(int).T
        indices = indices[mask[rows, columns] != 0]
    return indices


@kernel
def _find_interior_indices(points: Float2D, width: int, height: int) -> Int1D:
    indices, count = np.empty(len(points), np.int64), 0
    for i in range(len(points)):
        indices[count] = i
        count += BORDER_PX <= points[i, 0] < width - BORDER_PX and BORDER_PX <= points[i, 1] < height - BORDER_PX
    return indices[:count]
