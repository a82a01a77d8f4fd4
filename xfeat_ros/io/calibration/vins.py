"""Reads a VINS-Mono or VINS-Fusion configuration, or a camera file that a VINS-Fusion configuration refers to."""

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import build_transform, validate_transform
from xfeat_ros.io.calibration.camera_selection import find_camera_by_topic
from xfeat_ros.io.calibration.entries import (
    Calibration,
    Content,
    Request,
    build_camera_matrix,
    parse_numbers,
    read_time_shift_s,
    read_transform,
)
from xfeat_ros.io.calibration.syntax import read_content
from xfeat_ros.utils.errors import InputError

# model_type: (lens model, keys of fx, fy, cx and cy, keys of the distortion coefficients)
MODELS = {
    "PINHOLE": ("plumb_bob", "fx fy cx cy", "k1 k2 p1 p2"),
    "PINHOLE_FULL": ("rational_polynomial", "fx fy cx cy", "k1 k2 p1 p2 k3 k4 k5 k6"),
    "KANNALA_BRANDT": ("equidistant", "mu mv u0 v0", "k2 k3 k4 k5"),
    "MEI": ("omni", "gamma1 gamma2 u0 v0", "xi k1 k2 p1 p2"),
}
UNKNOWN_EXTRINSICS = 2  # the value of estimate_extrinsic that makes VINS ignore the transforms in the file


def read_calibration(content: Content, request: Request) -> Calibration | None:
    """Return the requested camera, or None if a requested right camera is absent."""
    is_stereo = "cam1_calib" in content and int(content.get("num_of_cam", 2)) > 1
    if request.is_right and not is_stereo:
        return None
    topics = {f"cam{index}": content.get(f"image{index}_topic") for index in range(1 + is_stereo)}
    name = find_camera_by_topic(topics, request.topic) or ("cam1" if request.is_right else "cam0")
    is_fusion = f"{name}_calib" in content
    camera = _read_camera(read_content(request.path.parent / content[f"{name}_calib"]) if is_fusion else content)
    has_imu = bool(int(content.get("imu", 1)))
    if has_imu and int(content.get("estimate_extrinsic", 0)) == UNKNOWN_EXTRINSICS:
        body_from_camera = None
    elif "extrinsicRotation" in content and not is_fusion:
        rotation = parse_numbers(content["extrinsicRotation"]).reshape(3, 3)
        body_from_camera = validate_transform(
            build_transform(rotation, parse_numbers(content["extrinsicTranslation"])), "extrinsicRotation"
        )
    else:
        body_from_camera = read_transform(content, f"body_T_{name}")
    return Calibration(camera, body_from_camera, is_body_imu=has_imu, imu_time_shift_s=read_time_shift_s(content, "td"))


def _read_camera(content: Content) -> Camera:
    if (model_type := str(content["model_type"]).upper()) not in MODELS:
        raise InputError(f"model_type {model_type} is not one of {', '.join(MODELS)}")
    model, *key_lists = MODELS[model_type]
    groups = (content.get(f"{prefix}_parameters", {}) for prefix in ("mirror", "distortion", "projection"))
    parameters = {key: value for group in groups for key, value in group.items()}
    intrinsics, distortion = ([parameters[key] for key in keys.split()] for keys in key_lists)
    size = int(content["image_width"]), int(content["image_height"])
    return Camera(*size, build_camera_matrix(*intrinsics), parse_numbers(distortion), model)
