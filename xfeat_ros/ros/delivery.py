"""Detects images that are lost in transport, which the count of dropped frames does not include."""

from collections import deque

from xfeat_ros.utils.stamps import StampHistory

WINDOW_SIZE = 100  # images
MAX_MISSING_COUNT = 10  # within that window


class DeliveryCheck:
    def __init__(self) -> None:
        self._stamps = StampHistory()
        self._skipped_counts = deque[int](maxlen=WINDOW_SIZE)

    def add(self, stamp_ns: int) -> None:
        self._stamps.add(stamp_ns)
        self._skipped_counts.append(self._stamps.skipped_count)

    def get_missing_fraction(self) -> float:
        """Return the fraction of recent images that did not arrive, or 0 if at most `MAX_MISSING_COUNT` are missing.

        The longest gap is not counted, since a camera that restarts causes one.
        """
        missing_count = sum(self._skipped_counts) - max(self._skipped_counts, default=0)
        return missing_count / (missing_count + len(self._skipped_counts)) if missing_count > MAX_MISSING_COUNT else 0.0
