"""Selects a bag's image, calibration, IMU, odometry and ground truth topics."""

import re
from collections.abc import Callable, Collection

from xfeat_ros.io.bags import realsense, types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.imu_messages import detect_readings
from xfeat_ros.io.recording import ReadOptions, SensorUnavailableError
from xfeat_ros.utils.errors import InputError

IMAGE_TYPES = (types.IMAGE, types.COMPRESSED_IMAGE)
STEREO_NAME_PAIRS = (
    ("left", "right"),
    ("cam0", "cam1"),
    ("infra1", "infra2"),
    ("Infrared_1", "Infrared_2"),
    ("fisheye1", "fisheye2"),
    ("camera/image_raw", "camera/right/image_raw"),
)
# The second alternative matches depthai's topics.
DEPTH_TOPIC_PATTERN = re.compile(r"depth|/stereo/(image_raw|converted_depth)", re.IGNORECASE)
# Topics of navigation goals and initial poses, which are commands and not measurements.
COMMAND_TOPIC_PATTERN = re.compile(r"goal|initial_?pose|set_?pose|target|setpoint|waypoint|command|cmd", re.IGNORECASE)


class AmbiguousTopicError(InputError):
    """Several topics match, so the command-line option `option` must select one of `candidates`."""

    def __init__(self, bag: Bag, role: str, option: str, candidates: list[str]) -> None:
        self.option = option
        self.candidates = candidates
        self.detail = f"several {role} topics; choose one with {option}: {', '.join(candidates)}"
        super().__init__(f"{bag.path} has {self.detail}")


class AmbiguousDepthError(AmbiguousTopicError, SensorUnavailableError):
    """Several depth topics match. Unless the sensor is set to rgbd, the camera is then read without depth."""


def select_topic(
    bag: Bag,
    message_types: Collection[str],
    role: str,
    option: str,
    requested_topic: str,
    preferred_topics: list[str] | None = None,
) -> str:
    """Return `requested_topic` if it is set, or else the only candidate. Raise `InputError` for none or several.

    The candidates are `preferred_topics` or, if that is empty, all topics of `message_types`. `role` and `option` name
    the topic's purpose and its command-line option in error messages.
    """
    candidates = bag.list_topics(message_types)
    if requested_topic:
        if matching_topics := [topic for topic in candidates if topic.strip("/") == requested_topic.strip("/")]:
            return matching_topics[0]
        raise InputError(
            f"{bag.path} has no {role} on {requested_topic}. For {option} it has: {', '.join(candidates) or 'none'}"
        )
    candidates = preferred_topics or candidates
    if len(candidates) > 1:
        raise AmbiguousTopicError(bag, role, option, candidates)
    if not candidates:
        topic_list = ", ".join(f"{topic} ({bag.message_types[topic]})" for topic in sorted(bag.message_counts))
        raise InputError(f"{bag.path} has no {role} topic. Its topics: {topic_list}. {bag.integrity_error}".strip())
    return candidates[0]


def list_camera_topics(bag: Bag) -> list[str]:
    """Return the image topics, excluding `xfeat/tracks`, compressed duplicates and, if others exist, depth images."""
    topics = [topic for topic in bag.list_topics(IMAGE_TYPES) if not topic.endswith("xfeat/tracks")]
    topics = [topic for topic in topics if not (topic.endswith("/compressed") and topic.rpartition("/")[0] in topics)]
    return [topic for topic in topics if not DEPTH_TOPIC_PATTERN.search(topic)] or topics


def list_pose_topics(bag: Bag) -> list[str]:
    """Return the ground truth candidates: all pose topics except commands and the tracker's own odometry."""
    return [
        topic
        for topic in bag.list_topics(types.POSES)
        if not (topic.endswith("xfeat/odom") or COMMAND_TOPIC_PATTERN.search(topic))
    ]


def select_ground_truth_topic(bag: Bag, requested_topic: str, candidates: list[str]) -> str:
    return select_topic(bag, types.POSES, "ground truth", "--ground-truth", requested_topic, candidates)


def select_imu_topics(bag: Bag, options: ReadOptions) -> dict[str, str]:
    """Return `imu_topic` and, if the gyroscope and the accelerometer have a topic each, `accelerometer_topic`.

    A pair is selected automatically only if no topic has both readings.
    """
    readings = {topic: detect_readings(bag.read_first_message(topic)) for topic in bag.list_topics([types.IMU])}
    whole_topics, gyroscope_topics, accelerometer_topics = (
        [topic for topic in readings if readings[topic] == expected]
        for expected in ((True, True), (True, False), (False, True))
    )
    is_pair_found = bool(gyroscope_topics and accelerometer_topics and not (whole_topics or options.imu_topic))
    is_split = is_pair_found or bool(options.accelerometer_topic)
    candidates = gyroscope_topics if is_split else whole_topics if gyroscope_topics else []
    selected = {"imu_topic": select_topic(bag, [types.IMU], "IMU", "--imu-topic", options.imu_topic, candidates)}
    if is_split:
        selected["accelerometer_topic"] = select_topic(
            bag,
            [types.IMU],
            "accelerometer",
            "--accelerometer-topic",
            options.accelerometer_topic,
            accelerometer_topics,
        )
    return selected


def list_wheel_topics(bag: Bag, options: ReadOptions) -> list[str]:
    """Return the `Odometry` topics, excluding `options.ground_truth` and those with "truth" in their name."""
    ground_truth_topic = options.ground_truth.strip("/")
    candidates = [
        topic
        for topic in list_pose_topics(bag)
        if bag.message_types[topic] == types.ODOMETRY and topic.strip("/") != ground_truth_topic
    ]
    return [topic for topic in candidates if "truth" not in topic.lower()]


def select_wheel_topic(bag: Bag, options: ReadOptions) -> str:
    candidates = list_wheel_topics(bag, options)
    if not (candidates or options.wheel_odom_topic):
        raise InputError(f"{bag.path} has no wheel odometry. Set --wheel-odom-topic to its nav_msgs/Odometry topic")
    return select_topic(
        bag, [types.ODOMETRY], "wheel odometry", "--wheel-odom-topic", options.wheel_odom_topic, candidates
    )


def select_image_topic(bag: Bag, requested_topic: str) -> str:
    """Return `requested_topic` if it is set, or else the only camera's image topic: the left one for a stereo pair."""
    camera_topics = list_camera_topics(bag)
    right_topics = {_infer_right_topic(topic) for topic in camera_topics} - {None}
    return select_topic(
        bag,
        IMAGE_TYPES,
        "image",
        "--image-topic",
        requested_topic,
        [topic for topic in camera_topics if topic not in right_topics],
    )


def select_right_topic(bag: Bag, image_topic: str, requested_topic: str) -> str:
    """Return `requested_topic` if it is set, or else the right camera's topic, derived from `image_topic`."""
    right_topic = (
        select_topic(bag, IMAGE_TYPES, "right image", "--right-topic", requested_topic)
        if requested_topic
        else _infer_right_topic(image_topic)
    )
    if right_topic == image_topic:
        raise InputError(f"{image_topic} cannot be both the left and the right image")
    if right_topic not in bag.list_topics(IMAGE_TYPES):
        other_topics = ", ".join(topic for topic in list_camera_topics(bag) if topic != image_topic) or "none"
        raise SensorUnavailableError(
            f"{bag.path} has no right image topic that matches {image_topic}. For --right-topic it has: {other_topics}"
        )
    return str(right_topic)


def select_depth_topic(
    bag: Bag, image_topic: str, requested_topic: str, find_rejection_reason: Callable[[str], str]
) -> str:
    """Return the only depth topic, or `requested_topic`, for which `find_rejection_reason` returns ""."""
    topics = bag.list_topics(IMAGE_TYPES)
    topics = [
        candidate
        for candidate in topics
        if DEPTH_TOPIC_PATTERN.search(candidate)
        and candidate != image_topic
        and candidate.rpartition("/")[0] not in topics
    ]
    topics = (
        [select_topic(bag, IMAGE_TYPES, "depth image", "--depth-topic", requested_topic)] if requested_topic else topics
    )
    rejection_reasons = {candidate: find_rejection_reason(candidate) for candidate in topics}
    if len(candidates := [candidate for candidate in topics if not rejection_reasons[candidate]]) == 1:
        return candidates[0]
    if candidates:
        raise AmbiguousDepthError(bag, "depth", "--depth-topic", candidates)
    reasons = "".join(f" On {topic}, {reason}." for topic, reason in rejection_reasons.items())
    raise SensorUnavailableError(
        f"{bag.path} has no depth image for {image_topic}.{reasons or ' Specify one with --depth-topic.'}"
    )


def select_info_topic(bag: Bag, image_topic: str, requested_topic: str) -> str:
    """Return the `CameraInfo` topic for `image_topic`.

    That is `requested_topic` if it is set, or else the one in the image topic's namespace, or else the only one that is
    in no image topic's namespace.
    """
    info_topics = bag.list_topics([types.CAMERA_INFO])
    sibling_topics = {get_sibling_info_topic(bag, topic) for topic in bag.list_topics(IMAGE_TYPES)}
    candidates = [topic for topic in info_topics if topic == get_sibling_info_topic(bag, image_topic)] or [
        topic for topic in info_topics if topic not in sibling_topics
    ]
    if not candidates and not requested_topic:
        alternatives = f", or --camera-info-topic with one of: {', '.join(info_topics)}" if info_topics else ""
        raise SensorUnavailableError(
            f"{bag.path} has no CameraInfo for {image_topic} on {get_sibling_info_topic(bag, image_topic)}. "
            f"Give --calibration{alternatives}"
        )
    return select_topic(bag, [types.CAMERA_INFO], "CameraInfo", "--camera-info-topic", requested_topic, candidates)


def select_right_info_topic(bag: Bag, right_topic: str, left_info_topic: str, requested_topic: str) -> str:
    topic = (
        select_topic(bag, [types.CAMERA_INFO], "CameraInfo", "--right-camera-info-topic", requested_topic)
        if requested_topic
        else get_sibling_info_topic(bag, right_topic)
    )
    if topic == left_info_topic or topic not in bag.list_topics([types.CAMERA_INFO]):
        raise SensorUnavailableError(
            f"{bag.path} has no CameraInfo for the right image topic {right_topic}. "
            "Give --right-camera-info-topic or --calibration"
        )
    return topic


def get_sibling_info_topic(bag: Bag, topic: str) -> str:
    """Return the conventional `CameraInfo` topic name for the image `topic`, whether or not the bag contains it."""
    if candidates := realsense.list_info_topics(topic):
        return next((candidate for candidate in candidates if bag.message_counts[candidate]), candidates[0])
    namespace, slash, _ = topic.removesuffix("/compressed").rpartition("/")
    return f"{namespace}{slash}camera_info"


def _infer_right_topic(topic: str) -> str | None:
    """Return the right camera's topic name for the left `topic` by common driver conventions, or else None."""
    for left, right in STEREO_NAME_PAIRS:
        prefix, found, suffix = topic.rpartition(left)
        if found:
            return prefix + right + suffix
    return None
