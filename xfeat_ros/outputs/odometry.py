"""Converts metric tracking results to the odometry of a robot's base, following REP 103 and REP 105."""

import math
from dataclasses import dataclass, replace

import numpy as np

from xfeat_ros.geometry.covariance import UNKNOWN_VARIANCE, has_translation, rotate_covariance
from xfeat_ros.geometry.levelling import Plane
from xfeat_ros.geometry.se3 import build_cross_matrix, build_transform, from_rotation_vector, to_rotation_vector
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.messages import Fields, build_header_fields, build_pose_fields
from xfeat_ros.outputs.leveller import UP, Leveller
from xfeat_ros.tracking.result import PredictedState, State, TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stamps import MIN_PERIOD_S

MIN_VARIANCE = 1e-9  # Filters interpret a zero variance as "not set".
# Unobserved motion is modelled as zero, with this standard deviation or the last speed, whichever is larger.
UNOBSERVED_M_PER_S = UNOBSERVED_RAD_PER_S = 1.0
MIN_UNOBSERVED_S = 0.05
MAX_UNOBSERVED_S = 100.0  # One stamp from another epoch must not inflate the covariance permanently.
MAX_PERIOD_S = 2.0  # A longer interval between stamps gives no estimate of the current velocity.
SILENCE_PERIODS = 2.5  # The camera was silent if a frame comes this many periods after the previous one.
TRACKED_STATES = (State.TRACKING, State.ROTATION_ONLY)

_Twist = tuple[Array, Array]  # (6,) and its covariance (6, 6). Unknown parts are zero, with `UNKNOWN_VARIANCE`.


@dataclass(frozen=True)
class _PoseEstimate:
    result: TrackResult
    period_s: float  # since the previous estimate
    odom_from_camera: Array  # (4, 4)
    relative_covariance: Array  # (6, 6) of the camera relative to its keyframe, along odom's axes
    covariance: Array  # (6, 6) of the camera in odom


class Odometer:
    """Converts one tracker's results, in order, to continuous odometry. `start` is the initial odom_from_base (4, 4).

    When the tracker's pose returns to its map after a prediction, `origin` takes that correction, and odom does not.
    With an IMU, gravity corrects the roll and the pitch. If it `is_planar`, they and the height stay as they began.
    """

    def __init__(self, start: Array | None = None, is_planar: bool = False) -> None:
        self.origin: Array | None = None  # odom from the frame of the tracker's poses
        self.is_planar = is_planar
        self._start = start
        self._plane: Plane | None = None
        self._leveller = Leveller()
        self._base_from_camera = np.eye(4)
        self._previous: _PoseEstimate | None = None
        self._keyframe: _PoseEstimate | None = None
        self._position = np.zeros(3)  # of the camera, in the latest message
        self._has_position = True  # That message's was measured, and not merely held.
        self._speeds = np.zeros(2)  # linear and angular

    def update(
        self, result: TrackResult, base_from_camera: Array | None, odom_frame: str, base_frame: str
    ) -> Fields | None:
        """Return the fields of `nav_msgs/Odometry` for `result`, or None if it has no metric pose.

        If `base_from_camera` is None, the base is the optical frame, and `odom_frame` has z up and x along the initial
        optical axis.
        """
        if not result.metric or result.pose is None:
            return None
        self._base_from_camera = np.eye(4) if base_from_camera is None else base_from_camera
        prediction = result.aiding.prediction if result.aiding else None
        period_s = (result.stamp_ns - self._previous.result.stamp_ns) / 1e9 if self._previous else math.inf
        if self.origin is None:  # The first pose is exact, as RTAB-Map detects a restart by the identity.
            odom_from_base = LEVEL_FROM_OPTICAL if base_from_camera is None else np.eye(4)
            odom_from_base = odom_from_base if self._start is None else self._start
            self._plane = Plane.from_pose(odom_from_base, UP @ odom_from_base[:3, :3])
        else:
            odom_from_base = self._continue_pose(self.origin, result, result.pose, period_s)
        if result.aiding and not self.is_planar:
            odom_from_base = self._leveller.level_pose(
                odom_from_base, self._base_from_camera, result.aiding, period_s, base_from_camera is not None
            )
        odom_from_camera = odom_from_base @ self._base_from_camera
        self.origin = odom_from_camera @ np.linalg.inv(result.pose)

        measured_covariance = None
        if result.relative_pose is not None and result.covariance is not None:
            odom_from_keyframe = odom_from_camera[:3, :3] @ result.relative_pose[:3, :3].T
            measured_covariance = rotate_covariance(result.covariance, odom_from_keyframe)
        if prediction and (result.covariance is None or not has_translation(result.covariance)):
            measured_covariance = rotate_covariance(prediction.covariance, self.origin[:3, :3])
        covariances = self._compute_covariances(result.stamp_ns, odom_from_camera, measured_covariance)
        estimate = _PoseEstimate(result, period_s, odom_from_camera, *covariances)
        twist = _compute_visual_twist(self._previous, estimate)
        if prediction and not has_translation(twist[1]):
            twist = prediction.twist, prediction.twist_covariance
        self._has_position = result.state in (State.TRACKING, State.INITIALIZING) or has_translation(twist[1])
        self._previous = estimate
        self._keyframe = estimate if result.is_keyframe else self._keyframe or estimate
        return self._build_fields(result.stamp_ns, odom_from_base, estimate.covariance, twist, odom_frame, base_frame)

    def predict(self, state: PredictedState, odom_frame: str, base_frame: str) -> Fields | None:
        """Return the fields for a `state` after the latest result, or None if no result has had a pose."""
        if self.origin is None:
            return None
        odom_from_camera = self.origin @ state.pose
        self._has_position = has_translation(state.twist_covariance)
        if not self._has_position:
            odom_from_camera[:3, 3] = self._position
        measured_covariance = rotate_covariance(state.covariance, self.origin[:3, :3])
        _, covariance = self._compute_covariances(state.stamp_ns, odom_from_camera, measured_covariance)
        twist = state.twist, state.twist_covariance
        odom_from_base = self._compute_base_pose(odom_from_camera)
        return self._build_fields(state.stamp_ns, odom_from_base, covariance, twist, odom_frame, base_frame)

    def _continue_pose(self, origin: Array, result: TrackResult, pose: Array, period_s: float) -> Array:
        """Return odom_from_base (4, 4) for the `pose` of `result`, without a correction of the messages before it."""
        previous, keyframe = self._previous, self._keyframe
        assert previous is not None and keyframe is not None
        prediction = result.aiding.prediction if result.aiding else None
        odom_from_camera = origin @ pose
        was_predicted = previous.result.state is State.PREDICTED or period_s > SILENCE_PERIODS * previous.period_s > 0
        regains_position = previous.result.state is State.ROTATION_ONLY and result.state is State.TRACKING
        is_corrected = prediction is not None and result.state in TRACKED_STATES and (was_predicted or regains_position)
        dropped_covariance = None  # of the error that odom keeps
        if prediction and is_corrected:
            odom_from_camera = origin @ (
                prediction.pose if was_predicted else build_transform(pose, prediction.pose[:3, 3])
            )
            measured_covariance = rotate_covariance(prediction.covariance, origin[:3, :3])
            dropped_covariance = self._compute_covariances(result.stamp_ns, odom_from_camera, measured_covariance)[0]
        has_predicted_position = prediction is not None and has_translation(prediction.twist_covariance)
        if not has_predicted_position and (is_corrected or not self._has_position):
            odom_from_camera[:3, 3] = self._position
            if dropped_covariance is None and result.state is State.TRACKING:
                dropped_covariance = self._compute_covariances(
                    result.stamp_ns, odom_from_camera, np.diag(np.repeat([UNKNOWN_VARIANCE, 0], 3))
                )[0]
        if dropped_covariance is not None:
            added = _propagate_covariance(dropped_covariance, odom_from_camera, keyframe.odom_from_camera)
            self._keyframe = replace(keyframe, covariance=keyframe.covariance + added)
        return self._compute_base_pose(odom_from_camera)

    def _compute_base_pose(self, odom_from_camera: Array) -> Array:
        odom_from_base: Array = odom_from_camera @ np.linalg.inv(self._base_from_camera)
        return self._plane.project_pose(odom_from_base) if self.is_planar and self._plane else odom_from_base

    def _compute_covariances(
        self, stamp_ns: int, odom_from_camera: Array, measured_covariance: Array | None
    ) -> tuple[Array, Array]:
        """Return the camera's covariances (6, 6) as (relative to its keyframe, accumulated over keyframes in odom).

        `measured_covariance` is the former, along odom's axes, as far as any sensor gives it.
        """
        if (anchor := self._previous if measured_covariance is None else self._keyframe) is None:
            return np.zeros((6, 6)), np.zeros((6, 6))
        unobserved_s = min(max(MIN_UNOBSERVED_S, (stamp_ns - anchor.result.stamp_ns) / 1e9), MAX_UNOBSERVED_S)
        position_sigma, rotation_sigma = (
            np.maximum((UNOBSERVED_M_PER_S, UNOBSERVED_RAD_PER_S), self._speeds) * unobserved_s
        )
        relative_covariance = np.diag(np.repeat([position_sigma, min(math.pi, rotation_sigma)], 3) ** 2)
        if measured_covariance is not None:
            known_axes = slice(0 if has_translation(measured_covariance) else 3, 6)
            relative_covariance[known_axes, known_axes] = measured_covariance[known_axes, known_axes]
        anchor_covariance = _propagate_covariance(anchor.covariance, anchor.odom_from_camera, odom_from_camera)
        return relative_covariance, anchor_covariance + relative_covariance

    def _build_fields(
        self, stamp_ns: int, odom_from_base: Array, covariance: Array, twist: _Twist, odom_frame: str, base_frame: str
    ) -> Fields:
        """Return a message's fields. `covariance` and `twist` are the camera's."""
        odom_from_camera = odom_from_base @ self._base_from_camera
        self._position = odom_from_camera[:3, 3]
        velocities, twist_covariance = _transform_twist(twist, self._base_from_camera)
        if has_translation(twist_covariance):
            self._speeds = np.hypot.reduce(velocities.reshape(2, 3), axis=1)
        if self.is_planar and self._plane:
            vertical = np.outer(self._plane.body_normal, self._plane.body_normal)
            velocities = np.r_[velocities[:3] - vertical @ velocities[:3], vertical @ velocities[3:]]
        covariance = _propagate_covariance(covariance, odom_from_camera, odom_from_base) + self._leveller.covariance
        linear, angular = (dict(zip("xyz", vector, strict=True)) for vector in velocities.reshape(2, 3).tolist())
        return {
            "header": build_header_fields(stamp_ns, odom_frame),
            "child_frame_id": base_frame,
            "pose": {"pose": build_pose_fields(odom_from_base), "covariance": _to_message_covariance(covariance)},
            "twist": {
                "twist": {"linear": linear, "angular": angular},
                "covariance": _to_message_covariance(twist_covariance),
            },
        }


def _compute_visual_twist(previous: _PoseEstimate | None, estimate: _PoseEstimate) -> _Twist:
    """Return the camera's twist from `previous` to `estimate`, which is unknown unless they share a tracked keyframe.

    It uses keyframe-relative poses, which exclude the small corrections that each new keyframe applies to `pose`.
    """
    twist = np.zeros(6)
    covariance = UNKNOWN_VARIANCE * np.eye(6)
    result, period_s = estimate.result, estimate.period_s
    if previous is None or result.frame_index != previous.result.frame_index + 1:
        return twist, covariance
    if not MIN_PERIOD_S < period_s < MAX_PERIOD_S or previous.period_s <= MIN_PERIOD_S:  # an outlier stamp
        return twist, covariance
    if result.state not in TRACKED_STATES or result.relative_pose is None:
        return twist, covariance
    step, step_covariance = result.relative_pose, estimate.relative_covariance
    is_translation_known = result.state is State.TRACKING
    if result.keyframe_index != previous.result.frame_index:
        previous_result = previous.result
        if previous_result.state not in TRACKED_STATES or previous_result.relative_pose is None:
            return twist, covariance
        if result.keyframe_index != previous_result.keyframe_index:
            return twist, covariance
        step = np.linalg.solve(previous_result.relative_pose, step)
        step_covariance = step_covariance + previous.relative_covariance
        is_translation_known &= previous_result.state is State.TRACKING
    rotation = to_rotation_vector(step)
    known_axes = slice(0 if is_translation_known else 3, 6)
    chord = from_rotation_vector(-rotation / 2) @ step[:3, 3]  # along the axes at the interval's midpoint
    twist[known_axes] = np.concatenate([chord, rotation])[known_axes] / period_s
    step_covariance = rotate_covariance(step_covariance, estimate.odom_from_camera[:3, :3].T)
    covariance[known_axes, known_axes] = step_covariance[known_axes, known_axes] / period_s**2
    return twist, covariance


def _transform_twist(twist: _Twist, base_from_camera: Array) -> _Twist:
    """Return the base's twist, given the camera's."""
    velocities, covariance = twist
    adjoint = np.zeros((6, 6))
    adjoint[:3, :3] = adjoint[3:, 3:] = base_from_camera[:3, :3]
    if has_translation(covariance):
        adjoint[:3, 3:] = build_cross_matrix(base_from_camera[:3, 3]) @ base_from_camera[:3, :3]
    base_covariance = adjoint @ covariance @ adjoint.T
    unknown_axes = np.flatnonzero(covariance.diagonal() >= UNKNOWN_VARIANCE)
    base_covariance[unknown_axes] = base_covariance[:, unknown_axes] = 0
    base_covariance[unknown_axes, unknown_axes] = UNKNOWN_VARIANCE
    return adjoint @ velocities, base_covariance


def _propagate_covariance(covariance: Array, source_pose: Array, target_pose: Array) -> Array:
    """Return the covariance (6, 6) of `target_pose`, rigidly attached to `source_pose`, which has `covariance`."""
    jacobian = np.eye(6)
    jacobian[:3, 3:] = build_cross_matrix(source_pose[:3, 3] - target_pose[:3, 3])
    propagated: Array = jacobian @ covariance @ jacobian.T
    return propagated


def _to_message_covariance(covariance: Array) -> Array:
    """Return `covariance` (6, 6) symmetrised, with `MIN_VARIANCE` added to its diagonal, and flattened to (36,)."""
    flat: Array = ((covariance + covariance.T) / 2 + MIN_VARIANCE * np.eye(6)).ravel()
    return flat
