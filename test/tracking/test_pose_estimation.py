"""Tests the verification that rejects or replaces poses even though they fit the matches."""

import numpy as np
import pytest
from synthetic_matches import build_frame, build_matches, build_measurements

from xfeat_ros.estimation.body_state import BodyState, predict_state, update_state
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.geometry.rig import CameraRig
from xfeat_ros.mapping.insertion import insert_keyframe
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.tracking.new_keyframe import build_insertion
from xfeat_ros.tracking.pose_estimation import PoseEstimator
from xfeat_ros.tracking.verification import verify_estimate


def estimate_lateral_step(
    point_count, image_coverage, sigma_px, outlier_fraction=0.0, has_reversed_depths=False, has_recent_pose=False
):
    """Return the verified estimate of a step to the right, from `point_count` synthetic matches.

    The points span the fraction `image_coverage` of the image's width and height. With `has_reversed_depths`, the map
    stores near points as far and far points as near.
    """
    rng = np.random.default_rng(0)
    indices = np.arange(point_count)
    points = ((320, 240) + image_coverage * rng.uniform(-0.48, 0.48, (point_count, 2)) * (640, 480)).astype(np.float32)
    inverse_depths = rng.uniform(0.2, 0.6, point_count)
    current_points = CAMERA.project(CAMERA.unproject(points) - inverse_depths[:, None] * (0.12, 0, 0))
    current_points = current_points + rng.normal(0, 0.3, (point_count, 2))
    outlier_count = int(outlier_fraction * point_count)
    current_points[:outlier_count, 1] += rng.choice([-9, 12], outlier_count)
    first_frame = build_frame(points)
    frame = build_frame(current_points, 1, 2 * 10**8, point_count)
    local_map = LocalMap(CameraRig.from_camera(CAMERA), False, OnlineCalibration.create_prior())
    state = BodyState(0, np.eye(4), np.zeros(6))
    measurements = build_measurements(
        first_frame, 0.8 - inverse_depths if has_reversed_depths else inverse_depths, 0.02
    )
    local_map = insert_keyframe(local_map, build_insertion(first_frame, state, measurements, 0, local_map))
    if has_recent_pose:
        state = update_state(predict_state(state, 10**8), np.eye(4), has_scale=False)
    estimator = PoseEstimator(local_map, local_map.keyframes[0], frame, predict_state(state, frame.stamp_ns))
    matches = build_matches(first_frame, frame, indices, indices, sigma_px)
    return verify_estimate(estimator.estimate_pose(matches), estimator)


@pytest.mark.parametrize("has_reversed_depths", [False, True])
def test_two_view_geometry_overrides_a_mono_map_with_reversed_depths(has_reversed_depths):
    estimate = estimate_lateral_step(500, 0.6, 0.5, outlier_fraction=0.33, has_reversed_depths=has_reversed_depths)
    assert (estimate.invalidates_map, estimate.pose.has_scale) == (has_reversed_depths, not has_reversed_depths)
    assert estimate.pose.translation[0] > 0


@pytest.mark.parametrize(
    ("image_coverage", "point_count", "has_recent_pose", "expected_ok"),
    [(1, 30, False, True), (0.25, 300, True, True), (0.25, 300, False, False), (0.25, 30, True, False)],
)
def test_low_image_coverage_requires_many_precise_matches_and_a_recent_pose(
    image_coverage, point_count, has_recent_pose, expected_ok
):
    estimate = estimate_lateral_step(point_count, image_coverage, 0.2, has_recent_pose=has_recent_pose)
    assert (estimate.failure is None) == expected_ok
