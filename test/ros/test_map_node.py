"""The global map in the node."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import scenes
from geometry_msgs.msg import PoseWithCovarianceStamped, TransformStamped
from map_clips import CAMERA, LAP_POSES, build_lap_map, build_visit_poses, render_lap
from nav_msgs.msg import Odometry
from std_srvs.srv import Trigger

from xfeat_ros import GlobalMap
from xfeat_ros.evaluation import scene
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.messages import (
    build_header_fields,
    build_pose_fields,
    build_pose_matrix,
    build_transform_fields,
    read_stamp_ns,
)
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.messages import fill_message

tf2_ros = pytest.importorskip("tf2_ros")
pytest.importorskip("message_filters")
TFMessage = pytest.importorskip("tf2_msgs.msg").TFMessage

BASE_FROM_CAMERA = scene.build_pose((0.3, 0, 0.6)) @ LEVEL_FROM_OPTICAL
# The node, with a disk that takes longer for a save than the node otherwise takes to exit.
SLOW_DISK_PROGRAM = """
import os, sys, time
from xfeat_ros.ros.__main__ import SHUTDOWN_TIMEOUT_S, main
os.fsync = lambda _: time.sleep(SHUTDOWN_TIMEOUT_S + 0.5)
sys.exit(main())
"""


def build_arguments(**parameters):
    return [word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")]


def build_transform_message(parent, child, pose, stamp_ns=0):
    fields = {"header": build_header_fields(stamp_ns, parent), "child_frame_id": child}
    fields["pose"] = {"pose": build_pose_fields(pose)}
    return fill_message(TransformStamped(), build_transform_fields(fields))


def to_matrix(message):
    return build_pose_matrix(message.pose.pose.position, message.pose.pose.orientation)


def find_map_from_odom(rig, tf_messages, stamp_ns):
    """Wait for a transform from the map that covers `stamp_ns` + 0.5 s, and return it (4, 4)."""

    def find_transform():
        transforms = (transform for message in tf_messages for transform in message.transforms)
        frames = "map", "odom", stamp_ns + 500_000_000
        return [t for t in transforms if (t.header.frame_id, t.child_frame_id, read_stamp_ns(t.header.stamp)) == frames]

    rig.wait_until(find_transform)
    return build_pose_matrix((transform := find_transform()[0].transform).translation, transform.rotation)


def wait_for_map_pose(rig, map_poses, stamp_ns):
    rig.wait_until(lambda: map_poses and read_stamp_ns(map_poses[-1].header.stamp) == stamp_ns)
    return map_poses[-1]


def test_mapping_publishes_the_base_in_the_map_and_a_slow_save_outlasts_the_shutdown_timeout(rig, tmp_path):
    path = tmp_path / "site.map"
    arguments = build_arguments(sensor="rgbd", map_mode="mapping", map_file=path, publish_tf="true")
    process = subprocess.Popen([sys.executable, "-c", SLOW_DISK_PROGRAM, "--ros-args", *rig.ros_args, *arguments])
    try:
        broadcaster = tf2_ros.StaticTransformBroadcaster(rig)
        broadcaster.sendTransform(build_transform_message("base_link", rig.frame_id, BASE_FROM_CAMERA))
        map_poses = rig.collect_messages(PoseWithCovarianceStamped, "xfeat/map_pose")
        odometry = rig.collect_messages(Odometry, "xfeat/odom")
        tf_messages = rig.collect_messages(TFMessage, "/tf")
        rig.connect_pair("rgbd", CAMERA)
        assert "no keyframes" in rig.call_service(Trigger, "save_map").message
        stamp_ns = [read_stamp_ns(rig.track_pair(frame).header.stamp) for frame in render_lap()[:6]][-1]
        map_from_base = to_matrix(wait_for_map_pose(rig, map_poses, stamp_ns))
        expected = BASE_FROM_CAMERA @ np.linalg.inv(LAP_POSES[0]) @ LAP_POSES[5] @ np.linalg.inv(BASE_FROM_CAMERA)
        assert map_from_base == pytest.approx(expected, abs=0.02)
        map_from_odom = find_map_from_odom(rig, tf_messages, stamp_ns)
        assert map_from_odom @ to_matrix(odometry[-1]) == pytest.approx(expected, abs=0.02)

        client = rig.create_client(Trigger, "xfeat/save_map")
        rig.wait_until(client.service_is_ready)
        rig.synchronise_with_node()
        response = client.call_async(Trigger.Request())
        rig.wait_until(lambda: list(tmp_path.iterdir()))  # The save has begun.
        rig.track_pair(render_lap()[6])
        assert not response.done()
        rig.wait_until(response.done)
        assert response.result().success
        saved_count = GlobalMap.load(path, CAMERA).keyframe_count

        assert not rig.set_parameter("map_file", "other.map").successful
        for frame in render_lap()[7:16]:
            rig.track_pair(frame)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
    assert GlobalMap.load(path, CAMERA).keyframe_count > saved_count
    assert list(tmp_path.iterdir()) == [path]


def test_a_mono_camera_is_localised_against_another_nodes_odometry(rig, start, tmp_path):
    build_lap_map().save(path := tmp_path / "site.map")
    start(*build_arguments(map_mode="localization", map_file=path))
    odom_from_map = scene.build_pose((5, 2, 0), (0, 0, 40))
    true_poses = build_visit_poses(0.3, 8)
    map_from_bases = LEVEL_FROM_OPTICAL @ np.linalg.inv(LAP_POSES[0]) @ true_poses @ np.linalg.inv(BASE_FROM_CAMERA)
    static_broadcaster = tf2_ros.StaticTransformBroadcaster(rig)
    static_broadcaster.sendTransform(build_transform_message("base_link", rig.frame_id, BASE_FROM_CAMERA))
    broadcaster = tf2_ros.TransformBroadcaster(rig)
    map_poses = rig.collect_messages(PoseWithCovarianceStamped, "xfeat/map_pose")
    tf_messages = rig.collect_messages(TFMessage, "/tf")
    hint_publisher = rig.connect_publisher(PoseWithCovarianceStamped, "initialpose")
    rig.connect_camera()
    rig.publish_camera_info()
    for frame_id in ("odom", "map"):
        fields = {"header": build_header_fields(0, frame_id), "pose": {"pose": build_pose_fields(map_from_bases[0])}}
        hint_publisher.publish(fill_message(PoseWithCovarianceStamped(), fields))
        rig.synchronise_with_node()
    for index, image in enumerate(scenes.render_images(scene.build_room(), true_poses)):
        stamp_ns = (10 + index) * 10**8
        odom_from_base = odom_from_map @ map_from_bases[index]
        broadcaster.sendTransform(build_transform_message("odom", "base_link", odom_from_base, stamp_ns))
        assert read_stamp_ns(rig.track_image(image).header.stamp) == stamp_ns
    map_pose = wait_for_map_pose(rig, map_poses, stamp_ns)
    assert to_matrix(map_pose) == pytest.approx(map_from_bases[-1], abs=0.05)
    assert 0 < np.sqrt(map_pose.pose.covariance[0]) < 0.1
    assert odom_from_map @ find_map_from_odom(rig, tf_messages, stamp_ns) == pytest.approx(np.eye(4), abs=0.1)
    assert rig.wait_for_status()["map_localised"] == "True"
    assert not rig.call_service(Trigger, "save_map").success
    assert (tmp_path / "node.log").read_text().count("initialpose is ignored") == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"map_mode": "localization"}, "needs a map_file"),
        ({"map_mode": "localization", "map_file": __file__}, "is not a map"),
        ({"map_mode": "mapping", "sensor": "rgbd", "map_file": __file__}, "is not a map"),
        ({"map_mode": "mapping", "sensor": "rgbd", "map_file": f"{__file__}.d/site.map"}, "directory is missing"),
        ({"map_mode": "mapping"}, "needs metres"),
    ],
)
def test_an_unusable_map_is_refused_at_start_up(parameters, message):
    from xfeat_ros.ros.map_output import start_worker

    with pytest.raises(ValueError, match=message):
        start_worker(NodeConfig(**parameters))
