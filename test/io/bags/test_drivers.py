"""Bags as real drivers and simulators record them."""

import struct
from dataclasses import replace

import clips
import numpy as np
import pytest
from rosbags import rosbag1
from scenes import STEREO

from xfeat_ros import InputError
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.io.bags import types
from xfeat_ros.io.camera_info import build_info_fields, build_stereo_info_fields
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.io.recording import ReadOptions

IMAGE = np.zeros((480, 640), np.uint8)
DEPTH = np.full((480, 640), 2000, np.uint16)
LEFT_INFO, RIGHT_INFO = build_stereo_info_fields(STEREO)
LEFT_FROM_RIGHT = build_pose((0.12, 0, 0))


def generate_stream_messages(topic, frame, image, info, info_frame=None):
    yield (
        f"{topic}/image_raw",
        types.IMAGE,
        2,
        get_image_fields(RawImage.from_array(image)) | {"header": build_header_fields(2, frame)},
    )
    yield f"{topic}/camera_info", types.CAMERA_INFO, 1, info | {"header": build_header_fields(2, info_frame or frame)}


def read_stereo_camera(path, infos, *extra_messages, info_frames=(None, None), **options):
    """Write a stereo bag with the `CameraInfo` fields `infos`, and return the camera that is read from it."""
    sides = zip(("left", "right"), infos, info_frames, strict=True)
    messages = [
        message
        for side, info, frame in sides
        for message in generate_stream_messages(f"/{side}", side, IMAGE, info, frame)
    ]
    return next(
        open_recording(clips.write_bag(path, [*messages, *extra_messages]), ReadOptions(**options)).frames
    ).camera


def test_baseline_is_read_from_tf_if_camera_info_has_none(tmp_path):
    transform_message = clips.make_transform_message("/tf_static", 0, "left", "right", LEFT_FROM_RIGHT)
    assert read_stereo_camera(
        tmp_path / "a", (LEFT_INFO, LEFT_INFO), transform_message
    ).right_from_left == pytest.approx(np.linalg.inv(LEFT_FROM_RIGHT))
    transform_message = clips.make_transform_message("/tf_static", 0, "left", "right", build_pose((0, -0.12, 0)))
    assert read_stereo_camera(
        tmp_path / "b", (LEFT_INFO, LEFT_INFO), transform_message, optical_frame="false"
    ).right_from_left == pytest.approx(np.linalg.inv(LEFT_FROM_RIGHT))
    with pytest.raises(InputError, match=r"baseline is zero.*TF does not join"):
        read_stereo_camera(tmp_path / "c", (LEFT_INFO, LEFT_INFO))


@pytest.mark.parametrize("tx_values", [(0, -60), (0, 60), (-60, 0), (60, 0)])
def test_tx_may_have_either_sign_on_either_camera(tmp_path, tx_values):
    infos = [LEFT_INFO | {"p": np.c_[CAMERA.K, [tx, 0, 0]].ravel()} for tx in tx_values]
    assert read_stereo_camera(tmp_path / "bag", infos).right_from_left == pytest.approx(np.linalg.inv(LEFT_FROM_RIGHT))


def test_swapped_calibrations_are_rejected(tmp_path):
    with pytest.raises(InputError, match="swapped"):
        read_stereo_camera(tmp_path / "bag", (RIGHT_INFO, LEFT_INFO), info_frames=("right", "left"))


@pytest.mark.parametrize(("focal_scale", "sensor"), [(1, "rgbd"), (0.75, "mono")])
def test_depthai_depth_is_selected_only_if_its_intrinsics_match(tmp_path, focal_scale, sensor):
    depth_camera = replace(CAMERA, K=CAMERA.K * [focal_scale, focal_scale, 1]).resize(320, 240)
    messages = (
        *generate_stream_messages("/oak/rgb", "rgb", IMAGE, LEFT_INFO),
        *generate_stream_messages("/oak/stereo", "rgb", DEPTH, build_info_fields(depth_camera)),
    )
    assert open_recording(clips.write_bag(tmp_path / "bag", messages), ReadOptions()).sensor == sensor


def test_goal_topics_are_not_selected_as_ground_truth(tmp_path):
    goals = [
        (topic, "geometry_msgs/msg/PoseStamped", 3, {"pose": {"orientation": {"w": 1.0}}})
        for topic in ("/goal_pose", "/initialpose")
    ]
    assert (
        open_recording(
            clips.write_bag(tmp_path / "bag", [*generate_stream_messages("/cam", "cam", IMAGE, LEFT_INFO), *goals]),
            ReadOptions(),
        ).truth
        is None
    )


def test_wheel_odometry_with_a_non_optical_camera_frame_requires_optical_frame(tmp_path):
    wheels = {"child_frame_id": "base_link", "pose": {"pose": {"orientation": {"w": 1.0}}}}
    base_from_link = build_pose((0.2, 0, 0.4), (0, 20, 0))
    extrinsics_message = clips.make_transform_message("/tf_static", 0, "base_link", "camera_link", base_from_link)
    bag = clips.write_bag(
        tmp_path / "bag",
        [
            *generate_stream_messages("/cam", "camera_link", IMAGE, LEFT_INFO),
            extrinsics_message,
            ("/odom", types.ODOMETRY, 3, wheels),
        ],
    )
    with pytest.raises(InputError, match="optical_frame"):
        open_recording(bag, ReadOptions(wheels=True))
    for setting, expected in (("false", base_from_link @ LEVEL_FROM_OPTICAL), ("true", base_from_link)):
        recording = open_recording(bag, ReadOptions(wheels=True, optical_frame=setting))
        assert recording.auxiliary_sensors.wheels.poses[0] == pytest.approx(expected)


def write_viewer_bag(path, streams, trailing_bytes):
    """Write a ROS 1 bag as RealSense Viewer does, with `trailing_bytes` after each image, and return `path`."""
    store = types.get_ros1_typestore()
    colour_camera = replace(CAMERA, K=CAMERA.K * [1.3, 1.3, 1])
    message_classes = store.types
    header = store.types["std_msgs/msg/Header"](0, types.build_message("builtin_interfaces/msg/Time", {}), "1")
    with rosbag1.Writer(path) as writer:

        def write_message(topic, message, trailing_bytes=b""):
            content = bytes(store.serialize_ros1(message, message.__msgtype__)) + trailing_bytes
            writer.write(writer.add_connection(topic, message.__msgtype__, typestore=store), 1, content)

        write_message("/device_0/sensor_0/option/Depth Units/value", message_classes["std_msgs/msg/Float32"](0.00025))
        for name in streams:
            topic = f"/device_0/sensor_{int('Color' in name)}/{name}"
            camera = colour_camera if "Color" in name else CAMERA
            region = message_classes["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
            matrices = (np.zeros(5), camera.K.ravel(), np.zeros(9), np.zeros(12))
            write_message(
                f"{topic}/info/camera_info",
                message_classes[types.CAMERA_INFO](header, 480, 640, "Inverse Brown Conrady", *matrices, 0, 0, region),
            )
            write_message(
                f"{topic}/image/data",
                message_classes[types.IMAGE](header, **vars(RawImage.from_array(DEPTH if "Depth" in name else IMAGE))),
                trailing_bytes,
            )
            translation = message_classes["geometry_msgs/msg/Vector3"](-0.05 * ("Infrared_2" in name), 0, 0)
            write_message(
                f"{topic}/tf/0",
                message_classes["geometry_msgs/msg/Transform"](
                    translation, message_classes["geometry_msgs/msg/Quaternion"](0, 0, 0, 1)
                ),
            )
    return path


@pytest.mark.parametrize("trailing_bytes", [b"", struct.pack("<f", 0.001)], ids=["older", "newer"])
def test_sensor_is_inferred_from_realsense_viewer_streams(tmp_path, trailing_bytes):
    stream_sets = ("Color_0", "Depth_0"), ("Infrared_1", "Depth_0"), ("Infrared_1", "Infrared_2")
    recordings = [
        open_recording(write_viewer_bag(tmp_path / f"{i}.bag", streams, trailing_bytes), ReadOptions())
        for i, streams in enumerate(stream_sets)
    ]
    assert [recording.sensor for recording in recordings] == ["mono", "rgbd", "stereo"]
    colour_frame, rgbd_frame, stereo_frame = (next(recording.frames) for recording in recordings)
    assert colour_frame.camera.focal_px == 650
    assert rgbd_frame.decode_images("rgbd")["depth"][0, 0] == pytest.approx(0.5)
    assert stereo_frame.camera.right_from_left == pytest.approx(build_pose((-0.05, 0, 0)))
