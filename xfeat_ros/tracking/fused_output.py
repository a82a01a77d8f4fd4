"""Turns the estimator's states into published poses, in one continuous frame and, where possible, in metres.

The map keeps its own frame and unit. The published frame follows the estimator's newest keyframe.
"""

from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.covariance import build_rotation_only_covariance, rotate_covariance, scale_covariance
from xfeat_ros.geometry.levelling import Plane
from xfeat_ros.geometry.se3 import build_transform, scale_translation
from xfeat_ros.inertial.factors import CAMERA_POSITION
from xfeat_ros.inertial.measurements import VisualPose
from xfeat_ros.inertial.posterior import Posterior
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import PredictedState, State
from xfeat_ros.tracking.result_builder import Solution
from xfeat_ros.utils.arrays import Array


class FusedFrame(NamedTuple):
    """A frame as the estimator has solved it."""

    frame_index: int
    posterior: Posterior
    scale: tuple[float, float] | None  # as `Estimator.scale`
    map_from_keyframe: Array  # of the newest keyframe before this frame
    visual: VisualPose | None
    reference_from_keyframe: Array  # not the identity if the frame was relocalised against an older keyframe


class FusedOutput:
    """A mono camera's unit changes at keyframes alone, and each change begins a segment."""

    def __init__(self) -> None:
        self.is_planar = False
        self.gives_scale = False  # A mono camera's results are in metres.
        self.segment_start = 0  # the index of the frame at which the unit last changed
        self.added_segment_count = 0
        self.is_started = False  # Until then the results are the camera's own.
        self.is_keyframe_origin = False  # The newest keyframe's position was not measured by the camera.
        self.last_solution: Solution | None = None
        self._is_metric_map = False
        self._has_given_scale = False
        self._plane: Plane | None = None
        # In metres, in the frame of the metric results
        self._odom_from_world = np.eye(4)
        self._odom_from_keyframe = np.eye(4)
        self._last_pose = np.eye(4)
        self._last_position = np.zeros(3)  # that was given out, by a result or by `predict_state`
        self._position_offset = np.zeros(3)  # from the estimator's position, after steps that nothing has measured

    def start_estimator(self, map_from_keyframe: Array, is_metric_map: bool, is_new_map: bool) -> None:
        """Place the world frame of a new estimator at the newest keyframe."""
        if not self.is_started or (is_new_map and is_metric_map):
            self._odom_from_keyframe = self._last_pose = map_from_keyframe
        elif is_new_map:
            self._odom_from_keyframe = self._last_pose
        self.is_started = True
        self._is_metric_map = is_metric_map
        self._odom_from_world = self._odom_from_keyframe
        self._position_offset = np.zeros(3)

    def move_keyframe(self, world_from_keyframe: Array) -> None:
        """Give the newest keyframe the pose (4, 4) that the window has found for it."""
        pose = self._odom_from_world @ world_from_keyframe
        if self.is_keyframe_origin:
            pose[:3, 3] = self._odom_from_keyframe[:3, 3]
        self._odom_from_keyframe = self._plane.project_pose(pose) if self._plane else pose
        self._odom_from_world = self._odom_from_keyframe @ np.linalg.inv(world_from_keyframe)

    def convert_positions(self, positions: Array, local_map: LocalMap, metres_per_unit: float | None) -> Array:
        """Return the map's `positions` (L, 3) in the frame and the unit of the results; none without a scale."""
        if not (self.is_started and (local_map.is_metric or self.gives_scale)):
            return positions
        if (metres_per_unit := 1.0 if local_map.is_metric else metres_per_unit) is None:
            return positions[:0]
        odom_from_map = self._odom_from_keyframe @ scale_translation(metres_per_unit, local_map.cameras_from_odom[-1])
        converted: Array = metres_per_unit * positions @ odom_from_map[:3, :3].T + odom_from_map[:3, 3]
        return converted

    def build_predicted_state(self, posterior: Posterior, is_frame: bool) -> PredictedState:
        """Return the state of `posterior`. If it `is_frame`, earlier calls have no effect on it."""
        covariance = rotate_covariance(posterior.relative_pose[1], self._odom_from_keyframe[:3, :3])
        if not posterior.has_relative_position:
            covariance = build_rotation_only_covariance(covariance[3:, 3:])
        pose = self._compute_pose(posterior, self._last_pose[:3, 3] if is_frame else self._last_position)
        self._last_position = pose[:3, 3].copy()
        return PredictedState(posterior.stamp_ns, pose, covariance, *posterior.compute_twist())

    def convert_solution(self, solution: Solution, frame: FusedFrame) -> Solution:
        """Return the camera's own `solution` with the poses of `frame`, in metres if it can be."""
        posterior = frame.posterior
        wheel_motion = posterior.interval.wheel_motion
        if self.is_planar != (self._plane is not None) and wheel_motion:
            self._plane = Plane.from_pose(self._last_pose, wheel_motion.up) if self.is_planar else None
        pose = self._compute_pose(posterior, self._last_pose[:3, 3])
        is_new_map = solution.state is State.INITIALIZING
        changes_unit = solution.is_keyframe and not solution.is_metric and self._update_unit(solution, frame, pose)
        if solution.is_metric or self.gives_scale:
            solution = _convert_to_metres(solution, frame)._replace(pose=pose.copy())
        elif solution.state is State.LOST:
            solution = self._build_unscaled_prediction(solution, frame)
        if changes_unit and not is_new_map:
            self.segment_start = frame.frame_index
            self.added_segment_count += 1
            reason = Reason.SCALE_FOUND if self.gives_scale else Reason.SCALE_UNKNOWN
            solution = solution._replace(
                state=State.INITIALIZING, reason=reason, relative_pose=None, covariance=None, unit_translation=False
            )
        self._last_pose = pose
        self._last_position = pose[:3, 3]
        if solution.is_keyframe:
            self.is_keyframe_origin = changes_unit or is_new_map or not posterior.is_used[CAMERA_POSITION]
            self._odom_from_keyframe = pose
            self._position_offset = np.zeros(3)
        else:
            self._position_offset = (pose - self._odom_from_keyframe @ posterior.relative_pose[0])[:3, 3]
        return solution

    def _compute_pose(self, posterior: Posterior, last_position: Array) -> Array:
        """Return the metric pose (4, 4) of `posterior`. An unknown position stays at `last_position` (3,)."""
        pose: Array = self._odom_from_keyframe @ posterior.relative_pose[0]
        if not (posterior.has_position and (self._is_metric_map or self.gives_scale)):
            pose[:3, 3] = last_position
        elif not posterior.is_used[CAMERA_POSITION]:
            pose[:3, 3] += self._position_offset
        return self._plane.project_pose(pose) if self._plane else pose

    def _update_unit(self, solution: Solution, frame: FusedFrame, pose: Array) -> bool:
        """At a mono keyframe, decide whether the results are in metres, and return True if that changes.

        They are from when the map has a scale, for as long as a map has one or the other sensors give a position.
        The first metric `pose` gets the position that the map gives it. A later one continues from the last.
        """
        was_metric = self.gives_scale
        scale = None if solution.state is State.INITIALIZING else frame.scale
        self.gives_scale = scale is not None or (was_metric and frame.posterior.has_position)
        if scale and not self._has_given_scale and solution.pose is not None:
            pose[:3, 3] = pose[:3, :3] @ solution.pose[:3, :3].T @ solution.pose[:3, 3] / scale[0]
            self._has_given_scale = True
            self._plane = None  # The next frame places it at this position.
        return self.gives_scale != was_metric

    def _build_unscaled_prediction(self, lost: Solution, frame: FusedFrame) -> Solution:
        """Return the predicted solution of a mono camera without a scale, whose position stays constant."""
        relative_pose, covariance = frame.posterior.relative_pose
        last_pose = self.last_solution.pose if self.last_solution else None
        position = (frame.map_from_keyframe if last_pose is None else last_pose)[:3, 3]
        return lost._replace(
            state=State.PREDICTED,
            pose=build_transform(frame.map_from_keyframe @ relative_pose, position),
            relative_pose=scale_translation(0, relative_pose),
            covariance=build_rotation_only_covariance(covariance[3:, 3:]),
        )


def _convert_to_metres(solution: Solution, frame: FusedFrame) -> Solution:
    """Return `solution` with the relative pose and the covariance of `frame`."""
    posterior = frame.posterior
    is_mono = not solution.is_metric
    solution = solution._replace(is_metric=True, unit_translation=False)
    if solution.state is State.INITIALIZING:
        return solution
    pose, covariance = posterior.relative_pose
    has_translation = posterior.has_relative_position
    if solution.state is State.LOST:
        solution = solution._replace(state=State.PREDICTED)
    elif frame.visual:
        scale, scale_sigma = frame.scale or (1.0, 0.0)
        if not posterior.is_used[CAMERA_POSITION] and solution.state is State.TRACKING:
            solution = solution._replace(state=State.ROTATION_ONLY, reason=Reason.NO_SCALE)
        elif is_mono and posterior.is_used[CAMERA_POSITION]:
            solution = solution._replace(mono_scale=(1 / scale, scale_sigma))
        has_translation = solution.state is State.TRACKING
        # The errors of successive visual poses are correlated, and the prior holds the earlier ones. That at most
        # doubles the covariance, where the camera has no weight.
        camera_weight = np.linalg.solve(scale_covariance(1 / scale, frame.visual.covariance), covariance).trace() / 6
        covariance = rotate_covariance(
            (2 - min(1.0, camera_weight)) * covariance, frame.reference_from_keyframe[:3, :3]
        )
        pose = scale_translation(1 / scale, frame.reference_from_keyframe) @ pose
    if not has_translation:
        pose, covariance = scale_translation(0, pose), build_rotation_only_covariance(covariance[3:, 3:])
    return solution._replace(relative_pose=pose.copy(), covariance=covariance.copy())
