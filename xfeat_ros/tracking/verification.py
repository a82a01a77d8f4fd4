"""Rejects poses that fit their matches and are nevertheless implausible."""

import math

import numpy as np

from xfeat_ros.estimation.body_state import compute_prediction_covariance
from xfeat_ros.estimation.correspondences import MIN_TRUSTED_COUNT, MOVING
from xfeat_ros.estimation.two_view import MIN_INLIERS
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.mapping.tables import KeypointTable
from xfeat_ros.matching.alignment import CORNER, UNALIGNED
from xfeat_ros.tracking.estimate import Estimate, RelativePose
from xfeat_ros.tracking.moving_points import MIN_MOVING_COUNT
from xfeat_ros.tracking.pose_estimation import PoseEstimator
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.utils.arrays import Array, Bool1D, Byte1D, Int1D
from xfeat_ros.utils.jit import kernel

# Inliers that are clustered in a small part of the image may be the rim of a gap in an occluder, and rotation resembles
# translation there. They have to be aligned by their patches.
CLUSTER_RADIUS = 0.1  # RMS distance from their centroid, over the image's diagonal
MIN_CLUSTERED_INLIER_COUNT = 40
# A narrow strip of a plane looks alike from either side of its normal, so it fits poses far apart. The older the last
# pose is, the wider the inliers must lie. Each row has an age in seconds, and the least widths up to that age: for PnP,
# and for two views. A width is that of the middle two thirds of the inliers, over the image's shorter side.
MIN_STRIP_WIDTHS = ((0.08, 0.0, 0.18), (0.25, 0.0, 0.2), (1.5, 0.12, 0.2), (math.inf, 0.2, 0.2))
MAX_PREDICTION_CHI2 = {3: 16.3, 6: 22.5}  # 99.9% for a rotation's and a pose's degrees of freedom
# A pose that is further from the prediction, as after a jolt, must align this fraction of the keyframe's static points
# that were aligned before.
MIN_STATIC_FRACTION = 0.2


def verify_estimate(estimate: Estimate, estimator: PoseEstimator) -> Estimate:
    """Return `estimate`, or its rejection. A failure among mostly moving matches is attributed to a moving object."""
    matches, pose = estimate.matches, estimate.pose
    is_occluded, has_moving_inliers, aligned_count, aligned_static_count, keyframe_static_count = _count_support(
        estimate.keyframe.keypoints, matches.keyframe_indices, matches.qualities, estimate.inliers
    )
    if pose is None:
        failure = estimate.failure
    elif has_moving_inliers or (
        # Without a scale the translation cannot contradict the prediction, so the static points must support it.
        pose.is_direction_only
        and aligned_static_count < MIN_MOVING_COUNT
        and keyframe_static_count >= MIN_TRUSTED_COUNT
    ):
        failure = Reason.MOVING_OBJECT
    elif (
        (aligned_static_count if is_occluded else aligned_count) < MIN_CLUSTERED_INLIER_COUNT
        and _is_clustered(estimate, is_occluded)
    ) or _is_narrow_strip(estimate, pose, estimator):
        failure = Reason.POOR_GEOMETRY
    elif (
        aligned_static_count < MIN_STATIC_FRACTION * keyframe_static_count * matches.refined_fraction
        and _contradicts_prediction(pose, estimator)
    ):
        failure = Reason.CONTRADICTS_PREDICTION
    elif not estimate.failure and pose.is_direction_only and estimator.prediction.previous.has_scale:
        return estimate._replace(failure=Reason.SCALE_LOST)
    else:
        return estimate
    assert failure is not None
    return estimate.reject(Reason.MOVING_OBJECT if is_occluded else failure)


@kernel
def _count_support(
    keypoints: KeypointTable, indices: Int1D, qualities: Byte1D, inliers: Bool1D
) -> tuple[bool, bool, int, int, int]:
    """Classify the matches of the keyframe's `keypoints` at `indices` (M,).

    Return whether most matches are moving, whether most inliers are, and the counts of the aligned inliers, of those
    among them that are static, and of the keyframe's aligned static points.
    """
    moving_count = static_count = moving_inlier_count = static_inlier_count = 0
    aligned_count = aligned_static_count = keyframe_static_count = 0
    for i in range(len(indices)):
        is_moving, is_static = keypoints[indices[i]].static_count == MOVING, keypoints[indices[i]].static_count > 0
        is_aligned_inlier = inliers[i] & (qualities[i] != UNALIGNED)
        moving_count += is_moving
        static_count += is_static
        moving_inlier_count += is_moving & inliers[i]
        static_inlier_count += is_static & inliers[i]
        aligned_count += is_aligned_inlier
        aligned_static_count += is_aligned_inlier & is_static
    for i in range(len(keypoints)):
        keyframe_static_count += (keypoints[i].static_count > 0) & keypoints[i].is_aligned
    return (
        moving_count > max(MIN_MOVING_COUNT, static_count),
        moving_inlier_count > max(MIN_MOVING_COUNT, static_inlier_count),
        aligned_count,
        aligned_static_count,
        keyframe_static_count,
    )


def _is_clustered(estimate: Estimate, is_occluded: bool) -> bool:
    """If the view `is_occluded` by a moving object, new points may lie on that, so only the static ones count."""
    inliers: Array = estimate.inliers
    if is_occluded:
        inliers = inliers & (estimate.keyframe.keypoints["static_count"][estimate.matches.keyframe_indices] > 0)
    radius_px = math.sqrt(estimate.matches.points[inliers].var(axis=0).sum()) if inliers.any() else 0.0
    return radius_px < CLUSTER_RADIUS * math.hypot(*estimate.frame.image.size)


def _is_narrow_strip(estimate: Estimate, pose: RelativePose, estimator: PoseEstimator) -> bool:
    """Points on edges count for PnP. For two views, which they barely constrain, they count only if corners are few."""
    previous = estimator.prediction.previous
    age_s = abs(estimate.frame.stamp_ns - previous.stamp_ns) / 1e9 if previous.periods_s else math.inf
    is_pnp = pose.residual_scale > 0
    for max_age_s, pnp_width, two_view_width in MIN_STRIP_WIDTHS:
        min_width = pnp_width if is_pnp else two_view_width
        if age_s <= max_age_s:
            break
    if not min_width:
        return False
    matches = estimate.matches
    points = matches.points[estimate.inliers & (matches.qualities == CORNER)]
    if is_pnp or len(points) < MIN_INLIERS:
        points = matches.points[estimate.inliers & (matches.qualities != UNALIGNED)]
    if len(points) < MIN_INLIERS:
        return True
    centred = points - points.mean(axis=0)
    offsets = np.sort(centred @ np.linalg.eigh(centred.T @ centred)[1][:, 0])
    return bool(offsets[-len(offsets) // 6] - offsets[len(offsets) // 6] < min_width * min(estimate.frame.image.size))


def _contradicts_prediction(pose: RelativePose, estimator: PoseEstimator) -> bool:
    known = slice(0 if pose.has_scale else 3, 6)
    error = subtract_poses(pose.keyframe_from_camera, estimator.predicted_pose)[known]
    covariance = compute_prediction_covariance(estimator.prediction, estimator.keyframe_from_odom) + pose.covariance
    return bool(error @ np.linalg.solve(covariance[known, known], error) > MAX_PREDICTION_CHI2[len(error)])
