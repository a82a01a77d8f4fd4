"""Detects images that are already rectified, although their topic and their `CameraInfo` indicate raw images."""

import cv2
import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import build_cross_matrix
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.contrast import to_8_bits
from xfeat_ros.utils.images import get_image_size, rescale_points

RECTIFIED_IMAGES_NOTICE = "The images fit P, and not K and D, so they are treated as rectified."
MIN_MATCHES = 60
MAX_MATCHES = 400
ERROR_PERCENTILE = 70  # Distortion is largest near the border, but the largest errors are outliers for both cameras.
MIN_ERROR_PX = 0.1  # Below this, two fits are equally good.
MIN_ERROR_RATIO = 1.5  # A smaller ratio of the two cameras' errors casts no vote.
# The vote margin that decides. One stereo pair, whose geometry is known, decides if its error ratio exceeds this too.
DECISION_MARGIN = 3
MAX_PAIRS = 3
MAX_KEYFRAMES = 100
MAX_SIDE_PX = 1280
# Rectification keeps the centre of the view. If P's principal point is centred within this fraction of the image and
# K's is far from it, then K describes a larger raw image that was cropped, as in KITTI.
MAX_CENTRED_OFFSET = 0.05


class RectifiedCheck:
    """Compares how well matches fit the epipolar geometry of the raw camera and of the rectified one.

    A stereo pair can decide immediately. A monocular camera must first rotate or translate sideways.
    """

    def __init__(self, raw: Camera | None, rectified: Camera | None) -> None:
        self._cameras = [raw, rectified] if raw and rectified and _has_different_geometry(raw, rectified) else []
        self._vote_margin = 0  # votes for rectified minus votes for raw
        self._pair_count = 0
        self._keyframe_count = 0
        if (
            raw
            and rectified
            and _compute_centre_offset(rectified) < MAX_CENTRED_OFFSET
            and _compute_centre_offset(raw) > 2 * MAX_CENTRED_OFFSET
        ):
            self._vote_margin = DECISION_MARGIN

    @property
    def is_rectified(self) -> bool:
        return self._vote_margin >= DECISION_MARGIN

    def add_images(self, image: Array, right: Array | None) -> None:
        """Vote on a stereo pair, by the epipolar errors of ORB matches. Do nothing if `right` is None."""
        if self._is_undecided and right is not None and self._pair_count < MAX_PAIRS:
            self._pair_count += 1
            if len((points := _match_orb_features(image, right))[0]) >= MIN_MATCHES:
                ratio = self._compute_error_ratio(
                    [
                        _compute_stereo_errors_px(camera, *points, (get_image_size(image), get_image_size(right)))
                        for camera in self._cameras
                    ]
                )
                self._add_vote(ratio, DECISION_MARGIN if max(ratio, 1 / ratio) > DECISION_MARGIN else 1)

    def add_result(self, result: TrackResult) -> None:
        """Vote on a keyframe, by the epipolar errors of its matches to the previous keyframe. Ignore other results."""
        if self._is_undecided and result.is_keyframe and len(matches := result.matches) >= MIN_MATCHES:
            self._keyframe_count += 1
            stride = 1 + len(matches) // MAX_MATCHES
            points = matches.keyframe_points[::stride], matches.points[::stride]
            self._add_vote(
                self._compute_error_ratio(
                    [_compute_motion_errors_px(camera, *points, result.size) for camera in self._cameras]
                )
            )

    @property
    def _is_undecided(self) -> bool:
        return bool(self._cameras) and abs(self._vote_margin) < DECISION_MARGIN and self._keyframe_count < MAX_KEYFRAMES

    def _compute_error_ratio(self, errors_px: list[Array]) -> float:
        """Return the raw camera's error divided by the rectified camera's, from `errors_px` as [raw, rectified]."""
        raw, rectified = (np.percentile(np.nan_to_num(errors, nan=1e3), ERROR_PERCENTILE) for errors in errors_px)
        return float(np.hypot(raw, MIN_ERROR_PX) / np.hypot(rectified, MIN_ERROR_PX))

    def _add_vote(self, ratio: float, weight: int = 1) -> None:
        if max(ratio, 1 / ratio) > MIN_ERROR_RATIO:
            self._vote_margin += weight if ratio > 1 else -weight


def _compute_centre_offset(camera: Camera) -> float:
    """Return the principal point's largest offset from the image centre, as a fraction of the image's side."""
    return float(abs(camera.K[:2, 2] / (camera.width, camera.height) - 0.5).max())


def _has_different_geometry(raw: Camera, rectified: Camera) -> bool:
    """Return True if the two cameras differ in distortion, intrinsics or stereo extrinsics."""
    has_same_lens = raw.is_pinhole and np.allclose(raw.K, rectified.K, 0, 0.5)
    return not has_same_lens or (
        raw.is_stereo and not np.allclose(raw.get_right_calibration()[1], rectified.get_right_calibration()[1], 0, 1e-4)
    )


def _match_orb_features(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the better half of the ORB matches between two images, as (left_points (N, 2), right_points (N, 2)).

    The tracker's stereo matches cannot be used: it extracts no features from the right image, and its search along
    the rows already assumes one of the two cameras.
    """
    orb = cv2.ORB.create(1000, nlevels=1)
    features = []
    for image in (left, right):
        scale = min(1.0, MAX_SIDE_PX / max(get_image_size(image)))
        resized = to_8_bits(cv2.resize(image, None, fx=scale, fy=scale))
        keypoints, descriptors = orb.detectAndCompute(resized, None)  # type: ignore[call-overload]
        if descriptors is None:
            return np.empty((0, 2)), np.empty((0, 2))
        points = np.array([keypoint.pt for keypoint in keypoints])
        features.append((rescale_points(points, get_image_size(resized), get_image_size(image)), descriptors))
    (left_points, left_descriptors), (right_points, right_descriptors) = features
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(left_descriptors, right_descriptors)
    best = sorted(matches, key=lambda match: match.distance)[: len(matches) // 2]
    return left_points[[match.queryIdx for match in best]], right_points[[match.trainIdx for match in best]]


def _compute_bearings(camera: Camera, points: Array, size: tuple[int, int]) -> Array:
    """Return the bearings (N, 3) of `points` (N, 2) in an image of `size` (width, height)."""
    return camera.unproject(rescale_points(points, size, (camera.width, camera.height)))


def _compute_stereo_errors_px(camera: Camera, left: Array, right: Array, sizes: tuple[tuple[int, int], ...]) -> Array:
    """Return the epipolar errors (N,) of the points `left` and `right` (N, 2), under the stereo extrinsics."""
    right_camera, right_from_left = camera.get_right_calibration()
    essential = build_cross_matrix(right_from_left[:3, 3]) @ right_from_left[:3, :3]
    return _compute_epipolar_errors_px(
        essential,
        _compute_bearings(camera, left, sizes[0]),
        _compute_bearings(right_camera, right, sizes[1]),
        right_camera,
    )


def _compute_motion_errors_px(camera: Camera, first: Array, second: Array, size: tuple[int, int]) -> Array:
    """Return the epipolar errors (N,) of the points `first` and `second` (N, 2), under a fitted essential matrix.

    They are NaN if no matrix can be fitted.
    """
    rays = _compute_bearings(camera, first, size), _compute_bearings(camera, second, size)
    usable = (rays[0][:, 2] > 0.1) & (rays[1][:, 2] > 0.1)
    if usable.sum() >= MIN_MATCHES // 2:
        normalised_points = [view_rays[usable, :2] / view_rays[usable, 2:] for view_rays in rays]
        essential = cv2.findEssentialMat(  # type: ignore[call-overload]
            *normalised_points, np.eye(3), cv2.USAC_ACCURATE, 0.999, 1 / camera.focal_px
        )[0]
        if essential is not None:
            return _compute_epipolar_errors_px(essential[:3], *rays, camera)
    return np.full(len(first), np.nan)


def _compute_epipolar_errors_px(essential: Array, first: Array, second: Array, camera: Camera) -> Array:
    """Return the distances (N,) of the rays `second` (N, 3) from the epipolar planes of `first`, in `camera` pixels."""
    normals = first @ essential.T
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    on_plane = second - normals * np.sum(normals * second, axis=1, keepdims=True)
    errors: Array = np.linalg.norm(camera.project(on_plane) - camera.project(second), axis=1)
    return errors
