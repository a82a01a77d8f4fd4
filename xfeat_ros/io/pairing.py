"""Pairs each image with its right image or depth image, and selects the sensor type of a recording."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from xfeat_ros.io.recording import RecordedFrame, SensorUnavailableError, UnpairedImageError
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import StampHistory, is_clock_continuous

MAX_QUEUED_IMAGES = 32  # One stream may run ahead of the other by this many images.
MIN_PAIRED_FRACTION = 0.1  # A smaller fraction of paired frames can occur by chance.
# With jitter, the nearest image of an unsynchronised stream is up to a little over half a period away. If a
# synchronised stream drops an image, its nearest image is a whole period away.
MAX_GAP_PERIODS = 0.75

SensorSource = TypeVar("SensorSource")


@dataclass(frozen=True)
class SecondaryImage:
    """A right image or a depth image."""

    stamp_ns: int
    image: Any  # as in `RecordedFrame`


def find_nearest_stamp(
    stamp_ns: int, candidate_stamps_ns: Sequence[int], max_gap_s: float, image_period_ns: float
) -> int | None:
    """Return the index of the entry of `candidate_stamps_ns` nearest to `stamp_ns`, or None if it is too far.

    The tolerance is the smaller of `max_gap_s` and `MAX_GAP_PERIODS` times `image_period_ns`.
    """
    gaps_ns = [abs(candidate_ns - stamp_ns) for candidate_ns in candidate_stamps_ns]
    tolerance_ns = min(1e9 * max_gap_s, MAX_GAP_PERIODS * image_period_ns)
    return gaps_ns.index(min(gaps_ns)) if gaps_ns and min(gaps_ns) <= tolerance_ns else None


def choose_sensor(
    requested_sensor: str, finders: Mapping[str, Callable[[], SensorSource]]
) -> tuple[str, SensorSource | None]:
    """Return (sensor, result of its function in `finders`), or ("mono", None).

    If `requested_sensor` is empty, choose the first sensor whose function does not raise `SensorUnavailableError`.
    """
    if requested_sensor:
        return requested_sensor, None if requested_sensor == "mono" else finders[requested_sensor]()
    for sensor, find_source in finders.items():
        try:
            return sensor, find_source()
        except SensorUnavailableError:
            continue
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. Pass --sensor mono to read only one camera") from None
    return "mono", None


def pair_frames(items: Iterable[RecordedFrame | SecondaryImage], max_gap_s: float) -> Iterator[RecordedFrame]:
    """Yield each frame with `secondary_image` set to the one nearest in time, if there is one within `max_gap_s`.

    `items` interleaves the two streams, each in its own order. Raise `InputError` at the end if too few were paired.
    """
    frames = deque[RecordedFrame]()
    candidates = deque[SecondaryImage](maxlen=2 * MAX_QUEUED_IMAGES)
    stamps = StampHistory()
    frame_count = paired_count = 0

    def pop_oldest_frame() -> RecordedFrame:
        nonlocal frame_count, paired_count
        frame = frames.popleft()
        frame_count += 1
        nearest_index = find_nearest_stamp(
            frame.stamp_ns, [candidate.stamp_ns for candidate in candidates], max_gap_s, stamps.period_ns
        )
        if nearest_index is None:
            if paired_count:
                return frame
            return replace(frame, secondary_image=UnpairedImageError("no right or depth image has been paired yet"))
        paired_count += 1
        is_exact = candidates[nearest_index].stamp_ns == frame.stamp_ns
        image = candidates[nearest_index].image
        for _ in range(nearest_index + is_exact):  # An inexact match may also be the nearest to the next frame.
            candidates.popleft()
        return replace(frame, secondary_image=image)

    try:
        for item in items:
            if isinstance(item, SecondaryImage):
                candidates.append(item)
            else:
                frames.append(item)
                stamps.add(item.stamp_ns)
            while frames and (
                len(frames) > MAX_QUEUED_IMAGES
                or (candidates and is_clock_continuous(candidates[-1].stamp_ns, frames[0].stamp_ns))
            ):
                yield pop_oldest_frame()
    except InputError:  # The frames read before the error are still valid.
        yield from (pop_oldest_frame() for _ in range(len(frames)))
        raise
    yield from (pop_oldest_frame() for _ in range(len(frames)))
    if paired_count < MIN_PAIRED_FRACTION * frame_count:
        raise InputError(
            f"Only {paired_count} of {frame_count} images have a right or depth image within "
            f"{max_gap_s} s. If the two streams' stamps differ by more, raise max_pair_gap_s"
        )
