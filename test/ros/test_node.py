"""The node as a subprocess, over DDS."""

import itertools
import signal
import subprocess
import sys
from dataclasses import fields, replace
from functools import partial

import cv2
import numpy as np
import pytest
from builtin_interfaces.msg import Time
from processes import wait_until_loaded
from rcl_interfaces.srv import DescribeParameters, SetParametersAtomically
from rclpy.duration import Duration
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rig import make_info_message
from rosgraph_msgs.msg import Clock
from scenes import track_images
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_srvs.srv import Trigger
from xfeat_ros.msg import Features, Matches

from xfeat_ros import Camera, State
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io import images
from xfeat_ros.io.messages import build_pose_matrix, read_stamp_ns
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.ros.config import NodeConfig

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


@pytest.fixture
def node(rig, start):
    process = start()
    rig.connect_camera()
    rig.publish_camera_info()
    return process


def get_relative_pose(matches):
    return build_pose_matrix(matches.relative_pose.pose.position, matches.relative_pose.pose.orientation)


def test_the_message_state_constants_equal_the_state_enum():
    assert all(getattr(Matches, state.name) == state for state in State)


def test_a_subscriber_loads_no_heavy_library():
    program = "import sys, xfeat_ros.msg; print({'cv2', 'numba', 'torch', 'openvino'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_matches_alone_give_a_back_end_the_true_motion(rig, node, walk):
    features = rig.collect_messages(Features, "xfeat/features")
    visualisations = rig.collect_messages(Image, "xfeat/tracks")
    rig.synchronise_with_node()
    first_matches, *later_matches = [rig.track_image(image) for image in walk[0]]
    assert first_matches.state == Matches.INITIALIZING
    assert (first_matches.has_keyframe, first_matches.is_keyframe, len(first_matches.points)) == (False, True, 0)
    rig.wait_until(lambda: len(features) == 12 and visualisations)
    assert images.decode_image(visualisations[-1]).shape == (480, 640)
    for matches in later_matches:
        keyframe = features[matches.keyframe_index]
        frame = features[matches.frame_index]
        expected_pose = np.linalg.inv(walk[1][matches.keyframe_index]) @ walk[1][matches.frame_index]
        translation_norm = np.linalg.norm(get_relative_pose(matches)[:3, 3])
        expected_pose[:3, 3] *= translation_norm / np.linalg.norm(expected_pose[:3, 3])
        assert (matches.state, matches.metric, matches.unit_translation) == (
            Matches.TRACKING,
            False,
            abs(translation_norm - 1) < 1e-9,
        )
        assert get_relative_pose(matches) == pytest.approx(expected_pose, abs=0.02 * translation_norm)
        assert np.linalg.eigvalsh(matches.relative_pose.covariance.reshape(6, 6)).min() > 0
        assert (matches.header, matches.keyframe_stamp, matches.keyframe_frame_id) == (
            frame.header,
            keyframe.header.stamp,
            keyframe.header.frame_id,
        )
        assert len(frame.descriptors) == 64 * len(frame.scores) == 64 * matches.num_keypoints

        points = np.reshape(matches.points, (-1, 2))
        inliers = np.array(matches.inliers, bool)
        assert np.array_equal(np.reshape(frame.keypoints, (-1, 2))[matches.indices], points)
        assert np.array_equal(
            np.reshape(keyframe.keypoints, (-1, 2))[matches.keyframe_indices].ravel(), matches.keyframe_points
        )
        assert np.array_equal(np.array(keyframe.track_ids)[matches.keyframe_indices] == matches.track_ids, inliers)
        rays, keyframe_rays = (np.reshape(values, (-1, 3)) for values in (matches.bearings, matches.keyframe_bearings))
        assert rays == pytest.approx(CAMERA.unproject(points), abs=1e-6)
        epipolar_errors = np.sum(rays @ expected_pose[:3, :3].T * np.cross(expected_pose[:3, 3], keyframe_rays), axis=1)
        assert np.median(np.abs(epipolar_errors[inliers])) * CAMERA.focal_px < 0.2

    latched_keyframes = rig.collect_messages(Features, "xfeat/keyframe", LATCHED_QOS)
    rig.wait_until(lambda: latched_keyframes)
    assert latched_keyframes == [[message for message in features if message.is_keyframe][-1]]


def test_invalid_frames_are_counted_as_rejected_and_blank_frames_are_lost(rig, node, walk, tmp_path):
    rig.track_image(walk[0][0])
    valid_image = images.RawImage.from_array(walk[0][1])
    invalid_images = (
        replace(valid_image, data=valid_image.data[:99]),
        replace(valid_image, encoding="h264"),
        images.RawImage.from_array(walk[0][1][:200]),
    )
    for count, image in enumerate(invalid_images, 1):
        rig.send_image(image)
        rig.wait_for_status(lambda status, count=count: status["frames_rejected"] == str(count))
    lost = rig.track_image(np.zeros((480, 640), np.uint8))
    resumed = rig.track_image(valid_image)
    assert (lost.state, lost.relative_pose.covariance[35]) == (Matches.LOST, 1e6)
    assert (resumed.state, resumed.segment) == (Matches.TRACKING, 0)
    assert rig.wait_for_status(lambda status: status["frames_processed"] == "3")["frames_rejected"] == "3"
    assert "99 bytes" in (tmp_path / "node.log").read_text()


def test_parameters_change_at_run_time_or_are_rejected_with_the_reason(rig, node, walk):
    names = [field.name for field in fields(NodeConfig)]
    request = DescribeParameters.Request(names=names)
    descriptors = rig.call_service(DescribeParameters, "describe_parameters", request).descriptors
    assert all(descriptor.description for descriptor in descriptors)
    assert descriptors[names.index("max_keypoints")].integer_range[0].to_value == 8192
    invalid_changes = (
        ("max_keypoints", 3, "64"),
        ("mode", "dense", "sparse"),
        ("threads", "two", "an integer"),
        ("mask", "no.png", "no.png"),
    )
    for name, value, expected_reason in invalid_changes:
        result = rig.set_parameter(name, value)
        assert not result.successful
        assert expected_reason in result.reason
    assert rig.track_image(walk[0][0]).num_keypoints == 1024
    for name, value in (("max_keypoints", 400), ("keyframe_parallax_deg", 2), ("rectified", False), ("threads", 1)):
        assert rig.set_parameter(name, value).successful
    matches = rig.track_image(walk[0][1])
    assert (matches.num_keypoints, matches.state) == (400, Matches.TRACKING)

    assert rig.call_service(Trigger, "reset").success
    matches = rig.track_image(walk[0][2])
    assert (matches.segment, matches.state) == (1, Matches.INITIALIZING)


def test_an_invalid_parameter_at_startup_exits_the_node_with_the_reason(start, tmp_path):
    assert start("-p", "backend:=tpu").wait(120) == 1
    assert "backend must be" in (tmp_path / "node.log").read_text()


def test_after_a_burst_the_newest_frame_is_processed_and_dropped_frames_are_counted(rig, node, walk):
    small_images = [image[::2, ::2, 0] for image in walk[0]]
    rig.track_image(small_images[0])
    node.send_signal(signal.SIGSTOP)
    stamps = [rig.send_image(image) for image in small_images[1:]]
    node.send_signal(signal.SIGCONT)
    rig.wait_for_matches(stamps[-1])
    status = rig.wait_for_status(lambda status: status["frames_received"] == "12")
    assert int(status["frames_dropped"]) == 12 - len(rig.matches) > 0


@pytest.mark.parametrize("other_change", [{"mask": "no.png"}, {"network": "no.npz"}, {"odom_frame": ""}])
def test_a_rejected_change_that_includes_the_sensor_changes_nothing(rig, node, walk, other_change):
    rig.track_image(walk[0][0])
    changes = {"sensor": "rgbd"} | other_change
    parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in changes.items()]
    request = SetParametersAtomically.Request(parameters=parameters)
    assert not rig.call_service(SetParametersAtomically, "set_parameters_atomically", request).result.successful
    matches = rig.track_image(walk[0][1])
    assert (matches.segment, matches.state) == (0, Matches.TRACKING)


def test_queued_frames_give_the_library_poses_even_if_camera_info_arrives_late(rig, start, walk):
    start("-p", "queue_frames:=true", "-p", "use_sim_time:=true")
    rig.connect_camera()
    info_publisher = rig.connect_publisher(CameraInfo, "camera/camera_info")
    clock_publisher = rig.create_publisher(Clock, "/clock", 1)
    stamps = [rig.send_image(walk[0][0])]
    rig.wait_for_status(lambda status: status["frames_received"] == "1")
    info_publisher.publish(make_info_message(RecordedFrame(0, None, CAMERA, "")))
    for image in walk[0][1:]:
        stamps.append(rig.send_image(image))
        clock_publisher.publish(Clock())
    rig.wait_for_matches(stamps[-1])
    assert [read_stamp_ns(matches.header.stamp) for matches in rig.matches] == stamps
    for matches, result in zip(rig.matches[1:], track_images(walk[0], period_ns=10**8)[1:], strict=True):
        assert get_relative_pose(matches) == pytest.approx(result.relative_pose, abs=1e-12)


def test_the_node_resubscribes_to_a_camera_that_restarts_with_another_qos_and_type(rig, start, walk):
    small_images = [cv2.resize(image[..., 1], (320, 240), interpolation=cv2.INTER_AREA) for image in walk[0]]
    jpeg = images.CompressedImage("jpeg", cv2.imencode(".jpg", small_images[2])[1])
    info_publisher = rig.create_publisher(CameraInfo, "camera/camera_info", LATCHED_QOS)
    info_publisher.publish(make_info_message(RecordedFrame(0, None, CAMERA, "")))
    start()
    get_subscriptions = partial(rig.get_subscriptions_info_by_topic, info_publisher.topic_name)
    rig.wait_until(lambda: any(info.qos_profile.durability == LATCHED_QOS.durability for info in get_subscriptions()))
    states = []
    for message_type, topic, qos, image in (
        (Image, "camera/image_raw", qos_profile_sensor_data, small_images[0]),
        (Image, "camera/image_raw", 10, small_images[1]),
        (CompressedImage, "camera/image_raw/compressed", qos_profile_sensor_data, jpeg),
        (Image, "camera/image_raw", 10, small_images[3]),
    ):
        rig.connect_camera(message_type, topic, qos)
        states.append(rig.track_image(image).state)
        rig.destroy_publisher(rig.image_publisher)
    assert states == [Matches.INITIALIZING] + [Matches.TRACKING] * 3


def test_there_is_no_pose_until_camera_info_arrives(rig, start, walk):
    start()
    assert "no publisher" in rig.wait_for_status(lambda status: "No image" in status["message"])["message"]
    rig.connect_camera()
    matches = [rig.track_image(image) for image in walk[0][:2]][-1]
    assert (matches.state, len(matches.bearings)) == (Matches.UNCALIBRATED, 0)
    assert sum(matches.inliers) > 100
    assert "camera_info" in rig.wait_for_status(lambda status: "No pose" in status["message"])["message"]
    rig.publish_camera_info()
    assert [(matches.state, matches.segment) for matches in map(rig.track_image, walk[0][2:4])] == [
        (Matches.INITIALIZING, 1),
        (Matches.TRACKING, 1),
    ]
    rig.publish_camera_info(Camera(640, 480, CAMERA.K, [0.01]))
    assert rig.track_image(walk[0][4]).segment == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("is_tracking", [False, True], ids=["loading", "tracking"])
def test_a_signal_ends_the_node_cleanly(rig, start, walk, signal_number, is_tracking):
    process = start("-p", "queue_frames:=true")
    if is_tracking:
        rig.connect_camera()
        rig.publish_camera_info()
        for image in walk[0]:
            rig.send_image(image)
    else:
        wait_until_loaded(process, "rclpy")
    process.send_signal(signal_number)
    assert process.wait(20) == 0


def test_the_mode_changes_while_the_node_runs(rig, node, walk):
    outputs = []
    for mode, frames in (("sparse", walk[0][:3]), ("semi_dense", walk[0][3:6]), ("sparse", walk[0][6:8])):
        assert rig.set_parameter("mode", mode).successful
        outputs += [rig.track_image(image) for image in frames]
    assert [matches.mode for matches in outputs] == [Matches.SPARSE] * 3 + [Matches.SEMI_DENSE] * 3 + [
        Matches.SPARSE
    ] * 2
    assert {(matches.state, matches.segment) for matches in outputs[1:]} == {(Matches.TRACKING, 0)}
    assert outputs[4].num_keypoints == 4096


def test_a_fast_simulated_clock_is_followed_without_processing_every_tick(rig):
    from xfeat_ros.ros.node import TrackerNode

    node = TrackerNode()
    clock_values_ns = set()
    node.set_parameters([Parameter("use_sim_time", value=True)])
    rig.attach_node(node)
    clock_publisher = rig.create_publisher(Clock, "/clock", 1)
    ticks = itertools.count(1)
    rig.create_timer(0.001, lambda: clock_publisher.publish(Clock(clock=Time(sec=next(ticks)))))
    rig.wait_until(lambda: clock_values_ns.add(node.get_clock().now().nanoseconds) or len(clock_values_ns) > 5)
    node.destroy_node()
    assert min(np.diff(sorted(clock_values_ns)[1:])) > 10**9


def test_a_running_cameras_calibration_is_applied_before_the_node_subscribes_to_images(rig):
    program = (
        "from xfeat_ros.ros import __main__, node\n"
        "load_kernels = node.load_kernels\n"
        "node.load_kernels = lambda: (input(), load_kernels())\n"
        "__main__.main()"
    )
    info_publisher = rig.create_publisher(CameraInfo, "camera/camera_info", LATCHED_QOS)
    command = [sys.executable, "-c", program, "--ros-args", *rig.ros_args]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            rig.wait_until(info_publisher.get_subscription_count)
            for _ in range(2):  # A volatile subscriber may miss a message that precedes its side of the discovery.
                info_publisher.publish(make_info_message(RecordedFrame(0, None, CAMERA, "")))
                assert info_publisher.wait_for_all_acked(Duration(seconds=60))
            print(file=process.stdin, flush=True)
            rig.connect_camera()
        finally:
            process.terminate()
        log = process.stderr.read()
    assert log.index("Treating") < log.index(f"Subscribed to {rig.image_publisher.topic_name}")


def test_a_worker_exception_is_reported_as_an_error_until_a_frame_succeeds(rig, walk, tmp_path):
    fault_directory = tmp_path / "fault"
    program = (
        "import os, sys, threading\n"
        "from xfeat_ros.ros.__main__ import main\n"
        "from xfeat_ros.utils.workers import Workers\n"
        "original = Workers.map_chunks\n"
        "def run_or_fail(task, chunk):\n"
        "    if should_fail() and threading.current_thread() is not threading.main_thread(): raise MemoryError\n"
        "    return task(chunk)\n"
        f"should_fail = lambda: os.path.exists({str(fault_directory)!r})\n"
        "Workers.map_chunks = lambda self, task, *args: original(self, lambda chunk: run_or_fail(task, chunk), *args)\n"
        "sys.exit(main())"
    )
    with subprocess.Popen([sys.executable, "-c", program, "--ros-args", *rig.ros_args]) as process:
        try:
            rig.connect_camera()
            rig.publish_camera_info()
            rig.track_image(walk[0][0])
            fault_directory.mkdir()
            rig.wait_for_status(lambda status: status["frames_processed"] == "1")
            rig.send_image(walk[0][0])
            for status in (rig.wait_for_status(lambda status: status["level"] == b"\2"), rig.wait_for_status()):
                assert (status["level"], status["frames_rejected"]) == (b"\2", "1")
                assert status["message"].startswith("Internal error: MemoryError()")
            fault_directory.rmdir()
            rig.track_image(walk[0][0])
            status = rig.wait_for_status(lambda status: status["frames_processed"] == "2")
            assert status["level"] != b"\2"
            assert (status["state"], status["last_restart"]) == ("INITIALIZING", "the tracker raised an exception")
        finally:
            process.terminate()
