"""The request and result types of the calibration readers, and parsers for single entries of a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import is_rigid
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

Content = dict[Any, Any]
ImageSizeGetter = Callable[[], tuple[int, int]]
# Largest offset of the principal point from the image centre, as a fraction of the side, in a file without a size.
MAX_CENTRE_OFFSET = 0.2

MAX_TIME_SHIFT_S = 2**31  # the range of a ROS stamp
# Tolerances between two entries for one transform. Files round their numbers, and combine calibration runs.
MAX_TRANSLATION_CONFLICT_M = 0.01
MAX_ROTATION_CONFLICT = 0.02


@dataclass(frozen=True)
class Calibration:
    """One camera's intrinsics and extrinsics. Each transform is (4, 4), or None if the file does not specify it."""

    camera: Camera
    body_from_camera: Array | None = None
    view_from_camera: Array | None = None  # the camera's pose in the rectified frame of its stereo rig
    camera_from_first: Array | None = None  # from the frame of the file's first camera to this camera's
    is_body_imu: bool = True  # False if the file declares that there is no IMU
    imu_time_shift_s: float = 0  # IMU stamp = image stamp + imu_time_shift_s
    depth_unit_m: float = 0  # of integer depth images; 0 if the file has no depth factor

    @property
    def has_imu_extrinsics(self) -> bool:
        return self.is_body_imu and self.body_from_camera is not None


@dataclass(frozen=True)
class ImuCalibration:
    camera_from_imu: Array  # (4, 4)
    time_offset_ns: int = 0  # added to IMU stamps, to convert them to the camera's clock


@dataclass(frozen=True)
class Request:
    """Selects a camera of the calibration file `path`, and describes the images that it applies to."""

    path: Path
    is_right: bool = False
    topic: str = ""
    rectified: bool = False
    image_size: ImageSizeGetter | None = None

    def get_image_size(self, camera_matrix: Array) -> tuple[int, int]:
        """Return the images' (width, height), for a file that does not specify it.

        Raise `InputError` if the principal point of `camera_matrix` (K or P) is far from the centre of that size.
        """
        if self.image_size is None:
            raise InputError("the image size (image_width, image_height) is missing")
        size = self.image_size()
        principal_point = np.reshape(camera_matrix, (3, -1))[:2, 2]
        if abs(principal_point / size - 0.5).max() > MAX_CENTRE_OFFSET:
            raise InputError(
                f"the image size is missing, and the principal point ({principal_point[0]:g}, {principal_point[1]:g}) "
                f"is far from the centre of the {size[0]}x{size[1]} images. Add image_width and image_height"
            )
        return size


def parse_numbers(entry: Any) -> Array:
    """Return a list, a scalar or a matrix's `data` as a flat float array, which is empty for None.

    YAML loads numbers such as 1e-05 as strings, which NumPy converts.
    """
    return np.array(entry["data"] if isinstance(entry, dict) else [] if entry is None else entry, float).ravel()


def get_first_entry(content: Content, *keys: str) -> Any:
    """Return the value of the first of `keys` that is in `content`, or None."""
    return next((content[key] for key in keys if key in content), None)


def build_camera_matrix(fx: Any, fy: Any, cx: Any, cy: Any) -> Array:
    """Return the camera matrix K as a flat row-major array (9,)."""
    return np.array([fx, 0, cx, 0, fy, cy, 0, 0, 1], float)


def read_transform(content: Content, *keys: str) -> Array | None:
    """Return the rigid transform (4, 4) under the first of `keys` in `content`, or None. The entry may be 3x4."""
    if (name := next((key for key in keys if key in content), None)) is None:
        return None
    numbers = parse_numbers(content[name])
    numbers = np.r_[numbers, 0, 0, 0, 1] if len(numbers) == 12 else numbers
    if len(numbers) != 16 or not is_rigid(numbers.reshape(4, 4)):
        raise InputError(f"{name} is not a rigid transform")
    return numbers.reshape(4, 4)


def check_transforms_agree(first: Array, second: Array, key_names: str) -> None:
    """Raise `InputError` if the transforms `first` and `second` (4, 4) differ. `key_names` is for the message."""
    difference = abs(first - second)
    if difference[:3, 3].max() > MAX_TRANSLATION_CONFLICT_M or difference[:3, :3].max() > MAX_ROTATION_CONFLICT:
        raise InputError(f"{key_names} contradict each other; remove the wrong one")


def read_time_shift_s(content: Content, key: str) -> float:
    if not abs(shift_s := float(content.get(key, 0))) < MAX_TIME_SHIFT_S:
        raise InputError(f"{key} must be a finite number of seconds, not {content[key]}")
    return shift_s


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a missing or invalid entry raises into an `InputError` that names `path`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} has no {error.args[0]}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
