"""The manual's `ros2` commands, for each sensor."""

import os
import signal
import subprocess
from importlib.util import find_spec

import pytest
from xfeat_ros.msg import Matches

pytestmark = pytest.mark.skipif(not find_spec("ros2lifecycle"), reason="needs the ros2 command, which the wheels lack")


def run_ros2(*arguments):
    return subprocess.run(["ros2", *arguments], capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
def test_the_documented_launch_echo_param_and_lifecycle_commands_work(rig, walk, metric_walks, sensor, request):
    node_name = f"{rig.get_namespace()}/xfeat"
    namespace_argument = f"namespace:={rig.get_namespace()}"
    command = ["ros2", "launch", "xfeat_ros", "tracker.launch.py", f"sensor:={sensor}", namespace_argument]
    launch = subprocess.Popen(command, start_new_session=True)
    request.addfinalizer(lambda: (os.killpg(launch.pid, signal.SIGTERM), launch.wait(30)))
    if sensor == "mono":
        rig.connect_camera()
        rig.publish_camera_info()
        frames = walk[0]
        track_frame = rig.track_image
    else:
        rig.connect_pair(sensor, metric_walks[sensor][0])
        frames = metric_walks[sensor][1]
        track_frame = rig.track_pair
    track_frame(frames[0])
    no_daemon_options = ("--no-daemon", "--spin-time", "4")  # A daemon would outlive the test.
    assert "successful" in run_ros2("param", "set", *no_daemon_options, node_name, "max_keypoints", "700")

    command = ["ros2", "topic", "echo", *no_daemon_options, "--once", "--no-arr", f"{node_name}/matches"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as echo:
        rig.wait_until(lambda: track_frame(frames[1]) and echo.poll() is not None)
        lines = echo.stdout.read().splitlines()
    assert {f"state: {Matches.TRACKING}", "num_keypoints: 700"} <= set(lines)

    assert "successful" in run_ros2("lifecycle", "set", *no_daemon_options, node_name, "deactivate")
    assert run_ros2("lifecycle", "get", *no_daemon_options, node_name).startswith("inactive")
