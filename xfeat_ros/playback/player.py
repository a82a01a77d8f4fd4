"""Publishes a recording to the node over DDS, at the rate of its stamps."""

import subprocess
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import CameraInfo

from xfeat_ros.evaluation.log import FrameRecord, RunLog
from xfeat_ros.io.messages import build_camera_messages
from xfeat_ros.io.recording import RecordedFrame, UnpairedImageError
from xfeat_ros.msg import Matches
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.messages import build_camera_message
from xfeat_ros.utils.errors import InputError, XFeatError

PRELOAD_BYTES = 400 << 20  # Rendering or decoding during playback would compete with the node for the CPU.
START_TIMEOUT_S = 300  # The first start compiles the kernels, and may download the weights.
DISCOVERY_DELAY_S = 0.5  # A publisher and a subscriber discover their connection independently.
MAX_FRAME_INTERVAL_S = 1.0
RESULT_TIMEOUT_S = 5.0
HISTORY_DEPTH = 100
MAX_PENDING_FRAMES = 30  # With queue_frames, playback blocks at this backlog, so that no bag outruns the node.


def validate_frames(frames: Iterator[RecordedFrame], sensor: str, raw: bool) -> Iterator[RecordedFrame]:
    """Yield `frames`, with an `InputError` as the `image` of each unusable frame.

    With `raw`, the images are decompressed, as a camera driver publishes them.
    """
    for frame in frames:
        try:
            yield frame.decompress_images(sensor) if raw or isinstance(frame.secondary_image, InputError) else frame
        except InputError as error:
            yield replace(frame, image=error)


def preload_frames(frames: Iterator[RecordedFrame]) -> Iterator[RecordedFrame]:
    """Read the first `PRELOAD_BYTES` of `frames` now, and return an iterator over all of them.

    An `InputError` during preloading is raised by that iterator, after the frames that precede it.
    """
    preloaded_frames = deque[RecordedFrame]()
    size_bytes = 0
    read_error = None
    try:
        while size_bytes < PRELOAD_BYTES and (frame := next(frames, None)):
            preloaded_frames.append(frame)
            size_bytes += sum(len(getattr(image, "data", ())) for image in (frame.image, frame.secondary_image))
    except InputError as error:
        read_error = error

    def iterate_frames() -> Iterator[RecordedFrame]:
        while preloaded_frames:
            yield preloaded_frames.popleft()
        if read_error:
            raise read_error
        yield from frames

    return iterate_frames()


class LivePlayer(SpinningNode):
    """Publishes the camera topics and subscribes to the results. Each frame is logged, as processed or as dropped."""

    def __init__(self, node_process: subprocess.Popen[bytes], log: RunLog, sensor: str, queue_frames: bool) -> None:
        super().__init__("xfeat_demo")
        self.backend: str | None = None
        self._process = node_process
        self._log = log
        self._sensor = sensor
        self._queue_frames = queue_frames
        self._pending_frames: deque[tuple[RecordedFrame, float]] = deque()  # with the time of publication
        self._result_times_s: list[float] = []
        self._camera_publishers: dict[str, Any] = {}  # by topic
        self.create_subscription(Matches, "xfeat/matches", self._on_matches, HISTORY_DEPTH)
        self.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 1)

    @property
    def rate_hz(self) -> float:
        times_s = self._result_times_s
        return (len(times_s) - 1) / (times_s[-1] - times_s[0]) if len(times_s) > 1 else 0

    def play(self, frames: Iterator[RecordedFrame], stop_signals: list[int]) -> Iterator[None]:
        """Publish `frames`, and yield after each. An entry in `stop_signals` interrupts the wait for the node."""
        publish_time_s = 0.0
        previous_stamp_ns = 0
        for frame in frames:
            if isinstance(frame.image, InputError):
                self._pending_frames.append((frame, 0))
                yield
                continue
            messages = {
                topic: build_camera_message(fields) for topic, fields in build_camera_messages(frame, self._sensor)
            }
            if not self._camera_publishers:
                self._connect_to_node(messages, stop_signals)
                publish_time_s = time.monotonic()
                previous_stamp_ns = frame.stamp_ns
            publish_time_s += min(MAX_FRAME_INTERVAL_S, max(0.0, (frame.stamp_ns - previous_stamp_ns) / 1e9))
            previous_stamp_ns = frame.stamp_ns
            self.spin_until(self._check_node_process, max(1e-4, publish_time_s - time.monotonic()))
            if self._queue_frames and not self.spin_until(
                lambda: len(self._pending_frames) < MAX_PENDING_FRAMES, RESULT_TIMEOUT_S
            ):
                self._drop_pending_frames()
            self._pending_frames.append((frame, time.perf_counter()))
            # A frame may have no message for the last topic.
            for publisher, message in zip(self._camera_publishers.values(), messages.values(), strict=False):
                publisher.publish(message)
            yield

    def wait_for_results(self) -> None:
        """Wait for the pending frames until the node exits or `RESULT_TIMEOUT_S` passes without a result."""
        while (pending_count := len(self._pending_frames)) and self._process.poll() is None:
            if not self.spin_until(
                lambda: len(self._pending_frames) < pending_count or self._process.poll() is not None, RESULT_TIMEOUT_S
            ):
                break
        self._drop_pending_frames()

    def _connect_to_node(self, messages: dict[str, Any], stop_signals: list[int]) -> None:
        """Create a publisher for each topic of `messages`, wait for the node to subscribe, and send the CameraInfos."""
        self._camera_publishers = {
            topic: self.create_publisher(type(message), topic, HISTORY_DEPTH) for topic, message in messages.items()
        }

        def is_connected() -> bool:
            if stop_signals:
                raise KeyboardInterrupt
            self._check_node_process()
            publishers = self._camera_publishers.values()
            return all(publisher.get_subscription_count() for publisher in publishers) and bool(self.backend)

        if not self.spin_until(is_connected, START_TIMEOUT_S):
            raise XFeatError(f"The node did not subscribe to {', '.join(messages)} within {START_TIMEOUT_S} s")
        self.spin_until(self._check_node_process, DISCOVERY_DELAY_S)
        for topic, message in messages.items():
            if isinstance(message, CameraInfo):
                self._camera_publishers[topic].publish(message)
        self.spin_until(self._check_node_process, DISCOVERY_DELAY_S)

    def _check_node_process(self) -> None:
        """Raise if the node has exited: `InputError` if there are results to report, and otherwise `XFeatError`."""
        if (exit_status := self._process.poll()) is not None:
            error_type = InputError if self._result_times_s else XFeatError
            raise error_type(f"The node exited with status {exit_status}")

    def _on_diagnostics(self, report: DiagnosticArray) -> None:
        self.backend = next(
            (pair.value for status in report.status for pair in status.values if pair.key == "backend"), None
        )

    def _on_matches(self, matches: Matches) -> None:
        now_s = time.perf_counter()
        record = FrameRecord.from_message(matches)
        if all(frame.stamp_ns != record.stamp_ns for frame, _ in self._pending_frames):
            return
        while self._pending_frames[0][0].stamp_ns != record.stamp_ns:  # The node publishes results in order.
            self._drop_oldest_frame()
        frame, publish_time_s = self._pending_frames.popleft()
        self._result_times_s.append(now_s)
        self._log.add(record, frame.image, 1e3 * (now_s - publish_time_s))

    def _drop_oldest_frame(self) -> None:
        """Log the oldest pending frame as dropped, with a problem unless it was unpaired or skipped by a live node."""
        frame, _ = self._pending_frames.popleft()
        no_result_cause = "the node published no result" if self._queue_frames else ""
        cause = frame.image if isinstance(frame.image, InputError) else no_result_cause
        problem = f"{frame.origin}: {cause}" if cause and not isinstance(cause, UnpairedImageError) else ""
        self._log.drop(frame.stamp_ns, problem)

    def _drop_pending_frames(self) -> None:
        while self._pending_frames:
            self._drop_oldest_frame()
