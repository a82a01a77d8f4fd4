"""Looks up transforms of a camera's optical frame in TF, for both the node and the bag readers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

LEVEL_FROM_OPTICAL = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
# A link with x forward has z up and y level, if it is pitched by under 60 degrees and rolled by under 12.
MIN_UPWARD_Z = 0.5
MAX_UPWARD_Y = 0.2


class AmbiguousOpticalFrameError(InputError):
    """The images' frame id may name a link with x forward instead of an optical frame."""


@dataclass(frozen=True)
class CameraFrames:
    """TF access that applies the `optical_frame` setting to the images' frame id.

    `lookup(target, source, stamp_ns)` returns target_from_source (4, 4), or raises `InputError`.
    """

    lookup: Callable[[str, str, int], Array] = field(default_factory=lambda: _raise_no_tf)
    optical_frame: str = "auto"  # "true", "false" or "auto": whether the images' frame is an optical frame

    @property
    def image_from_optical(self) -> Array:
        """The transform (4, 4) from the camera's optical frame to the frame in the images' header."""
        return LEVEL_FROM_OPTICAL if self.optical_frame == "false" else np.eye(4)

    def lookup_frame_from_camera(self, frame: str, image_frame: str, stamp_ns: int) -> Array:
        """Return the transform (4, 4) from the camera's optical frame to `frame` at `stamp_ns`."""
        frame, image_frame = normalise_frame_id(frame), normalise_frame_id(image_frame)
        frame_from_image = np.eye(4) if frame == image_frame else self.lookup(frame, image_frame, stamp_ns)
        frame_from_camera: Array = frame_from_image @ self.image_from_optical
        return frame_from_camera

    def lookup_base_from_camera(self, base_frame: str, image_frame: str, stamp_ns: int) -> Array:
        """Return base_from_camera (4, 4) for a `base_frame` with z up, after `check_axes` on `image_frame`."""
        base_from_camera = self.lookup_frame_from_camera(base_frame, image_frame, stamp_ns)
        if normalise_frame_id(base_frame) != normalise_frame_id(image_frame) or base_frame.endswith("link"):
            self.check_axes(image_frame, base_from_camera[2, :3])
        return base_from_camera

    def lookup_right_from_left(self, left_frame: str, right_frame: str, stamp_ns: int) -> Array:
        """Return the transform (4, 4) from the left camera's optical frame to the right camera's."""
        return np.linalg.solve(
            self.image_from_optical, self.lookup_frame_from_camera(right_frame, left_frame, stamp_ns)
        )

    def check_axes(self, image_frame: str, up: Array) -> None:
        """Raise `AmbiguousOpticalFrameError` if `image_frame` may be a link with x forward.

        `up` (3,) is the upward unit vector in `image_frame`.
        """
        is_unconfirmed = self.optical_frame == "auto" and "optical" not in image_frame.lower()
        if is_unconfirmed and up[2] > MIN_UPWARD_Z and abs(up[1]) < MAX_UPWARD_Y:
            raise AmbiguousOpticalFrameError(
                f"the image's frame {image_frame!r} has z up, like a link with x forward. If it is one, set "
                "optical_frame to false. If the camera looks upwards, set it to true"
            )


def _raise_no_tf(target: str, source: str, stamp_ns: int) -> Array:
    raise InputError("the input has no TF")


def normalise_frame_id(frame_id: str) -> str:
    return frame_id.lstrip("/")  # ROS 1 often has a leading slash.
