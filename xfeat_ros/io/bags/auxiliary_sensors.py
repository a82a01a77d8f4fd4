"""Reads IMU samples and wheel odometry from a bag."""

from array import array
from collections import Counter, defaultdict

import numpy as np

from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.bags.topics import select_imu_topics, select_wheel_topic
from xfeat_ros.io.bags.transforms import PoseLog, TransformTree
from xfeat_ros.io.calibration import Calibration, read_imu_calibration
from xfeat_ros.io.camera_info import is_rectified
from xfeat_ros.io.frames import CameraFrames, normalise_frame_id
from xfeat_ros.io.imu_messages import ImuDecoder
from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.recording import ReadOptions, RecordedAuxiliarySensors, RecordedImu
from xfeat_ros.io.sensor_clocks import compute_imu_offset_ns
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

MIN_WHOLE_SAMPLE_SHARE = 0.1  # With fewer, a topic that ends without a reading is taken to lack it throughout.


def read_auxiliary_sensors(
    bag: Bag, tree: TransformTree, image_topic: str, options: ReadOptions, calibration: Calibration | None
) -> tuple[RecordedAuxiliarySensors, list[str]]:
    """Return the IMU and wheel odometry data that `options` enable, and notes that name their sources."""
    if not (options.imu or options.wheels):
        return RecordedAuxiliarySensors(), []
    camera_frame = normalise_frame_id(bag.read_first_message(image_topic).header.frame_id)
    imu = None
    imu_problem = ""
    wheels = None
    notes = []
    frames = CameraFrames(tree.lookup_transform, options.optical_frame)
    if options.imu:
        calibration_path = options.imu_calibration
        if calibration_path is None and calibration and calibration.has_imu_extrinsics:
            calibration_path = options.calibration
        imu_topics = list(select_imu_topics(bag, options).values())
        imu_calibration = (
            read_imu_calibration(calibration_path, image_topic, is_rectified(options.rectified, image_topic))
            if calibration_path
            else None
        )
        extrinsics = [
            imu_calibration.camera_from_imu
            if imu_calibration
            else _lookup_camera_from_imu(tree, frames, camera_frame, bag.read_first_message(topic).header.frame_id)
            for topic in imu_topics
        ]
        offset_ns = compute_imu_offset_ns(options.imu_time_offset_s, imu_calibration)
        imu, imu_problem = _read_imu(bag, imu_topics, extrinsics, offset_ns)
        source = f", with extrinsics from {calibration_path}" if calibration_path else ""
        notes.append(f"IMU: {' and '.join(imu_topics)}{source}.")
    if options.wheels:
        topic = select_wheel_topic(bag, options)
        offset_ns = round(1e9 * options.wheel_time_offset_s)
        wheels, wheel_notes = _read_wheel_odometry(bag, topic, tree, frames, camera_frame, offset_ns)
        notes += [f"Wheel odometry: {topic}.", *wheel_notes]
    return RecordedAuxiliarySensors(imu, wheels, imu_problem), notes


def _lookup_camera_from_imu(tree: TransformTree, frames: CameraFrames, camera_frame: str, imu_frame: str) -> Array:
    imu_frame = normalise_frame_id(imu_frame)
    if not tree.is_connected(camera_frame, imu_frame) or len(tree.get_dynamic_stamps_ns(camera_frame, imu_frame)):
        raise InputError(
            f"TF has no static transform between the IMU frame {imu_frame!r} and the camera frame {camera_frame!r}. "
            "Give --imu-calibration"
        )
    return np.linalg.inv(frames.lookup_frame_from_camera(imu_frame, camera_frame, 0))


def _read_imu(bag: Bag, topics: list[str], extrinsics: list[Array], offset_ns: int) -> tuple[RecordedImu | None, str]:
    """Return (the samples, ""), or (None, the problem) if the messages lack a reading.

    `topics` is the IMU's topic, or the gyroscope's and the accelerometer's. `extrinsics` has camera_from_imu for each.
    """
    decoder = ImuDecoder(*topics)
    decoder.set_extrinsics(extrinsics[0], extrinsics[-1])
    stamps_ns = array("q")
    readings = array("d")
    for topic, message in bag.read_intact_messages(topics):
        stamp_ns = read_stamp_ns(message.header.stamp) + offset_ns
        samples = decoder.add_imu_message(stamp_ns, message) if topic == topics[0] else []
        if topic in topics[1:]:
            samples += decoder.add_accelerometer_message(stamp_ns, message)
        for sample_stamp_ns, angular_velocity, acceleration in samples:
            stamps_ns.append(sample_stamp_ns)
            readings.extend((*angular_velocity, *acceleration))
    if decoder.problem and len(stamps_ns) < MIN_WHOLE_SAMPLE_SHARE * bag.message_counts[topics[0]]:
        return None, decoder.problem
    return RecordedImu.from_samples(extrinsics[-1], stamps_ns, readings), ""


def _read_wheel_odometry(
    bag: Bag, topic: str, tree: TransformTree, frames: CameraFrames, camera_frame: str, offset_ns: int
) -> tuple[Trajectory, list[str]]:
    """Return the trajectory of the camera's optical frame according to `topic`, and notes on ignored messages."""
    logs: dict[str, PoseLog] = defaultdict(PoseLog)  # by child frame
    message_counts: Counter[str] = Counter()
    for _, message in bag.read_intact_messages([topic]):
        base_frame = normalise_frame_id(message.child_frame_id)
        logs[base_frame].add(message)
        message_counts[base_frame] += 1
    stamps_ns = []
    poses = []
    problems = {}
    for base_frame, log in logs.items():
        if not tree.is_connected(base_frame, camera_frame):
            problems[base_frame] = (
                f"TF does not join {base_frame!r}, the child frame of {topic}, to the camera frame {camera_frame!r}"
            )
        elif odometry := log.to_trajectory():
            stamps_ns.append(odometry.stamps_ns + offset_ns)
            poses.append(
                odometry.poses @ _lookup_base_from_cameras(tree, frames, base_frame, camera_frame, stamps_ns[-1])
            )
    if not poses:
        raise InputError(next(iter(problems.values()), f"{topic} contains no valid pose"))
    notes = [f"{problem}. Ignored messages: {message_counts[frame]}." for frame, problem in problems.items()]
    return Trajectory.from_poses(np.concatenate(stamps_ns), np.concatenate(poses)), notes


def _lookup_base_from_cameras(
    tree: TransformTree, frames: CameraFrames, base_frame: str, camera_frame: str, stamps_ns: Array
) -> Array:
    """Return base_from_camera (N, 4, 4) at `stamps_ns` (N,), for the optical frame; NaN where a link is unknown."""
    base_from_image = tree.lookup_transforms(base_frame, camera_frame, stamps_ns)
    if len(valid_indices := np.flatnonzero(np.isfinite(base_from_image[:, 0, 0]))):
        # Called for its check: it raises if the camera frame may not be an optical frame.
        frames.lookup_base_from_camera(base_frame, camera_frame, int(stamps_ns[valid_indices[0]]))
    base_from_camera: Array = base_from_image @ frames.image_from_optical
    return base_from_camera
