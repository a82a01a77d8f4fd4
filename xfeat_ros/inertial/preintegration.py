"""IMU preintegration between two stamps (Forster et al., 2017), with midpoint steps."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.geometry.linear_algebra import (
    add_scaled,
    compute_norm,
    cross,
    load_matrix,
    load_vector,
    multiply_vector,
    rotate_in_place,
    scale_vector,
)
from xfeat_ros.inertial.imu import Imu, Readings
from xfeat_ros.utils.arrays import Array, Double1D, Double2D, Double3D
from xfeat_ros.utils.jit import kernel

GYROSCOPE_SCALE_NOISE = 0.005  # rad per √rad of rotation: errors of its scale factor and its extrinsics
DEPARTURE_SIGMA_FACTOR = 2.0  # Resampling spreads a spike over two steps, each departing by a quarter of its height.
MAX_PERIOD_S = 0.021  # A longer step is a gap in the samples, in which the readings may change at these rates:
GAP_ANGULAR_ACCELERATION_RAD_PER_S2 = 3.0
GAP_JERK_M_PER_S3 = 20.0


@dataclass(frozen=True)
class Preintegration:
    """The IMU's motion without gravity, in its frame at the start.

    Errors are in the order rotation, position, velocity, all along that frame's axes.
    """

    rotation: Array  # (3, 3)
    increments: Array  # (6,) of the position and of the velocity
    covariance: Array  # (9, 9)
    by_biases: Array  # (9, 6) the Jacobian with respect to the gyroscope's and the accelerometer's bias
    by_clock: Array  # (9,) the Jacobian with respect to a shift of both ends in time


def preintegrate(readings: Readings, biases: Array, imu: Imu) -> Preintegration:
    """Return the motion that `readings` measure, after subtracting `biases` (6,)."""
    steps_s = readings.steps_s
    densities = imu.gyroscope_noise_density, imu.accelerometer_noise_density
    rotation, midpoint_rotations, increments, totals = _integrate_motion(steps_s, values := readings.values - biases)
    covariance, by_biases = _propagate_errors(steps_s, values, midpoint_rotations, increments, totals, *densities)
    period_s = float(steps_s.sum())
    by_clock = _compute_clock_jacobian(period_s, rotation, totals, readings.at_ends - biases)
    return Preintegration(rotation, totals.ravel(), covariance, by_biases, by_clock)


@kernel
def _integrate_motion(steps_s: Double1D, values: Double2D) -> tuple[Array, Array, Array, Array]:
    """Return (final rotation (3, 3), midpoint rotations (N, 3, 3), increments (N, 2, 3), their sum (2, 3)).

    The increments are each step's contributions to the final position and velocity.
    """
    rotation = np.eye(3)
    midpoint_rotations = np.empty((len(steps_s), 3, 3))
    increments = np.empty((len(steps_s), 2, 3))
    totals = np.zeros((2, 3))
    remaining_s = steps_s.sum()
    for i, step_s in enumerate(steps_s):
        half_rotation = scale_vector(multiply_vector(load_matrix(rotation), load_vector(values[i])), step_s / 2)
        rotate_in_place(rotation, half_rotation)
        force = multiply_vector(load_matrix(rotation), (values[i, 3], values[i, 4], values[i, 5]))
        for j in range(3):
            midpoint_rotations[i, j, 0], midpoint_rotations[i, j, 1], midpoint_rotations[i, j, 2] = load_vector(
                rotation[j]
            )
            increments[i, 0, j] = force[j] * step_s * (remaining_s - step_s / 2)
            increments[i, 1, j] = force[j] * step_s
            totals[0, j] += increments[i, 0, j]
            totals[1, j] += increments[i, 1, j]
        rotate_in_place(rotation, half_rotation)
        remaining_s -= step_s
    return rotation, midpoint_rotations, increments, totals


@kernel
def _propagate_errors(
    steps_s: Double1D,
    values: Double2D,
    midpoint_rotations: Double3D,
    increments: Double3D,
    totals: Double2D,
    gyroscope_density: float,
    accelerometer_density: float,
) -> tuple[Array, Array]:
    """Return the covariance (9, 9) and the bias Jacobian (9, 6). A gyroscope error rotates all later increments."""
    covariance = np.zeros((9, 9))
    by_biases = np.zeros((9, 6))
    jacobian_column = np.empty(9)
    position = load_vector(totals[0])
    velocity = load_vector(totals[1])
    remaining_s = steps_s.sum()
    for i, step_s in enumerate(steps_s):
        position = add_scaled(position, load_vector(increments[i, 0]), -0.5)
        velocity = add_scaled(velocity, load_vector(increments[i, 1]), -0.5)
        gap_s3 = max(0.0, step_s - MAX_PERIOD_S) ** 2 * step_s
        for k in range(6):
            axis = midpoint_rotations[i, 0, k % 3], midpoint_rotations[i, 1, k % 3], midpoint_rotations[i, 2, k % 3]
            if k < 3:
                blocks = axis, cross(axis, position), cross(axis, velocity)
                density = (
                    gyroscope_density**2
                    + GYROSCOPE_SCALE_NOISE**2 * compute_norm(load_vector(values[i]))
                    + GAP_ANGULAR_ACCELERATION_RAD_PER_S2**2 * gap_s3
                )
            else:
                blocks = (0.0, 0.0, 0.0), scale_vector(axis, remaining_s - step_s / 2), axis
                density = accelerometer_density**2 + GAP_JERK_M_PER_S3**2 * gap_s3
            # A reading that departs from its neighbours is vibration or a spike, which the samples do not resolve.
            departure = values[i, k] - (values[max(i - 1, 0), k] + values[min(i + 1, len(values) - 1), k]) / 2
            density += (DEPARTURE_SIGMA_FACTOR * departure) ** 2 * step_s
            for j in range(9):
                jacobian_column[j] = blocks[j // 3][j % 3]
                by_biases[j, k] -= jacobian_column[j] * step_s
            for j in range(9):
                for other in range(9):
                    covariance[j, other] += jacobian_column[j] * jacobian_column[other] * density * step_s
        position = add_scaled(position, load_vector(increments[i, 0]), -0.5)
        velocity = add_scaled(velocity, load_vector(increments[i, 1]), -0.5)
        remaining_s -= step_s
    return covariance, by_biases


@kernel
def _compute_clock_jacobian(period_s: float, rotation: Double2D, totals: Double2D, at_ends: Double2D) -> Array:
    """Return `Preintegration.by_clock` (9,)."""
    vectors = at_ends.reshape(4, 3)
    position = load_vector(totals[0])
    velocity = load_vector(totals[1])
    rate = load_vector(vectors[0])
    force = load_vector(vectors[1])
    end_rate = multiply_vector(load_matrix(rotation), load_vector(vectors[2]))
    end_force = multiply_vector(load_matrix(rotation), load_vector(vectors[3]))
    return np.array(
        add_scaled(end_rate, rate, -1.0)
        + add_scaled(add_scaled(velocity, force, -period_s), cross(rate, position), -1.0)
        + add_scaled(add_scaled(end_force, force, -1.0), cross(rate, velocity), -1.0)
    )
