"""Separates inliers from outliers when the lens is unknown."""

import cv2
import numpy as np

from xfeat_ros.estimation.two_view import MIN_INLIERS
from xfeat_ros.utils.arrays import Array

THRESHOLD_PX = 2.0  # Loose, since the lens's distortion is not modelled.
ITERATIONS = 200


def find_epipolar_inliers(keyframe_points: Array, points: Array, pixel_size: float) -> Array:
    """Return the mask (M,) of the matches that a fundamental matrix or a homography explains; none if too few."""
    best = np.zeros(len(points), bool)
    if len(points) < MIN_INLIERS:
        return best
    # A static camera or a flat scene has no unique fundamental matrix, and the search may then find none.
    for find in (cv2.findFundamentalMat, cv2.findHomography):
        try:
            model, mask = find(
                keyframe_points, points, cv2.USAC_FAST, THRESHOLD_PX * pixel_size, confidence=0.99, maxIters=ITERATIONS
            )
        except cv2.error:  # It raises on some degenerate samples.
            continue
        if model is not None and np.count_nonzero(mask) >= max(MIN_INLIERS, best.sum()):
            best = mask.ravel() != 0
    return best
