"""Trajectory metrics. `path` and `truth` are poses (N, 4, 4) of the same frames."""

import numpy as np

from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.utils.arrays import Array

KITTI_LENGTHS_M = range(100, 900, 100)
KITTI_STEP_FRAMES = 10


def join_segments(poses: Array, segments: Array, metric: Array | None = None) -> Array:
    """Return `poses` (N, 4, 4) as one continuous path, given each frame's segment id in `segments` (N,).

    A frame without a pose (NaN) repeats the last pose, and a segment starts where the previous one ended. A segment
    that is `metric` (N,) already continues from its predecessor, and may include motion from an IMU or wheel odometry.
    """
    path = np.empty_like(poses)
    origin = np.eye(4)
    last_pose = np.eye(4)
    last_segment = None
    was_metric = False
    for index, has_pose in enumerate(np.isfinite(poses[:, 0, 0])):
        if has_pose:
            is_metric = metric is not None and metric[index]
            if is_metric and segments[index] - 1 == last_segment:
                origin = origin if was_metric else np.eye(4)
            elif segments[index] != last_segment:
                origin = last_pose @ np.linalg.inv(poses[index])
            last_pose = origin @ poses[index]
            last_segment = segments[index]
            was_metric = is_metric
        path[index] = last_pose
    return path


def align_points(points: Array, true_points: Array, free_scale: bool) -> Array:
    """Return `points` (N, 3) aligned to `true_points` by SE(3), or by Sim(3) if `free_scale` (Umeyama, 1991)."""
    centred_points = points - points.mean(axis=0)
    true_centroid = true_points.mean(axis=0)
    u, singular_values, vt = np.linalg.svd((true_points - true_centroid).T @ centred_points)
    handedness = np.array([1, 1, np.linalg.det(u @ vt)])
    scale = singular_values @ handedness / max(np.sum(centred_points**2), 1e-300) if free_scale else 1
    aligned_points: Array = scale * centred_points @ (u * handedness @ vt).T + true_centroid
    return aligned_points


def compute_ate_m(path: Array, truth: Array, free_scale: bool = False) -> float:
    """Return the absolute trajectory error: the RMS position error after `align_points`."""
    return compute_rms(
        np.linalg.norm(align_points(path[:, :3, 3], truth[:, :3, 3], free_scale) - truth[:, :3, 3], axis=1)
    )


def compute_step_errors(path: Array, truth: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the errors (metres (M,), degrees (M,)) of the motions from `starts` to `ends`; NaN where `truth` is."""
    steps = compute_relative_poses(path[starts], path[ends])
    true_steps = compute_relative_poses(truth[starts], truth[ends])
    errors_m = np.linalg.norm(steps[:, :3, 3] - true_steps[:, :3, 3], axis=1)
    return errors_m, compute_rotation_errors_deg(steps, true_steps)


def compute_rpe(path: Array, truth: Array, delta_frames: int) -> tuple[float, float]:
    """Return the relative pose error (metres, degrees): the RMS error of all motions over `delta_frames` frames."""
    starts = np.arange(max(0, len(path) - delta_frames))
    errors_m, errors_deg = compute_step_errors(path, truth, starts, starts + delta_frames)
    return compute_rms(errors_m), compute_rms(errors_deg)


def compute_kitti_drift(path: Array, truth: Array) -> tuple[float, float]:
    """Return the mean drift (percent, degrees per 100 m) over subpaths of 100 to 800 m; NaN for a shorter path."""
    travelled_m = np.r_[0, np.cumsum(np.linalg.norm(np.diff(truth[:, :3, 3], axis=0), axis=1))]
    starts, lengths_m = (
        grid.ravel() for grid in np.meshgrid(np.arange(0, len(path), KITTI_STEP_FRAMES), KITTI_LENGTHS_M)
    )
    ends = np.searchsorted(travelled_m, travelled_m[starts] + lengths_m, "right")
    if not (is_complete := ends < len(path)).any():
        return np.nan, np.nan
    errors_m, errors_deg = compute_step_errors(path, truth, starts[is_complete], ends[is_complete])
    return 100 * float(np.mean(errors_m / lengths_m[is_complete])), 100 * float(
        np.mean(errors_deg / lengths_m[is_complete])
    )


def compute_rms(values: Array) -> float:
    """Return the root mean square of the finite `values`, or NaN if there are none."""
    finite_values = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite_values**2))) if len(finite_values) else np.nan
