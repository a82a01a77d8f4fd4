"""Rejects a stereo pair whose left and right are swapped. It reads only a few rows, so every pair can be checked."""

from functools import lru_cache, partial

import numpy as np

from xfeat_ros.depth.rectification import Rectification
from xfeat_ros.depth.row_search import MAX_DISPARITY, MIN_DISPARITY_PX, PATCH_RADIUS_PX, search_rows
from xfeat_ros.features.image import compute_patch_size
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.utils.arrays import Array, Double3D, Float2D
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import rescale_points
from xfeat_ros.utils.jit import kernel

# The strips of rows, as fractions of the height. The first two decide most pairs.
STRIP_ROWS = np.array([0.65, 0.35, 0.8, 0.5, 0.2, 0.9, 0.72, 0.57, 0.42, 0.27, 0.12, 0.85])
FIRST_STRIPS = 2
POINTS_PER_STRIP = 8
STRIP_PX = 2 * PATCH_RADIUS_PX + 1
NEAR_ZERO_PX = 1.5
MIN_SWAP_RATIO = 3  # of negative to positive disparities
MIN_MATCH_COUNT = 3


class SwapCheck:
    def __init__(self, camera: Camera) -> None:
        self._get_pixel_indices = lru_cache(1)(partial(_compute_strip_indices, camera))

    def check_pair(self, left: Array, right: Array, max_pixels: int) -> bool:
        """Return True if images as received have points in common. Raise `InputError` if they are clearly swapped."""
        left_indices, right_indices = self._get_pixel_indices(left.shape, right.shape, max_pixels)
        for strip_count in (FIRST_STRIPS, STRIP_ROWS.size):
            rows = slice(strip_count * STRIP_PX)
            strips = _normalise_ranges(
                np.array([left.take(left_indices[rows]), right.take(right_indices[rows])], float)
            )
            disparities = find_signed_disparities(strips[0], strips[1], _find_steepest_points(strips[0]))
            positive_count, negative_count = count_disparity_signs(disparities)
            if positive_count > negative_count:
                return True
        is_swapped = negative_count > MIN_SWAP_RATIO * (positive_count + MIN_MATCH_COUNT)
        if is_swapped and np.sum(disparities < MIN_DISPARITY_PX) > positive_count:
            raise InputError("points lie further right in the right image than in the left: left and right are swapped")
        return bool(np.count_nonzero(~np.isnan(disparities)) >= MIN_MATCH_COUNT)


def find_signed_disparities(left: Array, right: Array, points: Array) -> Array:
    """Return the disparities (N,) of `points` (N, 2) of a rectified `left` view, of either sign; NaN if not found."""
    matches = points.copy()
    max_disparity_px = int(MAX_DISPARITY * left.shape[1])
    search_rows(left, right, points, matches, -max_disparity_px, max_disparity_px)
    disparities: Array = points[:, 0] - matches[:, 0]
    return disparities


def count_disparity_signs(disparities: Array) -> tuple[int, int]:
    """Return the counts of the clearly positive and of the clearly negative `disparities` (N,)."""
    return disparities[disparities > NEAR_ZERO_PX].size, disparities[disparities < -NEAR_ZERO_PX].size


def _compute_strip_indices(
    camera: Camera, left_shape: tuple[int, ...], right_shape: tuple[int, ...], max_pixels: int
) -> list[Array]:
    """Return, for each image, the flat indices of the pixels of its stacked rectified strips. Colour gives green."""
    views = Rectification(
        camera, *(compute_patch_size(*shape[1::-1], max_pixels) for shape in (left_shape, right_shape))
    )
    width, height = views.pinhole.width, views.pinhole.height
    rows = np.add.outer(np.rint(STRIP_ROWS * height), np.arange(STRIP_PX) - PATCH_RADIUS_PX).ravel()
    points = np.stack(np.meshgrid(np.arange(width), rows), axis=2).reshape(-1, 2)
    indices = []
    sides = (views.left, camera, left_shape), (views.right, camera.get_right_calibration()[0], right_shape)
    for view, source_camera, shape in sides:
        size, channel_count = (shape[1], shape[0]), (*shape, 1)[2]
        pixels = np.nan_to_num(
            rescale_points(view.to_camera(points), (source_camera.width, source_camera.height), size)
        )
        x, y = np.clip(np.rint(pixels), 0, np.subtract(size, 1)).astype(np.intp).T
        indices.append(((y * size[0] + x) * channel_count + (channel_count > 1)).reshape(len(rows), width))
    return indices


@kernel
def _normalise_ranges(images: Double3D) -> Array:
    """Return each of `images` as float32 from 0 to 1."""
    normalised = np.empty(images.shape, np.float32)
    for k in range(len(images)):
        values, output = images[k].ravel(), normalised[k].ravel()
        minimum = maximum = values[0]
        for value in values:
            minimum, maximum = min(minimum, value), max(maximum, value)
        for i in range(len(values)):
            output[i] = (values[i] - minimum) / max(maximum - minimum, 1e-300)
    return normalised


@kernel
def _find_steepest_points(strips: Float2D) -> Array:
    """Return the point (N, 2) with the largest horizontal gradient in each section of each of the stacked `strips`."""
    section_px = (strips.shape[1] - 1) // POINTS_PER_STRIP
    points = np.empty((len(strips) // STRIP_PX * POINTS_PER_STRIP, 2), np.float32)
    for i in range(len(points)):
        top, left = i // POINTS_PER_STRIP * STRIP_PX, i % POINTS_PER_STRIP * section_px
        largest = -1.0
        for x in range(left, left + section_px):
            gradient = 0.0
            for y in range(top, top + STRIP_PX):
                gradient += strips[y, x + 1] - strips[y, x]
            if abs(gradient) > largest:
                largest = abs(gradient)
                points[i, 0], points[i, 1] = x, top + PATCH_RADIUS_PX
    return points
