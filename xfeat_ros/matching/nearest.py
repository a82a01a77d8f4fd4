"""Mutual nearest neighbours among unit descriptors."""

import numpy as np

from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.utils.arrays import Array, Double2D, Float1D, Float2D, Int1D
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.selection import sort_by_key
from xfeat_ros.utils.workers import Workers

MIN_SIMILARITY = 0.7  # Lower than the authors' 0.82: blur lowers it, and later steps check every match.
CELLS_PER_RADIUS = 3
GUIDED_ROWS_PER_TASK = 1024  # Fewer are not worth waking a thread for.
BLOCK_ROWS = 128  # The similarity matrix is computed in blocks that stay in the cache.

Pairs = tuple[Array, Array, Array]  # indices (M,) into two sets of features, and the cosines of their descriptors


def find_mutual_nearest(first: Array, second: Array, workers: Workers) -> Pairs:
    """Return the pairs of descriptors of `first` (N1, 64) and `second` (N2, 64) that are each other's nearest."""
    if not len(first) or not len(second):
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
    choices = np.empty(len(first), np.int64)
    row_maxima = np.empty(len(first), np.float32)

    def search_rows(rows: slice) -> Array:
        column_maxima = np.full(len(second), -np.inf, np.float32)
        for start in range(rows.start, rows.stop, BLOCK_ROWS):
            block = first[start : start + BLOCK_ROWS] @ second.T
            block.argmax(1, out=choices[start : start + BLOCK_ROWS])
            _update_maxima(block, choices[start:], row_maxima[start:], column_maxima)
        return column_maxima

    return _select_mutual(choices, row_maxima, np.array(workers.map_chunks(search_rows, len(first), BLOCK_ROWS)))


def find_mutual_nearest_around(
    first: Array, second: Array, predicted: Array, points: Array, radius_px: float, workers: Workers
) -> Pairs:
    """As `find_mutual_nearest`, among the `points` (N2, 2) within about `radius_px` of `predicted` (N1, 2)."""
    count = first.shape[0]
    choices = np.zeros(count, np.int64)
    row_maxima = np.zeros(count, np.float32)

    def search_rows(rows: slice) -> Array:
        return _search_around(first[rows], second, predicted[rows], points, radius_px, choices[rows], row_maxima[rows])

    return _select_mutual(choices, row_maxima, np.array(workers.map_chunks(search_rows, count, GUIDED_ROWS_PER_TASK)))


@kernel
def _select_mutual(choices: Int1D, row_maxima: Float1D, column_maxima: Float2D) -> Pairs:
    """Return the rows whose best cosine is also their column's best in every chunk of `column_maxima` (:, N2)."""
    winners = np.full(column_maxima.shape[1], -1)
    for i in range(len(choices)):
        is_mutual = row_maxima[i] > MIN_SIMILARITY
        for chunk in range(len(column_maxima)):
            is_mutual = is_mutual and row_maxima[i] >= column_maxima[chunk, choices[i]]
        if is_mutual:
            winners[choices[i]] = i if winners[choices[i]] == -1 else -2  # An exact tie has no winner.
    rows, columns = np.empty(len(choices), np.int64), np.empty(len(choices), np.int64)
    similarities = np.empty(len(choices), np.float32)
    count = 0
    for i in range(len(choices) if len(winners) else 0):
        rows[count], columns[count], similarities[count] = i, choices[i], row_maxima[i]
        count += winners[choices[i]] == i
    return rows[:count], columns[:count], similarities[:count]


@kernel
def _update_maxima(block: Float2D, choices: Int1D, row_maxima: Float1D, column_maxima: Float1D) -> None:
    for i in range(block.shape[0]):
        row_maxima[i] = block[i, choices[i]]
        for j in range(block.shape[1]):
            column_maxima[j] = block[i, j] if block[i, j] > column_maxima[j] else column_maxima[j]


@subroutine
def _sort_into_cells(points: Array, cells_per_px: float) -> tuple[int, int, Array, Array]:
    """Return a grid's column and row counts, the order of `points` (N, 2) by cell, and where each cell starts."""
    columns = rows = 1
    for j in range(len(points)):
        columns = max(columns, int(points[j, 0] * cells_per_px) + 1)
        rows = max(rows, int(points[j, 1] * cells_per_px) + 1)
    cells = np.empty(len(points), np.int64)
    for j in range(len(points)):
        cells[j] = max(0, int(points[j, 1] * cells_per_px)) * columns + max(0, int(points[j, 0] * cells_per_px))
    order, starts = sort_by_key(cells, rows * columns)
    return columns, rows, order, starts


@kernel
def _search_around(
    first: Float2D,
    second: Float2D,
    predicted: Double2D,
    points: Float2D,
    radius_px: float,
    choices: Int1D,
    row_maxima: Float1D,
) -> Array:
    """Fill each row's best column and its cosine, and return each column's best cosine (N2,)."""
    cells_per_px = CELLS_PER_RADIUS / radius_px
    columns, rows, order, starts = _sort_into_cells(points, cells_per_px)
    column_maxima = np.zeros(len(second), np.float32)
    for i in range(len(first)):
        x, y = predicted[i, 0] * cells_per_px, predicted[i, 1] * cells_per_px
        if not (-1 < x < columns + 1 and -1 < y < rows + 1):
            continue
        left, right = max(0, round(x) - CELLS_PER_RADIUS), min(columns, round(x) + CELLS_PER_RADIUS)
        best, choice = np.float32(0), np.uint64(0)
        for row in range(max(0, round(y) - CELLS_PER_RADIUS), min(rows, round(y) + CELLS_PER_RADIUS)):
            for rank in range(np.uint64(starts[row * columns + left]), np.uint64(starts[row * columns + right])):
                j, cosine = np.uint64(order[rank]), np.float32(0)
                for k in range(DESCRIPTOR_SIZE):
                    cosine += first[i, k] * second[j, k]
                column_maxima[j] = max(column_maxima[j], cosine)
                best, choice = (cosine, j) if cosine > best else (best, choice)
        choices[i], row_maxima[i] = choice, best
    return column_maxima
