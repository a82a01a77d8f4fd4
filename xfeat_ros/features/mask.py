"""Reads the `mask` setting's image file, which marks where keypoints are allowed."""

from pathlib import Path

import cv2
import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.files import read_bounded
from xfeat_ros.utils.image_codecs import MAX_BYTES, decompress_image
from xfeat_ros.utils.images import get_image_size


def read_mask(path: str) -> Array | None:
    """Return the image at `path` as booleans that are True where keypoints are allowed; None if `path` is empty."""
    if not path:
        return None
    try:
        mask = decompress_image(read_bounded(Path(path).expanduser(), MAX_BYTES), Path(path).suffix[1:], min_side_px=1)
    except OSError as error:
        raise InputError(f"mask {path} cannot be used: the file cannot be read: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"mask {path} cannot be used: {error}") from None
    mask = mask if mask.ndim == 2 else cv2.cvtColor(mask, cv2.COLOR_BGR2GRAY)
    if not mask.any():
        raise InputError(f"mask {path} is black everywhere, so no keypoint would be left")
    allowed: Array = mask > mask.max() // 2  # Handles 0/1 masks, 0/255 masks and JPEG ringing.
    return allowed


def combine_masks(first: Array | None, second: Array | None) -> Array | None:
    """Return a mask of the size of `second` that is zero where either mask is. A mask that is None is ignored."""
    if first is None or second is None:
        return second if first is None else first
    return np.minimum(
        second, cv2.resize(first.astype(np.uint8), get_image_size(second), interpolation=cv2.INTER_NEAREST)
    )
