"""Converts successive tracking results to steps with covariances, and finds where they are not connected."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.covariance import has_translation
from xfeat_ros.geometry.se3 import compute_rotation_angle, to_rotation_vector
from xfeat_ros.global_map.uncertain_pose import UncertainPose, build_isotropic_covariance
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import State, TrackResult
from xfeat_ros.utils.arrays import Array

# Calibration errors bias a relative pose by this fraction of the motion, which its residuals do not show.
BIAS_FRACTION = 0.01
UNOBSERVED_SPEED_M_PER_S = 2.0  # the least standard deviation of the speed, while only the rotation is measured
RESTART_REASONS = (
    *(Reason.RESET, Reason.NEW_CALIBRATION, Reason.NEW_SETTINGS),
    *(Reason.NEW_IMAGE_SIZE, Reason.STAMPS_JUMPED_BACK, Reason.EXCEPTION),
)
MAX_PERIOD_S = 0.25  # A longer step does not give the angular velocity during the readout.


class Step(NamedTuple):
    """The motion from the previous frame that had a pose to this one."""

    motion: UncertainPose | None  # None if it is unknown in metres. Its covariance is passed on to later frames.
    frame_covariance: Array  # (6, 6) of this frame alone, which is not passed on
    starts_segment: bool  # With a `motion`, an IMU or wheels have measured it.
    angular_velocity: Array  # (3,) about the camera's axes; zero if unknown


class Odometry:
    def __init__(self) -> None:
        self._previous: TrackResult | None = None
        self._previous_pose = np.eye(4)
        self._speed_m_per_s = 0.0

    def compute_step(self, result: TrackResult) -> Step | None:
        """Return the step to `result`, which must follow the last call's, or None if it has no pose."""
        if result.pose is None:
            return None
        previous, transform = self._previous, np.linalg.solve(self._previous_pose, result.pose)
        self._previous = result
        self._previous_pose = result.pose.copy()
        if previous is None or result.frame_index <= previous.frame_index:  # the first result of a tracker
            return Step(None, np.zeros((6, 6)), previous is not None, np.zeros(3))

        period_s = (result.stamp_ns - previous.stamp_ns) / 1e9
        starts_segment = result.segment != previous.segment
        has_velocity = not starts_segment and 0 < period_s < MAX_PERIOD_S
        angular_velocity = to_rotation_vector(transform) / period_s if has_velocity else np.zeros(3)
        covariance = None
        if result.metric and previous.metric and not starts_segment:
            covariance = self._compute_keyframe_covariance(result)
        elif _continues_prediction(previous, result):
            covariance = self._compute_keyframe_covariance(previous)
        if covariance is None:
            return Step(None, np.zeros((6, 6)), starts_segment, angular_velocity)
        if has_velocity:
            self._speed_m_per_s = math.hypot(*transform[:3, 3]) / period_s
        if result.is_keyframe or starts_segment:
            return Step(UncertainPose(transform, covariance), np.zeros((6, 6)), starts_segment, angular_velocity)
        return Step(UncertainPose.from_exact(transform), covariance, False, angular_velocity)

    def _compute_keyframe_covariance(self, result: TrackResult) -> Array | None:
        """Return the covariance (6, 6) of this camera given its keyframe, along its own axes, or None if unknown."""
        if result.relative_pose is None or result.covariance is None or result.keyframe_stamp_ns is None:
            return None
        covariance = UncertainPose.from_reference_axes(result.relative_pose, result.covariance).covariance
        if not has_translation(result.covariance):
            duration_s = (result.stamp_ns - result.keyframe_stamp_ns) / 1e9
            covariance[:3, :3] = np.eye(3) * (max(UNOBSERVED_SPEED_M_PER_S, self._speed_m_per_s) * duration_s) ** 2
        total: Array = covariance + compute_bias_covariance(result.relative_pose)
        return total


def _continues_prediction(previous: TrackResult, result: TrackResult) -> bool:
    """Return True if an IMU or wheels have carried the pose into `result`, the first frame of a segment."""
    if previous.state is not State.PREDICTED or previous.covariance is None or not has_translation(previous.covariance):
        return False
    # A mono camera's poses start again in each segment, and a reset discards the prediction.
    was_lost = result.reason_code not in RESTART_REASONS
    return was_lost and result.sensor != "mono" and result.frame_index == previous.frame_index + 1


def compute_bias_covariance(relative_pose: Array) -> Array:
    """Return the covariance (6, 6) that errors of the calibration add to a measured `relative_pose` (4, 4)."""
    length_m = math.hypot(*relative_pose[:3, 3])
    return build_isotropic_covariance(BIAS_FRACTION * length_m, BIAS_FRACTION * compute_rotation_angle(relative_pose))
