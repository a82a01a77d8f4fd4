"""Locates a match within its 8x8 cell, by XFeat*'s MLP."""

import numpy as np

from xfeat_ros.features.network import Network
from xfeat_ros.features.points import Features
from xfeat_ros.utils.arrays import Array

# Measured for the authors' weights, on images against warped copies, and kept by our training. The authors' code takes
# the zero at bin 4, and a bin as one pixel.
ZERO_BINS = np.array([3.0, 2.9], np.float32)
PX_PER_BIN = 1.3
MIN_CONFIDENCE = 0.25  # the authors'


def locate_in_cells(
    keyframe: Features, sources: Array, features: Features, indices: Array, network: Network
) -> tuple[Array, Array]:
    """Return the offsets (M, 2) of the matches from the frame's cell centres, and whether (M,) the MLP is confident.

    One side may be sparse, as when the mode changes: its descriptors then take the other side's norms.
    """
    dense_sides = [(side.cells, rows) for side, rows in ((features, indices), (keyframe, sources)) if side.cells]
    norms = [cells.descriptor_norms[rows, None] for cells, rows in dense_sides]
    bins = network.compute_offsets(
        features.descriptors.take(indices, axis=0) * norms[0],
        keyframe.descriptors.take(sources, axis=0) * norms[-1],
    )
    cells, rows = dense_sides[0]
    offsets: Array = (bins[:, :2] - ZERO_BINS) * PX_PER_BIN * cells.pixel_sizes.take(rows, axis=0)
    return offsets, bins[:, 2] > MIN_CONFIDENCE
