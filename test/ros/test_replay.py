"""The demo, and the compatibility of the package's bags with rclpy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import clips
import cv2
from ament_index_python import get_package_prefix, get_package_share_directory
from geometry_msgs.msg import PoseStamped
from rclpy.serialization import deserialize_message, serialize_message
from rosbags.rosbag2 import Reader
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo

from xfeat_ros import msg
from xfeat_ros.cli import main
from xfeat_ros.io.bags.types import get_ros2_typestore
from xfeat_ros.playback.sandbox import build_isolated_environment

DEMO = Path(__file__).parents[2] / "scripts/demo"


def test_ros_and_rosbags_read_each_others_messages(tmp_path, walk):
    # The field order keeps an empty uint64[] aligned. Otherwise rclpy pads the message, and rosbags rejects it.
    images = [*walk[0][:2], 0 * walk[0][0]]
    clip = clips.write_tum_dataset(tmp_path / "clip", images, walk[1])
    main(["eval", str(clip), "--out", str(tmp_path / "out"), "--bag"])
    topics = []
    with Reader(tmp_path / "out/xfeat_bag") as reader:
        connections = [connection for connection in reader.connections if "xfeat" in connection.topic]
        for connection, _, data in reader.messages(connections):
            name = Path(connection.msgtype).name
            typestore = get_ros2_typestore()
            message = deserialize_message(bytes(data), getattr(msg, name))
            assert (message.width, message.header.frame_id) == (640, "camera_optical_frame")
            round_tripped = typestore.deserialize_cdr(serialize_message(message), connection.msgtype)
            assert typestore.serialize_cdr(round_tripped, connection.msgtype) == data
            description_path = Path(get_package_share_directory("xfeat_ros"), "msg", f"{name}.json")
            # Humble has no type hashes.
            assert not description_path.exists() or connection.digest in description_path.read_text()
            topics.append(connection.topic.rpartition("/")[2])
    assert topics == ["matches", "features", "keyframe", *["matches", "features"] * 2]


def test_the_demo_tracks_the_rendered_scene(tmp_path):
    output = subprocess.check_output([DEMO, "--queue-frames"], cwd=tmp_path, text=True)
    (output_directory,) = (tmp_path / "demo_output").iterdir()
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert all(text in output for text in ("processed 150 of 150", " Hz", "Image to Matches", "Rotation error"))
    assert metrics["tracking"]["tracked_share"] == 1
    assert metrics["accuracy"]["rotation_error_deg"]["p95"] < 0.05
    assert cv2.imread(str(output_directory / "tracks.png")).shape == (480, 640, 3)


def test_a_live_replay_of_a_bag_gives_the_poses_of_eval(tmp_path, walk):
    bag = clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0]))
    main(["eval", str(bag), "--out", str(tmp_path / "offline")])
    subprocess.run([DEMO, bag, "--out", tmp_path / "live"], check=True)
    assert (tmp_path / "live/trajectory.tum").read_text() == (tmp_path / "offline/trajectory.tum").read_text()


def test_the_demo_explains_how_to_get_missing_weights(tmp_path, walk):
    command = [DEMO, clips.write_tum_dataset(tmp_path / "clip", walk[0][:2], walk[1]), "--out", tmp_path / "out"]
    command += "--network", "xfeat"
    result = subprocess.run(
        command, env=os.environ | {"XFEAT_WEIGHTS_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "XFEAT_WEIGHTS_DIR" in result.stderr
    assert "Traceback" not in result.stderr


def test_wait_for_tracker_ends_only_when_the_queue_is_empty(rig, start, walk):
    program = Path(get_package_prefix("xfeat_ros"), "lib/xfeat_ros/wait_for_tracker")
    start("-p", "queue_frames:=true")
    rig.connect_camera()
    for image in walk[0]:  # Without a CameraInfo, the images stay queued for several seconds.
        rig.send_image(image[::2, ::2, 0])
    waiter = subprocess.Popen([sys.executable, program, "--ros-args", *rig.ros_args])
    rig.wait_until(lambda: waiter.poll() is not None)
    assert (waiter.returncode, len(rig.matches)) == (0, 12)


def test_a_replay_delivers_nothing_to_the_callers_domain(rig, tmp_path, walk):
    message_types = {
        "/goal_pose": PoseStamped,
        "/clock": Clock,
        "/camera/camera_info": CameraInfo,
        "/xfeat/matches": msg.Matches,
    }
    received = [rig.collect_messages(message_type, topic) for topic, message_type in message_types.items()]
    other_messages = [("/goal_pose", "geometry_msgs/msg/PoseStamped", clips.STAMPS_NS[1], {})]
    bag = clips.write_bag(tmp_path / "bag", [*clips.generate_camera_messages(walk[0][:3]), *other_messages])
    program = "import rclpy, time; from geometry_msgs.msg import PoseStamped as Goal; rclpy.init()\n"
    program += "goals = rclpy.create_node('player').create_publisher(Goal, '/goal_pose', 1)\n"
    program += "for _ in range(30): goals.publish(Goal()); time.sleep(0.1)"
    players = [
        subprocess.Popen([DEMO, bag, "--out", tmp_path / "out"]),
        subprocess.Popen([sys.executable, "-c", program], env=build_isolated_environment()),
    ]
    rig.wait_until(lambda: all(player.poll() is not None for player in players))
    assert ([player.returncode for player in players], any(received)) == ([0, 0], False)
    with subprocess.Popen([sys.executable, "-c", program]):  # Control: without isolation, its messages arrive.
        rig.wait_until(lambda: received[0])
