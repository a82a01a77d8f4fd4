"""Interpolates the network's maps of 8x8 cells at arbitrary points of its input."""

import math

import numpy as np

from xfeat_ros.utils.arrays import Array, Float1D, Float2D, Float3D
from xfeat_ros.utils.jit import kernel, subroutine


@subroutine
def _locate_cell(pixel: float, cell_count: int) -> tuple[int, float]:
    """Return (cell index, fractional offset) of the coordinate `pixel`, in the XFeat authors' sampling convention."""
    position = pixel * cell_count / (8 * cell_count - 1) - 0.5
    cell = math.floor(position)
    return cell, position - cell


@kernel
def sample_bilinear(values: Float2D, points: Float2D) -> Float1D:
    """Return the map `values` (h, w) at `points` (N, 2), with zeros beyond its border."""
    rows, columns = values.shape
    padded, samples = np.zeros((rows + 2, columns + 2), np.float32), np.empty(len(points), np.float32)
    for row in range(rows):
        for column in range(columns):
            padded[row + 1, column + 1] = values[row, column]
    for i in range(len(points)):
        (left, fx), (top, fy) = _locate_cell(points[i, 0], columns), _locate_cell(points[i, 1], rows)
        x, y, one = np.uint64(left + 1), np.uint64(top + 1), np.uint64(1)
        upper = padded[y, x] + fx * (padded[y, x + one] - padded[y, x])
        lower = padded[y + one, x] + fx * (padded[y + one, x + one] - padded[y + one, x])
        samples[i] = upper + fy * (lower - upper)
    return samples


@subroutine
def _compute_cubic_weight(distance: float) -> float:
    """Return Keys' cubic interpolation kernel at `distance`, with a = -0.75 as in PyTorch."""
    d = abs(distance)
    return (1.25 * d - 2.25) * d * d + 1 if d <= 1 else ((-0.75 * d + 3.75) * d - 6) * d + 3


@subroutine
def compute_inverse_norm(vector: Array) -> float:
    square_sum = np.float32(1e-24)
    for k in range(len(vector)):
        square_sum += vector[k] * vector[k]
    return 1 / math.sqrt(square_sum)


@subroutine
def normalise_rows(vectors: Array) -> None:
    """Scale each of `vectors` (N, C) to unit length, in place."""
    for i in range(len(vectors)):
        factor = np.float32(compute_inverse_norm(vectors[i]))
        for k in range(vectors.shape[1]):
            vectors[i, k] *= factor


@kernel
def sample_descriptors(descriptors: Float3D, points: Float2D) -> Float2D:
    """Return unit descriptors (N, 64) at `points` (N, 2), by bicubic interpolation of `descriptors` (h, w, 64)."""
    rows, columns, channel_count = descriptors.shape
    inverse_norms = np.empty((rows, columns), np.float32)
    for row in range(rows):
        for column in range(columns):
            inverse_norms[row, column] = compute_inverse_norm(descriptors[row, column])
    sampled = np.zeros((len(points), channel_count), np.float32)
    for i in range(len(points)):
        (left, fx), (top, fy) = _locate_cell(points[i, 0], columns), _locate_cell(points[i, 1], rows)
        for row in range(max(0, top - 1), min(rows, top + 3)):
            for column in range(max(0, left - 1), min(columns, left + 3)):
                weight = np.float32(
                    _compute_cubic_weight(row - top - fy)
                    * _compute_cubic_weight(column - left - fx)
                    * inverse_norms[row, column]
                )
                for k in range(channel_count):
                    sampled[i, k] += weight * descriptors[row, column, k]
    normalise_rows(sampled)
    return sampled
