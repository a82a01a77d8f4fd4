"""The state of the body, and its prediction for the next frame.

The velocity is assumed constant in whatever an IMU or wheel odometry does not predict.
"""

from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.covariance import UNKNOWN_VARIANCE, rotate_covariance
from xfeat_ros.geometry.linear_algebra import (
    add_scaled,
    dot,
    load_matrix,
    load_translation,
    load_vector,
    multiply_matrices,
    multiply_transposed,
    scale_vector,
    store_vector,
)
from xfeat_ros.geometry.se3 import build_transform, from_rotation_vector, to_rotation_vector
from xfeat_ros.utils.arrays import Array, Double1D, Double2D
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.stamps import MIN_PERIOD_S

MAX_PERIOD_S = 0.25  # Poses further apart give no information on the motion during one frame.
MAX_EXTRAPOLATED_LOSS_S = 1.0  # A robot's velocity says little about its motion after this time.
TWIST_SMOOTHING_S = 0.15
MIN_ANGULAR_SPEED_RAD_PER_S = 0.06  # Less is mostly vibration, which would bias the estimate of the readout time.
MIN_PERIOD_FRACTION = 0.8  # of the median period. Frames that are stamped on arrival come in bursts.
PERIOD_HISTORY_LENGTH = 9
# The standard deviations of a robot's linear and angular acceleration. A mono map's unit substitutes for the metre.
ACCELERATION_SIGMAS = np.repeat([2.0, 3.0], 3)
# The error of the preceding visual poses, which a prediction by other sensors omits: in the map's unit, and radians.
AUXILIARY_SIGMAS = np.repeat([0.01, 0.005], 3)


class BodyState(NamedTuple):
    """The body at the latest tracked frame of a segment, in the map's unit of length."""

    stamp_ns: int
    odom_from_body: Array  # (4, 4)
    twist: Array  # (6,) linear and angular velocity along the body's axes
    has_twist: bool = False
    has_scale: bool = False  # A pose has come from landmarks of known depth.
    periods_s: tuple[float, ...] = ()  # between the latest tracked frames
    mean_twist: Array | None = None  # (6,) smoothed, as one step's twist has the noise of two poses and two stamps


class AuxiliaryPrediction(NamedTuple):
    """The body at the next frame by an IMU or wheel odometry, in the map's frame and unit."""

    odom_from_body: Array
    covariance: Array  # (6, 6) along odom's axes
    has_position: bool
    angular_velocity: Array | None  # by a gyroscope


class Prediction(NamedTuple):
    """The body at the frame that is being tracked."""

    previous: BodyState
    stamp_ns: int
    odom_from_body: Array
    period_s: float  # since `previous`; zero if the stamps give no usable period
    elapsed_s: float  # over which the twist was extrapolated
    angular_velocity: Array  # (3,) by a gyroscope, or else that of `previous`
    has_gyroscope: bool
    is_recent: bool  # `previous` is less than `MAX_PERIOD_S` old.
    auxiliary: AuxiliaryPrediction | None


def predict_state(state: BodyState, stamp_ns: int, auxiliary: AuxiliaryPrediction | None = None) -> Prediction:
    """Return the prediction of `state` for `stamp_ns`. What `auxiliary` knows replaces the constant velocity."""
    elapsed_s = (stamp_ns - state.stamp_ns) / 1e9
    is_recent = elapsed_s < MAX_PERIOD_S
    period_s = 0.0
    if MIN_PERIOD_S < elapsed_s < MAX_PERIOD_S:
        periods_s = sorted((*state.periods_s, elapsed_s))
        period_s = max(elapsed_s, MIN_PERIOD_FRACTION * periods_s[(len(periods_s) - 1) // 2])
    elapsed_s = period_s or max(0.0, elapsed_s)
    pose = apply_auxiliary_prediction(_extrapolate_pose(state.odom_from_body, elapsed_s * state.twist), auxiliary)
    measured = auxiliary.angular_velocity if auxiliary else None
    angular_velocity = state.twist[3:] if measured is None else measured
    return Prediction(
        state, stamp_ns, pose, period_s, elapsed_s, angular_velocity, measured is not None, is_recent, auxiliary
    )


def apply_auxiliary_prediction(pose: Array, auxiliary: AuxiliaryPrediction | None) -> Array:
    """Return `pose` (4, 4) with the rotation of `auxiliary`, and with its position if it has one."""
    if auxiliary is None:
        return pose
    if auxiliary.has_position:
        return auxiliary.odom_from_body
    return build_transform(auxiliary.odom_from_body, pose[:3, 3])


def extrapolate_lost_motion(prediction: Prediction) -> Array:
    """Return the motion (4, 4) since the last tracked frame at its mean twist, or the identity after a long loss."""
    if prediction.previous.mean_twist is None or prediction.elapsed_s >= MAX_EXTRAPOLATED_LOSS_S:
        return np.eye(4)
    motion = prediction.elapsed_s * prediction.previous.mean_twist
    return build_transform(from_rotation_vector(motion[3:]), from_rotation_vector(motion[3:] / 2) @ motion[:3])


def compute_prediction_covariance(prediction: Prediction, frame_from_odom: Array) -> Array:
    """Return the covariance (6, 6) of `prediction`, along the axes of the target frame of `frame_from_odom`."""
    previous, elapsed_s, auxiliary = prediction.previous, prediction.elapsed_s, prediction.auxiliary
    covariance = UNKNOWN_VARIANCE * np.eye(6)
    if previous.has_twist and elapsed_s > MIN_PERIOD_S:  # The twist is that of half a period before the last pose.
        covariance = np.diag((elapsed_s * (elapsed_s + previous.periods_s[-1]) / 2 * ACCELERATION_SIGMAS) ** 2)
    if auxiliary:
        known = slice(0 if auxiliary.has_position else 3, 6)
        rotated = rotate_covariance(auxiliary.covariance, frame_from_odom[:3, :3])
        covariance[known, known] = (rotated + np.diag(AUXILIARY_SIGMAS**2))[known, known]
    return covariance


def update_state(prediction: Prediction, odom_from_body: Array, has_scale: bool) -> BodyState:
    """Return the state after the frame of `prediction` was tracked at `odom_from_body`."""
    previous = prediction.previous
    twist = _compute_twist(previous.odom_from_body, odom_from_body, prediction.period_s)
    if prediction.has_gyroscope:
        twist[3:] = prediction.angular_velocity
    periods_s = (*previous.periods_s[1 - PERIOD_HISTORY_LENGTH :], (prediction.stamp_ns - previous.stamp_ns) / 1e9)
    mean_twist = twist if prediction.period_s else None
    if prediction.period_s and previous.mean_twist is not None:
        weight = prediction.period_s / (prediction.period_s + TWIST_SMOOTHING_S)
        mean_twist = previous.mean_twist + weight * (twist - previous.mean_twist)
    has_scale |= previous.has_scale
    return BodyState(
        prediction.stamp_ns, odom_from_body, twist, prediction.period_s > 0, has_scale, periods_s, mean_twist
    )


@subroutine
def compute_angular_velocity(previous_pose: Array, pose: Array, period_s: float) -> Array:
    """Return the angular velocity (3,) between two poses, about their own axes, or zero if `period_s` is zero."""
    velocity = to_rotation_vector(multiply_matrices(previous_pose[:3, :3].T, pose[:3, :3]))
    vector = scale_vector(load_vector(velocity), 1 / period_s if period_s else 0.0)
    factor = max(0.0, 1 - MIN_ANGULAR_SPEED_RAD_PER_S**2 / (dot(vector, vector) + 1e-30))
    store_vector(velocity, scale_vector(vector, factor))
    return velocity


@kernel
def _compute_twist(previous_pose: Double2D, pose: Double2D, period_s: float) -> Array:
    twist = np.zeros(6)
    if period_s:
        step = add_scaled(load_translation(pose), load_translation(previous_pose), -1.0)
        store_vector(twist, scale_vector(multiply_transposed(load_matrix(pose), step), 1 / period_s))
        store_vector(twist[3:], load_vector(compute_angular_velocity(previous_pose, pose, period_s)))
    return twist


@kernel
def _extrapolate_pose(pose: Double2D, motion: Double1D) -> Array:
    """Return `pose` (4, 4) after `motion` (6,): a translation and a rotation vector along its own axes."""
    return multiply_matrices(pose, build_transform(from_rotation_vector(motion[3:]), motion))
