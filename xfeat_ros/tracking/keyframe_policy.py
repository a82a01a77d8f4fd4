"""Decides when a frame becomes the keyframe."""

import math
from collections.abc import Callable

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements
from xfeat_ros.features.frame import Frame
from xfeat_ros.mapping.local_map import LocalMap, has_depth
from xfeat_ros.tracking.estimate import Estimate, RelativePose
from xfeat_ros.utils.arrays import compute_upper_median
from xfeat_ros.utils.config import TrackerConfig

# Beyond this, or with a weak estimate, tracking may soon fail, so any significant motion makes a keyframe.
MAX_ROTATION_SIGMA_RAD = math.radians(0.5)
SIGNIFICANT_MOTION = 0.02  # of the image's width
TRIANGULATION_PARALLAX_RAD = math.radians(1.0)
LOW_DEPTH_COUNT = 60
MIN_GAINED_DEPTH_COUNT = 30
# A translation that the uncertain disparity offset bends by this much is long enough to estimate that offset.
MAX_OFFSET_EFFECT_RAD = math.radians(0.05)
OFFSET_KEYFRAME_COUNT = 3  # If so many have not determined it, the scene does not.


def needs_keyframe(
    estimate: Estimate, local_map: LocalMap, config: TrackerConfig, measure_depths: Callable[[Frame], DepthMeasurements]
) -> bool:
    """Return True if the frame of `estimate` should become the keyframe. Depths are measured only if they matter."""
    keyframe, pose = estimate.keyframe, estimate.pose
    if (
        (estimate.frame.features.cells is None) != (keyframe.frame.features.cells is None)  # The mode has changed.
        or estimate.inlier_count < config.keyframe_overlap * keyframe.max_inlier_count
    ):
        return True
    if pose is None:
        return False
    length = math.hypot(*pose.keyframe_from_camera[:3, 3])
    return (
        keyframe is not local_map.keyframes[-1]  # The frame was relocalised.
        or pose.parallax_rad > math.radians(config.keyframe_parallax_deg)
        or (pose.is_direction_only and pose.parallax_rad > TRIANGULATION_PARALLAX_RAD)
        or (
            local_map.offset_sigma * length > MAX_OFFSET_EFFECT_RAD
            and len(local_map.keyframes) <= OFFSET_KEYFRAME_COUNT
        )
        or _is_about_to_fail(estimate, pose)
        or _is_low_on_depths(estimate, pose, length)
        or (local_map.is_metric and not pose.has_scale and _gains_depths(measure_depths(estimate.frame), local_map))
    )


def _is_about_to_fail(estimate: Estimate, pose: RelativePose) -> bool:
    if not (estimate.is_weak or pose.rotation_sigma_rad > MAX_ROTATION_SIGMA_RAD):
        return False
    matches = estimate.matches
    motions_px = np.hypot(*(matches.points - matches.keyframe_points).T)[estimate.inliers]
    return compute_upper_median(motions_px) > SIGNIFICANT_MOTION * estimate.frame.image.size[0]


def _is_low_on_depths(estimate: Estimate, pose: RelativePose, length: float) -> bool:
    """Return True if few points of known depth remain in view, and a baseline of `length` would triangulate more."""
    if not (pose.has_direction and pose.has_scale and pose.depth_inlier_count <= LOW_DEPTH_COUNT):
        return False
    if pose.depth_inlier_count > estimate.inliers.sum() / 3:
        return False
    return length * compute_upper_median(pose.inverse_depths[estimate.inliers]) > TRIANGULATION_PARALLAX_RAD


def _gains_depths(measurements: DepthMeasurements, local_map: LocalMap) -> bool:
    """Return True if `measurements` has depths that the newest keyframe lacks."""
    count = has_depth(measurements.inverse_depths, measurements.sigmas, local_map.scene_inverse_depth).sum()
    return bool(count - local_map.keyframes[-1].keypoints["has_depth"].sum() > MIN_GAINED_DEPTH_COUNT)
