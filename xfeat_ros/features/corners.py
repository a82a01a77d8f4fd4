"""The keypoint head of tiny and small, for inference. `networks.corner_head` defines it, and trains its filters.

As a graph it needs eight channels at half resolution, and takes a quarter of the network's time. These kernels keep a
few rows in the CPU cache, and are three times faster.
"""

import cv2
import numpy as np

from xfeat_ros.features.image_kernels import apply_symmetric_filter
from xfeat_ros.utils.arrays import Array, Float2D, Float3D
from xfeat_ros.utils.jit import kernel, subroutine

STRIDE_PX = 2  # of the map of probabilities
FILTER_SIZE = 5  # in pixels of the halved image, as is the sigma
WINDOW_SIGMA = 1.0
HARRIS_K = -0.001  # Negative, so that edges give weak ridges: keypoints for scenes that lack corners.
# The gradient, in standard deviations of the image per pixel, at which a corner has a probability of 0.5.
HALF_PROBABILITY_GRADIENT = 0.05
MIN_RESPONSE = 1e-14

FILTER_RADIUS = FILTER_SIZE // 2
WINDOW = tuple(cv2.getGaussianKernel(FILTER_SIZE, WINDOW_SIGMA, cv2.CV_32F).ravel())


def compute_odd_filters(filters: Array) -> Array:
    """Return the odd parts (P, 2, 25) of the head's pairs of gradient `filters` (P, 2, 5, 5), scaled for averaging."""
    taps = filters.reshape(len(filters), 2, FILTER_SIZE**2).astype(np.float32)
    odd_filters: Array = (taps - taps[:, :, ::-1]) / np.float32(2 * np.sqrt(len(filters)))
    return odd_filters


@subroutine
def _filter_row(rows: Array, filter_x: Array, filter_y: Array, gradients_x: Array, gradients_y: Array) -> None:
    """Fill `gradients_x` and `gradients_y` (W,) for the middle one of the first five padded `rows`.

    `filter_x` and `filter_y` (25,) are odd filters, so only their first 12 taps are read.
    """
    last = FILTER_SIZE - 1
    for x in range(len(gradients_x)):
        gradient_x = gradient_y = np.float32(0)
        for tap in range(FILTER_SIZE**2 // 2):
            v, u = tap // FILTER_SIZE, tap % FILTER_SIZE
            difference = rows[v, np.uint64(x + u)] - rows[last - v, np.uint64(x + last - u)]
            gradient_x, gradient_y = gradient_x + filter_x[tap] * difference, gradient_y + filter_y[tap] * difference
        gradients_x[x], gradients_y[x] = gradient_x, gradient_y


@subroutine
def _add_products(first: Array, second: Array, sums: Array) -> None:
    for x in range(len(first)):
        sums[x] += first[x] * second[x]


@kernel
def compute_corner_probabilities(halved: Float2D, odd_filters: Float3D) -> Float2D:
    """Return the keypoint probabilities (H, W), from the Harris response of the standardised, `halved` image (H, W)."""
    height, width = halved.shape
    probabilities = np.empty((height, width), np.float32)
    padded_width = width + 2 * FILTER_RADIUS
    # Two ring buffers of five zero-padded rows: the image, and its gradient products xx, xy and yy side by side.
    # `pixels` holds each row twice, so that the latest five are always consecutive.
    pixels = np.zeros((2 * FILTER_SIZE, padded_width), np.float32)
    products, blurred = np.zeros((FILTER_SIZE, 3 * padded_width), np.float32), np.empty(3 * padded_width, np.float32)
    gradients_x, gradients_y = np.empty(width, np.float32), np.empty(width, np.float32)
    for y in range(height + 2 * FILTER_RADIUS):  # `y` is the newest row of `pixels`; each stage lags by two rows.
        newest = y % FILTER_SIZE
        for x in range(width):
            value = halved[y, x] if y < height else np.float32(0)
            pixels[newest, x + FILTER_RADIUS] = pixels[newest + FILTER_SIZE, x + FILTER_RADIUS] = value
        fifth = products[newest]
        for x in range(len(fifth)):
            fifth[x] = 0
        for pair in range(len(odd_filters) if FILTER_RADIUS <= y < height + FILTER_RADIUS else 0):
            _filter_row(pixels[newest + 1 :], odd_filters[pair, 0], odd_filters[pair, 1], gradients_x, gradients_y)
            _add_products(gradients_x, gradients_x, fifth[FILTER_RADIUS:])
            _add_products(gradients_x, gradients_y, fifth[padded_width + FILTER_RADIUS :])
            _add_products(gradients_y, gradients_y, fifth[2 * padded_width + FILTER_RADIUS :])
        if y < 2 * FILTER_RADIUS:
            continue
        first, second = products[(y + 1) % FILTER_SIZE], products[(y + 2) % FILTER_SIZE]
        third, fourth = products[(y + 3) % FILTER_SIZE], products[(y + 4) % FILTER_SIZE]
        for x in range(len(blurred)):
            blurred[x] = apply_symmetric_filter(WINDOW, first[x], second[x], third[x], fourth[x], fifth[x])
        xx, xy, yy = blurred, blurred[padded_width:], blurred[2 * padded_width :]
        for x in range(width):
            a = apply_symmetric_filter(WINDOW, xx[x], xx[x + 1], xx[x + 2], xx[x + 3], xx[x + 4])
            b = apply_symmetric_filter(WINDOW, xy[x], xy[x + 1], xy[x + 2], xy[x + 3], xy[x + 4])
            c = apply_symmetric_filter(WINDOW, yy[x], yy[x + 1], yy[x + 2], yy[x + 3], yy[x + 4])
            response = a * c - b * b - np.float32(HARRIS_K) * (a + c) * (a + c)
            gradient = np.sqrt(np.sqrt(max(response, np.float32(MIN_RESPONSE))))
            probabilities[y - 2 * FILTER_RADIUS, x] = gradient / (gradient + np.float32(HALF_PROBABILITY_GRADIENT))
    return probabilities
