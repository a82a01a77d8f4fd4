"""Builds the estimator's inputs from pixels, without images or a network."""

from functools import cache

import numpy as np

from xfeat_ros.depth.measurements import create_empty_measurements
from xfeat_ros.estimation.correspondences import build_observation_rows, index_correspondences
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.features.frame import Frame
from xfeat_ros.features.image import prepare_image
from xfeat_ros.features.points import DESCRIPTOR_SIZE, Features
from xfeat_ros.geometry.rolling_shutter import compensate_rolling_shutter, compute_row_time
from xfeat_ros.matching.alignment import CORNER
from xfeat_ros.matching.matches import Matches

SIGMA_PX = 0.2


def build_covariances(count, sigma_px=SIGMA_PX):
    """Return isotropic pixel covariances (count, 2, 2)."""
    return np.tile(sigma_px**2 * np.eye(2, dtype=np.float32), (count, 1, 1))


def build_correspondences(rays, pixels, covariances, inverse_depths=0.0, sigmas=1.0, pixel_rad=1 / CAMERA.focal_px):
    """Return the `Correspondences` of points on the keyframe's `rays` (M, 3) that `CAMERA` sees at `pixels` (M, 2).

    A point has a depth if the standard deviation of its inverse depth, in `sigmas`, is below 0.1.
    """
    rows = build_observation_rows(CAMERA.lens, pixels.astype(np.float32), covariances.astype(np.float32), pixel_rad)
    rows["ray"] = rays
    rows["inverse_depth"] = inverse_depths
    rows["inverse_depth_sigma"] = sigmas
    rows["sigma_px"][np.isnan(rays[:, 0] + rows["sigma_px"])] = np.inf
    rows["has_depth"] = (rows["inverse_depth_sigma"] < 0.1) & np.isfinite(rows["sigma_px"])
    return index_correspondences(rows, pixel_rad)


def sample_landmarks(rng, count):
    """Return unit rays (count, 3) and inverse depths (count,) of random points in view of `CAMERA` at the origin."""
    return CAMERA.unproject(rng.uniform((60, 60), (580, 420), (count, 2))), rng.uniform(0.1, 0.6, count)


def project_landmarks(rays, inverse_depths, camera_pose, readout_rotation=(0, 0, 0)):
    """Return the pixels (N, 2) of the landmarks on `rays` (N, 3) from the origin, in `CAMERA` at `camera_pose`.

    `readout_rotation` is the rotation vector of the camera during the readout of a rolling shutter.
    """
    vectors = (rays - inverse_depths[:, None] * camera_pose[:3, 3]) @ camera_pose[:3, :3]
    pixels = CAMERA.project(vectors)
    for _ in range(4):
        row_times = compute_row_time(pixels[:, 1], CAMERA.height)
        pixels = CAMERA.project(compensate_rolling_shutter(vectors, row_times, -np.array(readout_rotation, float)))
    return pixels


@cache
def _prepare_blank_image(width, height):
    return prepare_image(np.zeros((height, width), np.uint8), width * height)


def build_frame(pixels, index=0, stamp_ns=0, first_id=0, camera=CAMERA):
    """Return a frame with keypoints at `pixels` (N, 2), on a blank image in which no patch can be aligned."""
    count = len(pixels)
    features = Features(
        pixels.astype(np.float32), np.ones(count, np.float32), np.zeros((count, DESCRIPTOR_SIZE), np.float32)
    )
    track_ids = np.arange(first_id, first_id + count, dtype=np.uint64)
    return Frame(_prepare_blank_image(camera.width, camera.height), features, index, stamp_ns, track_ids, first_id)


def build_matches(keyframe, frame, keyframe_indices, indices, sigma_px=SIGMA_PX):
    """Return the matches of two frames' keypoints at `keyframe_indices` and `indices` (M,), as aligned corners."""
    return Matches(
        keyframe_indices,
        indices,
        keyframe.features.keypoints[keyframe_indices],
        frame.features.keypoints[indices],
        build_covariances(len(indices), sigma_px),
        np.ones(len(indices), np.float32),
        np.full(len(indices), CORNER, np.uint8),
    )


def build_measurements(frame, inverse_depths=0.0, sigma=np.inf, camera=CAMERA):
    """Return the `DepthMeasurements` of the keypoints of `frame`. With an infinite `sigma` nothing is measured."""
    measurements = create_empty_measurements(camera.unproject(frame.features.keypoints))
    measurements.inverse_depths[:] = inverse_depths
    measurements.sigmas[:] = sigma
    return measurements
