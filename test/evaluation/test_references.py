"""The top view, the comparison with a gyroscope and wheels, and the advice that follows from them."""

import numpy as np
import pytest
import robot

from xfeat_ros import State
from xfeat_ros.evaluation.findings import list_findings
from xfeat_ros.evaluation.log import FrameRecord, RunLog
from xfeat_ros.evaluation.metrics import compute_metrics
from xfeat_ros.evaluation.references import References
from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.evaluation.top_view import build_top_view
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.recording import RecordedImu
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.tracking.reasons import Reason

FRAME_COUNT = 200
STAMPS_NS = np.array(robot.make_frame_stamps(FRAME_COUNT))
SIGMA_DEG = 0.05
BASE_FROM_CAMERA = build_pose((0.2, 0, 0.4), (0, 30, 0)) @ LEVEL_FROM_OPTICAL  # pitched down by 30°
Y_DOWN_FROM_Z_UP = np.linalg.inv(LEVEL_FROM_OPTICAL)


def get_circle_pose(time_s):
    """Return the camera's pose on a robot that drives a level circle of radius 2 m, in `robot`'s world with y down."""
    return Y_DOWN_FROM_Z_UP @ build_pose(rotation_deg=(0, 0, 36 * time_s)) @ build_pose((0, -2, 0)) @ BASE_FROM_CAMERA


def sample_poses(get_pose, sigma_deg=0.0):
    noise = np.random.default_rng(0).normal(0, sigma_deg, (FRAME_COUNT, 3))
    poses = [get_pose(robot.to_elapsed_s(stamp_ns)) for stamp_ns in STAMPS_NS]
    return np.array([true_pose @ build_pose(rotation_deg=error) for true_pose, error in zip(poses, noise, strict=True)])


def build_imu(get_pose):
    return RecordedImu.from_samples(robot.CAMERA_FROM_IMU, *robot.simulate_imu(get_pose, FRAME_COUNT))


def build_log(poses, references, truth=None):
    """Return a metric run in which each frame is the next one's keyframe."""
    log = RunLog(None if truth is None else Trajectory(STAMPS_NS, truth), [], references)
    covariance = np.diag(np.repeat([0.01, np.radians(SIGMA_DEG)], 3) ** 2)
    no_matches = np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0, bool), np.zeros(0, int)
    for index, stamp_ns in enumerate(STAMPS_NS.tolist()):
        state = State.TRACKING if index else State.INITIALIZING
        keyframe_stamp_ns = stamp_ns - robot.PERIOD_NS if index else None
        step = np.linalg.solve(poses[index - 1], poses[index]) if index else None
        frame = stamp_ns, state, 0, True, keyframe_stamp_ns, 9, (64, 48)
        log.add(FrameRecord(*frame, *no_matches, step, np.linalg.solve(poses[0], poses[index]), True, {}, covariance))
    return log


def join_findings(metrics):
    return " ".join(finding.text for finding in list_findings(metrics))


@pytest.mark.parametrize(("source", "tolerance_m"), [("imu", 0.03), ("base", 1e-6), ("wheels", 1e-6), ("none", 0.01)])
def test_the_top_view_of_a_pitched_camera_is_level_and_not_mirrored(source, tolerance_m):
    poses = sample_poses(get_circle_pose)
    references = {
        "imu": lambda: References(imu=build_imu(get_circle_pose)),
        "base": lambda: References(base_from_camera=BASE_FROM_CAMERA),
        "wheels": lambda: References(wheels=Trajectory(STAMPS_NS, LEVEL_FROM_OPTICAL @ poses)),
        "none": References,
    }[source]()
    view = build_top_view(build_log(poses, references).path, references, is_scored=False)
    expected = (LEVEL_FROM_OPTICAL @ poses)[:, :3, 3]
    assert view.estimate == pytest.approx(expected - expected[0], abs=tolerance_m)
    if source == "wheels":
        assert view.wheels == pytest.approx(view.estimate, abs=1e-6)


@pytest.mark.parametrize("world", [np.eye(4), LEVEL_FROM_OPTICAL], ids=["y down", "z up"])
def test_a_vertical_climb_is_height_in_any_ground_truths_frame(world):
    truth = world @ sample_poses(lambda time_s: build_pose((0, -time_s, 0)) @ get_circle_pose(time_s))
    view = build_top_view(build_log(truth, References(), truth).path, References(), is_scored=True)
    assert view.estimate[:, 2] - view.estimate[0, 2] == pytest.approx(robot.to_elapsed_s(STAMPS_NS), abs=1e-6)


def test_rotation_error_is_detected_against_a_biased_gyroscope_and_wheel_odometry():
    truth = sample_poses(robot.compute_oscillating_pose)
    poses = truth.copy()
    poses[100:] = truth[100] @ build_pose(rotation_deg=(0, 5, 0)) @ np.linalg.inv(truth[100]) @ truth[100:]
    log = build_log(poses, References(build_imu(robot.compute_oscillating_pose), Trajectory(STAMPS_NS, truth)))
    differences_deg = log.compare_with_gyroscope().compute_drift()[1]
    assert differences_deg == pytest.approx(np.repeat([0, 5], 100), abs=0.2)
    assert compute_metrics(log)["wheel_comparison"]["final_difference_deg"] == pytest.approx(5)


def test_gap_in_the_imu_samples_adds_no_difference():
    imu = build_imu(robot.compute_oscillating_pose)
    is_kept = abs(robot.to_elapsed_s(imu.stamps_ns) - 5) > 0.5
    imu = RecordedImu(imu.camera_from_imu, imu.stamps_ns[is_kept], imu.values[is_kept])
    differences_deg = (
        build_log(sample_poses(robot.compute_oscillating_pose), References(imu))
        .compare_with_gyroscope()
        .compute_drift()[1]
    )
    assert np.isnan(differences_deg[100])
    assert np.nanmax(differences_deg) < 0.2


@pytest.mark.parametrize(
    ("tracker_sigma_deg", "truth_sigma_deg", "has_imu", "expected"),
    [
        (0, 0.2, True, "the ground truth is the noisier one. 100% of rotations"),
        (0.2, 0, True, "inflate the covariance"),
        (0.2, 0, False, "nothing here shows which"),
    ],
)
def test_exceeded_bound_is_attributed_by_comparison_with_the_gyroscope(
    tracker_sigma_deg, truth_sigma_deg, has_imu, expected
):
    poses = sample_poses(robot.compute_oscillating_pose, tracker_sigma_deg)
    truth = sample_poses(robot.compute_oscillating_pose, truth_sigma_deg)
    text = join_findings(
        compute_metrics(
            build_log(poses, References(build_imu(robot.compute_oscillating_pose) if has_imu else None), truth)
        )
    )
    assert expected in text
    assert ("inflate" in text) == ("inflate" in expected)


def test_translation_error_gives_no_covariance_advice_if_rotations_match_the_gyroscope():
    truth = sample_poses(robot.compute_oscillating_pose)
    poses = sample_poses(robot.compute_oscillating_pose, SIGMA_DEG / 3)
    truth[::2, 0, 3] += 0.1
    text = join_findings(
        compute_metrics(build_log(poses, References(build_imu(robot.compute_oscillating_pose)), truth))
    )
    assert "100% of rotations are within their bound" in text
    assert "inflate" not in text


@pytest.mark.parametrize(
    ("reason", "setting", "default", "changed"),
    [
        (Reason.FEW_FEATURES, "mode", "sparse", "auto"),
        (Reason.FEW_MATCHES, "recovery", "semi_dense", "lighterglue"),
        (Reason.MOVING_OBJECT, "mask", "", "mask.png"),
    ],
)
def test_option_already_in_use_is_not_recommended(reason, setting, default, changed):
    metrics = compute_metrics(build_log(sample_poses(robot.compute_constant_velocity_pose), References())) | {
        "reasons": {reason.value: 100}
    }
    metrics["tracking"]["tracked_share"] = 0.5
    assert f"--{setting}" in join_findings(metrics | {"settings": {setting: default}})
    assert f"--{setting}" not in join_findings(metrics | {"settings": {setting: changed}})
