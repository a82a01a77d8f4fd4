"""Robust Gauss-Newton for a camera's pose from `CORRESPONDENCE` rows.

A point lies on the ray r from the origin o, at the inverse depth q. A camera at t sees it along p = r + q (o - t). The
two residuals are p / |p| along the observed bearing's error axes, in their lengths. The uncertainty of q is
marginalised, which stretches the residuals' covariance along the epipolar line. So one formula serves near points, far
points and points without any depth.

The parameters are the translation and then the rotation, both along the reference frame's axes.
"""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.least_squares import (
    CONVERGED_CHI2,
    MEDIAN_2D,
    build_normal_equations,
    estimate_residual_scale,
    solve_normal_equations,
)
from xfeat_ros.geometry.linear_algebra import (
    add_scaled,
    cross,
    dot,
    load_matrix,
    load_translation,
    load_vector,
    multiply_vector,
    rotate_in_place,
    scale_vector,
)
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine

# The Jacobian uses a point's corrected depth only where this view determines it to so many sigmas. Less is noise.
OBSERVABLE_DEPTH_SIGMAS = 3.0
INVALID_CHI2 = 1e12  # of a point behind the camera, or outside the lens model


class Linearisation(NamedTuple):
    """Of M rows. Row i has the residuals i and M + i, which share one chi2."""

    jacobians: Array  # (7, 2M) by the six parameters, and then the residuals
    chi2: Array  # (2M,)
    squared_errors: Array  # (M,) in radians squared, after correcting the depth
    inverse_depths: Array  # (M,) corrected by this view
    relative_depth_errors: Array  # (M,) of the inverse depths that the Jacobians use


@subroutine
def allocate_linearisation(count: int) -> Linearisation:
    return Linearisation(
        np.empty((7, 2 * count)), np.empty(2 * count), np.empty(count), np.empty(count), np.empty(count)
    )


@subroutine
def linearise_pose(rows: Array, pose: Array, min_static_count: int, output: Linearisation) -> None:
    """Fill `output` for the camera at `pose` (4, 4). Rows below `min_static_count` get a chi2, but zero Jacobians."""
    jacobians, chi2, squared_errors, inverse_depths, relative_depth_errors = output
    rotation, position = load_matrix(pose), load_translation(pose)
    for i in range(len(rows)):
        row = rows[i]
        prior, sigma = row.inverse_depth, row.inverse_depth_sigma
        ray, offset = load_vector(row.ray), add_scaled(load_vector(row.origin), position, -1.0)
        expected = add_scaled(ray, offset, prior)
        u = multiply_vector(rotation, load_vector(row.long_axis))
        v = multiply_vector(rotation, load_vector(row.short_axis))
        uu, vv, norm = dot(u, u), dot(v, v), math.sqrt(dot(expected, expected))
        u, v = scale_vector(u, 1 / (norm * uu)), scale_vector(v, 1 / (norm * vv))

        # Correct the inverse depth. A negative one is penalised.
        error_u, error_v = dot(u, expected), dot(v, expected)
        by_depth_u, by_depth_v = sigma * dot(u, offset), sigma * dot(v, offset)
        depth_information = by_depth_u**2 + by_depth_v**2
        shift_sigmas = -(by_depth_u * error_u + by_depth_v * error_v) / (1 + depth_information)
        posterior = max(0.0, prior + sigma * shift_sigmas)
        cheirality_chi2 = min(0.0, prior / sigma + shift_sigmas) ** 2 * (1 + depth_information)
        error_u, error_v = error_u + shift_sigmas * by_depth_u, error_v + shift_sigmas * by_depth_v
        squared_errors[i] = error_u**2 * uu + error_v**2 * vv
        inverse_depths[i] = posterior

        # Whiten for the covariance I + dd', where d is `by_depth`, and linearise at the most likely depth.
        gain = depth_information / (depth_information + OBSERVABLE_DEPTH_SIGMAS**2)
        inverse_depth = prior + gain * (posterior - prior)
        point = add_scaled(ray, offset, inverse_depth)
        root = math.sqrt(1 + depth_information)
        epipolar_axis = scale_vector(add_scaled(scale_vector(u, by_depth_u), v, by_depth_v), -1 / (root * (root + 1)))
        u, v = add_scaled(u, epipolar_axis, by_depth_u), add_scaled(v, epipolar_axis, by_depth_v)
        point_chi2 = dot(u, expected) ** 2 + dot(v, expected) ** 2 + cheirality_chi2
        relative_depth_errors[i] = sigma / max(sigma, root * inverse_depth)
        if not (dot(multiply_vector(rotation, load_vector(row.bearing)), point) > 0 and point_chi2 < INVALID_CHI2):
            point_chi2 = INVALID_CHI2
            squared_errors[i] = math.pi**2
            inverse_depths[i] = prior
            relative_depth_errors[i] = 0.0
        if point_chi2 == INVALID_CHI2 or row.static_count < min_static_count:
            u = v = point = expected = 0.0, 0.0, 0.0
            inverse_depth = 0.0
        for j, axis in ((i, u), (len(rows) + i, v)):
            jacobians[0, j], jacobians[1, j], jacobians[2, j] = scale_vector(axis, -inverse_depth)
            jacobians[3, j], jacobians[4, j], jacobians[5, j] = cross(axis, point)
            jacobians[6, j] = dot(axis, expected)
            chi2[j] = point_chi2


@subroutine
def solve_pose(
    rows: Array, pose: Array, min_static_count: int, max_scale: float, max_steps: int
) -> tuple[Array, float, Linearisation]:
    """Refine `pose` in place. Return the final normal equations (6, 7), the residual scale and the linearisation."""
    linearisation = allocate_linearisation(len(rows))
    scale = max_scale
    while True:
        linearise_pose(rows, pose, min_static_count, linearisation)
        scale = min(scale, estimate_residual_scale(linearisation.chi2[: len(rows)], MEDIAN_2D))
        system = build_normal_equations(linearisation.jacobians, linearisation.chi2, scale)
        step, decrease = solve_normal_equations(system)
        if not (decrease > CONVERGED_CHI2 * scale**2 and max_steps):
            return system, scale, linearisation
        for k in range(3):
            pose[k, 3] += step[k]
        rotate_in_place(pose, (step[3], step[4], step[5]))
        max_steps -= 1
