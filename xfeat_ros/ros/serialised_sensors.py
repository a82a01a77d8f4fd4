"""Reads the fields that the node uses from serialised `Imu` and `Odometry` messages.

rclpy takes several times as long to construct the whole message, which matters at an IMU's rate. The tuples have the
attribute names of the messages.
"""

import struct
from typing import NamedTuple

ENCAPSULATION_BYTES = 4  # They precede the CDR data, whose alignment starts after them.


class Vector3(NamedTuple):
    x: float
    y: float
    z: float


class Quaternion(NamedTuple):
    x: float
    y: float
    z: float
    w: float


class ImuFields(NamedTuple):
    angular_velocity: Vector3
    angular_velocity_covariance: tuple[float, ...]
    linear_acceleration: Vector3
    linear_acceleration_covariance: tuple[float, ...]


class PoseFields(NamedTuple):
    position: Vector3
    orientation: Quaternion


def parse_imu(data: bytes) -> tuple[int, str, ImuFields]:
    """Return (stamp_ns, frame_id, readings) of a `sensor_msgs/Imu`."""
    stamp_ns, frame_id, offset = _parse_header(data)
    values = _unpack_values(data, "37d", _align_offset(offset, 8))[13:]  # without the orientation and its covariance
    return stamp_ns, frame_id, ImuFields(Vector3(*values[:3]), values[3:12], Vector3(*values[12:15]), values[15:])


def parse_odometry(data: bytes) -> tuple[int, str, PoseFields]:
    """Return (stamp_ns, child_frame_id, pose) of a `nav_msgs/Odometry`."""
    stamp_ns, _, offset = _parse_header(data)
    child_frame_id, offset = _parse_string(data, _align_offset(offset, 4))
    values = _unpack_values(data, "7d", _align_offset(offset, 8))
    return stamp_ns, child_frame_id, PoseFields(Vector3(*values[:3]), Quaternion(*values[3:]))


def _parse_header(data: bytes) -> tuple[int, str, int]:
    """Return (stamp_ns, frame_id, the offset after the header)."""
    seconds, nanoseconds = _unpack_values(data, "iI", 0)
    return int(seconds) * 10**9 + int(nanoseconds), *_parse_string(data, 8)


def _parse_string(data: bytes, offset: int) -> tuple[str, int]:
    """Return (the string at `offset`, the offset after it). Its length includes a terminating zero."""
    length = int(_unpack_values(data, "I", offset)[0])
    start = ENCAPSULATION_BYTES + offset + 4
    return data[start : start + length - 1].decode(errors="replace"), offset + 4 + length


def _unpack_values(data: bytes, layout: str, offset: int) -> tuple[float, ...]:
    byte_order = "<" if data[1] & 1 else ">"
    return struct.unpack_from(byte_order + layout, data, ENCAPSULATION_BYTES + offset)


def _align_offset(offset: int, size: int) -> int:
    return offset + -offset % size
