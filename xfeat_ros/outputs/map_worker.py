"""Runs a `MapSession` on its own thread, so that no frame waits for it."""

import logging
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.global_map.uncertain_pose import UncertainPose
from xfeat_ros.outputs.map_session import MapSession
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import USER_FACING_ERRORS, format_error

MAX_BACKLOG_IMAGE_COUNT = 30  # Further frames contribute only their odometry, which bounds the backlog's memory.

log = logging.getLogger(__name__)


class MapWorker:
    """Every method but `close` returns at once. The tasks run in the order of the calls."""

    def __init__(self, session: MapSession, save_path: Path | None) -> None:
        self._session = session
        self._save_path = save_path
        self._executor = ThreadPoolExecutor(1, "xfeat_map")
        self._submitted_count = 0
        self._finished_count = 0
        self._saved_keyframe_count = self.keyframe_count
        self._last_error = ""

    @property
    def keyframe_count(self) -> int:
        return self._session.global_map.keyframe_count

    def submit_frame(
        self, result: TrackResult, image: Array, camera: Camera | None, origin: Array | None
    ) -> Future[UncertainPose | None]:
        """Return the future result of `MapSession.add_frame`. The caller must not modify the arguments afterwards."""
        has_capacity = self._submitted_count - self._finished_count < MAX_BACKLOG_IMAGE_COUNT
        self._submitted_count += 1
        return self._executor.submit(self._add_frame, result, image if has_capacity else None, camera, origin)

    def submit_hint(self, level_from_camera: Array, sigma_m: float, sigma_rad: float) -> None:
        global_map = self._session.global_map
        self._executor.submit(
            lambda: global_map.set_pose_hint(
                np.linalg.solve(global_map.level_from_map, level_from_camera), sigma_m, sigma_rad
            )
        )

    def submit_save(self) -> Future[tuple[bool, str]]:
        """Return the future (success, message) of a save."""
        return self._executor.submit(self._save_map)

    def close(self) -> None:
        """Finish the backlog and save new keyframes. Any thread may call it, and each call returns after the save."""
        with suppress(RuntimeError):  # An earlier call has shut the executor down.
            self._executor.submit(self._save_new_keyframes)
        self._executor.shutdown()

    def _add_frame(
        self, result: TrackResult, image: Array | None, camera: Camera | None, origin: Array | None
    ) -> UncertainPose | None:
        try:
            return self._session.add_frame(result, image, camera, origin)
        except Exception:  # A failure on one frame must not lose the map.
            if (error := traceback.format_exc()) != self._last_error:
                log.warning("The map has skipped a frame: %s", error)
            self._last_error = error
            return None
        finally:
            self._finished_count += 1

    def _save_map(self) -> tuple[bool, str]:
        if self._save_path is None:
            return False, "The map is saved only if map_mode is mapping and map_file is set."
        try:
            self._session.global_map.save(self._save_path)
        except USER_FACING_ERRORS as error:
            return False, f"The map was not saved to {self._save_path}: {format_error(error)}."
        self._saved_keyframe_count = self.keyframe_count
        return True, f"Saved {self.keyframe_count} keyframes to {self._save_path}."

    def _save_new_keyframes(self) -> None:
        if self._save_path and self.keyframe_count != self._saved_keyframe_count:
            is_saved, message = self._save_map()
            log.log(logging.INFO if is_saved else logging.ERROR, "%s", message)
