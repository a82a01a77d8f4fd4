"""Runs the camera, the node and a subscriber on three hosts, under packet loss and a network partition.

The hosts are network namespaces on a private bridge, so no packet leaves them. It requires root, `ip` and `nft`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import cv2
import numpy as np
import rclpy
from looped_streams import render_stream
from rclpy.signals import SignalHandlerOptions
from xfeat_ros.msg import Matches

from xfeat_ros.io.images import CompressedImage, RawImage, decode_image
from xfeat_ros.io.messages import build_camera_messages, read_stamp_ns
from xfeat_ros.playback.sandbox import DISCOVERY_VARIABLES
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.messages import build_camera_message
from xfeat_ros.ros.transport import build_profile_environment

HOSTS = ("camera", "node", "subscriber")
LOSS_PERCENT = 1
PARTITION_S = 5
CONNECTED_S = 10  # before the partition, and again after it
START_TIMEOUT_S = 300


def run_camera(image_format: str) -> None:
    """Publish grey frames in `image_format` (jpeg or raw), stamped with this machine's monotonic clock."""
    stream = render_stream("mono")
    node = SpinningNode("camera")
    frame_messages = []
    for frame in stream.frames:
        grey = decode_image(frame.image)
        image = (
            CompressedImage("jpeg", cv2.imencode(".jpg", grey, [1, 85])[1].ravel())
            if image_format == "jpeg"
            else RawImage.from_array(grey)
        )
        topic_fields = build_camera_messages(replace(frame, image=image), "mono")
        frame_messages.append({topic: build_camera_message(fields) for topic, fields in topic_fields})
    publishers = {
        topic: node.create_publisher(type(message), topic, 10) for topic, message in frame_messages[0].items()
    }
    start_s = time.monotonic()
    for index in range(round((START_TIMEOUT_S + 60) / stream.period_s)):
        time.sleep(max(0, start_s + index * stream.period_s - time.monotonic()))
        for topic, message in frame_messages[index % len(frame_messages)].items():
            message.header.stamp.sec, message.header.stamp.nanosec = divmod(time.monotonic_ns(), 10**9)
            publishers[topic].publish(message)


def run_subscriber() -> None:
    """Print the arrival time, the stamp and the state of each `Matches` message."""

    def print_matches(matches: Matches) -> None:
        print(time.monotonic(), read_stamp_ns(matches.header.stamp) / 1e9, matches.state, flush=True)

    node = SpinningNode("subscriber")
    node.create_subscription(Matches, "xfeat/matches", print_matches, 10)
    node.spin_until(lambda: False, START_TIMEOUT_S + 60)


@contextmanager
def create_network(prefix: str) -> Iterator[None]:
    """Create a bridged network namespace `prefix + name` for each of `HOSTS`, and delete them on exit."""
    with ExitStack() as stack:
        for name in ("switch", *HOSTS):
            _run_command(f"ip netns add {prefix}{name}")
            stack.callback(_run_command, f"ip netns delete {prefix}{name}")
        _run_command(f"ip -n {prefix}switch link add bridge0 up type bridge mcast_snooping 0")
        for number, name in enumerate(HOSTS, 1):
            _run_command(
                f"ip -n {prefix}switch link add {name} up master bridge0 type veth peer eth0 netns {prefix}{name}"
            )
            for command in (
                f"address add 10.99.0.{number}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
                "route add 224.0.0.0/4 dev eth0",
            ):
                _run_command(f"ip -n {prefix}{name} {command}")
        yield


def set_packet_loss(prefix: str, percent: int) -> None:
    """Make the bridge of `create_network(prefix)` drop `percent` of the packets that it forwards."""
    rule = "drop" if percent == 100 else f"numgen random mod 100 < {percent} drop"
    chain = f"chain forward {{ type filter hook forward priority 0; {rule}; }}"
    rules = f"flush ruleset\ntable bridge faults {{ {chain}; }}\n"
    subprocess.run(["ip", "netns", "exec", f"{prefix}switch", "nft", "-f", "-"], input=rules.encode(), check=True)


def measure_delivery(image_format: str, use_profile: bool) -> dict[str, float]:
    """Return the rate, latency and longest gap of the results under packet loss, and the partition's recovery time."""
    prefix = f"xfeat{os.getpid()}_"
    environment = {name: value for name, value in os.environ.items() if name not in DISCOVERY_VARIABLES}
    environment |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_DOMAIN_ID": "42", "ROS_LOCALHOST_ONLY": "0"}
    environment |= build_profile_environment("fastdds_lossy_network.xml") if use_profile else {}
    host_arguments = (
        [__file__, "--role", "camera", "--form", image_format],
        ["-m", "xfeat_ros.ros"],
        [__file__, "--role", "subscriber"],
    )
    with create_network(prefix), ExitStack() as stack:
        for name, arguments in zip(HOSTS, host_arguments, strict=True):
            command = ["ip", "netns", "exec", prefix + name, sys.executable, *arguments]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            stack.callback(process.terminate)
        process.stdout.readline()
        phase_starts_s = []
        for percent, duration_s in ((LOSS_PERCENT, CONNECTED_S), (100, PARTITION_S), (LOSS_PERCENT, CONNECTED_S)):
            set_packet_loss(prefix, percent)
            phase_starts_s.append(time.monotonic())
            time.sleep(duration_s)
        end_s = time.monotonic()
        process.terminate()
        arrivals_s, stamps_s, states = np.loadtxt(process.stdout, ndmin=2).T
    start_s, disconnected_s, reconnected_s = phase_starts_s
    is_before_partition = (stamps_s > start_s) & (arrivals_s < disconnected_s)
    is_recovered = (stamps_s > reconnected_s) & (states == Matches.TRACKING)
    recovered_s = arrivals_s[is_recovered].min(initial=end_s)
    phase_times_s = (
        [start_s, *arrivals_s[is_before_partition], disconnected_s],
        [recovered_s, *arrivals_s[arrivals_s > recovered_s], end_s],
    )
    return {
        "answers_a_second": np.count_nonzero(is_before_partition) / (disconnected_s - start_s),
        "latency_p50_ms": 1e3 * np.median((arrivals_s - stamps_s)[is_before_partition]),
        "longest_silence_s": max(np.diff(times_s).max() for times_s in phase_times_s),
        "tracking_again_s": recovered_s - reconnected_s,
    }


def _run_command(command: str) -> None:
    subprocess.run(command.split(), check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--form", choices=("jpeg", "raw"), default="jpeg", help="the format of the grey VGA images")
    parser.add_argument("--profile", action="store_true", help="use config/fastdds_lossy_network.xml on each host")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        run_camera(args.form) if args.role == "camera" else run_subscriber()
    else:
        print(json.dumps(measure_delivery(args.form, args.profile)))
