"""Linear algebra for kernels. Three-vectors and 3x3 matrices are tuples, which stay in registers.

Numba's own `@` and `np.linalg` need SciPy, which the node does not load.
"""

import math

import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]  # rows


@subroutine
def load_vector(values: Array) -> Vector:
    return values[0], values[1], values[2]


@subroutine
def store_vector(values: Array, vector: Vector) -> None:
    values[0], values[1], values[2] = vector


@subroutine
def load_matrix(m: Array) -> Matrix:
    """Return the top-left 3x3 block of `m`, such as the rotation of a transform."""
    return (m[0, 0], m[0, 1], m[0, 2]), (m[1, 0], m[1, 1], m[1, 2]), (m[2, 0], m[2, 1], m[2, 2])


@subroutine
def load_translation(transform: Array) -> Vector:
    return transform[0, 3], transform[1, 3], transform[2, 3]


@subroutine
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@subroutine
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@subroutine
def compute_norm(a: Vector) -> float:
    return math.sqrt(dot(a, a))


@subroutine
def scale_vector(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@subroutine
def normalise_vector(a: Vector) -> Vector:
    return scale_vector(a, 1 / compute_norm(a))


@subroutine
def add_scaled(a: Vector, b: Vector, factor: float) -> Vector:
    """Return `a + factor * b`."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@subroutine
def multiply_vector(matrix: Matrix, vector: Vector) -> Vector:
    return dot(matrix[0], vector), dot(matrix[1], vector), dot(matrix[2], vector)


@subroutine
def multiply_transposed(matrix: Matrix, vector: Vector) -> Vector:
    """Return the product of the transpose of `matrix` and `vector`."""
    return add_scaled(add_scaled(scale_vector(matrix[0], vector[0]), matrix[1], vector[1]), matrix[2], vector[2])


@subroutine
def rotate_vector(a: Vector, rotation_vector: Vector) -> Vector:
    """Return `a` rotated by a small `rotation_vector`, by Cayley's formula."""
    first_order = cross(rotation_vector, a)
    change = add_scaled(first_order, cross(rotation_vector, first_order), 0.5)
    return add_scaled(a, change, 4 / (4 + dot(rotation_vector, rotation_vector)))


@subroutine
def rotate_in_place(rotation: Array, rotation_vector: Vector) -> None:
    """Multiply the top-left 3x3 block of `rotation` from the left by a small rotation."""
    for k in range(3):
        column = rotation[0, k], rotation[1, k], rotation[2, k]
        rotation[0, k], rotation[1, k], rotation[2, k] = rotate_vector(column, rotation_vector)


@subroutine
def compute_trace(matrix: Array, start: int, stop: int) -> float:
    """Return the sum of the diagonal of `matrix` from index `start` to `stop`."""
    total = 0.0
    for k in range(start, stop):
        total += matrix[k, k]
    return total


@subroutine
def multiply_matrices(a: Array, b: Array) -> Array:
    product = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                product[i, j] += a[i, k] * b[k, j]
    return product


@subroutine
def invert_matrix(matrix: Array, damping: float) -> Array:
    """Return the inverse (P, P) of the first P columns of `matrix` (P, :), with `damping` added to the diagonal.

    Gauss-Jordan elimination without pivoting, which suits matrices with positive eigenvalues.
    """
    size = len(matrix)
    inverse = np.empty((size, size))
    for i in range(size):
        for j in range(size):
            inverse[i, j] = matrix[i, j] + damping * (i == j)
    for k in range(size):
        pivot = inverse[k, k]
        inverse[k, k] = 1.0
        for j in range(size):
            inverse[k, j] /= pivot
        for i in range(size):
            if i != k:
                factor = inverse[i, k]
                inverse[i, k] = 0.0
                for j in range(size):
                    inverse[i, j] -= factor * inverse[k, j]
    return inverse


@subroutine
def compute_largest_eigenvalue(matrix: Matrix) -> float:
    """Return the largest eigenvalue of the symmetric `matrix`, by the trigonometric solution of its cubic."""
    (a, b, c), (_, d, e), (_, _, f) = matrix
    mean = (a + d + f) / 3
    a, d, f = a - mean, d - mean, f - mean
    radius = math.sqrt((a * a + d * d + f * f + 2 * (b * b + c * c + e * e)) / 6) + 1e-100
    cosine = dot((a, b, c), cross((b, d, e), (c, e, f))) / (2 * radius**3)
    return mean + 2 * radius * math.cos(math.acos(max(-1.0, min(1.0, cosine))) / 3)
