"""Decodes depth image messages to metres."""

import struct
from typing import Any

import numpy as np

from xfeat_ros.io.images import CompressedImage, decode_image
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

INTEGER_UNIT_M = 0.001  # REP 118
NO_DEPTH = 65535
HEADER = struct.Struct("<iff")  # compressedDepth's header: a format code, and 2 inverse-depth quantisation constants


def decode_depth(message: Any, unit_m: float = 0) -> Array:
    """Return the depth (H, W) in float32 metres. Invalid pixels are zero, NaN or infinite.

    `unit_m` is the metres per count. If it is 0, integers are millimetres and floats are metres.
    """
    values = _decode_values(message)
    if values.dtype == np.float32:
        return values * np.float32(unit_m) if unit_m else values
    metres: Array = np.multiply(values * (values != NO_DEPTH), unit_m or INTEGER_UNIT_M, dtype=np.float32)
    return metres


def has_float_depth(message: Any) -> bool:
    return bool(_decode_values(message).dtype == np.float32)


def check_registered(frame_id: str, depth_frame_id: str) -> None:
    """Raise `InputError` if the image's `frame_id` and `depth_frame_id` are both set and differ."""
    if frame_id and depth_frame_id and frame_id.lstrip("/") != depth_frame_id.lstrip("/"):
        raise InputError(
            f"the depth image is in frame {depth_frame_id!r} and the image in {frame_id!r}: "
            "depth must be registered to the image"
        )


def _decode_values(message: Any) -> Array:
    """Return the depth image (H, W) as uint16 or float32, in its own unit."""
    compression_format = getattr(message, "format", "")
    values = _decompress_depth(message) if "compressedDepth" in compression_format else decode_image(message)
    if values.ndim != 2 or values.dtype not in (np.uint16, np.float32):
        raise InputError(
            f"the depth image must be 16UC1 or 32FC1, not {compression_format or message.encoding!r} of {values.dtype}"
        )
    return values


def _decompress_depth(message: CompressedImage) -> Array:
    """Return the depth (H, W) of a compressedDepth message (PNG or RVL), with inverse-depth quantisation undone."""
    content = memoryview(message.data)
    if "rvl" in message.format:
        from xfeat_ros.io.rvl import decode_rvl  # The import compiles a kernel that few cameras need.

        values = decode_rvl(content[HEADER.size :])
    else:
        values = decode_image(CompressedImage(message.format, content[HEADER.size :]))
    if not message.format.startswith("32F"):
        return values
    _, numerator, offset = HEADER.unpack(content[: HEADER.size])
    with np.errstate(all="ignore"):
        return np.where(values, numerator / (values.astype(np.float32) - offset), 0).astype(np.float32)
