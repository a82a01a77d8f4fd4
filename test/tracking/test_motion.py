"""Tests the monocular tracker on rendered scenes, against their ground-truth poses."""

import cv2
import numpy as np
import pytest
from scenes import add_noise, compute_relative_errors_deg, format_states, render_images, track_images

from xfeat_ros import Camera, State, TrackerConfig
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.scene import Panel, build_pose, build_room

WALL = [Panel((-5, -4, 2.5), (10, 0, 0), (0, 8, 0))]
FLOOR = [Panel((-5, 1, -1), (10, 0, 0), (0, 0, 10))]


def assert_accurate(results, poses, max_rotation_error_deg=0.1, max_direction_error_deg=2):
    rotation_errors_deg, direction_errors_deg = compute_relative_errors_deg(results, poses)
    assert len(rotation_errors_deg) == len(results) - 1
    assert rotation_errors_deg.max() < max_rotation_error_deg
    assert direction_errors_deg.max() < max_direction_error_deg


@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize("network", ["tiny", "small", "xfeat"])
def test_a_walk_is_tracked(walk, network, backend):
    results = track_images(walk[0], config=TrackerConfig(network=network, backend=backend))
    assert format_states(results) == "I" + "T" * 11
    assert_accurate(results, walk[1])
    assert not any(result.metric or result.depths for result in results)
    directions = [result.relative_pose[:3, 3] for result in results if result.unit_translation]
    assert np.linalg.norm(directions, axis=1) == pytest.approx(1)


def test_the_trajectory_matches_ground_truth_up_to_scale(walk):
    results = track_images(walk[0], config=TrackerConfig(keyframe_parallax_deg=0.4))
    assert sum(result.is_keyframe for result in results) >= 3
    estimates = np.array([result.pose for result in results])
    true_poses = np.linalg.inv(walk[1][0]) @ walk[1]
    scale = np.linalg.norm(true_poses[-1, :3, 3]) / np.linalg.norm(estimates[-1, :3, 3])
    assert scale * estimates[:, :3, 3] == pytest.approx(true_poses[:, :3, 3], abs=0.01)
    assert estimates[:, :3, :3] == pytest.approx(true_poses[:, :3, :3], abs=0.002)


@pytest.mark.parametrize(
    "camera",
    [
        Camera(752, 480, [458, 0, 367, 0, 457, 248, 0, 0, 1], [-0.283, 0.074, 2e-4, 2e-5]),
        Camera(
            720,
            465,
            [375, 0, 356, 0, 376, 235, 0, 0, 1],
            [0.33, -0.07, 0, 0, 0, 0.73, -0.04, -0.02],
            "rational_polynomial",
        ),
        Camera(512, 512, [191, 0, 255, 0, 191, 257, 0, 0, 1], [0.0035, 0.0007, -0.002, 0.0002], "equidistant"),
        Camera(1920, 1080, [1300, 0, 950, 0, 1300, 545, 0, 0, 1]),
        Camera(321, 243, [250, 0, 160, 0, 250, 120, 0, 0, 1]),
    ],
    ids=["plumb_bob", "rational", "fisheye", "1080p", "odd"],
)
def test_each_lens_model_and_image_size_is_tracked(walk, camera):
    poses = walk[1][:4]
    assert_accurate(track_images(render_images(build_room(), poses, camera), camera), poses)


def test_a_static_camera_neither_drifts_nor_creates_keyframes(walk):
    rng = np.random.default_rng(1)
    results = track_images([add_noise(walk[0][0], rng, 4) for _ in range(60)])
    assert format_states(results) == "I" + "R" * 59
    assert not any(result.is_keyframe for result in results[1:])
    assert results[-1].pose == pytest.approx(np.eye(4), abs=1e-4)


@pytest.mark.parametrize(("step_deg", "frame_count"), [((0.6, 3, 0.4), 16), ((0, 0, 8), 46)], ids=["pan", "full roll"])
def test_pure_rotation_yields_no_translation(step_deg, frame_count):
    poses = [build_pose(rotation_deg=i * np.array(step_deg)) for i in range(frame_count)]
    results = track_images(render_images(build_room(), poses))
    assert format_states(results) == "I" + "R" * (frame_count - 1)
    assert compute_relative_errors_deg(results, poses)[0].max() < 0.02
    assert results[-1].pose == pytest.approx(poses[-1], abs=1e-3)


@pytest.mark.parametrize(
    ("panels", "trajectory"),
    [
        (WALL, lambda i: build_pose((0.03 * i, 0, 0), (0, 0.3 * i, 0))),
        (WALL, lambda i: build_pose((0.018 * i, 0.008 * i, 0.03 * i), (0.15 * i, -0.45 * i, 0))),
        (FLOOR, lambda i: build_pose((0, 0, 0.02 * i), (-40, 0, 0))),
        (FLOOR, lambda i: build_pose((0, 0, 0.02 * i), (-40 - 0.5 * i, 0, 0))),
    ],
    ids=["along a wall", "orbiting a point on a wall", "over a floor", "pitching over a floor"],
)
def test_the_planar_ambiguity_is_resolved_to_the_true_motion(panels, trajectory):
    poses = [trajectory(i) for i in range(16)]
    results = track_images(render_images(panels, poses))
    assert format_states(results).endswith("T" * 7)
    assert_accurate([results[0], *(result for result in results if result.state is State.TRACKING)], poses)


@pytest.mark.parametrize(
    "trajectory",
    [
        lambda i: build_pose(),
        lambda i: build_pose((0, 0, 0.015 * i), (0, 0.2 * i, 0)),
        lambda i: scene.compute_walk_pose(i / 30),
    ],
    ids=["static", "forward", "sideways"],
)
def test_the_pose_follows_the_background_when_a_third_of_the_view_moves(trajectory):
    poses = [trajectory(i) for i in range(16)]
    results = track_images(
        render_images(lambda i: [*build_room(), Panel((-0.9 + 0.04 * i, -1.5, 1.5), (0.64, 0, 0), (0, 3, 0))], poses)
    )
    rotation_errors_deg, direction_errors_deg = compute_relative_errors_deg(results, poses)
    assert len(rotation_errors_deg) == 15
    assert rotation_errors_deg.max() < 0.15
    assert direction_errors_deg.max() < 6 if poses[1][:3, 3].any() else "T" not in format_states(results)


def test_tracking_is_robust_to_blur_exposure_steps_and_dropped_frames(walk):
    frame_indices = [0, 1, 2, 3, 7, 8, 9]
    images = [walk[0][i] for i in frame_indices]
    images[2] = cv2.blur(images[2], (9, 3))
    images[3] = images[3] // 4
    images[5] = cv2.convertScaleAbs(images[5], alpha=1.6)
    assert_accurate(track_images(images), [walk[1][i] for i in frame_indices], 0.3, 5)


def test_a_mask_excludes_keypoints_on_the_robot_body(walk, tmp_path):
    images = [np.vstack([image[:200], walk[0][0][200:]]) for image in walk[0][:5]]
    mask = np.full((240, 320), 255, np.uint8)
    mask[96:] = 0
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    results = track_images(images, config=TrackerConfig(mask=str(tmp_path / "mask.png")))
    assert all(result.features.keypoints[:, 1].max() < 200 for result in results)
    assert_accurate(results, walk[1], 0.3, 5)
