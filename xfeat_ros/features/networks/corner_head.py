"""The keypoint head of tiny and small: a Harris detector whose filters are learned.

XFeat's head selects one keypoint per 8x8 cell, so its output changes as the scene moves across the cell borders. This
head is translation-equivariant, so its keypoints are far more repeatable between frames.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from xfeat_ros.features.corners import FILTER_SIZE, HALF_PROBABILITY_GRADIENT, HARRIS_K, MIN_RESPONSE, WINDOW_SIGMA

DIRECTION_COUNT = 4
SIMD_LANE_COUNT = 8  # A convolution is fastest when its output channels fill a SIMD register, even if with zeros.


class CornerHead(nn.Module):
    """Maps images (B, 1, H, W) to the probability (B, 1, H/2, W/2) of a keypoint."""

    def __init__(self, initial_sigmas: tuple[float, ...]) -> None:
        """There is one pair of gradient filters for each of `initial_sigmas`, in pixels of the halved image."""
        super().__init__()
        self.filters = nn.Parameter(torch.stack([create_gradient_filters(sigma) for sigma in initial_sigmas]))

    def forward(self, image: Tensor) -> Tensor:
        return compute_corner_probabilities(image, self.filters)


def create_gradient_filters(sigma: float) -> Tensor:
    """Return the x and y derivative filters (2, 5, 5) of a Gaussian with the standard deviation `sigma`."""
    along_x = torch.outer(_create_gaussian_kernel(sigma), _create_gaussian_kernel(sigma) * _create_tap_offsets())
    along_x = along_x / (2 * along_x * _create_tap_offsets()).sum()
    return torch.stack([along_x, along_x.T])


def compute_corner_probabilities(image: Tensor, filters: Tensor) -> Tensor:
    """Return the keypoint probabilities (B, 1, H/2, W/2) of `image` (B, 1, H, W).

    They come from the structure tensor, averaged over the pairs of gradient `filters` (P, 2, 5, 5).

    That tensor is [[t + a, b], [b, t - a]], and the mean square of the gradient in the direction d is
    t + a cos 2d + b sin 2d. So squares in four directions give t, a and b, and Harris's response, the determinant less
    k times the squared trace, is (1 - 4k) t² - a² - b². Every step is a convolution or a square, which run fastest.
    """
    angles = torch.arange(DIRECTION_COUNT).to(filters) * math.pi / DIRECTION_COUNT
    filters = (filters - filters.flip(2, 3)) / 2  # Odd filters ignore the brightness, and do not shift the image.
    steered = filters[:, :1] * angles.cos()[:, None, None] + filters[:, 1:] * angles.sin()[:, None, None]
    channel_count = len(filters) * DIRECTION_COUNT
    window = _create_gaussian_kernel(WINDOW_SIGMA).to(filters).expand(channel_count, 1, 1, -1)
    harmonics = torch.stack([torch.ones_like(angles), 2 * (2 * angles).cos(), 2 * (2 * angles).sin()])
    harmonics = functional.pad(harmonics.repeat(1, len(filters)) / channel_count, (0, 0, 0, SIMD_LANE_COUNT - 3))
    signs = filters.new_tensor([1 - 4 * HARRIS_K, -1, -1, *[0] * (SIMD_LANE_COUNT - 3)])

    radius = FILTER_SIZE // 2
    squares = functional.conv2d(halve_resolution(image), steered.flatten(0, 1)[:, None], padding=radius) ** 2
    squares = functional.conv2d(squares, window, padding=(0, radius), groups=channel_count)
    squares = functional.conv2d(squares, window.transpose(2, 3), padding=(radius, 0), groups=channel_count)
    terms = functional.conv2d(squares, harmonics[:, :, None, None]) ** 2
    gradient = (terms.permute(0, 2, 3, 1) @ signs).clamp(min=MIN_RESPONSE).sqrt().sqrt()[:, None]
    return gradient / (gradient + HALF_PROBABILITY_GRADIENT)


def halve_resolution(image: Tensor) -> Tensor:
    """Return the 2x2 means (B, 1, H/2, W/2) of `image` (B, 1, H, W).

    A convolution computes eight at a time, since average pooling of one channel takes four times as long.
    """
    kernel = (torch.eye(SIMD_LANE_COUNT) / 4).repeat_interleave(2, 1)[:, None, None].expand(-1, -1, 2, -1).to(image)
    return functional.conv2d(image, kernel, stride=(2, 2 * SIMD_LANE_COUNT)).permute(0, 2, 3, 1).flatten(2)[:, None]


def _create_tap_offsets() -> Tensor:
    return torch.arange(float(FILTER_SIZE)) - FILTER_SIZE // 2


def _create_gaussian_kernel(sigma: float) -> Tensor:
    return (-0.5 * (_create_tap_offsets() / sigma) ** 2).softmax(0)
