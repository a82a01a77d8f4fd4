"""Writes the measurements of the IMU, the wheels and the camera into rows of the table of states."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.se3 import to_quaternion
from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    BIASES,
    CAMERA_POSITION,
    CAMERA_ROTATION,
    GYROSCOPE,
    IMU_CLOCK,
    IMU_ROTATION,
    STATE,
    WHEEL_CLOCK,
    WHEELS,
)
from xfeat_ros.inertial.imu import Imu, ImuStream, Readings
from xfeat_ros.inertial.preintegration import preintegrate
from xfeat_ros.inertial.samples import SampleBuffer
from xfeat_ros.inertial.wheels import WheelMotion, WheelStream
from xfeat_ros.utils.arrays import Array, Double2D, Row
from xfeat_ros.utils.jit import kernel

MAX_PERIOD_NS = 2 * 10**9  # States that are further apart have no IMU or wheel factor.
# Lower bounds on the errors, which also keep the problem well conditioned
MIN_IMU_COVARIANCE = np.diag(np.repeat([3e-5, 1e-4, 1e-3], 3) ** 2)  # radians, metres and m/s
MIN_CAMERA_COVARIANCE = np.diag(np.repeat([2e-5, 2e-5], 3) ** 2)  # radians and the map's unit
MIN_WHEEL_COVARIANCE = 1e-4**2 * np.eye(6)
# An error of the calibration repeats at each keyframe, so it adds up faster than the independent errors of the factors.
CORRELATED_KEYFRAME_COUNT = 10
ROTATION_FIRST = np.r_[3:6, 0:3]


class VisualPose(NamedTuple):
    """A tracked frame in the newest keyframe, in the map's unit of length."""

    keyframe_from_body: Array  # (4, 4)
    covariance: Array  # (6, 6)
    has_position: bool
    is_weak: bool  # It comes from few corners, as on a bare surface.
    bias_sigmas: Array  # (6,) the part of the error that may come from the calibration


class Interval(NamedTuple):
    """What the IMU and the wheels measured between two stamps."""

    state: Array  # (1,) of `STATE`, at the second stamp
    readings: Readings | None
    wheel_motion: WheelMotion | None
    imu_problem: str
    wheel_problem: str


class SensorStreams:
    """The samples of an IMU, if there is one, and of the wheels."""

    def __init__(self, imu: Imu | None) -> None:
        self.imu = ImuStream(imu) if imu else None
        self.wheels = WheelStream()

    @property
    def has_wheels(self) -> bool:
        return self.wheels.samples.last_added_ns is not None

    @property
    def buffers(self) -> list[SampleBuffer]:
        return [self.wheels.samples, self.imu.samples] if self.imu else [self.wheels.samples]

    def read_interval(self, start_ns: int, end_ns: int, values: Array, has_gravity: bool) -> Interval:
        """Return the interval between two of the camera's stamps, with the biases and clock offsets in `values`.

        If the stamps are out of order or too far apart, it has the readings at `end_ns`, and no factor.
        """
        table = np.zeros(1, STATE)
        state = table[0]
        state["stamp_ns"] = end_ns
        state["keyframe_id"] = -1
        state["imu_rotation"][3] = state["camera_rotation"][3] = 1
        start_ns = start_ns if 0 < end_ns - start_ns <= MAX_PERIOD_NS else end_ns
        state["period_s"] = (end_ns - start_ns) / 1e9
        readings = wheel_motion = None
        imu_problem = wheel_problem = ""
        if self.imu:
            offset_ns = round(1e9 * values[IMU_CLOCK])
            readings, imu_problem = self.imu.read(start_ns + offset_ns, end_ns + offset_ns)
            if readings and start_ns < end_ns:
                _write_imu_factor(state, readings, values, self.imu.imu)
                state["is_available"][[GYROSCOPE, ACCELEROMETER]] = True, has_gravity
        if self.has_wheels:
            offset_ns = round(1e9 * values[WHEEL_CLOCK])
            wheel_motion, wheel_problem = self.wheels.read(start_ns + offset_ns, end_ns + offset_ns)
            if wheel_motion and start_ns < end_ns:
                state["wheel_motion"] = wheel_motion.motion
                state["wheel_clock_s"] = values[WHEEL_CLOCK]
                state["wheel_jacobian"] = wheel_motion.at_ends[1] - wheel_motion.at_ends[0]
                state["wheel_whitening"] = _compute_whitening(wheel_motion.covariance + MIN_WHEEL_COVARIANCE)
                state["is_available"][WHEELS] = True
        return Interval(table, readings, wheel_motion, imu_problem, wheel_problem)

    def read_again(self, state: Row, values: Array) -> None:
        """Update the IMU's and the wheels' factors of `state` for `values` and later samples, if these cover it."""
        end_ns = int(state["stamp_ns"])
        new_state = self.read_interval(end_ns - round(1e9 * state["period_s"]), end_ns, values, True).state[0]
        for group, prefix in ((GYROSCOPE, "imu_"), (WHEELS, "wheel_")):
            if new_state["is_available"][group]:
                for name in filter(lambda name: name.startswith(prefix), STATE.names or ()):
                    state[name] = new_state[name]


def write_camera_factor(state: Row, visual: VisualPose) -> None:
    write_camera_pose(state, visual.keyframe_from_body)
    covariance = visual.covariance + np.diag(CORRELATED_KEYFRAME_COUNT * visual.bias_sigmas**2)
    state["camera_covariance"] = covariance[ROTATION_FIRST][:, ROTATION_FIRST] + MIN_CAMERA_COVARIANCE
    state["camera_whitening"] = _compute_whitening(state["camera_covariance"].copy())
    state["is_available"][[CAMERA_ROTATION, CAMERA_POSITION]] = True, visual.has_position


def write_camera_pose(state: Row, keyframe_from_body: Array) -> None:
    state["camera_rotation"] = to_quaternion(keyframe_from_body)
    state["camera_position"] = keyframe_from_body[:3, 3]


def _write_imu_factor(state: Row, readings: Readings, values: Array, imu: Imu) -> None:
    motion = preintegrate(readings, values[BIASES:IMU_CLOCK], imu)
    state["imu_lever"] = imu.camera_from_imu[:3, 3]
    state["imu_rotation"] = to_quaternion(motion.rotation)
    state["imu_increments"][3:] = motion.increments
    state["imu_values"] = values[BIASES:IMU_ROTATION]
    state["imu_jacobian"][:, :6] = motion.by_biases
    state["imu_jacobian"][:, 6] = motion.by_clock
    state["imu_whitening"] = _compute_whitening(motion.covariance + MIN_IMU_COVARIANCE)


@kernel
def _compute_whitening(covariance: Double2D) -> Array:
    """Return the inverse (N, N) of the lower Cholesky factor of `covariance` (N, N), by Gram-Schmidt."""
    size = len(covariance)
    whitening = np.zeros((size, size))
    for i in range(size):
        whitening[i, i] = 1.0
        variance = covariance[i, i]
        for j in range(i):
            projection = 0.0
            for k in range(j + 1):
                projection += whitening[j, k] * covariance[k, i]
            variance -= projection**2
            for k in range(j + 1):
                whitening[i, k] -= projection * whitening[j, k]
        for k in range(i + 1):
            whitening[i, k] /= math.sqrt(max(variance, 1e-12 * covariance[i, i]))
    return whitening
