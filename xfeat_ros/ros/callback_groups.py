"""Callback groups that keep a high-rate topic from using the executor time that frames need."""

import time
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup


class ThrottledCallbackGroup(ReentrantCallbackGroup):
    """Runs its callbacks at most once per `period_s`. In between, their messages do not wake the executor."""

    def __init__(self, period_s: float) -> None:
        super().__init__()
        self._period_s = period_s
        self._next_execution_s = 0.0

    def can_execute(self, entity: Any) -> bool:
        return time.monotonic() >= self._next_execution_s

    def ending_execution(self, entity: Any) -> None:
        self._next_execution_s = time.monotonic() + self._period_s


class IntermittentCallbackGroup(ReentrantCallbackGroup):
    """Is in the executor's wait set for only `duration_s` of every `period_s`. Its rare events wait until then."""

    def __init__(self, duration_s: float, period_s: float) -> None:
        super().__init__()
        self._duration_s = duration_s
        self._period_s = period_s

    def can_execute(self, entity: Any) -> bool:
        return time.monotonic() % self._period_s < self._duration_s


class PolledCallbackGroup(ReentrantCallbackGroup):
    """Never runs its callbacks. Messages stay in the middleware until the subscription's owner takes them."""

    def can_execute(self, entity: Any) -> bool:
        return False
