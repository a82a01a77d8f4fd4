"""The result of tracking one frame against one keyframe."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.correspondences import Correspondences, CorrespondenceTable
from xfeat_ros.estimation.planar_ambiguity import PlaneHypothesis
from xfeat_ros.estimation.pnp_covariance import compute_bias_fraction
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.covariance import build_rotation_only_covariance, scale_covariance
from xfeat_ros.geometry.linear_algebra import add_scaled, dot, load_translation, load_vector
from xfeat_ros.geometry.se3 import compute_rotation_angle, scale_translation
from xfeat_ros.mapping.keyframe import Keyframe
from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.utils.arrays import Array, Bool1D, Double1D, Double2D
from xfeat_ros.utils.jit import kernel

MAX_INFLATED_OUTLIER_FRACTION = 0.75  # the fraction of outliers times the covariance inflation


class RelativePose(NamedTuple):
    """The current camera in the keyframe's optical frame, in the map's unit of length, from M matches."""

    keyframe_from_camera: Array  # (4, 4)
    covariance: Array  # (6, 6) x, y, z, then rotations about them
    has_direction: bool  # The translation is observable. Otherwise it is at most noise.
    has_scale: bool  # Its length comes from landmarks of known depth, and not from the prior on the scene's.
    parallax_rad: float
    rotation_sigma_rad: float
    inverse_depths: Array  # (M,) of the keyframe's points, corrected by this view
    errors_px: Array  # (M,) the residual of each match; zero if it is no evidence of a moving object
    depth_inlier_count: int  # of the inliers whose depths the map knew
    planes: tuple[PlaneHypothesis, ...] = ()
    residual_scale: float = 0.0  # of a PnP fit; zero for two views
    variance_factor: float = 0.0  # of a PnP fit
    is_direction_only: bool = False  # It has a direction and no scale.

    @property
    def translation(self) -> Array:
        return self.keyframe_from_camera[:3, 3]

    @property
    def bias_sigmas(self) -> Array:
        """The part (6,) of the standard deviations that allows for errors of the calibration."""
        angle_rad = compute_rotation_angle(self.keyframe_from_camera) + self.parallax_rad
        fraction = compute_bias_fraction(self.variance_factor)
        return np.repeat([fraction * math.hypot(*self.translation), fraction * angle_rad], 3)

    def to_published(self) -> tuple[Array, Array]:
        """Return the pose and its covariance, with no translation if unobservable, and a unit one without a scale."""
        if not self.has_direction:
            return scale_translation(0, self.keyframe_from_camera), build_rotation_only_covariance(
                self.covariance[3:, 3:]
            )
        if self.has_scale:
            return self.keyframe_from_camera, self.covariance
        factor = 1 / math.hypot(*self.translation)
        return scale_translation(factor, self.keyframe_from_camera), scale_covariance(factor, self.covariance)


class Estimate(NamedTuple):
    """A frame's M matches against a keyframe, and the pose that they give."""

    keyframe: Keyframe
    frame: Frame
    matches: Matches
    correspondences: Correspondences | None  # None without a camera
    inliers: Array  # (M,) bool; all false if no motion fits
    inlier_count: float  # as it would be if every pair of features had been refined
    pose: RelativePose | None  # None without a camera, or without inliers
    failure: Reason | None  # why the segment cannot continue with this frame

    @property
    def invalidates_map(self) -> bool:
        """True if a mono map has become unusable, although the frame matches its keyframe."""
        return self.failure in (Reason.SCALE_LOST, Reason.CONTRADICTS_MAP)

    @property
    def is_weak(self) -> bool:
        """True if few matches lie on corners and many are outliers, as on bare surfaces."""
        if self.correspondences is None:
            return False
        outlier_fraction = 1 - self.inlier_count * self.matches.refined_fraction / self.inliers.size
        return self.correspondences.covariance_inflation * outlier_fraction > MAX_INFLATED_OUTLIER_FRACTION

    def reject(self, failure: Reason) -> "Estimate":
        """Return this estimate without its inliers and its pose."""
        return self._replace(inliers=np.zeros_like(self.inliers), inlier_count=0, pose=None, failure=failure)

    def transfer_depths(self) -> tuple[Array, Array]:
        """Return the matches' inverse depths (M,) from the current camera, and their sigmas: infinite for outliers."""
        assert self.correspondences is not None and self.pose is not None
        rows, pose = self.correspondences.rows, self.pose
        return _transfer_depths(rows, pose.inverse_depths, self.inliers, pose.keyframe_from_camera)


@kernel
def _transfer_depths(
    rows: CorrespondenceTable, inverse_depths: Double1D, inliers: Bool1D, keyframe_from_camera: Double2D
) -> tuple[Array, Array]:
    transferred, sigmas = np.empty(len(rows)), np.empty(len(rows))
    for i in range(len(rows)):
        point = add_scaled(load_vector(rows[i].ray), load_translation(keyframe_from_camera), -inverse_depths[i])
        transferred[i] = inverse_depths[i] / math.sqrt(dot(point, point))
        sigmas[i] = rows[i].inverse_depth_sigma / dot(point, point) if inliers[i] else math.inf
    return transferred, sigmas
