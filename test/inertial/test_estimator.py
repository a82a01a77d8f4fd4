"""Tests the estimator with simulated visual poses, and with faults of the IMU and the wheel odometry."""

import math

import numpy as np
import pytest
import robot
from estimator_runs import FRAME_COUNT, run_estimator
from robot import (
    BIASES,
    CAMERA_FROM_IMU,
    compute_constant_velocity_pose,
    compute_oscillating_pose,
    simulate_imu,
    simulate_wheel_odometry,
)

from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.inertial import samples


@pytest.fixture(scope="module")
def imu():
    return simulate_imu(compute_oscillating_pose, FRAME_COUNT)


@pytest.mark.parametrize("seed", range(3))
def test_an_imu_predicts_a_one_second_blackout_and_estimates_biases_and_gravity(seed):
    result = run_estimator(imu=simulate_imu(compute_oscillating_pose, FRAME_COUNT, seed=seed), seed=seed)
    error, _ = result.predictions[-1]
    estimate = result.aidings[-1].imu
    assert np.linalg.norm(error[:3]) < 0.03 and np.linalg.norm(error[3:]) < np.radians(0.2)
    assert result.is_consistent and not result.problems
    assert estimate.gyroscope_bias == pytest.approx(BIASES[:3], abs=0.002)
    assert compute_oscillating_pose(119 / 20)[:3, :3] @ estimate.down == pytest.approx(robot.GRAVITY / 9.81, abs=0.01)


def test_a_long_blackout_reduces_imu_predictions_to_rotation_only():
    result = run_estimator(imu=simulate_imu(compute_oscillating_pose, 400), blackout=range(60, 400), frame_count=400)
    assert [len(result.predictions[index][0]) for index in (20, -1)] == [6, 3]
    assert result.is_consistent


@pytest.mark.parametrize("offset_s", [-0.06, 0.04])
def test_the_clock_offset_is_estimated(imu, offset_s):
    result = run_estimator(imu=(imu[0] + round(1e9 * offset_s), imu[1]))
    assert result.aidings[-1].imu.clock_offset_s == pytest.approx(offset_s, abs=0.002)
    assert all(result.predictions) and result.is_consistent


def test_reordered_and_duplicate_samples_do_not_change_the_state(imu):
    order = np.random.default_rng(0).permutation(np.r_[: len(imu[0]), :100])
    assert np.array_equal(
        *(
            run_estimator(imu=imu_samples).estimator.frame.window.values
            for imu_samples in (imu, (imu[0][order], imu[1][order]))
        )
    )


def inject_nans(stamps_ns, values):
    return stamps_ns, np.where(np.arange(len(values))[:, None] % 7, values, np.nan)


@pytest.mark.parametrize(
    ("corrupt_samples", "expected_problem", "should_predict"),
    [
        (inject_nans, "not finite", True),
        (lambda stamps_ns, values: (stamps_ns[400:], values[400:]), "missing", True),
        (lambda stamps_ns, values: (stamps_ns[:800], values[:800]), "stopped", False),
        (lambda stamps_ns, values: (stamps_ns + 10**18, values), "another clock", False),
        (lambda stamps_ns, values: (stamps_ns, values * np.repeat([1, 1 / 9.81], 3)), "in g", True),
        (lambda stamps_ns, values: (stamps_ns, values * np.repeat([180 / np.pi, 1], 3)), "in degrees", False),
        (lambda stamps_ns, values: (stamps_ns, values * np.repeat([1, 0], 3)), "with gravity", True),
        (
            lambda stamps_ns, values: (stamps_ns, np.c_[values[:, :3].clip(-0.31, 0.31), values[:, 3:]]),
            "saturated",
            None,
        ),
    ],
)
def test_invalid_samples_are_reported_and_predictions_stay_consistent(
    imu, corrupt_samples, expected_problem, should_predict
):
    result = run_estimator(imu=corrupt_samples(*imu))
    assert any(expected_problem in problem for problem in result.problems)
    assert result.is_consistent
    assert should_predict in (None, bool(result.predictions[-1]))


@pytest.mark.parametrize("error_deg", [(90, 0, 0), (0, 180, 0), (0, 0, 30)])
def test_wrong_imu_extrinsics_are_reported_and_disable_prediction(imu, error_deg):
    result = run_estimator(imu=imu, camera_from_imu=build_pose(rotation_deg=error_deg) @ CAMERA_FROM_IMU)
    assert "extrinsics are wrong" in result.aidings[-1].imu_problem
    assert not any(result.predictions)


def test_an_error_of_ten_degrees_in_the_imu_extrinsics_is_estimated(imu):
    result = run_estimator(imu=imu, camera_from_imu=build_pose(rotation_deg=(10, 0, 0)) @ CAMERA_FROM_IMU)
    assert np.degrees(result.aidings[-1].imu.rotation_error_rad) == pytest.approx([-10, 0, 0], abs=0.3)
    assert all(result.predictions) and result.is_consistent


@pytest.mark.parametrize("units_per_m", [0.05, 0.4, 3])
def test_acceleration_makes_the_mono_scale_observable(imu, units_per_m):
    scales = run_estimator(imu=imu, units_per_m=units_per_m).scales
    assert scales[10] is None
    assert scales[-1][0] == pytest.approx(units_per_m, rel=0.03)
    assert all(abs(np.log(scale / units_per_m)) < 3 * sigma for scale, sigma in filter(None, scales))


@pytest.mark.parametrize("seed", range(2))
def test_constant_velocity_leaves_the_mono_scale_unobservable(seed):
    result = run_estimator(
        compute_constant_velocity_pose,
        simulate_imu(compute_constant_velocity_pose, 600, seed=seed),
        units_per_m=0.4,
        blackout=(),
        frame_count=600,
        seed=seed,
    )
    assert not any(result.scales)


def test_the_scale_does_not_drift_at_constant_velocity():
    def compute_settling_pose(time_s):
        return build_pose((0.175 * np.sin(2.5 * time_s) * math.erfc(time_s - 6), 0, 0.3 * time_s))

    scales = run_estimator(
        compute_settling_pose,
        simulate_imu(compute_settling_pose, 1400, rate_hz=100),
        units_per_m=0.4,
        blackout=(),
        frame_count=1400,
    ).scales
    assert scales[-1][0] == pytest.approx(0.4, rel=0.02)
    assert scales[-1][1] > 2 * scales[200][1]


def test_wheel_odometry_provides_scale_at_constant_velocity_and_predicts_a_blackout():
    result = run_estimator(
        compute_constant_velocity_pose,
        wheels=simulate_wheel_odometry(compute_constant_velocity_pose, FRAME_COUNT),
        units_per_m=0.4,
    )
    assert result.scales[30][0] == pytest.approx(0.4, rel=0.03)
    assert np.linalg.norm(result.predictions[-1][0][:3]) < 0.02
    assert result.is_consistent and not result.problems


@pytest.mark.parametrize("with_imu", [False, True])
@pytest.mark.parametrize("reset_index", [60, 165])
def test_a_wheel_odometry_reset_does_not_move_the_camera(imu, with_imu, reset_index):
    stamps_ns, poses = simulate_wheel_odometry(compute_oscillating_pose, FRAME_COUNT)
    poses[reset_index:] = np.linalg.solve(poses[reset_index], poses[reset_index:])
    result = run_estimator(imu=imu if with_imu else None, wheels=(stamps_ns, poses))
    assert "Wheel odometry: its pose has jumped, as after a reset" in result.problems
    assert np.linalg.norm(result.predictions[-1][0][:3]) < 0.03
    assert result.is_consistent


@pytest.mark.parametrize("with_imu", [False, True])
def test_wheel_slip_is_reported_and_rejected(imu, with_imu):
    stamps_ns, poses = simulate_wheel_odometry(compute_oscillating_pose, FRAME_COUNT)
    poses[:, 0, 3] += 0.5 * np.maximum(0, robot.to_elapsed_s(stamps_ns) - 4)
    result = run_estimator(imu=imu if with_imu else None, wheels=(stamps_ns, poses))
    assert "slip" in result.aidings[-1].wheel_problem
    assert all(result.predictions) == any(result.predictions) == with_imu
    assert result.is_consistent


def test_the_sample_buffer_is_bounded_with_and_without_frames():
    sample_buffer = samples.SampleBuffer((6,))
    for stamp_ns in range(0, 2 * samples.MAX_SAMPLE_COUNT * 10**7, 10**7):
        sample_buffer.add(stamp_ns, np.zeros(6))
    assert len(sample_buffer) <= samples.MAX_SAMPLE_COUNT
    sample_buffer.discard_distant_samples(stamp_ns)
    assert len(sample_buffer) == 1 + samples.RETENTION_NS // 10**7
