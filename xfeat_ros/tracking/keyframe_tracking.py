"""Tracks a frame against one keyframe: matching, pose estimation and verification."""

import numpy as np

from xfeat_ros.estimation.body_state import Prediction
from xfeat_ros.estimation.uncalibrated import find_epipolar_inliers
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.lenses import Lens, project_ray
from xfeat_ros.geometry.linear_algebra import (
    add_scaled,
    load_matrix,
    load_translation,
    load_vector,
    multiply_transposed,
)
from xfeat_ros.mapping.keyframe import Keyframe
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.tables import KeypointTable
from xfeat_ros.matching.feature_matcher import FeatureMatcher
from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.pose_estimation import PoseEstimator
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.verification import verify_estimate
from xfeat_ros.utils.arrays import Array, Double2D
from xfeat_ros.utils.jit import kernel

# The fast search is accepted with at least this many inliers, and this fraction of the last frame's.
MIN_FAST_INLIER_COUNT = 60
MIN_FAST_INLIER_FRACTION = 0.5


class KeyframeTracker:
    """It changes no state. Without a camera, its estimates have inliers but no pose."""

    def __init__(self, matcher: FeatureMatcher, local_map: LocalMap, prediction: Prediction) -> None:
        self._matcher = matcher
        self.local_map = local_map
        self.prediction = prediction

    def track_frame(self, keyframe: Keyframe, frame: Frame, is_relocalising: bool) -> Estimate:
        """Return the estimate of the fast search if it keeps enough inliers, and otherwise that of `search_frame`.

        This is the one rule for the fallback network: the fast search alone uses the frame's own descriptors.
        """
        estimator = self._create_estimator(keyframe, frame)
        if not is_relocalising and (matches := self._match_fast(keyframe, frame, estimator)) is not None:
            estimate = self._estimate_motion(keyframe, frame, matches, estimator)
            min_inlier_count = max(MIN_FAST_INLIER_COUNT, MIN_FAST_INLIER_FRACTION * keyframe.last_inlier_count)
            if not estimate.failure and estimate.inlier_count >= min_inlier_count:
                return estimate
        return self.search_frame(keyframe, frame)

    def search_frame(self, keyframe: Keyframe, frame: Frame, is_recovery: bool = False) -> Estimate:
        """Return the estimate from `FeatureMatcher.match_with_fallback`, which searches the whole image."""
        matches = self._matcher.match_with_fallback(keyframe.frame, frame, is_recovery)
        return self._estimate_motion(keyframe, frame, matches, self._create_estimator(keyframe, frame))

    def _create_estimator(self, keyframe: Keyframe, frame: Frame) -> PoseEstimator | None:
        return PoseEstimator(self.local_map, keyframe, frame, self.prediction) if self.local_map.rig else None

    def _match_fast(self, keyframe: Keyframe, frame: Frame, estimator: PoseEstimator | None) -> Matches | None:
        """Return the matches of the frame's own descriptors, or None if only `search_frame` is worth trying."""
        prediction = self.prediction
        if estimator and self._matcher.can_be_guided:
            has_position = prediction.auxiliary and prediction.auxiliary.has_position
            if has_position or (prediction.is_recent and prediction.previous.periods_s):
                pixels = _predict_pixels(keyframe.keypoints, estimator.lens, estimator.predicted_pose)
                return self._matcher.match(keyframe.frame, frame, pixels)
            if not prediction.is_recent:
                return None
        return self._matcher.match(keyframe.frame, frame) if self._matcher.has_fallback else None

    def _estimate_motion(
        self, keyframe: Keyframe, frame: Frame, matches: Matches, estimator: PoseEstimator | None
    ) -> Estimate:
        if estimator:
            return verify_estimate(estimator.estimate_pose(matches), estimator)
        inliers = find_epipolar_inliers(matches.keyframe_points, matches.points, frame.image.pixel_size)
        inlier_count = int(inliers.sum()) / matches.refined_fraction
        failure = None if inlier_count else Reason.FEW_INLIERS
        return Estimate(keyframe, frame, matches, None, inliers, inlier_count, None, failure)


@kernel
def _predict_pixels(keypoints: KeypointTable, lens: Lens, keyframe_from_camera: Double2D) -> Array:
    """Return the pixels (N, 2) of the keyframe's `keypoints` in a camera at `keyframe_from_camera`."""
    rotation, position = load_matrix(keyframe_from_camera), load_translation(keyframe_from_camera)
    pixels = np.empty((len(keypoints), 2))
    for i in range(len(keypoints)):
        point = add_scaled(load_vector(keypoints[i].ray), position, -keypoints[i].inverse_depth)
        pixels[i, 0], pixels[i, 1] = project_ray(lens, multiply_transposed(rotation, point))
    return pixels
