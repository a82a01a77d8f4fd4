"""Variants of the `robot_messages` fixture, whose entries are (topic, type, receive_time_ns, fields)."""

import numpy as np

from xfeat_ros.io.messages import build_header_fields

ZERO_VECTOR = dict.fromkeys("xyz", 0.0)


def shift_stamps(messages, topic, offset_s):
    """Return `messages` with `offset_s` added to the header stamps on `topic`."""

    def shift_fields(fields):
        header = fields["header"]
        stamp_ns = header["stamp"]["sec"] * 10**9 + header["stamp"]["nanosec"] + round(offset_s * 1e9)
        return fields | {"header": build_header_fields(stamp_ns, header["frame_id"])}

    return [(*message[:3], shift_fields(message[3])) if message[0] == topic else message for message in messages]


def split_imu(messages):
    """Return `messages` with only the gyroscope on /imu, and the accelerometer at a third of its rate on /accel."""
    imu_messages = [message for message in messages if message[0] == "/imu"]
    absent_acceleration = {"linear_acceleration": ZERO_VECTOR, "linear_acceleration_covariance": -np.eye(9)[0]}
    return [
        *(message for message in messages if message[0] != "/imu"),
        *((*message[:3], message[3] | absent_acceleration) for message in imu_messages),
        *(("/accel", *message[1:3], message[3] | {"angular_velocity": ZERO_VECTOR}) for message in imu_messages[::3]),
    ]


def insert_unknown_wheel_frame(messages):
    """Return `messages` in which the tenth and the last wheel message have a child frame that TF lacks."""
    indices = [index for index, message in enumerate(messages) if message[0] == "/wheels"]
    return [
        (*message[:3], message[3] | {"child_frame_id": "nowhere"}) if index in (indices[9], indices[-1]) else message
        for index, message in enumerate(messages)
    ]
