"""Converts an input image to the sizes and the contrast that the network and the patch alignment use."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from xfeat_ros.features.dots import has_dots, remove_dots
from xfeat_ros.features.image_kernels import (
    measure_detail,
    measure_neighbour_correlation,
    smooth_image,
    standardise_image,
)
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.contrast import compress_range
from xfeat_ros.utils.images import MAX_SIDE_PX, MIN_SIDE_PX, check_image, compute_max_magnitude, get_image_size

NETWORK_STRIDE_PX = 32
# Pixels cost much less in patch alignment than in the network, so its image may have this many times more.
PATCH_PIXEL_RATIO = 1.5
# Adjacent pixels of any scene are correlated; those of sensor noise are not.
MIN_NEIGHBOUR_CORRELATION = 0.2
# A covered lens gives shading and fixed-pattern noise. Their detail in 32-pixel blocks is below NO_DETAIL grey levels,
# or below both FAINT_DETAIL and NOISE_DETAIL_RATIO times the detail in 8-pixel blocks.
NO_DETAIL = 0.08
FAINT_DETAIL = 0.2
NOISE_DETAIL_RATIO = 0.4
MAX_EXPONENT = 20  # Floats beyond this power of two are rescaled to about 1, so that sums neither overflow nor vanish.

Size = tuple[int, int]  # width, height


@dataclass(frozen=True, eq=False)
class WorkingImage:
    """One frame, prepared for extraction and patch alignment."""

    size: Size  # of the input image
    grey: Array  # uint8 or float32, at the size of `smooth`; `gain * grey + offset` has zero mean and unit variance
    gain: float
    offset: float
    network_size: Size  # within the pixel budget, with sides rounded down to multiples of 32
    is_blank: bool  # uniform, or only shading and noise
    texture_mask: Array | None = None  # If a projector's dots were removed, this mask is zero where no texture remains.

    @cached_property
    def smooth(self) -> Array:
        """The standardised and blurred float32 image, for patch alignment."""
        return smooth_image(self.grey, self.gain, self.offset)

    @property
    def smooth_size(self) -> Size:
        return self.grey.shape[1], self.grey.shape[0]

    @property
    def pixel_size(self) -> float:
        """The width of a pixel of `smooth`, in pixels of the input image."""
        return self.size[0] / int(self.grey.shape[1])

    def compute_network_input(self, size: Size, stride_px: int = 1) -> Array:
        """Return the standardised float32 image, resized to `size` divided by `stride_px`.

        With a stride, the 8-bit image is resized before it is converted, so no full-size float copy is made.
        """
        if stride_px > 1:
            return standardise_image(
                _resize_image(self.grey, (size[0] // stride_px, size[1] // stride_px)), self.gain, self.offset
            )
        return _resize_image(
            _resize_image(standardise_image(self.grey, self.gain, self.offset), self.network_size), size
        )


def prepare_image(image: Array, max_pixels: int, removes_dots: bool = False) -> WorkingImage:
    """Return the working image of a grey, BGR or BGRA `image`, of which the network sees at most `max_pixels`."""
    check_image(image)
    size = get_image_size(image)
    grey = _convert_to_grey(image, compute_patch_size(*size, max_pixels))
    if grey.dtype != np.uint8:
        grey = compress_range(grey)
    # Keyframes keep `grey`, and the caller may reuse its buffer.
    grey = grey.copy() if np.may_share_memory(grey, image) else np.ascontiguousarray(grey)
    gain, offset = _compute_standardisation(grey)
    is_noise = measure_neighbour_correlation(grey, gain, offset) <= MIN_NEIGHBOUR_CORRELATION
    is_blank = is_noise or (image.dtype.kind != "f" and _is_featureless(grey))
    texture_mask = None
    if removes_dots and not is_blank and has_dots(grey):
        grey, texture_mask = remove_dots(standardise_image(grey, gain, offset))
        gain, offset = _compute_standardisation(grey)
    return WorkingImage(size, grey, gain, offset, compute_network_size(*size, max_pixels), is_blank, texture_mask)


@lru_cache
def compute_patch_size(width: int, height: int, max_pixels: int) -> Size:
    """Return the size of the image for patch alignment, for an input image of `width` by `height`."""
    return _fit_pixel_budget(width, height, PATCH_PIXEL_RATIO * max_pixels)


@lru_cache
def compute_network_size(width: int, height: int, max_pixels: int) -> Size:
    """Return the size at which the network sees an input image of `width` by `height`."""
    width, height = _fit_pixel_budget(min(width, MAX_SIDE_PX), min(height, MAX_SIDE_PX), max_pixels)
    return width - width % NETWORK_STRIDE_PX, height - height % NETWORK_STRIDE_PX


def scale_network_size(network_size: Size, zoom: float) -> Size:
    """Return `network_size` times `zoom`, with sides rounded down to multiples of 32."""
    width, height = (max(1, int(zoom * side / NETWORK_STRIDE_PX)) * NETWORK_STRIDE_PX for side in network_size)
    return width, height


def _fit_pixel_budget(width: int, height: int, max_pixels: float) -> Size:
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    return max(MIN_SIDE_PX, int(width * scale)), max(MIN_SIDE_PX, int(height * scale))


def _compute_standardisation(grey: Array) -> tuple[float, float]:
    """Return the gain and the offset that give `grey` zero mean and unit variance; zeros if it is uniform."""
    means, deviations = cv2.meanStdDev(grey)
    mean, deviation = float(means[0, 0]), float(deviations[0, 0])
    gain = 1 / deviation if deviation > 1e-30 else 0.0
    return gain, -gain * mean


def _is_featureless(grey: Array) -> bool:
    """Return True if `grey`, in the camera's grey levels, shows no more detail than a covered lens does."""
    block_rows, block_columns = grey.shape[0] // 32, grey.shape[1] // 32
    if min(block_columns, block_rows) < 4:
        return False
    width, height = 32 * block_columns, 32 * block_rows
    # In most images, the first two rows of blocks alone exceed the threshold for the whole image.
    if measure_detail(grey, 32, width, 64) / math.sqrt(block_rows - 1) > FAINT_DETAIL:
        return False
    threshold = max(NO_DETAIL, min(FAINT_DETAIL, NOISE_DETAIL_RATIO * measure_detail(grey, 8, width, height)))
    return measure_detail(grey, 32, width, height) < threshold


def _convert_to_grey(image: Array, size: Size) -> Array:
    """Return `image` in grey at `size`. It is halved first, which takes less time than converting all of its pixels."""
    if image.dtype.kind == "f" and abs(exponent := np.frexp(compute_max_magnitude(image))[1]) > MAX_EXPONENT:
        image = np.ldexp(image, -exponent)
    if image.dtype not in (np.uint8, np.uint16):
        image = image.astype(np.float32, copy=False)
    if image.shape[2:] > (1,):
        image = cv2.cvtColor(_halve_image(image, size), cv2.COLOR_BGR2GRAY)
    return _resize_image(image.reshape(image.shape[:2]), size)


def _halve_image(image: Array, min_size: Size) -> Array:
    # Repeated halving is several times faster than area interpolation at an arbitrary scale, with as little aliasing.
    while image.shape[1] >= 2 * min_size[0] and image.shape[0] >= 2 * min_size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    return image


def _resize_image(image: Array, size: Size) -> Array:
    image = _halve_image(image, size)
    return image if image.shape[::-1] == size else cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
