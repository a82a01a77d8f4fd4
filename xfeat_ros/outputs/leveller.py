"""Levels the odometry frame by the IMU's estimate of gravity."""

import math

import numpy as np

from xfeat_ros.geometry.levelling import compute_alignment
from xfeat_ros.geometry.se3 import build_transform, from_rotation_vector
from xfeat_ros.tracking.result import Aiding
from xfeat_ros.utils.arrays import Array

UP = np.array([0.0, 0.0, 1.0])
# An estimate with at most this standard deviation always applies. A less certain one applies if it is the best so far,
# unless there are wheels: a wheeled base is more likely to start level than the IMU's extrinsics are to be right.
MAX_DOWN_SIGMA_RAD = math.radians(2.5)
MAX_RATE_RAD_PER_S = math.radians(20)  # of the corrections after the first pose
MAX_BASE_TILT_RAD = math.radians(120)  # A base does not start upside down, but an accelerometer can be negated.


class Leveller:
    """`covariance` (6, 6) is what the error of the levelling adds to that of the base's pose, along odom's axes."""

    def __init__(self) -> None:
        self.covariance = np.zeros((6, 6))
        self._correction = np.eye(3)  # the product of all corrections so far
        self._sigma_rad = math.inf  # of the estimate that was applied last
        self._position: Array | None = None
        self._position_sigma_m = 0.0

    def level_pose(
        self, odom_from_base: Array, base_from_camera: Array, aiding: Aiding, period_s: float, has_base: bool
    ) -> Array:
        """Return `odom_from_base` (4, 4), rotated towards the estimate in `aiding`, or back if the IMU is wrong."""
        rotation = np.eye(3)
        if aiding.imu_is_wrong:
            rotation = self._correction.T
            self._sigma_rad = math.inf
        elif aiding.imu:
            down = odom_from_base[:3, :3] @ base_from_camera[:3, :3] @ aiding.imu.down
            error = compute_alignment(down, -UP)
            error_rad, sigma_rad = math.hypot(*error), aiding.imu.down_sigma_rad
            if has_base and error_rad > MAX_BASE_TILT_RAD:
                return odom_from_base
            if sigma_rad <= MAX_DOWN_SIGMA_RAD or (sigma_rad <= self._sigma_rad and not (has_base and aiding.wheels)):
                is_first = self._position is None
                fraction = 1.0 if is_first else min(1.0, MAX_RATE_RAD_PER_S * abs(period_s) / (error_rad + 1e-12))
                rotation = from_rotation_vector(fraction * error)
                error *= 1 - fraction
                self._sigma_rad = sigma_rad
            self._update_covariance(odom_from_base[:3, 3], error, sigma_rad)
        self._correction = rotation @ self._correction
        return build_transform(rotation @ odom_from_base[:3, :3], odom_from_base[:3, 3])

    def _update_covariance(self, position: Array, remaining_error: Array, sigma_rad: float) -> None:
        """A tilt turns the distance that is travelled meanwhile into an error of the position."""
        if self._position is not None:
            tilt_rad = math.hypot(sigma_rad / math.sqrt(2), *remaining_error)
            self._position_sigma_m += tilt_rad * math.dist(position, self._position)
        self._position = position
        self.covariance = np.diag([0, 0, self._position_sigma_m**2, sigma_rad**2 / 2, sigma_rad**2 / 2, 0])
        self.covariance[3:, 3:] += np.outer(remaining_error, remaining_error)
