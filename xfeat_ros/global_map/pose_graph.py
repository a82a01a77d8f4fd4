"""Pose-graph optimisation: Gauss-Newton on SciPy's sparse LU solver.

An edge measures Z, its target's pose in its source. With D = inverse(Z) * inverse(source) * target, its residual is the
translation and then the rotation vector of D. Each pose is perturbed along its own axes.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from xfeat_ros.utils.arrays import Array

HUBER_CHI2 = 12.6  # 95% for six degrees of freedom
CONVERGED_CHI2 = 0.5
MAX_STEP_COUNT = 15


def optimise_poses(poses: Array, edges: Array, is_free: Array) -> tuple[Array, float]:
    """Return the optimum (K, 4, 4) of `poses`, of which only `is_free` (K,) move, and its robust cost.

    Each free pose must be connected by `edges`, a table of `EDGE`, to a fixed one.
    """
    poses = poses.copy()
    whitening = np.linalg.inv(np.linalg.cholesky(edges["covariance"]))
    variables = np.where(is_free, np.cumsum(is_free) - 1, -1)[np.stack([edges["source"], edges["target"]], axis=1)]
    columns = (6 * variables[:, :, None] + np.arange(6)).reshape(-1, 1, 12).repeat(6, axis=1)
    rows = np.arange(6 * len(edges)).reshape(-1, 6, 1).repeat(12, axis=2)
    is_used = columns >= 0
    decrease = np.inf if is_free.any() else 0.0
    for step_index in range(MAX_STEP_COUNT + 1):
        residuals, jacobians = linearise_edges(poses, edges)
        residuals = (whitening @ residuals[:, :, None])[:, :, 0]
        chi2 = np.sum(residuals**2, axis=1)
        if decrease < CONVERGED_CHI2 or step_index == MAX_STEP_COUNT:
            break
        # A new loop starts with a large residual, so the first step gives every edge its full weight.
        weights = (HUBER_CHI2 / chi2.clip(HUBER_CHI2)) ** (0.25 if step_index else 0)
        values = (weights[:, None, None] * whitening @ jacobians)[is_used]
        jacobian = coo_array((values, (rows[is_used], columns[is_used])), (residuals.size, 6 * is_free.sum())).tocsr()
        gradient = jacobian.T @ (weights[:, None] * residuals).ravel()
        # The matrix is symmetric and positive definite, so it needs no pivoting.
        factors = splu((jacobian.T @ jacobian).tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        step = factors.solve(-gradient)
        decrease = -step @ gradient
        poses[is_free] = perturb_poses(poses[is_free], step.reshape(-1, 6))
    return poses, float(np.where(chi2 < HUBER_CHI2, chi2, 2 * np.sqrt(HUBER_CHI2 * chi2) - HUBER_CHI2).sum())


def perturb_poses(poses: Array, shifts: Array) -> Array:
    """Return `poses` (K, 4, 4), each moved by a translation and a rotation vector (K, 6) along its own axes."""
    steps = np.tile(np.eye(4), (len(poses), 1, 1))
    steps[:, :3, :3] = Rotation.from_rotvec(shifts[:, 3:]).as_matrix()
    steps[:, :3, 3] = shifts[:, :3]
    perturbed: Array = poses @ steps
    return perturbed


def linearise_edges(poses: Array, edges: Array) -> tuple[Array, Array]:
    """Return the residuals (E, 6), and their Jacobians (E, 6, 12) by the source's and then the target's pose."""
    relative = np.linalg.solve(poses[edges["source"]], poses[edges["target"]])
    differences = np.linalg.solve(edges["pose"], relative)
    rotation_vectors = Rotation.from_matrix(differences[:, :3, :3]).as_rotvec()
    cross = _build_cross_matrices(rotation_vectors)
    inverse_right_jacobians = np.eye(3) + cross / 2 + cross @ cross / 12
    target_from_source = edges["pose"][:, :3, :3].transpose(0, 2, 1)
    jacobians = np.zeros((len(edges), 6, 12))
    jacobians[:, :3, :3] = -target_from_source
    jacobians[:, :3, 3:6] = target_from_source @ _build_cross_matrices(relative[:, :3, 3])
    jacobians[:, 3:, 3:6] = -inverse_right_jacobians @ relative[:, :3, :3].transpose(0, 2, 1)
    jacobians[:, :3, 6:9] = differences[:, :3, :3]
    jacobians[:, 3:, 9:] = inverse_right_jacobians
    return np.concatenate([differences[:, :3, 3], rotation_vectors], axis=1), jacobians


def _build_cross_matrices(vectors: Array) -> Array:
    return np.cross(np.eye(3), vectors[:, None])
