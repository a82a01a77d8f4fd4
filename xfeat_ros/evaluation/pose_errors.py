"""Errors of estimated poses against the ground truth."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.geometry.covariance import has_translation
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.utils.arrays import Array

MIN_TRAVEL_M = 0.02  # Below this, the ground truth's own direction is mostly noise.
CHI2_95 = {3: 7.815, 6: 12.592}  # the 95% quantile of chi-squared, by degrees of freedom


@dataclass(frozen=True)
class FrameErrors:
    """The errors of one relative pose. An unavailable value, such as a length without metric scale, is NaN."""

    rotation_error_deg: float
    direction_error_deg: float
    translation_error_m: float
    rotation_bound_deg: float  # the radius of the covariance's 95% ellipsoid in the direction of the error
    translation_bound_m: float
    bound_ratio: float  # the full error divided by its 95% bound; below 1 if the pose is inside the bound

    @classmethod
    def from_poses(cls, pose: Array, truth: Array, covariance: Array | None, metric: bool) -> "FrameErrors":
        """Return the errors of `pose` (4, 4) against `truth` (4, 4), with bounds from `covariance` (6, 6)."""
        if not np.isfinite(truth).all():
            return cls(*[np.nan] * 6)
        error = subtract_poses(pose, truth)
        bounds = [np.nan, np.nan]
        ratio = np.nan
        if covariance is not None:
            estimated_axes = slice(0 if metric and has_translation(covariance) else 3, 6)
            ratio = _compute_bound_ratio(error[estimated_axes], covariance[estimated_axes, estimated_axes])
            for index, axes in enumerate((slice(3, 6), slice(0, 3))[: 1 if estimated_axes.start else 2]):
                direction = error[axes] if error[axes].any() else np.ones(3)
                bounds[index] = np.linalg.norm(direction) / _compute_bound_ratio(direction, covariance[axes, axes])
        rotation_deg = compute_rotation_errors_deg(pose[None], truth[None])[0]
        direction_deg = compute_direction_errors_deg(pose[None], truth[None])[0]
        translation_m = float(np.linalg.norm(error[:3])) if metric else np.nan
        return cls(rotation_deg, direction_deg, translation_m, np.degrees(bounds[0]), bounds[1], ratio)


def _compute_bound_ratio(error: Array, covariance: Array) -> float:
    """Return the Mahalanobis norm of `error` divided by its 95% bound, or NaN if `covariance` is singular."""
    try:
        return float(np.sqrt(abs(error @ np.linalg.solve(covariance, error)) / CHI2_95[len(error)]))
    except np.linalg.LinAlgError:  # A recorded message may have an all-zero covariance.
        return np.nan


def compute_rotation_errors_deg(poses: Array, truths: Array) -> Array:
    """Return the rotation angles (N,) between `poses` and `truths` (N, 4, 4); NaN where either is NaN."""
    chords = np.linalg.norm(poses[:, :3, :3] - truths[:, :3, :3], axis=(1, 2)) / np.sqrt(8)
    errors: Array = np.degrees(2 * np.arcsin(np.minimum(chords, 1)))
    return errors


def compute_direction_errors_deg(poses: Array, truths: Array) -> Array:
    """Return the angles (N,) between the translations of `poses` and `truths` (N, 4, 4).

    The angle is 90 for a zero translation, and NaN where the true translation is at most `MIN_TRAVEL_M`.
    """
    translation = poses[:, :3, 3]
    true_translation = truths[:, :3, 3]
    angles = np.arctan2(
        np.linalg.norm(np.cross(translation, true_translation), axis=1), np.sum(translation * true_translation, axis=1)
    )
    errors = np.where(np.linalg.norm(translation, axis=1) == 0, 90, np.degrees(angles))
    return np.where(np.linalg.norm(true_translation, axis=1) > MIN_TRAVEL_M, errors, np.nan)
