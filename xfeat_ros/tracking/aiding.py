"""Describes the estimator's state for a frame's result: the sensors' problems and their calibration."""

import math

import numpy as np

from xfeat_ros.geometry.se3 import build_cross_matrix, from_quaternion
from xfeat_ros.inertial.estimator import Estimator
from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    BIASES,
    GRAVITY,
    GYROSCOPE,
    IMU_CLOCK,
    IMU_ROTATION,
    ROTATION,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEELS,
    compute_gravity,
)
from xfeat_ros.inertial.imu import Imu
from xfeat_ros.inertial.measurements import SensorStreams
from xfeat_ros.inertial.posterior import Posterior
from xfeat_ros.inertial.window import INITIAL_SIGMAS
from xfeat_ros.tracking.result import Aiding, ImuEstimate, PredictedState, WheelEstimate

OBSERVED_SIGMA_FRACTION = 0.3  # A value is reported once its standard deviation is this fraction of the initial one.
REJECTION_PROBLEMS = {
    GYROSCOPE: "its rotation is inconsistent with the other sensors': check its extrinsics, clock and noise densities",
    ACCELEROMETER: "its acceleration is inconsistent with the other sensors', as in an elevator or on a vehicle",
    WHEELS: "its motion is inconsistent with the other sensors': the wheels slip, or the extrinsics are wrong",
}


def build_aiding(estimator: Estimator, streams: SensorStreams, prediction: PredictedState | None) -> Aiding:
    """Return `TrackResult.aiding` for the estimator's latest frame."""
    frame, diagnoses = estimator.frame, estimator.monitor.diagnoses
    interval = frame.interval
    is_used = np.array(frame.is_used)
    is_rejected = ~estimator.monitor.is_trusted & ~is_used | (interval.state["is_available"][0] > is_used)
    problems = {group: REJECTION_PROBLEMS[group] if is_rejected[group] else "" for group in REJECTION_PROBLEMS}
    imu_problem = diagnoses.get(GYROSCOPE) or diagnoses.get(ACCELEROMETER) or interval.imu_problem
    imu_problem = imu_problem or estimator.gravity_problem or problems[GYROSCOPE] or problems[ACCELEROMETER]
    is_imu_wrong = GYROSCOPE in diagnoses or ACCELEROMETER in diagnoses
    imu = None
    if streams.imu and frame.window.values[GRAVITY + 2] and not (is_imu_wrong or is_rejected[GYROSCOPE]):
        imu = _build_imu_estimate(frame, streams.imu.imu)
    wheels = None
    if streams.has_wheels:
        wheels = WheelEstimate(
            *(_get_observed(frame, index) for index in (WHEEL_FACTORS, WHEEL_FACTORS + 1, WHEEL_CLOCK))
        )
    return Aiding(imu_problem, interval.wheel_problem or problems[WHEELS], is_imu_wrong, imu, wheels, prediction)


def _build_imu_estimate(frame: Posterior, imu: Imu) -> ImuEstimate:
    values = frame.window.values
    gravity = np.array(compute_gravity(frame.window.world_from_gravity, values))
    magnitude = math.hypot(*gravity)
    cross_matrix = build_cross_matrix(gravity / magnitude)
    jacobian = np.zeros((3, len(values)))  # of the tilt of gravity relative to the body
    jacobian[:, GRAVITY : GRAVITY + 2] = from_quaternion(*frame.window.world_from_gravity.tolist())[:, :2]
    jacobian[:, frame.window.get_columns(-1, ROTATION, 3)] = cross_matrix @ cross_matrix
    gyroscope_bias, accelerometer_bias = values[BIASES:IMU_CLOCK].reshape(2, 3) @ imu.camera_from_imu[:3, :3]
    return ImuEstimate(
        gravity @ frame.world_from_body[:3, :3] / magnitude,
        math.sqrt(max(0, (jacobian @ frame.covariance @ jacobian.T).trace())),
        gyroscope_bias,
        accelerometer_bias,
        float(values[IMU_CLOCK]),
        tuple(_get_observed(frame, IMU_ROTATION + axis) for axis in range(3)),
    )


def _get_observed(frame: Posterior, index: int) -> float | None:
    """Return the shared value at `index`, or None unless the motion has made it observable."""
    is_observed = frame.covariance[index, index] < (OBSERVED_SIGMA_FRACTION * INITIAL_SIGMAS[index]) ** 2
    return float(frame.window.values[index]) if is_observed else None
