"""Finds the camera in a map's main component, and keeps correcting its pose."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from xfeat_ros.global_map.odometry import Step
from xfeat_ros.global_map.registration import (
    MIN_INLIERS,
    Reference,
    Registration,
    find_initial_pose,
    fit_pose,
    register_view,
)
from xfeat_ros.global_map.tables import MapTables
from xfeat_ros.global_map.uncertain_pose import UncertainPose, build_isotropic_covariance
from xfeat_ros.global_map.view import View, ViewExtractor
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array

CONFIRMATION_COUNT = 3  # of the queries that must agree on a place before it is published
# Odometry says that a localised camera is nowhere else, so moving it takes more agreement.
OVERRIDE_CONFIRMATION_COUNT = 10
MAX_RIVAL_INLIER_RATIO = 0.6  # A query is ambiguous if another place has more, relative to the best one.
CANDIDATE_COUNT = 3  # of the retrieved keyframes, in each query
RIVAL_COUNT = 2  # the same, in a query that confirms a candidate
MIN_RIVAL_DISTANCE = 0.5
RANKING_LENGTH = 100
REFERENCE_COUNT = 2  # of the nearby keyframes that one pose is fitted to
MAX_REFERENCE_DISTANCE = 1.0  # see `compute_view_distances`
QUERY_INTERVAL_FRAMES = 10  # A query costs about as much as two frames.
BURST_QUERY_COUNT = 10  # After a start, a loss or a hint, this many queries are made at the shorter period.
BURST_PERIOD_NS = 90_000_000
HINT_QUERY_COUNT = 20  # after which a hint expires
MAX_POSITION_SIGMA_M = 0.5  # Beyond this, odometry outside the map no longer counts as localised.
MAP_SIGMA_RAD = math.radians(0.1)  # the local error of a map: an angle, and the parallax of that angle


@dataclass
class _Hypothesis:
    estimate: UncertainPose  # of the latest frame
    confirmation_count: int
    # The latest query's inliers. Without metric odometry, their tracks give the pose until the next query.
    inliers: Array
    track_ids: Array


class Localiser:
    def __init__(self, tables: MapTables, extractor: ViewExtractor) -> None:
        self._tables = tables
        self._extractor = extractor
        self._current: _Hypothesis | None = None
        self._candidate: _Hypothesis | None = None
        self._hint: UncertainPose | None = None
        self._query_count = 0  # since the search began
        self._query_stamp_ns: int | None = None
        self._frames_since_query = 0
        self._tried_indices = deque[int](maxlen=BURST_QUERY_COUNT * CANDIDATE_COUNT)

    def set_hint(self, hint: UncertainPose) -> None:
        """Search again, and prefer the places that agree with `hint`."""
        self._restart_search(None, hint)

    def add_frame(self, result: TrackResult, image: Array | None, step: Step) -> UncertainPose | None:
        """Return the camera's pose in the map, or None if it is not localised."""
        self._apply_step(result, step)
        self._frames_since_query += 1
        if image is not None and len(result.features) >= MIN_INLIERS and self._is_query_due(result.stamp_ns):
            self._query_count += 1
            self._query_stamp_ns = result.stamp_ns
            self._frames_since_query = 0
            self._process_view(self._extractor.extract_view(result, image, step.angular_velocity), result.metric)
        return self._current.estimate.add_covariance(step.frame_covariance) if self._current else None

    def _process_view(self, view: View, has_odometry: bool) -> None:
        """Correct the current pose by `view`. If that fails, search the map for it."""
        if self._current and (registration := self._register_near(view, self._current.estimate.pose)):
            self._current = _update_hypothesis(self._current, registration, view, has_odometry)
            self._candidate = None
            return
        if self._query_count > HINT_QUERY_COUNT:
            self._hint = None
        registrations = self._search_map(view)
        prior = self._current.estimate if self._current else self._hint
        expected = [registration for registration in registrations if prior and registration.agrees_with(prior)]
        if not (registrations := expected or registrations):
            self._candidate = None
            return
        best, *rivals = sorted(registrations, key=lambda registration: -registration.inlier_count)
        if rivals and rivals[0].inlier_count > MAX_RIVAL_INLIER_RATIO * best.inlier_count:
            self._candidate = None
            return
        self._candidate = _update_hypothesis(self._candidate, best, view, has_odometry)
        required_count = OVERRIDE_CONFIRMATION_COUNT if self._current and not expected else CONFIRMATION_COUNT
        if self._candidate.confirmation_count >= required_count:
            self._current = self._candidate
            self._candidate = self._hint = None

    def _restart_search(self, candidate: _Hypothesis | None, hint: UncertainPose | None) -> None:
        self._current = None
        self._candidate = candidate
        self._hint = hint
        self._query_count = 0
        self._query_stamp_ns = None
        self._tried_indices.clear()

    def _apply_step(self, result: TrackResult, step: Step) -> None:
        """Move each hypothesis and the hint to the frame of `result`, or drop those that cannot be moved."""
        current = self._current
        if step.starts_segment and not step.motion:
            self._restart_search(None, None)
            return
        if self._hint and step.motion:
            self._hint = self._hint.compose(step.motion)
        if self._candidate and not self._move_hypothesis(self._candidate, result, step):
            self._candidate = None
        # Wheels do not notice that a robot is carried, so a new segment needs a query to confirm its place too.
        if current and (not self._move_hypothesis(current, result, step) or step.starts_segment):
            current.confirmation_count = CONFIRMATION_COUNT - 1
            self._restart_search(current, current.estimate)

    def _move_hypothesis(self, hypothesis: _Hypothesis, result: TrackResult, step: Step) -> bool:
        """Return False if the pose of `hypothesis` in this frame is unknown."""
        if step.motion:
            hypothesis.estimate = hypothesis.estimate.compose(step.motion)
            variance = np.trace(hypothesis.estimate.covariance[:3, :3] + step.frame_covariance[:3, :3])
            return bool(variance < 3 * MAX_POSITION_SIGMA_M**2)
        _, inlier_indices, indices = np.intersect1d(hypothesis.track_ids, result.track_ids, return_indices=True)
        view = self._extractor.select_keypoints(result, indices, step.angular_velocity)
        rows = hypothesis.inliers[inlier_indices]
        for column in ("bearing", "long_axis", "short_axis"):
            rows[column] = view.observations[column]
        if registration := fit_pose(rows, indices, view.pixel_rad, MIN_INLIERS, hypothesis.estimate.pose):
            hypothesis.estimate = add_map_error(registration.estimate, registration.scene_distance_m)
        return registration is not None

    def _is_query_due(self, stamp_ns: int) -> bool:
        if self._query_stamp_ns is None or self._frames_since_query >= QUERY_INTERVAL_FRAMES:
            return True
        is_in_burst = not self._current and (self._candidate is not None or self._query_count < BURST_QUERY_COUNT)
        return is_in_burst and abs(stamp_ns - self._query_stamp_ns) >= BURST_PERIOD_NS

    def _get_searchable(self) -> Array:
        is_searchable: Array = self._tables.is_in_main_component & (self._tables.keyframes["point_count"] > 0)
        return is_searchable

    def _get_reference(self, index: int) -> Reference:
        return Reference(self._tables.points[index], self._tables.keyframes["pose"][index])

    def _register_near(self, view: View, pose: Array) -> Registration | None:
        indices = self._tables.find_nearby(pose, REFERENCE_COUNT, self._get_searchable(), MAX_REFERENCE_DISTANCE)
        return register_view(view, [self._get_reference(index) for index in indices], pose)

    def _search_map(self, view: View) -> list[Registration]:
        """Return distinct places that `view` fits: the candidate's and its rivals, or else the first that is found."""
        tables, is_untried = self._tables, self._get_searchable()
        confirmation = self._candidate and self._register_near(view, self._candidate.estimate.pose)
        registrations = [confirmation] if confirmation else []
        if confirmation:  # The keyframes at this place would only give it again.
            pose = confirmation.estimate.pose
            is_untried[tables.find_nearby(pose, len(is_untried), is_untried, MIN_RIVAL_DISTANCE)] = False
        ranking = tables.retrieval_index.find_similar(view.global_descriptor, RANKING_LENGTH, is_untried)
        if not confirmation:  # A changed scene can rank low, so after the best one, take those not tried lately.
            ranking[1:] = [index for index in ranking[1:] if index not in self._tried_indices]
        prior = self._current.estimate if self._current else self._hint
        expected_indices = tables.find_nearby(prior.pose, 1, is_untried, math.inf) if prior else []
        for index in dict.fromkeys(expected_indices + ranking[: RIVAL_COUNT if confirmation else CANDIDATE_COUNT]):
            self._tried_indices.append(index)
            initial = find_initial_pose(view, self._get_reference(index))
            if initial is None or any(known.agrees_with(initial) for known in registrations):
                continue
            registration = self._register_near(view, initial.pose)
            if registration and not any(known.agrees_with(registration.estimate) for known in registrations):
                registrations.append(registration)
                if not confirmation:
                    break
        return registrations


def add_map_error(estimate: UncertainPose, scene_distance_m: float) -> UncertainPose:
    return estimate.add_covariance(build_isotropic_covariance(MAP_SIGMA_RAD * scene_distance_m, MAP_SIGMA_RAD))


def _update_hypothesis(
    hypothesis: _Hypothesis | None, registration: Registration, view: View, has_odometry: bool
) -> _Hypothesis:
    """Return `hypothesis` confirmed by `registration`, or a new one if the two do not agree."""
    estimate, confirmation_count = add_map_error(registration.estimate, registration.scene_distance_m), 1
    if hypothesis and registration.agrees_with(hypothesis.estimate):
        confirmation_count += hypothesis.confirmation_count
        estimate = hypothesis.estimate.fuse(estimate) if has_odometry else estimate
    track_ids = view.track_ids[registration.view_indices]
    return _Hypothesis(estimate, confirmation_count, registration.inliers, track_ids)
