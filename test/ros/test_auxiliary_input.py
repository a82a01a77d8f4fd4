"""The node with an IMU and wheel odometry."""

import re

import clips
import numpy as np
import pytest
import robot
import yaml
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry
from sensor_messages import insert_unknown_wheel_frame, shift_stamps, split_imu
from sensor_msgs.msg import CameraInfo, Image, Imu
from xfeat_ros.msg import Matches

from xfeat_ros.cli import main
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.messages import build_header_fields, build_pose_fields, build_pose_matrix, read_stamp_ns
from xfeat_ros.io.recording import OPTICAL_FRAME
from xfeat_ros.ros.messages import fill_message

MESSAGE_TYPES = {
    "/camera/camera_info": CameraInfo,
    "/camera/image_raw": Image,
    "/imu": Imu,
    "/accel": Imu,
    "/wheels": Odometry,
}
SENSOR_ARGUMENTS = ("-p", "imu_topic:=imu", "-p", "wheel_odom_topic:=wheels", "-p", "queue_frames:=true")


def to_matrix(pose):
    return build_pose_matrix(pose.position, pose.orientation)


def get_first_image(messages):
    return next(fields["data"] for topic, *_, fields in messages if topic == "/camera/image_raw").reshape(360, 480)


def play_messages(rig, messages):
    """Publish `messages` (entries of `clips.write_bag`), and wait for one `Matches` per image."""
    topics = MESSAGE_TYPES.keys() & {topic for topic, *_ in messages}
    publishers = {topic: rig.create_publisher(MESSAGE_TYPES[topic], topic[1:], 1000) for topic in topics}
    rig.wait_for_node(*publishers.values())
    for topic, _, _, fields in messages:
        if topic in MESSAGE_TYPES:
            publishers[topic].publish(fill_message(MESSAGE_TYPES[topic](), fields))
    rig.wait_until(lambda: len(rig.matches) == sum(topic == "/camera/image_raw" for topic, *_ in messages))


def assert_poses_match_eval(rig, messages, directory, *options):
    """Assert that `rig.matches` has the states and poses that `xfeat-ros eval` computes from `messages`."""
    bag = clips.write_bag(directory / "bag", messages)
    output_directory = directory / "out"
    assert main(["eval", str(bag), "--out", str(output_directory), "--bag", "--imu", "--wheels", *options]) == 0
    expected = [message for _, message in Bag(output_directory / "xfeat_bag").read_messages(["/xfeat/matches"])]
    assert [(matches.state, matches.metric) for matches in rig.matches] == [
        (matches.state, matches.metric) for matches in expected
    ]
    assert Matches.PREDICTED in [matches.state for matches in expected] and expected[-1].metric
    for live, offline in zip(rig.matches, expected, strict=True):
        assert to_matrix(live.pose) == pytest.approx(to_matrix(offline.pose), abs=1e-6)


def test_with_extrinsics_in_tf_the_node_matches_eval_and_odom_is_level(rig, start, robot_messages, tmp_path):
    tf2_ros = pytest.importorskip("tf2_ros", reason="needs tf2, which the wheels lack")
    transforms = []
    odometry = rig.collect_messages(Odometry, "xfeat/odom")
    for child_frame, camera_from_child in (("optical", np.eye(4)), ("imu", robot.CAMERA_FROM_IMU)):
        position, orientation = build_pose_fields(robot.BASE_FROM_CAMERA @ camera_from_child).values()
        transform = {"translation": position, "rotation": orientation}
        fields = {"header": build_header_fields(0, "base_link"), "child_frame_id": child_frame, "transform": transform}
        transforms.append(fill_message(TransformStamped(), fields))
    (broadcaster := tf2_ros.StaticTransformBroadcaster(rig)).sendTransform(transforms)
    start(*SENSOR_ARGUMENTS)
    rig.wait_until(broadcaster.pub_tf.get_subscription_count)
    play_messages(rig, robot_messages)
    assert_poses_match_eval(rig, robot_messages, tmp_path)
    rig.wait_until(lambda: len(odometry) == sum(matches.metric for matches in rig.matches))
    up_in_camera = (to_matrix(odometry[-1].pose.pose) @ robot.BASE_FROM_CAMERA)[2, :3]
    assert up_in_camera == pytest.approx(-robot.compute_oscillating_pose(59 / 20)[1, :3], abs=0.02)


def test_without_tf_imu_calibration_provides_the_imu_extrinsics(rig, start, robot_messages, tmp_path):
    """The node's camera is `cam1` of the Kalibr camchain, and the IMU stamps are offset by its `timeshift_cam_imu`.

    The IMU has two topics, both sensors need their time offset, and two wheel messages are in an unknown frame.
    """
    shift_ns = -300_000_000
    camera = yaml.safe_load(robot.format_kalibr_camchain())["cam0"]
    cameras = {
        "cam0": camera | {"rostopic": "/front/image_raw", "T_cam_imu": np.eye(4).tolist()},
        "cam1": camera | {"rostopic": "/camera/image_raw", "timeshift_cam_imu": shift_ns / 1e9},
    }
    messages = []
    camchain_path = clips.write_file(tmp_path / "camchain.yaml", yaml.safe_dump(cameras))
    wheel_poses = iter(robot.simulate_wheel_odometry(robot.compute_oscillating_pose, 60)[1])
    for topic, message_type, time_ns, fields in robot_messages:
        adapted_fields = fields
        if topic == "/wheels":
            adapted_fields = robot.build_odometry_fields(time_ns, "optical", next(wheel_poses))
        elif topic == "/imu":
            stamp_ns = read_stamp_ns(fill_message(Imu(), fields).header.stamp)
            adapted_fields = fields | {"header": build_header_fields(stamp_ns + shift_ns, "imu")}
        if topic != "/tf_static":
            messages.append((topic, message_type, time_ns, adapted_fields))
    messages = insert_unknown_wheel_frame(split_imu(shift_stamps(shift_stamps(messages, "/imu", 50), "/wheels", 1e9)))
    settings = {"imu_calibration": camchain_path, "imu_time_offset_s": -50, "wheel_time_offset_s": -(10**9)}
    parameters = settings | {"accelerometer_topic": "accel", "base_frame": "''"}
    start(*SENSOR_ARGUMENTS, *(word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")))
    play_messages(rig, messages)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert_poses_match_eval(rig, messages, tmp_path, *options)
    status = rig.wait_for_status()
    assert float(status["imu_clock_offset_s"]) == pytest.approx(0, abs=0.003)
    assert float(status["suggested_imu_time_offset_s"]) == pytest.approx(-50, abs=0.003)


def test_half_an_imu_and_wheels_on_another_epoch_are_reported_with_their_parameters(rig, start, robot_messages):
    start(*SENSOR_ARGUMENTS[:4], "-p", "base_frame:=''", "-p", "imu_topic:=accel")
    imu_publisher = rig.connect_publisher(Imu, "accel")
    wheel_publisher = rig.connect_publisher(Odometry, "wheels")
    rig.connect_camera()
    rig.publish_camera_info(robot.SMALL_CAMERA)
    image = get_first_image(robot_messages)
    stamps_ns = range(10**9, 4 * 10**9, 250_000_000)
    rig.stamps_ns = iter(stamps_ns)
    for index, stamp_ns in enumerate(stamps_ns):
        imu_fields = {"header": build_header_fields(stamp_ns, OPTICAL_FRAME), "linear_acceleration": {"y": index - 9.8}}
        imu_publisher.publish(fill_message(Imu(), imu_fields))
        wheel_fields = robot.build_odometry_fields(stamp_ns + 37 * 10**9, OPTICAL_FRAME, np.eye(4))
        wheel_publisher.publish(fill_message(Odometry(), wheel_fields))
        rig.track_image(image)
    message = rig.wait_for_status(lambda status: "wheel_time_offset_s" in status["message"])["message"]
    assert float(re.search(r"set wheel_time_offset_s to (-\d+\.\d+)", message)[1]) == pytest.approx(-37, abs=0.5)
    assert "has no angular velocity. Set imu_topic" in message


def test_messages_with_a_negative_stamp_are_ignored_and_reported(rig, start, robot_messages):
    start(*SENSOR_ARGUMENTS[:4], "-p", "base_frame:=''")
    imu_publisher = rig.connect_publisher(Imu, "imu")
    wheel_publisher = rig.connect_publisher(Odometry, "wheels")
    rig.connect_camera()
    rig.publish_camera_info(robot.SMALL_CAMERA)
    image = get_first_image(robot_messages)
    assert rig.track_image(image).state == Matches.INITIALIZING
    imu_publisher.publish(fill_message(Imu(), {"header": build_header_fields(-(10**9), "imu")}))
    wheel_publisher.publish(fill_message(Odometry(), robot.build_odometry_fields(-(10**9), "base_link", np.eye(4))))
    assert rig.wait_for_status(lambda status: status["message"].count("negative stamp") == 2)
    assert rig.track_image(image).state == Matches.ROTATION_ONLY


def test_the_node_tracks_without_imu_and_wheel_data_and_reports_what_is_missing(rig, start, robot_messages):
    start(*SENSOR_ARGUMENTS[:4], "-p", "base_frame:=''")
    imu_publisher = rig.connect_publisher(Imu, "imu")
    rig.connect_camera()
    rig.publish_camera_info(robot.SMALL_CAMERA)
    image = get_first_image(robot_messages)
    imu_publisher.publish(fill_message(Imu(), {"header": build_header_fields(1, "nowhere")}))
    assert [rig.track_image(image).state for _ in range(2)] == [Matches.INITIALIZING, Matches.ROTATION_ONLY]
    message = rig.wait_for_status(lambda status: "IMU: no message" not in status["message"])["message"]
    assert "Wheel odometry: no message on" in message
    assert "IMU: TF does not join 'nowhere'" in message or "frame needs the ROS package tf2" in message
    assert "not a topic" in rig.set_parameter("imu_topic", "no spaces").reason
    assert "own odometry" in rig.set_parameter("wheel_odom_topic", "xfeat/odom").reason
    assert "not a topic" in rig.set_parameter("accelerometer_topic", "no spaces").reason
    assert "Cannot read" in rig.set_parameter("imu_calibration", "missing.yaml").reason
    assert rig.set_parameter("wheel_odom_topic", "").successful
    assert rig.wait_for_status(lambda status: "Wheel" not in status["message"])
