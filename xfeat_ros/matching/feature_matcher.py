"""Feature matching under one set of settings."""

from xfeat_ros.features.extractor import Extractor
from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.network import Network
from xfeat_ros.matching.lighterglue import pair_with_lighterglue
from xfeat_ros.matching.matches import Matches
from xfeat_ros.matching.nearest import Pairs, find_mutual_nearest, find_mutual_nearest_around
from xfeat_ros.matching.refinement import refine_pairs
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stopwatch import Stopwatch

SEARCH_RADIUS = 0.08  # of the image's mean side, around a point's predicted pixel
# With more features than this, the search narrows, so that its time grows no faster than they do.
FULL_SEARCH_FEATURES = 1024
MIN_SEARCH_FRACTION = 0.6
MAX_UNGUIDED_CELLS = 2048  # A search everywhere, between two semi-dense frames, grows with the square of this.
RECOVERY_FEATURES = 768  # LighterGlue's time grows with the square of this.
# The MLP costs more than the network does once it locates a third of the cells, and more add little to a pose.
REFINED_FRACTION = 5 / 16


class FeatureMatcher:
    def __init__(self, extractor: Extractor, stopwatch: Stopwatch, exhaustive: bool = False) -> None:
        """It shares the settings, network and threads of `extractor`. If `exhaustive`, no cell is omitted for speed."""
        self._extractor = extractor
        self._config = extractor.config
        self._network = extractor.network
        self._stopwatch = stopwatch
        self._is_exhaustive = exhaustive
        needs_lighterglue = "lighterglue" in (self._config.matcher, self._config.recovery)
        self._lighterglue = self._network.lighterglue if needs_lighterglue else None
        self.can_be_guided = self._config.matcher == "nearest"
        self.has_fallback = self._network.fallback is not None

    def match(self, keyframe: Extraction, frame: Extraction, predicted: Array | None = None) -> Matches:
        """Search the whole image, or around the `predicted` pixels (N, 2) of the keyframe's points."""
        return self._match_features(keyframe, frame, self._network, predicted, is_recovery=False)

    def match_with_fallback(self, keyframe: Extraction, frame: Extraction, is_recovery: bool = False) -> Matches:
        """Search the whole image, with the fallback network's descriptors on both sides if there is such a network.

        With `is_recovery`, LighterGlue is used if the setting `recovery` selects it.
        """
        self._stopwatch.start_stage("extract")
        keyframe, frame = map(self._extractor.describe_with_fallback, (keyframe, frame))
        return self._match_features(keyframe, frame, self._network.fallback or self._network, None, is_recovery)

    def _match_features(
        self, keyframe: Extraction, frame: Extraction, network: Network, predicted: Array | None, is_recovery: bool
    ) -> Matches:
        self._stopwatch.start_stage("match")
        is_limited = (keyframe.features.cells or frame.features.cells) and not self._is_exhaustive
        limit = round(REFINED_FRACTION * self._config.max_cells) if is_limited else keyframe.features.scores.size
        pairs = self._find_pairs(keyframe, frame, predicted, is_recovery)
        matches = refine_pairs(keyframe, frame, pairs, predicted is not None, limit, network, self._extractor.workers)
        self._stopwatch.start_stage("pose")
        return matches

    def _find_pairs(self, keyframe: Extraction, frame: Extraction, predicted: Array | None, is_recovery: bool) -> Pairs:
        first, second, workers = keyframe.features, frame.features, self._extractor.workers
        if self._lighterglue and not self.can_be_guided:
            return pair_with_lighterglue(self._lighterglue, keyframe, frame, self._config.max_keypoints)
        if self._lighterglue and is_recovery:
            return pair_with_lighterglue(self._lighterglue, keyframe, frame, RECOVERY_FEATURES)
        if predicted is None:
            count = MAX_UNGUIDED_CELLS if first.cells and second.cells and not self._is_exhaustive else None
            return find_mutual_nearest(first.descriptors[:count], second.descriptors[:count], workers)
        fraction = (FULL_SEARCH_FEATURES / max(FULL_SEARCH_FEATURES, second.scores.size)) ** 0.5
        width, height = frame.image.size
        radius_px = max(MIN_SEARCH_FRACTION, fraction) * SEARCH_RADIUS * (width * height) ** 0.5
        return find_mutual_nearest_around(
            first.descriptors, second.descriptors, predicted, second.keypoints, radius_px, workers
        )
