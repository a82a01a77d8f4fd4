"""Tests IMU preintegration against GTSAM, and its Jacobians against finite differences."""

import numpy as np
import pytest
import robot

from xfeat_ros import Imu
from xfeat_ros.geometry.se3 import to_rotation_vector
from xfeat_ros.inertial import preintegration
from xfeat_ros.inertial.imu import ImuStream, Readings
from xfeat_ros.inertial.preintegration import preintegrate

IMU = Imu(np.eye(4))
SUBSTEP_COUNT = 50  # GTSAM keeps the rotation constant within an integration step, so it needs shorter steps.


def make_random_readings(seed, max_rad_per_s=2.0):
    """Return 60 smooth random IMU readings and random biases (6,)."""
    rng = np.random.default_rng(seed)
    values = rng.uniform(-1, 1, 6) * np.repeat([max_rad_per_s, 10], 3) + np.outer(
        np.linspace(-0.1, 0.1, 60), rng.standard_normal(6)
    )
    return Readings(rng.uniform(0.002, 0.008, 60), values, values[[0, -1]]), 0.05 * rng.standard_normal(6)


def compute_motion_difference(before, after):
    """Return the difference (9,) of two preintegrated motions, `after` minus `before`: rotation, position, velocity."""
    rotation_vector = to_rotation_vector(after.rotation @ before.rotation.T)
    return np.r_[rotation_vector, after.increments - before.increments]


@pytest.mark.parametrize("seed", range(5))
def test_motion_and_covariance_match_gtsam(seed):
    gtsam = pytest.importorskip("gtsam")
    readings, biases = make_random_readings(seed)
    angular_speed = np.linalg.norm(readings.values[:, :3] - biases[:3], axis=1).mean()
    parameters = gtsam.PreintegrationParams(np.zeros(3))
    gyroscope_variance = IMU.gyroscope_noise_density**2 + preintegration.GYROSCOPE_SCALE_NOISE**2 * angular_speed
    parameters.setGyroscopeCovariance(gyroscope_variance * np.eye(3))
    parameters.setAccelerometerCovariance(IMU.accelerometer_noise_density**2 * np.eye(3))
    parameters.setIntegrationCovariance(np.zeros((3, 3)))
    reference = gtsam.PreintegratedImuMeasurements(parameters, gtsam.imuBias.ConstantBias(biases[3:], biases[:3]))
    for step_s, values in zip(
        readings.steps_s.repeat(SUBSTEP_COUNT), readings.values.repeat(SUBSTEP_COUNT, 0), strict=True
    ):
        reference.integrateMeasurement(values[3:], values[:3], step_s / SUBSTEP_COUNT)

    motion = preintegrate(readings, biases, IMU)
    assert motion.rotation == pytest.approx(reference.deltaRij().matrix(), abs=2e-5)
    assert motion.increments[:3] == pytest.approx(reference.deltaPij(), abs=2e-4)
    assert motion.increments[3:] == pytest.approx(reference.deltaVij(), abs=1e-3)
    # The frame of GTSAM's errors depends on its build options, so compare the eigenvalues of each block.
    for axes in (slice(0, 3), slice(3, 6), slice(6, 9)):
        expected = np.linalg.eigvalsh(reference.preintMeasCov()[axes, axes])
        assert np.linalg.eigvalsh(motion.covariance[axes, axes]) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("seed", range(5))
def test_the_bias_jacobian_matches_finite_differences(seed):
    readings, biases = make_random_readings(seed)
    motion = preintegrate(readings, biases, IMU)
    differences = [
        compute_motion_difference(motion, preintegrate(readings, biases + 1e-4 * unit_vector, IMU)) / 1e-4
        for unit_vector in np.eye(6)
    ]
    assert motion.by_biases == pytest.approx(np.transpose(differences), abs=1e-3)


def test_the_clock_offset_jacobian_matches_finite_differences():
    stream = ImuStream(IMU)
    for stamp_ns in range(0, 10**9, 10**6):
        stream.samples.add(stamp_ns, np.sin(np.arange(1, 7) * (0.5 + stamp_ns / 2e9)) * [1, 1, 1, 9, 9, 9])
    motion, shifted_motion = (
        preintegrate(stream.read(2 * 10**8 + shift_ns, 7 * 10**8 + shift_ns)[0], robot.BIASES, IMU)
        for shift_ns in (0, 10**6)
    )
    assert motion.by_clock == pytest.approx(compute_motion_difference(motion, shifted_motion) / 1e-3, abs=0.4, rel=0.05)
    assert abs(motion.by_clock).max() > 5


def test_a_spike_is_within_the_covariance():
    stream = ImuStream(IMU)
    for index in range(100):
        stream.samples.add(index * 5 * 10**6, np.array([0.1, 0, 0, 160 * (index == 50), 0, 9.81]))
    motion = preintegrate(stream.read(2 * 10**8, 3 * 10**8)[0], np.zeros(6), IMU)
    assert motion.increments[3] == pytest.approx(0.8, abs=0.01)
    assert 0.4 < np.sqrt(motion.covariance[6, 6]) < 1.6
