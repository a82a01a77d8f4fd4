"""The rotation-only model of two views."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.correspondences import (
    SAMPLE_SIZE,
    Correspondences,
    CorrespondenceTable,
    get_trusted_sample,
    get_uniform_subset,
)
from xfeat_ros.estimation.least_squares import solve_normal_equations
from xfeat_ros.estimation.two_view_solvers import optimise_rotation
from xfeat_ros.geometry.linear_algebra import (
    Matrix,
    Vector,
    add_scaled,
    compute_norm,
    cross,
    load_matrix,
    load_vector,
    multiply_vector,
    normalise_vector,
    rotate_in_place,
)
from xfeat_ros.utils.arrays import Array, Double2D, Row, compute_upper_median
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.selection import select_median

# Pairs of matches to try, as fractions of their count. With half the matches wrong, all 24 fail once in a thousand.
SAMPLE_FRACTIONS = np.random.default_rng(0).random((24, 2))
LEAST_SQUARES_STEPS = 2


class RotationModel(NamedTuple):
    """The rotation that best explains M matches by itself."""

    rotation: Array  # (3, 3) keyframe from camera
    system: Array  # (3, 4) normal equations at a residual scale of one
    chi2: Array  # (M,)
    residual_scale: float  # Parallax increases it.
    parallaxes_px: Array  # (M,) the image motion that the rotation does not explain
    parallax_px: float  # their median over the image


def fit_rotation(correspondences: Correspondences) -> RotationModel:
    """Return the model from least median of squares, refined by Gauss-Newton. A moving minority has no effect."""
    rows, subset = correspondences.rows, get_uniform_subset(correspondences)
    rotation = _find_least_median_rotation(rows.take(get_trusted_sample(correspondences, SAMPLE_SIZE)))
    _, _, scale = optimise_rotation(rows.take(subset), rotation, math.inf)
    system, chi2, _ = optimise_rotation(rows, rotation, scale)
    parallaxes_px = _compute_parallaxes(rows, rotation) / correspondences.pixel_rad
    return RotationModel(rotation, system, chi2, scale, parallaxes_px, compute_upper_median(parallaxes_px[subset]))


@subroutine
def _compute_parallax(row: Row, rotation: Matrix) -> float:
    """Return the distance between the ray of `row` and its rotated bearing."""
    return compute_norm(add_scaled(load_vector(row.ray), multiply_vector(rotation, load_vector(row.bearing)), -1.0))


@kernel
def _compute_parallaxes(rows: CorrespondenceTable, rotation: Double2D) -> Array:
    parallaxes = np.empty(len(rows))
    for i in range(len(rows)):
        parallaxes[i] = _compute_parallax(rows[i], load_matrix(rotation))
    return parallaxes


@subroutine
def _build_triad(first: Vector, second: Vector) -> Matrix:
    """Return the orthonormal basis of the sum and the difference of two unit vectors."""
    bisector = normalise_vector(add_scaled(first, second, 1.0))
    chord = normalise_vector(add_scaled(first, second, -1.0))
    return bisector, chord, cross(bisector, chord)


@kernel
def _find_least_median_rotation(rows: CorrespondenceTable) -> Array:
    """Return the rotation (3, 3) of two of `rows` that has the least median parallax, or the identity."""
    best, least_median = np.eye(3), math.inf
    parallaxes = np.empty(len(rows))
    for sample in range(len(SAMPLE_FRACTIONS)):
        first = rows[int(SAMPLE_FRACTIONS[sample, 0] * len(rows))]
        second = rows[int(SAMPLE_FRACTIONS[sample, 1] * len(rows))]
        target = _build_triad(load_vector(first.ray), load_vector(second.ray))
        source = _build_triad(load_vector(first.bearing), load_vector(second.bearing))
        rotation = np.zeros((3, 3))
        for k in range(3):
            for a in range(3):
                for b in range(3):
                    rotation[a, b] += target[k][a] * source[k][b]
        for i in range(len(rows)):
            parallaxes[i] = _compute_parallax(rows[i], load_matrix(rotation))
        median = select_median(parallaxes)
        if median < least_median:  # False for the NaN of a degenerate sample.
            best, least_median = rotation, median
    return best


@subroutine
def compute_median_parallax(correspondences: Correspondences, inliers: Array, pose: Array) -> float:
    """Return the median angle that the least-squares rotation of the `inliers` (M,), near `pose`, does not explain."""
    rows, subset = correspondences.rows, get_uniform_subset(correspondences)
    rotation = pose.copy()
    for _ in range(LEAST_SQUARES_STEPS):
        system = np.zeros((3, 4))
        for i in subset:
            if inliers[i]:
                bearing = multiply_vector(load_matrix(rotation), load_vector(rows[i].bearing))
                gradient = cross(load_vector(rows[i].ray), bearing)
                for a in range(3):
                    system[a, 3] += gradient[a]
                    for b in range(3):
                        system[a, b] += (a == b) - bearing[a] * bearing[b]
        rotate_in_place(rotation, load_vector(solve_normal_equations(system)[0]))
    parallaxes, count = np.empty(len(subset)), 0
    for i in subset:
        parallaxes[count] = _compute_parallax(rows[i], load_matrix(rotation))
        count += inliers[i]
    return select_median(parallaxes[:count]) if count else 0.0
