"""A sensor's samples in the order of their stamps."""

import math
from array import array
from bisect import bisect_left, bisect_right

import numpy as np

from xfeat_ros.utils.arrays import Array

MAX_SAMPLE_COUNT = 60_000  # A replay's samples may be minutes ahead of its frames.
RETENTION_NS = 8 * 10**9  # The states of the window are integrated again when a clock offset changes.
MAX_LEAD_NS = 600 * 10**9  # Samples further ahead of the frames are stamped by another clock.


class SampleBuffer:
    """A buffer to which samples may be added in any order. A sample with a duplicate stamp is ignored."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of one sample's values."""
        self._stamps_ns = array("q")
        self._values = array("d")  # the samples' values in turn, so that an interval is one slice
        self._shape = shape
        self._size = math.prod(shape)
        self.last_added_ns: int | None = None

    def __len__(self) -> int:
        return len(self._stamps_ns)

    def add(self, stamp_ns: int, values: Array) -> None:
        self.last_added_ns = stamp_ns
        index = bisect_left(self._stamps_ns, stamp_ns)
        if index == len(self._stamps_ns) or self._stamps_ns[index] != stamp_ns:
            self._stamps_ns.insert(index, stamp_ns)
            self._values[index * self._size : index * self._size] = array("d", values.tobytes())
        if len(self._stamps_ns) > MAX_SAMPLE_COUNT:
            self._delete(0, MAX_SAMPLE_COUNT // 10)

    def has_reached(self, stamp_ns: int) -> bool:
        return bool(self._stamps_ns) and self._stamps_ns[-1] >= stamp_ns

    def get_interval(self, start_ns: int, end_ns: int, margin_ns: int) -> tuple[Array, Array]:
        """Return (times in seconds after `start_ns` (N,), values (N, ...)), from `margin_ns` before `start_ns`.

        The last sample is the first one at or after `end_ns` if that is within `margin_ns`, or else the one before.
        """
        first = bisect_left(self._stamps_ns, start_ns - margin_ns)
        stop = min(bisect_left(self._stamps_ns, end_ns) + 1, bisect_right(self._stamps_ns, end_ns + margin_ns))
        times_s = (
            (np.frombuffer(self._stamps_ns[first:stop], np.int64) - start_ns) / 1e9 if first < stop else np.empty(0)
        )
        return times_s, np.frombuffer(self._values[first * self._size : stop * self._size]).reshape(-1, *self._shape)

    def discard_distant_samples(self, stamp_ns: int) -> None:
        self._delete(bisect_right(self._stamps_ns, stamp_ns + MAX_LEAD_NS), len(self))
        self._delete(0, bisect_left(self._stamps_ns, stamp_ns - RETENTION_NS))

    def discard_previous_epoch(self) -> None:
        """Discard the samples that are stamped after the one that was added last, as after a backward clock jump."""
        self._delete(bisect_right(self._stamps_ns, self.last_added_ns or 0), len(self))

    def describe_gap(self, stamp_ns: int) -> str:
        """Return why the samples do not cover the interval up to a frame's `stamp_ns`."""
        if self.last_added_ns is None:
            return "no sample has been received"
        if self.last_added_ns < stamp_ns:
            return "its latest stamp is before the image's: the publisher lags, has stopped or uses another clock"
        if self.last_added_ns > stamp_ns + MAX_LEAD_NS:
            return f"its stamps are over {MAX_LEAD_NS // 10**9} s after the image's: the publisher uses another clock"
        return "samples are missing"

    def _delete(self, start: int, stop: int) -> None:
        del self._stamps_ns[start:stop], self._values[start * self._size : stop * self._size]
