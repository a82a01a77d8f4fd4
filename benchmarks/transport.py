"""Measures the node's transport on this host, and prints JSON. The camera and the subscribers use Fast DDS's defaults.

`loss` streams best-effort colour images, and reports the fraction that the node receives and the diagnostics' levels.
`suspension` stops a subscriber at random moments, each time until a second subscriber has received further results.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import cv2
import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image
from xfeat_ros.msg import Features, Matches

from xfeat_ros.evaluation import scene
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.messages import build_camera_messages
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.playback.sandbox import isolate_process, run_node_process
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.messages import build_camera_message

PERIOD_S = 1 / 30
START_TIMEOUT_S = 300
SUSPENSION_TIMEOUT_S = 3.0
RESULTS_PER_SUSPENSION = 2  # The first can precede the node's write to the suspended subscriber.
CONTROL_INTERVAL = 4  # suspensions for each measurement with the subscriber running
MAX_GAP_S = 0.2
LEVEL_NAMES = ("OK", "WARN", "ERROR", "STALE")


class CameraNode(SpinningNode):
    """Publishes one rendered view at 30 Hz while it is spun, and records the node's results and diagnostics."""

    def __init__(self, width: int, height: int, qos: QoSProfile | int) -> None:
        super().__init__("camera")
        view = cv2.resize(scene.Renderer()(scene.build_room(), scene.compute_walk_pose(0)), (width, height))
        camera = Camera(width, height, np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]))
        frame = RecordedFrame(0, RawImage.from_array(view), camera, "")
        self._messages = [
            (self.create_publisher(type(message := build_camera_message(fields)), topic, qos), message)
            for topic, fields in build_camera_messages(frame, "mono")
        ]
        self.sent_count = 0
        self.result_times_s: list[float] = []
        self.reports: list[DiagnosticArray] = []
        self.create_subscription(Matches, "xfeat/matches", lambda _: self.result_times_s.append(time.monotonic()), 100)
        self.create_subscription(DiagnosticArray, "/diagnostics", self.reports.append, 100)
        self.timer = self.create_timer(PERIOD_S, self._publish_frame)

    def wait_for_results(self, count: int, timeout_s: float) -> bool:
        expected_count = len(self.result_times_s) + count
        return self.spin_until(lambda: len(self.result_times_s) >= expected_count, timeout_s)

    def get_received_count(self) -> int:
        """Pause the camera, and return the node's `frames_received` once nothing is in transit."""
        self.timer.cancel()
        self.spin_until(lambda: False, 2.5)
        self.timer.reset()
        return next(int(pair.value) for pair in self.reports[-1].status[0].values if pair.key == "frames_received")

    def _publish_frame(self) -> None:
        self.sent_count += 1
        for publisher, message in self._messages:
            message.header.stamp.sec, message.header.stamp.nanosec = divmod(
                int(self.sent_count * PERIOD_S * 1e9), 10**9
            )
            publisher.publish(message)


def measure_loss(camera: CameraNode, image_count: int) -> dict[str, object]:
    """Publish `image_count` images, and return the fraction that the node received and its diagnostics."""
    received_before = camera.get_received_count()
    sent_before = camera.sent_count
    camera.spin_until(lambda: camera.sent_count >= sent_before + image_count // 4, START_TIMEOUT_S)
    camera.reports.clear()  # These diagnostics cover the pause in `get_received_count`.
    camera.spin_until(lambda: camera.sent_count >= sent_before + image_count, START_TIMEOUT_S)
    statuses = [report.status[0] for report in camera.reports]
    return {
        "received_share": (camera.get_received_count() - received_before) / image_count,
        "levels": Counter(LEVEL_NAMES[ord(status.level)] for status in statuses),
        "last_message": statuses[-1].message,
    }


def measure_suspensions(camera: CameraNode, suspension_count: int) -> dict[str, object]:
    """Suspend a subscriber `suspension_count` times, and return statistics of the gaps between the node's results.

    Gaps are also measured while the subscriber runs, as a control for the delays that the OS scheduler causes.
    """
    gaps_s: dict[str, list[float]] = {"running": [], "suspended": []}
    timeout_count = 0
    with subprocess.Popen([sys.executable, __file__, "subscriber"]) as subscriber:
        try:
            camera.spin_until(lambda: camera.count_subscribers("xfeat/features"), START_TIMEOUT_S)
            for index, state in itertools.product(range(suspension_count), gaps_s):
                if state == "running" and index % CONTROL_INTERVAL:
                    continue
                camera.spin_until(lambda: False, random.uniform(0, PERIOD_S))
                if state == "suspended":
                    subscriber.send_signal(signal.SIGSTOP)
                first_index = len(camera.result_times_s) - 1
                timeout_count += not camera.wait_for_results(RESULTS_PER_SUSPENSION, SUSPENSION_TIMEOUT_S)
                gaps_s[state].append(np.diff([*camera.result_times_s[first_index:], time.monotonic()]).max())
                subscriber.send_signal(signal.SIGCONT)
        finally:
            subscriber.kill()
    metrics: dict[str, object] = {"timeout_count": timeout_count}
    for state, gaps in gaps_s.items():
        metrics[f"{state}_count"] = len(gaps)
        metrics[f"{state}_longest_gap_s"] = max(gaps)
        metrics[f"{state}_gaps_over_{MAX_GAP_S}_s"] = sum(bool(gap > MAX_GAP_S) for gap in gaps)
    return metrics


def run_subscriber() -> None:
    rclpy.init()
    node = SpinningNode("suspended")
    for message_type, topic in ((Matches, "matches"), (Features, "features"), (Image, "tracks")):
        node.create_subscription(message_type, f"xfeat/{topic}", lambda _: None, 1)
    node.spin_until(lambda: False, float("inf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("loss", "suspension", "subscriber"))
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--count", type=int, default=1000, help="the number of images or of suspensions")
    arguments = parser.parse_args()
    if arguments.measurement == "subscriber":
        run_subscriber()
        return
    isolate_process()
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    is_loss = arguments.measurement == "loss"
    camera = CameraNode(*arguments.size, qos_profile_sensor_data if is_loss else 10)
    with run_node_process(log=sys.stderr):
        if not camera.wait_for_results(10, START_TIMEOUT_S):
            raise SystemExit(f"The node published fewer than 10 results in {START_TIMEOUT_S} s")
        metrics = (measure_loss if is_loss else measure_suspensions)(camera, arguments.count)
    print(json.dumps(metrics | {"load_average": os.getloadavg()[0]}))


if __name__ == "__main__":
    main()
