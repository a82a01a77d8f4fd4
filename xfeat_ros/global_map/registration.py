"""Registers a view against keyframes: matching, PnP, and the checks that tell a place from a similar one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.correspondences import CORRESPONDENCE, index_correspondences
from xfeat_ros.estimation.pnp import ShutterModel, optimise_pose, run_pnp_ransac
from xfeat_ros.global_map.tables import decode_descriptors
from xfeat_ros.global_map.uncertain_pose import UncertainPose, build_isotropic_covariance
from xfeat_ros.global_map.view import KEYPOINT_SIGMA_PX, View
from xfeat_ros.matching.nearest import find_mutual_nearest, find_mutual_nearest_around
from xfeat_ros.matching.neighbours import fit_local_warps
from xfeat_ros.utils.arrays import Array, compute_upper_median
from xfeat_ros.utils.workers import Workers

UNGUIDED_FEATURE_COUNT = 512  # the best of each side. They only have to give a first pose.
MIN_UNGUIDED_INLIERS = 12
MIN_INLIERS = 40
SEARCH_RADIUS_PX = 32.0  # so much larger than an inlier's error that few matches are inliers by chance
RANSAC_SAMPLE_SIZE = 64
RANSAC_ITERATION_COUNT = 40  # enough for matches that their neighbours support
MAX_RANSAC_ITERATION_COUNT = 500
POSITION_SIGMA_FRACTION = 0.005  # of a point's distance, where its uncertainty is not given
MAX_INITIAL_ERROR_PX = 8.0
MAX_STEP_COUNT = 8
# The same poster or machine in another place matches perfectly, but its surroundings do not. So most tiles of the image
# in which both sides have points must have inliers.
TILE_GRID_SIZE = 6
TILE_COUNT = TILE_GRID_SIZE**2
MAX_OCCLUDER_DISTANCE_RATIO = 0.8  # What stands in front of the map's surface is new, and is no evidence against it.
MIN_TILE_POINT_COUNT = 5
MIN_TILE_INLIER_FRACTION = 0.15
MIN_CONFIRMED_TILE_FRACTION = 0.5
MIN_CONFIRMED_TILE_COUNT = 8
MAX_SCALE_ERROR = 0.1  # of the view's own depths against the map's, which tells a scene from a picture of it
MIN_DEPTH_COUNT = 10
SIGMA_INFLATION = 2.0
# Two estimates of one place may differ by about this angle, and by the parallax of this angle, where a map is deformed.
TOLERANCE_RAD = math.radians(1.0)

NO_SHUTTER = ShutterModel(0.0, np.zeros(3), True, np.eye(4), 0.0)  # The rays of a view are already compensated.
SINGLE_THREAD = Workers(1)


class Reference(NamedTuple):
    """A keyframe's table of `POINT`, and its pose (4, 4) in the frame in which a view is registered."""

    points: Array
    pose: Array


class Registration(NamedTuple):
    estimate: UncertainPose
    inliers: Array  # (M,) of `CORRESPONDENCE`
    view_indices: Array  # (M,) of the inliers. A keypoint can match in several references.
    scene_distance_m: float

    @property
    def inlier_count(self) -> int:
        return len(np.unique(self.view_indices))

    def agrees_with(self, other: UncertainPose) -> bool:
        """Return True if `other` is the same place, allowing for the map's deformation."""
        tolerance = build_isotropic_covariance(TOLERANCE_RAD * self.scene_distance_m, TOLERANCE_RAD)
        return self.estimate.add_covariance(tolerance).is_consistent(other)


def find_initial_pose(view: View, reference: Reference) -> UncertainPose | None:
    """Return an unverified pose of `view`, from a search of the whole image, or None."""
    points = reference.points[:UNGUIDED_FEATURE_COUNT]
    point_indices, view_indices, _ = find_mutual_nearest(
        decode_descriptors(points), view.descriptors[:UNGUIDED_FEATURE_COUNT], SINGLE_THREAD
    )
    pixels = view.camera.project(points["ray"][point_indices])
    supported = _find_supported_matches(view, pixels, view_indices, is_guided=False)
    rows = _build_rows(view, view_indices[supported], points[point_indices[supported]], reference.pose)
    registration = _search_pose(rows, view_indices[supported], view.pixel_rad, MIN_UNGUIDED_INLIERS)
    return registration.estimate if registration else None


def register_points(positions: Array, bearings: Array, pixel_rad: float, min_inlier_count: int) -> Registration | None:
    """Return the pose of a camera that sees `positions` (M, 3) along the unit `bearings` (M, 3), or None.

    The positions are in the frame of a camera near it. A pixel spans the angle `pixel_rad`.
    """
    rows = np.zeros(len(positions), CORRESPONDENCE)
    rows["inverse_depth"] = 1 / np.linalg.norm(positions, axis=1)
    rows["inverse_depth_sigma"] = POSITION_SIGMA_FRACTION * rows["inverse_depth"]
    rows["ray"] = positions * rows["inverse_depth"][:, None]
    rows["has_depth"] = np.isfinite(bearings[:, 0])
    axes = np.cross(bearings, np.eye(3)[np.abs(bearings).argmin(axis=1)])
    rows["bearing"] = bearings
    rows["long_axis"] = axes * (KEYPOINT_SIGMA_PX * pixel_rad / np.linalg.norm(axes, axis=1, keepdims=True))
    rows["short_axis"] = np.cross(bearings, rows["long_axis"])
    rows["sigma_px"] = np.where(rows["has_depth"], KEYPOINT_SIGMA_PX, np.inf)
    return _search_pose(rows, np.arange(len(rows)), pixel_rad, min_inlier_count, MAX_RANSAC_ITERATION_COUNT)


def register_view(view: View, references: Sequence[Reference], predicted_pose: Array) -> Registration | None:
    """Return the verified pose of `view`, from a search around `predicted_pose` (4, 4), or None."""
    if not references:
        return None
    tables, index_lists, projections = [], [], []
    for points, pose in references:
        camera_from_keyframe = np.linalg.solve(predicted_pose, pose)
        rays = points["ray"] @ camera_from_keyframe[:3, :3].T
        rays += points["inverse_depth"][:, None] * camera_from_keyframe[:3, 3]
        pixels = view.camera.project(rays)
        projections.append((_locate_tiles(view, pixels), points["inverse_depth"] / np.linalg.norm(rays, axis=1)))
        point_indices, view_indices, _ = find_mutual_nearest_around(
            decode_descriptors(points),
            view.descriptors,
            pixels,
            view.pixels,
            SEARCH_RADIUS_PX * view.pixel_size,
            SINGLE_THREAD,
        )
        supported = _find_supported_matches(view, pixels[point_indices], view_indices, is_guided=True)
        tables.append(_build_rows(view, view_indices[supported], points[point_indices[supported]], pose))
        index_lists.append(view_indices[supported])
    rows = np.concatenate(tables, dtype=view.observations.dtype)
    registration = fit_pose(rows, np.concatenate(index_lists), view.pixel_rad, MIN_INLIERS, predicted_pose)
    if registration and _covers_view(view, registration, projections) and _has_same_scale(view, registration):
        return registration
    return None


def fit_pose(
    rows: Array, view_indices: Array, pixel_rad: float, min_inlier_count: int, initial_pose: Array
) -> Registration | None:
    """Return the robust fit to `rows` (M,) of `CORRESPONDENCE` that is nearest to `initial_pose` (4, 4), or None."""
    if len(rows) < min_inlier_count:
        return None
    correspondences = index_correspondences(rows, pixel_rad)
    fit = optimise_pose(correspondences, NO_SHUTTER, initial_pose, MAX_STEP_COUNT)
    if len(np.unique(view_indices[fit.inliers])) < min_inlier_count:
        return None
    covariance = SIGMA_INFLATION**2 * max(fit.variance_factor, fit.residual_scale**2) * fit.covariance
    inliers = rows[fit.inliers]
    scene_distance_m = 1 / max(1e-6, compute_upper_median(inliers["inverse_depth"]))
    estimate = UncertainPose.from_reference_axes(fit.pose, covariance)
    return Registration(estimate, inliers, view_indices[fit.inliers], scene_distance_m)


def _search_pose(
    rows: Array,
    view_indices: Array,
    pixel_rad: float,
    min_inlier_count: int,
    iteration_count: int = RANSAC_ITERATION_COUNT,
) -> Registration | None:
    """Return `fit_pose` from RANSAC's pose."""
    if len(rows) < min_inlier_count:
        return None
    correspondences = index_correspondences(rows, pixel_rad)
    order = correspondences.uniform_order
    if (pose := run_pnp_ransac(correspondences, NO_SHUTTER, order, RANSAC_SAMPLE_SIZE, iteration_count)) is None:
        return None
    # The optimiser takes the residuals' scale from their median, so most of its rows must be inliers.
    is_near = optimise_pose(correspondences, NO_SHUTTER, pose, 0).errors_px < MAX_INITIAL_ERROR_PX
    return fit_pose(rows[is_near], view_indices[is_near], pixel_rad, min_inlier_count, pose)


def _find_supported_matches(view: View, pixels: Array, view_indices: Array, is_guided: bool) -> Array:
    """Return the indices of the matches between `pixels` (M, 2) and the view's keypoints that neighbours support."""
    finite = np.flatnonzero(np.isfinite(pixels[:, 0]))
    size = math.ceil(view.camera.width / view.pixel_size), math.ceil(view.camera.height / view.pixel_size)
    first, second = ((side / view.pixel_size).astype("f4") for side in (pixels, view.pixels[view_indices]))
    supported: Array = finite[fit_local_warps(first[finite], second[finite], size, is_guided)[0]]
    return supported


def _build_rows(view: View, view_indices: Array, points: Array, keyframe_pose: Array) -> Array:
    """Return the rows (M,) of `CORRESPONDENCE` in which the view's keypoints observe `points` (M,)."""
    rows = view.observations[view_indices]
    rows["origin"] = keyframe_pose[:3, 3]
    rows["ray"] = points["ray"] @ keyframe_pose[:3, :3].T
    rows["inverse_depth"] = points["inverse_depth"]
    rows["inverse_depth_sigma"] = points["inverse_depth_sigma"]
    rows["has_depth"] = np.isfinite(rows["sigma_px"])
    return rows


def _locate_tiles(view: View, pixels: Array) -> Array:
    """Return the tile (N,) of each of `pixels` (N, 2), or `TILE_COUNT` for one outside the image."""
    columns, rows = np.floor(pixels * (TILE_GRID_SIZE / view.camera.width, TILE_GRID_SIZE / view.camera.height)).T
    is_inside = (columns >= 0) & (columns < TILE_GRID_SIZE) & (rows >= 0) & (rows < TILE_GRID_SIZE)
    return np.where(is_inside, TILE_GRID_SIZE * rows + columns, TILE_COUNT).astype(int)


def _sum_by_tile(tiles: Array, values: Array | None = None) -> Array:
    """Return the sum of `values` (N,), or else the count, in each tile (TILE_COUNT,)."""
    return np.bincount(tiles, values, TILE_COUNT + 1)[:TILE_COUNT]


def _covers_view(view: View, registration: Registration, projections: list[tuple[Array, Array]]) -> bool:
    """Return True if inliers confirm enough tiles. `projections` are each reference's tiles and inverse distances."""
    point_counts = np.array([_sum_by_tile(tiles) for tiles, _ in projections])
    inverse_distances = sum(_sum_by_tile(*projection) for projection in projections) / point_counts.sum(axis=0).clip(1)
    view_tiles = _locate_tiles(view, view.pixels)
    relative_distances = np.linalg.norm(view.depths.positions, axis=1) * np.append(inverse_distances, 0)[view_tiles]
    occluder_counts = _sum_by_tile(view_tiles[relative_distances < MAX_OCCLUDER_DISTANCE_RATIO])
    visible_fractions = 1 - occluder_counts / _sum_by_tile(view_tiles[np.isfinite(relative_distances)]).clip(1)
    possible_counts = np.minimum(point_counts.max(axis=0), visible_fractions * _sum_by_tile(view_tiles))
    inlier_counts = _sum_by_tile(view_tiles[np.unique(registration.view_indices)])
    is_testable = possible_counts >= MIN_TILE_POINT_COUNT
    is_confirmed = is_testable & (inlier_counts >= np.maximum(2, MIN_TILE_INLIER_FRACTION * possible_counts))
    return bool(is_confirmed.sum() >= max(MIN_CONFIRMED_TILE_COUNT, MIN_CONFIRMED_TILE_FRACTION * is_testable.sum()))


def _has_same_scale(view: View, registration: Registration) -> bool:
    """Return False if the view has depths of its own, and they contradict the distances to the map's points."""
    rows = registration.inliers
    positions = rows["origin"] + rows["ray"] / rows["inverse_depth"].clip(1e-6)[:, None]
    expected_m = np.linalg.norm(positions - registration.estimate.pose[:3, 3], axis=1)
    ratios = np.linalg.norm(view.depths.positions[registration.view_indices], axis=1) / expected_m
    ratios = ratios[np.isfinite(ratios)]
    return len(ratios) < MIN_DEPTH_COUNT or abs(compute_upper_median(ratios) - 1) < MAX_SCALE_ERROR
