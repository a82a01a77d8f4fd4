"""RealSense Viewer's `.db3` recordings, in the layouts that SDK 2.58 and 2.60 write."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import clips
import cv2
import numpy as np
import pytest

from xfeat_ros import InputError
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.decompression import zstd
from xfeat_ros.io.camera_info import build_info_fields
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.io.recording import ReadOptions

STRING = "std_msgs/msg/String"
LAYOUTS = "2.58", "2.58 compressed", "2.60", "2.60 compressed"
# For each stream: its frame_id, focal length, and the x translation of its extrinsics.
STREAMS = {
    "sensor_0/Depth_0": ("Depth", 500, 0),
    "sensor_0/Infrared_1": ("Infrared1", 500, 0),
    "sensor_0/Infrared_2": ("Infrared2", 500, -0.05),
    "sensor_1/Color_0": ("Color", 650, 0.015),
}
GREY = np.full((480, 640), 90, np.uint8)
DEPTH = np.full((480, 640), 2000, np.uint16)


def build_image_message(frame_id, layout):
    """Return (topic suffix, message type, fields)."""
    if layout != "2.60 compressed":
        return "", types.IMAGE, get_image_fields(RawImage.from_array(DEPTH if frame_id == "Depth" else GREY))
    if frame_id == "Depth":
        suffix, label, data = "/compressedDepth", "16UC1; compressedDepth png", bytes(12) + encode_png(DEPTH)
    elif frame_id == "Color":
        suffix, label, data = "/compressed", "YUYV; zstd; 640x480 step=1280", zstd.compress(2 * GREY.tobytes())
    else:
        suffix, label, data = "/compressed", "8UC1; png compressed mono8", encode_png(GREY)
    return suffix, types.COMPRESSED_IMAGE, {"format": label, "data": np.frombuffer(data, np.uint8)}


def encode_png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def build_stream_messages(stream, layout):
    frame_id, focal_px, x_m = STREAMS[stream]
    prefix = f"/device_0/{stream}"
    header = {"header": build_header_fields(1000, frame_id)}
    intrinsics = f"width=640;height=480;fx={focal_px};ppx=319.5;fy={focal_px};ppy=239.5"
    yield f"{prefix}/camera_info", STRING, {"data": f"{intrinsics};model=Brown Conrady;coeffs=0,0,0,0,0"}
    yield f"{prefix}/tf/ref_1", STRING, {"data": f"rotation=1,0,0,0,1,0,0,0,1;translation={x_m:f},0.000000,0.000000"}
    suffix, message_type, fields = build_image_message(frame_id, layout)
    yield f"{prefix}/image/data{suffix}", message_type, fields | header
    if layout.startswith("2.60"):
        camera = replace(CAMERA, K=[focal_px, 0, 319.5, 0, focal_px, 239.5, 0, 0, 1])
        yield f"{prefix}/image/camera_info", types.CAMERA_INFO, build_info_fields(camera) | header


def write_recording(path, layout, frame_ids, depth_units="0.000250"):
    """Write a single file with rosbag2's oldest schema, as the SDK does, and return `path`."""
    streams = [stream for stream, (frame_id, *_) in STREAMS.items() if frame_id in frame_ids]
    messages = [message for stream in streams for message in build_stream_messages(stream, layout)]
    messages.append(("/device_0/sensor_0/option/Depth_Units/value", STRING, {"data": depth_units}))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE topics(id INTEGER PRIMARY KEY, name, type, serialization_format, offered_qos_profiles)"
        )
        database.execute("CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data)")
        for index, (topic, message_type, fields) in enumerate(messages, 1):
            data = bytes(
                types.get_ros2_typestore().serialize_cdr(types.build_message(message_type, fields), message_type)
            )
            data = zstd.compress(data) if layout == "2.58 compressed" else data
            database.execute("INSERT INTO topics VALUES (?, ?, ?, 'cdr', '')", (index, topic, message_type))
            database.execute("INSERT INTO messages VALUES (?, ?, 1000, ?)", (index, index, data))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_colour_stream_is_mono_because_the_depth_is_not_registered_to_it(tmp_path, layout):
    recording = open_recording(write_recording(tmp_path / "a.db3", layout, ["Depth", "Color"]), ReadOptions())
    frame = next(recording.frames)
    assert (recording.sensor, frame.camera.focal_px) == ("mono", 650)
    assert np.array_equal(frame.decode_images("mono")["image"], GREY)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_first_infrared_stream_gets_the_depth_in_the_recorded_unit(tmp_path, layout):
    recording = open_recording(write_recording(tmp_path / "a.db3", layout, ["Depth", "Infrared1"]), ReadOptions())
    assert recording.sensor == "rgbd"
    assert next(recording.frames).decode_images("rgbd")["depth"][0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_infrared_streams_are_a_stereo_pair(tmp_path, layout):
    recording = open_recording(write_recording(tmp_path / "a.db3", layout, ["Infrared1", "Infrared2"]), ReadOptions())
    assert next(recording.frames).camera.right_from_left == pytest.approx(build_pose((-0.05, 0, 0)))


def test_invalid_or_conflicting_depth_unit_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Depth_Units/value holds 'x'"):
        open_recording(write_recording(tmp_path / "a.db3", "2.60", ["Depth", "Infrared1"], "x"), ReadOptions())
    options = ReadOptions(
        calibration=clips.write_file(tmp_path / "c.yaml", clips.ROS_CALIBRATION + "DepthMapFactor: 1000")
    )
    with pytest.raises(InputError, match=r"1000 per metre.*recorded at 4000"):
        open_recording(write_recording(tmp_path / "b.db3", "2.60", ["Depth", "Infrared1"]), options)
