"""Relocalises a frame that its keyframe has failed to track: by a costlier retry, and against older keyframes."""

from collections.abc import Callable

import numpy as np

from xfeat_ros.estimation.two_view import MIN_INLIERS
from xfeat_ros.features.frame import Frame
from xfeat_ros.mapping.keyframe import Keyframe
from xfeat_ros.matching.alignment import CORNER, UNALIGNED
from xfeat_ros.matching.feature_matcher import FeatureMatcher
from xfeat_ros.matching.retrieval import RetrievalIndex, compute_global_descriptor
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.keyframe_tracking import KeyframeTracker
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig

CANDIDATES_PER_FRAME = 4  # of the older keyframes. The next frame tries others.
MIN_CORNER_INLIERS = 25
# Among thousands of cells, a scene that repeats offers matches one period off, which patches mostly do not confirm.
MIN_ALIGNED_INLIER_FRACTION = 0.2  # of a semi-dense retry's matches
# Retries are limited to a burst, which is refilled by frames and by time, so that they take a small fraction of either.
MAX_RETRIES = 3.0
RETRIES_PER_FRAME = 0.1
RETRIES_PER_S = 2.0


class RetryBudget:
    def __init__(self) -> None:
        self._retry_count = MAX_RETRIES
        self._stamp_ns = 0

    def refill_retries(self, stamp_ns: int) -> None:
        """Add the allowance of the frame at `stamp_ns`."""
        allowance = max(RETRIES_PER_FRAME, RETRIES_PER_S * (stamp_ns - self._stamp_ns) / 1e9)
        self._retry_count = min(MAX_RETRIES, self._retry_count + allowance)
        self._stamp_ns = stamp_ns

    def acquire_retry(self) -> bool:
        """Take one retry, or return False if none is left."""
        if self._retry_count < 1:
            return False
        self._retry_count -= 1
        return True


class Relocaliser:
    def __init__(self) -> None:
        self.budget = RetryBudget()
        self._global_descriptors: dict[int, Array] = {}  # of the older keyframes, by frame index
        # These two are of the search since the last tracked frame.
        self._most_similar_index: int | None = None
        self._turn_count = 0  # of the older keyframes that were tried in turn

    @property
    def is_searching(self) -> bool:
        return self._most_similar_index is not None

    def end_search(self) -> None:
        self._most_similar_index = None
        self._turn_count = 0

    def relocalise(
        self,
        frame: Frame,
        keyframes: list[Keyframe],
        tracker: KeyframeTracker,
        config: TrackerConfig,
        extract_cells: Callable[[], Frame],
    ) -> Estimate | None:
        """Return an estimate against one of `keyframes`, newest first, or None. `extract_cells` is for retries."""
        newest, *older = keyframes
        uses_lighterglue = config.recovery == "lighterglue"
        needs_scale = tracker.prediction.previous.has_scale

        def retry_keyframe(keyframe: Keyframe) -> Estimate | None:
            if config.matcher == "lighterglue" or not self.budget.acquire_retry():
                return None
            return tracker.search_frame(keyframe, frame if uses_lighterglue else extract_cells(), is_recovery=True)

        # Directly after a tracked frame the view is known to be near the keyframe's, so it needs less evidence.
        if (retried := retry_keyframe(newest)) and not retried.failure:
            is_confirmed = not self.is_searching and (uses_lighterglue or _is_confirmed_by_patches(retried))
            if is_confirmed or _is_relocalised(retried, needs_scale):
                return retried
        is_cheap = config.matcher == "nearest" and frame.features.mode == "sparse"
        failures = []
        for candidate in self._select_candidates(frame, older, CANDIDATES_PER_FRAME if is_cheap else 1):
            estimate = tracker.search_frame(candidate, frame)
            if _is_relocalised(estimate, needs_scale):
                return estimate
            failures.append(estimate)
        if failures and (retried := retry_keyframe(max(failures, key=lambda failed: len(failed.matches)).keyframe)):
            return retried if _is_relocalised(retried, needs_scale) else None
        return None

    def _select_candidates(self, frame: Frame, older: list[Keyframe], count: int) -> list[Keyframe]:
        """Return at most `count` of `older`: the most similar one if that has changed, and others in turn."""
        if not older:
            return []
        known = self._global_descriptors
        self._global_descriptors = {
            index: known[index] if index in known else compute_global_descriptor(keyframe.frame.features.descriptors)
            for index, keyframe in ((keyframe.frame.index, keyframe) for keyframe in older)
        }
        index = RetrievalIndex(np.array([*self._global_descriptors.values()]))
        (best,) = index.find_similar(compute_global_descriptor(frame.features.descriptors), 1)
        selected = [] if best == self._most_similar_index else [best]
        self._most_similar_index = best
        while len(selected) < min(count, len(older)):
            selected = [*dict.fromkeys([*selected, self._turn_count % len(older)])]
            self._turn_count += 1
        return [older[index] for index in selected]


def shows_only_noise(frame: Frame, previous: Frame, matcher: FeatureMatcher) -> bool:
    """Return True if two successive lost frames have nothing in common, as behind a covered lens."""
    return bool(np.count_nonzero(matcher.match_with_fallback(previous, frame).qualities != UNALIGNED) < MIN_INLIERS)


def _is_confirmed_by_patches(estimate: Estimate) -> bool:
    return bool(np.mean(estimate.inliers & (estimate.matches.qualities != UNALIGNED)) >= MIN_ALIGNED_INLIER_FRACTION)


def _is_relocalised(estimate: Estimate, needs_scale: bool) -> bool:
    """Plain objects look alike from several sides, so an older keyframe has to match on corners that were static."""
    is_static = estimate.keyframe.keypoints["static_count"][estimate.matches.keyframe_indices] > 0
    corner_count = np.count_nonzero(estimate.inliers & is_static & (estimate.matches.qualities == CORNER))
    if estimate.pose is None or estimate.failure or corner_count < MIN_CORNER_INLIERS:
        return False
    return estimate.pose.has_scale or not needs_scale
