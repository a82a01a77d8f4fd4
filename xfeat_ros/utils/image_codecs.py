"""Decodes JPEG, PNG and other compressed images. Sizes are checked before allocation, and corrupt data is rejected."""

import io
import re
import warnings

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import MAX_SIDE_PX, MIN_SIDE_PX, check_size

MAX_BYTES = 256 << 20
JPEG_START = b"\xff\xd8"
JPEG_SCAN = b"\xff\xda"
JPEG_END = b"\xff\xd9"
EXTRANEOUS_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")  # libjpeg's warning
# USB cameras leave a few bytes after the scan data. A larger count means that the decoder lost synchronisation.
MAX_EXTRANEOUS_BYTES = 16


def decompress_image(content: bytes, format_name: str, min_side_px: int = MIN_SIDE_PX) -> Array:
    """Decode `content` to a grey (H, W) or BGR (H, W, 3) array. `format_name` is used only in error messages.

    Raise `InputError` if `content` is corrupt or too large, or if a side is outside `min_side_px` to `MAX_SIDE_PX`.
    """
    corrupt_error = InputError(
        f"the compressed image ({format_name!r}, {len(content)} bytes) is corrupt or of an unknown format"
    )
    if len(content) > MAX_BYTES:
        raise InputError(
            f"the compressed image ({len(content)} bytes) is larger than the limit of {MAX_BYTES >> 20} MiB"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = Image.open(io.BytesIO(content))  # Reads only the header, so no pixels are allocated.
    except Image.DecompressionBombError:
        raise InputError(f"the compressed image has a side of more than {MAX_SIDE_PX} pixels") from None
    except Exception:  # Pillow's parsers raise arbitrary exception types on corrupt data.
        raise corrupt_error from None
    check_size(*header.size, min_side_px)
    if content.startswith(JPEG_START):
        try:  # OpenCV would silently fill in the corrupt part of the image.
            image: Array = simplejpeg.decode_jpeg(content, "GRAY" if header.mode == "L" else "BGR", strict=True)
            return image[..., 0] if header.mode == "L" else image
        except ValueError as error:
            if _is_pixel_data_corrupt(str(error), content):
                raise corrupt_error from None
    try:
        flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        decoded = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        decoded = None
    if decoded is None:
        raise corrupt_error
    return decoded


def _is_pixel_data_corrupt(error_message: str, jpeg: bytes) -> bool:
    """Return True if libjpeg's `error_message` for `jpeg` implies corrupt pixels, and not a harmless camera quirk."""
    if (end := jpeg.rfind(JPEG_END)) < jpeg.rfind(JPEG_SCAN):
        return True
    if match := EXTRANEOUS_BYTES_PATTERN.search(error_message):
        byte_count = int(match[1])
        is_in_scan_data = "d0" <= match[2] <= "d9"
        is_padding = len(set(jpeg[end - byte_count : end])) == 1
        return is_in_scan_data and byte_count > MAX_EXTRANEOUS_BYTES and not is_padding
    return "Corrupt" in error_message or "Premature" in error_message or "marker" in error_message
