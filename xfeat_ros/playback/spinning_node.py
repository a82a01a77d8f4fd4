"""A node with its own executor, for sequential scripts."""

import time
from collections.abc import Callable

from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node


class SpinningNode(Node):
    def __init__(self, name: str, namespace: str = "") -> None:
        super().__init__(name, namespace=namespace)
        self._spin_executor = SingleThreadedExecutor()
        self._spin_executor.add_node(self)

    def spin_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Run callbacks until `condition()` is true. Return False if `timeout_s` expires first."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            if (remaining_s := deadline_s - time.monotonic()) <= 0:
                return False
            self._spin_executor.spin_once(min(remaining_s, 0.05))
        return True
