"""Looks up the transform from the camera to the base frame, whose odometry is published."""

import numpy as np

from xfeat_ros.io.frames import CameraFrames, normalise_frame_id
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array


class BaseExtrinsics:
    def __init__(self, frames: CameraFrames, base_frame: str, has_imu_extrinsics_from_tf: bool) -> None:
        self._frames = frames
        self._base_frame = normalise_frame_id(base_frame)
        self._checks_gravity = has_imu_extrinsics_from_tf
        self._initial_up_direction: Array | None = None

    def find_base_from_camera(self, result: TrackResult, image_frame: str) -> tuple[Array | None, str]:
        """Return (base_from_camera (4, 4), base frame name). The transform is None if the base is the optical frame.

        Raise `InputError` if TF does not connect the two frames, or if `image_frame` may not be an optical frame.
        """
        frames = self._frames
        image_frame = normalise_frame_id(image_frame)
        if self._base_frame not in ("", image_frame):
            return frames.lookup_base_from_camera(self._base_frame, image_frame, result.stamp_ns), self._base_frame
        base_from_camera = (
            frames.lookup_base_from_camera(self._base_frame, image_frame, result.stamp_ns)
            if self._base_frame
            else frames.image_from_optical
        )
        if self._checks_gravity and self._initial_up_direction is None and result.aiding and result.aiding.imu:
            self._initial_up_direction = -result.aiding.imu.down
        if self._initial_up_direction is not None:
            frames.check_axes(image_frame, self._initial_up_direction)
        return None if np.array_equal(base_from_camera, np.eye(4)) else base_from_camera, image_frame
