"""The public matcher of two images."""

from typing import Any

from xfeat_ros.features.extractor import Extractor
from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.image import prepare_image
from xfeat_ros.matching.feature_matcher import FeatureMatcher
from xfeat_ros.matching.matches import Matches
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stopwatch import Stopwatch

# Photographs differ more than a video's frames do, and XFeat's cells are the more precise under a large roll or zoom.
PHOTOGRAPH_SETTINGS = {"network": "xfeat", "max_keypoints": 4096, "max_pixels": 1_200_000, "two_scales": True}


class Matcher:
    """Extracts and matches any two images. `settings` are `TrackerConfig`'s, with defaults for photographs."""

    def __init__(self, **settings: Any) -> None:
        self.config = TrackerConfig.from_mapping(PHOTOGRAPH_SETTINGS | settings)
        if self.config.mode == "auto":
            raise InputError("mode auto is for tracking: two images are matched as sparse or semi_dense")
        self._extractor = Extractor(self.config)
        self._matcher = FeatureMatcher(self._extractor, Stopwatch(), exhaustive=True)

    def extract(self, image: Array) -> Extraction:
        """Return the features of a grey, BGR or BGRA `image`."""
        working = prepare_image(image, self.config.max_pixels)
        return Extraction(working, self._extractor.extract(working, self.config.mode))

    def match(self, first: Extraction | Array, second: Extraction | Array) -> Matches:
        """Return the matches of two images or extractions of any sizes. `first` is the matches' keyframe."""
        first, second = (side if isinstance(side, Extraction) else self.extract(side) for side in (first, second))
        return self._matcher.match(first, second)
