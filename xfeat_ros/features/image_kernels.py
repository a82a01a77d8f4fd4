"""Kernels that read a grey image of uint8 or float32 directly, so that no full-size float copy is needed."""

import math
from typing import Any

import cv2
import numpy as np

from xfeat_ros.utils.arrays import Byte2D, Float2D
from xfeat_ros.utils.jit import kernel, subroutine

# Smoothing widens the convergence basin of patch alignment, and reduces the bias of bilinear interpolation.
SMOOTHING_SIGMA_PX = 0.8
SMOOTHING_WEIGHTS = tuple(cv2.getGaussianKernel(5, SMOOTHING_SIGMA_PX, cv2.CV_32F).ravel())
CORRELATION_ROW_STEP = 8


@subroutine
def apply_symmetric_filter(weights: tuple[Any, ...], a: float, b: float, c: float, d: float, e: float) -> float:
    """Return the sum of the consecutive values `a` to `e` times five symmetric `weights`."""
    total: float = weights[0] * (a + e) + weights[1] * (b + d) + weights[2] * c
    return total


@kernel
def standardise_image(grey: Byte2D | Float2D, gain: float, offset: float) -> Float2D:
    """Return `gain * grey + offset`."""
    standardised = np.empty(grey.shape, np.float32)
    for y in range(len(grey)):
        for x in range(grey.shape[1]):
            standardised[y, x] = np.float32(gain) * np.float32(grey[y, x]) + np.float32(offset)
    return standardised


@kernel
def smooth_image(grey: Byte2D | Float2D, gain: float, offset: float) -> Float2D:
    """Return `gain * grey + offset` under a 5x5 Gaussian blur, with the border reflected as in OpenCV."""
    height, width = grey.shape
    smooth, row = np.empty((height, width), np.float32), np.empty(width + 4, np.float32)
    ring_buffer = np.zeros((5, width), np.float32)  # the latest five rows, blurred along the row
    for y in range(height + 4):  # of the padded image
        pixels = grey[height - 1 - abs(height - 1 - abs(y - 2))]
        for x in range(width):
            row[x + 2] = np.float32(gain) * np.float32(pixels[x]) + np.float32(offset)
        for k in range(1, 3):
            row[2 - k], row[width + 1 + k] = row[2 + k], row[width + 1 - k]
        first, second, third = ring_buffer[(y + 1) % 5], ring_buffer[(y + 2) % 5], ring_buffer[(y + 3) % 5]
        fourth, newest = ring_buffer[(y + 4) % 5], ring_buffer[y % 5]
        output = smooth[max(0, y - 4)]  # Row 0 is overwritten until the ring buffer is full.
        for x in range(width):
            fifth = apply_symmetric_filter(SMOOTHING_WEIGHTS, row[x], row[x + 1], row[x + 2], row[x + 3], row[x + 4])
            output[x] = apply_symmetric_filter(SMOOTHING_WEIGHTS, first[x], second[x], third[x], fourth[x], fifth)
            newest[x] = fifth
    return smooth


@kernel
def measure_neighbour_correlation(grey: Byte2D | Float2D, gain: float, offset: float) -> float:
    """Return the correlation of horizontally adjacent values of `gain * grey + offset`; 0 if they are all zero."""
    scale, shift = np.float32(gain), np.float32(offset)
    product_sum = square_sum = np.float32(0)
    for y in range(0, len(grey), CORRELATION_ROW_STEP):
        row = grey[y]
        for x in range(len(row) - 1):
            value = scale * np.float32(row[x]) + shift
            product_sum += value * (scale * np.float32(row[x + 1]) + shift)
            square_sum += value * value
    return float(product_sum / square_sum) if square_sum > 0 else 0.0


@kernel
def measure_detail(grey: Byte2D | Float2D, block_px: int, width: int, height: int) -> float:
    """Return the RMS mixed second difference of the block means in the top-left `width` by `height` of `grey`.

    Stripes and linear gradients cancel in it.
    """
    rows, columns = height // block_px, width // block_px
    block_sums, column_sums = np.zeros((rows, columns)), np.empty(width, np.float32)
    for row in range(rows):
        column_sums[:] = 0
        for y in range(row * block_px, (row + 1) * block_px):
            pixels = grey[y]
            for x in range(width):
                column_sums[x] += np.float32(pixels[x])
        for column in range(columns):
            for x in range(column * block_px, (column + 1) * block_px):
                block_sums[row, column] += column_sums[x]
    square_sum = 0.0
    for row in range(rows - 1):
        upper, lower = block_sums[row], block_sums[row + 1]
        for column in range(columns - 1):
            square_sum += (upper[column] - upper[column + 1] - lower[column] + lower[column + 1]) ** 2
    return math.sqrt(square_sum / ((rows - 1) * (columns - 1))) / (2 * block_px**2)
