"""Exits once the node named xfeat is running and has no pending frame. A replay waits for it before and after play."""

import sys
from contextlib import suppress

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.signals import SignalHandlerOptions

from xfeat_ros.playback.spinning_node import SpinningNode

DIAGNOSTICS_TIMEOUT_S = 300  # The first start compiles the kernels, and may download the weights.


def main() -> int:
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = SpinningNode("wait_for_tracker")
    status_name = f"{node.get_namespace()}/xfeat: tracker".lstrip("/")
    reports: list[dict[str, str]] = []

    def on_diagnostics(message: DiagnosticArray) -> None:
        reports.extend(
            {pair.key: pair.value for pair in status.values} for status in message.status if status.name == status_name
        )

    def is_idle() -> bool:
        """Return whether the last two reports have equal counts of received frames, and no waiting frame."""
        counts = [(report["frames_received"], report["frames_waiting"]) for report in reports[-2:]]
        return len(counts) == 2 and counts[0] == counts[1] and counts[1][1] == "0"

    node.create_subscription(DiagnosticArray, "/diagnostics", on_diagnostics, 10)
    with suppress(KeyboardInterrupt):
        while not is_idle():
            del reports[:-1]
            if not node.spin_until(lambda: reports[1:], DIAGNOSTICS_TIMEOUT_S):
                print(f"No diagnostics from {status_name} for {DIAGNOSTICS_TIMEOUT_S} s", file=sys.stderr)
                return 1
        if dropped_count := int(reports[-1]["frames_dropped"]):
            print(f"The node dropped {dropped_count} frames: replay at a lower rate", file=sys.stderr)
        return 0
    return 1
