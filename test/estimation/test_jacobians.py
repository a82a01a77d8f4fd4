"""Compares the Jacobians of the pose solvers with finite differences of their residuals."""

import cv2
import numpy as np
import pytest
from finite_differences import differentiate
from synthetic_matches import build_correspondences, project_landmarks, sample_landmarks

from xfeat_ros.estimation.pnp_solver import INVALID_CHI2, allocate_linearisation, linearise_pose
from xfeat_ros.estimation.two_view_solvers import linearise_essential, linearise_rotation
from xfeat_ros.evaluation.scene import build_pose

POINT_COUNT = 20
SEEDS = pytest.mark.parametrize("seed", range(3))


def simulate_rows(rng, pose, noise_px, inverse_depth_sigma=0.01):
    """Return `CORRESPONDENCE` rows of a camera at `pose`, with anisotropic pixel covariances, as a record array."""
    rays, inverse_depths = sample_landmarks(rng, POINT_COUNT)
    pixels = project_landmarks(rays, inverse_depths, pose) + rng.normal(0, noise_px, (POINT_COUNT, 2))
    factors = rng.normal(0, 0.4, (POINT_COUNT, 2, 2))
    covariances = factors @ factors.swapaxes(1, 2) + 0.02 * np.eye(2)
    return build_correspondences(rays, pixels, covariances, inverse_depths, inverse_depth_sigma).rows.view(np.recarray)


def sample_pose(rng):
    return build_pose(rng.normal(0, 0.15, 3), rng.normal(0, 8, 3))


def assert_jacobian_matches(linearise, parameter_count, tolerance):
    """`linearise(step)` returns J' with the residuals as its last row. `tolerance` is relative to a row's maximum."""
    expected = differentiate(lambda step: linearise(step)[-1], parameter_count).T
    scales = abs(expected).max(axis=1, keepdims=True)
    assert linearise(np.zeros(parameter_count))[:-1] / scales == pytest.approx(expected / scales, abs=tolerance)


@SEEDS
@pytest.mark.parametrize("inverse_depth_sigma", [1e-6, 0.01, 0.7], ids=["exact depth", "noisy depth", "no depth"])
@pytest.mark.parametrize("origin", [(0, 0, 0), (0.3, -0.2, 0.1)])
def test_the_pose_jacobian_matches_finite_differences_at_zero_residual(seed, inverse_depth_sigma, origin):
    rng = np.random.default_rng(seed)
    pose = sample_pose(rng)
    rows = simulate_rows(rng, pose, 0, inverse_depth_sigma)
    rows.origin[:] = origin
    pose[:3, 3] += origin

    def linearise(step):
        moved_pose = pose.copy()
        moved_pose[:3, 3] += step[:3]
        moved_pose[:3, :3] = cv2.Rodrigues(step[3:])[0] @ pose[:3, :3]
        linearisation = allocate_linearisation(len(rows))
        linearise_pose(rows, moved_pose, 0, linearisation)
        assert linearisation.chi2.max() < INVALID_CHI2
        return linearisation.jacobians

    assert_jacobian_matches(linearise, 6, 1e-5)


@SEEDS
def test_the_rotation_jacobian_matches_finite_differences_at_any_residual(seed):
    rng = np.random.default_rng(seed)
    pose = sample_pose(rng)
    rows = simulate_rows(rng, pose, 2)

    def linearise(step):
        jacobians = np.empty((4, 2 * len(rows)))
        linearise_rotation(rows, cv2.Rodrigues(step)[0] @ pose[:3, :3], jacobians, np.empty(2 * len(rows)))
        return jacobians

    assert_jacobian_matches(linearise, 3, 1e-7)


@SEEDS
def test_the_essential_jacobian_matches_finite_differences_at_any_residual(seed):
    rng = np.random.default_rng(seed)
    pose = sample_pose(rng)
    rows = simulate_rows(rng, pose, 2)
    direction = pose[:3, 3] / np.linalg.norm(pose[:3, 3])

    def linearise(step):
        jacobians = np.empty((7, len(rows)))
        rotation = cv2.Rodrigues(step[3:])[0] @ pose[:3, :3]
        linearise_essential(rows, rotation, tuple(direction + step[:3]), jacobians, np.empty(len(rows)))
        return jacobians

    assert_jacobian_matches(linearise, 6, 1e-7)
