"""The essential-matrix model of two views. OpenCV's RANSAC finds it, and Gauss-Newton on the rays refines it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from xfeat_ros.estimation.least_squares import CUTOFF_SIGMAS, invert_information
from xfeat_ros.estimation.two_view_solvers import optimise_essential, triangulate_rows
from xfeat_ros.utils.arrays import Array, compute_upper_median

RANSAC_CONFIDENCE = 0.99
MIN_FORWARD = 0.25  # RANSAC works on the image plane, which rays near 90 degrees do not reach.


@dataclass(frozen=True)
class EssentialModel:
    """A motion with a translation, fitted to M matches, in the keyframe's optical frame."""

    rotation: Array  # (3, 3) keyframe from camera
    direction: Array  # (3,) unit
    system: Array  # (6, 7) normal equations at a residual scale of one
    chi2: Array  # (M,)
    residual_scale: float
    inverse_depths: Array  # (M,) from the keyframe, in baselines

    def compute_cost(self, residual_scale: float, indices: Array | None = None) -> float:
        """Return a soft count of the matches, or of those at `indices`, that this model does not explain."""
        chi2 = self.chi2 if indices is None else self.chi2[indices]
        return float((chi2 / (chi2 + (CUTOFF_SIGMAS * residual_scale) ** 2)).sum())

    @cached_property
    def covariance(self) -> Array:
        """(6, 6) if the matches' errors were independent; zero along `direction`."""
        projection = np.eye(6)
        projection[:3, :3] -= self.direction[:, None] * self.direction
        covariance: Array = self.residual_scale**2 * projection @ invert_information(self.system) @ projection
        return covariance

    @property
    def direction_sigma_rad(self) -> float:
        return math.sqrt(max(0.0, self.covariance[:3, :3].trace()))


def run_essential_ransac(
    rows: Array, pixel_rad: float, residual_scale: float, iteration_count: int
) -> tuple[Array, Array] | None:
    """Return a rotation (3, 3) and a direction (3,) of either sign by five-point RANSAC, or None."""
    is_forward = (rows["ray"][:, 2] > MIN_FORWARD) & (rows["bearing"][:, 2] > MIN_FORWARD)
    if is_forward.sum() < 8:
        return None
    current, keyframe = (rows[name][is_forward, :2] / rows[name][is_forward, 2:] for name in ("bearing", "ray"))
    threshold = CUTOFF_SIGMAS * residual_scale * compute_upper_median(rows["sigma_px"]) * pixel_rad
    try:
        essential, _ = cv2.findEssentialMat(
            current, keyframe, np.eye(3), cv2.USAC_FAST, RANSAC_CONFIDENCE, threshold, iteration_count
        )
    except cv2.error:  # It raises on some degenerate samples.
        return None
    if essential is None or not np.isfinite(essential).all():
        return None
    first, second, direction = cv2.decomposeEssentialMat(essential[:3])
    # The wrong rotation is half a turn about the baseline, which separates the rays of each match widely.
    rotation = max(first, second, key=lambda candidate: float(np.vdot(rows["ray"], rows["bearing"] @ candidate.T)))
    return rotation, direction.ravel()


def refine_essential(
    rows: Array, rotation: Array, direction: Array, max_scale: float = math.inf, selects_sign: bool = True
) -> EssentialModel:
    """Return the nearest robust optimum. With `selects_sign`, its direction puts most points in front."""
    rotation = rotation.copy()
    direction = direction / math.hypot(*direction)
    system, residual_scale = optimise_essential(rows, rotation, direction, max_scale)
    chi2, inverse_depths = triangulate_rows(rows, rotation, direction, selects_sign)
    return EssentialModel(rotation, direction, system, chi2, residual_scale, inverse_depths)


def evaluate_essential(rows: Array, model: EssentialModel) -> EssentialModel:
    """Return the motion of `model` with the residuals and the depths of other `rows`."""
    chi2, inverse_depths = triangulate_rows(rows, model.rotation, model.direction, False)
    return replace(model, chi2=chi2, inverse_depths=inverse_depths)
