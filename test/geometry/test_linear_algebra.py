"""Compares the kernels' linear algebra with NumPy, on seeded random input."""

import cv2
import numpy as np
import pytest

from xfeat_ros.estimation.least_squares import invert_information
from xfeat_ros.geometry import linear_algebra as algebra

SEEDS = pytest.mark.parametrize("seed", range(5))


@SEEDS
def test_vector_operations_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(2, 3))
    a, b = algebra.load_vector(first), algebra.load_vector(second)
    factor = rng.normal()
    assert algebra.dot(a, b) == pytest.approx(first @ second)
    assert algebra.cross(a, b) == pytest.approx(np.cross(first, second))
    assert algebra.compute_norm(a) == pytest.approx(np.linalg.norm(first))
    assert algebra.normalise_vector(a) == pytest.approx(first / np.linalg.norm(first))
    assert algebra.scale_vector(a, factor) == pytest.approx(factor * first)
    assert algebra.add_scaled(a, b, factor) == pytest.approx(first + factor * second)
    stored = np.zeros(4)
    algebra.store_vector(stored, a)
    assert stored.tolist() == [*first, 0]


@SEEDS
def test_matrix_operations_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    matrix, vector = rng.normal(size=(4, 4)), rng.normal(size=3)
    block = algebra.load_matrix(matrix)
    assert algebra.load_translation(matrix) == tuple(matrix[:3, 3])
    assert algebra.multiply_vector(block, tuple(vector)) == pytest.approx(matrix[:3, :3] @ vector)
    assert algebra.multiply_transposed(block, tuple(vector)) == pytest.approx(matrix[:3, :3].T @ vector)
    assert algebra.compute_trace(matrix, 1, 3) == pytest.approx(matrix[1:3, 1:3].trace())
    assert algebra.multiply_matrices(matrix[:2], matrix[:, :3]) == pytest.approx(matrix[:2] @ matrix[:, :3])


@SEEDS
@pytest.mark.parametrize("angle", [0, 1e-6, 0.01, 0.3, 3])
def test_cayley_rotation_is_an_exact_rotation_by_twice_the_arctangent_of_half_the_angle(seed, angle):
    rng = np.random.default_rng(seed)
    axis = np.array(algebra.normalise_vector(tuple(rng.normal(size=3))))
    rotation = cv2.Rodrigues(2 * np.arctan(angle / 2) * axis)[0]
    transform = rng.normal(size=(4, 4))
    expected = transform.copy()
    expected[:3, :3] = rotation @ transform[:3, :3]
    assert algebra.rotate_vector(tuple(transform[:3, 0]), tuple(angle * axis)) == pytest.approx(expected[:3, 0])
    algebra.rotate_in_place(transform, tuple(angle * axis))
    assert transform == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("size", [1, 3, 6])
@pytest.mark.parametrize("damping", [0, 0.5])
def test_the_inverse_of_normal_equations_agrees_with_numpy(size, damping):
    jacobian = np.random.default_rng(size).normal(size=(20, size + 1))
    system = (jacobian.T @ jacobian)[:size]
    assert algebra.invert_matrix(system, damping) == pytest.approx(
        np.linalg.inv(system[:, :size] + damping * np.eye(size))
    )
    assert invert_information(system) == pytest.approx(np.linalg.inv(system[:, :size]))  # compiled


@SEEDS
@pytest.mark.parametrize(
    "eigenvalues", [(1, 2, 3), (1, 1, 3), (1, 3, 3), (2, 2, 2), (0, 0, 1), (-3, -2, -1), (0, 0, 0)]
)
@pytest.mark.parametrize("scale", [1e-14, 1, 1e6])
def test_the_largest_eigenvalue_is_found_even_if_it_is_repeated(seed, eigenvalues, scale):
    rotation = cv2.Rodrigues(seed * np.random.default_rng(seed).normal(size=3))[0]
    matrix = scale * rotation @ np.diag(eigenvalues) @ rotation.T
    largest = algebra.compute_largest_eigenvalue(algebra.load_matrix(matrix))
    assert largest == pytest.approx(scale * max(eigenvalues), abs=1e-7 * scale)
