"""Schedules the tracking of frames on the executor's single thread."""

from collections.abc import Callable

from rclpy.node import Node

MAX_DRAIN_ITERATIONS = 64  # A camera that is faster than the executor must not starve the tracker.


class FrameScheduler:
    """Tracks a frame as soon as it arrives if the node is idle, and otherwise after the queued images are drained.

    Images accumulate in the middleware during tracking, and the executor delivers only one per iteration. So after
    each frame, tracking is deferred until an iteration delivers no image. Service requests are handled meanwhile.
    """

    def __init__(self, node: Node, track_frame: Callable[[], bool], get_message_count: Callable[[], int]) -> None:
        """`track_frame` returns whether a frame was ready. `get_message_count` returns the total of received images."""
        self._track_frame = track_frame
        self._get_message_count = get_message_count
        self._guard_condition = node.create_guard_condition(self._on_executor_iteration)
        self._previous_message_count: int | None = None  # None while the node is idle
        self._iteration_count = 0

    def track_if_idle(self) -> None:
        """Track a frame now and schedule the next, unless the middleware's queue is being drained."""
        if self._previous_message_count is None and self._track_frame():
            self.schedule_tracking()

    def schedule_tracking(self) -> None:
        """Track a frame once the executor has drained the middleware's queue."""
        if self._previous_message_count is None:
            self._previous_message_count = self._get_message_count()
            self._iteration_count = 0
            self._guard_condition.trigger()

    def _on_executor_iteration(self) -> None:
        self._iteration_count += 1
        message_count = self._get_message_count()
        if message_count != self._previous_message_count and self._iteration_count < MAX_DRAIN_ITERATIONS:
            self._previous_message_count = message_count
            self._guard_condition.trigger()
        else:
            self._previous_message_count = None
            self.track_if_idle()
