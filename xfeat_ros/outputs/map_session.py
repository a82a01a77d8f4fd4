"""A run of a `GlobalMap` in the frame that the node and the command line publish, which has z up."""

from pathlib import Path

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.global_map.global_map import GlobalMap
from xfeat_ros.global_map.uncertain_pose import UncertainPose
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig

# A new map's frame follows the odometry frame, which an IMU levels at first, until it has this many keyframes.
LEVELLING_KEYFRAME_COUNT = 3


class MapSession:
    def __init__(self, path: Path | None, is_mapping: bool, config: TrackerConfig) -> None:
        """Open the map at `path`, or start a new one if it is None."""
        self.is_mapping = is_mapping
        self.global_map = GlobalMap.load(path, None, config, extend=is_mapping) if path else GlobalMap(None, config)
        self._is_frame_final = path is not None

    def add_frame(
        self, result: TrackResult, image: Array | None, camera: Camera | None, origin: Array | None
    ) -> UncertainPose | None:
        """Return the camera's pose in the level frame, or None. `origin` (4, 4) is that of the `Odometer`."""
        global_map = self.global_map
        global_map.camera = camera
        if origin is not None and result.metric and not self._is_frame_final:
            global_map.level_from_map = origin
            self._is_frame_final = global_map.keyframe_count >= LEVELLING_KEYFRAME_COUNT
        global_map.add_frame(result, image)
        return global_map.estimate.transform(global_map.level_from_map) if global_map.estimate else None
