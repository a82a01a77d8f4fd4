"""Scores a network by matching warped pairs of held-out images, with the tracker's own extraction."""

from collections.abc import Sequence

import cv2
import numpy as np

from xfeat_ros.features.image import prepare_image
from xfeat_ros.features.network import Network
from xfeat_ros.features.points import Features
from xfeat_ros.features.semi_dense import ONE_SCALE, extract_cells
from xfeat_ros.features.sparse import extract_keypoints
from xfeat_ros.matching.cells import locate_in_cells
from xfeat_ros.matching.nearest import find_mutual_nearest
from xfeat_ros.training.augmentation import create_view_pair, degrade_views
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.workers import Workers

# About the tracker's density of features.
KEYPOINT_COUNT = 256
CELL_COUNT = 1024
TOLERANCE_PX = 3.0


def score_network(network: Network, source_images: Sequence[Array]) -> dict[str, float]:
    """Return the mean count of correct matches per pair of views of `source_images`, for each of three conditions.

    A mutual nearest neighbour is correct if it is within `TOLERANCE_PX` of the ground truth, before patch alignment.
    """
    counts: dict[str, list[int]] = {"sparse": [], "sparse, degraded": [], "semi-dense": []}
    workers = Workers(1)
    for index, source_image in enumerate(source_images):
        random = np.random.default_rng(index)
        pair = create_view_pair(source_image, random)
        clean, degraded = (
            [prepare_image(view, view.size) for view in views]
            for views in (pair.views, degrade_views(pair.views, random))
        )
        features = (
            [extract_keypoints(network, image, KEYPOINT_COUNT, None, workers) for image in clean],
            [extract_keypoints(network, image, KEYPOINT_COUNT, None, workers) for image in degraded],
            [extract_cells(network, image, CELL_COUNT, ONE_SCALE, None) for image in clean],
        )
        for name, (first, second) in zip(counts, features, strict=True):
            counts[name].append(_count_correct_matches(first, second, pair.first_from_second, network, workers))
    return {name: float(np.mean(values)) for name, values in counts.items()}


def _count_correct_matches(
    first: Features, second: Features, first_from_second: Array, network: Network, workers: Workers
) -> int:
    first_indices, second_indices, _ = find_mutual_nearest(first.descriptors, second.descriptors, workers)
    if not len(first_indices):
        return 0
    points = second.keypoints[second_indices]
    if second.cells:
        points += locate_in_cells(first, first_indices, second, second_indices, network)[0]
    errors_px = cv2.perspectiveTransform(points[None], first_from_second)[0] - first.keypoints[first_indices]
    return int(np.count_nonzero(np.linalg.norm(errors_px, axis=1) < TOLERANCE_PX))
