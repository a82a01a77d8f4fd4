"""Reads keypoints' depths from a depth image that is registered to the camera."""

import math

import numpy as np

from xfeat_ros.depth.measurements import DepthMeasurements, create_empty_measurements
from xfeat_ros.features.frame import Extraction
from xfeat_ros.geometry.camera import ASPECT_TOLERANCE
from xfeat_ros.utils.arrays import Array, Float2D
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import MAX_SIDE_PX, get_image_size, rescale_points
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.workers import Workers

# Depth cameras triangulate, so their noise is uniform in inverse depth: 3 mm at one metre. Bias is proportional.
SIGMA_PER_M = 0.003
BIAS_FRACTION = 0.005
# Keypoints lie on edges, where registration is off by a few pixels: the range of depths around them counts as noise.
EDGE_RADIUS = 0.005  # of the image's width
RANGE_FRACTION = 0.3
MIN_DEPTH_M = 0.01
EMPTY_CHECK_STEP_PX = 16


class DepthImage:
    is_cheap = True

    def __init__(self, depth: Array, size: tuple[int, int]) -> None:
        """`depth` is in metres along the optical axis, and covers the same view as an image of `size`."""
        if not isinstance(depth, np.ndarray) or depth.ndim < 2 or depth.shape[2:] not in ((), (1,)) or not depth.size:
            actual = getattr(depth, "shape", type(depth).__name__)
            raise InputError(f"depth must be an array of (height, width), not {actual}")
        if depth.dtype.kind != "f":
            raise InputError(f"depth must hold metres as floats, not {depth.dtype}: multiply it by its unit")
        width, height = get_image_size(depth)
        if max(width, height) > MAX_SIDE_PX:
            raise InputError(f"the depth image is {width}x{height}; each side may be up to {MAX_SIDE_PX} pixels")
        if abs(width * size[1] / (height * size[0]) - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"the depth image is {width}x{height} and the image {size[0]}x{size[1]}, which is another aspect "
                "ratio: depth must be registered to the image"
            )
        self._depth = depth.reshape(height, width)
        if not (depth.dtype == np.float32 and depth.flags.carray):
            with np.errstate(over="ignore"):  # A value beyond float32 becomes infinite, and so a hole.
                self._depth = np.array(self._depth, np.float32, order="C")
        self.is_empty = _is_empty(self._depth)

    def measure_depths(self, frame: Extraction, rays: Array, offset_px: float, workers: Workers) -> DepthMeasurements:
        measurements = create_empty_measurements(rays)
        points = rescale_points(frame.features.keypoints, frame.image.size, get_image_size(self._depth))
        _sample_depths(self._depth, points, measurements)
        return measurements


@subroutine
def _read_inverse_depth(depth: Array, row: int, column: int) -> float:
    """Return the inverse of the nearest pixel of `depth`, or zero for a hole."""
    value = depth[min(max(row, 0), depth.shape[0] - 1), min(max(column, 0), depth.shape[1] - 1)]
    return float(np.float32(1) / value) if value > MIN_DEPTH_M else 0.0


@kernel
def _is_empty(depth: Float2D) -> bool:
    for row in range(0, depth.shape[0], EMPTY_CHECK_STEP_PX):
        for column in range(0, depth.shape[1], EMPTY_CHECK_STEP_PX):
            if _read_inverse_depth(depth, row, column) > 0:
                return False
    return True


@kernel
def _sample_depths(depth: Float2D, points: Float2D, measurements: DepthMeasurements) -> None:
    """Fill the inverse depths of `measurements` by bilinear interpolation at `points` (N, 2), and their sigmas."""
    rays, inverse_depths, sigmas, _, _ = measurements
    radius = max(1, round(EDGE_RADIUS * depth.shape[1]))
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        left, top = math.floor(x), math.floor(y)
        total = total_weight = 0.0
        for row in range(top, top + 2):
            for column in range(left, left + 2):
                value = _read_inverse_depth(depth, row, column)
                weight = (1 - abs(column - x)) * (1 - abs(row - y)) * (value > 0)
                total += weight * value
                total_weight += weight
        if not (total_weight > 0 and rays[i, 2] > 0):
            continue
        minimum = maximum = mean = total / total_weight
        for row in range(-1, 2):
            for column in range(-1, 2):
                value = _read_inverse_depth(depth, top + radius * row, left + radius * column)
                minimum, maximum = min(minimum, value if value > 0 else minimum), max(maximum, value)
        variance = (SIGMA_PER_M + BIAS_FRACTION * mean) ** 2 + (RANGE_FRACTION * (maximum - minimum)) ** 2
        inverse_depths[i], sigmas[i] = mean * rays[i, 2], math.sqrt(variance) * rays[i, 2]
