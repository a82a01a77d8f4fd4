"""Subscribes to the IMU and the wheel odometry, and passes their samples to the tracker."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nav_msgs.msg import Odometry
from rclpy.node import Node
from rclpy.time_source import CLOCK_TOPIC
from sensor_msgs.msg import Imu

from xfeat_ros.io.calibration import ImuCalibration, read_imu_calibration
from xfeat_ros.io.camera_info import is_rectified
from xfeat_ros.io.imu_messages import ImuDecoder, ImuSample
from xfeat_ros.io.messages import build_pose_matrix, read_stamp_ns
from xfeat_ros.io.sensor_clocks import (
    IMU_CLOCK,
    WHEEL_CLOCK,
    LiveOffsetDetector,
    compute_imu_offset_ns,
    suggest_time_offsets,
)
from xfeat_ros.ros.adaptive_subscription import AdaptiveSubscription, TopicSource, drain_subscription
from xfeat_ros.ros.callback_groups import PolledCallbackGroup
from xfeat_ros.ros.camera_input import IMAGE_TOPIC, RETRANSMISSION_TIMEOUT_S
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup
from xfeat_ros.ros.serialised_sensors import parse_imu, parse_odometry
from xfeat_ros.tracking.result import PredictedState
from xfeat_ros.tracking.tracker import Tracker
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

# In messages: the QoS history depth, and also the length of the queue that waits for a frame or for the extrinsics.
QUEUE_DEPTH = 4000
IMU_TIMEOUT_S = 0.02  # for a live frame. It does not wait for wheel odometry, which is extrapolated.
IMU_SETTINGS = (
    "optical_frame",
    "imu_topic",
    "accelerometer_topic",
    "imu_calibration",
    "imu_time_offset_s",
    "gyroscope_noise_density",
    "accelerometer_noise_density",
)
MESSAGE_PARSERS = {Imu: parse_imu, Odometry: parse_odometry}
WHEEL_SETTINGS = ("optical_frame", "wheel_odom_topic", "wheel_time_offset_s")
MAX_EXTRAPOLATION_NS = 80_000_000  # beyond the newest sample; the tracker's limit is 0.1 s
MAX_STAMP_NS = 2**31 * 10**9  # rclpy's Time, and therefore a TF lookup, raises for a negative or a larger stamp.


class _QueuedMessage(NamedTuple):
    stamp_ns: int  # on the camera's clock
    frame_id: str  # whose extrinsics the message needs
    fields: Any  # as its entry in `MESSAGE_PARSERS` returns them


class _SensorStream:
    """One sensor's messages, taken in batches: executor callbacks for a fast IMU would use much of a CPU core."""

    def __init__(
        self, node: Node, topic: str, message_type: type, offset_ns: int, add_message: Callable[[_QueuedMessage], None]
    ) -> None:
        """`offset_ns` is added to each stamp. `add_message` raises `InputError` if the extrinsics are unknown."""
        self.subscription = AdaptiveSubscription(
            node,
            [TopicSource(node.resolve_topic_name(topic), message_type)],
            QUEUE_DEPTH,
            lambda data: self._enqueue_message(*MESSAGE_PARSERS[message_type](data)),
            PolledCallbackGroup(),
            is_raw=True,
        )
        self.latest_stamp_ns: int | None = None  # None before the first message
        self.offset_detector = LiveOffsetDetector()
        self._queue: deque[_QueuedMessage] = deque(maxlen=QUEUE_DEPTH)
        self._offset_ns = offset_ns
        self._add_message = add_message
        self._extrinsics_problem = ""
        self._deadline_s: float | None = None

    @property
    def problem(self) -> str:
        topic = self.subscription.source.topic
        if self.latest_stamp_ns is None:
            return f"no message on {topic}"
        if not 0 <= self.latest_stamp_ns < MAX_STAMP_NS:
            description = "a negative stamp" if self.latest_stamp_ns < 0 else "a stamp beyond 2^31 s"
            return f"the latest message on {topic} has {description}, with its time offset, and is ignored"
        return self._extrinsics_problem

    def _enqueue_message(self, sensor_stamp_ns: int, frame_id: str, fields: Any) -> None:
        stamp_ns = sensor_stamp_ns + self._offset_ns
        self.latest_stamp_ns = stamp_ns
        if 0 <= stamp_ns < MAX_STAMP_NS:
            self._queue.append(_QueuedMessage(stamp_ns, frame_id, fields))

    def process_queue(self) -> None:
        """Pass the queued messages to `add_message` in order.

        A message whose extrinsics are unknown stays queued, as TF may still arrive, until a later one is accepted.
        """
        self._extrinsics_problem = ""
        unknown_frame_ids = set()
        retained: deque[_QueuedMessage] = deque(maxlen=QUEUE_DEPTH)
        for queued in self._queue:
            if queued.frame_id not in unknown_frame_ids:
                try:
                    self._add_message(queued)
                    retained.clear()
                    continue
                except InputError as error:
                    unknown_frame_ids.add(queued.frame_id)
                    self._extrinsics_problem = str(error)
            retained.append(queued)
        self._queue = retained

    def should_wait(self, has_samples: bool, timeout_s: float) -> bool:
        """Return True until `has_samples` is True or `timeout_s` expires.

        After a timeout, later frames do not wait until `has_samples` has been True again.
        """
        if has_samples:
            self._deadline_s = None
            return False
        self._deadline_s = self._deadline_s or time.monotonic() + timeout_s
        return time.monotonic() < self._deadline_s


class AuxiliarySensorInput:
    def __init__(self, node: Node, config: NodeConfig, tracker: Tracker, extrinsics: ExtrinsicsLookup) -> None:
        self._node = node
        self._tracker = tracker
        self._extrinsics = extrinsics
        self._config = NodeConfig()
        self._imu_streams: list[_SensorStream] = []  # of imu_topic and accelerometer_topic, if they are set
        self._wheel_streams: list[_SensorStream] = []  # one at most
        self._camera_frame_id: str | None = None  # None before the first image
        self._imu_calibration: ImuCalibration | None = None
        self._imu_decoder = ImuDecoder("")
        self._imu_extrinsics: dict[int, Array] = {}  # camera_from_imu, by index in `_imu_streams`
        self._is_enabled = False
        self.validate_config(config)
        self.configure(config)

    def validate_config(self, config: NodeConfig) -> None:
        """Raise `InputError` if `imu_calibration` or a topic parameter is invalid."""
        self._read_imu_calibration(config)
        if config.accelerometer_topic and not config.imu_topic:
            raise InputError("accelerometer_topic needs the gyroscope's topic as imu_topic")
        for name in ("imu_topic", "accelerometer_topic", "wheel_odom_topic"):
            try:
                topic = self._node.resolve_topic_name(getattr(config, name) or name)
            except Exception:  # rclpy's name validation errors share no base class.
                raise InputError(f"{name} is not a topic name: {getattr(config, name)!r}") from None
            if topic == self._node.resolve_topic_name("~/odom"):
                raise InputError(f"{name} must not be {topic}, which is the node's own odometry output")

    def configure(self, config: NodeConfig) -> None:
        """Apply `config`, and restart the streams of each sensor whose settings have changed."""
        previous, self._config = self._config, config
        affects_calibration = config.imu_calibration and config.rectified != previous.rectified
        if affects_calibration or any(getattr(config, name) != getattr(previous, name) for name in IMU_SETTINGS):
            self._restart_imu_streams(config)
        if any(getattr(config, name) != getattr(previous, name) for name in WHEEL_SETTINGS):
            self._restart_wheel_stream(config)
        self.update_subscriptions()

    def set_enabled(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.update_subscriptions()

    def update_subscriptions(self) -> None:
        """Adapt the subscriptions to their publishers, or close them if disabled. Then drain their queues."""
        for stream in self._imu_streams + self._wheel_streams:
            if self._is_enabled:
                stream.subscription.update()
            else:
                stream.subscription.close()
        self._drain_queues()

    def is_ready_for(self, header: Any, latest_image_stamp_ns: int) -> bool:
        """Pass the received samples to the tracker. Return False if the image with `header` should wait for more.

        `latest_image_stamp_ns` is that of the last image received, which is later than `header`'s in a backlog.
        """
        if not self.has_sensors:
            return True
        self._camera_frame_id = header.frame_id
        self._drain_queues()
        sample_flags = self._tracker.has_samples(read_stamp_ns(header.stamp))
        timeouts_s = (
            (RETRANSMISSION_TIMEOUT_S, RETRANSMISSION_TIMEOUT_S) if self._config.queue_frames else (IMU_TIMEOUT_S, 0)
        )
        is_ready = True
        for streams, has_samples, timeout_s in zip(
            (self._imu_streams, self._wheel_streams), sample_flags, timeouts_s, strict=True
        ):
            for stream in streams[:1]:
                if stream.latest_stamp_ns is not None:
                    stream.offset_detector.add_stamps(stream.latest_stamp_ns, latest_image_stamp_ns)
                is_ready &= not stream.should_wait(has_samples, timeout_s)
        return is_ready

    def find_present_stamp_ns(self) -> int | None:
        """Pass the received samples to the tracker, and return the latest stamp that it should predict, if any.

        That is the node's time. It is the newest sample's stamp if that is later, or if the node's clock is far ahead,
        as in a replay without use_sim_time.
        """
        if not (self._is_enabled and self.has_sensors):
            return None
        for subscription in self._node.subscriptions:
            if subscription.topic == CLOCK_TOPIC:  # The executor takes only a few ticks of simulated time a second.
                drain_subscription(subscription)
        self._drain_queues()
        now_ns: int = self._node.get_clock().now().nanoseconds
        streams = self._imu_streams[:1] + self._wheel_streams
        stamps_ns = [stream.latest_stamp_ns for stream in streams if stream.latest_stamp_ns is not None]
        if not stamps_ns:
            return None
        sample_ns = min(stamps_ns, key=lambda stamp_ns: abs(now_ns - stamp_ns))  # One may be on another clock.
        return now_ns if 0 <= now_ns - sample_ns <= MAX_EXTRAPOLATION_NS else sample_ns

    def predict_state(self, stamp_ns: int) -> PredictedState | None:
        return self._tracker.predict_state(stamp_ns)

    def suggest_time_offsets(self, estimates: dict[str, float]) -> dict[str, float]:
        """Return the values of the time offset parameters that would cancel the clock offsets in `estimates`."""
        return suggest_time_offsets(estimates, asdict(self._config))

    @property
    def has_sensors(self) -> bool:
        return bool(self._imu_streams or self._wheel_streams)

    @property
    def problems(self) -> list[str]:
        named_problems = [(IMU_CLOCK, self._imu_decoder.problem)]
        for clock, streams in ((IMU_CLOCK, self._imu_streams), (WHEEL_CLOCK, self._wheel_streams)):
            for stream in streams:
                named_problems.append((clock, stream.problem))
                if (offset_ns := stream.offset_detector.offset_ns) is not None:
                    named_problems.append((clock, clock.describe_offset(offset_ns, asdict(self._config))))
        return list(dict.fromkeys(f"{clock.sensor_name}: {problem}" for clock, problem in named_problems if problem))

    def _restart_imu_streams(self, config: NodeConfig) -> None:
        self._tracker.imu = None
        self._imu_calibration = self._read_imu_calibration(config)
        self._imu_extrinsics = {}
        self._imu_decoder = ImuDecoder(config.imu_topic, config.accelerometer_topic)
        offset_ns = compute_imu_offset_ns(config.imu_time_offset_s, self._imu_calibration)
        for stream in self._imu_streams:
            stream.subscription.close()
        sources = (config.imu_topic, self._add_imu), (config.accelerometer_topic, self._add_acceleration)
        self._imu_streams = [
            _SensorStream(self._node, topic, Imu, offset_ns, add_message) for topic, add_message in sources if topic
        ]

    def _restart_wheel_stream(self, config: NodeConfig) -> None:
        self._tracker.forget_odometry()
        for stream in self._wheel_streams:
            stream.subscription.close()
        topic = config.wheel_odom_topic
        offset_ns = round(1e9 * config.wheel_time_offset_s)
        self._wheel_streams = (
            [_SensorStream(self._node, topic, Odometry, offset_ns, self._add_odometry)] if topic else []
        )

    def _drain_queues(self) -> None:
        for stream in self._imu_streams + self._wheel_streams:
            stream.subscription.drain_queue()
            if self._camera_frame_id is not None:
                stream.process_queue()

    def _read_imu_calibration(self, config: NodeConfig) -> ImuCalibration | None:
        """Return the calibration of the camera on the node's image topic, or None if `imu_calibration` is empty."""
        if not config.imu_calibration:
            return None
        topic = self._node.resolve_topic_name(IMAGE_TOPIC[0])
        path = Path(config.imu_calibration).expanduser()
        return read_imu_calibration(path, topic, is_rectified(config.rectified, topic))

    def _add_imu(self, queued: _QueuedMessage) -> None:
        self._resolve_imu_extrinsics(0, queued)
        self._add_imu_samples(self._imu_decoder.add_imu_message(queued.stamp_ns, queued.fields))

    def _add_acceleration(self, queued: _QueuedMessage) -> None:
        self._resolve_imu_extrinsics(1, queued)
        self._add_imu_samples(self._imu_decoder.add_accelerometer_message(queued.stamp_ns, queued.fields))

    def _resolve_imu_extrinsics(self, stream_index: int, queued: _QueuedMessage) -> None:
        """Find the stream's extrinsics, unless they are known. Raise `InputError` if TF lacks them."""
        if stream_index in self._imu_extrinsics:
            return
        if self._imu_calibration:
            self._imu_extrinsics[stream_index] = self._imu_calibration.camera_from_imu
        else:
            imu_from_camera = self._extrinsics.frames.lookup_frame_from_camera(
                queued.frame_id, self._camera_frame_id or "", queued.stamp_ns
            )
            self._imu_extrinsics[stream_index] = np.linalg.inv(imu_from_camera)
        if len(self._imu_extrinsics) == len(self._imu_streams):
            camera_from_accelerometer = self._imu_extrinsics[len(self._imu_streams) - 1]
            self._imu_decoder.set_extrinsics(self._imu_extrinsics[0], camera_from_accelerometer)
            self._tracker.imu = self._config.build_imu(camera_from_accelerometer)

    def _add_imu_samples(self, samples: list[ImuSample]) -> None:
        for sample in samples:
            self._tracker.add_imu(*sample)

    def _add_odometry(self, queued: _QueuedMessage) -> None:
        pose = queued.fields
        base_from_camera = self._extrinsics.frames.lookup_base_from_camera(
            queued.frame_id, self._camera_frame_id or "", queued.stamp_ns
        )
        try:
            odom_from_camera = build_pose_matrix(pose.position, pose.orientation) @ base_from_camera
        except ValueError:
            odom_from_camera = np.full((4, 4), np.nan)
        self._tracker.add_odometry(queued.stamp_ns, odom_from_camera)
