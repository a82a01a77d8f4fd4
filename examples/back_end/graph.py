"""A GTSAM factor graph of keyframes and landmarks."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import gtsam
import numpy as np
from gtsam import noiseModel
from keyframes import Keyframe, Observation, add_observations, read_pose
from loops import Loop, find_loop
from xfeat_ros.msg import Matches

LANDMARKS_PER_KEYFRAME = 80  # Each keyframe's longest tracks are optimised.
MIN_PARALLAX_RAD = 0.02  # for a landmark without a depth
LOOP_SIGMA_FACTOR = 3.0  # Two tracks of one point are less consistent than the observations of one track.
MAX_ITERATIONS = 8
# Rotation, then translation, as GTSAM orders them. Odometry has a low weight, as it duplicates the observations.
STEP_SIGMAS = np.repeat([0.003, 0.01], 3)
SEGMENT_GAP_SIGMAS = np.repeat([1.0, 10.0], 3)  # between two segments
LOOP_SIGMAS = np.repeat([0.003, 0.01], 3)


class Graph:
    def __init__(self) -> None:
        self.keyframes: dict[int, Keyframe] = {}  # by frame_index, oldest first
        self.landmarks: dict[int, np.ndarray] = {}  # positions by track id
        self.loops: list[Loop] = []
        self._merged_ids: dict[int, int] = {}  # the older track id for each track that a loop closure merged

    def update_odometry(self, message: Matches) -> None:
        """Replace the newest keyframe's odometry with its adjusted pose, if `message` has that."""
        newest_index = next(reversed(self.keyframes), None)
        has_scale = message.state == Matches.TRACKING and not message.unit_translation
        if has_scale and message.keyframe_index == newest_index:
            camera_from_keyframe = read_pose(message.relative_pose.pose).inverse()
            self.keyframes[newest_index].odometry = read_pose(message.pose).compose(camera_from_keyframe)

    def add_keyframe(self, message: Matches) -> None:
        """Add a keyframe from its `Matches` message, and triangulate its new landmarks."""
        previous = next(reversed(self.keyframes.values()), None)
        odometry = read_pose(message.pose)
        pose = previous.pose.compose(previous.odometry.between(odometry)) if previous else odometry
        keyframe = self.keyframes[message.frame_index] = Keyframe(message, odometry, pose)
        if message.has_keyframe and (reference := self.keyframes.get(message.keyframe_index)):
            add_observations(keyframe, reference)
            for track_id, observation in keyframe.observations.items():
                position = _triangulate_landmark(reference, reference.observations[track_id], keyframe, observation)
                if position is not None:
                    self.landmarks.setdefault(track_id, position)

    def detect_loop(self, keyframe: Keyframe) -> None:
        """Search the earlier keyframes for a loop closure with `keyframe`, and merge the tracks that it matches."""
        earlier = [candidate for index, candidate in self.keyframes.items() if index < keyframe.message.frame_index]
        if loop := find_loop(keyframe, earlier, self.landmarks):
            self.loops.append(loop)
            for old, new in loop.tracks:
                if (root_id := self._find_root_id(old)) < new:
                    self._merged_ids.setdefault(new, root_id)

    def optimise(self) -> None:
        """Optimise the pose graph, which closes the loops, and then the poses and landmarks jointly."""
        factors, values = self._build_pose_graph()
        self._update_poses(_solve_graph(factors, values))
        factors, values = self._build_pose_graph()
        tracks = self._select_tracks()
        for track_id, observations in tracks.items():
            values.insert(key := gtsam.symbol("l", track_id), self.landmarks[track_id])
            for keyframe, observation in observations:
                noise = _create_huber_noise(2, observation.sigma_rad)
                factors.add(gtsam.BearingFactor3D(keyframe.key, key, gtsam.Unit3(observation.bearing), noise))
                if np.isfinite(observation.distance):
                    noise = _create_huber_noise(1, observation.distance_sigma)
                    factors.add(gtsam.RangeFactor3D(keyframe.key, key, observation.distance, noise))
        self._update_poses(values := _solve_graph(factors, values))
        self.landmarks |= {track_id: values.atPoint3(gtsam.symbol("l", track_id)) for track_id in tracks}

    def _build_pose_graph(self) -> tuple[gtsam.NonlinearFactorGraph, gtsam.Values]:
        """Return the prior, odometry and loop closure factors, and the current poses as initial values."""
        factors = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        keyframes = list(self.keyframes.values())
        factors.add(gtsam.PriorFactorPose3(keyframes[0].key, keyframes[0].pose, noiseModel.Isotropic.Sigma(6, 1e-6)))
        for keyframe in keyframes:
            values.insert(keyframe.key, keyframe.pose)
        edges = [(loop.old, loop.new, loop.old_from_new, LOOP_SIGMAS) for loop in self.loops]
        for old, new in pairwise(keyframes):
            sigmas = STEP_SIGMAS if old.message.segment == new.message.segment else SEGMENT_GAP_SIGMAS
            edges.append((old, new, old.odometry.between(new.odometry), sigmas))
        for old, new, old_from_new, sigmas in edges:
            factors.add(gtsam.BetweenFactorPose3(old.key, new.key, old_from_new, noiseModel.Diagonal.Sigmas(sigmas)))
        return factors, values

    def _update_poses(self, values: gtsam.Values) -> None:
        """Set the keyframe poses from `values`, and move each landmark with the first keyframe that observes it."""
        updated_tracks: set[int] = set()
        for keyframe in self.keyframes.values():
            pose = values.atPose3(keyframe.key)
            correction = pose.compose(keyframe.pose.inverse()).matrix()
            keyframe.pose = pose
            for track_id in (keyframe.observations.keys() & self.landmarks.keys()) - updated_tracks:
                self.landmarks[track_id] = correction[:3, :3] @ self.landmarks[track_id] + correction[:3, 3]
                updated_tracks.add(track_id)

    def _select_tracks(self) -> dict[int, list[tuple[Keyframe, Observation]]]:
        """Return the observations, by track id, of each keyframe's longest triangulated tracks."""
        observations = defaultdict(list)
        selected = set()
        for keyframe in self.keyframes.values():
            for track_id, observation in keyframe.observations.items():
                if (root_id := self._find_root_id(track_id)) != track_id:
                    observation = replace(observation, sigma_rad=LOOP_SIGMA_FACTOR * observation.sigma_rad)
                observations[root_id].append((keyframe, observation))
        for keyframe in self.keyframes.values():
            triangulated = set(map(self._find_root_id, keyframe.observations)) & self.landmarks.keys()
            selected.update(
                sorted(triangulated, key=lambda track_id: -len(observations[track_id]))[:LANDMARKS_PER_KEYFRAME]
            )
        return {track_id: observations[track_id] for track_id in selected}

    def _find_root_id(self, track_id: int) -> int:
        """Return the id of the oldest track that `track_id` has been merged with."""
        return self._find_root_id(self._merged_ids[track_id]) if track_id in self._merged_ids else track_id


def _triangulate_landmark(
    old: Keyframe, old_observation: Observation, new: Keyframe, new_observation: Observation
) -> np.ndarray | None:
    """Return a landmark's position (3,) from its measured range or else from two bearings, or None if degenerate."""
    if np.isfinite(new_observation.distance):
        return new.pose.transformFrom(new_observation.distance * new_observation.bearing)
    old_from_new = old.pose.between(new.pose)
    normal = np.cross(old_from_new.rotation().rotate(new_observation.bearing), old_observation.bearing)
    if np.linalg.norm(normal) < MIN_PARALLAX_RAD:
        return None
    distance = np.cross(old_observation.bearing, old_from_new.translation()) @ normal / (normal @ normal)
    return new.pose.transformFrom(distance * new_observation.bearing) if distance > 0 else None


def _create_huber_noise(dimension: int, sigma: float) -> noiseModel.Base:
    return noiseModel.Robust.Create(
        noiseModel.mEstimator.Huber.Create(1.5), noiseModel.Isotropic.Sigma(dimension, sigma)
    )


def _solve_graph(factors: gtsam.NonlinearFactorGraph, values: gtsam.Values) -> gtsam.Values:
    options = gtsam.LevenbergMarquardtParams()
    options.setMaxIterations(MAX_ITERATIONS)
    return gtsam.LevenbergMarquardtOptimizer(factors, values, options).optimize()
