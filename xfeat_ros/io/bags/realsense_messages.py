"""Converts the non-standard messages of RealSense Viewer's `.db3` recordings (SDK 2.58 and later) to standard ones."""

import re
from typing import Any

import numpy as np

from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.decompression import decompress_chunk

STRING = "std_msgs/msg/String"
STREAM = r"(/device_\d+/sensor_\d+)/(\w+)_\d+"
# SDK 2.58 records a stream's calibration only on this topic, as a string.
INTRINSICS_TOPIC = re.compile(rf"{STREAM}/camera_info")
# The format of a CompressedImage whose pixel layout, such as YUYV, PNG cannot hold.
ZSTD_IMAGE_FORMAT = re.compile(r"(\w+); zstd; (\d+)x(\d+) step=(\d+)")


def parse_fields(text: str) -> dict[str, str]:
    """Return the fields of a `key=value;key=value` string."""
    return {key: value for key, _, value in (field.partition("=") for field in text.split(";"))}


def get_standard_type(topic: str, message_type: str) -> str:
    """Return the type under which `Bag` lists this topic."""
    return types.CAMERA_INFO if message_type == STRING and INTRINSICS_TOPIC.fullmatch(topic) else message_type


def convert_message(topic: str, message_type: str, message: Any) -> Any:
    """Return the standard equivalent of `message`, which is `message` itself for any other recorder."""
    if get_standard_type(topic, message_type) != message_type:
        return _build_camera_info(parse_fields(message.data))
    if message_type == types.COMPRESSED_IMAGE and (format_match := ZSTD_IMAGE_FORMAT.fullmatch(message.format)):
        width, height, step = map(int, format_match.groups()[1:])
        data = np.frombuffer(decompress_chunk("zstd", message.data.tobytes()), np.uint8)
        return types.get_ros2_typestore().types[types.IMAGE](
            message.header, height, width, format_match[1], 0, step, data
        )
    return message


def _build_camera_info(fields: dict[str, str]) -> Any:
    fx, fy, cx, cy = (float(fields[name]) for name in ("fx", "fy", "ppx", "ppy"))
    return types.build_message(
        types.CAMERA_INFO,
        {
            "width": int(fields["width"]),
            "height": int(fields["height"]),
            "distortion_model": fields["model"],
            "d": np.array(fields["coeffs"].split(","), float),
            "k": np.array([fx, 0, cx, 0, fy, cy, 0, 0, 1]),
        },
    )
