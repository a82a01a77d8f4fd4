"""Fills a `RunLog` by tracking a recording offline, or from a node's recorded `Matches` messages."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from xfeat_ros.evaluation.log import DROPPED, FrameRecord, RunLog
from xfeat_ros.io.recording import (
    MissingImageError,
    RecordedAuxiliarySensors,
    RecordedFrame,
    Recording,
    UnpairedImageError,
)
from xfeat_ros.io.rectified_check import RectifiedCheck
from xfeat_ros.io.sensor_clocks import IMU_CLOCK, MAX_ESTIMATED_OFFSET_NS, WHEEL_CLOCK, find_recorded_offset_ns
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.tracking.tracker import Tracker
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

PREFETCH_COUNT = 4
MAX_GAP_FRAMES = 100_000  # Limits memory use if a corrupt frame_index implies a larger gap.
MAX_INITIAL_FAILURE_COUNT = 10  # The run stops if its first frames, this many, are all invalid.
# The largest offset between a frame and a sensor sample that it uses: the clock offset, and a gap between samples.
SAMPLE_MARGIN_NS = MAX_ESTIMATED_OFFSET_NS + 300_000_000

Item = TypeVar("Item")
Sink = Callable[[RecordedFrame, Array, TrackResult], None]


class AlreadyRectifiedError(Exception):
    """The images were detected as already rectified, so the run must restart with `rectified` set to true."""


def track_frames(
    recording: Recording,
    tracker: Tracker,
    log: RunLog,
    sinks: Iterable[Sink],
) -> Iterator[None]:
    """Track each frame of `recording`, add the result to `log`, and pass it to `sinks`.

    Yields after each frame, so that the caller can show progress or stop.
    """
    feed = AuxiliarySensorFeed(recording.auxiliary_sensors, tracker)
    rectified_check = None
    rejected_count = 0
    for frame, images in _prefetch_items(_try_decode_frame(frame, tracker.config.sensor) for frame in recording.frames):
        try:
            if isinstance(images, InputError):
                raise images
            rectified_check = rectified_check or RectifiedCheck(frame.camera, recording.rectified_camera)
            rectified_check.add_images(images["image"], images.get("right"))
            if rectified_check.is_rectified:
                raise AlreadyRectifiedError
            tracker.camera = frame.camera
            feed.advance(frame.stamp_ns)
            result = tracker.track(stamp_ns=frame.stamp_ns, **images)
        except InputError as error:
            log.drop(frame.stamp_ns, "" if isinstance(error, UnpairedImageError) else f"{frame.origin}: {error}")
            rejected_count += not isinstance(error, MissingImageError | UnpairedImageError)
            if len(log) == rejected_count == MAX_INITIAL_FAILURE_COUNT:
                return
        else:
            rectified_check.add_result(result)
            log.add(FrameRecord.from_result(result), frame.image)
            for sink in sinks:
                sink(frame, images["image"], result)
        yield


def log_unusable_sensors(sensors: RecordedAuxiliarySensors, settings: Mapping[str, Any], log: RunLog) -> None:
    """Add the problems that only the whole recording shows to `log`: an absent reading, or another clock."""
    image_stamps_ns = log.rows["stamp_ns"][log.rows["state"] != DROPPED]
    if sensors.imu_problem:
        log.replace_sensor_problems(IMU_CLOCK.sensor_name, sensors.imu_problem, len(image_stamps_ns))
    for clock, samples in ((IMU_CLOCK, sensors.imu), (WHEEL_CLOCK, sensors.wheels)):
        if samples and (offset_ns := find_recorded_offset_ns(samples.stamps_ns, image_stamps_ns)) is not None:
            problem = clock.describe_offset(offset_ns, settings)
            log.replace_sensor_problems(clock.sensor_name, problem, len(image_stamps_ns))


def log_recorded_matches(messages: Iterator[Any], log: RunLog) -> Iterator[None]:
    """Add each `Matches` message to `log`, and yield after each. Gaps in `frame_index` count as dropped frames."""
    last_frame_index: int | None = None
    last_stamp_ns = 0
    missed_count = 0
    for message in messages:
        record = FrameRecord.from_message(message)
        if last_frame_index is not None and (gap := message.frame_index - last_frame_index) > 1:
            for step in range(1, min(gap, MAX_GAP_FRAMES)):
                log.drop(last_stamp_ns + (record.stamp_ns - last_stamp_ns) * step // gap)
            missed_count += gap - 1
        last_frame_index = message.frame_index
        last_stamp_ns = record.stamp_ns
        log.add(record)
        yield
    if missed_count:
        log.notes.append(f"The recorder missed {missed_count} messages, whose frames count as dropped.")


class AuxiliarySensorFeed:
    """Feeds a tracker the recorded IMU and wheel odometry samples that a node with `queue_frames` would wait for."""

    def __init__(self, sensors: RecordedAuxiliarySensors, tracker: Tracker) -> None:
        self._sensors = sensors
        self._tracker = tracker
        self._last_stamp_ns: int | None = None

    def advance(self, stamp_ns: int) -> None:
        """Add the new samples up to `stamp_ns + SAMPLE_MARGIN_NS` to the tracker."""
        last_stamp_ns = self._last_stamp_ns
        self._last_stamp_ns = stamp_ns
        sensors = self._sensors
        start_ns = (
            stamp_ns - SAMPLE_MARGIN_NS
            if last_stamp_ns is None or last_stamp_ns > stamp_ns
            else last_stamp_ns + SAMPLE_MARGIN_NS
        )
        span_ns = start_ns, stamp_ns + SAMPLE_MARGIN_NS
        if sensors.imu:
            for index in range(*np.searchsorted(sensors.imu.stamps_ns, span_ns)):
                self._tracker.add_imu(sensors.imu.stamps_ns[index], *sensors.imu.values[index].reshape(2, 3))
        if sensors.wheels:
            for index in range(*np.searchsorted(sensors.wheels.stamps_ns, span_ns)):
                self._tracker.add_odometry(sensors.wheels.stamps_ns[index], sensors.wheels.poses[index])


def _try_decode_frame(frame: RecordedFrame, sensor: str) -> tuple[RecordedFrame, dict[str, Array] | InputError]:
    """Return `frame` with its decoded images, or with the `InputError` that decoding raised."""
    try:
        return frame, frame.decode_images(sensor)
    except InputError as error:
        return frame, error


def _prefetch_items(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, read `PREFETCH_COUNT` ahead on a worker thread. An exception is re-raised in order."""
    with ThreadPoolExecutor(1, "xfeat-reader") as reader:
        pending = deque(reader.submit(next, items, None) for _ in range(PREFETCH_COUNT))
        while (item := pending.popleft().result()) is not None:
            pending.append(reader.submit(next, items, None))
            yield item
