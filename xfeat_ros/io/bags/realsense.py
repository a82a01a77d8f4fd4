"""Reads the extrinsics and the depth unit from the non-standard topics that RealSense Viewer records."""

import math
import re

import numpy as np

from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.bags.realsense_messages import STREAM, parse_fields
from xfeat_ros.io.tables import NUMBER
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

IMAGE_TOPIC = re.compile(rf"({STREAM})/image/data(/compressed(Depth)?)?")
MAX_SAME_IMAGER_DISTANCE_M = 1e-3  # Separate imagers are at least 15 mm apart.


def read_infrared_extrinsics(bag: Bag, left_topic: str, right_topic: str) -> Array | None:
    """Return right_from_left (4, 4) if both topics are RealSense infrared streams (always rectified), or else None."""
    positions = []
    for topic in (left_topic, right_topic):
        if not (stream := IMAGE_TOPIC.fullmatch(topic)) or stream[3] != "Infrared":
            return None
        if (position := _read_position(bag, topic)) is None:
            raise InputError(f"the bag has no {stream[1]}/tf")
        positions.append(position)
    return build_transform(np.eye(3), np.array([-math.dist(*positions), 0, 0]))


def has_same_imager(bag: Bag, image_topic: str, depth_topic: str) -> bool:
    """Return True if both streams have the same extrinsics. A `.db3` gives each stream its own frame_id regardless."""
    image_position, depth_position = _read_position(bag, image_topic), _read_position(bag, depth_topic)
    if image_position is None or depth_position is None:
        return False
    return math.dist(image_position, depth_position) < MAX_SAME_IMAGER_DISTANCE_M


def list_info_topics(image_topic: str) -> list[str]:
    """Return the topics that may hold this stream's calibration, the preferred one first; none for other recorders."""
    if not (stream := IMAGE_TOPIC.fullmatch(image_topic)):
        return []
    return [f"{stream[1]}/{name}" for name in ("image/camera_info", "info/camera_info", "camera_info")]


def read_depth_unit_m(bag: Bag, topic: str) -> float:
    """Return the recorded depth unit of the stream on `topic` in metres, or 0 if the bag has none."""
    if stream := IMAGE_TOPIC.fullmatch(topic):
        for option_topic in (f"{stream[2]}/option/Depth{separator}Units/value" for separator in " _"):
            if bag.message_counts[option_topic]:
                return _parse_numbers(str(bag.read_first_message(option_topic).data), 1, option_topic)[0]
    return 0


def _read_position(bag: Bag, image_topic: str) -> list[float] | None:
    """Return the translation (3,) of this stream's extrinsics, or None if the bag has none."""
    stream = IMAGE_TOPIC.fullmatch(image_topic)
    if not stream or not (topics := [topic for topic in bag.message_counts if topic.startswith(f"{stream[1]}/tf/")]):
        return None
    message = bag.read_first_message(topics[0])
    if hasattr(message, "translation"):
        return [message.translation.x, message.translation.y, message.translation.z]
    return _parse_numbers(parse_fields(str(getattr(message, "data", ""))).get("translation", ""), 3, topics[0])


def _parse_numbers(text: str, count: int, topic: str) -> list[float]:
    cells = text.split(",")
    if len(cells) != count or not all(map(NUMBER.fullmatch, cells)):
        raise InputError(f"{topic} holds {text!r}, where {count} number(s) are expected")
    return [float(cell) for cell in cells]
