"""Reads the settings files of ORB-SLAM2 and ORB-SLAM3."""

import math

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.calibration import ros
from xfeat_ros.io.calibration.entries import Calibration, Content, Request, build_camera_matrix, read_transform
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

# Camera.type: (lens model, names of its distortion coefficients)
CAMERA_TYPES = {
    "PinHole": ("plumb_bob", ("k1", "k2", "p1", "p2", "k3")),
    "KannalaBrandt8": ("equidistant", ("k1", "k2", "k3", "k4")),
    "Rectified": ("plumb_bob", ()),
}
BASELINE_TOLERANCE = 0.01


def read_calibration(content: Content, request: Request) -> Calibration | None:
    """Return the requested camera, or None if a requested right camera is absent."""
    imu_from_camera = None if request.is_right else read_transform(content, "IMU.T_b_c1", "Tbc")
    if "LEFT.K" in content:  # The Camera keys then describe the images that its examples rectify with these.
        return _read_rectification(content, request, imu_from_camera)
    is_versioned = "Camera1.fx" in content and ("File.version" in content or "Camera.fx" not in content)
    left = _read_camera(content, "Camera1" if is_versioned else "Camera", request)
    if not request.is_right:
        return Calibration(left, imu_from_camera, camera_from_first=np.eye(4))
    left_from_right = read_transform(content, "Stereo.T_c1_c2", "Tlr")
    if left_from_right is not None and not (content.get("Camera.type") == "Rectified" and "Stereo.b" in content):
        return Calibration(_read_camera(content, "Camera2", request), camera_from_first=np.linalg.inv(left_from_right))
    if "RGBD.DepthMapFactor" in content or "DepthMapFactor" in content:  # An RGB-D baseline is virtual.
        return None
    baselines_m = float(content.get("Stereo.b", 0)), float(content.get("Camera.bf", 0)) / left.K[0, 0]
    if all(baselines_m) and not math.isclose(*baselines_m, rel_tol=BASELINE_TOLERANCE):
        raise InputError(f"Stereo.b is {baselines_m[0]:g} m, but Camera.bf / fx is {baselines_m[1]:g} m")
    baseline_m = baselines_m[0] or baselines_m[1]
    return (
        Calibration(left, camera_from_first=build_transform(np.eye(3), np.array([-baseline_m, 0, 0])))
        if baseline_m
        else None
    )


def _read_rectification(content: Content, request: Request, imu_from_raw: Array | None) -> Calibration:
    """Read the `LEFT.` or `RIGHT.` keys. `imu_from_raw` is `Tbc`, which refers to the unrectified left camera."""
    prefix = "RIGHT." if request.is_right else "LEFT."
    entries = {key.removeprefix(prefix): value for key, value in content.items() if str(key).startswith(prefix)}
    raw = ros.read_calibration(entries, Request(request.path))
    if raw is None or raw.view_from_camera is None:
        raise KeyError(f"{prefix}P")
    if not request.rectified:
        return Calibration(raw.camera, imu_from_raw, raw.view_from_camera)
    rectified = ros.read_calibration(entries, Request(request.path, rectified=True))
    assert rectified is not None
    raw_from_rectified = build_transform(raw.view_from_camera[:3, :3].T, np.zeros(3))
    imu_from_rectified = None if imu_from_raw is None else imu_from_raw @ raw_from_rectified
    return Calibration(rectified.camera, imu_from_rectified, rectified.view_from_camera)


def _read_camera(content: Content, prefix: str, request: Request) -> Camera:
    """Return the camera whose keys start with `prefix`, such as `Camera1`."""
    if (camera_type := content.get("Camera.type", "PinHole")) not in CAMERA_TYPES:
        raise InputError(f"Camera.type {camera_type} is not one of {', '.join(CAMERA_TYPES)}")
    model, names = CAMERA_TYPES[camera_type]
    matrix = build_camera_matrix(*(content[f"{prefix}.{key}"] for key in ("fx", "fy", "cx", "cy")))
    has_size = "Camera.width" in content
    width, height = (content["Camera.width"], content["Camera.height"]) if has_size else request.get_image_size(matrix)
    defaults: Content = {}
    if camera_type == "PinHole":
        if unsupported_names := [name for name in ("k4", "k5", "k6") if float(content.get(f"{prefix}.{name}", 0))]:
            raise InputError(
                f"{prefix}.{unsupported_names[0]} is set, but a PinHole camera has only {', '.join(names)}"
            )
        is_distorted = any(float(content.get(f"{prefix}.{name}", 0)) for name in names)
        defaults = {f"{prefix}.{name}": 0 for name in (("k3",) if is_distorted else names)}
    distortion = np.array([(defaults | content)[f"{prefix}.{key}"] for key in names], float)
    return Camera(int(width), int(height), matrix, distortion, model)
