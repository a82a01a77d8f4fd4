"""Builds rclpy messages."""

import array
from typing import Any, TypeVar

import numpy as np
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2, PointField

from xfeat_ros.io.messages import Fields, build_header_fields
from xfeat_ros.utils.arrays import Array

Message = TypeVar("Message")
SCALAR_TYPES = {bool, int, float, str}


def fill_message(message: Message, fields: Fields) -> Message:
    """Copy the nested `fields` into `message`, whose arrays must be empty, and return `message`."""
    for name, value in fields.items():
        if isinstance(value, dict):
            fill_message(getattr(message, name), value)
        elif type(value) not in SCALAR_TYPES and isinstance(current_value := getattr(message, name), array.array):
            # Assigning an ndarray or a list would check and convert each element in Python.
            current_value.frombytes(np.ascontiguousarray(value, current_value.typecode).view(np.uint8).data)
        else:
            setattr(message, name, value)
    return message


def build_camera_message(fields: Fields) -> Any:
    """Return the CameraInfo, CompressedImage or Image for `fields`, which come from `build_camera_messages`."""
    return fill_message(CameraInfo() if "k" in fields else CompressedImage() if "format" in fields else Image(), fields)


def build_point_cloud(points: Array, stamp_ns: int, frame_id: str) -> PointCloud2:
    """Return an unorganised float32 cloud of `points` (N, 3), which must be finite."""
    data = np.ascontiguousarray(points, "<f4").ravel().view(np.uint8)
    axes = [PointField(name=name, offset=4 * k, datatype=PointField.FLOAT32, count=1) for k, name in enumerate("xyz")]
    cloud = PointCloud2(height=1, width=len(points), fields=axes, point_step=12, row_step=len(data), is_dense=True)
    return fill_message(cloud, {"header": build_header_fields(stamp_ns, frame_id), "data": data})
