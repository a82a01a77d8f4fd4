"""Selects points uniformly over an image, by ranking them within tiles."""

import math

import numpy as np

from xfeat_ros.utils.arrays import Array, Float1D, Float2D, Int1D
from xfeat_ros.utils.jit import kernel, subroutine

TILE_COUNT = 48
RADIX_BITS = 11  # Three digits cover a float32.


@subroutine
def rank_within_tiles(points: Array) -> Array:
    """Return the 1-based rank (N,) of each of `points` (N, 2) within its tile, in input order.

    The points' bounding box is divided into at most `TILE_COUNT` near-square tiles. A point that is not finite, such as
    a ray outside the lens model, has the rank N.
    """
    ranks = np.empty(len(points), np.int64)
    left, top, right, bottom = math.inf, math.inf, -math.inf, -math.inf
    for i in range(len(points)):
        x, y = np.float64(points[i, 0]), np.float64(points[i, 1])
        ranks[i] = 0 if abs(x) + abs(y) < math.inf else len(points)
        if ranks[i] == 0:
            left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
    if left > right:
        return ranks
    width, height = (right - left) * 1.001 + 1e-9, (bottom - top) * 1.001 + 1e-9
    columns = max(1, round(min(TILE_COUNT, math.sqrt(TILE_COUNT * width / height))))
    rows = TILE_COUNT // columns
    counts = np.zeros(TILE_COUNT, np.int64)
    for i in range(len(points)):
        if ranks[i] == 0:
            tile = int((points[i, 1] - top) / height * rows) * columns + int((points[i, 0] - left) / width * columns)
            counts[tile] += 1
            ranks[i] = counts[tile]
    return ranks


def select_uniformly(points: Array, scores: Array, count: int) -> Array:
    """Return the indices of `count` of `points` (N, 2), by descending score.

    Each of `scores` (N,) is divided by its rank within its tile, so that no tile takes all the points.
    """
    return _select_by_tile_rank(np.array(points, np.float32, order="C"), np.array(scores, np.float32), count)


@kernel
def _select_by_tile_rank(points: Float2D, scores: Float1D, count: int) -> Int1D:
    """Return the indices of the `count` points with the highest score over tile rank, by descending score."""
    best_first = _argsort_descending(scores)
    if not 0 < count < len(scores):
        return best_first[:count]
    sorted_points, weights = np.empty((len(points), 2), np.float32), np.empty(len(points), np.float32)
    for i, index in enumerate(best_first):
        sorted_points[i, 0], sorted_points[i, 1] = points[index, 0], points[index, 1]
    ranks = rank_within_tiles(sorted_points)
    for i, index in enumerate(best_first):
        weights[i] = scores[index] / np.float32(ranks[i])
    is_selected, selected_count = np.zeros(len(points), np.int64), 0
    for i in _argsort_descending(weights)[:count]:
        is_selected[i] = 1
    for i, index in enumerate(best_first):
        best_first[selected_count] = index
        selected_count += is_selected[i]
    return best_first[:count]


@subroutine
def _argsort_descending(values: Float1D) -> Int1D:
    """Return the indices of `values` (N,) from the highest to the lowest, by a stable radix sort of their bits."""
    digit_mask = (1 << RADIX_BITS) - 1
    entries, sorted_entries = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    for i in range(len(values)):
        bits = np.int64(np.float32(values[i]).view(np.uint32))
        entries[i] = (i << 32) | (bits if bits >> 31 else bits ^ 0x7FFFFFFF)  # the index, above an ascending key
    for shift in range(0, 32, RADIX_BITS):
        offsets, offset = np.zeros(digit_mask + 1, np.int64), 0
        for entry in entries:
            offsets[((entry & 0xFFFFFFFF) >> shift) & digit_mask] += 1
        for digit in range(len(offsets)):
            offsets[digit], offset = offset, offset + offsets[digit]
        for entry in entries:
            entry_digit = ((entry & 0xFFFFFFFF) >> shift) & digit_mask
            sorted_entries[np.uint64(offsets[entry_digit])] = entry
            offsets[entry_digit] += 1
        entries, sorted_entries = sorted_entries, entries
    for i in range(len(entries)):
        entries[i] >>= 32
    return entries
