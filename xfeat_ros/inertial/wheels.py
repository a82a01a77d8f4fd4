"""Wheel odometry, as the camera's motion between two stamps.

A motion (6,) is a chord and a rotation vector. The chord is the translation along the axes halfway through the
rotation, so a constant twist gives a motion that is nearly proportional to time.
"""

import math
from dataclasses import dataclass

import numpy as np

from xfeat_ros.geometry.linear_algebra import Vector, add_scaled, load_translation, load_vector, scale_vector
from xfeat_ros.geometry.quaternions import (
    Quaternion,
    apply_quaternion,
    exp_quaternion,
    invert_quaternion,
    log_quaternion,
    multiply_quaternions,
)
from xfeat_ros.geometry.se3 import to_quaternion
from xfeat_ros.inertial.samples import SampleBuffer
from xfeat_ros.utils.arrays import Array, Bool1D, Double1D, Double2D, Double3D
from xfeat_ros.utils.jit import kernel, subroutine

MAX_GAP_S = 0.5  # between two samples
MAX_EXTRAPOLATION_S = 0.1
VELOCITY_SPAN_S = 0.05  # The velocity at a stamp is the mean over this time before it.
# Errors accumulate as a random walk. These are their sigmas in metres (row 0) and in radians (row 1) after one
# metre, one radian and one second. They include the pitching and rolling that wheels do not measure.
RANDOM_WALK_SIGMAS = np.array([[0.012, 0.01, 0.002], [0.02, 0.02, 0.003]])
# Planar odometry is that of a base on the ground, which does not slip along its own vertical axis.
VERTICAL_SIGMA_FRACTION = 0.1
PLANAR_TOLERANCE = 1e-6  # of the height in metres, and of the tilt in radians
# A step whose velocity differs from its neighbours' by over MAX_SPEED_JUMP + MAX_ACCELERATION * period_s is a reset.
MAX_SPEED_JUMP = 1.0  # m/s and rad/s
MAX_ACCELERATION = 10.0  # m/s² and rad/s²
EXTRAPOLATION_ACCELERATION = 3.0  # m/s² and rad/s²: its standard deviation across a reset or beyond the last sample


@dataclass(frozen=True)
class WheelMotion:
    motion: Array  # (6,)
    covariance: Array  # (6, 6)
    at_ends: Array  # (2, 6) the twists at the two stamps
    up: Array  # (3,) the z axis of the odometry's frame, along the camera's axes


class WheelStream:
    def __init__(self) -> None:
        self.samples = SampleBuffer((4, 4))  # odom from camera; NaN if it was not a rigid transform

    def read(self, start_ns: int, end_ns: int) -> tuple[WheelMotion | None, str]:
        """Return (the motion between two stamps on the wheels' clock or None, the samples' problem if any)."""
        period_s = (end_ns - start_ns) / 1e9
        times_s, poses, problem = self._get_poses(start_ns, end_ns)
        if len(poses) == 1 and not period_s:
            return None, problem
        if len(poses) < 2 or times_s[0] > 0 or times_s[-1] < period_s - MAX_EXTRAPOLATION_S:
            return None, problem or self.samples.describe_gap(end_ns)
        steps, is_reset, max_step_s = _compute_steps(times_s, poses)
        if max_step_s > MAX_GAP_S:
            return None, problem or self.samples.describe_gap(end_ns)
        motion, at_ends, reset_s = _compose_steps(times_s, steps, is_reset, period_s)
        unmeasured_s = reset_s + max(0.0, period_s - times_s[-1])
        magnitudes = math.hypot(*motion[:3].tolist()), math.hypot(*motion[3:].tolist()), period_s
        variances = RANDOM_WALK_SIGMAS**2 @ magnitudes + (EXTRAPOLATION_ACCELERATION * unmeasured_s**2) ** 2
        problem = "its pose has jumped, as after a reset" if reset_s else problem
        covariance = np.diag(variances.repeat(3))
        up = poses[-1, 2, :3]
        if abs(poses[0, 2] - poses[-1, 2]).max() < PLANAR_TOLERANCE:
            slip_variance = RANDOM_WALK_SIGMAS[0, :2] ** 2 @ magnitudes[:2]
            covariance[:3, :3] -= (1 - VERTICAL_SIGMA_FRACTION**2) * slip_variance * up[:, None] * up
        return WheelMotion(motion, covariance, at_ends, up), problem

    def integrate_rates(self, start_ns: int, end_ns: int) -> tuple[Array, Array]:
        """Return (times in seconds after `start_ns` (N,), the twist's integral (N, 6) up to each)."""
        times_s, poses, _ = self._get_poses(start_ns, end_ns)
        if len(poses) < 2:
            return np.empty(0), np.empty((0, 6))
        return times_s[1:], np.cumsum(_compute_steps(times_s, poses)[0], axis=0)

    def _get_poses(self, start_ns: int, end_ns: int) -> tuple[Array, Array, str]:
        times_s, poses = self.samples.get_interval(start_ns, end_ns, round(1e9 * MAX_GAP_S))
        if not len(poses) or (is_usable := np.isfinite(poses[:, 0, 0])).all():
            return times_s, poses, ""
        return times_s[is_usable], poses[is_usable], "samples are not finite rigid transforms"


@subroutine
def compute_motion(rotation: Quaternion, translation: Vector) -> tuple[Vector, Vector]:
    """Return the chord and the rotation vector of a relative pose."""
    rotation_vector = log_quaternion(rotation)
    return apply_quaternion(exp_quaternion(scale_vector(rotation_vector, -0.5)), translation), rotation_vector


@kernel
def _compute_steps(times_s: Double1D, poses: Double3D) -> tuple[Array, Array, float]:
    """Return (the motions (N - 1, 6) between `poses` (N, 4, 4), which are resets (N - 1,), the longest period).

    A reset's motion is that of the median velocity of three neighbouring steps.
    """
    count = len(poses) - 1
    steps, velocities, periods_s = np.empty((count, 6)), np.empty((count, 6)), np.empty(count)
    max_period_s = 0.0
    for i in range(count):
        inverse = invert_quaternion(to_quaternion(poses[i]))
        translation = add_scaled(load_translation(poses[i + 1]), load_translation(poses[i]), -1.0)
        chord, rotation_vector = compute_motion(
            multiply_quaternions(inverse, to_quaternion(poses[i + 1])), apply_quaternion(inverse, translation)
        )
        # Samples that are stamped on arrival come in bursts.
        periods_s[i] = max(times_s[i + 1] - times_s[i], (times_s[count] - times_s[0]) / count)
        max_period_s = max(max_period_s, periods_s[i])
        for k in range(6):
            steps[i, k] = (chord + rotation_vector)[k]
            velocities[i, k] = steps[i, k] / periods_s[i]
    is_reset = np.zeros(count, np.bool_)
    medians = np.empty(6)
    for i in range(count if count >= 3 else 0):
        middle = min(max(i, 1), count - 2)
        for k in range(6):
            before, current, after = velocities[middle - 1, k], velocities[middle, k], velocities[middle + 1, k]
            medians[k] = min(max(current, min(before, after)), max(before, after))
            is_reset[i] |= abs(velocities[i, k] - medians[k]) > MAX_SPEED_JUMP + MAX_ACCELERATION * periods_s[i]
        for k in range(6 * is_reset[i]):
            steps[i, k] = medians[k] * periods_s[i]
    return steps, is_reset, max_period_s


@subroutine
def _compute_overlap(times_s: Array, index: int, start_s: float, end_s: float) -> float:
    """Return the fraction of the step at `index` that lies between `start_s` and `end_s`."""
    overlap_s = min(times_s[index + 1], end_s) - max(times_s[index], start_s)
    return float(max(0.0, overlap_s) / (times_s[index + 1] - times_s[index]))


@kernel
def _compose_steps(times_s: Double1D, steps: Double2D, is_reset: Bool1D, period_s: float) -> tuple[Array, Array, float]:
    """Return (the motion (6,) from time 0 to `period_s`, the twists (2, 6) at both, the time that resets take up)."""
    at_ends = np.zeros((2, 6))
    for end in range(2):
        span_s = min(VELOCITY_SPAN_S, times_s[-1] - times_s[0])
        end_s = min(max(end * period_s, times_s[0] + span_s), times_s[-1])
        for i in range(len(steps)):
            for k in range(6):
                at_ends[end, k] += _compute_overlap(times_s, i, end_s - span_s, end_s) * steps[i, k] / span_s
    rotation = 0.0, 0.0, 0.0, 1.0
    translation = 0.0, 0.0, 0.0
    reset_s = 0.0
    for i in range(len(steps) + 1):
        if i < len(steps):
            step, factor = steps[i], _compute_overlap(times_s, i, 0.0, period_s)
            reset_s += is_reset[i] * factor * (times_s[i + 1] - times_s[i])
        else:
            step, factor = at_ends[1], max(0.0, period_s - max(0.0, times_s[-1]))
        half_rotation = exp_quaternion(scale_vector((step[3], step[4], step[5]), factor / 2))
        rotation = multiply_quaternions(rotation, half_rotation)
        translation = add_scaled(translation, apply_quaternion(rotation, load_vector(step)), factor)
        rotation = multiply_quaternions(rotation, half_rotation)
    chord, rotation_vector = compute_motion(rotation, translation)
    return np.array(chord + rotation_vector), at_ends, reset_s
