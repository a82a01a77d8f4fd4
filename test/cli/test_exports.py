"""The files that `eval` and `compare` export to other tools and import from them."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import clips
import cv2
import numpy as np
import pycolmap
import pytest
import scenes

from xfeat_ros.cli import main
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.camera_info import build_info_fields
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.messages import build_header_fields, build_pose_matrix
from xfeat_ros.io.trajectory import build_poses, format_tum_line

LOCALISE_SCRIPT = Path(__file__).parents[2] / "examples/localise.py"
RESULTS_0_3_0 = Path(__file__).with_name("results_0_3_0")
BARREL_CAMERA = replace(scene.CAMERA, D=[-0.28, 0.07])


def run_command(*arguments):
    return main(list(map(str, arguments)))


def write_camera_bag(path, frames, frame_id="optical", extra_messages=(), info_fields=None):
    """Write a 10 Hz bag of `frames`, each a dictionary with an image and optionally a depth image."""
    messages = list(extra_messages)
    for index, frame in enumerate(frames):
        stamp_ns = clips.STAMPS_NS[0] + index * 10**8
        header = {"header": build_header_fields(stamp_ns, frame_id)}
        messages.append(
            ("/cam/camera_info", types.CAMERA_INFO, stamp_ns, header | (info_fields or build_info_fields(scene.CAMERA)))
        )
        for topic, image in zip(("/cam/image_raw", "/depth/image_raw"), frame.values(), strict=False):
            messages.append((topic, types.IMAGE, stamp_ns + 1, header | get_image_fields(RawImage.from_array(image))))
    return clips.write_bag(path, messages)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The COLMAP directory and true poses of a run with barrel distortion and more keyframes than the local map."""
    directory = tmp_path_factory.mktemp("colmap")
    poses = [scene.compute_walk_pose(index / 6) for index in range(36)]
    bag = write_camera_bag(
        directory / "bag",
        scenes.render_metric_frames(scene.build_room(), poses, BARREL_CAMERA),
        info_fields=build_info_fields(BARREL_CAMERA),
    )
    assert run_command("eval", bag, "--out", directory / "out", "--colmap", "--keyframe-parallax-deg", 1) == 0
    return directory / "out/colmap", poses


def test_pycolmap_loads_the_model_and_its_poses_match_the_ground_truth(model):
    directory, poses = model
    for model_directory in (directory, directory / "sparse/0"):
        reconstruction = pycolmap.Reconstruction(model_directory)
        stored_error_px = reconstruction.compute_mean_reprojection_error()
        reconstruction.update_point_3d_errors()
        assert reconstruction.compute_mean_reprojection_error() == pytest.approx(stored_error_px, abs=0.01)
    assert stored_error_px < 0.3
    assert reconstruction.num_images() > 14
    assert reconstruction.compute_mean_track_length() > 3
    for image in reconstruction.images.values():
        truth = np.linalg.solve(poses[0], poses[int(image.name[:6])])
        assert image.projection_center() == pytest.approx(truth[:3, 3], abs=0.01)
        assert cv2.imread(str(directory / "images" / image.name)).shape[:2] == (image.camera.height, image.camera.width)
    cloud = pycolmap.Reconstruction()
    cloud.import_PLY(str(directory / "points.ply"))
    assert cloud.num_points3D() == reconstruction.num_points3D()


def test_example_localises_a_new_view_and_rejects_an_unmapped_view(model, tmp_path):
    directory, poses = model
    truth = scene.compute_walk_pose(1.05) @ scene.build_pose((0.1, -0.1, 0.1), (3, 4, 5))
    cv2.imwrite(str(tmp_path / "new.png"), scenes.render_images(scene.build_room(), [truth])[0])
    cv2.imwrite(
        str(tmp_path / "other.png"),
        scenes.render_images(scene.build_room(), [scene.build_pose(rotation_deg=(0, 180, 0))])[0],
    )
    calibration = clips.write_file(tmp_path / "camera.yaml", clips.ROS_CALIBRATION)
    command = [sys.executable, LOCALISE_SCRIPT, directory, "new.png", "other.png", "--calibration", calibration]
    _, line, unmatched_line = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    numbers = np.array(line.split()[1:8], float)
    expected = np.linalg.solve(poses[0], truth)
    assert numbers[:3] == pytest.approx(expected[:3, 3], abs=0.02)
    assert compute_rotation_errors_deg(build_poses(numbers[None, :3], numbers[None, 3:]), expected[None])[0] < 0.5
    assert "not found" in unmatched_line


def read_odometry(output_directory):
    """Return the output bag's odometry messages and their poses (N, 4, 4). Assert that /tf has the same poses."""
    bag = Bag(output_directory / "xfeat_bag")
    odometry, tf_messages = ([message for _, message in bag.read_messages([topic])] for topic in ("/xfeat/odom", "/tf"))
    poses = np.array(
        [build_pose_matrix(message.pose.pose.position, message.pose.pose.orientation) for message in odometry]
    )
    transforms = [message.transforms[0].transform for message in tf_messages]
    assert np.array(
        [build_pose_matrix(transform.translation, transform.rotation) for transform in transforms]
    ) == pytest.approx(poses)
    return odometry, poses


@pytest.mark.parametrize(("frame", "setting"), [("optical", "auto"), ("camera_link", "false")])
def test_output_bag_has_the_odometry_and_tf_of_the_base(tmp_path, metric_walks, walk, frame, setting):
    base_from_link = scene.build_pose((0.2, 0, 0.4), (0, 10, 0))
    transform_message = clips.make_transform_message(
        "/tf_static",
        0,
        "base_link",
        frame,
        base_from_link @ LEVEL_FROM_OPTICAL if setting == "auto" else base_from_link,
    )
    bag = write_camera_bag(tmp_path / "bag", metric_walks["rgbd"][1][:5], frame, [transform_message])
    assert run_command("eval", bag, "--out", tmp_path / "out", "--bag", "--optical-frame", setting) == 0
    odometry, poses = read_odometry(tmp_path / "out")
    base_poses = walk[1][:5] @ np.linalg.inv(base_from_link @ LEVEL_FROM_OPTICAL)
    assert (odometry[-1].header.frame_id, odometry[-1].child_frame_id) == ("odom", "base_link")
    assert poses == pytest.approx(np.linalg.inv(base_poses[0]) @ base_poses, abs=0.005)


def test_non_optical_image_frame_gives_no_odometry_without_optical_frame_false(tmp_path, metric_walks, capsys):
    transform_message = clips.make_transform_message(
        "/tf_static", 0, "base_link", "camera_link", scene.build_pose((0.2, 0, 0.4))
    )
    bag = write_camera_bag(tmp_path / "bag", metric_walks["rgbd"][1][:3], "camera_link", [transform_message])
    assert run_command("eval", bag, "--out", tmp_path / "out", "--bag") == 1
    assert "optical_frame" in capsys.readouterr().err
    assert "/xfeat/odom" not in Bag(tmp_path / "out/xfeat_bag").message_counts


def test_tf_in_the_output_bag_is_not_selected_as_ground_truth(tmp_path, metric_walks):
    assert (
        run_command(
            "eval", write_camera_bag(tmp_path / "bag", metric_walks["rgbd"][1][:4]), "--out", tmp_path / "a", "--bag"
        )
        == 0
    )
    assert read_odometry(tmp_path / "a")[0][0].child_frame_id == "optical"
    assert run_command("eval", tmp_path / "a/xfeat_bag", "--out", tmp_path / "b") == 0
    assert json.loads((tmp_path / "b/metrics.json").read_text())["accuracy"] is None


@pytest.mark.parametrize("render_camera", [BARREL_CAMERA, scene.CAMERA], ids=["raw", "rectified"])
def test_already_rectified_mono_images_are_detected(tmp_path, render_camera):
    poses = [scene.compute_walk_pose(index / 5) for index in range(12)]
    frames = [{"image": image} for image in scenes.render_images(scene.build_room(), poses, render_camera)]
    truth = clips.write_file(tmp_path / "truth", "\n".join(map(format_tum_line, clips.STAMPS_NS, poses)))
    bag = write_camera_bag(tmp_path / "bag", frames, info_fields=build_info_fields(BARREL_CAMERA))
    assert run_command("eval", bag, "--out", tmp_path / "out", "--ground-truth", truth) == 0
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert ("--rectified" in metrics["notes"][0]) == (render_camera is scene.CAMERA)
    assert metrics["accuracy"]["rotation_error_deg"]["max"] < 0.15


def parse_table(text):
    """Return the cells of each row of a printed table, keyed by the row's label."""
    return {
        cells[0]: [cell.strip() for cell in cells[1:] if cell]
        for cells in (line.split("  ") for line in text.splitlines())
    }


def test_compare_scores_a_trajectory_file_like_a_run(tmp_path, walk, metric_walks, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip = clips.add_depth_images(
        clips.write_tum_dataset(tmp_path / "clip", *walk), [frame["depth"] for frame in metric_walks["rgbd"][1]]
    )
    run_command("eval", clip, "--out", "ours")
    transformed_poses = scene.build_pose((5, 1, 2), (10, 80, 0)) @ walk[1]
    clips.write_file(tmp_path / "<b>half.txt", "\n".join(map(format_tum_line, clips.STAMPS_NS[:6], transformed_poses)))
    clips.write_file(tmp_path / "exact.txt", "\n".join(map(format_tum_line, clips.STAMPS_NS, transformed_poses)))
    capsys.readouterr()
    assert run_command("compare", "ours", "ours/trajectory.tum", "exact.txt", "<b>half.txt") == 0
    rows = parse_table(capsys.readouterr().out)
    run_ate_m, file_ate_m, exact_ate_m, half_ate_m = map(float, rows["ATE (m)"])
    assert (file_ate_m, exact_ate_m, rows["Tracked"][3]) == (run_ate_m, 0, "45.5%")
    assert half_ate_m > 0.1
    page = Path("comparison.html").read_text()
    assert "exact.txt" in page.partition("Figures")[0]
    assert "<b>half" not in page
    assert run_command("compare", "ours", "exact.txt") == 1
    assert Path("comparison.html").read_text() == page


def test_results_of_release_0_3_0_open_in_compare(tmp_path, walk, capsys):
    truth = clips.write_file(tmp_path / "truth.txt", "\n".join(map(format_tum_line, clips.STAMPS_NS, walk[1])))
    assert run_command("compare", RESULTS_0_3_0) == 0
    assert parse_table(capsys.readouterr().out)["Tracked"] == ["100.0%"]
    assert run_command("compare", RESULTS_0_3_0, truth, "--ground-truth", truth, "--out", tmp_path / "page.html") == 0
    assert RESULTS_0_3_0.name in (tmp_path / "page.html").read_text().partition("Figures")[0]


@pytest.mark.parametrize("command", ["eval --video", "eval --bag", "convert", "convert --storage sqlite3"])
def test_a_full_disk_is_an_error(tmp_path, walk, command):
    program = (
        "import resource, sys, xfeat_ros.cli.arguments\nresource.setrlimit(resource.RLIMIT_FSIZE, (300_000,) * 2)\n"
    )
    program += "sys.exit(xfeat_ros.cli.main(sys.argv[1:]))"
    arguments = [*command.split(), clips.write_tum_dataset(tmp_path / "clip", *walk), "--out", tmp_path / "out"]
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (process.returncode, "Traceback" in process.stderr, "xfeat-ros: " in process.stderr) == (1, False, True)
    assert not (tmp_path / "out/tracks.mp4").exists()
    assert command == "eval --video" or not (tmp_path / "out").exists()


def test_control_characters_in_a_topic_name_are_escaped(tmp_path, walk, capsys):
    messages = [
        message for name in ("/a\x1b[2J", "/b") for message in clips.generate_camera_messages(walk[0][:1], name)
    ]
    assert run_command("eval", clips.write_bag(tmp_path / "bag", messages), "--out", tmp_path / "out") == 1
    assert r"/a\x1b[2J" in capsys.readouterr().err


def test_excerpt_is_tracked_even_if_its_first_ten_listed_images_are_missing(tmp_path, walk):
    clip = clips.write_euroc_dataset(tmp_path / "clip", *walk)
    for image_path in sorted(clip.glob("mav0/cam0/data/*"))[:10]:
        image_path.unlink()
    assert run_command("eval", clip, "--out", tmp_path / "out") == 1
    states = json.loads((tmp_path / "out/metrics.json").read_text())["tracking"]["states"]
    assert (states["DROPPED"], states["TRACKING"]) == (10, 1)
