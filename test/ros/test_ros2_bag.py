"""`replay.launch.py` and the bags that this package writes, with the real `ros2 bag`."""

import json
import subprocess
from collections import Counter
from importlib.util import find_spec

import clips
import numpy as np
import pytest
from rclpy.serialization import deserialize_message
from rig import TIMEOUT_S
from rosbags.rosbag1 import Writer as Ros1Writer
from rosbags.rosbag2 import Reader
from xfeat_ros.msg import Features, Matches

from xfeat_ros.cli import main

pytestmark = pytest.mark.skipif(not find_spec("ros2bag"), reason="needs ros2 bag, which the wheels lack")
needs_mcap = pytest.mark.skipif(not find_spec("ros2bag_mcap_cli"), reason="needs the MCAP plugin of ros2 bag")


def run_replay(bag, output, **arguments):
    command = ["ros2", "launch", "xfeat_ros", "replay.launch.py", f"bag:={bag}", f"output:={output}"]
    command += [f"{name}:={value}" for name, value in arguments.items()]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=2 * TIMEOUT_S)
    print(result.stdout)
    return result


def count_messages(bag):
    with Reader(bag) as reader:
        return Counter(connection.topic for connection, _, _ in reader.messages())


def read_matches(bag):
    with Reader(bag) as reader:
        serialized = [data for connection, _, data in reader.messages() if connection.topic == "/xfeat/matches"]
    return [deserialize_message(bytes(data), Matches) for data in serialized]


def run_eval(bag, output_directory, *options):
    """Run `xfeat-ros eval` on `bag`, and return the rows (N, 8) of its trajectory and its metrics."""
    main(["eval", str(bag), "--out", str(output_directory), *options])
    return np.loadtxt(output_directory / "trajectory.tum"), json.loads((output_directory / "metrics.json").read_text())


@pytest.mark.parametrize("storage", ["sqlite3", pytest.param("mcap", marks=needs_mcap)])
def test_the_recorded_replay_of_a_converted_clip_has_the_poses_and_accuracy_of_eval(tmp_path, walk, storage):
    bag = tmp_path / "bag"
    recorded = tmp_path / "recorded"
    main(["convert", str(clips.write_tum_dataset(tmp_path / "clip", *walk)), "--out", str(bag), "--storage", storage])
    assert run_replay(bag, recorded, namespace="front").returncode == 0
    assert count_messages(recorded)["/front/xfeat/matches"] == len(walk[0])
    trajectory, metrics = run_eval(recorded, tmp_path / "live")
    expected_trajectory, expected_metrics = run_eval(bag, tmp_path / "offline")
    assert trajectory == pytest.approx(expected_trajectory, abs=1e-6)
    expected_error_deg = expected_metrics["accuracy"]["rotation_error_deg"]
    assert metrics["accuracy"]["rotation_error_deg"] == pytest.approx(expected_error_deg, abs=1e-4)


def test_a_replay_delivers_static_transforms_that_the_bag_does_not_mark_as_latched(tmp_path, robot_messages):
    pytest.importorskip("tf2_ros", reason="needs tf2, which the wheels lack")
    first_stamp_ns = robot_messages[1][2]
    messages = [(topic, name, max(time_ns, first_stamp_ns), fields) for topic, name, time_ns, fields in robot_messages]
    bag = clips.write_bag(tmp_path / "bag", messages, "sqlite3")
    recorded = tmp_path / "recorded"
    assert run_replay(bag, recorded, imu_topic="/imu", wheel_odom_topic="/wheels").returncode == 0
    counts = count_messages(recorded)
    assert (counts["/xfeat/matches"], counts["/tf_static"]) == (60, 2)
    run_eval(bag, tmp_path / "offline", "--bag", "--imu", "--wheels")
    expected_flags = [message.metric for message in read_matches(tmp_path / "offline/xfeat_bag")]
    assert [message.metric for message in read_matches(recorded)] == expected_flags
    assert counts["/xfeat/odom"] == sum(expected_flags) > 0  # A mono camera's odometry needs the extrinsics in TF.


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("bag", {"rate": "0"}, "rate must be a positive number"),
        ("old.bag", {}, "is a ROS 1 bag"),
        ("bag", {"imu": "/imu"}, "imu is not a launch argument"),
    ],
)
def test_a_replay_with_a_bad_argument_records_nothing(tmp_path, walk, name, arguments, message):
    clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:1]), "sqlite3")
    with Ros1Writer(tmp_path / "old.bag"):
        pass
    result = run_replay(tmp_path / name, tmp_path / "recorded", **arguments)
    assert (result.returncode, message in result.stdout, (tmp_path / "recorded").exists()) == (1, True, False)


@needs_mcap
def test_ros2_bag_plays_the_output_of_eval(rig, tmp_path, walk):
    run_eval(clips.write_tum_dataset(tmp_path / "clip", *walk), tmp_path / "results", "--bag")
    bag = tmp_path / "results/xfeat_bag"
    matches = rig.collect_messages(Matches, "/xfeat/matches")
    features = rig.collect_messages(Features, "/xfeat/features")
    command = ["ros2", "bag", "play", bag, "--delay", "3", "--wait-for-all-acked", "30000"]
    with subprocess.Popen([*command, "--disable-keyboard-controls"]) as player:
        rig.wait_until(lambda: player.poll() is not None)
    assert player.returncode == 0
    rig.wait_until(lambda: len(matches) == len(features) == len(walk[0]))
    assert matches == read_matches(bag)
