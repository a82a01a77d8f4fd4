"""The options and the result of every reader: a stream of camera frames, with ground truth if it is available."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.depth_images import check_registered, decode_depth
from xfeat_ros.io.frames import CameraFrames
from xfeat_ros.io.images import RawImage, decode_image
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

if TYPE_CHECKING:  # This module imports SciPy, which the node does not need.
    from xfeat_ros.io.trajectory import Trajectory

OPTICAL_FRAME = "camera_optical_frame"  # the default for recordings without a frame id
MAX_PAIR_GAP_S = 0.02


class SensorUnavailableError(InputError):
    """The recording lacks the images or the calibration of a sensor."""


class MissingImageError(InputError):
    """An image that an index file lists does not exist. An excerpt of a data set may lack any number of them."""


class UnpairedImageError(InputError):
    """An image precedes the first pair. One stream often starts late, so this does not indicate corruption."""


@dataclass(frozen=True)
class Capture:
    """One frame of a camera. Images are raw or compressed messages, or an `InputError` if they are missing."""

    stamp_ns: int
    image: Any
    _: KW_ONLY
    frame_id: str = OPTICAL_FRAME
    secondary_image: Any = None  # the right image or the depth image, if one was received
    depth_unit_m: float = 0  # as for `decode_depth`

    def decode_images(self, sensor: str) -> dict[str, Array]:
        """Return the decoded arrays as keyword arguments of `Tracker.track`: `image`, and `right` or `depth` if any."""
        for message in (self.image, self.secondary_image):
            if isinstance(message, InputError):
                raise message
        arrays = {"image": decode_image(self.image)}
        if self.secondary_image is None:
            return arrays
        if sensor == "stereo":
            arrays["right"] = decode_image(self.secondary_image)
        elif sensor == "rgbd":
            if hasattr(self.secondary_image, "header"):
                check_registered(self.frame_id, self.secondary_image.header.frame_id)
            arrays["depth"] = decode_depth(self.secondary_image, self.depth_unit_m)
        return arrays


@dataclass(frozen=True)
class RecordedFrame(Capture):
    camera: Camera | None
    origin: str  # the frame's source, such as its file path, for error messages

    def decompress_images(self, sensor: str) -> "RecordedFrame":
        """Return this frame with raw images, as a camera driver would publish them, and with depth in metres."""
        image, secondary_image, *_ = *map(RawImage.from_array, self.decode_images(sensor).values()), None
        return replace(self, image=image, secondary_image=secondary_image, depth_unit_m=0)


@dataclass(frozen=True)
class RecordedImu:
    camera_from_imu: Array
    stamps_ns: Array  # (N,) int64, increasing
    values: Array  # (N, 6) angular velocity and linear acceleration

    @classmethod
    def from_samples(cls, camera_from_imu: Array, stamps_ns: ArrayLike, values: ArrayLike) -> "RecordedImu":
        """Return the samples `values` (N, 6) sorted by `stamps_ns` (N,), keeping the first of any duplicate stamps."""
        unique_stamps_ns, first_indices = np.unique(np.asarray(stamps_ns, np.int64), return_index=True)
        return cls(camera_from_imu, unique_stamps_ns, np.reshape(values, (-1, 6))[first_indices])


@dataclass(frozen=True)
class RecordedAuxiliarySensors:
    imu: RecordedImu | None = None
    wheels: "Trajectory | None" = None  # of the camera's optical frame
    imu_problem: str = ""  # why `imu` is None although it was requested


@dataclass(frozen=True)
class Recording:
    frames: Iterator[RecordedFrame]  # read on demand; raises `InputError` where the recording is corrupt
    length: int | None  # the frame count, if it is known
    truth: "Trajectory | None" = None  # of the camera's optical frame
    notes: list[str] = field(default_factory=list)  # messages on what the reader detected or assumed
    sensor: str = "mono"
    problems: list[str] = field(default_factory=list)  # non-fatal errors; iterating `frames` may append more
    auxiliary_sensors: RecordedAuxiliarySensors = field(default_factory=RecordedAuxiliarySensors)  # if requested
    tf: CameraFrames = field(default_factory=CameraFrames)
    rectified_camera: Camera | None = None  # the alternative camera, if it is unknown whether the images are raw


@dataclass(frozen=True)
class ReadOptions:
    """User settings that supply or override what an input specifies about itself."""

    sensor: str = ""  # if empty, the first available of stereo, rgbd and mono
    calibration: Path | None = None
    right_calibration: Path | None = None
    rectified: str = "auto"
    optical_frame: str = "auto"
    image_topic: str = ""
    camera_info_topic: str = ""
    right_topic: str = ""
    right_camera_info_topic: str = ""
    depth_topic: str = ""
    right_images: Path | None = None  # This directory and the next accompany a plain image directory.
    depth_images: Path | None = None
    depth_unit_m: float = 0
    max_pair_gap_s: float = MAX_PAIR_GAP_S
    ground_truth: str = ""  # a path, a topic, "tf", "tf:FRAME" or "none"
    body_frame: str = ""
    body_from_camera: Array | None = None
    rate_hz: float = 30.0  # the frame rate of images without stamps
    imu: bool = False
    imu_topic: str = ""
    accelerometer_topic: str = ""
    imu_calibration: Path | None = None
    imu_time_offset_s: float = 0
    wheels: bool = False
    wheel_odom_topic: str = ""
    wheel_time_offset_s: float = 0
