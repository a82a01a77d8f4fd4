"""Finds the reference sensors for `eval`'s report, and the topic names for its settings table."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from xfeat_ros.evaluation.references import References
from xfeat_ros.io.bags import topics, types
from xfeat_ros.io.bags.camera import BagCamera
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.recording import ReadOptions, Recording
from xfeat_ros.utils.errors import InputError

# A topic that serves as the ground truth is also treated as wheel odometry only under one of these usual names.
WHEEL_TOPIC_NAME = re.compile(r"^/?odom$|wheel|controller/odom$")


def find_dataset_references(path: Path, options: ReadOptions, recording: Recording) -> References:
    """Return the references of the data set at `path`: its IMU if it has one, even if the tracker does not use it."""
    imu = recording.auxiliary_sensors.imu
    if imu is None and path.is_dir():
        with suppress(InputError):  # Most data sets have no IMU.
            imu = open_recording(path, replace(options, imu=True, ground_truth="none")).auxiliary_sensors.imu
    return References(imu, is_imu_used=options.imu)


def find_bag_references(
    bag: Bag, options: ReadOptions, recording: Recording, selected_topics: dict[str, str], base_frame: str
) -> tuple[References, list[str]]:
    """Return the references, and notes on those that the tracker does not use."""
    imu = recording.auxiliary_sensors.imu
    wheels = recording.auxiliary_sensors.wheels
    notes = []
    is_truth_wheels = False
    camera_only_options = replace(options, imu=False, wheels=False, ground_truth="none")
    if not options.imu and bag.list_topics([types.IMU]):
        try:
            sensors = BagCamera(bag, replace(camera_only_options, imu=True)).open().auxiliary_sensors
            if (imu := sensors.imu) is None:
                raise InputError(sensors.imu_problem)
            notes.append(f"IMU: {' and '.join(topics.select_imu_topics(bag, options).values())}.")
        except InputError as error:
            notes.append(f"The run is not compared with an IMU: {error}.")
    if wheels is None and topics.list_wheel_topics(bag, options):
        try:
            topic = topics.select_wheel_topic(bag, options)
            is_truth = topic == selected_topics.get("ground_truth")
            is_truth_wheels = is_truth and bool(WHEEL_TOPIC_NAME.search(topic))
            if is_truth_wheels or not is_truth:
                wheel_options = replace(camera_only_options, wheels=True, wheel_odom_topic=topic)
                wheels = BagCamera(bag, wheel_options).open().auxiliary_sensors.wheels
                notes.append(f"Wheel odometry: {topic}.")
        except InputError as error:
            notes.append(f"The run is not compared with wheel odometry: {error}.")
    base_from_camera = None
    header = bag.read_first_message(selected_topics["image_topic"]).header
    if base_frame:
        with suppress(InputError):  # A hand-held camera has no base.
            base_from_camera = recording.tf.lookup_base_from_camera(
                base_frame, header.frame_id, read_stamp_ns(header.stamp)
            )
    return References(imu, wheels, base_from_camera, options.imu, options.wheels, is_truth_wheels), notes


def list_camera_topics(camera: BagCamera) -> dict[str, str]:
    """Return the topics in use, keyed by option name."""
    streams = camera.streams
    selected = {"image_topic": streams.image_topic}
    selected |= dict(zip(("camera_info_topic", "right_camera_info_topic"), streams.info_topics, strict=False))
    if streams.secondary_topic:
        selected["right_topic" if camera.sensor == "stereo" else "depth_topic"] = streams.secondary_topic
    return selected
