"""The lifecycle, the services and the outputs for other programs."""

import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from ament_index_python import get_package_share_directory
from geometry_msgs.msg import Pose
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from nav_msgs.msg import Odometry
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image, PointCloud, PointCloud2
from std_srvs.srv import Trigger
from xfeat_ros.msg import Matches
from xfeat_ros.srv import ResetToPose

from xfeat_ros.evaluation import scene
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.messages import build_pose_fields, build_pose_matrix
from xfeat_ros.ros.messages import fill_message


def request_transition(rig, name):
    """Request the transition `name` by ID, as Nav2's lifecycle manager does. Return (success, state label)."""
    transition = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
    success = rig.call_service(ChangeState, "change_state", ChangeState.Request(transition=transition)).success
    return success, rig.call_service(GetState, "get_state").current_state.label


def wait_for_subscriptions(rig, count):
    rig.wait_until(lambda: rig.image_publisher.get_subscription_count() == count)
    rig.synchronise_with_node()


def read_points(cloud):
    """Return the xyz points (N, 3) of a `PointCloud2`."""
    assert [(field.name, field.offset) for field in cloud.fields] == [("x", 0), ("y", 4), ("z", 8)]
    return np.frombuffer(cloud.data, np.float32).reshape(cloud.width, 3)


def test_the_node_activates_itself_and_rejects_an_invalid_transition(rig, start):
    start()
    assert request_transition(rig, "configure") == (False, "active")
    assert not rig.set_parameter("autostart", False).successful
    assert request_transition(rig, "active_shutdown") == (True, "finalized")


def test_without_autostart_lifecycle_transitions_control_the_node(rig, start, walk):
    start("-p", "autostart:=false")
    assert "Not active" in rig.wait_for_status()["message"]
    assert not rig.count_subscribers("camera/image_raw")
    rig.publish_camera_info()
    assert request_transition(rig, "configure") == (True, "inactive")
    assert request_transition(rig, "activate") == (True, "active")
    rig.connect_camera()
    states = [rig.track_image(walk[0][0]).state]
    for transitions in (["deactivate"], ["deactivate", "cleanup", "configure"]):
        assert all(request_transition(rig, transition)[0] for transition in transitions)
        wait_for_subscriptions(rig, 0)
        request_transition(rig, "activate")
        wait_for_subscriptions(rig, 1)
        states.append(rig.track_image(walk[0][len(states)]).state)
    assert states == [Matches.INITIALIZING, Matches.TRACKING, Matches.INITIALIZING]


def test_an_active_node_publishes_bond_heartbeats(rig, start):
    bond_messages = pytest.importorskip("bond.msg", reason="needs bond, which the wheels lack")
    heartbeats = rig.collect_messages(bond_messages.Status, "bond")
    start("-p", "autostart:=false")
    request_transition(rig, "configure")
    request_transition(rig, "activate")
    rig.wait_until(lambda: len(heartbeats) > 2)
    assert {(status.id, status.active, status.instance_id) for status in heartbeats} == {
        ("xfeat", True, heartbeats[0].instance_id)
    }
    request_transition(rig, "deactivate")
    rig.wait_until(lambda: not heartbeats[-1].active)


def test_a_paused_node_receives_no_images_and_keeps_its_map(rig, start, walk):
    start()
    rig.connect_camera()
    rig.publish_camera_info()
    rig.track_image(walk[0][0])
    assert rig.call_service(Trigger, "pause").success
    wait_for_subscriptions(rig, 0)
    rig.send_image(walk[0][1])
    assert rig.wait_for_status(lambda status: status["message"] == "Paused")["frames_received"] == "1"
    assert rig.call_service(Trigger, "resume").success
    wait_for_subscriptions(rig, 1)
    matches = rig.track_image(walk[0][2])
    assert (matches.frame_index, matches.segment, matches.state) == (1, 0, Matches.TRACKING)
    assert "mono" in rig.call_service(ResetToPose, "reset_to_pose").message


def test_odometry_and_landmarks_continue_from_the_pose_of_a_reset(rig, start, metric_walks, walk):
    pytest.importorskip("message_filters", reason="needs message_filters, which the wheels lack")
    start("-p", "sensor:=rgbd", "-p", "base_frame:=''")
    camera, frames = metric_walks["rgbd"]
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    clouds = rig.collect_messages(PointCloud2, "xfeat/landmarks")
    rig.connect_pair("rgbd", camera)
    rig.track_pair(frames[0])
    for invalid_fields in ({"position": {"x": np.nan}}, {"orientation": {"w": 0.0}}):
        request = ResetToPose.Request(pose=fill_message(Pose(), invalid_fields))
        assert not rig.call_service(ResetToPose, "reset_to_pose", request).success
    # Resetting to the true pose aligns odom with the scene's world frame.
    request = ResetToPose.Request(pose=fill_message(Pose(), build_pose_fields(walk[1][5])))
    assert rig.call_service(ResetToPose, "reset_to_pose", request).success
    assert [rig.track_pair(frame).segment for frame in frames[5:7]] == [1, 1]
    rig.wait_until(lambda: len(odometry) == 3 and len(clouds) > 1)
    poses = [build_pose_matrix(message.pose.pose.position, message.pose.pose.orientation) for message in odometry[1:]]
    assert np.allclose(poses, walk[1][5:7], atol=0.005)
    assert clouds[1].header.frame_id == "odom"
    assert np.mean(abs(read_points(clouds[1])[:, 2] - 6) < 0.05) > 0.3  # the far wall


def test_a_mono_node_publishes_landmarks_and_tracks_for_vins(rig, start, walk):
    start("-p", "vins:=mono", "-p", "keyframe_parallax_deg:=0.5")  # The short walk needs a second keyframe.
    clouds = rig.collect_messages(PointCloud2, "xfeat/landmarks")
    tracks = rig.collect_messages(PointCloud, "feature_tracker/feature")
    rig.connect_camera()
    rig.publish_camera_info()
    outputs = [rig.track_image(image) for image in walk[0]]
    after_keyframes = [matches for previous, matches in pairwise(outputs[1:]) if previous.is_keyframe]
    rig.wait_until(lambda: len(tracks) == len(outputs) - 1 and len(clouds) > len(after_keyframes))
    assert [cloud.header.stamp for cloud in clouds] == [
        matches.header.stamp for matches in (outputs[0], *after_keyframes)
    ]
    assert (tracks[-1].header, len(tracks[-1].channels), tracks[-1].points[0].z) == (outputs[-1].header, 5, 1)
    assert clouds[-1].header.frame_id == "odom_unscaled"
    position = outputs[-1].pose.position
    unit_m = np.linalg.norm((walk[1][-1] - walk[1][0])[:3, 3]) / np.linalg.norm([position.x, position.y, position.z])
    world_points = unit_m * read_points(clouds[-1]) @ LEVEL_FROM_OPTICAL[:3, :3] @ scene.compute_walk_pose(0)[:3, :3].T
    assert np.mean(abs(world_points[:, 2] - 6) < 0.3) > 0.2  # the far wall

    assert rig.set_parameter("vins", "fusion").successful
    rig.wait_until(lambda: rig.count_publishers("vins_restart"))
    rig.synchronise_with_node()
    rig.track_image(walk[0][-1])
    rig.wait_until(lambda: len(tracks[-1].channels) == 9)


BLOCKED_MAPPER_PROGRAM = """
import threading
from xfeat_ros.mapping import mapper
from xfeat_ros.ros.__main__ import main
mapper.insert_keyframe = lambda *_: threading.Event().wait()
main()
"""


def test_landmarks_are_published_without_waiting_for_the_mapper(rig, walk):
    command = [sys.executable, "-c", BLOCKED_MAPPER_PROGRAM, "--ros-args", "-p", "keyframe_parallax_deg:=0.5"]
    with subprocess.Popen([*command, *rig.ros_args]) as process:
        try:
            rig.connect_camera()
            rig.publish_camera_info()
            rig.track_image(walk[0][0])
            for image in walk[0][1:]:
                clouds = rig.collect_messages(PointCloud2, "xfeat/landmarks")  # A new subscriber causes a cloud.
                rig.synchronise_with_node()
                if (matches := rig.track_image(image)).is_keyframe:
                    break
            assert matches.is_keyframe
            rig.wait_until(lambda: clouds and clouds[-1].header.stamp == matches.header.stamp)
        finally:
            process.kill()


CAMERA_PROGRAM = """
import array, time, rclpy
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
rclpy.init()
publisher = rclpy.create_node("driver").create_publisher(Image, "image", qos_profile_sensor_data)
while True:
    publisher.publish(Image(data=array.array("B", bytes(1920 * 1080 * 3))))
    time.sleep(0.1)
"""


def test_the_fast_dds_profile_carries_large_best_effort_images(rig):
    profile = f"{get_package_share_directory('xfeat_ros')}/config/fastdds_large_images.xml"
    images = rig.collect_messages(Image, "image", qos_profile_sensor_data)
    command = [sys.executable, "-c", CAMERA_PROGRAM]
    environment = os.environ | {"FASTRTPS_DEFAULT_PROFILES_FILE": profile}
    with subprocess.Popen([*command, "--ros-args", *rig.ros_args], env=environment, stderr=subprocess.PIPE) as driver:
        try:
            rig.wait_until(lambda: len(images) > 5)
        finally:
            driver.terminate()
        assert b"XMLPARSER" not in driver.stderr.read()
