"""Pairs features with LighterGlue, which attends to the points of both images jointly."""

import numpy as np

from xfeat_ros.features.engines import Runner
from xfeat_ros.features.frame import Extraction
from xfeat_ros.matching.nearest import Pairs
from xfeat_ros.utils.arrays import Array

MIN_PROBABILITY = 0.1  # the authors'
COUNT_STEP = 32  # Counts are multiples of this, since OpenVINO keeps kernels for each input shape.


def pair_with_lighterglue(lighterglue: Runner, keyframe: Extraction, frame: Extraction, limit: int) -> Pairs:
    """Return the pairs among the best `limit` features of each image."""
    (points, first), (other_points, second) = _build_inputs(keyframe, limit), _build_inputs(frame, limit)
    if not len(first) or not len(second):
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
    choices, probabilities, reverse_choices = lighterglue(points, first, other_points, second)
    sources = np.flatnonzero((reverse_choices[choices] == np.arange(len(first))) & (probabilities > MIN_PROBABILITY))
    indices = choices[sources].astype(np.int64)
    return sources, indices, np.einsum("ij,ij->i", first[sources], second[indices])


def _build_inputs(extraction: Extraction, limit: int) -> tuple[Array, Array]:
    features, size = extraction.features, np.array(extraction.image.size, np.float32)
    count = min(limit, len(features)) // COUNT_STEP * COUNT_STEP
    return (2 * features.descriptor_points[:count] - size) / size.max(), features.descriptors[:count]
