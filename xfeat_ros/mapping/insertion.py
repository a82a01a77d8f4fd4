"""Adds a keyframe to the local map. The previous map stays valid meanwhile."""

import math
from dataclasses import replace

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements
from xfeat_ros.estimation.correspondences import CORRESPONDENCE, MOVING
from xfeat_ros.geometry.lenses import differentiate_rays
from xfeat_ros.mapping.keyframe import MapInsertion
from xfeat_ros.mapping.landmark_association import Association, associate_landmarks
from xfeat_ros.mapping.local_map import (
    MAX_KEYFRAME_COUNT,
    MAX_MISS_COUNT,
    LocalMap,
    compute_scene_inverse_depth,
    has_depth,
)
from xfeat_ros.mapping.tables import KEYFRAME, LANDMARK, NO_LANDMARK, OBSERVATION, LandmarkTable, ObservationTable
from xfeat_ros.mapping.window_optimiser import WindowUpdate, optimise_window
from xfeat_ros.matching.refinement import to_patch_pixels
from xfeat_ros.utils.arrays import Array, Double1D, Int1D
from xfeat_ros.utils.jit import kernel

WINDOW_SIZE = 8  # The newest keyframes, whose poses bundle adjustment may change.
MAX_RESCALING = 1.5  # If bundle adjustment changes a path's length by more, the path was too short to fix the scale.
MIN_COVISIBLE_COUNT = 20  # Of the older keyframes, the one that last had this many landmarks observed is removed first.


def insert_keyframe(local_map: LocalMap, insertion: MapInsertion) -> LocalMap:
    """Return `local_map` with the keyframe of `insertion`, whose keypoints get their landmarks and adjusted depths."""
    if local_map.rig is None:
        return replace(local_map, keyframes=(insertion.keyframe,))
    if insertion.link:
        association = associate_landmarks(local_map, insertion, insertion.link)
    else:
        no_indices, landmarks = np.empty(0, np.int64), local_map.landmarks
        columns = landmarks["miss_count"].copy(), landmarks["inverse_depth"].copy()
        association = Association(
            insertion.odom_from_body, no_indices, no_indices, np.empty(0, CORRESPONDENCE), *columns
        )
    local_map = _append_keyframe(local_map, insertion, association)
    if insertion.link:
        is_free = ~local_map.keyframe_table["is_fixed"]
        is_free[: max(1, len(is_free) - WINDOW_SIZE)] = False
        if (update := optimise_window(local_map, is_free)).is_valid:
            has_free_scale = not local_map.is_metric and np.count_nonzero(~is_free) == 1
            local_map = _apply_update(local_map, update, has_free_scale)
    _update_keypoint_depths(local_map, insertion.measurements)
    return local_map


def _append_keyframe(local_map: LocalMap, insertion: MapInsertion, association: Association) -> LocalMap:
    """Return the map with the new keyframe's rows. If the map is full, an old keyframe and its landmarks leave it."""
    keyframe, frame, keyframes = insertion.keyframe, insertion.keyframe.frame, list(local_map.keyframes)
    assert local_map.rig is not None
    table = np.append(local_map.keyframe_table, np.zeros(1, KEYFRAME))
    linear_velocity, angular_velocity = local_map.compute_camera_velocities(insertion)
    table[-1] = (
        frame.index,
        frame.camera_index,
        association.odom_from_body,
        linear_velocity,
        angular_velocity,
        not insertion.link,
        frame.index,
    )
    hosts = local_map.landmarks["host"][association.landmarks]
    table["last_observer_id"][np.bincount(hosts, minlength=len(table)) >= MIN_COVISIBLE_COUNT] = frame.index
    removed = len(table)
    if len(keyframes) == MAX_KEYFRAME_COUNT:
        removed = int(table["last_observer_id"][:-WINDOW_SIZE].argmin())
        table = np.delete(table, removed)
        del keyframes[removed]

    # Each keypoint that continues no landmark hosts a new one.
    landmark_ids = keyframe.keypoints["landmark_id"]
    is_continued = (association.keypoints >= 0) & (hosts != removed)
    landmark_ids[association.keypoints[is_continued]] = local_map.landmarks["id"][association.landmarks[is_continued]]
    unmatched = np.flatnonzero(landmark_ids == NO_LANDMARK)
    landmark_ids[unmatched] = frame.first_id + unmatched
    new_landmarks = _build_landmarks(local_map, insertion, unmatched, len(keyframes))
    rows, measurements = association.rows, insertion.measurements
    landmarks, observations = _merge_tables(
        local_map.landmarks,
        local_map.observations,
        association.miss_counts,
        association.inverse_depths,
        association.landmarks,
        _build_observations(
            rows["row_time"], rows["long_axis"], rows["short_axis"], measurements, association.keypoints, len(keyframes)
        ),
        new_landmarks,
        _build_observations(
            new_landmarks["row_time"],
            new_landmarks["ray_by_x"],
            new_landmarks["ray_by_y"],
            measurements,
            unmatched,
            len(keyframes),
        ),
        removed,
    )
    return replace(
        local_map,
        keyframes=(*keyframes, keyframe),
        keyframe_table=table,
        landmarks=landmarks,
        observations=observations,
        scene_inverse_depth=insertion.scene_inverse_depth,
        scale_sigma=insertion.scale_sigma,
    )


def _build_landmarks(local_map: LocalMap, insertion: MapInsertion, indices: Array, host: int) -> Array:
    """Return rows (U,) of `LANDMARK` for the new keyframe's keypoints at `indices` (U,)."""
    frame, keypoints = insertion.keyframe.frame, insertion.keyframe.keypoints.take(indices)
    assert local_map.rig is not None
    pixels = frame.features.keypoints.take(indices, 0)
    lens = local_map.rig.cameras[frame.camera_index].lens
    derivatives = differentiate_rays(lens, pixels.astype(np.float64), keypoints["ray"].copy())
    derivatives *= np.divide(frame.image.size, frame.image.smooth_size)[:, None]
    landmarks = np.zeros(len(indices), LANDMARK)
    for column in ("ray", "row_time", "inverse_depth", "inverse_depth_sigma"):
        landmarks[column] = keypoints[column]
    landmarks["id"] = keypoints["landmark_id"]
    landmarks["host"] = host
    landmarks["pixel"] = to_patch_pixels(pixels, frame.image)
    landmarks["ray_by_x"], landmarks["ray_by_y"] = derivatives[:, 0], derivatives[:, 1]
    landmarks["miss_count"] = MAX_MISS_COUNT * (keypoints["static_count"] == MOVING)  # neither searched nor published
    return landmarks


def _build_observations(
    row_times: Array,
    first_axes: Array,
    second_axes: Array,
    measurements: DepthMeasurements,
    keypoints: Array,
    keyframe: int,
) -> Array:
    """Return rows (S,) of `OBSERVATION` with these error axes (S, 3), and the depths of `keypoints` (S,) unless -1."""
    observations = np.zeros(len(keypoints), OBSERVATION)
    observations["keyframe"] = keyframe
    observations["row_time"] = row_times
    for column, axes in (("first_weight", first_axes), ("second_weight", second_axes)):
        observations[column] = axes / np.einsum("ij,ij->i", axes, axes)[:, None]
    observations["inverse_depth"] = measurements.inverse_depths[keypoints]
    observations["inverse_depth_sigma"] = np.where(keypoints >= 0, measurements.sigmas[keypoints], np.inf)
    observations["offset_jacobian"] = measurements.offset_jacobians[keypoints] * (keypoints >= 0)[:, None]
    return observations


@kernel
def _merge_tables(
    landmarks: LandmarkTable,
    observations: ObservationTable,
    miss_counts: Int1D,
    inverse_depths: Double1D,
    observed: Int1D,
    new_observations: ObservationTable,
    new_landmarks: LandmarkTable,
    host_observations: ObservationTable,
    removed: int,
) -> tuple[Array, Array]:
    """Return the tables of landmarks and observations with the new rows, and without those of the keyframe `removed`.

    `miss_counts` and `inverse_depths` (L,) replace those columns. `new_observations` (S,) are of the landmarks
    `observed` (S,), and `host_observations` are of `new_landmarks`.
    """
    added = np.full(len(landmarks), -1)
    for k in range(len(observed)):
        added[observed[k]] = k
    merged_landmarks = np.empty(len(landmarks) + len(new_landmarks), LANDMARK)
    merged = np.empty(len(observations) + len(observed) + len(new_landmarks), OBSERVATION)
    landmark_count = count = 0
    for i in range(len(merged_landmarks)):
        start = count
        if i >= len(landmarks):
            merged_landmarks[landmark_count] = new_landmarks[i - len(landmarks)]
            merged[count] = host_observations[i - len(landmarks)]
            count += 1
        elif landmarks[i].host != removed:
            merged_landmarks[landmark_count] = landmarks[i]
            landmark = merged_landmarks[landmark_count]
            landmark.host -= landmark.host > removed
            landmark.miss_count = miss_counts[i]
            landmark.inverse_depth = inverse_depths[i]
            for j in range(landmark.first_observation, landmark.first_observation + landmark.observation_count):
                if observations[j].keyframe != removed:
                    merged[count] = observations[j]
                    merged[count].keyframe -= observations[j].keyframe > removed
                    count += 1
            if added[i] >= 0:
                merged[count] = new_observations[added[i]]
                count += 1
        else:
            continue
        merged_landmarks[landmark_count].first_observation = start
        merged_landmarks[landmark_count].observation_count = count - start
        landmark_count += 1
    return merged_landmarks[:landmark_count], merged[:count]


def _apply_update(local_map: LocalMap, update: WindowUpdate, has_free_scale: bool) -> LocalMap:
    """Write `update` into the tables of `local_map`, which no other map shares, and return the resulting map.

    While one keyframe alone is fixed, a mono map `has_free_scale`. The length of the path so far is then kept.
    """
    table, landmarks = local_map.keyframe_table, local_map.landmarks
    origin = local_map.odom_from_cameras[0, :3, 3]
    odom_from_cameras = update.odom_from_bodies @ local_map.body_from_cameras
    before, after = (math.dist(poses[-1, :3, 3], origin) for poses in (local_map.odom_from_cameras, odom_from_cameras))
    table["odom_from_body"] = update.odom_from_bodies
    landmarks["inverse_depth"][update.landmarks] = update.inverse_depths
    sigmas = landmarks["inverse_depth_sigma"]
    sigmas[update.landmarks] = np.minimum(sigmas[update.landmarks], update.sigmas)
    if has_free_scale and after / MAX_RESCALING < before < after * MAX_RESCALING:
        table["odom_from_body"][:, :3, 3] += (odom_from_cameras[:, :3, 3] - origin) * (before / after - 1)
        landmarks["inverse_depth"] *= after / before
        sigmas *= after / before
    return replace(
        local_map, calibration=local_map.calibration.fuse(update.calibration, update.calibration_information)
    )


def _update_keypoint_depths(local_map: LocalMap, measurements: DepthMeasurements) -> None:
    """Give the newest keyframe's keypoints the depths of their landmarks, and update the map's depth statistics."""
    keypoints, scene = local_map.keyframes[-1].keypoints, local_map.scene_inverse_depth
    indices = local_map.find_landmarks(keypoints["landmark_id"])
    inverse_depths = local_map.landmarks["inverse_depth"][indices]
    rays, origins = local_map.compute_landmark_rays(local_map.cameras_from_odom[-1], indices)
    vectors = rays + inverse_depths[:, None] * origins
    squared_ratios = np.nan_to_num(np.einsum("ij,ij->i", vectors, vectors), nan=1)
    keypoints["inverse_depth"] = inverse_depths = inverse_depths / np.sqrt(squared_ratios)
    keypoints["inverse_depth_sigma"] = sigmas = local_map.landmarks["inverse_depth_sigma"][indices] / squared_ratios
    local_map.scene_inverse_depth = scene = compute_scene_inverse_depth(inverse_depths[sigmas < scene], scene)
    keypoints["has_depth"] = has_depth(inverse_depths, sigmas, scene)

    by_offset = measurements.offset_jacobians[measurements.sigmas < np.inf, 0]
    local_map.offset_sigma = float(local_map.calibration.sigmas[0] * np.median(by_offset)) if by_offset.any() else 0.0
