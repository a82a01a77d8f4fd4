"""A camera's pose from points with depths. A prediction or OpenCV's RANSAC gives it, and a kernel refines it."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from xfeat_ros.estimation.body_state import compute_angular_velocity
from xfeat_ros.estimation.correspondences import (
    MOVING,
    Correspondences,
    compensate_rows,
    gather_compensated_rows,
    get_trusted_sample,
)
from xfeat_ros.estimation.essential import MIN_FORWARD
from xfeat_ros.estimation.least_squares import CUTOFF_SIGMAS, compute_robust_weight, invert_normal_equations
from xfeat_ros.estimation.pnp_solver import INVALID_CHI2, Linearisation, solve_pose
from xfeat_ros.geometry.linear_algebra import (
    compute_norm,
    load_vector,
    multiply_matrices,
    scale_vector,
    store_vector,
)
from xfeat_ros.geometry.se3 import build_transform, from_rotation_vector, subtract_poses, to_rotation_vector
from xfeat_ros.utils.arrays import Array, Bool1D, Double1D, Double2D, compute_upper_median
from xfeat_ros.utils.jit import kernel, subroutine

MAX_DEPTH_RATIO = 100.0  # RANSAC needs positions, so points at infinity are moved to this many typical depths.
INLIER_SIGMAS = 1.25 * CUTOFF_SIGMAS  # Two residuals add up.
MAX_INLIER_ERROR_PX = 4.0
SUBSET_SIZE = 144
MAX_MEASURED_SIGMA_PX = 2.5
UNMEASURED_AXIS_FACTOR = 20.0  # scales a longer error axis, which all but removes its information
MAX_SHIFT_CHI2 = 50.0  # by which new points may move a pose from the optimum of the trusted subset
SAME_OPTIMUM_CHI2 = 12.6  # 95% for six degrees of freedom
NEW_POINT_WEIGHT = 0.1  # of a point without a history, relative to one that has been static for one frame
REGION_GRID_SIZE = 4  # regions along each side of the image


class ShutterModel(NamedTuple):
    """Gives the rotation of the camera during the readout of a frame."""

    readout_s: float
    angular_velocity: Double1D  # (3,) about the camera's axes: predicted, or measured
    is_measured: bool  # Otherwise it is derived again, from each hypothesis and the previous pose.
    previous_pose: Double2D  # (4, 4) of the camera, in the reference frame
    period_s: float  # since the previous pose; zero if unknown


class PnpFit(NamedTuple):
    """A pose that is fitted to M correspondences."""

    pose: Double2D  # (4, 4) reference frame from camera
    angular_velocity: Double1D  # (3,) that the rolling shutter was compensated for
    covariance: Double2D  # (6, 6) at a residual scale of one
    measured_covariance: Double2D  # (6, 6) the same from what patches measured; zero if there are enough corners
    spurious_information: Double2D  # (3, 3) on the translation, that noise in the depths alone would give
    residual_scale: float
    variance_factor: float  # of the disagreement between the image's regions, relative to `covariance`
    inliers: Bool1D  # (M,)
    inverse_depths: Double1D  # (M,) corrected by this view
    chi2: Double1D  # (M,)
    errors_px: Double1D  # (M,)
    inlier_count: int
    depth_inlier_count: int  # of the inliers with a depth
    informative_inlier_count: int  # of the inliers with a depth or an aligned patch


def run_pnp_ransac(
    correspondences: Correspondences, shutter: ShutterModel, order: Array, sample_size: int, iteration_count: int
) -> Array | None:
    """Return a pose (4, 4) from the first `sample_size` rows in `order` that have a depth, or None."""
    is_usable = correspondences.rows["has_depth"] & (correspondences.rows["bearing"][:, 2] > MIN_FORWARD)
    rows = correspondences.rows.take(order[is_usable[order]][:sample_size])
    if len(rows) < 6:
        return None
    rows = compensate_rows(rows, shutter.readout_s * shutter.angular_velocity)
    inverse_depths = np.maximum(rows["inverse_depth"], rows["inverse_depth"].mean() / MAX_DEPTH_RATIO + 1e-12)
    try:
        is_found, rotation_vector, translation, _ = cv2.solvePnPRansac(
            rows["origin"] + rows["ray"] / inverse_depths[:, None],
            rows["bearing"][:, :2] / rows["bearing"][:, 2:],
            np.eye(3),
            None,
            iterationsCount=iteration_count,
            reprojectionError=CUTOFF_SIGMAS * compute_upper_median(rows["sigma_px"]) * correspondences.pixel_rad,
            flags=cv2.SOLVEPNP_AP3P,
        )
    except cv2.error:  # It raises on some degenerate samples.
        return None
    if not (is_found and np.isfinite(rotation_vector + translation).all()):
        return None
    rotation = from_rotation_vector(-rotation_vector.ravel())
    return build_transform(rotation, -rotation @ translation.ravel())


def is_better_fit(fit: PnpFit, other: PnpFit, correspondences: Correspondences) -> bool:
    """Return True if `fit` wins a vote of a uniform subset, weighted by static counts. Moving points vote against."""
    static_counts = correspondences.rows["static_count"]
    subset = np.concatenate([correspondences.uniform_order[:SUBSET_SIZE], np.flatnonzero(static_counts == MOVING)])
    weights = np.where(static_counts[subset], static_counts[subset], NEW_POINT_WEIGHT)
    cutoff = (CUTOFF_SIGMAS * min(fit.residual_scale, other.residual_scale)) ** 2
    return bool(weights @ (1 / (fit.chi2[subset] + cutoff) - 1 / (other.chi2[subset] + cutoff)) > 0)


def is_same_optimum(fit: PnpFit, other: PnpFit) -> bool:
    """Return True if the poses of two fits differ by no more than their noise."""
    difference = subtract_poses(fit.pose, other.pose)
    chi2 = difference @ np.linalg.solve(fit.covariance, difference)
    return bool(chi2 < SAME_OPTIMUM_CHI2 * fit.residual_scale**2)


@subroutine
def _compute_shift_chi2(pose: Array, start: Array, system: Array) -> float:
    """Return the squared Mahalanobis distance from `start` to `pose` under the normal equations `system` (6, 7)."""
    rotation = to_rotation_vector(multiply_matrices(pose[:3, :3], start[:3, :3].T))
    shift = np.empty(6)
    for k in range(3):
        shift[k], shift[3 + k] = pose[k, 3] - start[k, 3], rotation[k]
    chi2 = 0.0
    for a in range(6):
        for b in range(6):
            chi2 += shift[a] * system[a, b] * shift[b]
    return chi2


@subroutine
def _compute_variance_factor(rows: Array, linearisation: Linearisation, scale: float, covariance: Array) -> float:
    """Return `PnpFit.variance_factor` from each region's gradient, in which errors that neighbours share add up."""
    jacobians, chi2 = linearisation.jacobians, linearisation.chi2
    left, top, right, bottom = 1.0, 1.0, -1.0, -1.0
    for i in range(len(rows)):
        if chi2[i] < INVALID_CHI2:
            x, y, _ = load_vector(rows[i].bearing)
            left, top, right, bottom = min(left, x), min(top, y), max(right, x + 1e-6), max(bottom, y + 1e-6)
    gradients = np.zeros((REGION_GRID_SIZE**2, 6))
    for i in range(len(rows)):
        if chi2[i] < INVALID_CHI2:
            x, y, _ = load_vector(rows[i].bearing)
            region = int(REGION_GRID_SIZE * (x - left) / (right - left))
            region += REGION_GRID_SIZE * int(REGION_GRID_SIZE * (y - top) / (bottom - top))
            weight = compute_robust_weight(chi2[i], scale)
            for j in (i, len(rows) + i):
                for a in range(6):
                    gradients[region, a] += weight * jacobians[a, j] * jacobians[6, j]
    total = 0.0
    for region in range(len(gradients)):
        for a in range(6):
            for b in range(6):
                total += gradients[region, a] * covariance[a, b] * gradients[region, b]
    return total / 6


@subroutine
def _compute_spurious_information(linearisation: Linearisation, scale: float) -> Array:
    """Return `PnpFit.spurious_information`."""
    jacobians, chi2, errors = linearisation.jacobians, linearisation.chi2, linearisation.relative_depth_errors
    information = np.zeros((3, 3))
    for i in range(len(errors)):
        weight = compute_robust_weight(chi2[i], scale) * errors[i] ** 2
        for j in (i, len(errors) + i):
            for a in range(3):
                for b in range(3):
                    information[a, b] += weight * jacobians[a, j] * jacobians[b, j]
    return information


@subroutine
def _compute_measured_covariance(rows: Array, inliers: Array, pose: Array, pixel_rad: float) -> Array:
    """Return `PnpFit.measured_covariance`. It overwrites `rows`.

    Along an edge, and on a bare surface, a match lies wherever a keypoint happened to be. Neighbours share that error,
    so it does not average out.
    """
    for i in range(len(rows)):
        row = rows[i]
        row.static_count = 0 if inliers[i] else MOVING
        for axis in (row.long_axis, row.short_axis):
            if compute_norm(load_vector(axis)) > MAX_MEASURED_SIGMA_PX * pixel_rad:
                store_vector(axis, scale_vector(load_vector(axis), UNMEASURED_AXIS_FACTOR))
    return invert_normal_equations(solve_pose(rows, pose, 0, math.inf, 0)[0])


@subroutine
def _build_fit(
    correspondences: Correspondences,
    rows: Array,
    pose: Array,
    angular_velocity: Array,
    solution: tuple[Array, float, Linearisation],
) -> PnpFit:
    """Return the fit of the compensated `rows` at `pose`, from the `solution` of `solve_pose`."""
    system, scale, linearisation = solution
    chi2 = linearisation.chi2[: len(rows)]
    errors_px = np.empty(len(rows))
    inliers = np.empty(len(rows), np.bool_)
    inlier_count = depth_count = informative_count = 0
    for i in range(len(rows)):
        errors_px[i] = math.sqrt(linearisation.squared_errors[i]) / correspondences.pixel_rad
        inliers[i] = (chi2[i] < (INLIER_SIGMAS * scale) ** 2) & (errors_px[i] < MAX_INLIER_ERROR_PX)
        inlier_count += inliers[i]
        depth_count += inliers[i] & rows[i].has_depth
        informative_count += inliers[i] & (rows[i].has_depth | (rows[i].sigma_px < MAX_MEASURED_SIGMA_PX))
    covariance = invert_normal_equations(system)
    variance_factor = _compute_variance_factor(rows, linearisation, scale, covariance)
    measured_covariance = np.zeros((6, 6))
    if correspondences.covariance_inflation > 1:
        measured_covariance = _compute_measured_covariance(rows, inliers, pose, correspondences.pixel_rad)
    return PnpFit(
        pose,
        angular_velocity,
        covariance,
        measured_covariance,
        _compute_spurious_information(linearisation, scale),
        scale,
        variance_factor,
        inliers,
        linearisation.inverse_depths,
        chi2,
        errors_px,
        inlier_count,
        depth_count,
        informative_count,
    )


@kernel
def optimise_pose(
    correspondences: Correspondences, shutter: ShutterModel, initial_pose: Double2D, max_steps: int
) -> PnpFit:
    """Return the robust optimum nearest to `initial_pose` (4, 4), or with no `max_steps` the fit of that pose.

    A uniform subset of the trusted rows is fitted first. Moving points then have no effect, and neither have new ones
    if they would shift the pose further than the subset allows.
    """
    subset = get_trusted_sample(correspondences, SUBSET_SIZE)
    subset_pose = initial_pose.copy()
    angular_velocity = shutter.angular_velocity
    is_velocity_final = shutter.is_measured
    while True:
        readout_rotation = scale_vector(load_vector(angular_velocity), shutter.readout_s)
        rows = gather_compensated_rows(correspondences.rows, subset, readout_rotation)
        subset_system, subset_scale, _ = solve_pose(rows, subset_pose, MOVING, math.inf, max_steps)
        if is_velocity_final:
            break
        angular_velocity = compute_angular_velocity(shutter.previous_pose, subset_pose, shutter.period_s)
        is_velocity_final = True

    rows = gather_compensated_rows(correspondences.rows, np.arange(len(correspondences.rows)), readout_rotation)
    for min_static_count in (0, correspondences.min_trusted_static_count):
        pose = subset_pose.copy()
        solution = solve_pose(rows, pose, min_static_count, subset_scale, max_steps)
        if _compute_shift_chi2(pose, subset_pose, subset_system) < MAX_SHIFT_CHI2 * subset_scale**2:
            break
    return _build_fit(correspondences, rows, pose, angular_velocity, solution)
