"""Validation of images, and helpers for their sizes. Sizes are (width, height)."""

import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

MIN_SIDE_PX = 32
MAX_SIDE_PX = 8192


def check_image(image: Array, name: str = "the image") -> None:
    """Raise `InputError`, which names `name`, unless `image` has a valid shape and size and finite numeric pixels."""
    if not isinstance(image, np.ndarray) or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        actual = getattr(image, "shape", type(image).__name__)
        raise InputError(f"{name} must be an array of (height, width) with 1, 3 or 4 channels, not {actual}")
    check_size(image.shape[1], image.shape[0])
    if image.dtype.kind not in "uif":
        raise InputError(f"{name} must hold integers or floats, not {image.dtype}")
    if image.dtype.kind == "f" and not compute_max_magnitude(image) <= np.finfo(np.float32).max:
        raise InputError(f"{name} holds NaN or infinite values")


def compute_max_magnitude(image: Array) -> Array:
    """Return the largest absolute value in `image`, or NaN if it contains NaN."""
    magnitude: Array = np.maximum(image.max(), -image.min())
    return magnitude


def check_size(width: int, height: int, min_side_px: int = MIN_SIDE_PX) -> None:
    """Raise `InputError` unless `width` and `height` are both from `min_side_px` to `MAX_SIDE_PX`."""
    if not (min_side_px <= width <= MAX_SIDE_PX and min_side_px <= height <= MAX_SIDE_PX):
        raise InputError(f"the image is {width}x{height}; each side must be {min_side_px} to {MAX_SIDE_PX} pixels")


def get_image_size(image: Array) -> tuple[int, int]:
    """Return (width, height)."""
    return image.shape[1], image.shape[0]


def rescale_points(points: Array, size: tuple[int, int], new_size: tuple[int, int]) -> Array:
    """Map `points` (N, 2) from an image of `size` to one of `new_size`. (0, 0) is the top-left pixel's centre."""
    if size == new_size:
        return points.copy()
    rescaled: Array = (points + 0.5) * np.divide(new_size, size, dtype=np.float32) - 0.5
    return rescaled
