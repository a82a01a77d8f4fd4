"""Estimates a frame's pose: by PnP if enough points have a depth, and else from the two views alone."""

import math
from collections.abc import Iterator

import numpy as np

from xfeat_ros.estimation.body_state import Prediction
from xfeat_ros.estimation.correspondences import (
    Correspondences,
    CorrespondenceTable,
    build_observation_rows,
    compensate_rows,
    index_correspondences,
    set_reference_point,
)
from xfeat_ros.estimation.essential_search import may_be_reversed
from xfeat_ros.estimation.least_squares import MAX_STEPS
from xfeat_ros.estimation.pnp import PnpFit, ShutterModel, is_better_fit, is_same_optimum, optimise_pose, run_pnp_ransac
from xfeat_ros.estimation.pnp_covariance import ErrorSources, compute_pnp_covariance
from xfeat_ros.estimation.two_view import MAX_ROTATION_SIGMA_RAD, MIN_INLIERS, estimate_two_view_motion
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.covariance import build_rotation_only_covariance, scale_covariance
from xfeat_ros.geometry.linear_algebra import load_vector
from xfeat_ros.geometry.rolling_shutter import compensate_vector
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.mapping.keyframe import Keyframe
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.tables import KeypointTable
from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.estimate import Estimate, RelativePose
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.utils.arrays import Array, Double1D, Int1D, compute_upper_median
from xfeat_ros.utils.jit import kernel

MIN_DEPTH_COUNT = 10
MIN_SCALE_POINT_COUNT = 5
# The sample size and the iterations of each RANSAC round after the prediction. The search ends when most matches are
# inliers of a fit that has residuals like the last frame's, or that two hypotheses lead to. Otherwise the fit may be a
# compromise with a moving object.
RANSAC_ROUNDS = ((48, 20), (96, 150))
ACCEPTED_INLIER_FRACTION = 0.5
ACCEPTED_RESIDUAL_RATIO = 1.3
MIN_INLIER_FRACTION_WITHOUT_CORNERS = 0.25  # Among matches with few corners, a minority can agree by chance.
# A mono map can have near and far reversed, and then fits the opposite translation fairly well. To detect this, the two
# views are also fitted alone when there is parallax and less than this fraction of the matches are inliers.
REVERSAL_INLIER_FRACTION = 0.7
REVERSAL_PARALLAX_RAD = math.radians(0.5)
REVERSAL_INLIER_RATIO = 0.85  # of the two views' inliers to the map's, as two views have the stricter test


class PoseEstimator:
    """Estimates the pose of `frame` relative to `keyframe`, which `local_map` holds."""

    def __init__(self, local_map: LocalMap, keyframe: Keyframe, frame: Frame, prediction: Prediction) -> None:
        assert local_map.rig is not None
        self.local_map = local_map
        self.keyframe = keyframe
        self.frame = frame
        self.prediction = prediction
        self.lens = local_map.rig.cameras[frame.camera_index].lens
        self._keyframe_index = local_map.keyframes.index(keyframe)
        self.keyframe_from_odom = local_map.cameras_from_odom[self._keyframe_index]
        body_from_camera = local_map.rig.body_from_cameras[frame.camera_index]
        self.predicted_pose = self.keyframe_from_odom @ prediction.odom_from_body @ body_from_camera
        self._shutter = ShutterModel(
            local_map.calibration.readout_s,
            prediction.angular_velocity @ body_from_camera[:3, :3],
            prediction.has_gyroscope,
            self.keyframe_from_odom @ prediction.previous.odom_from_body @ body_from_camera,
            prediction.period_s,
        )

    def estimate_pose(self, matches: Matches) -> Estimate:
        """Return the estimate from `matches`, before verification."""
        pixel_rad = self.frame.image.pixel_size / float(self.lens["focal_px"])
        rows = build_observation_rows(self.lens, matches.points, matches.covariances, pixel_rad)
        readout_rotation = self.local_map.readout_rotations[self._keyframe_index]
        _set_keyframe_points(rows, self.keyframe.keypoints, matches.keyframe_indices, readout_rotation)
        correspondences = index_correspondences(rows, pixel_rad)

        can_use_pnp = correspondences.depth_count >= MIN_DEPTH_COUNT
        estimate = self._estimate_by_pnp(matches, correspondences) if can_use_pnp else None
        if self.local_map.is_metric and estimate:
            return estimate
        if estimate and estimate.pose:
            return self._check_depth_reversal(estimate, estimate.pose, correspondences)
        return self._estimate_by_two_views(matches, correspondences, rows["has_depth"])

    def _build_estimate(
        self, matches: Matches, correspondences: Correspondences, inliers: Array, count: int, pose: RelativePose
    ) -> Estimate:
        if not (self.prediction.has_gyroscope or self.prediction.is_recent):
            # The rolling shutter is then uncompensated, so a static point may have a residual of many pixels.
            pose.errors_px[:] = 0
        inlier_count = count / matches.refined_fraction
        return Estimate(self.keyframe, self.frame, matches, correspondences, inliers, inlier_count, pose, None)

    def _build_failure(
        self, matches: Matches, correspondences: Correspondences, reason: Reason | None = None
    ) -> Estimate:
        reason = reason or (Reason.FEW_MATCHES if len(matches) < MIN_INLIERS else Reason.FEW_INLIERS)
        return Estimate(
            self.keyframe, self.frame, matches, correspondences, np.zeros(len(matches), bool), 0, None, reason
        )

    def _generate_hypotheses(self, correspondences: Correspondences) -> Iterator[Array]:
        """Yield poses (4, 4), the cheapest first. Only the last round uses points that are not known to be static."""
        if self.keyframe.last_residual_scale and self.prediction.period_s:  # Otherwise its fit could not be judged.
            yield self.predicted_pose
        for index, settings in enumerate(RANSAC_ROUNDS):
            order = correspondences.uniform_order[: None if index else correspondences.trusted_count]
            if (pose := run_pnp_ransac(correspondences, self._shutter, order, *settings)) is not None:
                yield pose

    def _find_best_fit(self, correspondences: Correspondences) -> PnpFit | None:
        count = correspondences.rows.size
        min_inlier_count = float(MIN_INLIERS)
        if correspondences.covariance_inflation > 1:
            min_inlier_count = max(MIN_INLIERS, MIN_INLIER_FRACTION_WITHOUT_CORNERS * count)
        best = None
        for hypothesis in self._generate_hypotheses(correspondences):
            fit = optimise_pose(correspondences, self._shutter, hypothesis, MAX_STEPS)
            # Where neither a depth nor a patch was found, the surface is bare, and a match fits almost any pose.
            inlier_count = fit.informative_inlier_count if self.local_map.is_metric else fit.inlier_count
            if inlier_count < min_inlier_count or fit.depth_inlier_count < MIN_DEPTH_COUNT:
                continue
            is_confirmed = best is not None and is_same_optimum(fit, best)
            is_confirmed |= fit.residual_scale < ACCEPTED_RESIDUAL_RATIO * self.keyframe.last_residual_scale
            if best is None or is_better_fit(fit, best, correspondences):
                best = fit
            if is_confirmed and fit.inlier_count > ACCEPTED_INLIER_FRACTION * (count - correspondences.moving_count):
                break
        return best

    def _estimate_by_pnp(self, matches: Matches, correspondences: Correspondences) -> Estimate:
        if (fit := self._find_best_fit(correspondences)) is None:
            return self._build_failure(matches, correspondences)
        local_map = self.local_map
        sources = ErrorSources(
            local_map.is_metric,
            local_map.scene_inverse_depth,
            local_map.offset_sigma,
            local_map.scale_sigma,
            self._shutter.readout_s,
            min(local_map.calibration.sigmas[-1], self.prediction.period_s),
            local_map.keyframe_table["angular_velocity"][self._keyframe_index],
            self._shutter.angular_velocity,
        )
        covariance, parallax_rad, rotation_sigma_rad, has_direction = compute_pnp_covariance(
            correspondences, fit, sources
        )
        if not rotation_sigma_rad <= MAX_ROTATION_SIGMA_RAD:
            return self._build_failure(matches, correspondences, Reason.POOR_GEOMETRY)
        pose = RelativePose(
            fit.pose,
            covariance,
            has_direction=local_map.is_metric or has_direction,
            has_scale=True,
            parallax_rad=parallax_rad,
            rotation_sigma_rad=rotation_sigma_rad,
            inverse_depths=fit.inverse_depths,
            errors_px=fit.errors_px,
            depth_inlier_count=fit.depth_inlier_count,
            residual_scale=fit.residual_scale,
            variance_factor=fit.variance_factor,
        )
        return self._build_estimate(matches, correspondences, fit.inliers, fit.inlier_count, pose)

    def _estimate_by_two_views(self, matches: Matches, correspondences: Correspondences, has_depth: Array) -> Estimate:
        """A metric map gets the rotation alone, since the length of the translation would be a guess."""
        rows = compensate_rows(correspondences.rows, self._shutter.readout_s * self._shutter.angular_velocity)
        motion = estimate_two_view_motion(correspondences._replace(rows=rows), self.keyframe.planes)
        if motion is None:
            return self._build_failure(matches, correspondences)
        pose = RelativePose(
            build_transform(motion.rotation, np.zeros(3)),
            build_rotation_only_covariance(motion.covariance[3:, 3:]),
            has_direction=False,
            has_scale=False,
            parallax_rad=motion.parallax_px * correspondences.pixel_rad,
            rotation_sigma_rad=motion.rotation_sigma_rad,
            inverse_depths=rows["inverse_depth"].copy(),
            errors_px=motion.errors_px,
            depth_inlier_count=int((motion.inliers & has_depth).sum()),
            planes=motion.planes,
        )
        is_in_front = (motion.inverse_depths > 0) & (pose.inverse_depths > 0)
        if motion.direction is not None and is_in_front.any() and not self.local_map.is_metric:
            # The length keeps the known points at their depths, or else the other points at their prior depths.
            has_scale = bool(np.count_nonzero(is_in_front & has_depth) >= MIN_SCALE_POINT_COUNT)
            is_used = is_in_front & has_depth if has_scale else is_in_front
            length = compute_upper_median(motion.inverse_depths[is_used] / pose.inverse_depths[is_used])
            keyframe_from_camera = build_transform(motion.rotation, length * motion.direction)
            fit = optimise_pose(correspondences, self._shutter._replace(is_measured=True), keyframe_from_camera, 0)
            pose = pose._replace(
                keyframe_from_camera=keyframe_from_camera,
                covariance=scale_covariance(length, motion.covariance),
                has_direction=True,
                has_scale=has_scale,
                is_direction_only=not has_scale,
                inverse_depths=fit.inverse_depths,
            )
        return self._build_estimate(matches, correspondences, motion.inliers, int(motion.inliers.sum()), pose)

    def _check_depth_reversal(
        self, estimate: Estimate, pose: RelativePose, correspondences: Correspondences
    ) -> Estimate:
        """Return `estimate`, or a failed one from two views if that fits as well with the opposite translation."""
        inlier_fraction = estimate.inlier_count * estimate.matches.refined_fraction / estimate.inliers.size
        if pose.parallax_rad < REVERSAL_PARALLAX_RAD or inlier_fraction > REVERSAL_INLIER_FRACTION:
            return estimate
        readout_rotation = self._shutter.readout_s * self._shutter.angular_velocity
        if not may_be_reversed(correspondences, readout_rotation, pose.keyframe_from_camera):
            return estimate
        other = self._estimate_by_two_views(estimate.matches, correspondences, np.zeros_like(estimate.inliers))
        if other.pose is None or other.inlier_count <= REVERSAL_INLIER_RATIO * estimate.inlier_count:
            return estimate
        return (
            other._replace(failure=Reason.CONTRADICTS_MAP)
            if other.pose.translation @ pose.translation < 0
            else estimate
        )


@kernel
def _set_keyframe_points(
    rows: CorrespondenceTable, keypoints: KeypointTable, indices: Int1D, readout_rotation: Double1D
) -> None:
    """Complete the observation `rows` (M,) with the keyframe's `keypoints` at `indices` (M,)."""
    for i in range(len(rows)):
        keypoint = keypoints[indices[i]]
        ray = compensate_vector(load_vector(keypoint.ray), keypoint.row_time, load_vector(readout_rotation))
        set_reference_point(rows[i], ray, keypoint.inverse_depth, keypoint.inverse_depth_sigma, keypoint.has_depth)
        rows[i].static_count = keypoint.static_count
