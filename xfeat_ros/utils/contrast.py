"""Dynamic-range compression for images of more than 8 bits."""

import cv2
import numpy as np

from xfeat_ros.utils.arrays import Array

# Hot and dead pixels are far outside the scene's intensity range, so both tails of the histogram are clipped.
QUANTILES = np.linspace(0.001, 0.999, 65)
MAX_STEP_RATIO = 12  # The limit on a step between adjacent quantiles, in multiples of the steps' upper quartile.


def compress_range(grey: Array) -> Array:
    """Return `grey` as float32 with a minimum of 0, with its tails clipped and wide gaps in its histogram shortened.

    A hot object therefore does not use up the range. Other intensity differences are preserved, for patch alignment.
    """
    sample = np.sort(grey[::4, ::4], axis=None)
    levels = np.unique(sample[np.rint(QUANTILES * (len(sample) - 1)).astype(int)]).astype(np.float64)
    steps = np.diff(levels)
    if len(steps) == 0 or steps.max() <= (max_step := MAX_STEP_RATIO * np.quantile(steps, 0.75)):
        low, high = levels[[0, -1]].astype(np.float32)
        clipped: Array = np.clip(grey.astype(np.float32), low, high) - low
        return clipped
    compressed_levels = np.r_[0, np.cumsum(np.minimum(steps, max_step))]
    if grey.dtype == np.uint16:  # A lookup table is several times faster.
        return np.interp(np.arange(1 << 16), levels, compressed_levels).astype(np.float32).take(grey)
    return np.asarray(np.interp(grey, levels, compressed_levels), np.float32)


def to_8_bits(image: Array) -> Array:
    """Return `image` as uint8 with the same channels, for display and export. Other types are scaled to 0 to 255."""
    if image.dtype == np.uint8:
        return image
    values = compress_range(image)
    return cv2.convertScaleAbs(values, alpha=255 / max(float(values.max()), 1e-30))
