"""Separates the static scene from moving objects, by each keypoint's history.

A keypoint's static count is the number of consecutive frames in which it was an inlier, and passes from keyframe to
keyframe with its track. It is zero if nothing is known, and `MOVING` for a point on a moving object.
"""

import math

import numpy as np

from xfeat_ros.estimation.correspondences import MOVING
from xfeat_ros.mapping.tables import KeypointTable
from xfeat_ros.matching.alignment import CORNER, UNALIGNED
from xfeat_ros.utils.arrays import Array, Bool1D, Byte1D, Double1D, Float2D, Int1D
from xfeat_ros.utils.jit import kernel
from xfeat_ros.utils.tiles import TILE_COUNT

MAX_STATIC_COUNT = 20  # A point that has been static for this many frames has the full weight.
MIN_MOTION_PX = 4.0  # Less may be an error of the calibration, or of the pose.
MIN_MOVING_COUNT = 3  # in one tile


@kernel
def update_static_counts(
    keyframe_keypoints: KeypointTable,
    points: Float2D,
    size: tuple[int, int],
    keyframe_indices: Int1D,
    indices: Int1D,
    qualities: Byte1D,
    inliers: Bool1D,
    errors_px: Double1D,
) -> Array:
    """Update the static counts of `keyframe_keypoints` with M matches, and return those (N,) of the frame's `points`.

    A wrong match is seldom confirmed by a corner's patch. So an object moves in a tile of the image where confirmed
    matches with large errors outnumber the confirmed inliers. All of that tile's new points are marked.
    """
    tile_px = math.sqrt(size[0] * size[1] / TILE_COUNT)
    column_count, row_count = int(size[0] / tile_px) + 1, int(size[1] / tile_px) + 1
    tiles = np.empty(len(points), np.int64)
    for j in range(len(points)):
        tiles[j] = min(int(points[j, 1] / tile_px), row_count - 1) * column_count
        tiles[j] += min(int(points[j, 0] / tile_px), column_count - 1)
    inlier_counts = np.zeros(row_count * column_count, np.int64)
    outlier_counts = np.zeros(row_count * column_count, np.int64)
    for i in range(len(indices)):
        if qualities[i] == CORNER:
            inlier_counts[tiles[indices[i]]] += inliers[i]
            outlier_counts[tiles[indices[i]]] += errors_px[i] > MIN_MOTION_PX
    static_counts = np.empty(len(points), np.int64)
    for j in range(len(points)):
        static_counts[j] = MOVING * (outlier_counts[tiles[j]] >= max(MIN_MOVING_COUNT, inlier_counts[tiles[j]] + 1))
    for i in range(len(indices)):
        keypoint = keyframe_keypoints[keyframe_indices[i]]
        if inliers[i]:
            keypoint.static_count = min(keypoint.static_count + 1, MAX_STATIC_COUNT)
            keypoint.is_aligned = qualities[i] != UNALIGNED
        else:
            keypoint.static_count = min(keypoint.static_count, static_counts[indices[i]])
        static_counts[indices[i]] = keypoint.static_count
    return static_counts
