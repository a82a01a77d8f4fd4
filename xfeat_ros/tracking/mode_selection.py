"""Decides when `mode: auto` uses semi-dense features."""

from collections.abc import Callable

import numpy as np

from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.utils.config import TrackerConfig

MIN_SPARSE_INLIER_FRACTION = 0.1  # of `max_keypoints`
# The number of semi-dense frames before sparse ones are tried again. It doubles each time that they fail immediately.
MIN_DENSE_FRAME_COUNT = 8
MAX_DENSE_FRAME_COUNT = 64


class ModeSelector:
    def __init__(self) -> None:
        self._mode = "sparse"
        self._dense_frame_count = MIN_DENSE_FRAME_COUNT
        self._frames_in_mode = MAX_DENSE_FRAME_COUNT

    def get_mode(self, config: TrackerConfig) -> str:
        """Return the mode of the next frame."""
        return self._mode if config.mode == "auto" else config.mode

    def select_estimate(
        self, estimate: Estimate, config: TrackerConfig, track_cells: Callable[[], Estimate]
    ) -> Estimate:
        """Return `estimate`, or the semi-dense one of `track_cells` if sparse features have too few inliers."""
        has_few_inliers = np.count_nonzero(estimate.inliers) < MIN_SPARSE_INLIER_FRACTION * config.max_keypoints
        if has_few_inliers and estimate.frame.features.mode == "sparse":
            dense = track_cells()
            estimate = dense if dense.inlier_count or not estimate.inlier_count else estimate
        self._count_frame(estimate.frame.features.mode)
        return estimate

    def _count_frame(self, mode: str) -> None:
        if mode != self._mode:
            doubled_count = min(MAX_DENSE_FRAME_COUNT, 2 * self._dense_frame_count)
            has_failed_immediately = self._frames_in_mode < MIN_DENSE_FRAME_COUNT
            self._dense_frame_count = doubled_count if has_failed_immediately else MIN_DENSE_FRAME_COUNT
            self._mode = mode
            self._frames_in_mode = 0
        self._frames_in_mode += 1
        if self._mode == "semi_dense" and self._frames_in_mode >= self._dense_frame_count:
            self._mode = "sparse"
            self._frames_in_mode = 0
