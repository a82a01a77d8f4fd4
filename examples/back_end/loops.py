"""Detects loop closures by matching keyframe descriptors."""

from dataclasses import dataclass

import gtsam
import numpy as np
from keyframes import TRACK_SIGMA_PX, Keyframe

from xfeat_ros.global_map.registration import register_points
from xfeat_ros.matching.nearest import find_mutual_nearest
from xfeat_ros.matching.retrieval import RetrievalIndex
from xfeat_ros.utils.workers import Workers

RECENT_KEYFRAME_COUNT = 15  # excluded, since the front-end's local map still contains them
CANDIDATE_COUNT = 2  # the most similar old keyframes, which are verified geometrically
MIN_INLIERS = 30
MIN_INLIER_RATIO = 0.5


@dataclass(frozen=True)
class Loop:
    old: Keyframe
    new: Keyframe
    old_from_new: gtsam.Pose3
    tracks: list[tuple[int, int]]  # the same point's id in the old and in the new keyframe


def find_loop(new: Keyframe, earlier: list[Keyframe], landmarks: dict[int, np.ndarray]) -> Loop | None:
    """Return the best verified loop closure from `earlier` to `new`, or None. `landmarks` are positions by track id."""
    candidates = [keyframe for keyframe in earlier[:-RECENT_KEYFRAME_COUNT] if keyframe.descriptors is not None]
    if not candidates:
        return None
    index = RetrievalIndex(np.array([keyframe.global_descriptor for keyframe in candidates]))
    similar_indices = index.find_similar(new.global_descriptor, CANDIDATE_COUNT)
    loops = (_verify_loop(candidates[i], new, landmarks) for i in similar_indices)
    return max(filter(None, loops), key=lambda loop: len(loop.tracks), default=None)


def _get_descriptors(keyframe: Keyframe, tracks: list[int]) -> np.ndarray:
    return keyframe.descriptors[[keyframe.observations[track_id].index for track_id in tracks]]


def _verify_loop(old: Keyframe, new: Keyframe, landmarks: dict[int, np.ndarray]) -> Loop | None:
    """Return the loop closure from mutual descriptor matches and PnP, or None if there are too few inliers."""
    old_tracks = [
        track_id for track_id in old.observations if track_id in landmarks and track_id not in new.observations
    ]
    new_tracks = list(new.observations)
    if min(len(old_tracks), len(new_tracks)) < MIN_INLIERS:
        return None
    old_indices, new_indices, _ = find_mutual_nearest(
        _get_descriptors(old, old_tracks), _get_descriptors(new, new_tracks), Workers(1)
    )
    pairs = [(old_tracks[i], new_tracks[j]) for i, j in zip(old_indices, new_indices, strict=True)]
    if len(pairs) < MIN_INLIERS:
        return None
    points = np.array([old.pose.transformTo(landmarks[track_id]) for track_id, _ in pairs])
    observations = [new.observations[track_id] for _, track_id in pairs]
    bearings = np.array([observation.bearing for observation in observations])
    pixel_rad = np.median([observation.sigma_rad for observation in observations]) / TRACK_SIGMA_PX
    min_inlier_count = max(MIN_INLIERS, round(MIN_INLIER_RATIO * len(pairs)))
    if (registration := register_points(points, bearings, pixel_rad, min_inlier_count)) is None:
        return None
    return Loop(old, new, gtsam.Pose3(registration.estimate.pose), [pairs[i] for i in registration.view_indices])
