"""Pairs images with their right or depth images. It uses `message_filters`, which a mono sensor does not need."""

import math
from collections.abc import Callable
from typing import Any

from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.pairing import MAX_QUEUED_IMAGES, find_nearest_stamp
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import StampHistory

# A live image waits this long for its secondary image, plus twice the lag of the latest secondary image.
MIN_PAIRING_TIMEOUT_NS = 200_000_000
# The filter takes the first secondary image within its tolerance. Within this many periods, no later one is nearer.
FILTER_TOLERANCE_PERIODS = 1 / 3


class Synchroniser:
    """Pairs primary images (stream 0) with secondary images (stream 1). An unmatched primary image is emitted alone.

    The filter pairs synchronised streams without delay. Any other primary image takes the nearest secondary image
    once one with a later stamp has arrived, and may share it with the next primary image.

    A filter's tolerance is fixed, and its queues cannot be read or cleared. So the pending messages are also stored
    here, and are fed to a new filter whenever the tolerance changes or some of them are removed.
    """

    def __init__(self, max_gap_s: float, on_frame: Callable[..., None], on_drop: Callable[[], None]) -> None:
        """`on_frame` receives each primary image in order, with its secondary image if it has one.

        Primary images before the first pair are dropped, with a call of `on_drop` for each.
        """
        try:
            import message_filters
        except ImportError:
            raise InputError("the sensors stereo and rgbd need the ROS package message_filters") from None
        self._message_filters = message_filters
        self._max_gap_s = max_gap_s
        self._on_frame = on_frame
        self._on_drop = on_drop
        self._has_paired = False
        self.stamp_histories = StampHistory(), StampHistory()
        self._pending: tuple[dict[int, Any], ...] = {}, {}  # by stream index, then by stamp
        self._pairs: list[tuple[Any, Any]] = []
        self._reusable_secondaries: dict[int, Any] = {}  # by stamp: the last paired one, unless its stamp was exact
        self._filter_inputs: list[Any] = []  # empty if a new filter is needed
        self._tolerance_ns = 0.0
        self._lag_ns = 0

    @property
    def pending_image_count(self) -> int:
        """The number of primary images that will be emitted, with or without a secondary image."""
        return len(self._pending[0]) if self._has_paired else 0

    def add(self, stream_index: int, message: Any) -> None:
        """Queue an image of stream 0 or 1, and emit the frames that it completes."""
        stamp_ns = read_stamp_ns(message.header.stamp)
        pending = self._pending[stream_index]
        self.stamp_histories[stream_index].add(stamp_ns)
        if stream_index == 1:
            self._lag_ns = max(0, self.stamp_histories[0].latest_ns - stamp_ns)
        # A full queue drops its earliest stamp, which after a backward step would be every new one.
        if self.stamp_histories[stream_index].has_stepped_back or stamp_ns in pending:
            self._flush_before(stream_index, math.inf)
        pending[stamp_ns] = message
        if len(pending) > MAX_QUEUED_IMAGES:
            self._flush_before(stream_index, min(pending) + 1)

        # Until the period is known, only equal stamps can be paired safely.
        period_ns = min(history.period_ns for history in self.stamp_histories)
        tolerance_ns = min(1e9 * self._max_gap_s, FILTER_TOLERANCE_PERIODS * period_ns) if period_ns < math.inf else 0.0
        if self._filter_inputs and tolerance_ns == self._tolerance_ns:
            self._send_to_filter(stream_index, message)
        else:
            self._restart_filter(tolerance_ns)

        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            self._emit_pair(pair)
        if period_ns < math.inf:
            self._pair_with_nearest()

    def release_overdue(self) -> None:
        """Emit, without a secondary image, the primary images whose pairing timeout has expired."""
        if self._has_paired:
            self._flush_before(0, self.stamp_histories[0].latest_ns - MIN_PAIRING_TIMEOUT_NS - 2 * self._lag_ns)

    def release_all(self) -> None:
        """Emit all pending primary images without a secondary image. Do nothing before the first pair."""
        if self._has_paired:
            self._flush_before(0, math.inf)

    def _restart_filter(self, tolerance_ns: float) -> None:
        """Create a filter with `tolerance_ns`, and send it all pending messages."""
        filters = self._message_filters
        self._tolerance_ns = tolerance_ns
        self._filter_inputs = [filters.SimpleFilter(), filters.SimpleFilter()]
        if tolerance_ns:
            synchroniser = filters.ApproximateTimeSynchronizer(
                self._filter_inputs, MAX_QUEUED_IMAGES, (tolerance_ns + 1) / 1e9
            )
        else:
            synchroniser = filters.TimeSynchronizer(self._filter_inputs, MAX_QUEUED_IMAGES)
        synchroniser.registerCallback(lambda *pair: self._pairs.append(pair))
        for stream_index, pending in enumerate(self._pending):
            for message in pending.values():
                self._send_to_filter(stream_index, message)

    def _send_to_filter(self, stream_index: int, message: Any) -> None:
        if read_stamp_ns(message.header.stamp) >= 0:  # The filter raises ValueError for a negative stamp.
            self._filter_inputs[stream_index].signalMessage(message)

    def _pair_with_nearest(self) -> None:
        """Pair each pending primary image whose stamp stream 1 has reached, as no nearer secondary image can follow."""
        for stamp_ns, image in list(self._pending[0].items()):
            if stamp_ns > self.stamp_histories[1].latest_ns:
                return
            candidates = self._reusable_secondaries | self._pending[1]
            candidate_stamps_ns = list(candidates)
            period_ns = self.stamp_histories[0].period_ns
            index = find_nearest_stamp(stamp_ns, candidate_stamps_ns, self._max_gap_s, period_ns)
            if index is not None:
                self._filter_inputs = []  # The filter's queues still hold this pair.
                self._emit_pair((image, candidates[candidate_stamps_ns[index]]))

    def _emit_pair(self, pair: tuple[Any, Any]) -> None:
        """Pass `pair` to `on_frame`. Older pending messages are flushed first, as they would pair out of order."""
        for stream_index, message in enumerate(pair):
            stamp_ns = read_stamp_ns(message.header.stamp)
            self._flush_before(stream_index, stamp_ns)
            self._pending[stream_index].pop(stamp_ns, None)
        primary_stamp_ns, secondary_stamp_ns = (read_stamp_ns(message.header.stamp) for message in pair)
        self._reusable_secondaries = {} if secondary_stamp_ns == primary_stamp_ns else {secondary_stamp_ns: pair[1]}
        self._has_paired = True
        self._on_frame(*pair)

    def _flush_before(self, stream_index: int, end_ns: float) -> None:
        """Remove a stream's pending messages with stamps before `end_ns`.

        Primary images are emitted alone, or are dropped before the first pair. Secondary images are discarded.
        """
        expired_stamps_ns = [stamp_ns for stamp_ns in self._pending[stream_index] if stamp_ns < end_ns]
        for stamp_ns in expired_stamps_ns:
            message = self._pending[stream_index].pop(stamp_ns)
            self._filter_inputs = []
            if stream_index == 0 and self._has_paired:
                self._on_frame(message)
            elif stream_index == 0:
                self._on_drop()
