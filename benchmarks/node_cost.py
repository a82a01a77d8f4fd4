"""Prints the node's overhead as JSON: `python benchmarks/node_cost.py RECORDING SENSOR [WIDTH]`."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rclpy
from rclpy.time import Time
from scaling import read_raw_frames
from xfeat_ros.msg import Matches

from xfeat_ros.io.messages import build_camera_messages
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.playback.sandbox import isolate_process, run_node_process
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.messages import build_camera_message
from xfeat_ros.ros.transport import build_camera_environment

TIMEOUT_S = 300
IDLE_S = 10
DRAIN_S = 0.5  # for the results of the frames that were published while the node started
FRAME_COUNT = 150


class CameraNode(SpinningNode):
    """Publishes the first `FRAME_COUNT` frames of a recording in a loop, and records when the node's results arrive."""

    def __init__(self, recording: Path | list[RecordedFrame], sensor: str, width: int = 0) -> None:
        """`recording` may also be a list of frames that are already read."""
        super().__init__("camera")
        frames = recording
        if not isinstance(frames, list):
            frames = list(islice(read_raw_frames(frames, sensor, width), FRAME_COUNT))
        self._period_s = float(np.median(np.diff([frame.stamp_ns for frame in frames]))) / 1e9
        self.frame_messages = [
            {topic: build_camera_message(fields) for topic, fields in build_camera_messages(frame, sensor)}
            for frame in frames
        ]
        self._camera_publishers = {
            topic: self.create_publisher(type(message), topic, 10) for topic, message in self.frame_messages[0].items()
        }
        self.result_times_s: list[float] = []
        self.create_subscription(Matches, "xfeat/matches", lambda _: self.result_times_s.append(time.monotonic()), 100)

    def play_frames(self, result_count: int, restamp: bool = False) -> None:
        """Publish frames until `result_count` results have arrived.

        With `restamp`, the stamps keep increasing when the loop restarts, so each restart causes a tracking loss.
        """
        self.result_times_s.clear()
        for index in range(int(TIMEOUT_S / self._period_s)):
            deadline_s = time.monotonic() + self._period_s
            stamp = Time(seconds=deadline_s).to_msg()
            for topic, message in self.frame_messages[index % len(self.frame_messages)].items():
                message.header.stamp = stamp if restamp else message.header.stamp
                self._camera_publishers[topic].publish(message)
            timeout_s = max(1e-4, deadline_s - time.monotonic())
            if self.spin_until(lambda: len(self.result_times_s) >= result_count, timeout_s):
                return
        raise SystemExit(f"The node published {len(self.result_times_s)} of {result_count} results in {TIMEOUT_S} s")

    def time_frames(self) -> list[float]:
        """Publish each frame once the last has its result, and return the seconds from publishing to each result."""
        all_messages, self.frame_messages = self.frame_messages, self.frame_messages[:1]
        self.play_frames(1, restamp=True)  # The first frame is repeated until the node has started.
        self.spin_until(lambda: False, DRAIN_S)
        self.frame_messages = all_messages
        latencies_s = []
        first_stamp_s = time.monotonic()
        for index, messages in enumerate(self.frame_messages):
            self.result_times_s.clear()
            start_s = time.monotonic()
            for topic, message in messages.items():
                message.header.stamp = Time(seconds=first_stamp_s + index * self._period_s).to_msg()
                self._camera_publishers[topic].publish(message)
            if not self.spin_until(lambda: self.result_times_s, TIMEOUT_S):
                raise SystemExit(f"The node published no result for frame {index} in {TIMEOUT_S} s")
            latencies_s.append(self.result_times_s[0] - start_s)
            time.sleep(max(0, self._period_s - latencies_s[-1]))
        return latencies_s


def initialise_ros() -> None:
    """Start ROS in this process, on loopback and with a camera's transport settings."""
    isolate_process()
    with patch.dict(os.environ, build_camera_environment()):
        rclpy.init()
        rclpy.create_node("first").destroy_node()  # Fast DDS reads its profile once, for the first node.


def time_node(frames: list[RecordedFrame], sensor: str, settings: dict[str, object]) -> list[float]:
    """Return the seconds from publishing each of `frames` until its `Matches` arrives from a new node."""
    camera = CameraNode(frames, sensor)
    parameters = settings | {"sensor": sensor, "base_frame": "''"}
    ros_args = [word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")]
    with run_node_process([*ros_args, "--log-level", "error"]):
        latencies_s = camera.time_frames()
    camera.destroy_node()
    return latencies_s


def read_cpu_time_s(pid: int) -> float:
    """Return the CPU time of process `pid`, summed over its current threads."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def read_peak_memory_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def run_instrumented_node() -> None:
    """Run the node, and on exit print its median overhead in ms.

    That is the time from a frame's last image callback until `Matches` is published, minus `processing_ms`.
    """
    from rclpy.publisher import Publisher

    from xfeat_ros.ros.__main__ import main
    from xfeat_ros.ros.camera_input import CameraInput

    original_on_image = CameraInput._on_image
    original_publish = Publisher.publish
    arrivals_s = []
    overheads_ms = []

    def record_arrival(*arguments: object) -> None:
        arrivals_s.append(time.perf_counter())
        original_on_image(*arguments)

    def publish_and_record_overhead(publisher: Publisher, message: object) -> None:
        original_publish(publisher, message)
        if isinstance(message, Matches):
            overheads_ms.append(1e3 * (time.perf_counter() - arrivals_s[-1]) - message.processing_ms)

    CameraInput._on_image = record_arrival
    Publisher.publish = publish_and_record_overhead
    main()
    print(np.median(overheads_ms))


def measure_node_cost(recording: Path, sensor: str, width: int = 0) -> dict[str, float]:
    """Return the node's overhead per frame, start-up time, peak memory before and after losses, and idle CPU load."""
    initialise_ros()
    camera = CameraNode(recording, sensor, width)
    ros_args = ["-p", f"sensor:={sensor}", "-p", "base_frame:=''"]
    with subprocess.Popen([sys.executable, __file__, "--ros-args", *ros_args], stdout=subprocess.PIPE) as node:
        camera.play_frames(len(camera.frame_messages))
        node.send_signal(signal.SIGINT)
        metrics = {"added_ms": float(node.stdout.read())}
    camera.spin_until(lambda: False, 1)
    start_s = time.monotonic()
    with run_node_process(ros_args) as node:
        camera.play_frames(1)
        metrics["start_s"] = camera.result_times_s[0] - start_s
        camera.play_frames(FRAME_COUNT - 10)
        metrics["tracking_mb"] = read_peak_memory_mb(node.pid)
        camera.play_frames(2 * FRAME_COUNT, restamp=True)  # Recovery runs for each tracking loss.
        metrics["recovered_mb"] = read_peak_memory_mb(node.pid)
        camera.spin_until(lambda: False, 1)
        start_cpu_s = read_cpu_time_s(node.pid)
        camera.spin_until(lambda: False, IDLE_S)
        metrics["idle_cpu"] = (read_cpu_time_s(node.pid) - start_cpu_s) / IDLE_S
    return metrics


if __name__ == "__main__":
    if "--ros-args" in sys.argv:
        run_instrumented_node()
    else:
        print(json.dumps(measure_node_cost(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))))
