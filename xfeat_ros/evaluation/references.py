"""Compares a path with the recording's wheel odometry and gyroscope, whether or not the tracker used them."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.io.recording import RecordedImu
from xfeat_ros.io.trajectory import Trajectory, compute_relative_poses
from xfeat_ros.utils.arrays import Array

BIAS_OUTLIER_FACTOR = 5  # A step whose rate error deviates by more than this times the median deviation is ignored.
MIN_BIAS_STEP_COUNT = 5


@dataclass(frozen=True)
class References:
    """A recording's IMU, wheel odometry and base extrinsics, which the report compares a run with."""

    imu: RecordedImu | None = None
    wheels: Trajectory | None = None  # of the camera's optical frame
    base_from_camera: Array | None = None  # for a base frame with z up
    is_imu_used: bool = False  # by the tracker
    are_wheels_used: bool = False
    is_truth_wheels: bool = False  # The ground truth is the wheel odometry's topic.


def compare_with_wheels(path: ScoredPath, wheels: Trajectory | None) -> ScoredPath | None:
    """Return `path` with the wheel odometry as its reference, or None if they share fewer than two frames."""
    if wheels is None:
        return None
    compared = replace(path, truth=wheels.interpolate(path.stamps_ns))
    return compared if (compared.has_truth & compared.has_pose).sum() >= 2 else None


def compare_with_gyroscope(
    path: ScoredPath, is_tracked: Array, imu: RecordedImu | None, clock_offset_s: float
) -> ScoredPath | None:
    """Return `path` with the integrated gyroscope as its reference, or None if they share too few frames.

    One constant bias is fitted to the steps between the frames where `is_tracked` (N,) is True. Across a gap in the
    samples, the reference takes the path's own rotation.
    """
    if imu is None or (is_finite := np.isfinite(imu.values[:, :3]).all(axis=1)).sum() < 2:
        return None
    stamps_ns = imu.stamps_ns[is_finite] - round(1e9 * clock_offset_s)
    rates = imu.values[is_finite, :3] @ imu.camera_from_imu[:3, :3].T
    path_steps = compute_relative_poses(path.poses[:-1], path.poses[1:])[:, :3, :3]
    periods_s = np.diff(path.stamps_ns) / 1e9
    steps = _integrate_between_frames(stamps_ns, rates, path.stamps_ns)
    is_known = np.isfinite(steps[:, 0, 0]) & (periods_s > 0)
    if (is_fitted := is_known & is_tracked[:-1] & is_tracked[1:]).sum() < MIN_BIAS_STEP_COUNT:
        return None
    step_errors = Rotation.from_matrix(path_steps[is_fitted].swapaxes(1, 2) @ steps[is_fitted]).as_rotvec()
    bias = _estimate_bias(step_errors / periods_s[is_fitted, None])
    steps = _integrate_between_frames(stamps_ns, rates - bias, path.stamps_ns)
    poses = _compose_rotations(np.where(is_known[:, None, None], steps, path_steps))
    poses[~(np.r_[is_known, False] | np.r_[False, is_known])] = np.nan
    return replace(path, truth=poses)


def _estimate_bias(rate_errors: Array) -> Array:
    """Return the mean (3,) of the inliers. Unlike a median, it cancels the noise that consecutive steps share."""
    deviations = np.linalg.norm(rate_errors - np.median(rate_errors, axis=0), axis=1)
    return np.asarray(rate_errors[deviations <= BIAS_OUTLIER_FACTOR * np.median(deviations)].mean(axis=0))


def _integrate_between_frames(stamps_ns: Array, rates: Array, frame_stamps_ns: Array) -> Array:
    """Return the rotations (N - 1, 3, 3) between N frames by the trapezoidal rule; NaN where samples are missing."""
    rotation_vectors = (rates[:-1] + rates[1:]) / 2 * np.diff(stamps_ns)[:, None] / 1e9
    poses = Trajectory(stamps_ns, _compose_rotations(Rotation.from_rotvec(rotation_vectors).as_matrix())).interpolate(
        frame_stamps_ns
    )
    return compute_relative_poses(poses[:-1], poses[1:])[:, :3, :3]


def _compose_rotations(steps: Array) -> Array:
    """Return the poses (N + 1, 4, 4), without translation, from composing the rotations `steps` (N, 3, 3)."""
    poses = np.tile(np.eye(4), (len(steps) + 1, 1, 1))
    poses[1:, :3, :3] = list(accumulate(steps, np.matmul))
    return poses
