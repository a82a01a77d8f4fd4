"""Reads a Kalibr camera chain, or a EuRoC `sensor.yaml`, which is one camera of a chain with some keys renamed."""

import re
from dataclasses import replace

import numpy as np

from xfeat_ros.geometry.camera import MIN_AXES_COSINE
from xfeat_ros.io.calibration.camera_selection import find_camera_by_topic
from xfeat_ros.io.calibration.entries import (
    Calibration,
    Content,
    Request,
    build_camera_matrix,
    check_transforms_agree,
    parse_numbers,
    read_time_shift_s,
    read_transform,
)
from xfeat_ros.io.camera_info import make_camera
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

# camera_model: (lens model, names of the lens parameters that precede fu, fv, cu and cv in `intrinsics`)
MODELS = {
    "pinhole": ("", ()),
    "omni": ("omni", ("xi",)),
    "ds": ("double_sphere", ("xi", "alpha")),
    "eucm": ("eucm", ("alpha", "beta")),
}


def read_chain(content: Content, request: Request) -> Calibration | None:
    """Return the requested camera of a Kalibr chain, or None if a requested right camera is absent."""
    cameras = {name: entry for name, entry in content.items() if re.fullmatch(r"cam\d{1,2}", str(name))}
    if request.is_right and len(cameras) == 1:
        return None
    name = _select_camera(cameras, request)
    calibration = replace(_read_camera(cameras[name]), camera_from_first=_compose_chain(cameras, name))
    if calibration.camera_from_first is None or (imu_from_first := _read_imu_from_camera(cameras["cam0"])) is None:
        return calibration
    imu_from_camera = imu_from_first @ np.linalg.inv(calibration.camera_from_first)
    if calibration.body_from_camera is None:
        shift_s = calibration.imu_time_shift_s or read_time_shift_s(cameras["cam0"], "timeshift_cam_imu")
        return replace(calibration, body_from_camera=imu_from_camera, imu_time_shift_s=shift_s)
    check_transforms_agree(imu_from_camera, calibration.body_from_camera, f"T_cn_cnm1 and the IMU transform of {name}")
    return calibration


def _select_camera(cameras: Content, request: Request) -> str:
    """Return the camera on the request's topic. Without a match, only a stereo pair has a default."""
    topics = {name: entry.get("rostopic") for name, entry in cameras.items()}
    if name := find_camera_by_topic(topics, request.topic):
        return name
    if request.topic and any(topics.values()) and len(cameras) > 1 and not _is_stereo_pair(cameras):
        camera_list = ", ".join(f"{name} ({topic})" for name, topic in topics.items())
        raise InputError(
            f"the image topic {request.topic} selects none of {camera_list}. "
            "Set the rostopic of its camera to that topic"
        )
    return "cam1" if request.is_right else "cam0"


def _is_stereo_pair(cameras: Content) -> bool:
    """Return True for two cameras, unless the file shows that they face different directions."""
    if cameras.keys() != {"cam0", "cam1"}:
        return False
    first, second = (_read_imu_from_camera(cameras[name]) for name in ("cam0", "cam1"))
    if first is not None and second is not None:
        return bool(first[:3, 2] @ second[:3, 2] >= MIN_AXES_COSINE)
    second_from_first = _compose_chain(cameras, "cam1")
    return second_from_first is None or bool(second_from_first[2, 2] >= MIN_AXES_COSINE)


def _compose_chain(cameras: Content, name: str) -> Array | None:
    """Return the transform (4, 4) from cam0 to this camera, or None if a `T_cn_cnm1` between them is missing."""
    camera_from_first = np.eye(4)
    for index in range(int(name.removeprefix("cam")), 0, -1):
        if (link := read_transform(cameras.get(f"cam{index}", {}), "T_cn_cnm1")) is None:
            return None
        camera_from_first = camera_from_first @ link
    return camera_from_first


def _read_imu_from_camera(content: Content) -> Array | None:
    """Return the transform (4, 4) from `T_cam_imu`, `T_BS` or `T_imu_cam`, or None if the camera has none of them."""
    imu_from_camera = read_transform(content, "T_BS", "T_imu_cam")
    if (camera_from_imu := read_transform(content, "T_cam_imu")) is None:
        return imu_from_camera
    if imu_from_camera is not None:
        check_transforms_agree(imu_from_camera, np.linalg.inv(camera_from_imu), "T_cam_imu and T_imu_cam (or T_BS)")
    return np.linalg.inv(camera_from_imu)


def read_sensor(content: Content, request: Request) -> Calibration | None:
    """Return the camera of a EuRoC `sensor.yaml`, or None if the right camera of the file is requested."""
    return None if request.is_right else _read_camera(content)


def _read_camera(content: Content) -> Calibration:
    if (camera_model := content.get("camera_model", "pinhole")) not in MODELS:
        raise InputError(f"camera_model {camera_model} is not supported; use one of: {', '.join(MODELS)}")
    lens_model, lens_parameter_names = MODELS[camera_model]
    intrinsics = parse_numbers(content["intrinsics"])
    if len(intrinsics) != len(names := (*lens_parameter_names, "fu", "fv", "cu", "cv")):
        raise InputError(f"intrinsics has {len(intrinsics)} values, not the {len(names)} of {', '.join(names)}")
    distortion_model = content.get("distortion_model", "none") if lens_model else content["distortion_model"]
    if lens_model and distortion_model not in ("none", "radtan", "radial-tangential"):
        raise InputError(f"camera_model {camera_model} cannot have distortion_model {distortion_model}")
    key = "distortion_coefficients" if "distortion_coefficients" in content else "distortion_coeffs"
    distortion = np.r_[intrinsics[:-4], [] if distortion_model == "none" else parse_numbers(content[key])]
    width, height = map(int, content["resolution"])
    camera = make_camera(
        (width, height),
        build_camera_matrix(*intrinsics[-4:]),
        distortion,
        lens_model or distortion_model,
        [],
        rectified=False,
    )
    shift_s = read_time_shift_s(content, "timeshift_cam_imu")
    return Calibration(camera, _read_imu_from_camera(content), imu_time_shift_s=shift_s)
