"""The cameras of one rigid body."""

from collections.abc import Sequence

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.utils.arrays import Array


class CameraRig:
    """C cameras with their extrinsics. The body frame is the one whose pose the tracker estimates."""

    def __init__(self, cameras: Sequence[Camera], body_from_cameras: Sequence[Array]) -> None:
        self.cameras = tuple(cameras)
        self.body_from_cameras = np.array(body_from_cameras, float)  # (C, 4, 4)
        self.cameras_from_body = np.linalg.inv(self.body_from_cameras)

    @classmethod
    def from_camera(cls, camera: Camera) -> "CameraRig":
        """Return the rig of `camera` alone, whose optical frame is the body frame."""
        return cls([camera], [np.eye(4)])
