"""Tests PnP on random points with known noise."""

import numpy as np
import pytest
from synthetic_matches import SIGMA_PX, build_correspondences, build_covariances, project_landmarks, sample_landmarks

from xfeat_ros.estimation.least_squares import MAX_STEPS
from xfeat_ros.estimation.pnp import ShutterModel, optimise_pose, run_pnp_ransac
from xfeat_ros.evaluation.scene import build_pose

GLOBAL_SHUTTER = ShutterModel(0.0, np.zeros(3), True, np.eye(4), 0.0)


def simulate_pixels(rng, rays, inverse_depths, camera_pose):
    """Return the noisy pixels (N, 2) of the landmarks from `camera_pose`."""
    return project_landmarks(rays, inverse_depths, camera_pose) + SIGMA_PX * rng.standard_normal((len(rays), 2))


def solve_pnp(rays, pixels, inverse_depths, sigmas, initial_pose=None):
    """Return the PnP fit refined from `initial_pose`, or from a RANSAC estimate if that is None."""
    correspondences = build_correspondences(rays, pixels, build_covariances(len(rays)), inverse_depths, sigmas)
    if initial_pose is None:
        initial_pose = run_pnp_ransac(correspondences, GLOBAL_SHUTTER, correspondences.uniform_order, 100, 300)
    return optimise_pose(correspondences, GLOBAL_SHUTTER, initial_pose, MAX_STEPS)


@pytest.mark.parametrize("seed", range(8))
def test_pnp_estimates_the_pose_despite_outliers_and_points_without_depth(seed):
    rng = np.random.default_rng(seed)
    rays, true_inverse_depths = sample_landmarks(rng, 300)
    true_pose = build_pose(rng.normal(0, 0.1, 3), rng.normal(0, 4, 3))
    pixels = simulate_pixels(rng, rays, true_inverse_depths, true_pose)
    pixels[:80] = np.roll(pixels[:80], 1, axis=0)
    sigmas = np.where(np.arange(300) % 2, 0.003, 0.7)
    fit = solve_pnp(
        rays,
        pixels,
        np.where(sigmas < 0.1, true_inverse_depths + sigmas * rng.standard_normal(300), 0.3),
        sigmas,
    )
    assert fit.pose == pytest.approx(true_pose, abs=2e-3)
    assert fit.inliers[80:].mean() > 0.97 > 0.05 > fit.inliers[:80].mean()
    assert np.median(abs(fit.inverse_depths - true_inverse_depths)[80::2]) < 0.02


def test_distant_points_and_points_without_depth_reduce_the_rotation_variance():
    rng = np.random.default_rng(0)
    rays, true_inverse_depths = sample_landmarks(rng, 400)
    true_pose = build_pose((0.1, 0, 0.05), (1, 2, 0))
    true_inverse_depths[200:] = 0
    pixels = simulate_pixels(rng, rays, true_inverse_depths, true_pose)
    sigmas = np.r_[[0.003] * 15, [0.7] * 185, [0.003] * 200]
    fits = [
        solve_pnp(rays[:count], pixels[:count], true_inverse_depths[:count], sigmas[:count], true_pose)
        for count in (15, 200, 400)
    ]
    variances = [fit.covariance[3:, 3:].trace() for fit in fits]
    assert variances[0] > 2 * variances[1] > 4 * variances[2]
