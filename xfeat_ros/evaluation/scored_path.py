"""An estimated path, of this tracker or another system, paired with its ground truth."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation import paths
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.utils.arrays import Array

# The ground truth is in another frame if a rotation by more than MAX_EXTRINSICS_ERROR_DEG reduces the rotation
# residuals by more than the factor MIN_RESIDUAL_RATIO.
MAX_EXTRINSICS_ERROR_DEG = 15
MIN_RESIDUAL_RATIO = 3
MIN_ROTATION_DEG = 1


@dataclass(frozen=True)
class ScoredPath:
    """The poses of N frames. A frame without a pose repeats the last pose, so that a loss worsens every metric."""

    stamps_ns: Array  # (N,)
    poses: Array  # (N, 4, 4)
    has_pose: Array  # (N,) bool
    in_metres: Array  # (N,) bool: True after the last pose without metric scale
    truth: Array  # (N, 4, 4) NaN where unknown

    @classmethod
    def from_poses(cls, stamps_ns: Array, poses: Array, segments: Array, metric: Array, truth: Array) -> "ScoredPath":
        """Join the segments of `poses` (N, 4, 4), which are NaN for frames without a pose, into a path."""
        has_pose = np.isfinite(poses[:, 0, 0])
        in_metres = np.arange(len(poses)) > np.flatnonzero(has_pose & ~metric).max(initial=-1)
        in_metres &= (in_metres & has_pose).any()
        return cls(stamps_ns, paths.join_segments(poses, segments, metric), has_pose, in_metres, truth)

    @cached_property
    def has_truth(self) -> Array:
        has_truth: Array = np.isfinite(self.truth[:, 0, 0])
        return has_truth

    @cached_property
    def is_metric(self) -> bool:
        return bool((self.has_pose & self.in_metres & self.has_truth).any())

    @cached_property
    def frames_per_second(self) -> int:
        periods_ns = np.diff(self.stamps_ns)
        return max(1, round(1e9 / np.median(periods_ns[periods_ns > 0]))) if (periods_ns > 0).any() else 1

    def estimate_extrinsics_error_deg(self) -> float:
        """Return the angle between the path's and the ground truth's body frames, or 0 if it is not significant."""
        return _estimate_extrinsics_error_deg(self.poses, self.truth, max(1, self.frames_per_second // 5))

    def compute_drift(self) -> tuple[Array, Array]:
        """Return each frame's error as (metres (N,), degrees (N,)), after aligning the first scored pose."""
        is_scored = self._is_scored
        aligned_poses = np.full_like(self.poses, np.nan)
        first_index = (
            np.argmax(is_scored & self.has_pose) if (is_scored & self.has_pose).any() else np.argmax(is_scored)
        )
        aligned_poses[is_scored] = (
            self.truth[first_index] @ np.linalg.inv(self.poses[first_index]) @ self.poses[is_scored]
        )
        errors_m = np.linalg.norm((aligned_poses - self.truth)[:, :3, 3], axis=1)
        errors_deg = compute_rotation_errors_deg(aligned_poses, self.truth)
        return errors_m if self.is_metric else np.full_like(errors_m, np.nan), errors_deg

    def align_positions(self) -> Array:
        """Return the positions (N, 3) aligned to the ground truth: by SE(3) if all are in metres, else by Sim(3)."""
        positions = np.full((len(self.poses), 3), np.nan)
        has_truth = self.has_truth
        positions[has_truth] = paths.align_points(
            self.poses[has_truth, :3, 3], self.truth[has_truth, :3, 3], not self.in_metres.all()
        )
        return positions

    def compute_metrics(self) -> dict[str, float | None]:
        """Return the ATE, RPE, final error, KITTI drift and path length by name. An unavailable value is None."""
        poses = self.poses
        truth = self.truth
        is_scored = self._is_scored
        delta_frames = self.frames_per_second
        drift_percent, drift_deg = paths.compute_kitti_drift(poses[is_scored], truth[is_scored])
        final_m, final_deg = (errors[is_scored][-1] for errors in self.compute_drift())
        scale_free_metrics = {
            "ate_scaled_m": paths.compute_ate_m(poses[self.has_truth], truth[self.has_truth], free_scale=True),
            "path_length_m": np.linalg.norm(np.diff(truth[is_scored, :3, 3], axis=0), axis=1).sum(),
            "final_error_deg": final_deg,
            "rpe_deg": paths.compute_rpe(poses, truth, delta_frames)[1],
            "kitti_drift_deg_per_100m": drift_deg,
        }
        scale_dependent_metrics = {
            "ate_m": paths.compute_ate_m(poses[is_scored], truth[is_scored]),
            "final_error_m": final_m,
            "rpe_m": paths.compute_rpe(poses[self.in_metres], truth[self.in_metres], delta_frames)[0],
            "kitti_drift_percent": drift_percent,
        }
        metrics = scale_free_metrics | (
            scale_dependent_metrics if self.is_metric else dict.fromkeys(scale_dependent_metrics, math.nan)
        )
        return {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}

    @property
    def _is_scored(self) -> Array:
        return self.has_truth & self.in_metres if self.is_metric else self.has_truth


def _estimate_extrinsics_error_deg(path: Array, truth: Array, delta_frames: int) -> float:
    """Return the angle between the body frames of `path` and `truth` (N, 4, 4), or 0 if it is not significant.

    The rotation between the frames is fitted to the rotation vectors of all motions over `delta_frames` frames.
    """
    steps, true_steps = (
        compute_relative_poses(poses[:-delta_frames], poses[delta_frames:])[:, :3, :3] for poses in (path, truth)
    )
    if not (has_truth := np.isfinite(true_steps[:, 0, 0])).any():
        return 0
    rotations_deg, true_rotations_deg = (
        Rotation.from_matrix(matrices[has_truth]).as_rotvec(degrees=True) for matrices in (steps, true_steps)
    )
    is_rotating = (
        np.minimum(np.linalg.norm(rotations_deg, axis=1), np.linalg.norm(true_rotations_deg, axis=1)) > MIN_ROTATION_DEG
    )
    if is_rotating.sum() < 5:
        return 0
    rotations_deg = rotations_deg[is_rotating]
    true_rotations_deg = true_rotations_deg[is_rotating]
    # The regularisation selects the smallest solution when all rotations share one axis.
    cross_covariance = true_rotations_deg.T @ rotations_deg
    u, _, vt = np.linalg.svd(cross_covariance + 1e-3 * np.linalg.norm(cross_covariance) * np.eye(3))
    truth_from_path = Rotation.from_matrix(u * [1, 1, np.linalg.det(u @ vt)] @ vt)
    residual_deg = float(np.median(np.linalg.norm(rotations_deg - true_rotations_deg, axis=1)))
    fitted_residual_deg = float(
        np.median(np.linalg.norm(truth_from_path.apply(rotations_deg) - true_rotations_deg, axis=1))
    )
    angle_deg = math.degrees(truth_from_path.magnitude())
    min_residual_deg = math.radians(MAX_EXTRINSICS_ERROR_DEG) * np.median(np.linalg.norm(rotations_deg, axis=1))
    is_significant = residual_deg > MIN_RESIDUAL_RATIO * fitted_residual_deg and residual_deg > min_residual_deg
    return angle_deg if is_significant else 0
