"""Tests two-view motion estimation on synthetic matches with known ground truth and noise."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from synthetic_matches import SIGMA_PX, build_correspondences, build_covariances

from xfeat_ros.estimation.two_view import estimate_two_view_motion
from xfeat_ros.evaluation.scene import CAMERA


def simulate_matches(rng, rotation, translation, match_count=400, outlier_fraction=0.2, is_planar=False):
    """Return `match_count` correspondences for the motion, of which the first `outlier_fraction` are outliers."""
    keyframe_pixels = rng.uniform(0, (639, 479), (match_count, 2))
    rays = CAMERA.unproject(keyframe_pixels)
    points = rays / rays[:, 2:] * (3 if is_planar else rng.uniform(2, 8, (match_count, 1)))
    homogeneous_pixels = rotation.inv().apply(points - translation) @ CAMERA.K.T
    pixels = homogeneous_pixels[:, :2] / homogeneous_pixels[:, 2:] + rng.normal(0, SIGMA_PX, (match_count, 2))
    outlier_count = int(outlier_fraction * match_count)
    pixels[:outlier_count] += rng.uniform(-60, 60, (outlier_count, 2))
    return build_correspondences(rays, pixels, build_covariances(match_count))


def sample_motion(rng):
    """Return a small random rotation and a random unit translation (3,)."""
    direction = rng.normal(size=3)
    return Rotation.from_rotvec(rng.normal(0, 0.06, 3)), direction / np.linalg.norm(direction)


def compute_chi2(motion, rotation, direction):
    error = np.r_[motion.direction - direction, (Rotation.from_matrix(motion.rotation) * rotation.inv()).as_rotvec()]
    return error @ np.linalg.solve(motion.covariance, error)


@pytest.mark.parametrize("seed", range(40))
def test_random_motion_is_estimated_within_its_covariance(seed):
    rng = np.random.default_rng(seed)
    rotation, direction = sample_motion(rng)
    motion = estimate_two_view_motion(simulate_matches(rng, rotation, direction * rng.uniform(0.15, 0.5)))
    assert np.degrees(np.linalg.norm(motion.direction - direction)) < 1.5
    assert np.degrees((Rotation.from_matrix(motion.rotation) * rotation.inv()).magnitude()) < 0.1
    assert compute_chi2(motion, rotation, direction) < 15
    assert motion.inliers[80:].mean() > 0.9
    assert motion.inliers[:80].mean() < 0.1
    assert np.linalg.eigvalsh(motion.covariance).min() > 0


@pytest.mark.parametrize("seed", range(20))
def test_pure_rotation_yields_no_translation(seed):
    rng = np.random.default_rng(seed)
    rotation, _ = sample_motion(rng)
    motion = estimate_two_view_motion(simulate_matches(rng, rotation, np.zeros(3)))
    assert motion.direction is None
    assert np.degrees((Rotation.from_matrix(motion.rotation) * rotation.inv()).magnitude()) < 0.02


@pytest.mark.parametrize("seed", range(40))
def test_a_planar_scene_never_yields_the_wrong_planar_solution(seed):
    rng = np.random.default_rng(seed)
    rotation, direction = sample_motion(rng)
    motion = estimate_two_view_motion(simulate_matches(rng, rotation, 0.2 * direction, is_planar=True))
    error = (Rotation.from_matrix(motion.rotation) * rotation.inv()).as_rotvec()
    assert error @ np.linalg.solve(motion.covariance[3:, 3:], error) < 15
    assert motion.direction is None or compute_chi2(motion, rotation, direction) < 20


@pytest.mark.parametrize("match_count", [0, 5, 14, 30, 300])
@pytest.mark.parametrize("seed", range(5))
def test_random_matches_yield_no_motion(seed, match_count):
    correspondences = simulate_matches(np.random.default_rng(seed), Rotation.identity(), np.zeros(3), match_count, 1)
    assert estimate_two_view_motion(correspondences) is None


def test_coincident_matches_yield_no_motion():
    pixels = np.full((50, 2), 100.0)
    correspondences = build_correspondences(CAMERA.unproject(pixels), pixels + 5, build_covariances(50, 1))
    assert estimate_two_view_motion(correspondences) is None
