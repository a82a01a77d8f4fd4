"""Finds why a sensor disagrees with the camera, from their recent motion: its clock, its unit or its extrinsics."""

import math
from collections import deque

import numpy as np

from xfeat_ros.geometry.se3 import compute_rotation_angle, to_rotation_vector
from xfeat_ros.inertial.imu import ImuStream
from xfeat_ros.inertial.wheels import WheelStream
from xfeat_ros.utils.arrays import Array, compute_upper_median

HISTORY_LENGTH = 100
SAMPLE_PERIOD_NS = 45_000_000  # at least, between two poses of the history
MAX_STEP_NS = 250_000_000
CLOCK_OFFSETS_S = np.linspace(-1, 1, 101)  # that are searched
MAX_UNEXPLAINED_FRACTION = 0.1  # of the variance of the camera's motion, at the best offset
MIN_RATE_SIGMA = 0.05  # in rad/s and in the map's unit per second. Steadier motion shows no offset.
SPAN_STEPS = 6  # over which the angular velocity changes
MIN_CHANGE_RAD_PER_S = 0.1
MIN_CHANGE_COUNT = 5
MAX_RELATIVE_ERROR = 0.3  # the median error of a change, relative to its magnitude. Less is estimated as extrinsics.
MAX_CORRECTED_ERROR_RATIO = 0.4  # the error after a correction, over that before


class MotionHistory:
    """The camera's latest poses in one map."""

    def __init__(self) -> None:
        self._stamps_ns: deque[int] = deque(maxlen=HISTORY_LENGTH)
        self._poses: deque[Array] = deque(maxlen=HISTORY_LENGTH)

    def add_pose(self, stamp_ns: int, map_from_body: Array) -> None:
        if not self._stamps_ns or not 0 <= stamp_ns - self._stamps_ns[-1] < SAMPLE_PERIOD_NS:
            self._stamps_ns.append(stamp_ns)
            self._poses.append(map_from_body)

    def find_clock_offset(self, stream: ImuStream | WheelStream, offset_s: float) -> float | None:
        """Return the offset of the stream's clock that explains the motion much better than `offset_s`, or None."""
        spans_s, camera_rates = self._compute_rates(-CLOCK_OFFSETS_S[-1])
        if len(spans_s) < MIN_CHANGE_COUNT:
            return None
        sensor_rates = self._compute_sensor_rates(stream, spans_s, np.append(CLOCK_OFFSETS_S, offset_s))
        # Each vector, linear or angular, has its own bias and its own gain.
        sensor = (sensor_rates - sensor_rates.mean(axis=1, keepdims=True)).reshape(*sensor_rates.shape[:2], -1, 3)
        camera = (camera_rates - camera_rates.mean(axis=0)).reshape(len(spans_s), 2, 3)[:, -sensor.shape[2] :]
        products = np.maximum(0, np.einsum("onvk,nvk->ov", sensor, camera))
        explained = (products**2 / (np.einsum("onvk,onvk->ov", sensor, sensor) + 1e-12)).sum(axis=1)
        if (total := float((camera**2).sum())) < len(spans_s) * MIN_RATE_SIGMA**2:
            return None
        unexplained = 1 - explained / total
        best_index = int(unexplained[:-1].argmin())
        is_better = unexplained[best_index] < min(MAX_UNEXPLAINED_FRACTION, MAX_CORRECTED_ERROR_RATIO * unexplained[-1])
        return float(CLOCK_OFFSETS_S[best_index]) if is_better else None

    def diagnose_gyroscope(self, stream: ImuStream, offset_s: float) -> str | None:
        """Return why the gyroscope disagrees, "" if it agrees, or None if the motion does not show either.

        It compares changes of the angular velocity, which are free of the bias.
        """
        spans_s, camera_rates = self._compute_rates(0)
        if len(spans_s) <= SPAN_STEPS:
            return None
        rates = np.array([camera_rates[:, 3:], self._compute_sensor_rates(stream, spans_s, np.array([offset_s]))[0]])
        changes = rates[:, SPAN_STEPS:] - rates[:, :-SPAN_STEPS]
        changes = changes[:, np.linalg.norm(changes[0], axis=1) > MIN_CHANGE_RAD_PER_S]
        return _diagnose_mismatch(*changes) if changes.shape[1] >= MIN_CHANGE_COUNT else None

    def _compute_rates(self, end_s: float) -> tuple[Array, Array]:
        """Return the steps up to `end_s` as (spans (N, 2) in seconds after the latest pose, twists (N, 6))."""
        if len(self._poses) < 2:
            return np.empty((0, 2)), np.empty((0, 6))
        times_s = np.array([stamp_ns - self._stamps_ns[-1] for stamp_ns in self._stamps_ns], float) / 1e9
        periods_s = np.diff(times_s)
        indices = np.flatnonzero((periods_s > 0) & (periods_s < MAX_STEP_NS / 1e9) & (times_s[1:] <= end_s))
        poses = np.array(self._poses)
        steps = np.linalg.solve(poses[indices], poses[indices + 1])
        motions = np.c_[steps[:, :3, 3], np.reshape([to_rotation_vector(step) for step in steps], (-1, 3))]
        return np.c_[times_s[indices], times_s[indices + 1]], motions / periods_s[indices, None]

    def _compute_sensor_rates(self, stream: ImuStream | WheelStream, spans_s: Array, offsets_s: Array) -> Array:
        """Return the stream's mean rates (O, N, 3 or 6) over `spans_s` (N, 2), shifted by each of `offsets_s` (O,)."""
        start_s = spans_s.min() + offsets_s.min() - MAX_STEP_NS / 1e9
        end_s = spans_s.max() + offsets_s.max()
        times_s, integrals = stream.integrate_rates(*(self._stamps_ns[-1] + round(1e9 * t) for t in (start_s, end_s)))
        if not len(times_s):
            return np.zeros((len(offsets_s), len(spans_s), integrals.shape[1]))
        shifted_s = spans_s + offsets_s[:, None, None] - start_s
        at_ends = np.stack([np.interp(shifted_s, times_s, column) for column in integrals.T], axis=-1)
        rates: Array = (at_ends[:, :, 1] - at_ends[:, :, 0]) / np.diff(spans_s)
        return rates


def _diagnose_mismatch(camera_changes: Array, gyroscope_changes: Array) -> str | None:
    """Return why the changes (N, 3) differ, "" if they agree, or None if the cause is another."""

    def compute_relative_error(changes: Array) -> float:
        squared_errors = ((changes - camera_changes) ** 2).sum(axis=1) / (camera_changes**2).sum(axis=1)
        return math.sqrt(compute_upper_median(squared_errors))

    if (uncorrected_error := compute_relative_error(gyroscope_changes)) < MAX_RELATIVE_ERROR:
        return ""
    if uncorrected_error > 10 and compute_relative_error(np.radians(gyroscope_changes)) < 1:
        return "angular_velocity is in degrees per second, not rad/s"
    # The small identity term selects the smallest rotation when all changes share one axis.
    cross_covariance = camera_changes.T @ gyroscope_changes
    u, _, vt = np.linalg.svd(cross_covariance + 1e-3 * np.linalg.norm(cross_covariance) * np.eye(3))
    rotation = u * [1, 1, np.linalg.det(u @ vt)] @ vt
    if compute_relative_error(gyroscope_changes @ rotation.T) < MAX_CORRECTED_ERROR_RATIO * uncorrected_error:
        error_deg = 5 * round(math.degrees(compute_rotation_angle(rotation)) / 5)
        return f"its extrinsics are wrong by about {error_deg} degrees, or an axis of angular_velocity is negated"
    return None
