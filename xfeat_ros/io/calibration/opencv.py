"""Reads the files of OpenCV's calibration tutorial and samples, or a bare camera matrix."""

import re

import numpy as np

from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.calibration.entries import Calibration, Content, Request, get_first_entry, parse_numbers
from xfeat_ros.io.camera_info import MODEL_NAMES, compute_view_from_camera, make_camera
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

MATRIX_KEYS = ("camera_matrix", "Camera_Matrix", "cameraMatrix", "mtx", "K", "M1", "K1")
# The following keys are normalised: in lower case and without underscores.
DISTORTION_KEYS = ("distortioncoefficients", "distortioncoeffs", "distcoeffs", "distcoeff", "distortion", "dist", "d")
OTHER_DISTORTION_KEY = re.compile(r".*(dist(?!ortion(model|type))|coef).*|p1|k[1-6]")
MODEL_KEYS = ("distortionmodel", "distortiontype")
RECTIFIED_MATRIX_KEYS = ("newcameramatrix", "newcameramtx", "optimalcameramatrix", "newk", "knew")


def read_calibration(content: Content, request: Request) -> Calibration | None:
    """Return the requested camera, or None if a requested right camera is absent."""
    is_stereo = "M1" in content or "K1" in content
    camera_number = 2 if request.is_right else 1
    if request.is_right and not is_stereo:
        return None
    content = {str(key).lower().replace("_", ""): value for key, value in content.items()}
    if is_stereo:
        k = parse_numbers(content.get(f"m{camera_number}") or content[f"k{camera_number}"])
        d = content[f"d{camera_number}"]
    else:
        k = parse_numbers(get_first_entry(content, "cameramatrix", "mtx", "k"))
        d = get_first_entry(content, *DISTORTION_KEYS)
    unknown_key = next(filter(OTHER_DISTORTION_KEY.fullmatch, content.keys() - DISTORTION_KEYS), None)
    if d is None and unknown_key:
        raise InputError(f"{unknown_key} is not a known distortion key; rename it to distortion_coefficients")
    fisheye_flag = str(content.get("fisheyemodel", content.get("fisheye", 0))).lower()
    if fisheye_flag not in ("0", "1", "false", "true"):
        raise InputError(f"fisheye_model must be 0 or 1, not {fisheye_flag}")
    model = _read_model(content, fisheye_flag in ("1", "true"))
    distortion = parse_numbers(d)
    if (xi := get_first_entry(content, f"xi{camera_number}", "xi")) is not None:  # written by cv::omnidir
        model = "omni"
        distortion = np.r_[parse_numbers(xi), distortion]
    size = _read_image_size(content, k, request)
    if request.rectified and is_stereo and f"p{camera_number}" in content:  # written by cv::stereoRectify
        projection = parse_numbers(content[f"p{camera_number}"])
        camera = make_camera(size, k, [], "", projection, rectified=True)
        return Calibration(camera, view_from_camera=compute_view_from_camera(k, [], projection, rectified=True))
    if request.rectified and (rectified_matrix := get_first_entry(content, *RECTIFIED_MATRIX_KEYS)) is not None:
        k = parse_numbers(rectified_matrix)
    camera = make_camera(size, k, distortion, model, [], request.rectified)
    if request.is_right and "r" in content:
        return Calibration(
            camera,
            camera_from_first=build_transform(parse_numbers(content["r"]).reshape(3, 3), parse_numbers(content["t"])),
        )
    return Calibration(camera, camera_from_first=None if request.is_right else np.eye(4))


def _read_model(content: Content, has_fisheye_flag: bool) -> str:
    """Return the distortion model that the file names, or an empty string."""
    model = str(get_first_entry(content, *MODEL_KEYS) or "").lower()
    camera_model = str(get_first_entry(content, "cameramodel", "model", "cameratype")).lower()
    if not has_fisheye_flag and MODEL_NAMES.get(camera_model, camera_model) != "equidistant":
        return model
    if model and MODEL_NAMES.get(model, model) != "equidistant":
        raise InputError(f"the camera is marked as a fisheye, but distortion_model is {model}")
    return "equidistant"


def _read_image_size(content: Content, camera_matrix: Array, request: Request) -> tuple[int, int]:
    """Return the (width, height) that the file specifies, or else that of the images."""
    sides = [get_first_entry(content, f"image{dimension}", dimension) for dimension in ("width", "height")]
    if any(sides) and not all(sides):
        raise KeyError("image_height" if sides[0] else "image_width")
    size_entry = sides if all(sides) else get_first_entry(content, "cameraresolution", "imagesize", "resolution", "dim")
    width, height = parse_numbers(size_entry) if size_entry else request.get_image_size(camera_matrix)
    return int(width), int(height)
