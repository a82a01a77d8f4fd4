"""Camera streams that loop indefinitely, for the long-running benchmarks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from nav_msgs.msg import Odometry
from scaling import read_raw_frames
from sensor_msgs.msg import Imu

from xfeat_ros.evaluation import scene
from xfeat_ros.geometry.se3 import to_rotation_vector
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.messages import build_header_fields, build_pose_fields
from xfeat_ros.io.recording import OPTICAL_FRAME, RecordedFrame
from xfeat_ros.ros.messages import fill_message

FRAMES_PER_LOOP = 270
PERIOD_NS = 33_333_333
IMU_SAMPLES_PER_FRAME = 7
GRAVITY = np.array([0, 9.81, 0])
FINITE_DIFFERENCE_STEP_S = 1e-3


@dataclass(frozen=True)
class LoopedStream:
    sensor: str
    frames: list[RecordedFrame]
    loop_offset_ns: int = 0  # added to the stamps on each repetition. With 0, the stamps jump back.
    # For each frame, the IMU and wheel odometry messages that precede it, as (topic, stamp_ns, message).
    auxiliary_messages: list[list[tuple[str, int, Any]]] = field(default_factory=list)

    @property
    def period_s(self) -> float:
        return float(np.median(np.diff([frame.stamp_ns for frame in self.frames]))) / 1e9

    @property
    def auxiliary_topic_types(self) -> dict[str, type]:
        return {topic: type(message) for messages in self.auxiliary_messages[:1] for topic, _, message in messages}

    def iterate_frames(self) -> Iterator[tuple[RecordedFrame, list[tuple[str, Any]]]]:
        """Yield each frame with the (topic, message) pairs that precede it, in an infinite loop."""
        for offset_ns in itertools.count(0, self.loop_offset_ns):
            for frame, messages in itertools.zip_longest(self.frames, self.auxiliary_messages, fillvalue=()):
                stamped_messages = [
                    (topic, fill_message(message, {"header": build_header_fields(stamp_ns + offset_ns, OPTICAL_FRAME)}))
                    for topic, stamp_ns, message in messages
                ]
                yield replace(frame, stamp_ns=frame.stamp_ns + offset_ns), stamped_messages


def load_stream(path: Path, sensor: str) -> LoopedStream:
    return LoopedStream(sensor, list(read_raw_frames(path, sensor)))


def render_stream(sensor: str = "rgbd") -> LoopedStream:
    """Return colour frames along a closed trajectory through the room.

    For `sensor` rgbd, the stream includes IMU and wheel odometry messages, both in the camera's optical frame.
    """
    renderer = scene.Renderer()
    panels = scene.build_room()
    random = np.random.default_rng(0)
    frames = []
    auxiliary_messages = []
    for stamp_ns in range(10**9, 10**9 + FRAMES_PER_LOOP * PERIOD_NS, PERIOD_NS):
        pose = _compute_loop_pose(stamp_ns / 1e9)
        depth = None
        if sensor == "rgbd":
            depth = RawImage.from_array(np.rint(1000 * renderer.render_depth(panels, pose)).astype(np.uint16))
            wheel_odometry = fill_message(
                Odometry(), {"child_frame_id": OPTICAL_FRAME, "pose": {"pose": build_pose_fields(pose)}}
            )
            imu_stamps_ns = (
                stamp_ns + (index + 2 - IMU_SAMPLES_PER_FRAME) * PERIOD_NS // IMU_SAMPLES_PER_FRAME
                for index in range(IMU_SAMPLES_PER_FRAME)
            )
            imu_messages = [
                ("imu", imu_stamp_ns, _simulate_imu_message(imu_stamp_ns / 1e9, random))
                for imu_stamp_ns in imu_stamps_ns
            ]
            auxiliary_messages.append([*imu_messages, ("wheel_odom", stamp_ns, wheel_odometry)])
        image = RawImage.from_array(renderer(panels, pose))
        frames.append(RecordedFrame(stamp_ns, image, scene.CAMERA, "", secondary_image=depth))
    return LoopedStream(sensor, frames, FRAMES_PER_LOOP * PERIOD_NS, auxiliary_messages)


def _compute_loop_pose(time_s: float) -> np.ndarray:
    """Return the camera's pose (4, 4) at `time_s` on a trajectory with a period of `FRAMES_PER_LOOP` frames."""
    angle = 2 * math.pi * time_s / (FRAMES_PER_LOOP * PERIOD_NS / 1e9)
    fundamental = math.sin(angle)
    harmonic = math.sin(3 * angle)
    position = 1.1 * fundamental, 0.08 * harmonic, 0.7 - 0.7 * math.cos(angle)
    return scene.build_pose(position, (2 * harmonic - 5, -16 * fundamental, 3 * harmonic))


def _simulate_imu_message(time_s: float, random: np.random.Generator) -> Imu:
    """Return the IMU sample at `time_s`: central differences of `_compute_loop_pose`, plus bias and noise."""
    step_s = FINITE_DIFFERENCE_STEP_S
    previous, current, following = (_compute_loop_pose(time_s + offset_s) for offset_s in (-step_s, 0, step_s))
    rotation_vector = to_rotation_vector(previous[:3, :3].T @ following[:3, :3])
    angular_velocity = rotation_vector / (2 * step_s) + random.normal(0.01, 0.004, 3)
    acceleration = (previous - 2 * current + following)[:3, 3] / step_s**2
    specific_force = (acceleration - GRAVITY) @ current[:3, :3] + random.normal(0.02, 0.04, 3)
    vectors = {"angular_velocity": angular_velocity, "linear_acceleration": specific_force}
    fields = {name: dict(zip("xyz", vector.tolist(), strict=True)) for name, vector in vectors.items()}
    return fill_message(Imu(), fields)
