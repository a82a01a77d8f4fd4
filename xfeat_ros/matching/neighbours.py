"""Uses the matches around each match to confirm it, and to estimate the local deformation of the image."""

import math

import cv2
import numpy as np

from xfeat_ros.utils.arrays import Array, Double2D, Float2D
from xfeat_ros.utils.jit import kernel
from xfeat_ros.utils.selection import sort_by_key

NEIGHBOUR_COUNT = 24  # of each match, if the matches were distributed uniformly
MIN_SUPPORT = 2
# A neighbour supports a match if its displacement agrees, within keypoint noise plus a fraction of their distance.
TOLERANCE_PX = 3.0
TOLERANCE_PER_PX = 0.3
PRIOR_PX = 50.0  # The global warp has the weight of one neighbour at this distance.
RANSAC_TOLERANCE = 0.03  # of the image's mean side; large, as parallax is not modelled


def fit_local_warps(
    keyframe_points: Array, points: Array, size: tuple[int, int], is_guided: bool
) -> tuple[Array, Array]:
    """Return the indices (K,) of the matches that their neighbours support, and their warps (K, 2, 2).

    They are ordered by image row, which patch alignment reads fastest. A warp maps offsets in the image of `size` to
    offsets in the keyframe. A guided search bounds the error of its outliers, so its global warp needs no RANSAC.
    """
    count, area = points.shape[0], size[0] * size[1]
    global_warp = None
    if count > MIN_SUPPORT and is_guided:
        global_warp = _fit_global_warp(points, keyframe_points)
    elif count > MIN_SUPPORT:
        global_warp, _ = cv2.estimateAffine2D(
            points, keyframe_points, ransacReprojThreshold=RANSAC_TOLERANCE * area**0.5, maxIters=300, refineIters=1
        )
    if global_warp is None:
        return np.empty(0, np.int64), np.empty((0, 2, 2), np.float32)
    return _fit_warps(
        points, keyframe_points, global_warp, (NEIGHBOUR_COUNT * area / (math.pi * count)) ** 0.5, size[1]
    )


@kernel
def _fit_global_warp(source: Float2D, target: Float2D) -> Array:
    """Return the linear part (2, 2) of the least-squares affine map, regularised towards the identity."""
    sums = np.zeros((5, 5))
    for i in range(len(source)):
        terms = np.float32(1), source[i, 0], source[i, 1], target[i, 0] - source[i, 0], target[i, 1] - source[i, 1]
        for a in range(3):
            for b in range(5):
                sums[a, b] += terms[a] * terms[b]
    for a in range(1, 3):
        for b in range(1, 5):
            sums[a, b] += PRIOR_PX**2 * (a == b) - sums[0, a] * sums[0, b] / len(source)
    xx, xy, yy = sums[1, 1], sums[1, 2], sums[2, 2]
    warp = np.empty((2, 2))
    for row in range(2):
        warp[row, 0] = (row == 0) + (sums[1, 3 + row] * yy - sums[2, 3 + row] * xy) / (xx * yy - xy * xy)
        warp[row, 1] = (row == 1) + (sums[2, 3 + row] * xx - sums[1, 3 + row] * xy) / (xx * yy - xy * xy)
    return warp


@kernel
def _fit_warps(source: Float2D, target: Float2D, warp: Double2D, radius_px: float, height: int) -> tuple[Array, Array]:
    """Return the result of `fit_local_warps`, by ridge regression of the residuals of the global `warp` (2, :)."""
    count, radius = len(source), np.float32(radius_px)
    pixel_rows = np.empty(count, np.int64)
    for i in range(count):
        pixel_rows[i] = min(max(int(source[i, 1]), 0), height - 1)
    order, starts = sort_by_key(pixel_rows, height)
    coordinates = np.empty((4, count), np.float32)
    xs, ys, us, vs = coordinates[0], coordinates[1], coordinates[2], coordinates[3]
    for rank, i in enumerate(order):
        xs[rank], ys[rank] = source[i, 0], source[i, 1]
        us[rank] = target[i, 0] - warp[0, 0] * source[i, 0] - warp[0, 1] * source[i, 1]
        vs[rank] = target[i, 1] - warp[1, 0] * source[i, 0] - warp[1, 1] * source[i, 1]
    supported, warps = np.empty(count, np.int64), np.empty((count, 2, 2), np.float32)
    supported_count = 0
    for rank, i in enumerate(order):
        x, y, u, v = xs[rank], ys[rank], us[rank], vs[rank]
        start = starts[max(0, pixel_rows[i] - int(radius) - 1)]
        stop = starts[min(height, pixel_rows[i] + int(radius) + 2)]
        support = xx = xy = yy = ux = uy = vx = vy = np.float32(0)
        for j in range(np.uint64(start), np.uint64(stop)):  # Without a branch, so that it uses SIMD.
            dx, dy, du, dv = xs[j] - x, ys[j] - y, us[j] - u, vs[j] - v
            distance = np.sqrt(dx * dx + dy * dy)
            tolerance = np.float32(TOLERANCE_PX) + np.float32(TOLERANCE_PER_PX) * distance
            weight = np.float32((distance < radius) & (du * du + dv * dv < tolerance * tolerance))
            dx, dy = weight * dx, weight * dy
            support, xx, xy, yy = support + weight, xx + dx * dx, xy + dx * dy, yy + dy * dy
            ux, uy, vx, vy = ux + du * dx, uy + du * dy, vx + dv * dx, vy + dv * dy
        a, c = xx + PRIOR_PX**2, yy + PRIOR_PX**2
        for row, (along_x, along_y) in enumerate(((ux, uy), (vx, vy))):
            warps[supported_count, row, 0] = warp[row, 0] + (along_x * c - along_y * xy) / (a * c - xy * xy)
            warps[supported_count, row, 1] = warp[row, 1] + (along_y * a - along_x * xy) / (a * c - xy * xy)
        supported[supported_count] = i
        supported_count += bool(support > MIN_SUPPORT)  # It includes the match itself.
    return supported[:supported_count], warps[:supported_count]
