"""Reads the `calib.txt` of a KITTI odometry sequence, or the `calib_cam_to_cam.txt` of a raw drive."""

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.calibration.entries import Calibration, Content, Request, parse_numbers
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError


def read_calibration(content: Content, request: Request) -> Calibration | None:
    """Return camera 0, or camera 1 if the right camera is requested. Return None if the file lacks that camera."""
    camera_index = int(request.is_right)
    has_camera = f"P{camera_index}" in content or f"P_rect_0{camera_index}" in content
    return read_camera(content, camera_index, request) if has_camera else None


def read_camera(content: Content, index: int, request: Request) -> Calibration:
    """Return the calibration of camera `index`: the raw one if the images have its raw size, else the rectified one.

    `camera_from_first` is relative to the rectified frame of camera 0.
    """
    raw_size = read_numbers(content, f"S_0{index}", 2) if f"S_0{index}" in content else None
    if request.image_size and raw_size is not None and tuple(raw_size) == request.image_size():
        k, d, r, t = (
            read_numbers(content, f"{name}_0{index}", count) for name, count in (("K", 9), ("D", 5), ("R", 9), ("T", 3))
        )
        camera_from_first = build_transform(r.reshape(3, 3) @ read_numbers(content, "R_rect_00", 9).reshape(3, 3).T, t)
        return Calibration(Camera(*request.image_size(), k, d), camera_from_first=camera_from_first)
    name = f"P_rect_0{index}" if "P_rect_00" in content else f"P{index}"
    projection = read_numbers(content, name, 12).reshape(3, 4)
    has_size = f"S_rect_0{index}" in content
    width, height = read_numbers(content, f"S_rect_0{index}", 2) if has_size else request.get_image_size(projection)
    camera = Camera(int(width), int(height), projection[:, :3])
    return Calibration(
        camera, camera_from_first=build_transform(np.eye(3), np.linalg.solve(camera.K, projection[:, 3]))
    )


def read_numbers(content: Content, key: str, expected_count: int) -> Array:
    """Return the entry `key` as an array (expected_count,), or raise `InputError` if its length differs."""
    if len(numbers := parse_numbers(content[key])) != expected_count:
        raise InputError(f"{key} has {len(numbers)} values, not {expected_count}")
    return numbers
