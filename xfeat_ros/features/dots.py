"""Detects and removes the dots of an infrared projector. They move with the camera, so they would hide its motion."""

import cv2
import numpy as np

from xfeat_ros.utils.arrays import Array, Byte2D, Float2D
from xfeat_ros.utils.jit import kernel

DOT_RADIUS_PX = 3
# An image has dots if, in most of a grid of small windows, bright spots have far more energy than dark ones.
WINDOW_GRID = 4
WINDOW_PX = 28
MIN_ENERGY_RATIO = 4.0
# As fractions of a dot's amplitude:
DOT_THRESHOLD = 0.2  # Pixels that exceed the background by more than this are inpainted.
MIN_CONTRAST = 0.015  # Lower contrast than this may be a residue of the dots.
FILL_SIGMA_PX = 1.5
DETAIL_PX = 13


@kernel
def has_dots(values: Byte2D | Float2D) -> bool:
    """Return True if bright spots dominate dark spots in most sampled windows of the grey image `values`.

    A spot differs from its neighbours along all of four directions, unlike an edge or a line.
    """
    (height, width), r, d, dotted_count = values.shape, DOT_RADIUS_PX, DOT_RADIUS_PX - 1, 0
    if min(height, width) < WINDOW_GRID * (WINDOW_PX + 2 * r):
        return False
    side = WINDOW_PX + 2 * r
    patch = np.empty((side, side), np.float32)
    for window in range(WINDOW_GRID**2):
        top = (2 * (window // WINDOW_GRID) + 1) * height // (2 * WINDOW_GRID) - WINDOW_PX // 2
        left = (2 * (window % WINDOW_GRID) + 1) * width // (2 * WINDOW_GRID) - WINDOW_PX // 2
        for y in range(side):  # The next loop uses SIMD on this copy, where no index can be negative.
            for x in range(side):
                patch[y, x] = values[np.uint64(top - r + y), np.uint64(left - r + x)]
        bright = dark = zero = np.float32(0)
        for y in range(r, r + WINDOW_PX, 2):
            for x in range(r, r + WINDOW_PX):
                along_x, along_y = patch[y, x - r] + patch[y, x + r], patch[y - r, x] + patch[y + r, x]
                down, up = patch[y - d, x - d] + patch[y + d, x + d], patch[y + d, x - d] + patch[y - d, x + d]
                middle = (patch[y, x - 1] + patch[y, x + 1] + patch[y - 1, x] + patch[y + 1, x]) * np.float32(0.5)
                bright += max(zero, middle - max(along_x, along_y, down, up)) ** 2
                dark += max(zero, min(along_x, along_y, down, up) - middle) ** 2
        dotted_count += bool(bright > MIN_ENERGY_RATIO * dark)
    return 2 * dotted_count > WINDOW_GRID**2


def remove_dots(values: Array) -> tuple[Array, Array]:
    """Return (`values` with the dots inpainted, a uint8 mask that is zero where no texture remains), both (H, W)."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * DOT_RADIUS_PX + 1,) * 2)
    top_hat = cv2.morphologyEx(values, cv2.MORPH_TOPHAT, disc)
    dot_amplitude = float(np.percentile(top_hat[::5, ::5], 99))
    is_dot = cv2.dilate((top_hat > DOT_THRESHOLD * dot_amplitude).view(np.uint8), np.ones((3, 3), np.uint8))
    weights = 1 - is_dot.astype(np.float32)
    inpainted = _blur_with_tail(values * weights) / (_blur_with_tail(weights) + np.float32(1e-9))
    detail = inpainted - cv2.blur(inpainted, (DETAIL_PX, DETAIL_PX))
    return inpainted, (cv2.blur(detail * detail, (DETAIL_PX, DETAIL_PX)) > (MIN_CONTRAST * dot_amplitude) ** 2).view(
        np.uint8
    )


def _blur_with_tail(values: Array) -> Array:
    """Return a Gaussian blur of `values` plus a weak, wide box blur, whose support covers clusters of dots."""
    wide = cv2.blur(values, (2 * DETAIL_PX - 1,) * 2)
    return cv2.scaleAdd(wide, 0.02, cv2.GaussianBlur(values, (0, 0), FILL_SIGMA_PX))
