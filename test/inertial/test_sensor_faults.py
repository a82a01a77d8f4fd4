"""Injects faults into one of the three sensors of a simulated ground robot. The other two must outvote it."""

from functools import cache

import numpy as np
import pytest
import robot
from estimator_runs import CHI2_999, run_estimator
from robot import CAMERA_FROM_IMU

from xfeat_ros.evaluation.scene import build_pose

FRAME_COUNT = 160
BLACKOUT = range(110, 135)
MAX_ERROR_M = 0.08
MAX_ERROR_RAD = np.radians(2)
# The camera's speed and yaw rate vary smoothly. Its y axis points down, like gravity.
TIMES_S = np.arange(-1.5, FRAME_COUNT / 20 + 1.5, 0.001)
YAWS_RAD = 0.6 * np.sin(1.3 * TIMES_S) + 0.3 * np.sin(0.55 * TIMES_S) ** 2
SPEEDS_M_PER_S = 0.6 + 0.25 * np.sin(1.9 * TIMES_S + 0.3 * TIMES_S**2 / 4)
POSITIONS = np.cumsum(0.001 * SPEEDS_M_PER_S * [np.sin(YAWS_RAD), 0 * YAWS_RAD, np.cos(YAWS_RAD)], axis=1).T


def compute_robot_pose(time_s):
    index = round((time_s - TIMES_S[0]) * 1000)
    cosine, sine = np.cos(YAWS_RAD[index]), np.sin(YAWS_RAD[index])
    x, y, z = POSITIONS[index]
    return np.array([[cosine, 0, sine, x], [0, 1, 0, y], [-sine, 0, cosine, z], [0, 0, 0, 1]])


@cache
def simulate_clean_imu():
    return robot.simulate_imu(compute_robot_pose, FRAME_COUNT, biases=0, sigmas=0)


def simulate_imu(seed=0):
    stamps_ns, readings = simulate_clean_imu()
    noise = robot.IMU_SIGMAS * np.random.default_rng(seed).standard_normal(readings.shape)
    return stamps_ns, readings + robot.BIASES + noise


def simulate_wheels(distance_factor=1.02, yaw_factor=0.98):
    """Return (stamps_ns, poses) at 50 Hz. Each factor is a number, or a function of the time in seconds."""
    stamps_ns = simulate_clean_imu()[0][::4]
    times_s = robot.to_elapsed_s(stamps_ns)
    true_poses = np.array([compute_robot_pose(time_s) for time_s in times_s])
    poses = [true_poses[0]]
    for time_s, step in zip(times_s[1:], np.linalg.solve(true_poses[:-1], true_poses[1:]), strict=True):
        distance, yaw = (factor(time_s) if callable(factor) else factor for factor in (distance_factor, yaw_factor))
        poses.append(poses[-1] @ build_pose(distance * step[:3, 3], (0, yaw * np.degrees(np.arcsin(step[0, 2])), 0)))
    return stamps_ns, np.array(poses)


def inject_imu_fault(name, start_s, rng, imu):
    stamps_ns, readings = imu
    is_faulty = robot.to_elapsed_s(stamps_ns) >= start_s
    if name == "imu_stops":
        return stamps_ns[~is_faulty], readings[~is_faulty]
    if name == "imu_spike":
        readings[is_faulty.argmax(), rng.integers(3, 6)] = 16 * 9.81
    elif name == "imu_zeros":
        readings[is_faulty] = 0
    elif name == "imu_frozen":
        readings[is_faulty] = readings[is_faulty.argmax()]
    elif name == "imu_elevator":
        readings[is_faulty, 3:] -= rng.uniform(0.8, 1.5) * CAMERA_FROM_IMU[1, :3]
    return stamps_ns, readings


def inject_wheel_fault(name, start_s, rng):
    if name == "wheels_slip":
        factor = rng.uniform(2, 3)
        return simulate_wheels(lambda time_s: factor if time_s > start_s else 1)
    stamps_ns, poses = simulate_wheels()
    index = np.searchsorted(robot.to_elapsed_s(stamps_ns), start_s)
    if name == "wheels_reset":
        poses[index:] = np.linalg.solve(poses[index], poses[index:])
    elif name == "wheels_frozen":
        poses[index:] = poses[index]
    return (stamps_ns[:index], poses[:index]) if name == "wheels_stop" else (stamps_ns, poses)


def run_robot(**options):
    return run_estimator(compute_robot_pose, **{"frame_count": FRAME_COUNT, "blackout": BLACKOUT} | options)


def assert_accurate_predictions(run):
    assert run.predictions
    for error, chi2 in run.predictions:
        assert np.linalg.norm(error[:-3]) < MAX_ERROR_M and np.linalg.norm(error[-3:]) < MAX_ERROR_RAD
        assert chi2 < CHI2_999[6] and len(error) == 6


FAULTS = (
    *("imu_stops", "imu_spike", "imu_zeros", "imu_frozen", "imu_elevator"),
    *("wheels_stop", "wheels_reset", "wheels_frozen", "wheels_slip"),
)


@pytest.mark.parametrize("seed", range(2 * len(FAULTS)))
def test_one_random_fault_at_a_random_time_does_not_spoil_a_blackout(seed):
    rng = np.random.default_rng(seed)
    name = FAULTS[seed % len(FAULTS)]
    # Without the camera, an elevator that starts cannot be told from wheels that slip.
    start_s = rng.uniform(3.5, (BLACKOUT.start - 10 if name == "imu_elevator" else BLACKOUT.stop) / 20)
    imu = inject_imu_fault(name, start_s, rng, simulate_imu(seed))
    run = run_robot(imu=imu, wheels=inject_wheel_fault(name, start_s, rng), seed=seed)
    assert_accurate_predictions(run)
    assert len(run.predictions) == len(BLACKOUT) and not run.outvoted_indices
    expected_sensors = set() if name == "imu_spike" else {"IMU" if name.startswith("imu") else "Wheel odometry"}
    assert {problem.partition(":")[0] for problem in run.problems} == expected_sensors


@pytest.mark.parametrize("start_s", [2.85, 2.95, 3.05, 3.15])
@pytest.mark.parametrize("acceleration", [0.5, 2])
def test_the_imu_and_the_wheels_outvote_a_camera_that_follows_a_cart(start_s, acceleration):
    def compute_pose_on_cart(time_s):
        return build_pose((acceleration / 2 * max(0, time_s - start_s) ** 2, 0, 0)) @ compute_robot_pose(time_s)

    options = {"frame_count": 90, "blackout": (), "visual_trajectory": compute_pose_on_cart}
    run = run_robot(imu=simulate_imu(), wheels=simulate_wheels(), **options)
    assert set(run.outvoted_indices) >= set(range(76, 90))
    for _ in range(2):  # The first frames may still have the velocity that the camera gave.
        assert np.linalg.norm(run.predictions.pop(0)[0][:3]) < 0.02
    assert_accurate_predictions(run)


@pytest.mark.parametrize(("distance_factor", "yaw_factor"), [(1.4, 0.7), (0.5, 1.0), (1.0, 2.0)])
def test_large_wheel_factors_are_estimated(distance_factor, yaw_factor):
    run = run_robot(wheels=simulate_wheels(distance_factor, yaw_factor))
    estimate = run.aidings[-1].wheels
    assert estimate.distance_factor * distance_factor == pytest.approx(1, abs=0.02)
    assert estimate.yaw_factor * yaw_factor == pytest.approx(1, abs=0.02)
    assert_accurate_predictions(run)


def test_an_unobserved_yaw_factor_is_not_reported_and_is_in_the_covariance():
    run = run_robot(wheels=simulate_wheels(1.3, 0.7), blackout=range(1, 40), frame_count=40)
    assert run.aidings[-1].to_dict() == {}
    assert all(run.predictions) and run.is_consistent


@pytest.mark.parametrize("offset_s", [-0.8, 0.07, 0.43])
@pytest.mark.parametrize("sensor", ["imu", "wheels"])
def test_a_clock_offset_of_up_to_a_second_is_measured(sensor, offset_s):
    stamps_ns, values = simulate_imu() if sensor == "imu" else simulate_wheels()
    run = run_robot(**{sensor: (stamps_ns + round(1e9 * offset_s), values)})
    assert getattr(run.aidings[BLACKOUT.stop], sensor).clock_offset_s == pytest.approx(offset_s, abs=0.015)
    assert all(run.predictions) and run.is_consistent


def test_a_negated_accelerometer_is_named_and_the_gyroscope_stays_in_use():
    stamps_ns, readings = simulate_imu()
    run = run_robot(imu=(stamps_ns, readings * np.repeat([1, -1], 3)))
    assert "wrong sign" in run.aidings[-1].imu_problem and run.aidings[-1].imu_is_wrong
    assert [len(error) for error, _ in run.predictions] == [3] * len(BLACKOUT)
    assert run.is_consistent


@pytest.mark.parametrize("with_imu", [False, True])
def test_a_mono_scale_recovers_from_wheels_that_slip_at_the_start(with_imu):
    wheels = simulate_wheels(lambda time_s: 1.8 if time_s < 2 else 1, 1)
    run = run_robot(imu=simulate_imu() if with_imu else None, wheels=wheels, units_per_m=0.4, blackout=())
    assert run.scales[-1][0] == pytest.approx(0.4, rel=0.04)
    assert not run.aidings[-1].problems


def test_wheels_that_slip_in_an_elevator_do_not_outvote_the_camera():
    rng = np.random.default_rng(0)
    imu = inject_imu_fault("imu_elevator", 3, rng, simulate_imu())
    run = run_robot(imu=imu, wheels=inject_wheel_fault("wheels_slip", 3.6, rng), blackout=(), frame_count=110)
    assert not run.outvoted_indices and len(run.aidings[-1].problems) == 2


@pytest.mark.parametrize("gain", [0.5, 2])
def test_a_gyroscope_with_the_wrong_range_does_not_outvote_the_camera(gain):
    stamps_ns, readings = simulate_imu()
    run = run_robot(imu=(stamps_ns, readings * np.repeat([gain, 1], 3)), wheels=simulate_wheels(), frame_count=80)
    assert not run.outvoted_indices
    assert {problem.partition(":")[0] for problem in run.problems} == {"IMU"}


def test_an_imu_that_starts_late_gives_a_finite_direction_of_gravity():
    stamps_ns, readings = simulate_imu()
    run = run_robot(imu=(stamps_ns[100:], readings[100:]), frame_count=20)
    norms = [np.linalg.norm(aiding.imu.down) for aiding in run.aidings if aiding.imu]
    assert len(norms) > 5 and norms == pytest.approx([1] * len(norms))
