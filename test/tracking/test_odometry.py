"""Tests stereo and RGB-D odometry and the monocular scale, on rendered scenes with ground-truth poses."""

from dataclasses import is_dataclass, replace
from itertools import product
from operator import attrgetter

import cv2
import numpy as np
import pytest
from scenes import (
    PERIOD_NS,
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
from scipy import stats

from xfeat_ros import Camera, InputError, Tracker, TrackerConfig
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.scene import CAMERA, Panel, build_pose, build_room
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.mapping.local_map import MAX_KEYFRAME_COUNT

SENSORS = pytest.mark.parametrize("sensor", ["stereo", "rgbd"])
CAMERAS = pytest.mark.parametrize("camera", [STEREO, CAMERA], ids=["stereo", "rgbd"])
BARREL = Camera(752, 480, [458, 0, 367, 0, 457, 248, 0, 0, 1], [-0.283, 0.074, 2e-4, 2e-5])
FISHEYE = Camera(512, 512, [191, 0, 255, 0, 191, 257, 0, 0, 1], [0.0035, 0.0007, -0.002, 0.0002], "equidistant")


def assert_trajectory_accurate(results, poses, max_error_m=0.003, max_error_deg=0.05):
    position_error_m, rotation_error_deg = compute_max_pose_errors(results, poses)
    assert position_error_m < max_error_m
    assert rotation_error_deg < max_error_deg


def make_blank_frame(frame):
    return {name: 0 * image for name, image in frame.items()}


@SENSORS
def test_a_walk_is_tracked_in_metres(sensor, metric_walks, walk):
    results = track_metric_frames(metric_walks[sensor][1], metric_walks[sensor][0], keyframe_parallax_deg=0.5)
    assert format_states(results) == "I" + "T" * 11
    assert all(result.metric and not result.unit_translation for result in results)
    assert_trajectory_accurate(results, walk[1])


@SENSORS
def test_keypoint_positions_match_ground_truth(sensor, metric_walks, walk):
    camera, frames = metric_walks[sensor]
    results = track_metric_frames(frames[:8], camera, keyframe_parallax_deg=0.5)
    for result, frame in zip(results, metric_walks["rgbd"][1], strict=False):
        has_depth = np.isfinite(result.depths.sigmas)
        points, positions = result.features.keypoints[has_depth], result.depths.positions[has_depth]
        true_depths = frame["depth"][tuple(np.rint(points).astype(int).T[::-1])]
        assert has_depth.sum() > 250
        assert CAMERA.project(positions) == pytest.approx(points, abs=1e-3)
        assert np.mean(abs(positions[:, 2] - true_depths) < 2 * result.depths.sigmas[has_depth]) > 0.85
        assert np.median(abs(positions[:, 2] / true_depths - 1)) < 0.005
        assert len(result.keyframe_depths.sigmas) == len(result.matches)
    disparities = (results[0].features.keypoints - results[0].depths.right_points)[:, 0]
    if sensor == "stereo":
        assert np.nanmedian(disparities * results[0].depths.positions[:, 2]) == pytest.approx(500 * 0.12, rel=1e-3)


@pytest.mark.parametrize(
    ("left", "right", "right_pose"),
    [
        (
            BARREL,
            replace(BARREL, K=[452, 0, 380, 0, 451, 255, 0, 0, 1]),
            build_pose((0.11, 0.003, -0.002), (0.8, -1.5, 0.6)),
        ),
        (FISHEYE, FISHEYE, build_pose((0.15, 0, 0), (2.5, 0.3, 0))),
        (CAMERA, CAMERA, build_pose((0, 0.12, 0))),
        (CAMERA, CAMERA.resize(320, 240), build_pose((0.2, 0, 0))),
        (CAMERA.resize(1280, 960), CAMERA.resize(1280, 960), build_pose((0.1, 0, 0))),
    ],
    ids=["barrel", "fisheye", "vertical baseline", "different sizes", "large"],
)
def test_unrectified_stereo_rigs_are_tracked(walk, left, right, right_pose):
    camera = replace(left, right=right, right_from_left=np.linalg.inv(right_pose))
    results = track_metric_frames(render_metric_frames(build_room(), walk[1][:5], camera), camera)
    assert format_states(results) == "ITTTT"
    assert_trajectory_accurate(results, walk[1], 0.005, 0.1)
    # Mirror the baseline, so that the right camera is on the left.
    mirrored_right_pose = build_pose(-right_pose[:3, 3]) @ build_pose(-right_pose[:3, 3]) @ right_pose
    left_image = render_images(build_room(), [build_pose()], left)[0]
    right_image = render_images(build_room(), [mirrored_right_pose], right)[0]
    with pytest.raises(InputError, match="swapped"):
        track_metric_frames([{"image": left_image, "right": right_image}], camera)


@pytest.mark.parametrize(
    "true_camera",
    [
        replace(
            CAMERA,
            right=replace(CAMERA, K=[500, 0, 320.7, 0, 500, 240.3, 0, 0, 1]),
            right_from_left=build_pose((-0.12, 0, 0)),
        ),
        replace(CAMERA, right=CAMERA, right_from_left=build_pose((-0.12, 0, 0), (0.05, -0.12, 0.08))),
    ],
    ids=["shifted", "rotated"],
)
def test_stereo_calibration_drift_is_corrected_online(true_camera):
    poses = [build_pose((0.04 * i, 0, 0.08 * i - 1), (0, -0.5 * i, 0)) for i in range(20)]
    last = track_metric_frames(render_metric_frames(build_room(), poses, true_camera), STEREO)[-1]
    # Without online calibration, this disparity offset causes a scale error of about 9%.
    assert last.pose[:3, 3] == pytest.approx(poses[-1][:3, 3] - poses[0][:3, 3], abs=0.012)


@pytest.mark.parametrize("mode", ["sparse", "semi_dense"])
def test_points_outside_the_valid_range_of_the_lens_model_are_excluded(walk, mode):
    camera = replace(CAMERA, D=[-0.4])
    frames = render_metric_frames(build_room(), walk[1][:5], camera)
    # The image corners are outside the lens model's valid range. Fill them with texture, so that they have keypoints.
    for frame, pinhole_image in zip(frames, walk[0], strict=False):
        frame["image"] = np.where(frame["depth"][..., None] > 0, frame["image"], pinhole_image)
    results = track_metric_frames(frames, camera, mode=mode, keyframe_parallax_deg=0.3)
    assert np.isnan(results[1].bearings).any()
    assert format_states(results) == "ITTTT"
    assert_trajectory_accurate(results, walk[1], 0.005, 0.1)


def test_a_large_first_step_is_not_attributed_to_a_rolling_shutter():
    poses = [build_pose(), build_pose((1.3, 0, 0.25), (0, -22, 0))]
    assert track_metric_frames(render_metric_frames(build_room(), poses))[1].pose == pytest.approx(poses[1], abs=3e-3)


def test_rolling_shutter_distortion_is_compensated_online():
    def compute_pose(time_s):
        return build_pose((0.2 * time_s, 0, 0), (9 * np.sin(7 * time_s), 14 * np.sin(5 * time_s), 0))

    poses = [compute_pose(i / 30) for i in range(36)]
    frames = render_metric_frames(build_room(), poses)
    pixel_grid = np.mgrid[:480, :640][::-1].reshape(2, 480, 640).transpose(1, 2, 0)
    for i, frame in enumerate(frames):
        rays = CAMERA.unproject(pixel_grid.reshape(-1, 2)).reshape(480, 640, 3)
        row_rotations = [
            poses[i][:3, :3].T @ compute_pose(i / 30 + 0.03 * (row / 480 - 0.5))[:3, :3] for row in range(480)
        ]
        source_pixels = (
            CAMERA.project((rays @ np.swapaxes(row_rotations, 1, 2)).reshape(-1, 3))
            .astype(np.float32)
            .reshape(480, 640, 2)
        )
        frame["image"] = cv2.remap(frame["image"], source_pixels, None, cv2.INTER_LINEAR)
        frame["depth"] = cv2.remap(frame["depth"], source_pixels, None, cv2.INTER_NEAREST)
    results = track_metric_frames(frames)
    assert format_states(results) == "I" + "T" * 35
    # Without the rolling shutter model, the rotation error is twice as large.
    assert np.median(compute_relative_errors_deg(results[-18:], poses)[0]) < 0.12


def test_depth_may_have_invalid_pixels_and_a_different_resolution(metric_walks, walk):
    frames = []
    for frame in metric_walks["rgbd"][1][:5]:
        depth = cv2.resize(frame["depth"], (320, 240), interpolation=cv2.INTER_AREA).astype(np.float64)
        depth[:60] = 0
        depth[60:120, :100] = np.nan
        depth[::7, ::3] = np.inf
        depth[200:, 250:] = -1
        frames.append(frame | {"depth": depth})
    assert_trajectory_accurate(track_metric_frames(frames), walk[1], 0.004, 0.08)


@SENSORS
def test_no_translation_is_reported_until_depth_is_available(sensor, metric_walks, walk):
    camera, frames = metric_walks[sensor]
    results = track_metric_frames(
        [*(make_blank_frame(frame) | {"image": frame["image"]} for frame in frames[:3]), *frames[3:6]], camera
    )
    assert format_states(results) == "IRRRTT"
    assert not results[3].relative_pose[:3, 3].any()
    assert results[5].relative_pose == pytest.approx(np.linalg.inv(walk[1][3]) @ walk[1][5], abs=2e-3)


@pytest.mark.parametrize(
    ("sensor", "corrupt_frame", "expected_message"),
    [
        ("stereo", lambda frame: {"image": frame["right"], "right": frame["image"]}, "swapped"),
        ("stereo", lambda frame: frame | {"right": frame["image"].copy()}, "are the same"),
        ("stereo", lambda frame: frame | {"right": frame["right"][:300]}, "right camera.*640x300"),
        ("stereo", lambda frame: {"image": frame["image"]}, "needs right"),
        ("rgbd", lambda frame: frame | {"depth": (1000 * frame["depth"]).astype(np.uint16)}, "metres as floats"),
        ("rgbd", lambda frame: frame | {"depth": frame["depth"][:360]}, "640x360.*640x480"),
        ("rgbd", lambda frame: frame | {"right": frame["image"]}, "right is for sensor stereo"),
    ],
)
def test_an_invalid_right_or_depth_image_is_rejected_and_leaves_the_state_unchanged(
    metric_walks, sensor, corrupt_frame, expected_message
):
    camera, frames = metric_walks[sensor]
    tracker = Tracker(camera, TrackerConfig(sensor=sensor))
    for stamp_ns in (0, 1):
        with pytest.raises(InputError, match=expected_message):
            tracker.track(stamp_ns=stamp_ns, **corrupt_frame(frames[0]))
    results = [tracker.track(stamp_ns=2 + i, **frames[i]) for i in range(2)]
    assert (format_states(results), results[1].frame_index, results[1].segment) == ("IT", 1, 0)


def test_stereo_needs_a_stereo_camera():
    with pytest.raises(InputError, match="needs a camera with a baseline"):
        Tracker(CAMERA, TrackerConfig(sensor="stereo"))


@SENSORS
def test_a_static_camera_neither_drifts_nor_creates_keyframes(sensor, metric_walks):
    camera, (frame, *_) = metric_walks[sensor]
    rng = np.random.default_rng(1)
    results = track_metric_frames([frame | {"image": add_noise(frame["image"], rng, 4)} for _ in range(30)], camera)
    assert format_states(results) == "I" + "T" * 29
    assert not any(result.is_keyframe for result in results[1:])
    assert_trajectory_accurate(results, [build_pose()] * 30, 0.001, 0.01)


@CAMERAS
@pytest.mark.parametrize(
    "panels",
    [
        [Panel((-5, -4, 2.5), (10, 0, 0), (0, 8, 0))],
        lambda i: [*build_room(), Panel((-0.9 + 0.04 * i, -1.5, 1.5), (0.64, 0, 0), (0, 3, 0))],
    ],
    ids=["a flat wall", "a third of the view moves"],
)
def test_planar_and_dynamic_scenes_are_tracked_accurately(camera, panels):
    poses = [build_pose((0.01 * i, 0, 0.02 * i), (0, 0.3 * i, 0)) for i in range(14)]
    results = track_metric_frames(render_metric_frames(panels, poses, camera), camera)
    assert format_states(results) == "I" + "T" * 13
    assert_trajectory_accurate(results, poses, 0.006, 0.12)


@CAMERAS
def test_relocalisation_against_an_older_keyframe_continues_the_segment(camera):
    # The camera rotates back during the blackout at its earlier angular speed. The rolling shutter model would
    # interpret a pose jump as fast rotation during the readout.
    poses = [build_pose((0.02 * i, 0, 0), (0, 9 * i, 0)) for i in (*range(13), *range(12, 0, -1), 0.5, 1, 1.5)]
    frames = render_metric_frames(build_room(), poses, camera)
    frames[13:25] = map(make_blank_frame, frames[13:25])
    results = track_metric_frames(frames, camera)
    assert format_states(results).startswith("I" + "T" * 12 + "L" * 12)
    assert format_states(results).endswith("TT")
    assert results[-1].segment == 0
    assert_trajectory_accurate(results, poses, 0.008, 0.1)


def test_reset_clears_the_online_calibration(walk):
    tracker = Tracker(CAMERA, TrackerConfig(keyframe_parallax_deg=0.3))
    runs = []
    for _ in range(2):
        runs.append([tracker.track(image, index * PERIOD_NS).pose for index, image in enumerate(walk[0])])
        tracker.reset()
    assert np.array_equal(*runs)


def test_a_new_segment_continues_from_the_last_metric_pose(metric_walks):
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd"))
    frames = metric_walks["rgbd"][1]
    before = [tracker.track(stamp_ns=i, **frames[i]) for i in range(4)][-1]
    tracker.reset()
    after = tracker.track(stamp_ns=5, **frames[9])
    assert (after.state.name, after.segment) == ("INITIALIZING", 1)
    assert np.array_equal(after.pose, before.pose)


def test_the_map_size_is_bounded_on_a_long_trajectory():
    camera = CAMERA.resize(480, 360)
    hall = scene.build_box((-1.2, -1.2, -2), (1.2, 1.2, 25))
    poses = [build_pose((0.2 * np.sin(i / 5), 0, 0.25 * i), (0, 6 * np.sin(i / 4), 0)) for i in range(60)]
    tracker = Tracker(camera, TrackerConfig(sensor="rgbd", max_keypoints=500, keyframe_parallax_deg=2))
    results = []
    landmark_counts = []
    for index, frame in enumerate(render_metric_frames(hall, poses, camera)):
        results.append(tracker.track(stamp_ns=index * PERIOD_NS, **frame))
        landmark_counts.append(len(tracker._mapper.local_map.landmarks))
    assert sum(result.is_keyframe for result in results) > 1.5 * (MAX_KEYFRAME_COUNT + 1)
    assert max(landmark_counts) < 500 * MAX_KEYFRAME_COUNT
    assert_trajectory_accurate(results, poses, 0.04, 0.2)  # The path is 15 m long.


def track_noisy_run(tracker, frames, poses, rng):
    """Reset `tracker`, track `frames` with new noise, and return the chi-square (N - 4,) of frames 4 and later."""
    tracker.reset()
    results = []
    for index, frame in enumerate(frames):
        # On clean renderings the errors are about 0.1 mm, which is below the covariance's intended lower limit.
        noisy_frame = {key: image if key == "depth" else add_noise(image, rng, 12) for key, image in frame.items()}
        results.append(tracker.track(stamp_ns=index * PERIOD_NS, **noisy_frame))
    poses_by_index = {result.frame_index: pose for result, pose in zip(results, poses, strict=False)}
    chi2_values = []
    for result in results[4:]:
        true_pose = np.linalg.solve(poses_by_index[result.keyframe_index], poses_by_index[result.frame_index])
        error = subtract_poses(result.relative_pose, true_pose)
        chi2_values.append(error @ np.linalg.solve(result.covariance, error))
    return np.array(chi2_values)


def test_the_95_percent_bound_passes_a_binomial_test_and_is_not_too_large(metric_walks, walk):
    """Errors within a run are correlated, so each of 48 runs contributes one independent sample: its last frame.

    At most 5 of the 48 may be outside the bound, which is the 95% quantile of Binomial(48, 0.05). A covariance that
    covers exactly 95% of the errors passes with probability 0.97, and one that covers 80% with probability 0.06.
    """
    rng = np.random.default_rng(0)
    runs = []
    for sensor, (camera, frames) in metric_walks.items():
        tracker = Tracker(camera, TrackerConfig(sensor=sensor, keyframe_parallax_deg=0.3))
        for direction, frame_count, _ in product((1, -1), (6, 9, 12), range(4)):
            runs.append(track_noisy_run(tracker, frames[::direction][:frame_count], walk[1][::direction], rng))
    bound = stats.chi2.ppf(0.95, 6)
    max_outlier_count = stats.binom.ppf(0.95, len(runs), 0.05)
    assert sum(chi2_values[-1] >= bound for chi2_values in runs) <= max_outlier_count
    # Check all frames too. Only the 12-frame runs are used, so that every frame index has the same weight.
    full_run_values = np.concatenate([chi2_values for chi2_values in runs if len(chi2_values) == 8])
    assert np.mean(full_run_values >= bound) <= max_outlier_count / len(runs)
    assert np.median(full_run_values) > 0.5


def test_mono_scale_is_constant_as_the_scene_depth_grows():
    poses = [build_pose((0.05 * i - 1, 0, 1.2 - 0.09 * i), (0, 0.4 * i, 0)) for i in range(36)]
    results = track_images(render_images(build_room(), poses))
    scaled_results = [result for result in results if result.state.name == "TRACKING" and not result.unit_translation]
    true_poses = [np.linalg.inv(poses[result.keyframe_index]) @ poses[result.frame_index] for result in scaled_results]
    scales = [
        np.linalg.norm(true_pose[:3, 3]) / np.linalg.norm(result.relative_pose[:3, 3])
        for result, true_pose in zip(scaled_results, true_poses, strict=True)
    ]
    assert len(scaled_results) > 24
    assert np.ptp(scales) < 0.02 * np.mean(scales)
    assert not any(result.metric for result in results)


def test_mono_starts_a_new_segment_when_the_scale_is_lost():
    poses = [build_pose((0.08 * i, 0, 0)) for i in range(10)]
    poses += [build_pose((0.72, 0, 0), (0, 8 * i, 0)) for i in range(1, 14)]
    poses += [poses[-1] @ build_pose((0.06 * i, 0, 0)) for i in range(1, 8)]
    results = track_images(render_images(build_room(), poses))
    assert "L" not in format_states(results)
    assert [results[i].segment for i in (22, -1)] == [0, 1]


def clear_arrays(value):
    """Set `value` to zero in place if it is an array, and recurse into its fields if it is a dataclass."""
    if isinstance(value, np.ndarray):
        value[...] = 0
    elif is_dataclass(value):
        for field_value in vars(value).values():
            clear_arrays(field_value)


@SENSORS
@pytest.mark.parametrize("mode", ["sparse", "semi_dense"])
def test_mutating_a_result_does_not_change_later_results(metric_walks, sensor, mode):
    camera, frames = metric_walks[sensor]
    settings = {"mode": mode, "keyframe_parallax_deg": 0.3}
    tracker = Tracker(camera, TrackerConfig(sensor=sensor, **settings))
    for index, expected in enumerate(track_metric_frames(frames, camera, **settings)):
        result = tracker.track(stamp_ns=index * PERIOD_NS, **frames[index])
        for get_array in map(attrgetter, ("pose", "track_ids", "keyframe_depths.positions")):
            assert np.array_equal(get_array(result), get_array(expected), equal_nan=True)
        clear_arrays(result)


def test_swapped_stereo_images_are_rejected_during_tracking_and_leave_the_state_unchanged(metric_walks):
    camera, frames = metric_walks["stereo"]
    tracker = Tracker(camera, TrackerConfig(sensor="stereo"))
    for index, expected in enumerate(track_metric_frames(frames[:5], camera)):
        for stamp_ns in (0, 1):  # If accepted, two stamps in the past would start a new segment.
            with pytest.raises(InputError, match="swapped"):
                tracker.track(frames[index]["right"], stamp_ns, right=frames[index]["image"])
        result = tracker.track(stamp_ns=index * PERIOD_NS, **frames[index])
        assert np.array_equal(result.pose, expected.pose)
        assert np.array_equal(result.track_ids, expected.track_ids)
        assert result.is_keyframe == expected.is_keyframe
    assert not result.is_keyframe


def test_a_frame_without_a_translation_keeps_the_last_position(metric_walks):
    frames = [frame | {"depth": frame["depth"] * (np.arange(640) < 200)} for frame in metric_walks["rgbd"][1][:5]]
    frames[4]["image"] = frames[4]["image"] * (np.arange(640) > 280)[:, None]  # Mask every point that has a depth.
    results = track_metric_frames(frames)
    assert format_states(results) == "ITTTR"
    assert results[4].keyframe_index < 3
    assert np.array_equal(results[4].pose[:3, 3], results[3].pose[:3, 3])
