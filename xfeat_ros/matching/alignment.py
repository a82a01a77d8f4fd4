"""Sub-pixel refinement: inverse-compositional Lucas-Kanade on warped patches, invariant to gain and offset.

The descriptors give the right correspondence, but keypoints vary by a pixel or two between frames. The keyframe's point
stays fixed; the current one moves to where the keyframe's patch fits best.
"""

import math

import numpy as np

from xfeat_ros.utils.arrays import Array, Byte1D, Float2D, Float3D
from xfeat_ros.utils.jit import kernel, subroutine

SIDE_PX = 10
AREA = SIDE_PX * SIDE_PX
MAX_STEPS = 10
CONVERGED_PX = 0.03
MAX_SHIFT_PX = 6.0
PRIOR_SIGMA_PX = 2.0
MIN_CORRELATION = 0.85

# The noise model, fitted to epipolar residuals of indoor, outdoor and rendered clips alike.
KEYPOINT_SIGMA_PX = 3.5  # A match that could not be aligned: often a neighbouring keypoint, or one on an edge.
FLOOR_SIGMA_PX = 0.09  # The lower bound, from interpolation and from surfaces that are not flat.
CORRELATED_PIXELS = 12.0  # After smoothing, this many pixels share one residual.
NOISE_INFORMATION = 2.5  # Per square pixel: the information that the gradients of noise alone would give.
# The aliasing of a straight edge gives this fraction of its information along it, and does not move with the scene.
ALIASING_FRACTION = 0.03

# The quality of an alignment. The limits are on the trace of its covariance, in variances of a raw keypoint.
UNALIGNED, EDGE, CORNER = range(3)
MAX_EDGE_TRACE = 1.9
MAX_CORNER_TRACE = 0.1

# Patches are flat arrays with a margin around each row, so that one long loop, which uses SIMD, covers a whole patch.
STRIDE = SIDE_PX + 2
SAMPLE_COUNT = STRIDE * STRIDE
SPAN = 128
PADDED = SPAN + 2 * STRIDE + 2
INSIDE = np.array([max(divmod(k, STRIDE)) < SIDE_PX for k in range(SPAN)], np.float32)
GRID_Y, GRID_X = (np.mgrid[:STRIDE, :STRIDE].reshape(2, -1) - (STRIDE - 1) / 2).astype(np.float32)


@subroutine
def _locate_samples(
    size: tuple[int, int], x: float, y: float, warp: tuple[float, ...], pixel_indices: Array, fractions: Array
) -> bool:
    """Fill the flat `pixel_indices` and the `fractions` (2, :) of a patch around (x, y), with a border of one pixel.

    Return False if it would leave an image of `size`.
    """
    (height, width), (a, b, c, d) = size, warp
    radius_x, radius_y = (STRIDE - 1) / 2 * (abs(a) + abs(b)) + 0.01, (STRIDE - 1) / 2 * (abs(c) + abs(d)) + 0.01
    if not (radius_x < x < width - 1 - radius_x and radius_y < y < height - 1 - radius_y):
        return False
    for k in range(SAMPLE_COUNT):
        u, v = x + a * GRID_X[k] + b * GRID_Y[k], y + c * GRID_X[k] + d * GRID_Y[k]
        left, top = np.floor(u), np.floor(v)
        pixel_indices[k] = np.int32(top) * np.int32(width) + np.int32(left)
        fractions[0, k], fractions[1, k] = u - left, v - top
    return True


@subroutine
def _read_samples(pixels: Array, width: int, pixel_indices: Array, fractions: Array, patch: Array) -> None:
    """Fill `patch` by bilinear interpolation in the flat image `pixels`."""
    right, below = np.uint32(1), np.uint32(width)  # Unsigned, to avoid checks for negative indices.
    for k in range(SAMPLE_COUNT):
        index, fx = pixel_indices[k], fractions[0, k]
        upper = pixels[index] + fx * (pixels[index + right] - pixels[index])
        lower = pixels[index + below] + fx * (pixels[index + below + right] - pixels[index + below])
        patch[k] = upper + fractions[1, k] * (lower - upper)


@subroutine
def _read_block(pixels: Array, width: int, left: int, top: int, block: Array) -> None:
    """Fill `block` with the 11x11 pixels from (`left`, `top`) of the flat image `pixels`."""
    for row in range(SIDE_PX + 1):
        for column in range(3):  # Four loads that precede their stores become one SIMD copy.
            k = row * STRIDE + min(4 * column, SIDE_PX - 3)
            i = np.uint32((top + row) * width + left + k - row * STRIDE)
            values = pixels[i], pixels[i + np.uint64(1)], pixels[i + np.uint64(2)], pixels[i + np.uint64(3)]
            block[k], block[k + 1], block[k + 2], block[k + 3] = values


@subroutine
def _linearise_template(
    patch: Array, template: Array, gradient_x: Array, gradient_y: Array
) -> tuple[float, float, float, float]:
    """Fill `template` and its gradients from `patch`, orthogonal to changes of gain and offset.

    Return the template's energy, and the gradients' products xx, xy and yy.
    """
    half, mean, mean_x, mean_y = np.float32(0.5), np.float32(0), np.float32(0), np.float32(0)
    for k in range(SPAN):
        template[k] = INSIDE[k] * patch[k + STRIDE + 1]
        gradient_x[k] = INSIDE[k] * half * (patch[k + STRIDE + 2] - patch[k + STRIDE])
        gradient_y[k] = INSIDE[k] * half * (patch[k + 2 * STRIDE + 1] - patch[k + 1])
        mean, mean_x, mean_y = mean + template[k], mean_x + gradient_x[k], mean_y + gradient_y[k]
    energy = gain_x = gain_y = xx = xy = yy = np.float32(0)
    for k in range(SPAN):
        template[k] -= INSIDE[k] * mean / np.float32(AREA)
        energy, gain_x = energy + template[k] * template[k], gain_x + template[k] * gradient_x[k]
        gain_y += template[k] * gradient_y[k]
    for k in range(SPAN):
        x = gradient_x[k] - INSIDE[k] * mean_x / np.float32(AREA) - gain_x / energy * template[k]
        y = gradient_y[k] - INSIDE[k] * mean_y / np.float32(AREA) - gain_y / energy * template[k]
        gradient_x[k], gradient_y[k], xx, xy, yy = x, y, xx + x * x, xy + x * y, yy + y * y
    return float(energy), float(xx), float(xy), float(yy)


@subroutine
def _correlate_block(
    block: Array, fx: np.float32, fy: np.float32, template: Array, gradient_x: Array, gradient_y: Array
) -> tuple[float, float, float, float]:
    """Return the energy of `block` at the offset (fx, fy), and its products with `template` and its gradients."""
    total = squares = product = error_x = error_y = np.float32(0)
    level = block[(STRIDE + 1) * (SIDE_PX // 2)]  # Sums about a nearby level keep their precision in float32.
    for k in range(SPAN):
        upper = block[k] + fx * (block[k + 1] - block[k])
        lower = block[k + STRIDE] + fx * (block[k + STRIDE + 1] - block[k + STRIDE])
        value = INSIDE[k] * (upper + fy * (lower - upper) - level)
        total, squares, product = total + value, squares + value * value, product + value * template[k]
        error_x, error_y = error_x + value * gradient_x[k], error_y + value * gradient_y[k]
    return float(squares - total * total / AREA), float(product), float(error_x), float(error_y)


@subroutine
def _write_covariance(xx: float, xy: float, yy: float, covariance: Array) -> int:
    """Fill `covariance` (2, 2) from the information matrix of a patch, and return the quality of its alignment."""
    middle, half_range = (xx + yy) / 2, math.sqrt((xx - yy) ** 2 / 4 + xy**2)
    across = middle + half_range - NOISE_INFORMATION
    along = middle - half_range - NOISE_INFORMATION - ALIASING_FRACTION * max(0.0, across)
    min_variance = FLOOR_SIGMA_PX**2 + 1 / max(across, KEYPOINT_SIGMA_PX**-2)
    max_variance = FLOOR_SIGMA_PX**2 + 1 / max(along, KEYPOINT_SIGMA_PX**-2)
    slope = (min_variance - max_variance) / (2 * half_range + 1e-30)
    covariance[0, 0] = (min_variance + max_variance) / 2 + slope * (xx - yy) / 2
    covariance[1, 1] = (min_variance + max_variance) / 2 - slope * (xx - yy) / 2
    covariance[0, 1] = covariance[1, 0] = slope * xy
    trace = (min_variance + max_variance) / KEYPOINT_SIGMA_PX**2
    return (trace < MAX_EDGE_TRACE) + (trace < MAX_CORNER_TRACE)


@kernel
def align_patches(
    keyframe: Float2D,
    image: Float2D,
    keyframe_points: Float2D,
    warps: Float3D,
    points: Float2D,
    covariances: Float3D,
    qualities: Byte1D,
) -> None:
    """Refine `points` (M, 2) of `image` in place, and fill their `covariances` (M, 2, 2) and `qualities` (M,).

    `warps` (M, 2, 2) map offsets in `image` to offsets in `keyframe`. Where alignment fails, the point stays where it
    was, with the covariance of a raw keypoint.
    """
    patch, block = np.zeros(PADDED, np.float32), np.zeros(PADDED, np.float32)
    fractions, pixel_indices = np.empty((2, SAMPLE_COUNT), np.float32), np.empty(SAMPLE_COUNT, np.uint32)
    keyframe_pixels, pixels = keyframe.ravel(), image.ravel()
    template = np.zeros(SPAN, np.float32)
    gradient_x, gradient_y = np.zeros(SPAN, np.float32), np.zeros(SPAN, np.float32)
    height, width = image.shape
    for i in range(len(points)):
        covariances[i, 0, 0] = covariances[i, 1, 1] = FLOOR_SIGMA_PX**2 + KEYPOINT_SIGMA_PX**2
        covariances[i, 0, 1] = covariances[i, 1, 0] = 0
        qualities[i] = UNALIGNED
        x, y = keyframe_points[i, 0], keyframe_points[i, 1]
        warp = warps[i, 0, 0], warps[i, 0, 1], warps[i, 1, 0], warps[i, 1, 1]
        if not _locate_samples(keyframe.shape, x, y, warp, pixel_indices, fractions):
            continue
        _read_samples(keyframe_pixels, keyframe.shape[1], pixel_indices, fractions, patch)
        energy, xx, xy, yy = _linearise_template(patch, template, gradient_x, gradient_y)
        dx, dy, block_origin = 0.0, 0.0, (-1, -1)
        for _ in range(MAX_STEPS):
            u, v = points[i, 0] + dx - (SIDE_PX - 1) / 2, points[i, 1] + dy - (SIDE_PX - 1) / 2
            if not (dx * dx + dy * dy < MAX_SHIFT_PX**2 and 0 <= u < width - SIDE_PX and 0 <= v < height - SIDE_PX):
                break
            if (int(u), int(v)) != block_origin:
                block_origin = int(u), int(v)
                _read_block(pixels, width, block_origin[0], block_origin[1], block)
            fx, fy = np.float32(u - int(u)), np.float32(v - int(v))
            image_energy, product, product_x, product_y = _correlate_block(
                block, fx, fy, template, gradient_x, gradient_y
            )
            gain = math.sqrt(image_energy / energy)
            correlation = product / (gain * energy)
            # The detected keypoint is a weak prior, which keeps a point on an edge from sliding along it.
            noise = CORRELATED_PIXELS * max(2 * (1 - correlation), 1e-4) * energy / AREA
            prior = noise / PRIOR_SIGMA_PX**2
            a, c = xx + prior, yy + prior
            determinant = a * c - xy * xy
            error_x, error_y = product_x / gain + prior * dx, product_y / gain + prior * dy
            step_x, step_y = (c * error_x - xy * error_y) / determinant, (a * error_y - xy * error_x) / determinant
            dx, dy = dx - step_x, dy - step_y
            if step_x * step_x + step_y * step_y < CONVERGED_PX**2:
                if correlation > MIN_CORRELATION:
                    points[i, 0], points[i, 1] = points[i, 0] + dx, points[i, 1] + dy
                    qualities[i] = _write_covariance(xx / noise, xy / noise, yy / noise, covariances[i])
                break
