"""Tests mutual nearest neighbour matching and subpixel refinement."""

import cv2
import numpy as np
import pytest
from scenes import track_images

from xfeat_ros.matching.nearest import MIN_SIMILARITY, find_mutual_nearest
from xfeat_ros.utils.workers import Workers


@pytest.mark.parametrize("seed", range(12))
def test_mutual_nearest_matches_a_brute_force_reference(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(size=(count, 8)).astype(np.float32) for count in rng.integers(1, 700, 2))
    first, second = (
        descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True) for descriptors in (first, second)
    )
    cosines = first @ second.T
    expected = [
        (i, j)
        for i, j in enumerate(cosines.argmax(1))
        if cosines[:, j].argmax() == i and cosines[i, j] > MIN_SIMILARITY
    ]
    rows, columns, _ = find_mutual_nearest(first, second, Workers(1 + seed % 3))
    assert list(zip(rows, columns, strict=True)) == expected


def test_empty_descriptors_yield_no_matches():
    descriptors = np.eye(64, dtype=np.float32)
    empty = np.empty((0, 64), np.float32)
    for pair in ((descriptors, empty), (empty, descriptors)):
        assert len(find_mutual_nearest(*pair, Workers(2))[0]) == 0


@pytest.mark.parametrize(("roll_deg", "zoom", "gain"), [(0, 1, 1), (15, 1, 1), (0, 1.2, 1), (-8, 0.9, 0.4)])
def test_matches_are_refined_to_subpixel_accuracy(walk, roll_deg, zoom, gain):
    image = walk[0][0]
    warp = cv2.getRotationMatrix2D((320, 240), roll_deg, zoom) + np.array([[0, 0, 7.3], [0, 0, -4.6]])
    warped_image = (gain * cv2.warpAffine(image, warp, (640, 480), flags=cv2.INTER_CUBIC)).astype(np.uint8)
    matches = track_images([image, warped_image], None)[1].matches
    errors = matches.points - matches.keyframe_points @ warp[:, :2].T - warp[:, 2]
    assert len(matches) > 200
    assert np.median(np.linalg.norm(errors, axis=1)) / zoom < 0.12
    chi2_values = np.einsum("ij,ijk,ik->i", errors, np.linalg.inv(matches.covariances), errors)
    assert np.mean(chi2_values < 9.2) > 0.9
