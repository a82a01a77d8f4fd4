"""Finds keypoints in the right image: correlation along the row selects a match, and patch alignment refines it."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements, create_empty_measurements
from xfeat_ros.depth.rectification import Rectification
from xfeat_ros.depth.row_search import MAX_DISPARITY, MIN_DISPARITY_PX, search_rows
from xfeat_ros.depth.swap_check import SwapCheck, count_disparity_signs, find_signed_disparities
from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.image import prepare_image
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.matching.alignment import UNALIGNED, align_patches
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import check_image, get_image_size, rescale_points
from xfeat_ros.utils.workers import Workers

POINTS_PER_TASK = 32
# The vertical misalignment of the two views is modelled by a quadratic over the image, with this residual.
ROW_TERMS = 6
ROW_SIGMA_PX = 0.2
MAX_ROW_ERROR_SIGMAS = 4.0
MIN_YAW_PX = 0.3
MAX_SIGMA_PX = 1.5
SWAP_SAMPLE = 96


class StereoRig:
    """A stereo camera, with its rectification and the errors of its rows."""

    def __init__(self, camera: Camera) -> None:
        self.camera = camera
        self.right = camera.get_right_calibration()[0]
        self.row_errors = np.zeros(ROW_TERMS)  # how far the right view lies below the left
        self._shapes: tuple[object, ...] = ()
        self._swap_check = SwapCheck(camera)

    def read_pair(self, left: Array, right: Array, is_blank: bool, max_pixels: int) -> "RightImage":
        """Validate a pair, and return its depth source. Depths are measured only if the frame becomes a keyframe."""
        check_image(right, "the right image")
        try:
            self.right.resize(right.shape[1], right.shape[0])
        except InputError as error:
            raise InputError(f"for the right camera, {error}") from None
        row = left.shape[0] // 2
        if not is_blank and left[row].tobytes() == right[row : row + 1].tobytes() and np.array_equal(left, right):
            raise InputError("the left and right images are the same, so the pair shows no depth")
        is_empty = not (is_blank or self._swap_check.check_pair(left, right, max_pixels))
        return RightImage(self, left, right, max_pixels, is_empty)

    def get_rectification(self, left: Array, right: Array) -> Rectification:
        if self._shapes != (left.shape, right.shape):
            self._rectification = Rectification(self.camera, get_image_size(left), get_image_size(right))
            self._shapes = left.shape, right.shape
            self.row_errors = np.zeros(ROW_TERMS)
        return self._rectification


@dataclass(frozen=True)
class RightImage:
    rig: StereoRig
    left_pixels: Array
    pixels: Array  # as received
    max_pixels: int
    is_empty: bool

    is_cheap = False

    def measure_depths(self, frame: Extraction, rays: Array, offset_px: float, workers: Workers) -> DepthMeasurements:
        rig = self.rig
        right_image = prepare_image(self.pixels, self.max_pixels)
        # A projector's dots are what gives a bare wall its depths.
        image = frame.image if frame.image.texture_mask is None else prepare_image(self.left_pixels, self.max_pixels)
        measured = create_empty_measurements(rays)
        views = rig.get_rectification(image.smooth, right_image.smooth)
        left, right = workers.run_concurrently(
            lambda: views.left.rectify_image(image.smooth), lambda: views.right.rectify_image(right_image.smooth)
        )
        in_view = rays @ views.left.camera_from_view
        anchors = np.nan_to_num(views.pinhole.project(in_view), nan=-1).astype(np.float32)
        sample = anchors[:: 1 + len(anchors) // SWAP_SAMPLE].copy()
        positive_count, negative_count = count_disparity_signs(find_signed_disparities(left, right, sample))
        if right_image.is_blank or negative_count > positive_count:
            return measured
        x, y = ((anchors - views.pinhole.K[:2, 2]) / views.pinhole.focal_px).T
        basis = np.c_[np.ones(len(x)), x, y, x * x, x * y, y * y]
        matches, covariances, qualities = _find_right_points(left, right, anchors, basis @ rig.row_errors, workers)
        kept = np.flatnonzero(qualities != UNALIGNED)
        (xx, xy), (_, yy) = covariances[kept].transpose(1, 2, 0)
        (offsets_x, offsets_y), row_variances = (matches[kept] - anchors[kept]).T, yy + ROW_SIGMA_PX**2
        rig.row_errors = _fit_row_errors(basis[kept], offsets_y, row_variances, rig.row_errors)

        # On a slanted edge a point is found anywhere along it, and belongs where the edge crosses its row.
        off_row = offsets_y - basis[kept] @ rig.row_errors
        disparities, sigmas_px = xy / row_variances * off_row - offsets_x, np.sqrt(xx - xy**2 / row_variances)
        is_consistent = (off_row**2 < MAX_ROW_ERROR_SIGMAS**2 * row_variances) & (sigmas_px < MAX_SIGMA_PX)
        kept, disparities, sigmas_px = kept[is_consistent], disparities[is_consistent], sigmas_px[is_consistent]
        on_row = views.right.to_camera(anchors[kept] + np.c_[-disparities, basis[kept] @ rig.row_errors])
        measured.right_points[kept] = rescale_points(on_row, (rig.right.width, rig.right.height), right_image.size)

        # The rows show the right camera's roll and yaw, which also move points along the rows. Roll is taken out here.
        # The offset grows towards the sides as a yaw's does, for as much of it as the rows show to be one.
        roll_px, yaw_px = rig.row_errors[[1, 4]]
        yaw_fraction = abs(yaw_px) / max(abs(yaw_px), abs(offset_px), MIN_YAW_PX) if yaw_px * offset_px >= 0 else 0.0
        per_px = in_view[kept, 2] / (views.pinhole.K[0, 0] * views.baseline_m)
        measured.inverse_depths[kept] = (disparities - roll_px * y[kept]) * per_px
        measured.sigmas[kept] = sigmas_px * per_px
        measured.offset_jacobians[kept] = per_px[:, None] * np.c_[1 + yaw_fraction * x * x, x][kept]
        return measured


def _find_right_points(
    left: Array, right: Array, anchors: Array, rows_px: Array, workers: Workers
) -> tuple[Array, Array, Array]:
    """Return the matches (N, 2) of `anchors` (N, 2), about `rows_px` (N,) lower, their covariances and qualities."""
    matches = np.c_[anchors[:, 0], anchors[:, 1] + rows_px].astype(np.float32)
    covariances = np.empty((len(anchors), 2, 2), np.float32)
    qualities = np.empty(len(anchors), np.uint8)
    warps = np.tile(np.eye(2, dtype=np.float32), (len(anchors), 1, 1))

    def match_chunk(rows: slice) -> None:
        search_rows(left, right, anchors[rows], matches[rows], MIN_DISPARITY_PX, int(MAX_DISPARITY * left.shape[1]))
        align_patches(left, right, anchors[rows], warps[rows], matches[rows], covariances[rows], qualities[rows])

    workers.map_chunks(match_chunk, len(anchors), POINTS_PER_TASK)
    return matches, covariances, qualities


def _fit_row_errors(basis: Array, errors_px: Array, variances: Array, prior: Array) -> Array:
    """Return the robust fit (ROW_TERMS,) of `errors_px` (N,), with a prior of one pixel around `prior`."""
    fitted = prior
    for cutoff in (3.0, 1.0, 1.0):
        weighted = basis.T / (variances + ((errors_px - basis @ fitted) / cutoff) ** 2)
        fitted = np.linalg.solve(weighted @ basis + np.eye(ROW_TERMS), weighted @ errors_px + prior)
    return fitted
