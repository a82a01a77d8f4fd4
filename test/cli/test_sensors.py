"""The commands on stereo and depth recordings."""

import csv
import json

import clips
import cv2
import numpy as np
import pytest
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from xfeat_ros.cli import main
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.camera_info import build_stereo_info_fields
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.messages import build_header_fields

FRAME_COUNT = 6
FEATURES_DEFINITION_0_1 = """std_msgs/Header header
uint32 segment
bool is_keyframe
uint8 mode
uint32 width
uint32 height
uint64 frame_index
float32[] keypoints
uint64[] track_ids
float32[] scores
uint32 descriptor_size
float32[] descriptors
float32[] depths
float32[] depth_sigmas
float32[] right_points
"""


def run_command(*arguments):
    return main(list(map(str, arguments)))


def run_eval(source, output_directory, *options):
    """Run `eval` on `source`, assert that it succeeds, and return the metrics."""
    assert run_command("eval", source, "--out", output_directory, *options) == 0
    return json.loads((output_directory / "metrics.json").read_text())


@pytest.fixture
def parts(metric_walks, walk):
    """The left, right and depth images, true poses and stereo camera of the first `FRAME_COUNT` frames."""
    (camera, stereo), (_, rgbd) = metric_walks.values()
    left, right, depth = (
        [frame[key] for frame in frames[:FRAME_COUNT]]
        for frames, key in ((stereo, "image"), (stereo, "right"), (rgbd, "depth"))
    )
    return {"left": left, "right": right, "depth": depth, "poses": np.array(walk[1][:FRAME_COUNT]), "camera": camera}


def write_dataset(layout, path, parts):
    """Write `parts` as an RGB-D data set if `layout` is "tum", otherwise as a stereo data set."""
    directory = getattr(clips, f"write_{layout}_dataset")(path, parts["left"], parts["poses"])
    return (
        clips.add_depth_images(directory, parts["depth"])
        if layout == "tum"
        else clips.add_right_images(directory, parts["right"], 0.12)
    )


@pytest.mark.parametrize(("layout", "sensor"), [("tum", "rgbd"), ("kitti", "stereo"), ("euroc", "stereo")])
def test_dataset_and_its_bag_default_to_their_metric_sensor(tmp_path, parts, layout, sensor):
    directory = write_dataset(layout, tmp_path / "clip", parts)
    metrics = run_eval(directory, tmp_path / "a")
    assert (metrics["settings"]["sensor"], metrics["accuracy"]["metric"]) == (sensor, True)
    assert metrics["accuracy"]["ate_m"] < 0.002
    assert run_command("convert", directory, "--out", tmp_path / "bag") == 0
    assert run_eval(tmp_path / "bag", tmp_path / "b")["accuracy"]["ate_m"] == pytest.approx(
        metrics["accuracy"]["ate_m"], abs=1e-5
    )
    mono_accuracy = run_eval(tmp_path / "bag", tmp_path / "c", "--sensor", "mono")["accuracy"]
    assert (mono_accuracy["ate_m"], mono_accuracy["ate_scaled_m"] < 0.01) == (None, True)


def test_parameter_file_selects_the_sensor_and_an_unavailable_sensor_is_reported(tmp_path, parts, capsys):
    directory = write_dataset("kitti", tmp_path / "clip", parts)
    file = clips.write_file(tmp_path / "p.yaml", "/**:\n  ros__parameters:\n    sensor: mono\n")
    assert run_eval(directory, tmp_path / "a", "--params-file", file)["settings"]["sensor"] == "mono"
    assert run_command("eval", directory, "--out", tmp_path / "b", "--sensor", "rgbd") == 1
    assert "no depth images" in capsys.readouterr().err


def test_missing_right_image_is_reported_and_the_other_frames_are_tracked(tmp_path, parts, capsys):
    directory = write_dataset("kitti", tmp_path / "clip", parts)
    (directory / "image_1/000002.jpg").unlink()
    assert run_command("eval", directory, "--out", tmp_path / "a") == 1
    assert "image_1/000002.jpg is missing" in capsys.readouterr().err
    assert json.loads((tmp_path / "a/metrics.json").read_text())["tracking"]["states"]["TRACKING"] == FRAME_COUNT - 2


def test_image_and_depth_directories_are_paired(tmp_path, parts):
    for index, (image, depth) in enumerate(zip(parts["left"], parts["depth"], strict=True)):
        clips.write_file(tmp_path / f"rgb/{index}.jpg", clips.encode_jpeg(image))
        clips.write_file(
            tmp_path / f"depth/{index}.png", cv2.imencode(".png", (1000 * depth).astype(np.uint16))[1].ravel()
        )
    calibration = clips.write_file(tmp_path / "camera.yaml", clips.ROS_CALIBRATION)
    run_eval(tmp_path / "rgb", tmp_path / "a", "--calibration", calibration, "--depth-images", tmp_path / "depth")
    expected_translation = np.linalg.solve(parts["poses"][0], parts["poses"][-1])[:3, 3]
    assert np.loadtxt(tmp_path / "a/trajectory.tum")[-1, 1:4] == pytest.approx(expected_translation, abs=0.003)


def test_frames_without_right_images_are_tracked_and_reported_as_depth_problems(tmp_path, parts):
    infos = build_stereo_info_fields(parts["camera"])
    metrics = run_eval(write_stereo_bag(tmp_path / "bag", parts | {"right": parts["right"][:3]}, infos), tmp_path / "a")
    assert metrics["tracking"]["states"]["TRACKING"] == FRAME_COUNT - 1
    assert metrics["depth_problems"] == {"the right or depth image did not come": FRAME_COUNT - 3}
    assert metrics["online_calibration"]["disparity_offset_px"] == pytest.approx(0, abs=0.1)
    with (tmp_path / "a/frames.csv").open() as file:
        assert [row["reason"] for row in csv.DictReader(file)] == ["the tracker has started"] + [""] * (FRAME_COUNT - 1)


def write_stereo_bag(path, parts, infos, images=("left", "right")):
    sides = zip(images, ("/rig/left", "/rig/right"), infos, strict=True)
    return clips.write_bag(
        path,
        [message for key, side, info in sides for message in clips.generate_camera_messages(parts[key], side, 0, info)],
    )


@pytest.mark.parametrize(
    ("order", "images", "expected_error"),
    [
        ((1, 0), ("left", "right"), "swapped"),
        ((0, 1), ("right", "left"), "swapped"),
        ((0, 0), ("left", "right"), "baseline is zero"),
    ],
)
def test_invalid_stereo_bag_reports_the_cause_and_writes_no_results(
    tmp_path, parts, capsys, order, images, expected_error
):
    infos = build_stereo_info_fields(parts["camera"])
    bag = write_stereo_bag(tmp_path / "bag", parts, [infos[index] for index in order], images)
    assert run_command("eval", bag, "--out", tmp_path / "a") == 1
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


def test_depth_in_another_frame_is_ignored_by_default_and_rejected_for_rgbd(tmp_path, parts, capsys):
    depths = [
        (
            "/cam/depth/image_rect_raw",
            types.IMAGE,
            stamp,
            get_image_fields(RawImage.from_array(depth)) | {"header": build_header_fields(stamp, "ir")},
        )
        for stamp, depth in zip(clips.STAMPS_NS, parts["depth"], strict=False)
    ]
    bag = clips.write_bag(tmp_path / "bag", [*clips.generate_camera_messages(parts["left"]), *depths])
    assert run_eval(bag, tmp_path / "a")["settings"]["sensor"] == "mono"
    assert run_command("eval", bag, "--out", tmp_path / "b", "--sensor", "rgbd") == 1
    assert "in frame 'ir' and the image in 'optical'" in capsys.readouterr().err


def test_recorded_messages_contain_depths_and_score_like_the_original_run(tmp_path, parts):
    metrics = run_eval(write_dataset("euroc", tmp_path / "clip", parts), tmp_path / "a", "--bag")
    recorded_metrics = run_eval(tmp_path / "a/xfeat_bag", tmp_path / "b")
    assert recorded_metrics["accuracy"]["ate_m"] == pytest.approx(metrics["accuracy"]["ate_m"], abs=1e-6)
    (_, matches), (_, features) = list(
        Bag(tmp_path / "a/xfeat_bag").read_messages(["/xfeat/matches", "/xfeat/features"])
    )[2:4]
    assert (matches.sensor, matches.metric, len(matches.keyframe_right_points)) == (
        matches.STEREO,
        True,
        len(matches.points),
    )
    assert np.array_equal(features.positions[2::3][matches.indices], matches.depths, equal_nan=True)
    assert np.isfinite(matches.depths).sum() > 200


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_upgrade_of_a_release_0_1_bag_preserves_all_fields_and_topics(tmp_path, storage):
    old_typestore = get_typestore(Stores.ROS2_JAZZY)
    old_typestore.register(
        get_types_from_msg(FEATURES_DEFINITION_0_1, types.FEATURES) | get_types_from_msg("int8 level", "robot/msg/Mood")
    )
    arrays = {
        name: np.arange(count, dtype=np.float32)
        for name, count in (("keypoints", 6), ("scores", 3), ("descriptors", 192))
    }
    fields = vars(
        types.build_message(types.FEATURES, arrays | {"track_ids": np.arange(3, dtype=np.uint64), "frame_index": 7})
    )
    features = old_typestore.types[types.FEATURES](
        **{name: fields[name] for name, _ in old_typestore.fielddefs[types.FEATURES][1]}
    )
    with Writer(tmp_path / "old", version=8, storage_plugin=clips.STORAGE_PLUGINS[storage]) as writer:
        for topic, message in (("/xfeat/features", features), ("/mood", old_typestore.types["robot/msg/Mood"](5))):
            message_type = message.__msgtype__
            writer.write(
                writer.add_connection(topic, message_type, typestore=old_typestore),
                1,
                old_typestore.serialize_cdr(message, message_type),
            )
    for source, target in (("old", "new"), ("new", "newer")):
        assert run_command("upgrade", tmp_path / source, "--out", tmp_path / target, "--storage", storage) == 0
        bag = Bag(tmp_path / target)
        ((_, message),) = bag.read_messages(["/xfeat/features"])
        assert (message.frame_index, len(message.positions), bag.message_counts["/mood"]) == (7, 0, 1)
        assert all(np.array_equal(getattr(message, name), values) for name, values in arrays.items())
