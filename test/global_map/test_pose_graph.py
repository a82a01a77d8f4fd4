"""The pose graph, and the algebra of uncertain poses."""

import numpy as np
import pytest
from finite_differences import differentiate

from xfeat_ros.global_map.pose_graph import linearise_edges, optimise_poses, perturb_poses
from xfeat_ros.global_map.tables import build_edge
from xfeat_ros.global_map.uncertain_pose import UncertainPose

COVARIANCE = 1e-4 * np.eye(6)


def draw_poses(rng, count, sigma=1.0):
    return perturb_poses(np.tile(np.eye(4), (count, 1, 1)), rng.normal(0, sigma, (count, 6)))


def build_edges(poses, pairs):
    relative_poses = [UncertainPose(np.linalg.solve(poses[i], poses[j]), COVARIANCE) for i, j in pairs]
    return np.concatenate([build_edge(*pair, pose, True) for pair, pose in zip(pairs, relative_poses, strict=True)])


@pytest.mark.parametrize("seed", range(3))
def test_the_jacobians_match_finite_differences(seed):
    poses = draw_poses(rng := np.random.default_rng(seed), 2)
    edges = build_edges(poses @ draw_poses(rng, 2, 0.05), [(0, 1)])
    expected = differentiate(lambda shift: linearise_edges(perturb_poses(poses, shift.reshape(2, 6)), edges)[0], 12)
    assert linearise_edges(poses, edges)[1] == pytest.approx(expected, abs=1e-4)


def test_exact_edges_give_the_true_poses_and_one_wrong_edge_has_little_effect():
    true_poses = draw_poses(rng := np.random.default_rng(0), 30)
    edges = build_edges(true_poses, [(i, (i + step) % 30) for i in range(30) for step in (1, 2, 7)])
    poses = np.concatenate([true_poses[:1], true_poses[1:] @ draw_poses(rng, 29, 0.2)])
    optimum, cost = optimise_poses(poses, edges, np.arange(30) > 0)
    assert optimum == pytest.approx(true_poses, abs=1e-4) and cost < 0.01
    edges["pose"][40, 0, 3] += 2
    optimum, cost = optimise_poses(poses, edges, np.arange(30) > 0)
    assert optimum == pytest.approx(true_poses, abs=0.03) and cost > 1000


def test_the_composed_covariance_matches_samples():
    first, second = draw_poses(rng := np.random.default_rng(0), 2)
    sigmas = rng.uniform(0.001, 0.01, (2, 6))
    composed = UncertainPose(first, np.diag(sigmas[0] ** 2)).compose(UncertainPose(second, np.diag(sigmas[1] ** 2)))
    samples = perturb_poses(np.tile(first, (4000, 1, 1)), rng.normal(0, sigmas[0], (4000, 6)))
    samples = perturb_poses(samples @ second, rng.normal(0, sigmas[1], (4000, 6)))
    edges = build_edges([np.eye(4), composed.pose], [(0, 1)]).repeat(4000)
    edges["target"] = 1 + np.arange(4000)
    errors = linearise_edges(np.concatenate([np.eye(4)[None], samples]), edges)[0]
    assert np.linalg.solve(composed.covariance, np.cov(errors.T)) == pytest.approx(np.eye(6), abs=0.2)


def test_fusing_a_pose_with_itself_adds_no_information():
    estimate = UncertainPose(draw_poses(np.random.default_rng(0), 1)[0], COVARIANCE)
    assert estimate.fuse(estimate).covariance == pytest.approx(COVARIANCE)
    shifted = UncertainPose(perturb_poses(estimate.pose[None], np.array([[0.02, 0, 0, 0, 0, 0]]))[0], COVARIANCE)
    assert estimate.fuse(shifted).pose == pytest.approx((estimate.pose + shifted.pose) / 2)
    assert estimate.is_consistent(shifted) and not estimate.is_consistent(UncertainPose(np.eye(4), COVARIANCE))
