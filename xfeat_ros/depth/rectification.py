"""Rectifies a stereo rig into two identical pinhole cameras whose rows are epipolar lines."""

from functools import cached_property

import cv2
import numpy as np

from xfeat_ros.geometry.camera import Camera, build_scaling_matrix
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.images import rescale_points


class RectifiedView:
    """One camera's images, of `size` pixels, as `pinhole` would see them when rotated by `camera_from_view`."""

    def __init__(self, camera: Camera, size: tuple[int, int], pinhole: Camera, camera_from_view: Array) -> None:
        self.camera_from_view = camera_from_view
        self._camera = camera
        self._pinhole = pinhole
        self._size = size

    @cached_property
    def _maps(self) -> tuple[Array, Array] | None:
        camera, pinhole = self._camera, self._pinhole
        if camera.is_pinhole and self._is_same_view(self._size):
            return None
        grid = np.mgrid[: pinhole.height, : pinhole.width][::-1].reshape(2, -1).T
        sources = rescale_points(self.to_camera(grid), (camera.width, camera.height), self._size)
        sources = np.nan_to_num(sources, nan=-1).astype(np.float32).reshape(pinhole.height, pinhole.width, 2)
        return sources[..., 0].copy(), sources[..., 1].copy()

    def rectify_image(self, image: Array) -> Array:
        return image if self._maps is None else cv2.remap(image, *self._maps, cv2.INTER_LINEAR)

    def to_camera(self, points: Array) -> Array:
        """Return `points` (N, 2) of the view in the camera's own pixels."""
        return self._camera.project(self._pinhole.unproject(points) @ self.camera_from_view.T)

    def _is_same_view(self, size: tuple[int, int]) -> bool:
        same_size = size == (self._pinhole.width, self._pinhole.height)
        same_lens = np.allclose(_scale_camera_matrix(self._camera, size), self._pinhole.K, 0, 1e-6)
        return bool(same_size and same_lens and np.allclose(self.camera_from_view, np.eye(3), 0, 1e-9))


class Rectification:
    """For a stereo camera whose two images have been scaled to these sizes."""

    def __init__(self, camera: Camera, left_size: tuple[int, int], right_size: tuple[int, int]) -> None:
        left_from_view, right_from_view, self.baseline_m = camera.compute_rectification()
        size, matrix = left_size, _scale_camera_matrix(camera, left_size)
        is_vertical = abs(left_from_view[1, 0]) > abs(left_from_view[0, 0])
        if is_vertical:  # One camera is above the other, so the views are rotated by 90 degrees.
            size = size[1], size[0]
            matrix = np.array([[matrix[1, 1], 0, size[0] / 2], [0, matrix[0, 0], size[1] / 2], [0, 0, 1]])
        matrix[0, 1] = 0
        matrix[:2, 2] -= matrix.diagonal()[:2] * left_from_view[2, :2] / left_from_view[2, 2]  # The centre stays.
        self.pinhole = Camera(*size, matrix)
        self.left = RectifiedView(camera, left_size, self.pinhole, left_from_view)
        self.right = RectifiedView(camera.get_right_calibration()[0], right_size, self.pinhole, right_from_view)


def _scale_camera_matrix(camera: Camera, size: tuple[int, int]) -> Array:
    matrix: Array = build_scaling_matrix(size[0] / camera.width, size[1] / camera.height) @ camera.pinhole_matrix
    return matrix
