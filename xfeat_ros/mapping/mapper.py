"""The mapper, which alone replaces the local map."""

from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

from xfeat_ros.mapping.insertion import insert_keyframe
from xfeat_ros.mapping.keyframe import MapInsertion
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.utils.arrays import Array

START_DELAY_S = 0.002  # for the tracker's caller to publish its result, without competing for the GIL


class Mapper:
    """Inserts one keyframe at a time, on a thread of its own, in the interval between two frames.

    That thread only computes the next map. It replaces `local_map` in `wait_for_update`, on the tracker's thread.
    """

    def __init__(self) -> None:
        self.local_map = LocalMap(None, False, OnlineCalibration.create_prior())
        self._next_map: Future[LocalMap] | None = None
        self._executor = ThreadPoolExecutor(1, "xfeat_mapper")
        self._is_awaited = Event()

    def submit_keyframe(self, insertion: MapInsertion) -> None:
        """Start to insert a keyframe, with its landmark search and its bundle adjustment."""
        assert not self._next_map
        self._is_awaited.clear()
        self._next_map = self._executor.submit(self._insert_after_delay, self.local_map, insertion)

    def wait_for_update(self) -> bool:
        """Finish the submitted keyframe, and return True if there was one.

        If inserting it has raised an exception, that is raised here, once, and the map is unchanged.
        """
        if self._next_map is None:
            return False
        self._is_awaited.set()
        self._next_map.exception()  # If this wait is interrupted, the future remains for the next one.
        future = self._next_map
        self._next_map = None
        self.local_map = future.result()
        return True

    def update_angular_velocity(self, angular_velocity: Array) -> None:
        """Average the newest keyframe's angular velocity with that of the following frame, about the body's axes."""
        velocity = self.local_map.keyframe_table["angular_velocity"][-1]
        following = angular_velocity @ self.local_map.body_from_cameras[-1, :3, :3]
        velocity[:] = (velocity + following) / 2 if velocity @ velocity else following

    def _insert_after_delay(self, local_map: LocalMap, insertion: MapInsertion) -> LocalMap:
        self._is_awaited.wait(START_DELAY_S)
        return insert_keyframe(local_map, insertion)
