"""Message type names and `rosbags` type stores, for the standard messages and this package's."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from xfeat_ros.io.messages import Fields

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
ODOMETRY = "nav_msgs/msg/Odometry"
IMU = "sensor_msgs/msg/Imu"
FEATURES = "xfeat_ros/msg/Features"
MATCHES = "xfeat_ros/msg/Matches"
TRANSFORMS = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
POSES = (ODOMETRY, *(f"geometry_msgs/msg/{name}Stamped" for name in ("Pose", "PoseWithCovariance", "Transform")))


@cache
def get_ros2_typestore() -> Any:
    store = get_typestore(Stores.ROS2_JAZZY)
    for name in (FEATURES, MATCHES):
        definition = Path(__file__).with_name("definitions") / f"{Path(name).name}.msg"
        store.register(get_types_from_msg(definition.read_text(), name))
    return store


@cache
def get_ros1_typestore() -> Any:
    store = get_typestore(Stores.ROS1_NOETIC)
    for name in TRANSFORMS:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return store


def build_message(message_type: str, fields: Fields) -> Any:
    """Return a ROS 2 message of `message_type` with the nested `fields`. Omitted fields are zero or empty."""
    store = get_ros2_typestore()
    values = {}
    for name, (node_type, detail) in store.fielddefs[message_type][1]:
        if node_type == Nodetype.NAME:
            values[name] = build_message(detail, fields.get(name, {}))
        elif name in fields:
            values[name] = fields[name]
        elif node_type == Nodetype.BASE:
            values[name] = "" if detail[0] == "string" else 0
        else:
            (_, (element_type, _)), length = detail
            values[name] = np.zeros(length if node_type == Nodetype.ARRAY else 0, element_type)
    return store.types[message_type](**values)
