"""The global map in `eval`: each frame's pose in it, its metrics, and its part of the report."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xfeat_ros.evaluation import charts
from xfeat_ros.evaluation.log import RunLog
from xfeat_ros.evaluation.paths import compute_ate_m
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.evaluation.top_view import build_top_view
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.outputs.map_session import MapSession
from xfeat_ros.outputs.odometry import Odometer
from xfeat_ros.tracking.result import State, TrackResult
from xfeat_ros.utils.arrays import Array


class _Frame(NamedTuple):
    row_index: int  # in the log
    frame_index: int
    pose: Array | None  # in the level frame, as it was known at the time
    keyframe_offset: tuple[int, Array] | None  # see `GlobalMap.keyframe_offset`
    # If the previous frame was the tracker's keyframe: that keyframe's adjusted pose (4, 4) in this camera
    camera_from_previous: Array | None


class MapRun:
    """A sink that passes each frame to `session`. Read its results only after the last frame."""

    def __init__(self, session: MapSession, log: RunLog, is_planar: bool) -> None:
        self.session = session
        self._log = log
        self._odometer = Odometer(is_planar=is_planar)  # It gives a new map the frame that the node would.
        self._frames: list[_Frame] = []

    def __call__(self, frame: RecordedFrame, image: Array, result: TrackResult) -> None:
        self._odometer.update(result, self._log.references.base_from_camera, "", "")
        estimate = self.session.add_frame(result, image, frame.camera, self._odometer.origin)
        camera_from_previous = None
        follows_keyframe = result.state is State.TRACKING and result.keyframe_index == result.frame_index - 1
        if follows_keyframe and result.relative_pose is not None:
            camera_from_previous = np.linalg.inv(result.relative_pose)
        pose, offset = estimate.pose if estimate else None, self.session.global_map.keyframe_offset
        self._frames.append(_Frame(len(self._log) - 1, result.frame_index, pose, offset, camera_from_previous))

    @cached_property
    def poses(self) -> Array:
        """The camera's poses (N, 4, 4) in the level frame, after loop closure, for the log's rows; NaN if unknown."""
        global_map = self.session.global_map
        keyframe_poses, level_from_map = global_map.get_keyframe_poses(), global_map.level_from_map
        poses = np.full((len(self._log), 4, 4), np.nan)
        for frame in self._frames:
            if frame.keyframe_offset and (stamp_ns := frame.keyframe_offset[0]) in keyframe_poses:
                poses[frame.row_index] = level_from_map @ keyframe_poses[stamp_ns] @ frame.keyframe_offset[1]
            elif frame.pose is not None:
                poses[frame.row_index] = frame.pose
        return poses

    def get_adjusted_keyframe_poses(self) -> dict[int, Array]:
        """Return `poses` (4, 4) of the tracker's keyframes after their first bundle adjustment, by frame index."""
        return {
            frame.frame_index - 1: self.poses[frame.row_index] @ frame.camera_from_previous
            for frame in self._frames
            if frame.camera_from_previous is not None and np.isfinite(self.poses[frame.row_index, 0, 0])
        }

    def compute_metrics(self, is_scored: bool) -> dict[str, Any]:
        """Return the entry `map` of `metrics.json`."""
        global_map, truth = self.session.global_map, self._log.path.truth
        has_pose = np.isfinite(self.poses[:, 0, 0])
        is_compared = has_pose & self._log.path.has_truth & is_scored
        return {
            "mode": "mapping" if self.session.is_mapping else "localization",
            "keyframes": global_map.keyframe_count,
            "loops": len(global_map.get_loops()),
            "localised_share": float(has_pose.mean()),
            "ate_m": compute_ate_m(self.poses[is_compared], truth[is_compared]) if is_compared.sum() > 2 else None,
        }

    def draw_chart(self, is_scored: bool) -> str:
        """Return an HTML figure of the path in the map, with its loops, or "" if no frame has a pose in it."""
        path, has_pose = self._log.path, np.isfinite(self.poses[:, 0, 0])
        if not has_pose.any():
            return ""
        name = "corrected path" if self.session.is_mapping else "localised path"
        positions, truth, description = self.poses[:, :3, 3], None, "in the map's frame"
        if is_scored and (has_pose & path.has_truth).any():
            known_truth = np.where(has_pose[:, None, None], path.truth, np.nan)
            scored_path = ScoredPath(path.stamps_ns, self.poses, has_pose, np.ones_like(has_pose), known_truth)
            view = build_top_view(scored_path, self._log.references, is_scored=True)
            positions, truth, description = view.estimate, view.truth, view.description
        stamps_ns = [newer for _, newer in self.session.global_map.get_loops() if self.session.is_mapping]
        markers = {"loop": positions[np.isin(path.stamps_ns, stamps_ns)]}
        return charts.draw_path_chart(f"Top view of the {name}, {description}", "m", {name: positions}, truth, markers)

    def save_map(self, path: Path) -> str:
        """Write the map to `path`, and return a note for the report."""
        global_map = self.session.global_map
        global_map.save(path)
        return f"Saved the map to {path}: {global_map.keyframe_count} keyframes, {path.stat().st_size / 1e6:.1f} MB."
