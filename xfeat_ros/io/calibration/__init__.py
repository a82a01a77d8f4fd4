"""Readers of calibration files. To add a format, write its reader and add an entry to `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import validate_transform
from xfeat_ros.io.calibration import kalibr, kitti, opencv, orbslam, ros, vins
from xfeat_ros.io.calibration.depth_factor import read_depth_unit_m
from xfeat_ros.io.calibration.entries import (
    Calibration,
    Content,
    ImageSizeGetter,
    ImuCalibration,
    Request,
    parse_numbers,
    wrap_parse_errors,
)
from xfeat_ros.io.calibration.syntax import read_content
from xfeat_ros.io.camera_info import compute_right_from_left
from xfeat_ros.io.recording import SensorUnavailableError
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

__all__ = [
    "Calibration",
    "ImuCalibration",
    "build_stereo_camera",
    "read_body_from_sensor",
    "read_calibration",
    "read_imu_calibration",
    "read_stereo_calibration",
]


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]  # Any one of these keys identifies the format.
    read: Callable[[Content, Request], Calibration | None]  # returns None if a requested right camera is absent


FORMATS = (
    Format("ROS", ("projection_matrix", "binning_x", "p", "P"), ros.read_calibration),
    Format("OpenCV", opencv.MATRIX_KEYS, opencv.read_calibration),
    Format("Kalibr", ("cam0",), kalibr.read_chain),
    Format("EuRoC", ("intrinsics",), kalibr.read_sensor),
    Format("ORB-SLAM", ("Camera.fx", "Camera1.fx"), orbslam.read_calibration),
    Format("VINS", ("projection_parameters", "cam0_calib"), vins.read_calibration),
    Format("KITTI", ("P0", "P_rect_00"), kitti.read_calibration),
)


def read_calibration(
    path: Path, rectified: bool = False, topic: str = "", image_size: ImageSizeGetter | None = None
) -> Calibration:
    """Return the calibration of one camera in `path`: the camera on `topic`, or else the first one.

    `rectified` selects the rectified camera. `image_size` is called if the format needs the images' (width, height).
    """
    calibration = _read_requested_camera(Request(path, False, topic, rectified, image_size))
    assert calibration is not None
    return calibration


def read_stereo_calibration(
    path: Path,
    right_path: Path | None,
    rectified: bool = False,
    topics: tuple[str, str] = ("", ""),
    image_size: ImageSizeGetter | None = None,
) -> Camera:
    """Return the stereo camera from `path` and `right_path`, or from `path` alone if `right_path` is None."""
    left = read_calibration(path, rectified, topics[0], image_size)
    right = _read_requested_camera(Request(right_path or path, right_path is None, topics[1], rectified, image_size))
    if right is None:
        raise SensorUnavailableError(
            f"{path} describes one camera. For stereo, pass --right-calibration or a file with both cameras"
        )
    with wrap_parse_errors(right_path or path):
        return build_stereo_camera(left, right)


def build_stereo_camera(left: Calibration, right: Calibration) -> Camera:
    """Return the left camera with the right camera and the stereo extrinsics attached.

    The extrinsics come from the first available of `view_from_camera`, `camera_from_first` and `body_from_camera`.
    """
    if left.view_from_camera is not None or right.view_from_camera is not None:
        views = (np.eye(4) if side.view_from_camera is None else side.view_from_camera for side in (left, right))
        right_from_left = compute_right_from_left(next(views), next(views), is_order_verified=False)
    elif (
        (left_from_first := left.camera_from_first) is not None
        and (right_from_first := right.camera_from_first) is not None
        and (left_from_first != right_from_first).any()
    ):
        right_from_left = right_from_first @ np.linalg.inv(left_from_first)
    elif left.body_from_camera is not None and right.body_from_camera is not None:
        right_from_left = np.linalg.solve(right.body_from_camera, left.body_from_camera)
    else:
        raise InputError(
            "the stereo extrinsics are missing: specify the transform between the cameras, or each camera's body pose"
        )
    return replace(left.camera, right=right.camera, right_from_left=right_from_left)


def read_imu_calibration(path: Path, topic: str = "", rectified: bool = False) -> ImuCalibration:
    """Return the IMU's extrinsics and time offset relative to the camera on `topic`."""
    calibration = read_calibration(path, rectified, topic)
    if calibration.body_from_camera is None or not calibration.is_body_imu:
        raise InputError(f"{path} has no usable camera-IMU extrinsics (T_cam_imu, T_BS or body_T_cam0)")
    return ImuCalibration(np.linalg.inv(calibration.body_from_camera), -round(1e9 * calibration.imu_time_shift_s))


def read_body_from_sensor(path: Path) -> Array:
    """Return the transform `T_BS` (4, 4) of a EuRoC `sensor.yaml`, for any type of sensor."""
    content = read_content(path)
    with wrap_parse_errors(path):
        return validate_transform(parse_numbers(content["T_BS"]).reshape(4, 4), "T_BS")


def _read_requested_camera(request: Request) -> Calibration | None:
    """Detect the format of `request.path` and return its calibration, or None if it lacks a requested right camera."""
    content = read_content(request.path)
    for file_format in FORMATS:
        if not content.keys().isdisjoint(file_format.keys):
            with wrap_parse_errors(request.path):
                calibration = file_format.read(content, request)
                return calibration and replace(calibration, depth_unit_m=read_depth_unit_m(content))
    names = ", ".join(file_format.name for file_format in FORMATS)
    raise InputError(f"{request.path} is not in a supported calibration format: {names}, or a 3x3 matrix")
