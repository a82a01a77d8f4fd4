"""Warps images to those of a global-shutter pinhole camera."""

import math

import cv2
import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.rolling_shutter import compensate_rolling_shutter, compute_row_time
from xfeat_ros.utils.arrays import Array

MAX_TANGENT = math.tan(math.radians(55))  # A pinhole projection stretches wider angles too much.
GRID_PX = 4  # The warp is smooth, so it is computed on a grid and interpolated.


def build_pinhole_camera(camera: Camera) -> Camera:
    """Return a pinhole camera with the focal length of `camera`, and the widest view that its image fully covers."""
    if camera.is_pinhole and not camera.K[0, 1]:
        return camera.monocular
    edge_fractions = np.linspace(0, 1, 17)
    limits = []
    for axis in (0, 1):
        for end, sign in ((0, -1), (1, 1)):
            edge = np.roll(np.c_[np.full_like(edge_fractions, end), edge_fractions], axis, axis=1) * (
                camera.width - 1,
                camera.height - 1,
            )
            rays = camera.unproject(edge)
            tangents = sign * rays[:, axis] / np.maximum(rays[:, 2], 1e-6)
            limits.append(np.fmin.reduce(np.r_[tangents, MAX_TANGENT]))
    left, right, top, bottom = np.floor(np.multiply(limits, camera.focal_px)).astype(int).tolist()
    focal_px = camera.focal_px
    return Camera(left + right + 1, top + bottom + 1, np.array([focal_px, 0, left, 0, focal_px, top, 0, 0, 1]))


def undistort_image(image: Array, camera: Camera, pinhole: Camera, readout_rotation: Array) -> Array:
    """Return `image` warped from `camera` to `pinhole`, compensating the rolling-shutter `readout_rotation`."""
    columns, rows = (-(-side // GRID_PX) + 1 for side in (pinhole.width, pinhole.height))
    rays = pinhole.unproject(GRID_PX * np.mgrid[:rows, :columns][::-1].reshape(2, -1).T)
    source_pixels = camera.project(rays)
    for _ in range(3):  # Fixed-point iteration: a ray's source row depends on the rotation at that row's time.
        times = np.nan_to_num(compute_row_time(source_pixels[:, 1], camera.height))
        source_pixels = camera.project(compensate_rolling_shutter(rays, times, -readout_rotation))
    coarse_map = np.nan_to_num(source_pixels, nan=-1).astype(np.float32).reshape(rows, columns, 2)
    upscaling = np.array([[GRID_PX, 0, 0], [0, GRID_PX, 0]], float)
    dense_map = cv2.warpAffine(coarse_map, upscaling, (pinhole.width, pinhole.height), borderMode=cv2.BORDER_REPLICATE)
    return cv2.remap(
        image, dense_map[..., 0].copy(), dense_map[..., 1].copy(), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
