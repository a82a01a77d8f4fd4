"""The table that every pose is estimated from: points of a reference frame, and the current camera's rays to them.

An inverse depth is the reciprocal of a point's distance along its ray. It is zero at infinity, and its noise is nearly
the same for near and far points. Rays make the same geometry serve every lens.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from xfeat_ros.geometry.lenses import Lens, differentiate_ray, unproject_pixel
from xfeat_ros.geometry.linear_algebra import (
    Vector,
    add_scaled,
    compute_norm,
    dot,
    load_vector,
    scale_vector,
    store_vector,
)
from xfeat_ros.geometry.rolling_shutter import compensate_vector, compute_row_time
from xfeat_ros.utils.arrays import Array, Double1D, Float2D, Float3D, Int1D, Row, define_table
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.selection import sort_by_key
from xfeat_ros.utils.tiles import rank_within_tiles

MOVING = -1  # the static count of a point on a moving object
CORNER_SIGMA_PX = 1.0  # A match that is this precise in every direction lies on a corner.
SUFFICIENT_CORNER_COUNT = 120
MIN_TRUSTED_COUNT = 20
SAMPLE_SIZE = 96

CORRESPONDENCE = define_table(
    # The point, in the reference frame. Its ray defines it, so all noise lies in the observation and in the depth.
    origin=(float, (3,)),
    ray=(float, (3,)),  # unit, with rolling-shutter compensation
    inverse_depth=float,
    inverse_depth_sigma=float,
    has_depth=bool,  # The inverse depth is precise enough for PnP.
    static_count=int,  # of consecutive frames in which it was an inlier, or MOVING
    # The observation, in the current camera's frame.
    bearing=(float, (3,)),  # unit; NaN outside the lens model's range
    long_axis=(float, (3,)),  # the semi-axes of the bearing's one-sigma error ellipse
    short_axis=(float, (3,)),
    row_time=float,
    sigma_px=float,  # the length of the short axis; infinite if either ray is NaN
)
CorrespondenceTable = Annotated[Array, CORRESPONDENCE, 1]


class Correspondences(NamedTuple):
    """M rows of `CORRESPONDENCE`, with their order and their statistics."""

    rows: CorrespondenceTable
    # Any prefix of these indices (M,) covers the image uniformly, with each tile's most precise rows first. Hypotheses
    # are scored on a prefix, so that a richly textured object counts for its area. Static points precede new ones.
    uniform_order: Int1D
    trusted_count: int  # of the prefix that hypotheses come from: the static points, or else all that do not move
    min_trusted_static_count: int  # the static count that defines that prefix
    depth_count: int
    moving_count: int
    covariance_inflation: float  # One with enough corners, and larger with fewer: errors along edges are correlated.
    median_sigma_px: float
    pixel_rad: float  # the angle that one pixel of the image for patches spans


def index_correspondences(rows: Array, pixel_rad: float) -> Correspondences:
    """Return the `Correspondences` of `rows` (M,)."""
    return _index_rows(rows, rows["sigma_px"].argsort(), pixel_rad)


@subroutine
def get_uniform_subset(correspondences: Correspondences) -> Array:
    """Return the indices of the more uniformly distributed half of the trusted rows."""
    count = min(correspondences.trusted_count, max(SAMPLE_SIZE, len(correspondences.rows) // 2))
    return correspondences.uniform_order[:count]


@subroutine
def get_trusted_sample(correspondences: Correspondences, size: int) -> Array:
    """Return the indices of at most `size` trusted rows that cover the image uniformly."""
    return correspondences.uniform_order[: min(size, correspondences.trusted_count)]


@subroutine
def _compute_error_axes(by_x: Vector, by_y: Vector, covariance: Array) -> tuple[Vector, Vector]:
    """Return the long and the short semi-axis of a pixel's `covariance` (2, 2), mapped by its ray's derivatives."""
    a = math.sqrt(np.float64(covariance[0, 0]))  # the Cholesky factor is [[a, 0], [b, c]]
    b = covariance[0, 1] / a
    u = add_scaled(scale_vector(by_x, a), by_y, b)
    v = scale_vector(by_y, math.sqrt(covariance[1, 1] - b * b))
    half_difference, product = (dot(u, u) - dot(v, v)) / 2, dot(u, v)
    diagonal = math.sqrt(half_difference**2 + product**2) + abs(half_difference) + 1e-150
    cosine, sine = (diagonal, product) if half_difference >= 0 else (product, diagonal)
    norm = math.sqrt(cosine**2 + sine**2)
    cosine, sine = cosine / norm, sine / norm
    return add_scaled(scale_vector(u, cosine), v, sine), add_scaled(scale_vector(v, cosine), u, -sine)


@kernel
def build_observation_rows(lens: Lens, points: Float2D, covariances: Float3D, pixel_rad: float) -> Array:
    """Return rows (M,) that observe `points` (M, 2) with `covariances` (M, 2, 2). The other columns are zero."""
    rows = np.zeros(len(points), CORRESPONDENCE)
    for i in range(len(rows)):
        row = rows[i]
        x, y = np.float64(points[i, 0]), np.float64(points[i, 1])
        bearing = unproject_pixel(lens, x, y)
        by_x, by_y = differentiate_ray(lens, bearing, x, y)
        long_axis, short_axis = _compute_error_axes(by_x, by_y, covariances[i])
        store_vector(row.bearing, bearing)
        store_vector(row.long_axis, long_axis)
        store_vector(row.short_axis, short_axis)
        row.row_time = compute_row_time(y, lens.height)
        row.sigma_px = compute_norm(short_axis) / pixel_rad
    return rows


@subroutine
def set_reference_point(row: Row, ray: Vector, inverse_depth: float, sigma: float, has_depth: bool) -> None:
    """Write the point's columns of an observation `row`."""
    store_vector(row.ray, ray)
    row.inverse_depth = inverse_depth
    row.inverse_depth_sigma = sigma
    if math.isnan(ray[0] + row.sigma_px):
        row.sigma_px = math.inf
    row.has_depth = has_depth and row.sigma_px < math.inf


@subroutine
def gather_compensated_rows(rows: Array, indices: Array, readout_rotation: Vector) -> Array:
    """Return `rows[indices]`, with the observations rotated to the time of the middle row."""
    gathered = np.empty(len(indices), CORRESPONDENCE)
    for k in range(len(indices)):
        gathered[k] = rows[indices[k]]
        row = gathered[k]
        for vector in (row.bearing, row.long_axis, row.short_axis):
            store_vector(vector, compensate_vector(load_vector(vector), row.row_time, readout_rotation))
    return gathered


@kernel
def compensate_rows(rows: CorrespondenceTable, readout_rotation: Double1D) -> Array:
    """Return a copy of `rows` (M,), with the observations rotated to the time of the middle row."""
    return gather_compensated_rows(rows, np.arange(len(rows)), load_vector(readout_rotation))


@subroutine
def _compute_uniform_order(rows: Array, by_precision: Array) -> Array:
    """Return `Correspondences.uniform_order`. `by_precision` (M,) sorts `rows` by `sigma_px`."""
    count = len(rows)
    classes = np.empty(count, np.int64)
    for k in range(count):
        static_count = rows[by_precision[k]].static_count
        classes[k] = (static_count <= 0) + (static_count < 0)
    by_class, _ = sort_by_key(classes, 3)
    points = np.empty((count, 2))
    for k in range(count):
        ray = rows[by_precision[by_class[k]]].ray
        points[k, 0], points[k, 1] = ray[0], ray[1]
    ranks = rank_within_tiles(points)
    for k in range(count):
        ranks[k] += count * classes[by_class[k]]
    order, _ = sort_by_key(ranks, 3 * count + 1)
    for k in range(count):
        order[k] = by_precision[by_class[order[k]]]
    return order


@kernel
def _index_rows(rows: CorrespondenceTable, by_precision: Int1D, pixel_rad: float) -> Correspondences:
    static_count = moving_count = depth_count = corner_count = 0
    for i in range(len(rows)):
        row = rows[i]
        static_count += row.static_count > 0
        moving_count += row.static_count == MOVING
        depth_count += row.has_depth
        corner_count += compute_norm(load_vector(row.long_axis)) < CORNER_SIGMA_PX * pixel_rad
    trusted_count, min_static_count = len(rows), MOVING
    if static_count >= MIN_TRUSTED_COUNT:
        trusted_count, min_static_count = static_count, 1
    elif len(rows) - moving_count >= MIN_TRUSTED_COUNT:
        trusted_count, min_static_count = len(rows) - moving_count, 0
    return Correspondences(
        rows,
        _compute_uniform_order(rows, by_precision),
        trusted_count,
        min_static_count,
        depth_count,
        moving_count,
        max(1.0, SUFFICIENT_CORNER_COUNT / (corner_count + 1)),
        rows[by_precision[len(rows) // 2]].sigma_px if len(rows) else math.inf,
        pixel_rad,
    )
