"""Conversions between `sensor_msgs/CameraInfo` and `Camera`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.lenses import PINHOLE_COEFFICIENT_COUNT
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.binning import apply_binning_and_roi
from xfeat_ros.io.frames import normalise_frame_id
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

MAX_ENTRY = 1e12  # Limit on the entries of R and P: above any real value, and low enough to prevent overflow.
MODEL_NAMES = {
    "": "plumb_bob",
    "none": "plumb_bob",
    "radtan": "plumb_bob",
    "radial-tangential": "plumb_bob",
    "equi": "equidistant",
    "fisheye": "equidistant",
    "kannala_brandt": "equidistant",
    # RealSense's SDK projects with the same polynomial for all three. Their tangential terms differ negligibly.
    "brown conrady": "plumb_bob",
    "inverse brown conrady": "plumb_bob",
    "modified brown conrady": "plumb_bob",
    "kannala brandt4": "equidistant",
}
# (fx, fy, cx, cy) of the calibrations that drivers publish for an uncalibrated camera.
PLACEHOLDER_INTRINSICS = {
    "the sample calibration of usb_cam": (438.783367, 437.302876, 305.593336, 243.738352),
    "the sample calibration of gscam": (467.14110, 465.42608, 158.56653, 131.37432),
    "the identity matrix": (1, 1, 0, 0),
}
PLACEHOLDER_TOLERANCE_PX = 1e-3


def is_rectified(setting: str, topic: str) -> bool:
    """Return True if the images on `topic` are rectified, for a `setting` of "true", "false" or "auto".

    "auto" follows the topic naming conventions of image_proc and of the ZED driver.
    """
    return "image_rect" in topic or "/rect/" in topic if setting == "auto" else setting == "true"


def make_camera(size: tuple[int, int], k: ArrayLike, d: ArrayLike, model: str, p: ArrayLike, rectified: bool) -> Camera:
    """Return the camera of the raw or `rectified` image of `size` (width, height), from a ROS calibration's K, D, P."""
    if np.any(p) and (rectified or not np.any(k)):
        return Camera(*size, np.reshape(p, (3, 4))[:, :3])
    if not np.any(k):
        raise InputError("K and P are all zero, so the camera is not calibrated")
    if rectified:
        return Camera(*size, np.asarray(k))
    return Camera(*size, np.asarray(k), np.asarray(d), MODEL_NAMES.get(model.lower(), model.lower()))


def compute_view_from_camera(k: ArrayLike, r: ArrayLike, p: ArrayLike, rectified: bool) -> Array:
    """Return the pose (4, 4) of one camera of a stereo rig in the rig's common rectified frame, from its K, R and P."""
    projection = np.reshape(p, (3, 4)) if np.any(p) else np.eye(3, 4)
    pose = np.eye(4)
    if np.any(r) and np.any(k) and not rectified:
        pose[:3, :3] = np.reshape(r, (3, 3))
    is_bounded = (abs(np.vstack([projection, pose])) < MAX_ENTRY).all()
    if not is_bounded or abs(np.linalg.det(projection[:, :3])) < 1 / MAX_ENTRY or np.linalg.det(pose) < 0.5:
        raise InputError("R must be a rotation and P a non-singular projection, to compute the stereo extrinsics")
    pose[:3, 3] = -np.linalg.solve(projection[:, :3], projection[:, 3])
    return pose


def compute_right_from_left(left: Array, right: Array, is_order_verified: bool) -> Array:
    """Return right_from_left (4, 4), from the result of `compute_view_from_camera` for the `left` and `right` camera.

    Drivers differ in the sign of Tx, and in which camera has it. Swapped calibrations also have Tx on the left camera,
    so that case is accepted only if `is_order_verified`. The tracker detects swapped images.
    """
    if right[0, 3] < left[0, 3] and (is_order_verified or not left[0, 3]):
        left, right = (build_transform(pose[:3, :3], -pose[:3, 3]) for pose in (left, right))
    return np.linalg.solve(right, left)


def parse_camera_infos(
    infos: Sequence[Any],
    rectified: bool,
    image_frames: Sequence[str] = (),
    lookup_right_from_left: Callable[[], Array] | None = None,
) -> Camera:
    """Return the camera of one `CameraInfo`, or the stereo camera of a left and a right `CameraInfo`.

    `image_frames` are the images' frame ids, which verify the order of `infos`. If P has no baseline,
    `lookup_right_from_left` is called. It returns the transform (4, 4) from TF, or raises `InputError`.
    """
    cameras = [parse_camera_info(info, rectified) for info in infos]
    if len(infos) == 1:
        return cameras[0]
    left, right = (
        compute_view_from_camera(k, r, p, rectified) for k, r, p in (_get_matrices(info, "krp") for info in infos)
    )
    if not np.array_equal(left[:3, 3], right[:3, 3]):
        is_order_verified = len(set(image_frames)) == 2 and all(
            normalise_frame_id(info.header.frame_id) == normalise_frame_id(frame)
            for info, frame in zip(infos, image_frames, strict=True)
        )
        right_from_left = compute_right_from_left(left, right, is_order_verified)
    else:
        right_from_left = _lookup_rig_transform(lookup_right_from_left, rectified)
    return replace(cameras[0], right=cameras[1], right_from_left=right_from_left)


def _lookup_rig_transform(lookup_right_from_left: Callable[[], Array] | None, rectified: bool) -> Array:
    """Return right_from_left (4, 4) from TF. If `rectified`, reduce it to a translation along the dominant axis."""
    error_message = (
        "the stereo baseline is zero: the right camera's P must have Tx = -fx * baseline, or TF must provide it"
    )
    try:
        right_from_left = lookup_right_from_left() if lookup_right_from_left else np.eye(4)
    except InputError as error:
        raise InputError(f"{error_message}, and {error}") from None
    if not (translation := right_from_left[:3, 3]).any():
        raise InputError(error_message)
    if not rectified:
        return right_from_left
    # Rectified views have the same orientation and are offset along one axis, whatever the physical extrinsics.
    direction = np.eye(3)[axis := np.argmax(abs(translation))] * np.sign(translation[axis])
    return build_transform(np.eye(3), direction * np.linalg.norm(translation))


def make_calibration_key(info: Any) -> tuple[object, ...]:
    """Return a key that is equal for `CameraInfo` messages with the same calibration.

    Comparing the messages is not enough: in older builds of rclpy, `!=` misses a change in K, R or P.
    """
    roi = info.roi
    matrices = (np.asarray(matrix).tobytes() for matrix in _get_matrices(info, "dkrp"))
    sizes = info.width, info.height, info.binning_x, info.binning_y, roi.x_offset, roi.y_offset, roi.width, roi.height
    return info.header.frame_id, info.distortion_model, *sizes, *matrices


def parse_camera_info(info: Any, rectified: bool) -> Camera:
    """Return the camera that a ROS 1 or ROS 2 `CameraInfo` describes, with its ROI and binning applied."""
    k, d, p = _get_matrices(info, "kdp")
    camera = make_camera((info.width, info.height), k, d, info.distortion_model, p, rectified)
    intrinsics = (np.reshape(k, (3, 3)) if np.any(k) else camera.K)[[0, 1, 0, 1], [0, 1, 2, 2]]
    for name, placeholder in PLACEHOLDER_INTRINSICS.items():
        if abs(intrinsics - placeholder).max() < PLACEHOLDER_TOLERANCE_PX:
            raise InputError(
                f"K is {name} (fx {placeholder[0]}), so the camera is not calibrated. Calibrate it, and set the "
                "driver's camera_info_url to the result"
            )
    return apply_binning_and_roi(camera, info, intrinsics[2:])


def build_info_fields(camera: Camera) -> dict[str, Any]:
    """Return the `CameraInfo` fields of `camera`, without the header."""
    model = camera.model
    count = len(camera.D)
    if count == PINHOLE_COEFFICIENT_COUNT:  # Other programs expect 5 for plumb_bob, and otherwise prefer 8.
        count = count if camera.D[8:].any() else 8 if camera.D[5:].any() or model != "plumb_bob" else 5
        model = "plumb_bob" if count == 5 else "rational_polynomial"
    return {
        "width": camera.width,
        "height": camera.height,
        "distortion_model": model,
        "d": camera.D[:count],
        "k": camera.K.ravel(),
        "r": np.eye(3).ravel(),
        "p": np.c_[camera.pinhole_matrix, np.zeros(3)].ravel(),
    }


def build_stereo_info_fields(camera: Camera) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `CameraInfo` fields of a stereo `camera` as (left, right), without the headers."""
    left_from_view, right_from_view, baseline_m = camera.compute_rectification()
    projection = camera.pinhole_matrix @ np.c_[np.eye(3), [-baseline_m, 0, 0]]
    return (
        build_info_fields(camera) | {"r": left_from_view.T.ravel()},
        build_info_fields(camera.get_right_calibration()[0])
        | {"r": right_from_view.T.ravel(), "p": projection.ravel()},
    )


def _get_matrices(info: Any, names: str) -> list[Any]:
    """Return the field of `info` for each letter of `names`, such as "kdp". ROS 1 has these names in upper case."""
    return [getattr(info, name if hasattr(info, name) else name.upper()) for name in names]
