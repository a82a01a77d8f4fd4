"""The node with stereo and depth cameras, which need packages that the wheels lack."""

import itertools
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry, Path
from rclpy.time import Time
from rig import make_info_message
from scenes import track_metric_frames
from xfeat_ros.msg import Features, Matches

from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.messages import build_header_fields, build_pose_fields, build_pose_matrix, build_transform_fields
from xfeat_ros.io.recording import OPTICAL_FRAME, RecordedFrame
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.synchroniser import Synchroniser

HAS_FILTERS = find_spec("message_filters") is not None
needs_filters = pytest.mark.skipif(not HAS_FILTERS, reason="needs message_filters, which the wheels lack")
BASE_FROM_CAMERA = build_pose((0.3, 0, 0.6), (0, 8, 0)) @ LEVEL_FROM_OPTICAL
NO_BASE_FRAME_ARGUMENTS = ("-p", "base_frame:=''")


def to_matrix(pose):
    return build_pose_matrix(pose.position, pose.orientation)


def run_synchroniser(arrivals, max_gap_s=0.02):
    """Add `arrivals`, (stream index, stamp_ms) tuples, and return (each frame's stamps in ms, dropped count)."""
    frame_stamps_ms = []
    drops = []

    def record_frame(*messages):
        frame_stamps_ms.append(tuple(message.stamp_ms for message in messages))

    synchroniser = Synchroniser(max_gap_s, record_frame, lambda: drops.append(1))
    for stream, stamp_ms in arrivals:
        header = SimpleNamespace(stamp=Time(nanoseconds=stamp_ms * 10**6).to_msg())
        synchroniser.add(stream, SimpleNamespace(stamp_ms=stamp_ms, header=header))
    return frame_stamps_ms, len(drops)


@pytest.mark.skipif(HAS_FILTERS, reason="message_filters is installed")
def test_the_node_reports_that_message_filters_is_missing(start, tmp_path):
    assert start("-p", "sensor:=stereo").wait(120) == 1
    assert "need the ROS package message_filters" in (tmp_path / "node.log").read_text()


@needs_filters
@pytest.mark.parametrize("max_gap_s", [0, 0.02])
def test_a_fast_camera_that_loses_images_is_never_paired_incorrectly(max_gap_s):
    arrivals = [(stream, 11 * i) for i in range(10) for stream in (0, 1) if (stream, i) not in ((0, 0), (0, 4), (1, 7))]
    expected_stamps_ms = [(11 * i,) * (1 if i == 7 else 2) for i in (1, 2, 3, 5, 6, 7, 8, 9)]
    assert run_synchroniser(arrivals, max_gap_s) == (expected_stamps_ms, 0)


@needs_filters
def test_unequal_stamps_pair_from_the_first_frame_unless_max_gap_is_zero():
    arrivals = [(stream, 33 * i + 9 * stream) for i in range(4) for stream in (0, 1)]
    assert run_synchroniser(arrivals)[0] == [(33 * i, 33 * i + 9) for i in range(4)]
    assert run_synchroniser(arrivals, 0)[0] == []


@needs_filters
def test_full_queues_do_not_stall_after_a_jump_back_in_time():
    arrivals = [(stream, 9000 + 100 * i + 50 * stream) for i in range(40) for stream in (0, 1)]
    arrivals += [(stream, 100 * i) for i in range(3) for stream in (0, 1)]
    assert run_synchroniser(arrivals)[0] == [(0, 0), (100, 100), (200, 200)]


@needs_filters
@pytest.mark.parametrize("sensor", ["stereo", "rgbd"])
def test_the_node_publishes_the_library_poses_as_odometry_of_the_base_frame(rig, start, metric_walks, sensor):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs tf2, which the wheels lack")
    camera, frames = metric_walks[sensor]
    base_frame = f"{sensor}_base"
    position, orientation = build_pose_fields(BASE_FROM_CAMERA).values()
    link_fields = {"header": build_header_fields(0, base_frame), "child_frame_id": OPTICAL_FRAME}
    broadcaster = tf2_ros.StaticTransformBroadcaster(rig)
    tf_buffer = tf2_ros.Buffer()
    broadcaster.sendTransform(
        fill_message(
            TransformStamped(), link_fields | {"transform": {"translation": position, "rotation": orientation}}
        )
    )
    listener = tf2_ros.TransformListener(tf_buffer, rig)
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    paths = rig.collect_messages(Path, "xfeat/path")
    features = rig.collect_messages(Features, "xfeat/features")
    start("-p", f"sensor:={sensor}", "-p", f"base_frame:={base_frame}", "-p", "publish_tf:=true")
    rig.connect_pair(sensor, camera)

    outputs = [rig.track_pair(frame) for frame in frames[:6]]
    rig.wait_until(lambda: len(odometry) == len(features) == 6 and paths and paths[-1].header == odometry[-1].header)
    rig.wait_until(lambda: tf_buffer.can_transform("odom", base_frame, Time.from_msg(odometry[-1].header.stamp)))
    for matches, message, result in zip(outputs, odometry, track_metric_frames(frames[:6], camera, 10**8), strict=True):
        assert to_matrix(matches.pose) == pytest.approx(result.pose, abs=2e-4)
        assert to_matrix(message.pose.pose) == pytest.approx(
            BASE_FROM_CAMERA @ to_matrix(matches.pose) @ np.linalg.inv(BASE_FROM_CAMERA), abs=1e-9
        )
        assert (message.header.stamp, message.header.frame_id, message.child_frame_id) == (
            matches.header.stamp,
            "odom",
            base_frame,
        )
    assert (outputs[-1].sensor, outputs[-1].metric) == (getattr(Matches, sensor.upper()), True)
    assert np.isfinite(features[0].positions).sum() > 3 * 500
    assert paths[-1].poses[0].pose == odometry[0].pose.pose
    assert paths[-1].poses[-1].pose == odometry[-1].pose.pose
    assert (
        tf_buffer.lookup_transform("odom", base_frame, Time()).transform.translation.x
        == odometry[-1].pose.pose.position.x
    )
    listener.unregister()


@needs_filters
def test_the_node_reports_why_it_publishes_no_odometry(rig, start, metric_walks):
    camera, frames = metric_walks["rgbd"]
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    start("-p", "sensor:=rgbd", "-p", "base_frame:=nowhere")
    rig.connect_pair("rgbd", camera)
    rig.track_pair(frames[0])
    assert rig.wait_for_status(lambda status: "No odometry" in status["message"])
    assert not odometry
    assert rig.set_parameter("base_frame", "").successful
    rig.track_pair(frames[1], lag_ns=8 * 10**6)
    rig.wait_until(lambda: odometry)
    assert odometry[0].child_frame_id == OPTICAL_FRAME

    rig.send_pair(frames[2], frame_id="infrared")
    assert rig.wait_for_status(lambda status: "must be registered" in status["message"])
    rig.create_timer(0.3, lambda: rig.send_pair(frames[2], lag_ns=45 * 10**6))
    assert "max_pair_gap_s" in rig.wait_for_status(lambda status: "do not pair up" in status["message"])["message"]


@needs_filters
def test_a_looping_bag_starts_a_segment_and_odometry_stays_continuous(rig, start, metric_walks):
    camera, frames = metric_walks["stereo"]
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    start("-p", "sensor:=stereo", *NO_BASE_FRAME_ARGUMENTS)
    rig.connect_pair("stereo", camera)
    rig.stamps_ns = itertools.cycle(range(10**9, 16 * 10**8, 10**8))
    outputs = [rig.track_pair(frame) for frame in frames[:6] + frames[5:9]]
    del outputs[6]  # One early stamp may be an outlier, so it gives no odometry.
    rig.wait_until(lambda: len(odometry) == sum(matches.state != Matches.LOST for matches in outputs))
    assert (outputs[-1].segment, outputs[-1].state) == (1, Matches.TRACKING)
    restart_index = max(i for i, matches in enumerate(outputs) if matches.state == Matches.INITIALIZING) - len(outputs)
    assert to_matrix(odometry[restart_index].pose.pose) == pytest.approx(
        to_matrix(odometry[restart_index - 1].pose.pose), abs=0.005
    )


@needs_filters
def test_the_sensor_changes_while_the_node_runs(rig, start, metric_walks):
    camera, frames = metric_walks["stereo"]
    start(*NO_BASE_FRAME_ARGUMENTS)
    assert rig.set_parameter("sensor", "stereo").successful
    rig.connect_pair("stereo", camera)
    assert [rig.track_pair(frame).metric for frame in frames[:2]] == [True, True]
    assert rig.set_parameter("sensor", "mono").successful
    assert [(matches.metric, matches.segment) for matches in map(rig.track_pair, frames[2:4])] == [(False, 1)] * 2


@needs_filters
def test_images_without_depth_are_tracked_and_reported_in_the_diagnostics(rig, start, metric_walks, walk):
    camera, frames = metric_walks["rgbd"]
    start("-p", "sensor:=rgbd", "-p", "queue_frames:=true", *NO_BASE_FRAME_ARGUMENTS)
    rig.connect_pair("rgbd", camera)
    rig.track_pair(frames[0])
    rig.image_publisher = rig.pair_publishers[-2]
    last_matches = rig.wait_for_matches([rig.send_image(frame["image"]) for frame in frames[1:]][-1])
    assert [matches.state for matches in rig.matches[1:]] == [Matches.TRACKING] * 11
    assert to_matrix(last_matches.pose) == pytest.approx(np.linalg.solve(walk[1][0], walk[1][-1]), abs=0.005)
    status = rig.wait_for_status(lambda status: "No depth" in status["message"])
    assert (status["level"], status["frames_dropped"]) == (DiagnosticStatus.WARN, "0")
    assert "disparity_offset_px" in status


@needs_filters
@pytest.mark.parametrize(
    ("depth_factor", "expected_cause"), [(0, "gives no depths"), (1000, "or depth_unit_m is wrong")]
)
def test_a_depth_camera_that_stays_rotation_only_is_reported_until_it_has_depths(
    rig, start, metric_walks, depth_factor, expected_cause
):
    camera, frames = metric_walks["rgbd"]
    start("-p", "sensor:=rgbd", *NO_BASE_FRAME_ARGUMENTS)
    rig.connect_pair("rgbd", camera)
    timer = rig.create_timer(0.1, lambda: rig.send_pair(frames[0] | {"depth": depth_factor * frames[0]["depth"]}))
    status = rig.wait_for_status(lambda status: "ROTATION_ONLY in" in status["message"])
    assert status["level"] == DiagnosticStatus.WARN
    assert expected_cause in status["message"]
    timer.cancel()
    rig.create_timer(0.1, lambda: rig.send_pair(frames[0]))
    assert rig.wait_for_status(lambda status: status["message"] == "TRACKING")["level"] == DiagnosticStatus.OK


def test_a_stationary_mono_camera_is_not_reported(rig, start, walk):
    start()
    rig.connect_camera()
    rig.publish_camera_info()
    rig.create_timer(0.1, lambda: rig.send_image(walk[0][0]))
    # The rate is positive from the end of the first period with frames.
    status = rig.wait_for_status(lambda status: float(status["rate_hz"]) > 3 and status["state"] == "ROTATION_ONLY")
    assert "ROTATION_ONLY in" not in status["message"]


def publish_static_transform(rig, parent_frame, child_frame, parent_from_child):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs tf2, which the wheels lack")
    rig.broadcaster = tf2_ros.StaticTransformBroadcaster(rig)
    fields = {
        "header": build_header_fields(0, parent_frame),
        "child_frame_id": child_frame,
        "pose": {"pose": build_pose_fields(parent_from_child)},
    }
    rig.broadcaster.sendTransform(fill_message(TransformStamped(), build_transform_fields(fields)))


@needs_filters
def test_a_baseline_that_is_only_in_tf_gives_metric_stereo(rig, start, metric_walks, walk):
    camera, frames = metric_walks["stereo"]
    start("-p", "sensor:=stereo", *NO_BASE_FRAME_ARGUMENTS)
    rig.connect_pair("stereo", camera)
    rig.pair_publishers[1].publish(make_info_message(RecordedFrame(0, None, camera.monocular, "")))
    rig.synchronise_with_node()
    assert rig.wait_for_matches(rig.send_pair(frames[0], frame_id="right")).state == Matches.UNCALIBRATED
    publish_static_transform(rig, OPTICAL_FRAME, "right", build_pose((camera.baseline, 0, 0)))
    rig.wait_until(lambda: rig.wait_for_matches(rig.send_pair(frames[0], frame_id="right")).metric)
    estimated_pose = to_matrix(rig.wait_for_matches(rig.send_pair(frames[1], frame_id="right")).pose)
    assert estimated_pose == pytest.approx(np.linalg.solve(*walk[1][:2]), abs=0.003)


@needs_filters
def test_a_non_optical_camera_frame_gives_odometry_only_after_optical_frame_is_set(rig, start, metric_walks, walk):
    camera, frames = metric_walks["rgbd"]
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    base_from_link = build_pose((0.3, 0, 0.6), (0, 8, 0))
    publish_static_transform(rig, "sim_base", "sim_camera", base_from_link)
    start("-p", "sensor:=rgbd", "-p", "base_frame:=sim_base")
    rig.frame_id = "sim_camera"
    rig.connect_pair("rgbd", camera)
    rig.wait_until(lambda: rig.track_pair(frames[0]) and "optical_frame" in rig.wait_for_status()["message"])
    assert not odometry
    assert rig.set_parameter("optical_frame", "false").successful
    for frame in frames[:3]:
        rig.track_pair(frame)
    rig.wait_until(lambda: len(odometry) == 3)
    base_poses = walk[1][:3] @ np.linalg.inv(base_from_link @ LEVEL_FROM_OPTICAL)
    assert to_matrix(odometry[-1].pose.pose) == pytest.approx(np.linalg.solve(base_poses[0], base_poses[2]), abs=0.003)
