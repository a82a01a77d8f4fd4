"""Semi-dense extraction (XFeat*): the most reliable of the network's 8x8 cells."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from xfeat_ros.features.image import WorkingImage, scale_network_size
from xfeat_ros.features.network import Network
from xfeat_ros.features.points import Cells, Features
from xfeat_ros.features.sampling import compute_inverse_norm
from xfeat_ros.features.sparse import find_allowed_indices
from xfeat_ros.utils.arrays import Array, Float1D, Float2D
from xfeat_ros.utils.images import rescale_points
from xfeat_ros.utils.jit import kernel

CELL_PX = 8
Scales = tuple[tuple[float, float], ...]  # (zoom, fraction of the cell count) for each scale
ONE_SCALE = ((1.0, 1.0),)
TWO_SCALES = ((0.6, 0.2), (1.3, 0.8))  # the paper's
# For recovery: the full scale, whose maps are already computed, and a smaller one, in case the camera moved closer.
RECOVERY_SCALES = ((1.0, 0.7), (0.6, 0.3))


def extract_cells(network: Network, image: WorkingImage, count: int, scales: Scales, mask: Array | None) -> Features:
    """Return at most `count` cells of `image` from `scales`, outside the zeros of `mask`, by descending reliability."""
    parts = [_select_best_cells(network, image, zoom, int(fraction * count), mask) for zoom, fraction in scales]
    if len(parts) == 1:
        return _build_features(*parts[0])
    columns = [np.concatenate(column_parts) for column_parts in zip(*parts, strict=True)]
    order = np.argsort(-columns[0], kind="stable")
    return _build_features(*(column.take(order, axis=0) for column in columns))


def describe_cells(network: Network, image: WorkingImage, features: Features) -> Features:
    """Return the semi-dense `features` of `image` with the descriptors of `network`, each at its own scale."""
    cells = features.cells
    descriptors = np.empty_like(features.descriptors)
    assert cells is not None
    sizes = np.rint(np.divide(image.size, cells.pixel_sizes)).astype(int)
    centres = (cells.centres + 0.5) / cells.pixel_sizes - 0.5
    for width, height in set(map(tuple, sizes.tolist())):
        at_scale = (sizes == (width, height)).all(axis=1)
        maps = network.compute_cell_maps(network.compute_input(image, (width, height)))
        descriptors[at_scale] = maps.compute_cell_descriptors(centres[at_scale])
    descriptors, norms = _normalise_descriptors(descriptors)
    return replace(features, descriptors=descriptors, cells=replace(cells, descriptor_norms=norms))


def _build_features(scores: Array, centres: Array, pixel_sizes: Array, descriptors: Array, norms: Array) -> Features:
    return Features(centres.copy(), scores, descriptors, Cells(centres, pixel_sizes, norms))


def _select_best_cells(
    network: Network, image: WorkingImage, zoom: float, count: int, mask: Array | None
) -> list[Array]:
    """Return the arguments of `_build_features` for the `count` most reliable cells at `zoom`, best first."""
    size = scale_network_size(image.network_size, zoom)
    maps = network.compute_cell_maps(network.compute_input(image, size))
    centres = _list_cell_centres(size[1] // CELL_PX, size[0] // CELL_PX)
    scores = maps.reliability.ravel()
    indices = find_allowed_indices(centres, size, mask)
    indices = indices.take(np.argsort(-scores.take(indices))[:count])
    centres = centres.take(indices, axis=0)
    return [
        scores.take(indices),
        rescale_points(centres, size, image.size),
        np.divide([image.size], size, dtype=np.float32).repeat(len(indices), axis=0),
        *_normalise_descriptors(maps.compute_cell_descriptors(centres)),
    ]


@lru_cache(8)
def _list_cell_centres(rows: int, columns: int) -> Array:
    """Return the centres (rows * columns, 2) of the cells in row-major order, in pixels of the network's input."""
    cells = np.mgrid[:rows, :columns][::-1].reshape(2, -1).T
    return np.ascontiguousarray(CELL_PX * cells + (CELL_PX - 1) / 2, np.float32)


@kernel
def _normalise_descriptors(descriptors: Float2D) -> tuple[Float2D, Float1D]:
    """Scale `descriptors` (N, C) to unit length in place. Return them, and their original norms (N,)."""
    norms = np.empty(len(descriptors), np.float32)
    for i in range(len(descriptors)):
        factor = np.float32(compute_inverse_norm(descriptors[i]))
        norms[i] = 1 / factor
        for k in range(descriptors.shape[1]):
            descriptors[i, k] *= factor
    return descriptors, norms
