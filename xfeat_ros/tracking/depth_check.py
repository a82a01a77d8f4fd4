"""Checks right and depth images against the map, and rejects those that contradict it."""

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements, create_empty_measurements
from xfeat_ros.mapping.local_map import LocalMap, has_depth
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.sensor import TrackerInput
from xfeat_ros.utils.arrays import compute_upper_median

MIN_POINT_COUNT = 20
MAX_MEDIAN_SIGMAS = 2.0
# The relative error that the map's scale may gain with each keyframe that does not confirm it.
DRIFT_PER_KEYFRAME = 0.01


class DepthCheck:
    """The state of the check within one segment."""

    def __init__(self) -> None:
        self.scale_sigma = 0.0  # the relative drift that the map's lengths may have since depths last confirmed them
        self.is_rejecting = False

    def describe_problem(self, tracker_input: TrackerInput) -> str:
        """Return `TrackResult.depth_problem`."""
        if not tracker_input.is_metric:
            return ""
        if tracker_input.depth_source is None:
            return "the right or depth image did not come"
        if tracker_input.depth_source.is_empty:
            return "the right or depth image gives no depths"
        return "the depths contradict the map, as when the two images are out of step" if self.is_rejecting else ""

    def filter_depths(
        self, measurements: DepthMeasurements, estimate: Estimate, local_map: LocalMap
    ) -> DepthMeasurements:
        """Return a new keyframe's `measurements`, or empty ones if they contradict the map's depths of its matches."""
        if not (local_map.is_metric and estimate.pose and estimate.pose.has_scale):
            self.is_rejecting = False
            return measurements
        expected, expected_sigmas = estimate.transfer_depths()
        is_measured = measurements.sigmas[estimate.matches.indices] < np.inf
        common = np.flatnonzero(is_measured & has_depth(expected, expected_sigmas, local_map.scene_inverse_depth))
        self.scale_sigma += DRIFT_PER_KEYFRAME
        if len(common) >= MIN_POINT_COUNT:
            indices, expected = estimate.matches.indices[common], expected[common]
            measured = measurements.inverse_depths + measurements.offset_jacobians @ local_map.calibration.offset_px
            variances = expected_sigmas[common] ** 2 + measurements.sigmas[indices] ** 2
            with_drift, without_drift = (
                compute_upper_median(abs(measured[indices] - expected) / np.sqrt(variances + (sigma * expected) ** 2))
                for sigma in (self.scale_sigma, DRIFT_PER_KEYFRAME)
            )
            self.is_rejecting = with_drift > MAX_MEDIAN_SIGMAS
            if without_drift < MAX_MEDIAN_SIGMAS / 2:
                self.scale_sigma = 0.0
        return create_empty_measurements(measurements.rays) if self.is_rejecting else measurements
