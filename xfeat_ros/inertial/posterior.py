"""The estimate of the body at one stamp, relative to the newest keyframe."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xfeat_ros.geometry.covariance import UNKNOWN_VARIANCE
from xfeat_ros.geometry.linear_algebra import load_vector
from xfeat_ros.geometry.se3 import build_cross_matrix, from_rotation_vector
from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    BIASES,
    CAMERA_POSITION,
    CAMERA_ROTATION,
    GYROSCOPE,
    IMU_ROTATION,
    POSITION,
    VELOCITY,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEELS,
    calibrate_wheel_motion,
)
from xfeat_ros.inertial.measurements import Interval
from xfeat_ros.inertial.window import Optimum, StateWindow
from xfeat_ros.utils.arrays import Array

MAX_VELOCITY_SIGMA_M_PER_S = 0.3  # Beyond this, the IMU alone gives no position.
MAX_ROTATION_SIGMA_RAD = 0.5
MAX_POSITION_VARIANCE_M2 = 1e3  # A larger one spans a step that nothing has measured.
GYROSCOPE_RATE_SIGMA_RAD_PER_S = 0.01  # of the vibration in a momentary reading
WHEEL_RATE_SIGMAS = (0.02, 0.05)  # of a momentary twist: in m/s and rad/s, and relative to it


@dataclass(frozen=True)
class Posterior:
    """A small window, whose first state is the keyframe and whose last one is the body at the stamp."""

    window: StateWindow
    optimum: Optimum
    interval: Interval  # that leads up to the stamp

    @cached_property
    def stamp_ns(self) -> int:
        return int(self.window.states["stamp_ns"][-1])

    @cached_property
    def is_used(self) -> list[bool]:
        """For each group of residuals, whether the last state uses it."""
        return list(self.window.states["is_used"][-1].tolist())

    @property
    def is_camera_outvoted(self) -> bool:
        return bool(self.window.states["is_available"][-1, CAMERA_ROTATION]) and not self.is_used[CAMERA_ROTATION]

    @property
    def covariance(self) -> Array:
        return self.optimum.covariance

    @cached_property
    def summary(self) -> StateWindow:
        """The prior of a later state."""
        return self.window.summarise(self.optimum.system)

    @cached_property
    def world_from_body(self) -> Array:
        return self.window.compute_pose(-1)

    @cached_property
    def relative_pose(self) -> tuple[Array, Array]:
        """(keyframe_from_body (4, 4) in metres, its covariance (6, 6) along the keyframe's axes)."""
        window = self.window
        pose = window.compute_pose(-1, 0)
        rotation = window.compute_pose(0)[:3, :3].T
        block = np.zeros((6, 6))
        block[:3, :3] = block[3:, 3:] = rotation
        jacobian = np.zeros((6, len(window.values)))
        jacobian[:, window.get_columns(-1, POSITION, 6)] = block
        block[:3, 3:] = build_cross_matrix(-pose[:3, 3]) @ rotation
        jacobian[:, window.get_columns(0, POSITION, 6)] -= block
        return pose, jacobian @ self.covariance @ jacobian.T

    @cached_property
    def has_rotation(self) -> bool:
        if self.is_used[CAMERA_ROTATION]:
            return True
        is_measured = self.is_used[GYROSCOPE] or self.is_used[WHEELS]
        return is_measured and bool(self.relative_pose[1][3:, 3:].trace() < MAX_ROTATION_SIGMA_RAD**2)

    @property
    def has_position(self) -> bool:
        """True if the step from the previous state is known in metres."""
        return self.is_used[CAMERA_POSITION] or self.is_used[WHEELS] or self.has_imu_position

    @property
    def has_relative_position(self) -> bool:
        """True if the whole translation from the keyframe is known in metres."""
        return self.has_position and bool(self.relative_pose[1][0, 0] < MAX_POSITION_VARIANCE_M2)

    @property
    def has_imu_position(self) -> bool:
        columns = self.window.get_columns(-1, VELOCITY, 3)
        return self.is_used[ACCELEROMETER] and self.compute_sigma(columns) < MAX_VELOCITY_SIGMA_M_PER_S

    @cached_property
    def angular_velocity(self) -> Array | None:
        """The gyroscope's corrected rate (3,) about the body's axes, or None if it is not used."""
        if self.interval.readings is None or not self.is_used[GYROSCOPE]:
            return None
        values = self.window.values
        rate = self.interval.readings.at_ends[1, :3] - values[BIASES : BIASES + 3]
        corrected: Array = from_rotation_vector(values[IMU_ROTATION:WHEEL_CLOCK]) @ rate
        return corrected

    def compute_sigma(self, columns: slice) -> float:
        """Return the square root of the sum of the variances of the parameters `columns`."""
        return math.sqrt(max(0, self.covariance[columns, columns].trace()))

    def compute_twist(self) -> tuple[Array, Array]:
        """Return the twist (6,) along the body's axes, and its covariance (6, 6). An unknown part is zero."""
        values = self.window.values
        twist = np.zeros(6)
        variances = np.full(6, UNKNOWN_VARIANCE)
        if self.interval.wheel_motion and self.is_used[WHEELS]:
            measured = self.interval.wheel_motion.at_ends[1]
            twist = np.ravel(calibrate_wheel_motion(load_vector(measured), load_vector(measured[3:]), values))
            relative_variances = self.covariance.diagonal()[WHEEL_FACTORS:][:2] + WHEEL_RATE_SIGMAS[1] ** 2
            variances = (WHEEL_RATE_SIGMAS[0] ** 2 + relative_variances * (twist**2).reshape(2, 3).sum(1)).repeat(3)
        if self.angular_velocity is not None:
            twist[3:] = self.angular_velocity
            variances[3:] = GYROSCOPE_RATE_SIGMA_RAD_PER_S**2 + self.compute_sigma(slice(BIASES, BIASES + 3)) ** 2
            variances[3:] += self.compute_sigma(slice(IMU_ROTATION, WHEEL_CLOCK)) ** 2 * (twist[3:] @ twist[3:])
        if self.has_imu_position:
            columns = self.window.get_columns(-1, VELOCITY, 3)
            twist[:3] = values[columns] - build_cross_matrix(twist[3:]) @ self.window.states["imu_lever"][-1]
            variances[:3] = self.compute_sigma(columns) ** 2
        return twist, np.diag(variances)
