"""Builds a map: selects keyframes, closes loops, and joins the components that a loss of tracking has separated."""

import logging
from dataclasses import dataclass

import numpy as np

from xfeat_ros.global_map.localiser import MAX_REFERENCE_DISTANCE, Localiser, add_map_error
from xfeat_ros.global_map.map_file import has_capacity
from xfeat_ros.global_map.odometry import Step, compute_bias_covariance
from xfeat_ros.global_map.pose_graph import optimise_poses
from xfeat_ros.global_map.registration import (
    MIN_INLIERS,
    Reference,
    Registration,
    find_initial_pose,
    register_view,
)
from xfeat_ros.global_map.tables import MapTables, build_edge, build_points, compute_view_distances
from xfeat_ros.global_map.uncertain_pose import UncertainPose, build_isotropic_covariance
from xfeat_ros.global_map.view import View, ViewExtractor
from xfeat_ros.tracking.result import State, TrackResult
from xfeat_ros.utils.arrays import Array

# The distances are those of `compute_view_distances`. A keyframe costs about as much as two frames, so during fast
# motion they lie further apart.
KEYFRAME_DISTANCE = 0.2
KEYFRAME_INTERVAL_FRAMES = 12  # on average
MAX_FRAME_CREDIT = 2 * KEYFRAME_INTERVAL_FRAMES
MAX_KEYFRAME_DISTANCE = 0.6
REDUNDANT_DISTANCE = 0.2  # A keyframe that is registered this near to an older one stores no points.
RECENT_KEYFRAME_COUNT = 4  # Odometry relates these to a new keyframe more precisely than their matches would.
NEARBY_COUNT = 2
CANDIDATE_COUNT = 2
LOOP_CONFIRMATION_COUNT = 2  # of the keyframes that must agree on a loop that the current poses do not predict
JOIN_CONFIRMATION_COUNT = 3  # the same between two components, where no odometry can contradict it
MAX_LOOP_COST = 150.0  # by which such a loop may raise the graph's cost. More contradicts the odometry.
OPTIMISATION_INTERVAL_FRACTION = 0.1  # of the keyframes, between optimisations, so that their mean cost stays bounded
LOOP_SIGMA_FACTOR = 2.0  # The loops of a keyframe share the errors of its depths, which the graph takes as independent.
MIN_EDGE_COVARIANCE = build_isotropic_covariance(1e-4, 1e-5)

log = logging.getLogger(__name__)


@dataclass
class _LoopCandidate:
    """Successive keyframes that agree on a place which the current poses do not predict."""

    edges: Array  # of `EDGE`
    component: int  # of their sources
    keyframe_count: int


class MapBuilder:
    def __init__(self, tables: MapTables, extractor: ViewExtractor) -> None:
        self._tables = tables
        self._extractor = extractor
        self._is_main_component_fixed = len(tables.keyframes) > 0  # Other data refers to a loaded map's frame.
        self.localiser = Localiser(tables, extractor)  # for as long as the camera is not connected to that component
        self.motion: UncertainPose | None = None  # from the newest keyframe to the latest frame
        self._first_connected_index = 0  # Odometry connects the keyframes from this one on.
        self._keyframe_frame_index = -1
        self._frame_credit = MAX_FRAME_CREDIT  # Each frame adds one, and each keyframe takes its interval.
        self._candidate: _LoopCandidate | None = None
        self._optimised_counts = len(tables.keyframes), int(tables.edges["is_loop"].sum())  # keyframes and loops

    def add_frame(self, result: TrackResult, image: Array | None, step: Step) -> UncertainPose | None:
        """Return the camera's pose in the map, or None if it is not connected to the main component."""
        tables = self._tables
        self._apply_step(result, step)
        self._frame_credit = min(MAX_FRAME_CREDIT, self._frame_credit + 1)
        if image is not None and self._needs_keyframe(result):
            self._add_keyframe(result, self._extractor.extract_view(result, image, step.angular_velocity))
        if self.motion and tables.keyframes["component"][-1] == tables.main_component:
            connected = self.motion.transform(tables.keyframes["pose"][-1]).add_covariance(step.frame_covariance)
            return add_map_error(connected, float(tables.keyframes["scene_distance_m"][-1]))
        estimate = self.localiser.add_frame(result, image, step) if len(tables.keyframes) else None
        if estimate and self.motion:
            self._join_main_component(estimate, self.motion)
        return estimate

    def optimise(self) -> None:
        """Apply the loops that have been added since the last optimisation."""
        if self._tables.edges["is_loop"].sum() > self._optimised_counts[1]:
            self._set_graph(self._solve_graph(self._tables.keyframes["pose"], self._tables.edges)[0])

    def _apply_step(self, result: TrackResult, step: Step) -> None:
        tables = self._tables
        if self.motion is None:
            return
        if step.motion is None:
            self.motion = self._candidate = None
            self.localiser = Localiser(tables, self._extractor)
            return
        self.motion = self.motion.compose(step.motion)
        follows_keyframe = result.keyframe_index == self._keyframe_frame_index == result.frame_index - 1
        if follows_keyframe and result.state is State.TRACKING and result.relative_pose is not None:
            # The tracker has adjusted that keyframe since it published it.
            adjustment = self.motion.pose @ np.linalg.inv(result.relative_pose)
            self.motion = self.motion._replace(pose=result.relative_pose.copy())
            tables.keyframes["pose"][-1] = tables.keyframes["pose"][-1] @ adjustment
            is_odometry = (tables.edges["target"] == len(tables.keyframes) - 1) & (tables.edges["is_loop"] == 0)
            tables.edges["pose"][is_odometry] = tables.edges["pose"][is_odometry] @ adjustment

    def _needs_keyframe(self, result: TrackResult) -> bool:
        if not (result.is_keyframe and result.depths and np.isfinite(result.depths.sigmas).sum() >= MIN_INLIERS):
            return False
        if not has_capacity(self._tables):
            return False
        if self.motion is None:
            return True
        scene_distance_m = self._tables.keyframes["scene_distance_m"][-1]
        distance = compute_view_distances(np.eye(4)[None], scene_distance_m, self.motion.pose)[0]
        is_due = self._frame_credit >= KEYFRAME_INTERVAL_FRAMES
        return bool(distance > (KEYFRAME_DISTANCE if is_due else MAX_KEYFRAME_DISTANCE))

    def _add_keyframe(self, result: TrackResult, view: View) -> None:
        tables, index = self._tables, len(self._tables.keyframes)
        if len(points := build_points(view)) < MIN_INLIERS:
            return
        if self.motion:
            component, pose = tables.keyframes["component"][-1], tables.keyframes["pose"][-1] @ self.motion.pose
            edge = build_edge(index - 1, index, self.motion.add_covariance(MIN_EDGE_COVARIANCE), is_loop=False)
            tables.edges = np.append(tables.edges, edge)
        else:
            assert result.pose is not None
            component, pose = index, result.pose
            self._first_connected_index = index
        tables.add_keyframe(result.stamp_ns, component, pose, points, view.global_descriptor)
        self.motion = UncertainPose.from_exact(np.eye(4))
        self._keyframe_frame_index = result.frame_index
        self._frame_credit = max(0, self._frame_credit - KEYFRAME_INTERVAL_FRAMES)
        self._close_loops(view)
        if index - self._optimised_counts[0] >= OPTIMISATION_INTERVAL_FRACTION * index:
            self.optimise()
        if not has_capacity(tables):
            log.warning("The map has reached the size limit of its file, and takes no more keyframes.")
        sizes = np.bincount(tables.keyframes["component"])
        if not self._is_main_component_fixed and sizes.max() > sizes[tables.main_component]:
            tables.main_component = int(sizes.argmax())

    def _close_loops(self, view: View) -> None:
        """Register the newest keyframe against those that its pose predicts, and against similar ones elsewhere."""
        tables, index = self._tables, len(self._tables.keyframes) - 1
        poses, components = tables.keyframes["pose"], tables.keyframes["component"]
        is_untried = tables.keyframes["point_count"] > 0
        is_untried[max(self._first_connected_index, index - RECENT_KEYFRAME_COUNT) :] = False
        is_connected = components == components[index]
        registrations = {}
        for source in tables.find_nearby(poses[index], NEARBY_COUNT, is_untried & is_connected, MAX_REFERENCE_DISTANCE):
            predicted_pose = np.linalg.solve(poses[source], poses[index])
            if registration := register_view(view, [Reference(tables.points[source], np.eye(4))], predicted_pose):
                registrations[source] = registration
                is_untried[source] = False
        predicted_sources = set(registrations)
        count = CANDIDATE_COUNT - bool(registrations)
        for source in tables.retrieval_index.find_similar(view.global_descriptor, count, is_untried):
            reference = Reference(tables.points[source], np.eye(4))
            initial = find_initial_pose(view, reference)
            if initial and (registration := register_view(view, [reference], initial.pose)):
                registrations[source] = registration

        unpredicted = {}
        for source, registration in registrations.items():
            predicted = UncertainPose.from_exact(np.linalg.solve(poses[source], poses[index]))
            if source in predicted_sources or (is_connected[source] and registration.agrees_with(predicted)):
                tables.edges = np.append(tables.edges, _build_loop_edge(source, index, registration))
                scene_distance_m = tables.keyframes["scene_distance_m"][source]
                distance = compute_view_distances(np.eye(4)[None], scene_distance_m, registration.estimate.pose)[0]
                if distance < REDUNDANT_DISTANCE:
                    tables.remove_points(index)
            else:
                unpredicted[source] = registration
        self._update_candidate(unpredicted)

    def _update_candidate(self, registrations: dict[int, Registration]) -> None:
        """Extend or replace the loop candidate by the newest keyframe's `registrations`, and close it if confirmed."""
        tables, index = self._tables, len(self._tables.keyframes) - 1
        poses, components = tables.keyframes["pose"], tables.keyframes["component"]
        previous, self._candidate = self._candidate, None
        for source, registration in sorted(registrations.items(), key=lambda item: item[1].inlier_count):
            edges = _build_loop_edge(source, index, registration)
            self._candidate = _LoopCandidate(edges, components[source], 1)
            if previous and previous.component == components[source]:
                pose = np.linalg.solve(poses[source], self._compute_correction(previous.edges[-1]) @ poses[index])
                if registration.agrees_with(UncertainPose(pose, registration.estimate.covariance)):
                    edges = np.append(previous.edges, edges)
                    self._candidate = _LoopCandidate(edges, previous.component, previous.keyframe_count + 1)
                    break
        if candidate := self._candidate:
            is_join = candidate.component != components[index]
            if candidate.keyframe_count >= (JOIN_CONFIRMATION_COUNT if is_join else LOOP_CONFIRMATION_COUNT):
                self._candidate = None
                (self._join_components if is_join else self._close_loop)(candidate.edges)

    def _compute_correction(self, edge: Array) -> Array:
        """Return the transform (4, 4) that moves the target of `edge` to where that measures it."""
        poses = self._tables.keyframes["pose"]
        correction: Array = poses[edge["source"]] @ edge["pose"] @ np.linalg.inv(poses[edge["target"]])
        return correction

    def _close_loop(self, loop_edges: Array) -> None:
        """Add `loop_edges` within one component, unless its other edges contradict them."""
        poses, cost = self._solve_graph(self._tables.keyframes["pose"], self._tables.edges)
        edges = np.append(self._tables.edges, loop_edges)
        closed_poses, closed_cost = self._solve_graph(poses, edges)
        if closed_cost - cost < MAX_LOOP_COST:
            self._tables.edges, poses = edges, closed_poses
        self._set_graph(poses)

    def _join_main_component(self, estimate: UncertainPose, motion: UncertainPose) -> None:
        """Connect the newest keyframe to the main component, given the latest frame's pose and its `motion` from it."""
        tables = self._tables
        keyframe_estimate = estimate.add_covariance(motion.covariance).compose(
            UncertainPose.from_exact(np.linalg.inv(motion.pose))
        )
        (source,) = tables.find_nearby(keyframe_estimate.pose, 1, tables.is_in_main_component, np.inf)
        relative = keyframe_estimate.transform(np.linalg.inv(tables.keyframes["pose"][source]))
        self._candidate = None
        self._join_components(build_edge(source, len(tables.keyframes) - 1, relative, is_loop=True))

    def _join_components(self, loop_edges: Array) -> None:
        """Add `loop_edges` between two components. The main one keeps its place, or else that of the sources does."""
        tables, edge = self._tables, loop_edges[-1]
        poses, components = tables.keyframes["pose"], tables.keyframes["component"]
        fixed, moved, correction = (
            components[edge["source"]],
            components[edge["target"]],
            self._compute_correction(edge),
        )
        if moved == tables.main_component:
            fixed, moved, correction = moved, fixed, np.linalg.inv(correction)
        poses[components == moved] = correction @ poses[components == moved]
        components[components == moved] = fixed
        tables.edges = np.append(tables.edges, loop_edges)
        self.optimise()

    def _solve_graph(self, poses: Array, edges: Array) -> tuple[Array, float]:
        return optimise_poses(poses, edges, self._tables.keyframes["component"] != np.arange(len(poses)))

    def _set_graph(self, poses: Array) -> None:
        self._tables.keyframes["pose"] = poses
        self._optimised_counts = len(poses), int(self._tables.edges["is_loop"].sum())


def _build_loop_edge(source: int, target: int, registration: Registration) -> Array:
    pose, covariance = registration.estimate
    covariance = LOOP_SIGMA_FACTOR**2 * covariance + compute_bias_covariance(pose) + MIN_EDGE_COVARIANCE
    return build_edge(source, target, UncertainPose(pose, covariance), is_loop=True)
