"""The public `GlobalMap`."""

import logging
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import validate_transform
from xfeat_ros.global_map.builder import MapBuilder
from xfeat_ros.global_map.localiser import Localiser
from xfeat_ros.global_map.map_file import read_map, write_map
from xfeat_ros.global_map.odometry import Odometry
from xfeat_ros.global_map.tables import MapTables
from xfeat_ros.global_map.uncertain_pose import UncertainPose, build_isotropic_covariance
from xfeat_ros.global_map.view import ViewExtractor
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import check_image, get_image_size

log = logging.getLogger(__name__)


class GlobalMap:
    """Builds a map with loop closure from a tracker's results, or localises them in a saved one.

    Use it from one thread at a time, which need not be the tracker's. Of `config`, it takes the settings of the
    inference engine, `max_pixels` and `remove_dots`.
    """

    def __init__(self, camera: Camera | None, config: TrackerConfig | None = None) -> None:
        self._extractor = ViewExtractor(_validate_camera(camera), config or TrackerConfig())
        self._odometry = Odometry()
        self._has_pose = False  # The latest result has one.
        self._tables = MapTables()
        self._estimator: MapBuilder | Localiser = MapBuilder(self._tables, self._extractor)
        self.estimate: UncertainPose | None = None  # of the latest frame

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        camera: Camera | None,
        config: TrackerConfig | None = None,
        extend: bool = False,
    ) -> "GlobalMap":
        """Open a saved map, for localisation or, with `extend`, for more mapping. `camera` need not be the map's."""
        global_map = cls(camera, config)
        global_map._tables = read_map(Path(path))
        global_map._estimator = (MapBuilder if extend else Localiser)(global_map._tables, global_map._extractor)
        return global_map

    def add_frame(self, result: TrackResult, image: Array | None) -> Array | None:
        """Return map_from_camera (4, 4) for `result`, or None if it is not localised. Add every result, in order.

        `image` is the one that was tracked. If it is None, the frame only contributes its odometry.
        """
        if image is not None:
            check_image(image)
            if get_image_size(image) != result.size:
                raise InputError(f"image has the size {get_image_size(image)}, but result is of one of {result.size}")
        if self.camera is None and result.pose is not None:
            raise InputError("a map needs a calibration: set its camera before a result with a pose is added")
        step = self._odometry.compute_step(result)
        self._has_pose = step is not None
        self.estimate = self._estimator.add_frame(result, image, step) if step else None
        return self.estimate.pose.copy() if self.estimate else None

    @property
    def covariance(self) -> Array | None:
        """The covariance (6, 6) of the last pose from `add_frame`, along the map's axes, given the map."""
        return self.estimate.reference_covariance if self.estimate else None

    @property
    def camera(self) -> Camera | None:
        """The calibration of the frames that are added next."""
        return self._extractor.camera

    @camera.setter
    def camera(self, camera: Camera | None) -> None:
        self._extractor.camera = _validate_camera(camera)

    @property
    def level_from_map(self) -> Array:
        """The transform (4, 4) to the node's `map_frame`, which has z up. It is saved with the map."""
        return self._tables.level_from_map.copy()

    @level_from_map.setter
    def level_from_map(self, transform: ArrayLike) -> None:
        self._tables.level_from_map = validate_transform(transform, "level_from_map")

    @property
    def keyframe_count(self) -> int:
        """The number of keyframes, including those that are not connected to the map's frame."""
        return len(self._tables.keyframes)

    @property
    def keyframe_offset(self) -> tuple[int, Array] | None:
        """While mapping, the newest keyframe's stamp and the latest pose (4, 4) in it, which later loops keep valid."""
        if not (isinstance(self._estimator, MapBuilder) and self._estimator.motion and self._has_pose):
            return None
        return int(self._tables.keyframes["stamp_ns"][-1]), self._estimator.motion.pose.copy()

    def set_pose_hint(self, map_from_camera: ArrayLike, sigma_m: float = 0.5, sigma_rad: float = 0.3) -> None:
        """Search again, and of several places that look alike, take the one near `map_from_camera` (4, 4)."""
        pose = validate_transform(map_from_camera, "map_from_camera")
        if not (0 <= sigma_m < 1e6 and 0 <= sigma_rad < 1e6):
            raise InputError(f"sigma_m and sigma_rad must be from 0 to 1e6, not {sigma_m} and {sigma_rad}")
        localiser = self._estimator.localiser if isinstance(self._estimator, MapBuilder) else self._estimator
        localiser.set_hint(UncertainPose(pose, build_isotropic_covariance(sigma_m, sigma_rad)))

    def get_keyframe_poses(self) -> dict[int, Array]:
        """Return map_from_camera (4, 4) by stamp, after loop closure, of the keyframes connected to the map's frame."""
        self._apply_loops()
        keyframes = self._tables.keyframes[self._tables.is_in_main_component]
        return dict(zip(keyframes["stamp_ns"].tolist(), keyframes["pose"].copy(), strict=True))

    def get_loops(self) -> list[tuple[int, int]]:
        """Return the stamps of the older and the newer keyframe of each loop among `get_keyframe_poses`."""
        edges, stamps = self._tables.edges, self._tables.keyframes["stamp_ns"].tolist()
        loops = edges[(edges["is_loop"] != 0) & self._tables.is_in_main_component[edges["source"]]]
        return [(stamps[source], stamps[target]) for source, target in loops[["source", "target"]].tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the map to `path` atomically. Raise `InputError`, and leave `path` as it is, if the map is empty."""
        if not self.keyframe_count:
            raise InputError(
                "the map has no keyframes to save: it needs tracked frames of a stereo or depth camera, or of a mono "
                "camera with an IMU or wheel odometry"
            )
        self._apply_loops()
        write_map(Path(path), self._tables)
        if count := np.count_nonzero(~self._tables.is_in_main_component):
            log.warning(
                "%d of the map's %d keyframes are not connected to the others, because tracking was lost. They are "
                "saved, but are used for localisation only after further mapping has connected them.",
                count,
                self.keyframe_count,
            )

    def _apply_loops(self) -> None:
        if isinstance(self._estimator, MapBuilder):
            self._estimator.optimise()


def _validate_camera(camera: Camera | None) -> Camera | None:
    if not isinstance(camera, Camera | None):
        raise InputError(f"camera must be a Camera, not {type(camera).__name__}")
    return camera
