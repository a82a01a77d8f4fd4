"""Robust Gauss-Newton for the two motion models of two views, as kernels over `CORRESPONDENCE` rows.

A motion is the current camera's rotation and direction of translation in the keyframe's frame. Parameters are ordered
translation, then rotation, both along the keyframe's axes. The residual scale is estimated at each step, up to
`max_scale`.
"""

import math

import numpy as np

from xfeat_ros.estimation.correspondences import CorrespondenceTable
from xfeat_ros.estimation.least_squares import (
    CONVERGED_CHI2,
    CUTOFF_SIGMAS,
    MAX_STEPS,
    MEDIAN_2D,
    build_normal_equations,
    estimate_residual_scale,
    solve_normal_equations,
)
from xfeat_ros.geometry.linear_algebra import (
    Matrix,
    Vector,
    add_scaled,
    compute_norm,
    compute_trace,
    cross,
    dot,
    load_matrix,
    load_vector,
    multiply_vector,
    normalise_vector,
    rotate_in_place,
    scale_vector,
    store_vector,
)
from xfeat_ros.utils.arrays import Array, Double1D, Double2D, Row
from xfeat_ros.utils.jit import kernel, subroutine

MAX_DIRECTION_STEP = 0.4
# An essential matrix may fit a minority of the matches, as when a vehicle fills much of the view, so its residual scale
# comes from a lower quantile than the median.
LOWER_THIRD_1D = (1 / 3, 0.431)


@subroutine
def _rotate_observation(row: Row, rotation: Matrix) -> tuple[Vector, Vector, Vector]:
    """Return the bearing and the two error axes of `row`, in the keyframe's frame."""
    return (
        multiply_vector(rotation, load_vector(row.bearing)),
        multiply_vector(rotation, load_vector(row.long_axis)),
        multiply_vector(rotation, load_vector(row.short_axis)),
    )


@subroutine
def linearise_rotation(rows: Array, rotation: Array, jacobians: Array, chi2: Array) -> None:
    """Fill `jacobians` (4, 2M) and `chi2` (2M,). The residuals are the keyframe's ray along the two error axes."""
    matrix = load_matrix(rotation)
    for i in range(len(rows)):
        ray, j = load_vector(rows[i].ray), len(rows) + i
        _, u, v = _rotate_observation(rows[i], matrix)
        u, v = scale_vector(u, 1 / dot(u, u)), scale_vector(v, 1 / dot(v, v))
        jacobians[0, i], jacobians[1, i], jacobians[2, i] = cross(u, ray)
        jacobians[0, j], jacobians[1, j], jacobians[2, j] = cross(v, ray)
        jacobians[3, i], jacobians[3, j] = dot(u, ray), dot(v, ray)
        chi2[i] = chi2[j] = jacobians[3, i] ** 2 + jacobians[3, j] ** 2


@kernel
def optimise_rotation(rows: CorrespondenceTable, rotation: Double2D, max_scale: float) -> tuple[Array, Array, float]:
    """Refine a pure `rotation` in place. Return the normal equations (3, 4), chi2 (M,) and the residual scale."""
    jacobians = np.empty((4, 2 * len(rows)))
    chi2 = np.empty(2 * len(rows))
    scale = max_scale
    for remaining_count in range(MAX_STEPS, -1, -1):
        linearise_rotation(rows, rotation, jacobians, chi2)
        scale = min(scale, estimate_residual_scale(chi2, MEDIAN_2D))
        system = build_normal_equations(jacobians, chi2, scale)
        step, decrease = solve_normal_equations(system)
        if not (decrease > CONVERGED_CHI2 * scale**2 and remaining_count):
            break
        rotate_in_place(rotation, load_vector(step))
    return system, chi2[: len(rows)], scale


@subroutine
def linearise_essential(rows: Array, rotation: Array, baseline: Vector, jacobians: Array, chi2: Array) -> None:
    """Fill `jacobians` (7, M) and `chi2` (M,).

    The residual is the bearing's distance from its epipolar plane, over the extent of its error ellipse in that
    direction. It does not depend on the sign or the length of `baseline`.
    """
    matrix = load_matrix(rotation)
    for i in range(len(rows)):
        ray = load_vector(rows[i].ray)
        bearing, u, v = _rotate_observation(rows[i], matrix)
        normal = cross(baseline, ray)
        across_u, across_v = dot(u, normal), dot(v, normal)
        inverse_sigma = 1 / math.sqrt(across_u**2 + across_v**2 + 1e-30)
        error = dot(bearing, normal) * inverse_sigma
        correction = -error * inverse_sigma
        corrected = add_scaled(add_scaled(bearing, u, correction * across_u), v, correction * across_v)
        by_normal = scale_vector(corrected, inverse_sigma)
        jacobians[0, i], jacobians[1, i], jacobians[2, i] = cross(ray, by_normal)
        jacobians[3, i], jacobians[4, i], jacobians[5, i] = cross(by_normal, normal)
        jacobians[6, i] = error
        chi2[i] = error * error


@kernel
def optimise_essential(
    rows: CorrespondenceTable, rotation: Double2D, direction: Double1D, max_scale: float
) -> tuple[Array, float]:
    """Refine `rotation` and the unit `direction` in place. Return the normal equations (6, 7) and residual scale."""
    jacobians = np.empty((7, len(rows)))
    chi2 = np.empty(len(rows))
    scale = max_scale
    for remaining_count in range(MAX_STEPS, -1, -1):
        baseline = load_vector(direction)
        linearise_essential(rows, rotation, baseline, jacobians, chi2)
        estimated_scale = estimate_residual_scale(chi2, LOWER_THIRD_1D)
        scale = min(scale, estimated_scale)  # A growing cutoff would let outliers pull the motion ever further.
        system = build_normal_equations(jacobians, chi2, scale)
        gauge_information = compute_trace(system, 0, 3)
        for a in range(3):  # Fix the baseline's length, which the residuals do not depend on.
            for b in range(3):
                system[a, b] += gauge_information * baseline[a] * baseline[b]
        step, decrease = solve_normal_equations(system)
        if not (decrease > CONVERGED_CHI2 * scale**2 and remaining_count):
            break
        fraction = min(1.0, MAX_DIRECTION_STEP / (compute_norm(load_vector(step)) + 1e-15))
        store_vector(direction, normalise_vector(add_scaled(baseline, load_vector(step), fraction)))
        rotate_in_place(rotation, scale_vector(load_vector(step[3:]), fraction))
    return system, estimated_scale


@kernel
def triangulate_rows(
    rows: CorrespondenceTable, rotation: Double2D, direction: Double1D, selects_sign: bool
) -> tuple[Array, Array]:
    """Return chi2 (M,) and the inverse depths (M,), with the baseline as the unit of length.

    With `selects_sign`, the sign of `direction` is set in place to put most points in front. A point behind the cameras
    has its parallax as an additional residual.
    """
    matrix, baseline = load_matrix(rotation), load_vector(direction)
    chi2, parallaxes, inverse_depths = np.empty(len(rows)), np.empty(len(rows)), np.empty(len(rows))
    cheirality = 0.0
    for i in range(len(rows)):
        ray = load_vector(rows[i].ray)
        bearing, u, v = _rotate_observation(rows[i], matrix)
        normal = cross(baseline, ray)
        along = cross(normal, ray)
        chi2[i] = dot(bearing, normal) ** 2 / (dot(u, normal) ** 2 + dot(v, normal) ** 2 + 1e-30)
        parallaxes[i] = dot(bearing, along) / math.sqrt(dot(u, along) ** 2 + dot(v, along) ** 2 + 1e-30)
        inverse_depths[i] = dot(bearing, along) / (dot(cross(baseline, bearing), normal) + 1e-30)
        cheirality += parallaxes[i] / (abs(parallaxes[i]) + CUTOFF_SIGMAS)
    sign = -1.0 if selects_sign and cheirality < 0 else 1.0
    store_vector(direction, scale_vector(baseline, sign))
    for i in range(len(rows)):
        inverse_depths[i] *= sign
        chi2[i] += min(0.0, sign * parallaxes[i]) ** 2
    return chi2, inverse_depths
