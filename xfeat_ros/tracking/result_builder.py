"""Builds a frame's `TrackResult`, once everything about the frame is decided."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np

from xfeat_ros.depth.measurements import Depths, write_position
from xfeat_ros.estimation.correspondences import CorrespondenceTable
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.linear_algebra import load_vector
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import Aiding, Calibration, State, TrackResult
from xfeat_ros.utils.arrays import Array, Double1D, Double2D, Int1D
from xfeat_ros.utils.jit import kernel


class Solution(NamedTuple):
    """The state and the pose of a frame. The fields are those of `TrackResult`."""

    state: State
    reason: Reason | None
    segment: int
    is_keyframe: bool
    is_metric: bool
    pose: Array | None
    relative_pose: Array | None
    covariance: Array | None
    unit_translation: bool
    aiding: Aiding | None = None
    mono_scale: tuple[float, float] | None = None  # metres per unit of a mono map, and its relative sigma


def compute_implied_depths(frame: Frame, estimate: Estimate | None) -> Depths:
    """Return the depths that the matches and the pose of `estimate` give to `frame`, in the map's unit of length."""
    depths = Depths.create_unknown(frame.track_ids.size)
    if estimate and estimate.correspondences and estimate.pose and estimate.pose.has_scale:
        rows, indices = estimate.correspondences.rows, estimate.matches.indices
        _write_matched_positions(rows, *estimate.transfer_depths(), indices, depths.positions, depths.sigmas)
    return depths


def build_result(
    frame: Frame,
    estimate: Estimate | None,
    solution: Solution,
    depths: Depths | None,
    depth_problem: str,
    calibration: OnlineCalibration,
    sensor: str,
    timings_ms: dict[str, float],
) -> TrackResult:
    """Return a result that shares no array with the tracker, so that the caller may edit it.

    `estimate` is None if the frame was matched against no keyframe. `depths` is None unless the sensor measures depth.
    """
    if depths is None and solution.is_metric:
        depths = compute_implied_depths(frame, estimate if solution.mono_scale else None)
        depths = depths.rescale(*solution.mono_scale) if solution.mono_scale else depths
    if estimate is None or solution.state is State.INITIALIZING:
        estimate, keyframe, matches, inliers = None, None, Matches.create_empty(), np.empty(0, bool)
    else:
        keyframe, matches, inliers = estimate.keyframe, estimate.matches, estimate.inliers
    if estimate and estimate.correspondences:
        keyframe_bearings = estimate.keyframe.keypoints["ray"].take(matches.keyframe_indices, 0)
        bearings = estimate.correspondences.rows["bearing"].copy()
    else:
        keyframe_bearings = bearings = np.empty((0, 3))
    keyframe_depths = _get_keyframe_depths(estimate, solution, keyframe_bearings) if solution.is_metric else None
    features, track_ids = frame.features, frame.track_ids
    if solution.is_keyframe or estimate is None or estimate.failure:  # The tracker keeps such a frame.
        features, track_ids, matches, inliers, depths = deepcopy((features, track_ids, matches, inliers, depths))
    return TrackResult(
        state=solution.state,
        stamp_ns=frame.stamp_ns,
        frame_index=frame.index,
        segment=solution.segment,
        size=frame.image.size,
        features=features,
        track_ids=track_ids,
        is_keyframe=solution.is_keyframe,
        keyframe_stamp_ns=keyframe.frame.stamp_ns if keyframe else None,
        keyframe_index=keyframe.frame.index if keyframe else None,
        matches=matches,
        inliers=inliers,
        keyframe_bearings=keyframe_bearings,
        bearings=bearings,
        relative_pose=solution.relative_pose,
        covariance=solution.covariance,
        pose=None if solution.pose is None else solution.pose.copy(),
        timings_ms=timings_ms,
        sensor=sensor,
        metric=solution.is_metric,
        unit_translation=solution.unit_translation,
        depths=depths,
        keyframe_depths=keyframe_depths,
        reason_code=solution.reason,
        depth_problem=depth_problem,
        calibration=None if solution.state is State.UNCALIBRATED else _publish_calibration(calibration, frame),
        aiding=solution.aiding,
    )


def _get_keyframe_depths(estimate: Estimate | None, solution: Solution, keyframe_bearings: Array) -> Depths:
    """Return the metric depths of the matched keyframe points."""
    if estimate and (published := estimate.keyframe.published_depths) is not None:
        return published[estimate.matches.keyframe_indices]
    depths = Depths.create_unknown(len(keyframe_bearings))
    if estimate and estimate.correspondences and estimate.pose and solution.mono_scale:
        sigmas = estimate.correspondences.rows["inverse_depth_sigma"].copy()
        return Depths.from_rays(keyframe_bearings, estimate.pose.inverse_depths, sigmas, depths.right_points).rescale(
            *solution.mono_scale
        )
    return depths


def _publish_calibration(calibration: OnlineCalibration, frame: Frame) -> Calibration:
    pixel_size = frame.image.pixel_size
    offset_px, slope_px, readout_s = calibration.parameters.tolist()
    offset_sigma_px, _, readout_sigma_s = calibration.sigmas.tolist()
    return Calibration(
        pixel_size * offset_px, pixel_size * offset_sigma_px, pixel_size * slope_px, readout_s, readout_sigma_s
    )


@kernel
def _write_matched_positions(
    rows: CorrespondenceTable,
    inverse_depths: Double1D,
    sigmas: Double1D,
    indices: Int1D,
    positions: Double2D,
    z_sigmas: Double1D,
) -> None:
    """Write the points along the bearings of `rows` (M,) into the rows `indices` (M,) of the columns of `Depths`."""
    for i in range(len(rows)):
        write_position(positions, z_sigmas, indices[i], load_vector(rows[i].bearing), inverse_depths[i], sigmas[i])
