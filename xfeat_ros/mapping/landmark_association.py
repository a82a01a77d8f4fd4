"""Finds the map's landmarks in a new keyframe, by aligning their hosts' patches, which do not drift."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.correspondences import MOVING, build_observation_rows, index_correspondences
from xfeat_ros.estimation.least_squares import MAX_STEPS
from xfeat_ros.estimation.pnp import ShutterModel, optimise_pose
from xfeat_ros.geometry.lenses import Lens, project_ray
from xfeat_ros.geometry.linear_algebra import (
    Vector,
    add_scaled,
    load_matrix,
    load_vector,
    multiply_vector,
)
from xfeat_ros.geometry.rolling_shutter import compensate_vector, compute_row_time
from xfeat_ros.mapping.keyframe import KeyframeLink, MapInsertion
from xfeat_ros.mapping.local_map import (
    MAX_MISS_COUNT,
    LocalMap,
    has_depth,
    transform_landmark_origin,
    transform_landmark_ray,
)
from xfeat_ros.mapping.tables import LandmarkTable
from xfeat_ros.matching.alignment import SIDE_PX, UNALIGNED, align_patches
from xfeat_ros.matching.refinement import from_patch_pixels, to_patch_pixels
from xfeat_ros.utils.arrays import Array, Bool1D, Double1D, Double2D, Double3D, Float2D, Int1D, Row, replace_rows
from xfeat_ros.utils.jit import kernel, subroutine

# Each cell searches for its oldest landmark, whose patch has drifted least, and the matched ones.
GRID_CELL_COUNT = 600
MAX_STRETCH = 1.4  # A patch that has grown or shrunk by more than this no longer shows the same point.


class Association(NamedTuple):
    """The S landmarks that a new keyframe observes, and the resulting columns of all L landmarks."""

    odom_from_body: Array  # refined on them
    landmarks: Array  # (S,) indices
    keypoints: Array  # (S,) index of the keypoint that continues each landmark, or -1
    rows: Array  # (S,) of `CORRESPONDENCE`
    miss_counts: Array  # (L,)
    inverse_depths: Array  # (L,)


class _View(NamedTuple):
    """The new keyframe's camera."""

    lens: Lens
    camera_from_hosts: Double3D  # (K, 4, 4)
    host_readout_translations: Double2D  # (K, 3) along this camera's axes
    readout_translation: Double1D
    readout_rotation: Double1D
    size: tuple[int, int]  # of the input image
    patch_size: tuple[int, int]  # of the image for patches


def associate_landmarks(local_map: LocalMap, insertion: MapInsertion, link: KeyframeLink) -> Association:
    """Search for the landmarks in view of `insertion`, and refine its pose on them and on the matches of `link`."""
    frame, matches, landmarks = insertion.keyframe.frame, link.matches, local_map.landmarks
    assert local_map.rig is not None
    lens = local_map.rig.cameras[frame.camera_index].lens
    body_from_camera = local_map.rig.body_from_cameras[frame.camera_index]
    odom_from_camera = insertion.odom_from_body @ body_from_camera
    camera_from_odom = np.linalg.inv(odom_from_camera)
    linear_velocity, angular_velocity = local_map.compute_camera_velocities(insertion)
    shutter = ShutterModel(local_map.calibration.readout_s, angular_velocity, True, np.eye(4), 0.0)

    # Search. The landmarks that the reference keyframe hosts were aligned to its patches when they were matched.
    reference_landmarks = local_map.find_landmarks(link.reference.keypoints["landmark_id"])
    matched = np.where(link.inliers, reference_landmarks[matches.keyframe_indices], -1)
    is_hosted = (matched >= 0) & (landmarks["host"][matched] == local_map.keyframes.index(link.reference))
    is_aligned = matches.qualities != UNALIGNED
    starts_at_projection = ~is_aligned & link.reference.keypoints["has_depth"][matches.keyframe_indices]
    starts = replace_rows(to_patch_pixels(matches.points, frame.image), starts_at_projection, np.nan)
    view = _View(
        lens,
        camera_from_odom @ local_map.odom_from_cameras,
        local_map.compute_readout_translations(camera_from_odom),
        shutter.readout_s * camera_from_odom[:3, :3] @ linear_velocity,
        shutter.readout_s * angular_velocity,
        frame.image.size,
        frame.image.smooth_size,
    )
    searched, searched_matches, points, warps = _select_patches(
        landmarks,
        local_map.readout_rotations,
        local_map.scene_inverse_depth,
        view,
        matched,
        starts,
        is_aligned & is_hosted,
    )
    covariances, is_found = _align_to_hosts(local_map, frame.image.smooth, searched, points, warps)
    points, covariances = from_patch_pixels(points[is_found], covariances[is_found], frame.image)

    # Refine the pose on the landmarks that were found, and on the matches of the others.
    remaining = np.flatnonzero(replace_rows(np.append(matched >= 0, False), searched_matches[is_found], False))
    indices = np.concatenate([matched[remaining], searched[is_found]])
    keypoints = np.append(matches.indices, -1)[np.concatenate([remaining, searched_matches[is_found]])]
    pixel_rad = frame.image.pixel_size / float(lens["focal_px"])
    rows = build_observation_rows(
        lens,
        np.concatenate([matches.points[remaining], points]),
        np.concatenate([matches.covariances[remaining], covariances]),
        pixel_rad,
    )
    rows["ray"], rows["origin"] = local_map.compute_landmark_rays(camera_from_odom, indices)
    rows["origin"] -= rows["row_time"][:, None] * view.readout_translation
    rows["inverse_depth"] = landmarks["inverse_depth"][indices]
    rows["inverse_depth_sigma"] = landmarks["inverse_depth_sigma"][indices]
    rows["static_count"] = np.append(insertion.keyframe.keypoints["static_count"], 0)[keypoints]
    fit = optimise_pose(index_correspondences(rows, pixel_rad), shutter, np.eye(4), MAX_STEPS if link.has_scale else 0)

    # A keypoint continues a landmark, and measures its depth, only if the host's own patch was aligned to it.
    is_observed = replace_rows(fit.inliers, np.arange(len(remaining)), True)
    is_host_aligned = replace_rows(is_observed, np.arange(len(remaining)), (is_aligned & is_hosted)[remaining])
    miss_counts = landmarks["miss_count"].copy()
    miss_counts[np.concatenate([searched[~is_found], indices[~is_observed]])] += 1
    miss_counts[indices[is_host_aligned]] = 0
    is_moving = (link.reference.keypoints["static_count"] == MOVING) & (reference_landmarks >= 0)
    miss_counts[reference_landmarks[is_moving]] = MAX_MISS_COUNT
    observed = np.flatnonzero(is_observed)
    return Association(
        odom_from_camera @ fit.pose @ local_map.rig.cameras_from_body[frame.camera_index],
        indices[observed],
        np.where(is_host_aligned, keypoints, -1)[observed],
        rows.take(observed),
        miss_counts,
        replace_rows(landmarks["inverse_depth"], matched[is_hosted], link.inverse_depths[is_hosted]),
    )


def _align_to_hosts(
    local_map: LocalMap, image: Array, indices: Array, points: Array, warps: Array
) -> tuple[Array, Array]:
    """Refine the `points` (S, 2) of the ascending landmark `indices`. Return covariances, and which were found."""
    anchors = local_map.landmarks["pixel"][indices]
    covariances = np.empty((len(indices), 2, 2), np.float32)
    qualities = np.empty(len(indices), np.uint8)
    starts = local_map.landmarks["host"][indices].searchsorted(np.arange(len(local_map.keyframes) + 1)).tolist()
    for host, rows in zip(local_map.keyframes, map(slice, starts, starts[1:]), strict=True):
        if rows.start < rows.stop:
            host_image = host.frame.image.smooth
            align_patches(
                host_image, image, anchors[rows], warps[rows], points[rows], covariances[rows], qualities[rows]
            )
    return covariances, qualities != UNALIGNED


@subroutine
def _is_searchable(landmark: Row, newest_host: int, scene_inverse_depth: float) -> bool:
    """Return True if `landmark` is worth searching for without a match."""
    is_confirmed = landmark.observation_count > 1 or landmark.host == newest_host
    is_precise = has_depth(landmark.inverse_depth, landmark.inverse_depth_sigma, scene_inverse_depth)
    return bool(is_confirmed and landmark.miss_count < MAX_MISS_COUNT and is_precise)


@subroutine
def _project_to_patch_image(lens: Row, ray: Vector, zoom: tuple[float, float]) -> tuple[float, float]:
    x, y = project_ray(lens, ray)
    return (x + 0.5) * zoom[0] - 0.5, (y + 0.5) * zoom[1] - 0.5


@kernel
def _select_patches(
    landmarks: LandmarkTable,
    readout_rotations: Double2D,
    scene_inverse_depth: float,
    view: _View,
    matched: Int1D,
    starts: Float2D,
    is_settled: Bool1D,
) -> tuple[Array, Array, Array, Array]:
    """Return the landmarks (S,) to search for, their matches (S,) or -1, initial pixels (S, 2) and warps (S, 2, 2).

    M matches lead to the landmarks `matched` (M,), or to -1. Their searches begin at `starts` (M, 2), or at the
    projection if that is NaN. A match that `is_settled` (M,) is already aligned to the host's patch.
    """
    lens, camera_from_hosts, host_readout_translations, readout_translation, readout_rotation, size, (width, height) = (
        view
    )
    zoom = width / size[0], height / size[1]
    cell_px, margin = math.sqrt(width * height / GRID_CELL_COUNT), SIDE_PX / 2
    is_occupied = np.zeros((int(height / cell_px) + 1, int(width / cell_px) + 1), np.bool_)
    match_indices = np.full(len(landmarks) + 1, -1)
    for match in range(len(matched)):
        match_indices[matched[match]] = match
    capacity = len(matched) + is_occupied.size
    selected, selected_matches = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    points, warps = np.empty((capacity, 2), np.float32), np.empty((capacity, 2, 2), np.float32)
    count = 0
    for i in range(len(landmarks)):
        landmark, match = landmarks[i], match_indices[i]
        if match < 0 and not _is_searchable(landmark, len(camera_from_hosts) - 1, scene_inverse_depth):
            continue
        camera_from_host = camera_from_hosts[landmark.host]
        ray = transform_landmark_ray(landmark, camera_from_host, readout_rotations[landmark.host])
        origin = transform_landmark_origin(landmark, camera_from_host, host_readout_translations[landmark.host])
        centre = add_scaled(ray, origin, landmark.inverse_depth)
        row_time = compute_row_time(project_ray(lens, centre)[1], lens.height)
        centre = add_scaled(centre, load_vector(readout_translation), -row_time * landmark.inverse_depth)
        centre = compensate_vector(centre, -row_time, load_vector(readout_rotation))
        centre_x, centre_y = _project_to_patch_image(lens, centre, zoom)
        x, y = (starts[match, 0], starts[match, 1]) if match >= 0 and starts[match, 0] >= 0 else (centre_x, centre_y)
        if not (margin < x < width - 1 - margin and margin < y < height - 1 - margin):
            continue
        cell = int(y / cell_px), int(x / cell_px)
        if match < 0 and is_occupied[cell]:
            continue

        # The images of the host's next pixels along x and y give the patch's affine map.
        rotation = load_matrix(camera_from_host)
        step_x = multiply_vector(rotation, load_vector(landmark.ray_by_x))
        step_y = multiply_vector(rotation, load_vector(landmark.ray_by_y))
        a, c = _project_to_patch_image(lens, add_scaled(centre, step_x, 1.0), zoom)
        b, d = _project_to_patch_image(lens, add_scaled(centre, step_y, 1.0), zoom)
        a, b, c, d = a - centre_x, b - centre_x, c - centre_y, d - centre_y
        mean = math.sqrt((a + d) ** 2 + (c - b) ** 2) / 2  # of the singular values
        half_range = math.sqrt((a - d) ** 2 + (c + b) ** 2) / 2
        if not (mean + half_range < MAX_STRETCH and mean - half_range > 1 / MAX_STRETCH):
            continue
        is_occupied[cell] = True
        if match < 0 or not is_settled[match]:
            selected[count], selected_matches[count] = i, match
            points[count, 0], points[count, 1] = x, y
            determinant = a * d - b * c
            warps[count, 0, 0], warps[count, 0, 1] = d / determinant, -b / determinant
            warps[count, 1, 0], warps[count, 1, 1] = -c / determinant, a / determinant
            count += 1
    return selected[:count], selected_matches[:count], points[:count], warps[:count]
