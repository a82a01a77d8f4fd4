import contextlib

import clips
import numpy as np
import pytest
import yaml
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionFormat, CompressionMode

from xfeat_ros import InputError
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io.bags import types
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import build_header_fields, build_pose_fields
from xfeat_ros.io.recording import ReadOptions

ZSTD = {mode.name.lower(): (mode, CompressionFormat.ZSTD) for mode in CompressionMode}
BAG_FORMATS = [
    *((storage, mode) for storage in ("mcap", "sqlite3") for mode in ("none", "file", "message")),
    ("mcap", "storage"),
    ("ros1", "none"),
    ("ros1", "lz4"),
]


def write_camera_bag(path, images, storage, mode):
    """Write `images` as a bag, and return (bag path, path of its only storage file)."""
    messages = clips.generate_camera_messages(images)
    if storage != "ros1":
        clips.write_bag(path, messages, storage, ZSTD[mode])
        return path, next(file for file in path.iterdir() if file.suffix != ".yaml")
    path = path.with_suffix(".bag")
    writer = rosbag1.Writer(path)
    store = types.get_ros1_typestore()
    connections = {}
    if mode == "lz4":
        writer.set_compression(writer.CompressionFormat.LZ4)
    with writer:
        for topic, message_type, time_ns, fields in messages:
            ros2_fields = vars(types.build_message(message_type, fields))
            ros1_fields = {name: ros2_fields[name.lower()] for name, _ in store.fielddefs[message_type][1]}
            ros1_fields["header"] = store.types["std_msgs/msg/Header"](0, ros2_fields["header"].stamp, "/optical")
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=store)
            writer.write(
                connections[topic],
                time_ns,
                store.serialize_ros1(store.types[message_type](**ros1_fields), message_type),
            )
    return path, path


def read_frames(path, **options):
    """Return ([(stamp_ns, image bytes)], the message of the `InputError` that ended reading or None)."""
    frames = []
    try:
        for frame in open_recording(path, ReadOptions(**options)).frames:
            assert frame.camera == CAMERA
            frames.append((frame.stamp_ns, frame.image.data.tobytes()))
    except InputError as error:
        return frames, str(error)
    return frames, None


@pytest.fixture(scope="module")
def expected(walk):
    return [(stamp, clips.encode_jpeg(image).tobytes()) for stamp, image in zip(clips.STAMPS_NS, walk[0], strict=True)]


@pytest.mark.parametrize(("storage", "mode"), BAG_FORMATS)
def test_every_format_is_read_from_a_directory_or_a_single_file(tmp_path, walk, expected, storage, mode):
    for path in write_camera_bag(tmp_path / "a bag", walk[0], storage, mode):
        assert read_frames(path) == (expected, None)


@pytest.mark.parametrize(("storage", "mode"), BAG_FORMATS)
def test_truncated_bag_is_read_up_to_the_truncation(tmp_path, walk, expected, storage, mode):
    path, file = write_camera_bag(tmp_path / "bag", walk[0], storage, mode)
    content = file.read_bytes()
    for fraction in (0.4, 0.8):
        file.write_bytes(content[: int(fraction * len(content))])
        frames, error = read_frames(path)
        assert 12 * fraction - 2.5 <= len(frames) <= 12 * fraction
        assert frames == expected[: len(frames)]
        assert "damaged" in error


@pytest.mark.parametrize(("storage", "mode"), BAG_FORMATS)
def test_corrupt_bag_yields_frames_or_raises_input_error(tmp_path, walk, storage, mode):
    path, file = write_camera_bag(tmp_path / "bag", [image[:40, :40] for image in walk[0][:4]], storage, mode)
    content = file.read_bytes()
    random = np.random.default_rng(0)
    complete_read_count = 0
    for _ in range(30):
        start = random.integers(len(content) - 200)
        file.write_bytes(content[:start] + random.bytes(200) + content[start + 200 :])
        with contextlib.suppress(InputError):
            complete_read_count += len(list(open_recording(path, ReadOptions()).frames)) == 4
    assert complete_read_count < 30


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_split_bag_is_one_stream_with_or_without_its_metadata(tmp_path, walk, expected, storage):
    bag_directory = tmp_path / "bag"
    bag_directory.mkdir()
    names = []
    for index in range(12):
        part = clips.write_bag(
            tmp_path / f"bag_{index}", clips.generate_camera_messages([walk[0][index]], first=index), storage
        )
        file = next(part.glob("bag_*"))
        names.append(file.rename(bag_directory / file.name).name)
    assert read_frames(bag_directory) == (expected, None)
    clips.write_file(
        bag_directory / "metadata.yaml", yaml.safe_dump({"rosbag2_bagfile_information": {"relative_file_paths": names}})
    )
    assert read_frames(bag_directory) == (expected, None)
    (bag_directory / names[5]).unlink()
    frames, error = read_frames(bag_directory)
    assert frames == expected[:5]
    assert f"{names[5]} is missing" in error


def test_ambiguous_image_topic_error_lists_candidates_and_option(tmp_path, walk, expected):
    path = clips.write_bag(
        tmp_path / "bag",
        [
            *clips.generate_camera_messages(walk[0][1:3], "/rear"),
            *clips.generate_camera_messages(walk[0][:2], "/front"),
        ],
    )
    assert "--image-topic: /front/image_raw/compressed, /rear/image_raw/compressed" in read_frames(path)[1]
    assert read_frames(path, image_topic="front/image_raw/compressed") == (expected[:2], None)
    assert "no image on /side" in read_frames(path, image_topic="/side")[1]


def test_camera_info_of_another_camera_is_not_used(tmp_path, walk, expected):
    colour_messages = [
        message for message in clips.generate_camera_messages(walk[0][:2]) if message[1] != types.CAMERA_INFO
    ]
    path = clips.write_bag(tmp_path / "bag", [*colour_messages, *clips.generate_camera_messages(walk[0][:2], "/depth")])
    recording = open_recording(path, ReadOptions())
    assert {frame.camera for frame in recording.frames} == {None}
    assert "no CameraInfo for /cam/image_raw/compressed" in recording.problems[0]
    assert read_frames(path, calibration=clips.write_file(tmp_path / "c.yaml", clips.ROS_CALIBRATION)) == (
        expected[:2],
        None,
    )


def generate_body_messages(source_type, poses):
    for stamp, body in zip(clips.STAMPS_NS, poses @ np.linalg.inv(clips.BODY_FROM_CAMERA), strict=True):
        header = {"header": build_header_fields(stamp, "map")}
        if source_type == "tf":
            yield clips.make_transform_message("/tf", stamp, "map", "base_link", body)
        elif source_type == "odometry":
            yield (
                "/odom",
                types.ODOMETRY,
                stamp,
                header | {"child_frame_id": "base_link", "pose": {"pose": build_pose_fields(body)}},
            )
        else:
            yield "/mocap", "geometry_msgs/msg/PoseStamped", stamp, header | {"pose": build_pose_fields(body)}


def generate_extrinsics_messages():
    base_from_link = np.linalg.inv(clips.BODY_FROM_CAMERA)
    yield clips.make_transform_message("/tf_static", 0, "base_link", "camera_link", base_from_link)
    yield clips.make_transform_message(
        "/tf_static", 0, "camera_link", "optical", clips.BODY_FROM_CAMERA @ clips.BODY_FROM_CAMERA
    )


def read_ground_truth_poses(path, **options):
    return open_recording(path, ReadOptions(**options)).truth.interpolate(np.array(clips.STAMPS_NS))


@pytest.mark.parametrize("source_type", ["odometry", "pose", "tf"])
def test_ground_truth_is_transformed_from_body_to_camera(tmp_path, walk, source_type):
    path = clips.write_bag(
        tmp_path / "bag",
        [
            *clips.generate_camera_messages(walk[0][:1]),
            *generate_body_messages(source_type, walk[1]),
            *generate_extrinsics_messages(),
        ],
    )
    assert read_ground_truth_poses(path) == pytest.approx(np.array(walk[1]))


def test_ambiguous_ground_truth_error_names_the_options_to_set(tmp_path, walk):
    path = clips.write_bag(
        tmp_path / "bag",
        [
            *clips.generate_camera_messages(walk[0][:1]),
            *generate_body_messages("odometry", walk[1]),
            *generate_body_messages("pose", walk[1]),
        ],
    )
    assert "--ground-truth: /mocap, /odom" in read_frames(path)[1]
    assert "--body-to-camera" in read_frames(path, ground_truth="/odom")[1]
    assert "TF has no moving link" in read_frames(path, ground_truth="tf")[1]
    assert read_ground_truth_poses(
        path, ground_truth="/odom", body_from_camera=clips.BODY_FROM_CAMERA
    ) == pytest.approx(np.array(walk[1]))
    assert open_recording(path, ReadOptions(ground_truth="none")).truth is None


def test_ground_truth_may_come_from_a_file_or_another_bag(tmp_path, walk):
    path = clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:1]))
    other = clips.write_bag(
        tmp_path / "other", [*generate_body_messages("tf", walk[1]), *generate_extrinsics_messages()]
    )
    for source in (other, clips.write_tum_dataset(tmp_path / "tum", [], walk[1]) / "groundtruth.txt"):
        assert read_ground_truth_poses(path, ground_truth=str(source)) == pytest.approx(np.array(walk[1]), abs=1e-8)
