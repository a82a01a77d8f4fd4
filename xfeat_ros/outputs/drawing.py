"""Draws feature matches on images."""

import cv2
import numpy as np

from xfeat_ros.matching.matches import Matches
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.contrast import to_8_bits
from xfeat_ros.utils.images import get_image_size, rescale_points

MAX_CANVAS_SIDE_PX = 1280
MAX_LINES = 60
INLIER_BGR = (80, 230, 80)
OUTLIER_BGR = (70, 70, 240)
LINE_BGR = (60, 220, 240)
SUBPIXEL_BITS = 3


def draw_tracks(image: Array, points: Array, keyframe_points: Array, inliers: Array, caption: str) -> Array:
    """Return `image` as greyscale BGR with `caption`, and with the matches drawn on it.

    Each inlier gets a green line from `points` (M, 2) to `keyframe_points` (M, 2), and each outlier a red dot.
    `inliers` is a mask (M,).
    """
    canvas = _make_background(image)
    current_pixels, keyframe_pixels = (_to_fixed_point(pixels, image, canvas) for pixels in (points, keyframe_points))
    for mask, starts, colour, width in (
        (~inliers, current_pixels, OUTLIER_BGR, 3),
        (inliers, keyframe_pixels, INLIER_BGR, 1),
        (inliers, current_pixels, INLIER_BGR, 3),
    ):
        lines = list(np.stack([starts[mask], current_pixels[mask]], axis=1))
        cv2.polylines(canvas, lines, False, colour, width, cv2.LINE_8, SUBPIXEL_BITS)
    return _draw_caption(canvas, caption)


def draw_pair(first_image: Array, second_image: Array, matches: Matches, inliers: Array, caption: str) -> Array:
    """Return both images side by side as BGR, with a dot per match and lines for a subset of `inliers` (M,)."""
    left = _make_background(first_image)
    right = _make_background(second_image)
    canvas = np.zeros((max(len(left), len(right)), left.shape[1] + right.shape[1], 3), np.uint8)
    canvas[: len(left), : left.shape[1]] = left
    canvas[: len(right), left.shape[1] :] = right
    starts = _to_fixed_point(matches.keyframe_points, first_image, left)
    ends = _to_fixed_point(matches.points, second_image, right)
    ends[:, 0] += left.shape[1] << SUBPIXEL_BITS
    lines = np.stack([starts, ends], axis=1)[inliers]
    cv2.polylines(canvas, list(lines[:: 1 + len(lines) // MAX_LINES]), False, LINE_BGR, 1, cv2.LINE_AA, SUBPIXEL_BITS)
    for mask, colour in ((~inliers, OUTLIER_BGR), (inliers, INLIER_BGR)):
        dots = np.r_[starts[mask], ends[mask]]
        cv2.polylines(canvas, list(np.stack([dots, dots], axis=1)), False, colour, 3, cv2.LINE_8, SUBPIXEL_BITS)
    return _draw_caption(canvas, caption)


def draw_result(image: Array, result: TrackResult) -> Array:
    caption = f"frame {result.frame_index}  {result.state.name}  {result.num_inliers} inliers"
    return draw_tracks(image, result.matches.points, result.matches.keyframe_points, result.inliers, caption)


def _make_background(image: Array) -> Array:
    """Return `image` as 8-bit greyscale BGR, downscaled to at most `MAX_CANVAS_SIDE_PX` per side."""
    width, height = get_image_size(image)
    longest_side = max(width, height, MAX_CANVAS_SIDE_PX)
    output_size = (
        max(1, width * MAX_CANVAS_SIDE_PX // longest_side),
        max(1, height * MAX_CANVAS_SIDE_PX // longest_side),
    )
    grey = cv2.resize(image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), output_size)
    return cv2.cvtColor(to_8_bits(grey), cv2.COLOR_GRAY2BGR)


def _to_fixed_point(points: Array, image: Array, background: Array) -> Array:
    """Return `points` (N, 2) of `image` in the pixels of `background`, as OpenCV's int32 fixed-point coordinates."""
    fixed_points: Array = np.rint(
        rescale_points(points, get_image_size(image), get_image_size(background)) * (1 << SUBPIXEL_BITS)
    ).astype(np.int32)
    return fixed_points


def _draw_caption(canvas: Array, caption: str) -> Array:
    canvas[:26] //= 3
    cv2.putText(canvas, caption, (8, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
    return canvas
