"""`eval --save-map` and `eval --map`."""

import json

import clips
import numpy as np
import pycolmap
import pytest
import scenes
from map_clips import CAMERA, DISTORTED_CAMERA, LAP_POSES, PERIOD_NS, build_visit_poses, render_lap

from xfeat_ros import GlobalMap
from xfeat_ros.cli import main
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.paths import compute_ate_m
from xfeat_ros.io.bags import types
from xfeat_ros.io.camera_info import build_info_fields
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.io.trajectory import format_tum_line
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.parameter_file import read_parameters

STAMPS_NS = [(10 + index) * PERIOD_NS for index in range(len(LAP_POSES))]


def run_eval(*arguments):
    return main(["eval", *map(str, arguments)])


def write_rgbd_bag(path, frames, camera):
    messages = []
    for stamp_ns, frame in zip(STAMPS_NS, frames, strict=False):
        header = {"header": build_header_fields(stamp_ns, "optical")}
        messages.append(("/cam/camera_info", types.CAMERA_INFO, stamp_ns, header | build_info_fields(camera)))
        for topic, image in zip(("/cam/image_raw", "/depth/image_raw"), frame.values(), strict=True):
            messages.append((topic, types.IMAGE, stamp_ns + 1, header | get_image_fields(RawImage.from_array(image))))
    return clips.write_bag(path, messages)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory with `site.map` and the results `out` of a drifting lap, and the bag `visit` of a later visit."""
    directory = tmp_path_factory.mktemp("site")
    bag = write_rgbd_bag(directory / "lap", render_lap(), DISTORTED_CAMERA)
    truth = clips.write_file(directory / "truth.tum", "\n".join(map(format_tum_line, STAMPS_NS, LAP_POSES)))
    options = "--ground-truth", truth, "--save-map", directory / "site.map", "--colmap", "--rectified", "false"
    assert run_eval(bag, "--out", directory / "out", *options) == 0
    visit_frames = scenes.render_metric_frames(scene.build_room(), build_visit_poses(0.05), CAMERA)
    write_rgbd_bag(directory / "visit", visit_frames, CAMERA)
    return directory


def test_the_results_have_the_loops_and_the_corrected_path(site):
    metrics = json.loads((site / "out/metrics.json").read_text())
    assert metrics["map"]["loops"] > 0 and metrics["map"]["localised_share"] == 1
    assert metrics["map"]["keyframes"] == GlobalMap.load(site / "site.map", CAMERA).keyframe_count
    assert metrics["map"]["ate_m"] < metrics["accuracy"]["ate_m"] / 2
    assert len(np.loadtxt(site / "out/map_trajectory.tum")) == len(LAP_POSES)
    report = (site / "out/report.html").read_text()
    assert "Top view of the corrected path" in report and ">loop<" in report.replace("</i>", ">").replace("> ", ">")


def test_the_colmap_model_is_the_corrected_one(site):
    model = pycolmap.Reconstruction(site / "out/colmap")
    model.update_point_3d_errors()
    images = list(model.images.values())
    poses = np.array([scene.build_pose(image.projection_center()) for image in images])
    ate_m = compute_ate_m(poses, LAP_POSES[[int(image.name[:6]) for image in images]])
    assert ate_m < json.loads((site / "out/metrics.json").read_text())["accuracy"]["ate_m"] / 2
    assert model.compute_mean_reprojection_error() < 1


def test_a_later_visit_is_localised_in_a_frame_with_z_up_and_leaves_the_map_as_it_is(site, tmp_path):
    content = (site / "site.map").read_bytes()
    parameters = f"/**: {{ros__parameters: {{map_mode: mapping, map_file: {site / 'site.map'}}}}}"
    options = "--map", site / "site.map", "--params-file", clips.write_file(tmp_path / "node.yaml", parameters)
    assert run_eval(site / "visit", "--out", tmp_path / "out", *options) == 0
    true_poses = LEVEL_FROM_OPTICAL @ np.linalg.inv(LAP_POSES[0]) @ build_visit_poses(0.05)[2:]
    assert np.loadtxt(tmp_path / "out/map_trajectory.tum")[:, 1:4] == pytest.approx(true_poses[:, :3, 3], abs=0.08)
    assert (site / "site.map").read_bytes() == content


def test_both_options_extend_a_map(site, tmp_path):
    options = "--map", site / "site.map", "--save-map", tmp_path / "out/more.map"
    assert run_eval(site / "visit", "--out", tmp_path / "out", *options) == 0
    old_poses, poses = (GlobalMap.load(path, CAMERA).get_keyframe_poses() for path in options[1::2])
    assert GlobalMap.load(options[3], CAMERA).keyframe_count > len(old_poses)
    assert set(old_poses) <= set(poses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--save-map", "site.map"], "pass --overwrite"),
        (["--save-map", "truth.tum", "--overwrite"], "replaces only a map"),
        (["--save-map", "missing/new.map"], "missing or not writable"),
        (["--save-map", "refused/report.html"], "among the results"),
        (["--save-map", "new.map", "--sensor", "mono"], "needs metres"),
        (["--map", "truth.tum"], "is not a map"),
    ],
)
def test_unusable_options_are_refused_before_anything_is_written(site, monkeypatch, capsys, options, message):
    monkeypatch.chdir(site)
    contents = {path: path.is_file() and path.read_bytes() for path in site.iterdir()}
    assert run_eval("visit", "--out", "refused", *options) != 0
    assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in site.iterdir()} == contents


def test_an_unquoted_off_in_a_parameter_file_is_the_mode_off(tmp_path):
    path = clips.write_file(tmp_path / "node.yaml", "/**: {ros__parameters: {map_mode: off}}")
    assert NodeConfig(**read_parameters(path)).map_mode == "off"
