"""Subscribes to the camera, and queues each image with its secondary (right or depth) image and its calibration."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.camera_info import make_calibration_key
from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.recording import Capture
from xfeat_ros.ros.adaptive_subscription import AdaptiveSubscription, TopicSource, format_type_name
from xfeat_ros.ros.calibration_input import CalibrationInput, CameraInfoVersion
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.delivery import DeliveryCheck
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup
from xfeat_ros.ros.synchroniser import Synchroniser
from xfeat_ros.utils.stamps import StampHistory

# The middleware holds this many images while a frame is being tracked, so that drops happen here and are counted.
LIVE_HISTORY_DEPTH = 32
QUEUED_HISTORY_DEPTH = 400  # with queue_frames
MAX_QUEUE_BYTES = 1 << 30
# The middleware may take 3 s to retransmit a message. A replay waits this long for its first CameraInfo, since an
# image that was tracked before it would make the poses differ between replays.
RETRANSMISSION_TIMEOUT_S = 4.0
# The camera counts as stalled after this many frame periods without a frame, clamped to the two timeouts.
STALL_TIMEOUT_PERIODS = 2.5
MIN_STALL_TIMEOUT_S = 0.5
MAX_STALL_TIMEOUT_S = 4.0
# Each topic is (default name, the launch argument that remaps it).
IMAGE_TOPIC = ("camera/image_raw", "image_topic")
INFO_TOPIC = ("camera/camera_info", "camera_info_topic")
SENSOR_TOPICS = {  # (image topics, CameraInfo topics)
    "mono": ([IMAGE_TOPIC], [INFO_TOPIC]),
    "stereo": (
        [IMAGE_TOPIC, ("camera/right/image_raw", "right_topic")],
        [INFO_TOPIC, ("camera/right/camera_info", "right_camera_info_topic")],
    ),
    "rgbd": ([IMAGE_TOPIC, ("camera/depth/image_raw", "depth_topic")], [INFO_TOPIC]),
}


@dataclass(frozen=True)
class QueuedFrame:
    images: tuple[Any, ...]
    infos: tuple[CameraInfoVersion | None, ...]  # the latest when the images arrived

    @property
    def size_bytes(self) -> int:
        return sum(len(image.data) for image in self.images)


class CameraInput:
    def __init__(
        self,
        node: Node,
        image_node: Node,
        config: NodeConfig,
        extrinsics: ExtrinsicsLookup,
        on_frame: Callable[[bool], None],
        loss_remedy: str,
    ) -> None:
        """`image_node` owns the image subscriptions. `loss_remedy` is appended to each warning about lost images.

        `on_frame` receives True if the frame is complete, and False if it should wait for pending messages.
        """
        self.received_frame_count = 0
        self.dropped_frame_count = 0
        self.image_message_count = 0  # of both streams
        self.calibration = CalibrationInput(node, extrinsics)
        self.is_enabled = False
        self._image_node = image_node
        self._loss_remedy = loss_remedy
        self._delivery_checks = [DeliveryCheck(), DeliveryCheck()]  # by stream index
        self._node = node
        self._on_frame = on_frame
        self._config = config
        self._queue: deque[QueuedFrame] = deque()
        self._queue_bytes = 0
        self._info_deadline_s = 0.0
        self._last_frame_s = time.monotonic()
        self._frame_ids: list[str] = []  # of the latest image pair
        self._image_subscriptions: list[AdaptiveSubscription] = []
        self._info_subscriptions: list[AdaptiveSubscription] = []
        self._latest_infos: list[CameraInfoVersion | None] = [None, None]
        self._last_image_times_s = [0.0, 0.0]  # by stream index
        self._arrival_times = StampHistory()
        self.latest_stamp_ns = 0  # of the last image received
        self._synchroniser = self.create_synchroniser(config)
        self._create_subscriptions()

    def create_synchroniser(self, config: NodeConfig) -> Synchroniser | None:
        """Return a synchroniser, or None for a mono sensor. Raise `InputError` if `message_filters` is missing."""
        if config.sensor == "mono":
            return None
        return Synchroniser(config.max_pair_gap_s, self._enqueue_frame, self._count_drop)

    def configure(self, config: NodeConfig) -> None:
        """Apply `config`. A change of `sensor` drops the queued frames and replaces the secondary subscriptions."""
        previous, self._config = self._config, config
        if (config.sensor, config.max_pair_gap_s) != (previous.sensor, previous.max_pair_gap_s):
            self._synchroniser = self.create_synchroniser(config)
        if config.sensor != previous.sensor:
            self._drop_all_frames()
            self._create_subscriptions()
        for subscription in self._image_subscriptions:
            subscription.depth = self._history_depth

    def set_enabled(self, is_enabled: bool) -> None:
        """Open or close the image subscriptions. Those to CameraInfo stay open, as it may be published only once."""
        if is_enabled == self.is_enabled:
            return
        self.is_enabled = is_enabled
        self._last_frame_s = time.monotonic()
        self._synchroniser = self.create_synchroniser(self._config)
        self._drop_all_frames()
        for subscription in self._image_subscriptions:
            subscription.close()
        self.update_subscriptions()

    def update_subscriptions(self) -> None:
        """Adapt the subscriptions to their publishers, and release the unpaired images if both streams have stopped."""
        for subscription in self._info_subscriptions + self._image_subscriptions * self.is_enabled:
            subscription.update()
        if self._synchroniser and time.monotonic() > max(self._last_image_times_s) + RETRANSMISSION_TIMEOUT_S:
            self._synchroniser.release_all()

    def drain_camera_infos(self) -> None:
        """Process the `CameraInfo` messages that the middleware has queued, without the executor."""
        for subscription in self._info_subscriptions:
            subscription.drain_queue()

    @property
    def pending_frame_count(self) -> int:
        return len(self._queue) + (self._synchroniser.pending_image_count if self._synchroniser else 0)

    @property
    def stall_duration_s(self) -> float:
        """The time since the last complete frame if it exceeds the stall timeout, and otherwise 0."""
        elapsed_s = time.monotonic() - self._last_frame_s
        return elapsed_s if self.is_enabled and elapsed_s > self._stall_timeout_s else 0.0

    @property
    def camera(self) -> Camera | None:
        return self._resolve_camera(self._latest_infos[: len(self._info_subscriptions)])

    @property
    def next_header(self) -> Any:
        """The header of the oldest queued image, or None if the queue is empty."""
        return self._queue[0].images[0].header if self._queue else None

    def pop_frame(self) -> tuple[Capture, Camera | None] | None:
        """Remove the oldest frame and return it with its camera. Return None if no frame is ready to be tracked."""
        if not self._queue:
            return None
        infos = [queued or latest for queued, latest in zip(self._queue[0].infos, self._latest_infos, strict=False)]
        if not all(infos) and self._config.queue_frames and time.monotonic() < self._info_deadline_s:
            return None
        image, secondary_image, *_ = *self._pop_oldest_frame().images, None
        if secondary_image is not None:
            self._frame_ids = [image.header.frame_id, secondary_image.header.frame_id]
        capture = Capture(
            read_stamp_ns(image.header.stamp),
            image,
            frame_id=image.header.frame_id,
            secondary_image=secondary_image,
            depth_unit_m=self._config.depth_unit_m,
        )
        return capture, self._resolve_camera(infos)

    def describe_image_loss(self) -> str:
        """Return a warning if the stamps of a stream show that its images are being lost, or else ""."""
        losses = [
            f"{missing_fraction:.0%} of the images on {subscription.source}"
            for subscription, check in zip(self._image_subscriptions, self._delivery_checks, strict=False)
            if (missing_fraction := check.get_missing_fraction())
        ]
        if not losses:
            return ""
        return (
            f"Gaps in the stamps show that {' and '.join(losses)} do not arrive. If the camera publishes every image, "
            f"they are lost in transport. {self._loss_remedy}"
        )

    def describe_stall(self) -> str:
        """Return a warning that names the stream without images, or the stamp offset that prevents pairing."""
        for subscription, (_, launch_argument), last_image_s in zip(
            self._image_subscriptions, SENSOR_TOPICS[self._config.sensor][0], self._last_image_times_s, strict=False
        ):
            if self._synchroniser is None or time.monotonic() > last_image_s + self._stall_timeout_s:
                return self._describe_stalled_stream(subscription, launch_argument)
        assert self._synchroniser is not None
        primary_stamp_ns, secondary_stamp_ns = (history.latest_ns for history in self._synchroniser.stamp_histories)
        primary_source, secondary_source = (
            f"{subscription.source.topic} ({'; '.join(subscription.describe_publishers())})"
            for subscription in self._image_subscriptions
        )
        return (
            f"Images on {primary_source} and {secondary_source} do not pair up: their latest stamps are "
            f"{abs(primary_stamp_ns - secondary_stamp_ns) / 1e9:.3f} s apart, and max_pair_gap_s is "
            f"{self._config.max_pair_gap_s}. Stamp both with the same clock, or increase max_pair_gap_s."
        )

    def _describe_stalled_stream(self, subscription: AdaptiveSubscription, launch_argument: str) -> str:
        """Return a warning that lists the publishers of `subscription`, or else the other image topics."""
        if publishers := subscription.describe_publishers():
            message = (
                f"No image on {subscription.source}. Its publishers offer: {'; '.join(publishers)}. Check that the "
                "camera is streaming Image or CompressedImage."
            )
            if subscription.source.reliable:
                return message
            return (
                f"{message} Large best-effort images can be lost: make the camera's QoS reliable. {self._loss_remedy}"
            )
        image_types = {format_type_name(Image), format_type_name(CompressedImage)}
        own_topics = [self._node.resolve_topic_name("~/tracks")]
        own_topics += [image_subscription.source.topic for image_subscription in self._image_subscriptions]
        other_topics = [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if image_types & set(types) and topic not in own_topics
        ]
        hint = f"Images are on {', '.join(other_topics)}: set {launch_argument}" if other_topics else "Start the camera"
        return f"No image on {subscription.source.topic}, which has no publisher. {hint}."

    @property
    def _stall_timeout_s(self) -> float:
        if (period_s := self._arrival_times.period_ns / 1e9) == math.inf:
            return MIN_STALL_TIMEOUT_S
        return min(max(MIN_STALL_TIMEOUT_S, STALL_TIMEOUT_PERIODS * period_s), MAX_STALL_TIMEOUT_S)

    @property
    def _history_depth(self) -> int:
        return QUEUED_HISTORY_DEPTH if self._config.queue_frames else LIVE_HISTORY_DEPTH

    def _create_subscriptions(self) -> None:
        """Subscribe to the topics of the configured sensor.

        The primary camera's subscriptions are kept, as its CameraInfo may be published only once.
        """
        for subscription in self._image_subscriptions[1:] + self._info_subscriptions[1:]:
            subscription.close()
        del self._image_subscriptions[1:], self._info_subscriptions[1:]
        self._delivery_checks[1] = DeliveryCheck()
        image_topics, info_topics = (
            [self._node.resolve_topic_name(name) for name, _ in topics] for topics in SENSOR_TOPICS[self._config.sensor]
        )
        for index, topic in list(enumerate(info_topics))[len(self._info_subscriptions) :]:
            sources = [TopicSource(topic, CameraInfo, latched=True)]
            self._info_subscriptions.append(AdaptiveSubscription(self._node, sources, 1, partial(self._on_info, index)))
        for index, topic in list(enumerate(image_topics))[len(self._image_subscriptions) :]:
            transport = "compressedDepth" if index and self._config.sensor == "rgbd" else "compressed"
            sources = [
                TopicSource(topic, Image),
                TopicSource(topic, CompressedImage),
                TopicSource(f"{topic}/{transport}", CompressedImage),
            ]
            if topic.endswith(f"/{transport}"):
                sources = [sources[1], sources[0]]
            self._image_subscriptions.append(
                AdaptiveSubscription(self._image_node, sources, self._history_depth, partial(self._on_image, index))
            )
        self.update_subscriptions()

    def _on_info(self, stream_index: int, info: CameraInfo) -> None:
        latest = self._latest_infos[stream_index]
        # Most cameras republish an unchanged CameraInfo with every image.
        if latest is None or make_calibration_key(info) != make_calibration_key(latest.message):
            self._latest_infos[stream_index] = CameraInfoVersion(info)
            self._on_frame(False)

    def _on_image(self, stream_index: int, image: Any) -> None:
        if not self.received_frame_count:
            self._info_deadline_s = time.monotonic() + RETRANSMISSION_TIMEOUT_S
        self._last_image_times_s[stream_index] = time.monotonic()
        if stream_index == 0:
            self.received_frame_count += 1
            self._arrival_times.add(time.monotonic_ns())
            self.latest_stamp_ns = read_stamp_ns(image.header.stamp)
        self._delivery_checks[stream_index].add(read_stamp_ns(image.header.stamp))
        if self._synchroniser is None:
            self._enqueue_frame(image)
        else:
            self._synchroniser.add(stream_index, image)
            if not self._config.queue_frames:  # A replay's streams may arrive in bursts.
                self._synchroniser.release_overdue()
        self.image_message_count += 1
        if self._queue:
            self._on_frame(all(self._queue[0].infos))

    def _enqueue_frame(self, *images: Any) -> None:
        """Queue a frame. Drop all older frames, or with `queue_frames` only those beyond `MAX_QUEUE_BYTES`."""
        if len(images) == len(self._image_subscriptions):
            self._last_frame_s = time.monotonic()
        self._queue.append(QueuedFrame(images, tuple(self._latest_infos[: len(self._info_subscriptions)])))
        self._queue_bytes += self._queue[-1].size_bytes
        while len(self._queue) > 1 and (not self._config.queue_frames or self._queue_bytes > MAX_QUEUE_BYTES):
            self._drop_oldest_frame()

    def _drop_all_frames(self) -> None:
        while self._queue:
            self._drop_oldest_frame()

    def _drop_oldest_frame(self) -> None:
        self._pop_oldest_frame()
        self._count_drop()

    def _count_drop(self) -> None:
        self.dropped_frame_count += 1

    def _pop_oldest_frame(self) -> QueuedFrame:
        self._queue_bytes -= self._queue[0].size_bytes
        return self._queue.popleft()

    def _resolve_camera(self, infos: list[CameraInfoVersion | None]) -> Camera | None:
        """Return the camera for `infos`, one per subscription, or None with the cause in `calibration.problem`."""
        infos_by_topic = {}
        for info, subscription, (_, launch_argument) in zip(
            infos, self._info_subscriptions, SENSOR_TOPICS[self._config.sensor][1], strict=True
        ):
            topic = subscription.source.topic
            if info is None:
                self.calibration.problem = f"No pose: no CameraInfo on {topic}. Publish it, or set {launch_argument}."
                return None
            infos_by_topic[topic] = info
        if len(infos_by_topic) < len(infos):
            self.calibration.problem = f"No pose: both cameras' CameraInfo is on {topic}. Set {launch_argument}."
            return None
        image_topic = self._image_subscriptions[0].source.topic
        return self.calibration.resolve_camera(self._config, image_topic, infos_by_topic, self._frame_ids)
