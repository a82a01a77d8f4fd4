"""Tests semi-dense matching, switching between modes, and recovery retries."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import (
    PERIOD_NS,
    add_noise,
    compute_max_pose_errors,
    compute_relative_errors_deg,
    format_states,
    render_metric_frames,
    track_images,
    track_metric_frames,
)

from xfeat_ros import Tracker, TrackerConfig, XFeatError
from xfeat_ros.evaluation.scene import CAMERA, build_pose, build_room
from xfeat_ros.features import extractor
from xfeat_ros.matching import feature_matcher
from xfeat_ros.ros.parameter_file import read_parameters
from xfeat_ros.tracking.relocalisation import RetryBudget

SEMI_DENSE_CONFIG = TrackerConfig(mode="semi_dense")


def format_modes(results):
    """Return one letter for each result: "s" for sparse mode and "D" for semi-dense mode."""
    return "".join("s" if result.mode == "sparse" else "D" for result in results)


RECOVERIES = pytest.mark.parametrize("recovery", ["semi_dense", "lighterglue"])


@pytest.fixture
def retries(monkeypatch):
    """Return a list that records, by name, each call of the retry steps `pair_with_lighterglue` and `extract_cells`."""
    calls = []
    for module, name in ((feature_matcher, "pair_with_lighterglue"), (extractor, "extract_cells")):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, name=name, original=original: calls.append(name) or original(*args)
        )
    return calls


@pytest.mark.parametrize(
    "settings",
    [{}, {"network": "xfeat"}, {"backend": "torch"}, {"two_scales": True}, {"matcher": "lighterglue"}],
    ids=["default", "xfeat", "torch", "two scales", "lighterglue"],
)
def test_semi_dense_tracks_a_walk(walk, settings):
    results = track_images(walk[0][:6], config=replace(SEMI_DENSE_CONFIG, **settings))
    assert (format_states(results), format_modes(results)) == ("ITTTTT", "D" * 6)
    assert compute_relative_errors_deg(results, walk[1])[0].max() < 0.1


@pytest.mark.parametrize(("network", "min_ratio"), [("small", 1.5), ("xfeat", 2)])
def test_semi_dense_has_more_inliers_than_sparse(walk, network, min_ratio):
    sparse_inlier_count, dense_inlier_count = (
        track_images(walk[0][::11], config=TrackerConfig(network=network, mode=mode))[1].num_inliers
        for mode in ("sparse", "semi_dense")
    )
    assert dense_inlier_count > min_ratio * sparse_inlier_count


def test_the_preset_is_semi_dense():
    assert TrackerConfig(**read_parameters(Path(__file__).parents[2] / "config/semi_dense.yaml")) == SEMI_DENSE_CONFIG


@pytest.mark.parametrize("sensor", ["stereo", "rgbd"])
def test_semi_dense_supports_metric_sensors_and_preserves_track_ids(metric_walks, walk, sensor):
    camera, frames = metric_walks[sensor]
    results = track_metric_frames(frames, camera, mode="semi_dense", keyframe_parallax_deg=0.4)
    assert np.less(compute_max_pose_errors(results, walk[1]), (0.003, 0.05)).all()
    assert sum(result.is_keyframe for result in results) >= 3
    _, first_indices, last_indices = np.intersect1d(results[0].track_ids, results[-1].track_ids, return_indices=True)
    positions_in_first_frame = (
        results[-1].depths.positions[last_indices] @ results[-1].pose[:3, :3].T + results[-1].pose[:3, 3]
    )
    assert len(first_indices) > 200
    errors_px = CAMERA.project(positions_in_first_frame) - results[0].features.keypoints[first_indices]
    assert np.nanmedian(np.linalg.norm(errors_px, axis=1)) < 0.4


@pytest.mark.parametrize("sensor", ["mono", "stereo"])
def test_the_mode_changes_without_a_new_segment_or_a_jump(metric_walks, walk, sensor):
    camera, frames = metric_walks["stereo"]
    results = []
    tracker = Tracker(camera, TrackerConfig(sensor=sensor))
    for index, letter in enumerate("ssssDDDssDss"):
        tracker.configure(TrackerConfig(sensor=sensor, mode="sparse" if letter == "s" else "semi_dense"))
        right = frames[index]["right"] if sensor == "stereo" else None
        results.append(tracker.track(frames[index]["image"], index * PERIOD_NS, right=right))
    assert (format_states(results), format_modes(results), results[-1].segment) == ("I" + "T" * 11, "ssssDDDssDss", 0)
    estimates = np.array([result.pose for result in results])
    true_poses = np.linalg.inv(walk[1][0]) @ walk[1]
    scale = 1 if sensor == "stereo" else np.linalg.norm(true_poses[-1, :3, 3]) / np.linalg.norm(estimates[-1, :3, 3])
    assert scale * estimates[:, :3, 3] == pytest.approx(
        true_poses[:, :3, 3], abs=0.004 if sensor == "stereo" else 0.015
    )


def simulate_low_light(image, rng):
    return add_noise(cv2.blur(image, (9, 9)) // 12 + 20, rng, 3)


def remove_most_texture(image, _):
    """Return `image` with texture in two horizontal bands only. A single band would not constrain the pose."""
    contrast = np.exp(-(((abs(np.arange(480) - 240) - 130) / 40) ** 4))
    return np.uint8(128 + (image - 128.0) * contrast[:, None, None])


def add_flickering_clutter(image, rng):
    """Return a blurred, low-contrast `image` with a central band of random black and white squares.

    The band takes most of the keypoints and matches nothing, while semi-dense cells still cover the scene around it.
    """
    degraded_image = cv2.GaussianBlur(image, (0, 0), 3) // 4 + 96
    squares = np.kron(255 * rng.integers(0, 2, (34, 107)), np.ones((6, 6)))
    degraded_image[138:342] = squares[:, :640, None]
    return degraded_image


@pytest.mark.parametrize(
    ("settings", "degrade_image"),
    [
        ({}, add_flickering_clutter),
        ({"network": "small"}, add_flickering_clutter),
        ({"network": "xfeat"}, simulate_low_light),
        ({"network": "small", "max_keypoints": 8192}, remove_most_texture),
    ],
    ids=["default", "small", "xfeat", "8192 keypoints"],
)
def test_auto_is_semi_dense_only_while_sparse_has_few_inliers(walk, settings, degrade_image):
    rng = np.random.default_rng(0)
    degraded_images = [degrade_image(image, rng) for image in walk[0][3:6]]
    results = track_images(
        [*walk[0][:3], *degraded_images, *walk[0][6:], *walk[0][10:4:-1]], config=TrackerConfig(mode="auto", **settings)
    )
    assert "L" not in format_states(results)
    assert format_modes(results).startswith("sss") and format_modes(results)[4:6] == "DD"
    assert format_modes(results).endswith("ssss")


@RECOVERIES
def test_no_retry_runs_while_tracking_succeeds(walk, retries, recovery):
    assert format_states(track_images(walk[0][:4], config=TrackerConfig(recovery=recovery))) == "ITTT"
    assert not retries


def track_forward_steps(tracker, step_lengths_m):
    """Track RGB-D frame pairs that are one forward step apart, and return the position error of each tracked pair."""
    errors_m = []
    for index, (x, step_length_m) in enumerate(product((-0.5, 0, 0.5), step_lengths_m)):
        poses = build_pose((x, -0.6, 0)), build_pose((x, -0.6, step_length_m))
        first_frame, second_frame = render_metric_frames(build_room(), poses)
        stamp_ns = index * 10**10  # The gap between pairs refills the retry budget.
        tracker.reset()
        tracker.track(stamp_ns=stamp_ns, **first_frame)
        result = tracker.track(stamp_ns=stamp_ns + PERIOD_NS, **second_frame)
        if result.num_inliers:
            errors_m.append(np.linalg.norm((result.relative_pose - np.linalg.solve(*poses))[:3, 3]))
    return errors_m


@pytest.mark.parametrize(
    ("recovery", "function_name"), [("semi_dense", "extract_cells"), ("lighterglue", "pair_with_lighterglue")]
)
@pytest.mark.parametrize(
    ("settings", "step_lengths_m"),
    [({}, (2.7, 2.8)), ({"network": "small"}, (2.7, 2.8)), ({"network": "xfeat"}, (2.8, 3.0))],
    ids=["default", "small", "xfeat"],
)
def test_retries_recover_frames_that_are_otherwise_lost(
    monkeypatch, retries, settings, step_lengths_m, recovery, function_name
):
    """The steps change the scale of the image so much that this network mostly fails to match them without a retry."""
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd", recovery=recovery, **settings))
    errors_with_retries_m = track_forward_steps(tracker, step_lengths_m)
    assert set(retries) == {function_name}
    assert max(errors_with_retries_m) < 0.1
    monkeypatch.setattr(RetryBudget, "acquire_retry", lambda _: False)
    errors_without_retries_m = track_forward_steps(tracker, step_lengths_m)
    assert len(errors_with_retries_m) >= len(errors_without_retries_m) + 3


@RECOVERIES
def test_a_covered_lens_causes_at_most_two_retries(walk, retries, recovery):
    rng = np.random.default_rng(0)
    covered_images = [cv2.blur(rng.integers(0, 12, (480, 640), np.uint8), (3, 3)) for _ in range(20)]
    results = track_images([*walk[0][:2], *covered_images, walk[0][2]], config=TrackerConfig(recovery=recovery))
    assert format_states(results) == "IT" + "L" * 20 + "T"
    assert len(retries) <= 2


@pytest.mark.parametrize(("period_ns", "max_retry_count"), [(0, 13), (PERIOD_NS, 13), (10**8, 23)])
def test_the_retry_budget_is_bounded_for_any_frame_period(period_ns, max_retry_count):
    budget = RetryBudget()
    retry_count = 0
    for index in range(100):
        budget.refill_retries(index * period_ns)
        retry_count += budget.acquire_retry() + budget.acquire_retry()
    assert 10 <= retry_count <= max_retry_count


@pytest.mark.parametrize("setting", ["matcher", "recovery"])
def test_lighterglue_without_weights_raises_an_error(tmp_path, setting):
    with pytest.raises(XFeatError, match=r"xfeat-lighterglue\.pt.*XFEAT_WEIGHTS_DIR"):
        Tracker(CAMERA, TrackerConfig(network="small", weights_dir=str(tmp_path), **{setting: "lighterglue"}))
