"""Soak test: streams a camera to the node for a long time while injecting faults, and prints the metrics as JSON."""

import argparse
import csv
import itertools
import json
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import rclpy
from looped_streams import LoopedStream, load_stream, render_stream
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from std_srvs.srv import Trigger
from xfeat_ros.msg import Features, Matches

from xfeat_ros.io.images import RawImage
from xfeat_ros.io.messages import build_camera_messages, read_stamp_ns
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.playback.sandbox import isolate_process, run_node_process
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.messages import build_camera_message
from xfeat_ros.ros.transport import build_camera_environment

# Injected cyclically, with the first cycle in the first 1/30 of the run. A tuple is a parameter and its new value.
INJECTED_FAULTS = (
    ("max_keypoints", 600),
    "short data",
    ("mode", "semi_dense"),
    "restart",
    ("mode", "sparse"),
    "covered",
    ("max_keypoints", 1024),
    "unknown encoding",
    ("keyframe_overlap", 0.7),
    "noise",
    "reset",
    ("keyframe_overlap", 0.55),
)
MIN_FAULT_INTERVAL_S = 1.5
START_TIMEOUT_S = 300
RESTART_DOWNTIME_S = 0.3  # of the camera
MEMORY_INTERVAL_COUNT = 6  # The peak memory in the run's first interval is compared with that in all later ones.


class SoakTest(SpinningNode):
    """Publishes `stream` to the node in `node_process`, and writes each result and fault to the CSV file `log`."""

    def __init__(self, node_process: subprocess.Popen[bytes], stream: LoopedStream, log: IO[str]) -> None:
        super().__init__("soak")
        self._node_process = node_process
        self._stream = stream
        self._log = csv.writer(log)
        self._send_times_s: dict[int, float] = {}  # by stamp_ns
        self._results: list[tuple[float, float, int]] = []  # (arrival_s, latency_s, state)
        self._faulty_images: list[RawImage] = []  # These replace the next images.
        self._parameter_futures: list[Any] = []
        self._camera_publishers: list[Any] = []
        self._auxiliary_publishers = {
            topic: self.create_publisher(message_type, topic, 100)
            for topic, message_type in stream.auxiliary_topic_types.items()
        }
        self._parameter_client = self.create_client(SetParameters, "xfeat/set_parameters")
        self._reset_client = self.create_client(Trigger, "xfeat/reset")
        self.create_subscription(Matches, "xfeat/matches", self._on_matches, 100)
        self.create_subscription(Features, "xfeat/keyframe", id, 1, raw=True)
        self._log.writerow(["time_s", "event", "latency_ms", "tracker_ms", "state", "memory_mb"])

    def run(self, duration_s: float) -> dict[str, float]:
        """Stream for `duration_s`, or until the node exits, and return the metrics."""
        self._connect_camera()
        fault_interval_s = max(MIN_FAULT_INTERVAL_S, duration_s / 30 / (len(INJECTED_FAULTS) + 1))
        faults = itertools.cycle(INJECTED_FAULTS)
        period_s = self._stream.period_s
        start_s = next_frame_s = time.monotonic()
        next_fault_s = start_s + fault_interval_s
        memory_mb = []
        for frame, auxiliary_messages in self._stream.iterate_frames():
            if (now_s := time.monotonic()) > start_s + duration_s or self._node_process.poll() is not None:
                break
            if now_s > next_fault_s:
                next_fault_s += fault_interval_s
                self._inject_fault(next(faults), frame.image)
            for topic, message in auxiliary_messages:
                self._auxiliary_publishers[topic].publish(message)
            self._publish_frame(replace(frame, image=self._faulty_images.pop()) if self._faulty_images else frame)
            memory_mb.append(self._read_memory_mb())
            next_frame_s = max(next_frame_s + period_s, time.monotonic())
            self.spin_until(lambda: False, max(1e-4, next_frame_s - time.monotonic()))
        arrivals_s, latencies_s, states = np.transpose(self._results)
        early_peak_mb, *later_peaks_mb = map(max, np.array_split(memory_mb, MEMORY_INTERVAL_COUNT))
        return {
            "alive": self._node_process.poll() is None,
            "frames": len(memory_mb),
            "answered": len(states),
            "with_pose": int(np.count_nonzero(np.isin(states, (Matches.LOST, Matches.UNCALIBRATED), invert=True))),
            "changes": sum(
                future.done() and future.result().results[0].successful for future in self._parameter_futures
            ),
            "longest_silence_s": np.diff([*arrivals_s, time.monotonic()]).max(),
            "period_ms": 1e3 * period_s,
            "latency_p50_ms": 1e3 * np.median(latencies_s),
            "latency_p99_ms": 1e3 * np.percentile(latencies_s, 99),
            "early_peak_mb": early_peak_mb,
            "later_peak_mb": max(later_peaks_mb),
        }

    def _inject_fault(self, fault: str | tuple[str, Any], image: RawImage) -> None:
        """Apply `fault`, one of `INJECTED_FAULTS`. Faulty images are derived from `image`."""
        self._log.writerow([f"{time.monotonic():.3f}", fault])
        if isinstance(fault, tuple):
            parameter = Parameter(fault[0], value=fault[1]).to_parameter_msg()
            request = SetParameters.Request(parameters=[parameter])
            self._parameter_futures.append(self._parameter_client.call_async(request))
        elif fault == "reset":
            self._reset_client.call_async(Trigger.Request())
        elif fault == "restart":
            for publisher in self._camera_publishers:
                self.destroy_publisher(publisher)
            self.spin_until(lambda: False, RESTART_DOWNTIME_S)
            self._connect_camera()
        else:
            noise = np.random.default_rng(len(self._results)).integers(0, 256, (3, len(image.data)), np.uint8)
            self._faulty_images = {
                "short data": [replace(image, data=image.data[:999])],
                "unknown encoding": [replace(image, encoding="h264")],
                "covered": [replace(image, data=0 * image.data)] * 5,
                "noise": [replace(image, data=data) for data in noise],
            }[fault]

    def _connect_camera(self) -> None:
        """Create the camera's publishers, and wait until the node has subscribed to all of them."""
        topic_fields = build_camera_messages(self._stream.frames[0], self._stream.sensor)
        self._camera_publishers = [
            self.create_publisher(type(build_camera_message(fields)), topic, 10) for topic, fields in topic_fields
        ]
        self.spin_until(
            lambda: all(publisher.get_subscription_count() for publisher in self._camera_publishers), START_TIMEOUT_S
        )
        if not self._results:  # The node is still starting.
            self.spin_until(self._parameter_client.service_is_ready, START_TIMEOUT_S)
            self._camera_publishers[0].publish(build_camera_message(topic_fields[0][1]))
            self.spin_until(lambda: False, 2)

    def _publish_frame(self, frame: RecordedFrame) -> None:
        messages = [build_camera_message(fields) for _, fields in build_camera_messages(frame, self._stream.sensor)]
        self._send_times_s[frame.stamp_ns] = time.monotonic()
        for publisher, message in zip(self._camera_publishers, messages, strict=True):
            publisher.publish(message)

    def _on_matches(self, matches: Matches) -> None:
        now_s = time.monotonic()
        latency_s = now_s - self._send_times_s[read_stamp_ns(matches.header.stamp)]
        self._results.append((now_s, latency_s, matches.state))
        memory_mb = self._read_memory_mb()
        values = f"{1e3 * latency_s:.1f}", f"{matches.processing_ms:.1f}", matches.state, f"{memory_mb:.1f}"
        self._log.writerow([f"{now_s:.3f}", "answer", *values])

    def _read_memory_mb(self) -> float:
        """Return the resident set size of the node's process."""
        status = Path(f"/proc/{self._node_process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split(maxsplit=1)[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recording",
        type=Path,
        nargs="?",
        help="a recording that fits in memory; by default, rendered RGB-D with an IMU and wheel odometry",
    )
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--sensor", default="mono", help="the sensor type of the recording")
    parser.add_argument(
        "--log", type=Path, default=Path(os.devnull), help="a CSV file with a row for each result and injected fault"
    )
    parser.add_argument(
        "--small-segment", action="store_true", help="give the camera Fast DDS's default shared-memory segment"
    )
    args = parser.parse_args()
    stream = load_stream(args.recording, args.sensor) if args.recording else render_stream()
    isolate_process()
    parameters = [
        f"sensor:={stream.sensor}",
        "base_frame:=''",
        *(f"{topic}_topic:={topic}" for topic in stream.auxiliary_topic_types),
    ]
    ros_args = [argument for parameter in parameters for argument in ("-p", parameter)]
    with run_node_process(ros_args) as node_process, args.log.open("w", 1) as log:
        os.environ.update({} if args.small_segment else build_camera_environment())
        rclpy.init()
        print(json.dumps(SoakTest(node_process, stream, log).run(60 * args.minutes)))


if __name__ == "__main__":
    main()
