"""Tests the tracker on rendered adverse conditions, in which a pose may be missing but must not be wrong."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import (
    STEREO,
    add_noise,
    compute_max_pose_errors,
    compute_relative_errors_deg,
    format_states,
    render_images,
    render_metric_frames,
    track_images,
    track_metric_frames,
)

from xfeat_ros import Tracker, TrackerConfig
from xfeat_ros.estimation.correspondences import MOVING
from xfeat_ros.evaluation.scene import CAMERA, Panel, Renderer, build_pose, build_room
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.mapping.online_calibration import LIMITS, OnlineCalibration
from xfeat_ros.outputs.odometry import Odometer
from xfeat_ros.tracking.reasons import Reason

PERIOD_NS = 50_000_000
SMALL_CAMERA = CAMERA.resize(480, 360)
SHORT_BASELINE_CAMERA = replace(SMALL_CAMERA, baseline=0.05)
WALL = Panel((-5, -4, 2), (12, 0, 0), (0, 8, 0))


def compute_chi2(result, poses):
    """Return the squared Mahalanobis distance of `result.relative_pose` from the ground truth in `poses`."""
    error = subtract_poses(
        result.relative_pose, np.linalg.solve(poses[result.keyframe_index], poses[result.frame_index])
    )
    return error @ np.linalg.solve(result.covariance, error)


@pytest.fixture(scope="module")
def cart():
    """Return RGB-D frames of a static camera, whose whole view a passing panel occludes for over half a second."""

    def build_panels(index):
        return [*build_room(), Panel((-2.45 + 0.06 * index, -1, 0.6), (1.9, 0, 0), (0, 2, 0))]

    return render_metric_frames(build_panels, [build_pose()] * 52, SMALL_CAMERA)


def test_a_moving_occluder_does_not_move_a_static_rgbd_camera(cart):
    results = track_metric_frames(cart, SMALL_CAMERA, PERIOD_NS)
    assert format_states(results).endswith("TTT")
    assert format_states(results).count("L") > 10
    assert Reason.MOVING_OBJECT.value in {result.reason for result in results}
    assert results[-1].segment == 0
    assert compute_max_pose_errors(results, [build_pose()] * 52)[0] < 0.01


def test_a_moving_occluder_does_not_rotate_a_static_mono_camera(cart):
    results = track_images([frame["image"] for frame in cart], SMALL_CAMERA, period_ns=PERIOD_NS)
    assert (format_states(results)[-1], results[-1].segment) == ("R", 0)
    assert compute_relative_errors_deg(results, [build_pose()] * 52)[0].max() < 0.1


def test_points_on_a_moving_object_are_excluded_from_the_map():
    def build_panels(index):
        return [*build_room(), Panel((-1.4 + 0.03 * index, -1, 0.6), (1, 0, 0), (0, 2, 0))]

    tracker = Tracker(SMALL_CAMERA, TrackerConfig(sensor="rgbd", keyframe_overlap=0.8))
    moving_counts = []  # For each keyframe, the number of its points on the moving object.
    for index, frame in enumerate(render_metric_frames(build_panels, [build_pose()] * 22, SMALL_CAMERA)):
        result = tracker.track(stamp_ns=index * PERIOD_NS, **frame)
        moving_counts += [np.count_nonzero(result.depths.positions[:, 2] < 1)] * result.is_keyframe
        if sum(moving_counts[:-1]) > 400:
            break
    assert sum(moving_counts[:-1]) > 400  # The newest keyframe is excluded: no frame has been matched against it yet.
    assert np.count_nonzero(tracker.landmarks()[:, 2] < 1) < moving_counts[-1] + sum(moving_counts[:-1]) / 3


def test_an_abrupt_motion_is_tracked_in_the_same_frame():
    poses = [build_pose((0.15 * (i > 3), 0, 0.02 * i), (0, 9 * (i > 3), 0)) for i in range(7)]
    results = track_metric_frames(render_metric_frames(build_room(), poses, SMALL_CAMERA), SMALL_CAMERA, PERIOD_NS)
    assert format_states(results) == "ITTTTTT"
    assert compute_max_pose_errors(results, poses)[0] < 0.005


@pytest.mark.parametrize(("speed", "expected_state"), [(0.05, "T"), (0.6, "L")])
def test_a_weak_match_after_a_gap_is_accepted_only_if_it_agrees_with_the_prediction(speed, expected_state):
    poses = [build_pose((0, 0, speed * i - 2.8)) for i in (0, 1, 2, 3, 3)]
    frames = render_metric_frames(build_room(), poses, SMALL_CAMERA)
    wall_image = render_metric_frames([WALL], [build_pose()], SMALL_CAMERA)[0]["image"]
    rows, columns = np.mgrid[:360, :480]
    is_kept = ((rows // 45) % 2 == 1) & ((columns // 50) % 3 == 1)
    frames[4]["image"] = np.where(is_kept[..., None], frames[4]["image"], wall_image)
    tracker = Tracker(SMALL_CAMERA, TrackerConfig(sensor="rgbd", keyframe_parallax_deg=0.1))
    results = [
        tracker.track(stamp_ns=i * PERIOD_NS, **frame) for i, frame in zip((0, 1, 2, 3, 19), frames, strict=True)
    ]
    assert format_states(results) == "ITTT" + expected_state
    assert results[-1].reason == (Reason.CONTRADICTS_PREDICTION.value if expected_state == "L" else "")


@pytest.fixture(scope="module")
def bare_wall():
    """Return (results, poses) of a moving camera. A textureless surface covers its view, and then uncovers it."""
    poses = [build_pose((0.01 * i, 0, 0.02 * i - 2)) for i in range(34)]
    rng = np.random.default_rng(0)
    frames = render_metric_frames(build_room(), poses, SMALL_CAMERA)
    visible_widths = [480, 400, 320, 240, 170, 110, 70, 45, 30, 15, *[0] * 16, 20, 35, 50, 80, 140, 220, 300, 380]
    for frame, width in zip(frames, visible_widths, strict=True):
        frame["image"][:, width:] = add_noise(np.full((360, 480 - width, 3), 128), rng)
        frame["depth"] += 0.003 * frame["depth"] ** 2 * rng.standard_normal((360, 480), np.float32)
    return track_metric_frames(frames, SMALL_CAMERA, PERIOD_NS), poses


def test_a_narrow_textured_strip_does_not_cause_relocalisation(bare_wall):
    results, poses = bare_wall
    assert (format_states(results)[10:30], format_states(results)[-2:], results[-1].segment) == ("L" * 20, "TT", 0)
    assert compute_max_pose_errors(results, poses)[0] < 0.03
    assert max(compute_chi2(result, poses) for result in results if result.relative_pose is not None) < 22.5


def test_the_twist_stays_within_its_covariance_up_to_a_loss(bare_wall):
    odometer = Odometer()
    twists = [
        message["twist"] for result in bare_wall[0][:10] if (message := odometer.update(result, None, "odom", "eye"))
    ]
    assert len(twists) > 6
    for twist in twists[1:]:
        error = np.subtract([*twist["twist"]["linear"].values()], (0.2, 0, 0.4))
        assert error @ np.linalg.solve(twist["covariance"].reshape(6, 6)[:3, :3], error) < 16.3


def test_a_planar_scene_does_not_bias_the_online_calibration():
    poses = [build_pose((0.1 * i, 0, 0)) for i in range(20)]
    results = track_metric_frames(
        render_metric_frames([WALL], poses, SHORT_BASELINE_CAMERA),
        SHORT_BASELINE_CAMERA,
        PERIOD_NS,
        keyframe_overlap=0.9,
    )
    assert results[-1].pose[0, 3] == pytest.approx(1.9, rel=0.005)
    assert results[-1].calibration.disparity_offset_px == pytest.approx(0, abs=0.02)
    assert results[-1].calibration.disparity_offset_sigma_px > 0.4


def test_mono_covariance_covers_both_planar_solutions_when_approaching_a_wall():
    poses = [build_pose((0.0035 * i, 0, 0.04 * i - 1)) for i in range(14)]
    results = track_images(render_images([WALL], poses), period_ns=PERIOD_NS)[5:]
    assert format_states(results) == "T" * 9
    for result in results:
        true_pose = np.linalg.solve(poses[result.keyframe_index], poses[result.frame_index])
        true_pose[:3, 3] *= np.linalg.norm(result.relative_pose[:3, 3]) / np.linalg.norm(true_pose[:3, 3])
        error = subtract_poses(result.relative_pose, true_pose)
        assert error @ np.linalg.solve(result.covariance, error) < 22.5


def test_rolling_shutter_skew_between_slow_frames_is_not_taken_for_a_moving_object():
    poses = [build_pose((0.02 * index, 0, 0)) for index in range(4)]
    frames = render_metric_frames(build_room(), poses, SMALL_CAMERA)
    for image in frames[2].values():  # A sudden pan during the readout displaces the first rows.
        image[:100] = np.roll(image[:100], 10, axis=1)
    tracker = Tracker(SMALL_CAMERA, TrackerConfig(sensor="rgbd"))
    results = []
    for index, frame in enumerate(frames):
        results.append(tracker.track(stamp_ns=index * 300_000_000, **frame))
        keyframes = tracker._mapper.local_map.keyframes
        assert keyframes
        assert all(MOVING not in keyframe.keypoints["static_count"] for keyframe in keyframes)
    assert format_states(results) == "ITTT"


def test_the_online_calibration_stays_within_physical_bounds():
    calibration = OnlineCalibration.create_prior().fuse(np.array([1.0, -16.0, 0.5]), np.eye(3))
    assert calibration.parameters.tolist() == [1.0, -LIMITS[1], LIMITS[2]]


def test_projector_dots_provide_depth_while_weak_texture_provides_motion():
    rng = np.random.default_rng(0)
    camera = replace(CAMERA, baseline=0.048)
    poses = [build_pose((0.03 * i, 0, 0)) for i in range(14)]
    dots = 600 * cv2.GaussianBlur(np.float32(rng.random((480, 652)) < 0.01), (0, 0), 1.1)
    frames = [
        {
            key: add_noise(90 + 0.2 * frame[key] + dots[:, shift_px : shift_px + 640, None], rng, 1.5)
            for key, shift_px in (("image", 0), ("right", 12))
        }
        for frame in render_metric_frames([WALL], poses, camera)
    ]
    results = track_metric_frames(frames, camera, PERIOD_NS)
    assert format_states(results) == "I" + "T" * 13
    assert results[-1].pose[:3, 3] == pytest.approx((0.39, 0, 0), abs=0.025)
    assert np.nanmedian(results[0].depths.positions[:, 2]) == pytest.approx(2, rel=0.01)


@pytest.fixture(scope="module")
def drive():
    """Return (poses, {sensor: (camera, frames)}) of one trajectory, for stereo and for RGB-D."""
    poses = [build_pose((0.04 * i - 0.5, 0, 0.03 * i), (0, -0.7 * i, 0)) for i in range(25)]
    camera = STEREO.resize(480, 360)
    stereo_frames = render_metric_frames(build_room(), poses, camera)
    renderer = Renderer(SMALL_CAMERA)
    rgbd_frames = [
        {"image": frame["image"], "depth": renderer.render_depth(build_room(), pose)}
        for frame, pose in zip(stereo_frames, poses, strict=True)
    ]
    return poses, {"stereo": (camera, stereo_frames), "rgbd": (SMALL_CAMERA, rgbd_frames)}


def test_unsynchronised_stereo_pairs_are_reported_and_do_not_bias_the_estimate(drive):
    poses = drive[0]
    camera, frames = drive[1]["stereo"]
    frames = [frame | {"right": frames[i + (6 <= i < 16)]["right"]} for i, frame in enumerate(frames)]
    results = track_metric_frames(frames, camera, PERIOD_NS, keyframe_parallax_deg=0.3)
    assert format_states(results) == "I" + "T" * 24
    assert ["out of step" in results[i].depth_problem for i in (5, 15, 24)] == [False, True, False]
    assert compute_max_pose_errors(results, poses)[0] < 0.01
    assert abs(results[-1].calibration.disparity_slope_px) < 0.15


def test_rejected_depth_images_are_not_published_on_the_following_frames(drive):
    camera, true_frames = drive[1]["rgbd"]
    frames = [frame | {"depth": 1.5 * frame["depth"]} if 3 <= i < 15 else frame for i, frame in enumerate(true_frames)]
    results = track_metric_frames(frames, camera, PERIOD_NS, keyframe_parallax_deg=1)
    assert format_states(results) == "I" + "T" * 24
    rejected = [result for result in results[:15] if "contradict the map" in result.depth_problem]
    assert rejected[0].is_keyframe
    assert sum(not result.is_keyframe for result in rejected) >= 3
    for result in rejected:
        columns, rows = result.features.keypoints.round().astype(int).T
        ratios = result.depths.positions[:, 2] / true_frames[result.frame_index]["depth"][rows, columns]
        assert np.isfinite(ratios).sum() > 100
        assert np.nanquantile(ratios, [0.1, 0.9]) == pytest.approx(1, abs=0.05)

    # Depth images that agree with the map are published again, also at keypoints without a match.
    assert results[-1].depth_problem == ""
    assert np.isfinite(results[-1].depths.sigmas).sum() > results[-1].num_inliers


@pytest.mark.parametrize("sensor", ["stereo", "rgbd"])
@pytest.mark.parametrize("problem", ["did not come", "gives no depths"])
def test_frames_without_depth_are_still_tracked(drive, sensor, problem):
    poses = drive[0]
    camera, frames = drive[1][sensor]
    secondary_key = "right" if sensor == "stereo" else "depth"
    dropout = {secondary_key: None if problem == "did not come" else 0 * frames[0][secondary_key]}
    frames = [frame | dropout if 3 <= i < 23 else frame for i, frame in enumerate(frames)]
    results = track_metric_frames(frames, camera, PERIOD_NS, keyframe_parallax_deg=1)
    assert format_states(results) == "I" + "T" * 24
    assert [problem in result.depth_problem for result in results] == [3 <= i < 23 for i in range(25)]
    assert compute_max_pose_errors(results, poses)[0] < 0.01


def test_each_loss_and_restart_reports_its_reason(walk):
    tracker = Tracker(None)
    first_image = walk[0][0]
    stamps_ns = iter([*range(10**10, 10**10 + 8 * PERIOD_NS, PERIOD_NS), 0, PERIOD_NS])

    def track_and_get_reason(image):
        result = tracker.track(image, next(stamps_ns))
        assert result.reason == (result.reason_code.value if result.reason_code else "")
        return result.reason_code

    reasons = [track_and_get_reason(first_image)]
    tracker.camera = CAMERA
    reasons += [
        track_and_get_reason(first_image),
        track_and_get_reason(first_image),
        track_and_get_reason(0 * first_image),
    ]
    tracker.reset()
    reasons += [track_and_get_reason(first_image), *(track_and_get_reason(first_image[::2, ::2]) for _ in range(5))]
    expected_names = [
        "NO_CALIBRATION",
        "NEW_CALIBRATION",
        "NO_PARALLAX",
        "BLANK",
        "RESET",
        "NEW_IMAGE_SIZE",
        "STAMPS_JUMPED_BACK",
    ]
    assert reasons[:6] + reasons[9:] == [Reason[name] for name in expected_names]
