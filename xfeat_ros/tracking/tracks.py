"""Applies a successful estimate: to its frame's tracks, and to what its keyframe has learned."""

import numpy as np

from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.moving_points import update_static_counts
from xfeat_ros.utils.arrays import Array


def continue_tracks(estimate: Estimate) -> None:
    """Move the frame's matched keypoints to their refined pixels, and give its inliers the keyframe's track ids."""
    frame, matches, inliers = estimate.frame, estimate.matches, estimate.inliers
    frame.features.keypoints[matches.indices] = matches.points
    frame.track_ids[matches.indices[inliers]] = estimate.keyframe.frame.track_ids[matches.keyframe_indices[inliers]]


def update_keyframe(estimate: Estimate) -> Array:
    """Update the keyframe of `estimate` with its frame, and return the static counts (N,) of that frame."""
    keyframe, frame, matches, pose = estimate.keyframe, estimate.frame, estimate.matches, estimate.pose
    keyframe.max_inlier_count = max(keyframe.max_inlier_count, estimate.inlier_count)
    keyframe.last_inlier_count = estimate.inlier_count
    if pose is None:
        return np.zeros(len(frame.features), np.int64)
    keyframe.last_residual_scale = pose.residual_scale
    keyframe.planes = pose.planes
    if pose.is_direction_only:  # Better priors keep the unit of length steady.
        is_prior = estimate.inliers & ~keyframe.keypoints["has_depth"][matches.keyframe_indices]
        keyframe.keypoints["inverse_depth"][matches.keyframe_indices[is_prior]] = pose.inverse_depths[is_prior]
    return update_static_counts(
        keyframe.keypoints,
        frame.features.keypoints,
        frame.image.size,
        matches.keyframe_indices,
        matches.indices,
        matches.qualities,
        estimate.inliers,
        pose.errors_px,
    )
