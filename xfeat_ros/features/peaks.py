"""Finds and scores keypoint candidates in a network's map of keypoint probabilities."""

import numpy as np

from xfeat_ros.features.corners import STRIDE_PX
from xfeat_ros.features.sampling import sample_bilinear
from xfeat_ros.utils.arrays import Array, Float1D, Float2D
from xfeat_ros.utils.jit import kernel, subroutine

MIN_PROBABILITY = np.float32(0.05)  # The XFeat authors' detection threshold.
PEAK_RADIUS_PX = 2
# A point on an edge is constrained in one direction only, so it scores less than a corner, and keeps clear of corners.
EDGE_SCORE_FACTOR = 0.5
EDGE_CLEARANCE_PX = 4
CELL_SIZE = 8 // STRIDE_PX  # in samples of the corner head's map
RIDGE_INDEX_MASK = 2 * CELL_SIZE - 1  # Even indices are in a cell's middle column, and odd ones in its middle row.
FLAGS_PER_WORD = 8  # Flags are scanned as 64-bit words, most of which are zero.


def find_peaks(probabilities: Array, reliability: Array) -> tuple[Array, Array]:
    """Return the local maxima (N, 2) of XFeat's `probabilities`, and their products (N,) with `reliability`."""
    points, strengths = _find_window_maxima(probabilities)
    return points, strengths * sample_bilinear(reliability, points)


def score_corner_candidates(points: Array, strengths: Array, reliability: Array) -> Array:
    """Return the scores (N,) of the outputs of `find_corner_candidates`.

    The reliability of tiny and small varies less over an image than XFeat's does, so it is squared.
    """
    scores: Array = strengths * sample_bilinear(reliability * reliability, points)
    return scores


@kernel
def _find_window_maxima(values: Float2D) -> tuple[Float2D, Float1D]:
    """Return the points (N, 2) at which `values` has its maximum within `PEAK_RADIUS_PX`, and the values (N,) there."""
    rows, columns = values.shape
    maxima, count = _find_local_maxima(values), 0
    points, strengths = np.empty((len(maxima), 2), np.float32), np.empty(len(maxima), np.float32)
    for i in range(len(maxima)):
        x, y = maxima[i, 0], maxima[i, 1]
        maximum = values[y, x]
        for v in range(-PEAK_RADIUS_PX, PEAK_RADIUS_PX + 1):
            for u in range(-PEAK_RADIUS_PX, PEAK_RADIUS_PX + 1):
                maximum = max(maximum, values[min(max(y + v, 0), rows - 1), min(max(x + u, 0), columns - 1)])
        points[count, 0], points[count, 1], strengths[count] = x, y, maximum
        count += maximum == values[y, x]
    return points[:count], strengths[:count]


@subroutine
def _find_local_maxima(values: Array) -> Array:
    """Return the columns and rows (N, 2) of the 3x3 maxima, excluding the outermost samples of `values`."""
    rows, columns = values.shape
    maxima, count = np.empty((rows * columns // 2, 2), np.int32), 0  # Adjacent samples cannot both be maxima.
    words = np.zeros(columns // FLAGS_PER_WORD + 1, np.uint64)
    flags, nonzero_words = words.view(np.uint8), np.empty(len(words), np.int64)
    for y in range(1, rows - 1):
        above, row, below = values[y - 1], values[y], values[y + 1]
        for k in range(columns - 2):  # The 3x3 test has no branch, so that it uses SIMD.
            value = row[k + 1]
            in_row = (value > MIN_PROBABILITY) & (value > row[k]) & (value >= row[k + 2])
            over_above = (value >= above[k]) & (value > above[k + 1]) & (value >= above[k + 2])
            flags[k] = in_row & over_above & (value >= below[k]) & (value >= below[k + 1]) & (value >= below[k + 2])
        word_count = 0
        for word in range(len(words)):
            nonzero_words[np.uint64(word_count)] = word
            word_count += words[word] != 0
        row_start = count
        for i in range(word_count):
            first = FLAGS_PER_WORD * nonzero_words[i]
            for k in range(FLAGS_PER_WORD):
                maxima[np.uint64(count), 0] = first + k + 1
                count += flags[np.uint64(first + k)]
        for i in range(row_start, count):
            maxima[np.uint64(i), 1] = y
    return maxima[:count]


@subroutine
def _encode_ridge(before: float, middle: float, after: float, is_free: int, index: int) -> np.int32:
    """Return a key that grows with `middle`, and holds the sample's `index` within its cell in its lowest bits.

    It is 0 unless `middle` is free and exceeds its two neighbours. The highest key thus locates a cell's best ridge.
    """
    key = (np.float32(middle).view(np.int32) | RIDGE_INDEX_MASK) - index
    return np.int32(key if (is_free != 0) & (middle > MIN_PROBABILITY) & (middle > before) & (middle >= after) else 0)


@subroutine
def _find_ridge_points(values: Array, peaks: Array) -> Array:
    """Return (N, 2) where the highest ridge crosses the middle row or column of each cell, away from all `peaks`."""
    rows, columns = values.shape
    clearance, middle = EDGE_CLEARANCE_PX // STRIDE_PX, CELL_SIZE // 2
    is_free = np.ones((rows + 2 * clearance, columns + 2 * clearance), np.uint8)  # padded by `clearance`
    for i in range(len(peaks)):
        left, top = peaks[i, 0], peaks[i, 1]
        for v in range(2 * clearance + 1):
            for u in range(2 * clearance + 1):
                is_free[np.uint64(top + v), np.uint64(left) + np.uint64(u)] = 0
    points, count = np.empty((values.size // CELL_SIZE**2, 2), np.int32), 0
    column_keys, row_keys = np.empty(columns, np.int32), np.empty(columns, np.int32)
    for top in range(CELL_SIZE, rows - CELL_SIZE, CELL_SIZE):
        band, free_band = values[top - 1 :], is_free[top + clearance :]
        for x in range(columns):
            key = np.int32(0)
            for v in range(CELL_SIZE):
                free = free_band[v, x + clearance]
                key = max(key, _encode_ridge(band[v, x], band[v + 1, x], band[v + 2, x], free, 2 * v))
            column_keys[x] = key
        row, free_row = values[top + middle], free_band[middle]
        for x in range(columns - 2):
            index = 2 * ((x + 1) % CELL_SIZE) + 1
            row_keys[x + 1] = _encode_ridge(row[x], row[x + 1], row[x + 2], free_row[x + 1 + clearance], index)
        for left in range(CELL_SIZE, columns - CELL_SIZE, CELL_SIZE):
            key = column_keys[np.uint64(left + middle)]
            for u in range(CELL_SIZE):
                key = max(key, row_keys[np.uint64(left + u)])
            step, is_in_row = divmod(~key & RIDGE_INDEX_MASK, 2)
            points[np.uint64(count), 0] = left + (step if is_in_row else middle)
            points[np.uint64(count), 1] = top + (middle if is_in_row else step)
            count += key > 0
    return points[:count]


@subroutine
def _compute_vertex_offset(before: float, middle: float, after: float) -> float:
    """Return the offset of a parabola's vertex from the middle of its three samples; 0 unless that is the highest."""
    offset = np.float32(0.5) * (after - before) / (middle - before + middle - after)
    return float(offset) if (before < middle) & (middle >= after) else 0.0


@kernel
def find_corner_candidates(probabilities: Float2D) -> tuple[Float2D, Float1D]:
    """Return sub-pixel points (N, 2) in the network's full-size input, and their strengths (N,).

    They are the peaks of the corner head's `probabilities`, followed by one point for each cell that an edge crosses.
    """
    peaks = _find_local_maxima(probabilities)
    edges = _find_ridge_points(probabilities, peaks)
    count = len(peaks) + len(edges)
    points, strengths = np.empty((count, 2), np.float32), np.empty(count, np.float32)
    for i in range(count):
        samples, index = (peaks, i) if i < len(peaks) else (edges, i - len(peaks))
        x, y = samples[index, 0], samples[index, 1]
        value = probabilities[y, x]
        offset_x = _compute_vertex_offset(probabilities[y, x - 1], value, probabilities[y, x + 1])
        offset_y = _compute_vertex_offset(probabilities[y - 1, x], value, probabilities[y + 1, x])
        points[i, 0], points[i, 1] = (x + 0.5 + offset_x) * STRIDE_PX - 0.5, (y + 0.5 + offset_y) * STRIDE_PX - 0.5
        strengths[i] = value if i < len(peaks) else EDGE_SCORE_FACTOR * value
    return points, strengths
