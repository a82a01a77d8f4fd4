"""Finds patches of the left view along the rows of the right one, by normalised cross-correlation."""

import numpy as np

from xfeat_ros.utils.arrays import Array, Float2D
from xfeat_ros.utils.jit import kernel, subroutine

PATCH_RADIUS_PX = 4  # of the square patch that is searched for
PATCH_SIDE_PX = 2 * PATCH_RADIUS_PX + 1
MAX_DISPARITY = 0.3  # of the image's width
MIN_DISPARITY_PX = -4  # A rig that has drifted puts far points beyond infinity.
MIN_CORRELATION = 0.75
MAX_AMBIGUITY = 0.6  # The best peak's distance from perfect correlation, over that of any other peak.
MIN_RELEVANT_CORRELATION = 1 - (1 - MIN_CORRELATION) / MAX_AMBIGUITY  # A lower peak cannot make a match ambiguous.
LANE_COUNT = 8  # Loops of a multiple of this length have no scalar remainder.


@subroutine
def _sum_columns(image: Array, top: int, left: int, sums: Array, square_sums: Array) -> None:
    """Fill the sums, and the sums of squares, of the columns of a patch's height, from (`left`, `top`) rightwards."""
    for k in range(len(sums)):
        total = square_total = np.float32(0)
        for row in range(PATCH_SIDE_PX):
            value = image[np.uint64(top + row), np.uint64(left + k)]
            total += value
            square_total += value * value
        sums[k], square_sums[k] = total, square_total


@subroutine
def _add_row_products(line: Array, weights: Array, products: Array) -> None:
    """Add the correlation of `line` with the nine `weights` to `products`."""
    a, b, c, d, e = weights[0], weights[1], weights[2], weights[3], weights[4]
    f, g, h, i = weights[5], weights[6], weights[7], weights[8]
    for k in range(len(products)):
        first = a * line[k] + b * line[k + 1] + c * line[k + 2] + d * line[k + 3] + e * line[k + 4]
        products[k] += first + f * line[k + 5] + g * line[k + 6] + h * line[k + 7] + i * line[k + 8]


@subroutine
def _find_unique_peak(scores: Array) -> int:
    """Return the index of the highest of `scores`, or -1 if it is low, ambiguous or at either end."""
    best_index, best, second_best = -1, np.float32(-1), np.float32(-1)
    for k in range(1, len(scores) - 1):
        score = scores[np.uint64(k)]
        if score > MIN_RELEVANT_CORRELATION and scores[np.uint64(k - 1)] <= score >= scores[np.uint64(k + 1)]:
            second_best = max(second_best, min(best, score))
            best_index, best = (k, score) if score > best else (best_index, best)
    is_valid = best > max(MIN_CORRELATION, scores[0], scores[-1]) and 1 - best < MAX_AMBIGUITY * (1 - second_best)
    return best_index if is_valid else -1


@kernel
def search_rows(
    left: Float2D, right: Float2D, anchors: Float2D, matches: Float2D, min_disparity_px: int, max_disparity_px: int
) -> None:
    """Move each of `matches` (N, 2) along its row to the unique match of its anchor's patch, or set its x to NaN."""
    height, width = left.shape
    side = PATCH_SIDE_PX
    buffers, patch = np.empty((4, width), np.float32), np.empty((side, side), np.float32)
    sums, square_sums, products, scores = buffers[0], buffers[1], buffers[2], buffers[3]
    for i in range(len(anchors)):
        x, y = round(anchors[i, 0]) - PATCH_RADIUS_PX, round(anchors[i, 1]) - PATCH_RADIUS_PX
        right_y = round(matches[i, 1]) - PATCH_RADIUS_PX
        matches[i, 0] = np.nan
        first = max(0, x - max_disparity_px)
        count = min(width - side, x - min_disparity_px) - first + 1
        if not (0 <= x <= width - side and min(y, right_y) >= 0 and max(y, right_y) <= height - side and count > 2):
            continue
        mean, energy = np.float32(0), np.float32(1e-9)
        for row in range(side):
            for column in range(side):
                patch[row, column] = left[np.uint64(y + row), np.uint64(x + column)]
                mean += patch[row, column] / np.float32(side**2)
        for row in range(side):
            for column in range(side):
                patch[row, column] -= mean
                energy += patch[row, column] ** 2
        length = min(-(-count // LANE_COUNT) * LANE_COUNT, width - side + 1 - first)
        _sum_columns(right, right_y, first, sums[: length + side - 1], square_sums)
        for k in range(length):
            products[k] = 0
        for row in range(side):
            _add_row_products(right[right_y + row, first:], patch[row], products[:length])
        for k in range(length):
            total, square_total = np.float32(0), np.float32(1e-5)
            for column in range(PATCH_SIDE_PX):
                total, square_total = total + sums[k + column], square_total + square_sums[k + column]
            scores[k] = products[k] / np.sqrt(abs(square_total - total * total / np.float32(side**2)) * energy)
        best = _find_unique_peak(scores[:count])
        if best >= 0:
            matches[i, 0] = anchors[i, 0] + first + best - x
