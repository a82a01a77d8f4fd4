"""Keeps a sensor that has lost a vote out of the window, until it agrees with the others again."""

import math
from collections.abc import Iterable

import numpy as np

from xfeat_ros.geometry.se3 import compute_rotation_angle
from xfeat_ros.inertial.diagnosis import MotionHistory
from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    BIASES,
    CAMERA_POSITION,
    CAMERA_ROTATION,
    GRAVITY,
    GYROSCOPE,
    IMU_CLOCK,
    LOG_SCALE,
    MEASURED_GROUP_COUNT,
    ROW_GROUPS,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEEL_LEVER,
    WHEELS,
)
from xfeat_ros.inertial.measurements import SensorStreams
from xfeat_ros.inertial.voting import is_calibration_plausible
from xfeat_ros.inertial.window import StateWindow
from xfeat_ros.utils.arrays import Array, Row

ONSET_NS = 500_000_000  # A fault may have begun this long before it lost a vote.
REVIEW_PERIOD_NS = 400_000_000
AGREEMENT_NS = 10**9  # A rejected sensor is used again once it has agreed for this long.
RECALIBRATION_NS = 3 * 10**9  # After this long, it may also agree with a new calibration.
VERIFYING_ROTATION_RAD = 1.5
RECALIBRATED_SCALE_SIGMA = 0.5
# A sensor agrees if it adds less than this to the window's chi-square, and this for each residual.
AGREEMENT_CHI2 = (15.0, 2.0)
MIN_SIGN_RATIO = 4.0  # between the disagreements of an accelerometer with either sign
IMU_VALUES = np.arange(GRAVITY, WHEEL_CLOCK)
ACCELEROMETER_VALUES = np.r_[GRAVITY:BIASES, BIASES + 3 : IMU_CLOCK]
WHEEL_VALUES = np.arange(WHEEL_CLOCK, LOG_SCALE)
# A mono camera cannot tell its own scale from the wheels' distance factor, or on an arc from their lever. These define
# the metre, so they have a narrow prior.
MONO_WHEEL_VALUES = np.r_[WHEEL_FACTORS, WHEEL_LEVER:LOG_SCALE]
MONO_WHEEL_SIGMAS = np.array([0.02, 0.01, 0.01, 0.01])
SIGN_DIAGNOSIS = "linear_acceleration has the wrong sign: at rest it must point up, as REP 145 says"


class SensorMonitor:
    """Sensors are the groups `GYROSCOPE`, `ACCELEROMETER` and `WHEELS`. Without its gyroscope, an IMU is of no use."""

    def __init__(self, streams: SensorStreams, is_metric_map: bool) -> None:
        self.history = MotionHistory()
        self.diagnoses: dict[int, str] = {}  # of the rejected sensors that are known to be configured wrongly
        self.streams = streams
        self.is_metric_map = is_metric_map
        self._rejection_stamps_ns: dict[int, int] = {}
        self._review_stamp_ns = 0
        self._agreed_rotation_rad = 0.0  # of the gyroscope and the camera, since the gyroscope last lost a vote

    @property
    def is_trusted(self) -> Array:
        """Which groups (G,) are not rejected."""
        return _build_mask(self._rejection_stamps_ns)

    @property
    def is_imu_verified(self) -> bool:
        return self._agreed_rotation_rad > VERIFYING_ROTATION_RAD

    @property
    def can_vote(self) -> Array:
        return _build_mask(self.diagnoses)

    def record_vote(self, window: StateWindow) -> StateWindow:
        """Reject the sensors that the newest state of `window` does not use, and return the window without them."""
        state = window.states[-1]
        stamp_ns = int(state["stamp_ns"])
        is_used = window.states["is_used"].copy()
        is_onset = window.states["stamp_ns"] > stamp_ns - round(1e9 * state["period_s"]) - ONSET_NS
        if state["is_used"][GYROSCOPE] and state["is_used"][CAMERA_ROTATION]:
            self._agreed_rotation_rad += compute_rotation_angle(window.compute_pose(-1, len(window.states) - 2))
        elif state["is_available"][GYROSCOPE] and not state["is_used"][GYROSCOPE]:
            self._agreed_rotation_rad = 0.0
        for group in np.flatnonzero(state["is_available"][:CAMERA_ROTATION]).tolist():
            if state["is_used"][group]:
                self._rejection_stamps_ns.pop(group, None)
            elif self.is_trusted[group]:
                self._rejection_stamps_ns[group] = self._review_stamp_ns = stamp_ns
                is_used[is_onset] &= _build_mask([group])
        if state["is_available"][CAMERA_ROTATION] and not state["is_used"][CAMERA_ROTATION]:
            is_covered = (window.states["is_available"] >= state["is_used"]).all(axis=1)
            is_used[is_onset & is_covered] = state["is_used"]
        window = window.replace_column("is_used", is_used)
        return self._review_camera(window) if self._review_stamp_ns == stamp_ns else window

    def is_second_fault(self, state: Row) -> bool:
        """Return True if `state` leaves out a trusted sensor while another one is rejected."""
        return bool(
            self._rejection_stamps_ns
            and (state["is_available"] & self.is_trusted > state["is_used"])[:CAMERA_ROTATION].any()
        )

    def review_sensors(self, window: StateWindow, has_imu_position: bool) -> StateWindow:
        """Return `window`, with the rejected sensors that agree again, or with what their diagnosis changes."""
        stamp_ns = int(window.states["stamp_ns"][-1])
        if not self._rejection_stamps_ns or 0 <= stamp_ns - self._review_stamp_ns < REVIEW_PERIOD_NS:
            return window
        self._review_stamp_ns = stamp_ns
        for group, rejection_ns in sorted(self._rejection_stamps_ns.items()):
            if group == ACCELEROMETER and not self.is_trusted[GYROSCOPE]:
                continue
            window = self._diagnose_sensor(window, group)
            if group in self.diagnoses or abs(stamp_ns - rejection_ns) < AGREEMENT_NS:
                continue
            trial, disagreement = _try_sensor(window, group, AGREEMENT_NS, has_imu_position)
            if disagreement >= 1 and abs(stamp_ns - rejection_ns) > RECALIBRATION_NS:
                trial, disagreement = _try_sensor(
                    self._reset_calibration(window, group), group, RECALIBRATION_NS, False
                )
            if disagreement < 1:
                window = trial
                del self._rejection_stamps_ns[group]
        return window

    def _review_camera(self, window: StateWindow) -> StateWindow:
        """Return `window` without the camera, if the accelerometer and the wheels both lost to it and agree."""
        stamps_ns = self._rejection_stamps_ns
        if set(stamps_ns) != {ACCELEROMETER, WHEELS} or self.diagnoses:
            return window
        span_ns = min(abs(stamps_ns[WHEELS] - stamps_ns[ACCELEROMETER]) + 2 * ONSET_NS, RECALIBRATION_NS)
        states = window.states
        is_recent = (states["stamp_ns"] > states["stamp_ns"][-1] - span_ns) & states["is_available"][:, WHEELS]
        is_used = states["is_used"].copy()
        is_used[is_recent, WHEELS:] = True, False, False
        trial, disagreement = _try_sensor(window.replace_column("is_used", is_used), ACCELEROMETER, span_ns, False)
        if disagreement >= 1:
            return window
        stamps_ns.clear()
        return trial

    def _diagnose_sensor(self, window: StateWindow, group: int) -> StateWindow:
        """Update `diagnoses` for a rejected sensor. Return `window` without it if it was wrong all along."""
        stream = self.streams.wheels if group == WHEELS else self.streams.imu
        assert stream is not None
        clock_index = WHEEL_CLOCK if group == WHEELS else IMU_CLOCK
        offset_s = float(window.values[clock_index])
        diagnosis = None
        if group == ACCELEROMETER:
            diagnosis = _diagnose_sign(window)
        elif group == GYROSCOPE and self.streams.imu:
            diagnosis = self.history.diagnose_gyroscope(self.streams.imu, offset_s)
        if not diagnosis and (new_offset_s := self.history.find_clock_offset(stream, offset_s)) is not None:
            window = self._reset_calibration(window, WHEELS if group == WHEELS else GYROSCOPE)
            window = window.reset_values(np.array([clock_index]), new_offset_s)
            self._rejection_stamps_ns.setdefault(WHEELS if group == WHEELS else GYROSCOPE, self._review_stamp_ns)
            for state in window.states:
                self.streams.read_again(state, window.values)
            diagnosis = ""
        if diagnosis and group not in self.diagnoses:
            window = self._reset_calibration(window, group)
        if diagnosis:
            self.diagnoses[group] = diagnosis
        elif diagnosis is not None:
            self.diagnoses.pop(group, None)
        return window

    def _reset_calibration(self, window: StateWindow, group: int) -> StateWindow:
        """Return `window` with no factor of `group`, and with the initial prior on its calibration."""
        window = window.replace_column("is_used", window.states["is_used"] & _build_mask([group]))
        indices = {GYROSCOPE: IMU_VALUES, ACCELEROMETER: ACCELEROMETER_VALUES, WHEELS: WHEEL_VALUES}[group]
        is_kept = np.isin(indices, np.r_[GRAVITY:BIASES, IMU_CLOCK, WHEEL_CLOCK])  # as the first estimate
        window = window.reset_values(indices[is_kept], window.values[indices[is_kept]])
        window = window.reset_values(indices[~is_kept])
        if self.is_metric_map:
            return window
        window = window.reset_values(MONO_WHEEL_VALUES, None, MONO_WHEEL_SIGMAS)
        has_other_scale = group != WHEELS and window.states["is_used"][-1, WHEELS]
        if has_other_scale or not window.states["is_used"][:, CAMERA_POSITION].any():
            return window
        return window.reset_values(np.array([LOG_SCALE]), window.values[LOG_SCALE], RECALIBRATED_SCALE_SIGMA)


def _build_mask(excluded: Iterable[int]) -> Array:
    mask = np.ones(MEASURED_GROUP_COUNT, bool)
    mask[list(excluded)] = False
    mask[ACCELEROMETER] &= mask[GYROSCOPE]
    return mask


def _try_sensor(window: StateWindow, group: int, span_ns: int, has_imu_position: bool) -> tuple[StateWindow, float]:
    """Return `window` with `group` in its last `span_ns`, and its disagreement with the other sensors.

    That is below 1 if it agrees, and infinite if no other sensor could check it.
    """
    states = window.states
    is_recent = (states["stamp_ns"] > states["stamp_ns"][-1] - span_ns) & (states["previous"] >= 0)
    is_used = states["is_used"].copy()
    has_scale = is_used[:, CAMERA_POSITION].any() or not states["is_available"][:, CAMERA_POSITION].any()
    is_checked = is_used[:, CAMERA_POSITION if has_scale and group != GYROSCOPE else CAMERA_ROTATION].copy()
    is_checked |= is_used[:, ACCELEROMETER] & has_imu_position if group == WHEELS else is_used[:, WHEELS]
    is_tried = is_recent & states["is_available"][:, group]
    if not is_tried[-1] or 2 * np.count_nonzero(is_tried & is_checked) <= np.count_nonzero(is_recent):
        return window, math.inf
    is_used[is_tried, group] = True
    is_used[:, ACCELEROMETER] &= is_used[:, GYROSCOPE]
    trial, optimum = window.replace_column("is_used", is_used).optimise()
    max_increase = AGREEMENT_CHI2[0] + AGREEMENT_CHI2[1] * is_tried.sum() * np.count_nonzero(group == ROW_GROUPS)
    increase = optimum.cost - window.optimise()[1].cost
    return trial, increase / max_increase if is_calibration_plausible(trial.values) else math.inf


def _diagnose_sign(window: StateWindow) -> str | None:
    """Return `SIGN_DIAGNOSIS` or "", if the accelerometer fits far better negated or as it is, and else None."""
    is_used = window.states["is_used"] & _build_mask([ACCELEROMETER])
    disagreements = []
    for sign in (1, -1):
        trial = window.replace_column("is_used", is_used)
        trial = trial.reset_values(ACCELEROMETER_VALUES, np.r_[window.values[GRAVITY:BIASES] * (1, 1, sign), 0, 0, 0])
        for name in ("imu_increments", "imu_jacobian"):
            trial.states[name][:, 3:] *= sign
        disagreements.append(_try_sensor(trial, ACCELEROMETER, RECALIBRATION_NS, False)[1])
    best, worst = sorted(disagreements)
    if not (best < 1 and max(1.0, MIN_SIGN_RATIO * best) < worst):
        return None
    return "" if disagreements[0] == best else SIGN_DIAGNOSIS
