"""The local map: a segment's recent keyframes, and the landmarks that they observe."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from xfeat_ros.geometry.linear_algebra import (
    Vector,
    add_scaled,
    cross,
    load_matrix,
    load_translation,
    load_vector,
    multiply_vector,
    store_vector,
)
from xfeat_ros.geometry.rig import CameraRig
from xfeat_ros.geometry.rolling_shutter import Values, compensate_vector
from xfeat_ros.mapping.keyframe import Keyframe, MapInsertion
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.mapping.tables import KEYFRAME, LANDMARK, OBSERVATION, LandmarkTable
from xfeat_ros.utils.arrays import Array, Double2D, Double3D, Int1D, Row, compute_upper_median
from xfeat_ros.utils.jit import kernel, subroutine

MAX_KEYFRAME_COUNT = 13
MAX_MISS_COUNT = 2
MAX_RELATIVE_DEPTH_SIGMA = 0.15  # of a known inverse depth, relative to its own value or to the scene's
UNKNOWN_DEPTH_SIGMA = 2.0  # of an inverse depth that nothing has measured, relative to the scene's
MIN_SCENE_POINT_COUNT = 20
# A shorter readout time is that of a global shutter. At a vehicle's speed it would absorb errors of the lens model.
MIN_ROLLING_READOUT_S = 0.005


@dataclass
class LocalMap:
    """K keyframes, L landmarks and their observations. The mapper alone writes it, and replaces it at each keyframe.

    Lengths are in metres if it `is_metric`. Otherwise the unit is the median depth of the segment's first scene.
    """

    rig: CameraRig | None  # Without a calibration the map has one keyframe, and empty tables.
    is_metric: bool
    calibration: OnlineCalibration
    keyframes: tuple[Keyframe, ...] = ()  # in the order of `keyframe_table`
    keyframe_table: Array = field(default_factory=lambda: np.empty(0, KEYFRAME))
    landmarks: Array = field(default_factory=lambda: np.empty(0, LANDMARK))
    observations: Array = field(default_factory=lambda: np.empty(0, OBSERVATION))
    scene_inverse_depth: float = 1.0  # a typical one, in the newest keyframe
    scale_sigma: float = 0.0  # the relative drift that its lengths may have, while no depths were measured
    offset_sigma: float = 0.0  # of the error that all inverse depths share, from the uncertain disparity offset

    @cached_property
    def body_from_cameras(self) -> Array:
        """The extrinsics (K, 4, 4) of each keyframe's camera."""
        assert self.rig is not None
        return self.rig.body_from_cameras.take(self.keyframe_table["camera_index"], 0)

    @cached_property
    def odom_from_cameras(self) -> Array:
        """The pose (K, 4, 4) of each keyframe's camera."""
        poses: Array = self.keyframe_table["odom_from_body"] @ self.body_from_cameras
        return poses

    @cached_property
    def cameras_from_odom(self) -> Array:
        return np.linalg.inv(self.odom_from_cameras)

    @property
    def readout_rotations(self) -> Array:
        """The rotation (K, 3) of each keyframe's camera during its readout."""
        rotations: Array = self.calibration.readout_s * self.keyframe_table["angular_velocity"]
        return rotations

    def compute_camera_velocities(self, insertion: MapInsertion) -> tuple[Array, Array]:
        """Return a new keyframe's linear velocity (3,) along odom's axes, and its angular one (3,) about its own.

        The linear velocity is zero unless measured depths gave the pose, and the shutter is a rolling one.
        """
        assert self.rig is not None
        body_from_camera = self.rig.body_from_cameras[insertion.keyframe.frame.camera_index]
        angular = insertion.twist[3:]
        linear = insertion.twist[:3] + cross(load_vector(angular), load_translation(body_from_camera))
        is_measured = self.is_metric and insertion.link is not None and insertion.link.has_scale
        is_modelled = is_measured and abs(self.calibration.readout_s) > MIN_ROLLING_READOUT_S
        return is_modelled * insertion.odom_from_body[:3, :3] @ linear, angular @ body_from_camera[:3, :3]

    def compute_readout_translations(self, frame_from_odom: Array) -> Array:
        """Return the translation (K, 3) of each keyframe's camera during its readout, along any frame's axes."""
        velocities: Array = self.keyframe_table["linear_velocity"] @ frame_from_odom[:3, :3].T
        return self.calibration.readout_s * velocities

    def find_landmarks(self, landmark_ids: Array) -> Array:
        """Return the index (N,) of each of `landmark_ids` (N,) in `landmarks`, or -1 if it has left the map."""
        ids = self.landmarks["id"].copy()
        indices = np.minimum(ids.searchsorted(landmark_ids), len(ids) - 1)
        return np.where(ids[indices] == landmark_ids, indices, -1)

    def compute_landmark_rays(self, frame_from_odom: Array, indices: Array) -> tuple[Array, Array]:
        """Return the unit rays (S, 3) of the landmarks at `indices` (S,), and their origins (S, 3), in any frame."""
        frame_from_hosts = frame_from_odom @ self.odom_from_cameras
        translations = self.compute_readout_translations(frame_from_odom)
        return _transform_rays(self.landmarks, indices, frame_from_hosts, self.readout_rotations, translations)

    def compute_positions(self, is_included: Array) -> tuple[Array, Array]:
        """Return the indices (S,) and the positions (S, 3) in odom of those of `is_included` (L,) that have a depth."""
        inverse_depths = self.landmarks["inverse_depth"]
        is_known = self.landmarks["inverse_depth_sigma"] < MAX_RELATIVE_DEPTH_SIGMA * inverse_depths
        indices = np.flatnonzero(is_included & is_known & np.isfinite(self.landmarks["ray"][:, 0]))
        rays, origins = self.compute_landmark_rays(np.eye(4), indices)
        return indices, origins + rays / inverse_depths[indices, None]


@subroutine
def has_depth(inverse_depth: Values, sigma: Values, scene_inverse_depth: float) -> Array:
    """Return whether `inverse_depth`, with the standard deviation `sigma`, is precise enough for PnP."""
    is_precise: Array = sigma < MAX_RELATIVE_DEPTH_SIGMA * np.maximum(scene_inverse_depth, inverse_depth)
    return is_precise


def compute_scene_inverse_depth(inverse_depths: Array, default: float) -> float:
    """Return a typical value of `inverse_depths` (N,), or `default` if they are too few."""
    if len(inverse_depths) < MIN_SCENE_POINT_COUNT:
        return default
    # If most points are far, the mean represents the near ones.
    return max(compute_upper_median(inverse_depths), float(inverse_depths.mean()) / 2, 1e-6)


@subroutine
def transform_landmark_ray(landmark: Row, frame_from_host: Array, readout_rotation: Array) -> Vector:
    """Return the ray of `landmark`, compensated for its host's `readout_rotation` (3,), along another frame's axes."""
    ray = compensate_vector(load_vector(landmark.ray), landmark.row_time, load_vector(readout_rotation))
    return multiply_vector(load_matrix(frame_from_host), ray)


@subroutine
def transform_landmark_origin(landmark: Row, frame_from_host: Array, readout_translation: Array) -> Vector:
    """Return the host's centre when it exposed `landmark`, in the frame of `readout_translation` (3,)."""
    return add_scaled(load_translation(frame_from_host), load_vector(readout_translation), landmark.row_time)


@kernel
def _transform_rays(
    landmarks: LandmarkTable,
    indices: Int1D,
    frame_from_hosts: Double3D,
    readout_rotations: Double2D,
    readout_translations: Double2D,
) -> tuple[Array, Array]:
    rays, origins = np.empty((len(indices), 3)), np.empty((len(indices), 3))
    for k in range(len(indices)):
        landmark = landmarks[indices[k]]
        frame_from_host = frame_from_hosts[landmark.host]
        store_vector(rays[k], transform_landmark_ray(landmark, frame_from_host, readout_rotations[landmark.host]))
        store_vector(
            origins[k], transform_landmark_origin(landmark, frame_from_host, readout_translations[landmark.host])
        )
    return rays, origins
