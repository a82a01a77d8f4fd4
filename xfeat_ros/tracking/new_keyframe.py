"""Builds a keyframe from a frame, for the mapper to insert."""

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements, Depths
from xfeat_ros.estimation.body_state import BodyState
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.rolling_shutter import compute_row_time
from xfeat_ros.mapping.keyframe import Keyframe, KeyframeLink, MapInsertion
from xfeat_ros.mapping.local_map import UNKNOWN_DEPTH_SIGMA, LocalMap, compute_scene_inverse_depth
from xfeat_ros.mapping.tables import KEYPOINT, NO_LANDMARK
from xfeat_ros.matching.alignment import UNALIGNED
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.utils.arrays import Array


def build_insertion(
    frame: Frame,
    state: BodyState,
    measurements: DepthMeasurements,
    static_counts: Array | int,
    local_map: LocalMap,
    estimate: Estimate | None = None,
    scale_sigma: float = 0.0,
) -> MapInsertion:
    """Return `frame` as a keyframe at `state`. A segment's first keyframe has no `estimate`.

    Each keypoint's depth is the measured one, or else that of its match in the previous keyframe, or else the scene's.
    """
    is_measured = measurements.sigmas < np.inf
    measured = np.maximum(
        0, measurements.inverse_depths + measurements.offset_jacobians @ local_map.calibration.offset_px
    )
    scene = compute_scene_inverse_depth(measured[is_measured], local_map.scene_inverse_depth)
    inverse_depths = np.full(len(measured), scene)
    sigmas = np.full(len(measured), UNKNOWN_DEPTH_SIGMA * scene)
    keyframe = Keyframe(frame, np.zeros(len(measured), KEYPOINT), None)
    link = None
    if estimate and (pose := estimate.pose):
        indices = estimate.matches.indices[estimate.inliers]
        inherited_depths, inherited_sigmas = estimate.transfer_depths()
        inverse_depths[indices] = inherited_depths[estimate.inliers]
        sigmas[indices] = np.minimum(UNKNOWN_DEPTH_SIGMA * scene, inherited_sigmas[estimate.inliers])
        keyframe.keypoints["is_aligned"][indices] = estimate.matches.qualities[estimate.inliers] != UNALIGNED
        keyframe.last_residual_scale = pose.residual_scale
        keyframe.planes = tuple(plane.move_to_latest_camera() for plane in pose.planes)
        if pose.has_direction or pose.has_scale:
            link = KeyframeLink(
                estimate.keyframe, estimate.matches, estimate.inliers, pose.inverse_depths, pose.has_scale
            )

    keypoints = keyframe.keypoints
    keypoints["ray"] = measurements.rays
    keypoints["row_time"] = compute_row_time(frame.features.keypoints[:, 1].astype(np.float64), frame.image.size[1])
    keypoints["landmark_id"] = NO_LANDMARK
    keypoints["inverse_depth"] = inverse_depths = np.where(is_measured, measured, inverse_depths)
    keypoints["inverse_depth_sigma"] = sigmas = np.where(is_measured, measurements.sigmas, sigmas)
    keypoints["static_count"] = static_counts
    if local_map.is_metric:
        keyframe.published_depths = Depths.from_rays(
            measurements.rays, inverse_depths, sigmas, measurements.right_points
        )
    return MapInsertion(keyframe, state.odom_from_body, state.twist, measurements, scene, scale_sigma, link)
