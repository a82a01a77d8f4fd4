"""Prints the gaps and cost of 100 Hz odometry without images: `python benchmarks/odometry_rate.py RECORDING SENSOR`.

SENSOR is stereo or rgbd. The robot is parked at the recording's first frame, with a 400 Hz IMU and 50 Hz wheels.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rclpy
from nav_msgs.msg import Odometry
from node_cost import TIMEOUT_S, CameraNode, read_cpu_time_s
from sensor_msgs.msg import Imu

from xfeat_ros.playback.sandbox import isolate_process, run_node_process
from xfeat_ros.ros.transport import build_camera_environment

IMU_RATE_HZ = 400
WHEEL_RATE_HZ = 50
CAMERA_RATE_HZ = 10
WARM_UP_FRAME_COUNT = 30
GAP_S = 3
PARAMETERS = ("base_frame:=''", "imu_topic:=imu", "wheel_odom_topic:=wheels", "odom_rate_hz:=100", "publish_tf:=true")


def measure_odometry_rate(recording: Path, sensor: str) -> dict[str, float]:
    """Return the longest interval between arrivals, their rate, and the node's CPU load, while images are missing."""
    isolate_process()
    with patch.dict(os.environ, build_camera_environment()):
        rclpy.init()
        robot = CameraNode(recording, sensor)
    frame = robot.frame_messages[0]
    imu = Imu()
    wheels = Odometry()
    imu.header.frame_id = wheels.child_frame_id = frame["camera/image_raw"].header.frame_id
    messages = frame | {"imu": imu, "wheels": wheels}
    publishers = {topic: robot.create_publisher(type(message), topic, 100) for topic, message in messages.items()}
    rng = np.random.default_rng(0)
    arrivals_s: list[float] = []

    def publish_messages(*topics: str) -> None:
        stamp = robot.get_clock().now().to_msg()
        for topic in topics:
            messages[topic].header.stamp = stamp
            publishers[topic].publish(messages[topic])

    def publish_imu() -> None:
        rate, acceleration = imu.angular_velocity, imu.linear_acceleration
        rate.x, rate.y, rate.z = rng.normal(0, 0.004, 3).tolist()
        acceleration.x, acceleration.y, acceleration.z = rng.normal([0, -9.81, 0], 0.04).tolist()
        publish_messages("imu")

    robot.create_subscription(Odometry, "xfeat/odom", lambda _: arrivals_s.append(time.monotonic()), 100)
    robot.create_timer(1 / IMU_RATE_HZ, publish_imu)
    robot.create_timer(1 / WHEEL_RATE_HZ, lambda: publish_messages("wheels"))
    camera_timer = robot.create_timer(1 / CAMERA_RATE_HZ, lambda: publish_messages(*frame))
    with run_node_process([word for value in (*PARAMETERS, f"sensor:={sensor}") for word in ("-p", value)]) as node:
        if not robot.spin_until(lambda: len(robot.result_times_s) >= WARM_UP_FRAME_COUNT, TIMEOUT_S):
            raise SystemExit(f"The node published {len(robot.result_times_s)} results in {TIMEOUT_S} s")
        camera_timer.cancel()
        robot.spin_until(lambda: False, 1 / CAMERA_RATE_HZ)
        arrivals_s[:] = [time.monotonic()]
        start_cpu_s = read_cpu_time_s(node.pid)
        robot.spin_until(lambda: False, GAP_S)
        return {
            "max_gap_ms": 1e3 * float(np.diff([*arrivals_s, time.monotonic()]).max()),
            "rate_hz": (len(arrivals_s) - 1) / GAP_S,
            "cpu": (read_cpu_time_s(node.pid) - start_cpu_s) / GAP_S,
        }


if __name__ == "__main__":
    print(json.dumps(measure_odometry_rate(Path(sys.argv[1]), sys.argv[2])))
