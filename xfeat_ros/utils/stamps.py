"""Validation of stamps, and detection of gaps and clock jumps in a stream of them."""

import math
import statistics
from collections import deque
from numbers import Real

from xfeat_ros.utils.errors import InputError

CLOCK_JUMP_NS = 10**9
MIN_PERIOD_S = 0.001  # Stamps with a shorter period are frame counters, not times.


def validate_stamp(stamp_ns: object) -> int:
    """Return `stamp_ns` as an int. Raise `InputError` unless it is a number within the range of int64."""
    if not isinstance(stamp_ns, (int, Real)) or not abs(stamp_ns) < 2**63:  # type: ignore[operator]
        raise InputError(f"stamp_ns must be a number of nanoseconds that fits 64 bits, not {stamp_ns!r}")
    return int(stamp_ns)  # type: ignore[arg-type]


def is_clock_continuous(stamp_ns: int, earlier_ns: int) -> bool:
    """Return True if `stamp_ns` is from 0 to `CLOCK_JUMP_NS` after `earlier_ns`."""
    return 0 <= stamp_ns - earlier_ns <= CLOCK_JUMP_NS


class StampHistory:
    """The most recent stamps of one stream."""

    def __init__(self) -> None:
        self._latest_ns: deque[int] = deque(maxlen=4)
        self._steps_forward_ns: deque[int] = deque(maxlen=7)
        self._step_ns = 0  # to the latest stamp

    def add(self, stamp_ns: int) -> None:
        self._step_ns = stamp_ns - self._latest_ns[-1] if self._latest_ns else 0
        self._latest_ns.append(stamp_ns)
        if self._step_ns > 0:
            self._steps_forward_ns.append(self._step_ns)

    @property
    def latest_ns(self) -> int:
        return self._latest_ns[-1] if self._latest_ns else 0

    @property
    def period_ns(self) -> float:
        """The median of the recent positive intervals between stamps; infinite until there is one."""
        return statistics.median_low(self._steps_forward_ns) if self._steps_forward_ns else math.inf

    @property
    def skipped_count(self) -> int:
        """The number of stamps missing before the latest one, given `period_ns`; 0 after a clock jump."""
        return max(0, round(self._step_ns / self.period_ns) - 1) if self._step_ns <= CLOCK_JUMP_NS else 0

    @property
    def has_stepped_back(self) -> bool:
        """Whether the latest stamp is earlier than the previous one."""
        return self._step_ns < 0

    @property
    def has_jumped_back(self) -> bool:
        """Whether the latest stamp went back by more than `CLOCK_JUMP_NS`, which reordering cannot explain."""
        return self._step_ns < -CLOCK_JUMP_NS

    @property
    def has_restarted(self) -> bool:
        """Whether the last two stamps are earlier than both stamps before them, as when a bag loops.

        A single outlier does not count.
        """
        stamps = list(self._latest_ns)
        return len(stamps) == 4 and stamps[3] < stamps[0] and max(stamps[2:]) < min(stamps[:2])
