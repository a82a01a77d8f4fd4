"""The tiny network's descriptor and reliability heads, evaluated from its two feature maps.

`networks.tiny` defines and trains them. Both are linear, so they commute with bilinear interpolation.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xfeat_ros.features.sampling import normalise_rows
from xfeat_ros.utils.arrays import Array, Float1D, Float2D, Float3D
from xfeat_ros.utils.jit import kernel, subroutine

FINE_STRIDE_PX = 8
COARSE_STRIDE_PX = 16


class PyramidHeads:
    def __init__(self, state: Mapping[str, Array]) -> None:
        """`state` is the tiny network's `state_dict`."""
        self.descriptor_weights = np.ascontiguousarray(state["descriptor_head.0.weight"][:, :, 0, 0].T, np.float32)
        self.descriptor_bias = state["descriptor_head.0.bias"].astype(np.float32)
        self.reliability_weights = state["reliability_head.0.weight"].ravel().astype(np.float32)
        self.reliability_bias = np.float32(state["reliability_head.0.bias"].item())


@dataclass(frozen=True)
class PyramidMaps:
    """The tiny network's feature maps for an input of (8h, 8w) pixels, valid until its next call."""

    fine: Array  # (h, w, C1)
    coarse: Array  # (h/2, w/2, C2)
    heads: PyramidHeads

    @property
    def reliability(self) -> Array:
        """(h, w) from 0 to 1."""
        logits = _compute_logits(self.fine, self.coarse, self.heads.reliability_weights, self.heads.reliability_bias)
        reliability: Array = 0.5 + 0.5 * np.tanh(0.5 * logits)  # The sigmoid, in a form that cannot overflow.
        return reliability

    def sample_descriptors(self, points: Array) -> Array:
        """Return the unit descriptors (N, 64) at `points` (N, 2), in pixels of the network's full-size input."""
        return self._apply_descriptor_head(points, is_normalised=True)

    def compute_cell_descriptors(self, centres: Array) -> Array:
        """Return the descriptors (N, 64), not normalised, of the cells with `centres` (N, 2)."""
        return self._apply_descriptor_head(centres, is_normalised=False)

    def _apply_descriptor_head(self, points: Array, is_normalised: bool) -> Array:
        descriptors: Array = _interpolate_pyramid(self.fine, self.coarse, points) @ self.heads.descriptor_weights
        _add_bias(descriptors, self.heads.descriptor_bias, is_normalised)
        return descriptors


@subroutine
def _locate_sample(position: float, sample_count: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the indices of the samples on both sides of `position`, which is clamped, and the second's weight."""
    position = min(max(position, 0.0), sample_count - 1.0)
    first = int(position)
    return np.uint64(first), np.uint64(min(first + 1, sample_count - 1)), np.float32(position - first)


@subroutine
def _project_channels(feature_map: Float3D, weights: Float1D) -> Float2D:
    """Return the dot products (h, w) of `feature_map` (h, w, C) with `weights` (C,)."""
    rows, columns, channel_count = feature_map.shape
    products = np.empty((rows, columns), np.float32)
    for y in range(rows):
        for x in range(columns):
            total = np.float32(0)
            for k in range(channel_count):
                total += feature_map[y, x, k] * weights[k]
            products[y, x] = total
    return products


@kernel
def _compute_logits(fine: Float3D, coarse: Float3D, weights: Float1D, bias: np.float32) -> Float2D:
    """Return the reliability logits (h, w), from the head's `weights` (64,) and `bias`."""
    logits = _project_channels(fine, weights)
    coarse_logits = _project_channels(coarse, weights[fine.shape[2] :])
    rows, columns = coarse_logits.shape
    near, far = np.float32(0.75), np.float32(0.25)  # the weights of bilinear upsampling by 2
    padded_row = np.empty(columns + 2, np.float32)
    for y in range(2 * rows):
        far_y = min(y // 2 + 1, rows - 1) if y % 2 else max(y // 2 - 1, 0)
        for x in range(columns):
            padded_row[x + 1] = near * coarse_logits[y // 2, x] + far * coarse_logits[far_y, x] + bias
        padded_row[0], padded_row[columns + 1] = padded_row[1], padded_row[columns]
        for x in range(columns):
            logits[y, 2 * x] += near * padded_row[x + 1] + far * padded_row[x]
            logits[y, 2 * x + 1] += near * padded_row[x + 1] + far * padded_row[x + 2]
    return logits


@subroutine
def _interpolate_map(feature_map: Float3D, stride_px: int, points: Float2D, start: int, features: Float2D) -> None:
    """Write the bilinear samples of `feature_map` (h, w, C) at `points` (N, 2) to `features[:, start : start + C]`."""
    rows, columns, channel_count = feature_map.shape
    for i in range(len(points)):
        left, right, fx = _locate_sample((points[i, 0] + 0.5) / stride_px - 0.5, columns)
        top, bottom, fy = _locate_sample((points[i, 1] + 0.5) / stride_px - 0.5, rows)
        for k in range(channel_count):
            upper = feature_map[top, left, k] + fx * (feature_map[top, right, k] - feature_map[top, left, k])
            lower = feature_map[bottom, left, k] + fx * (feature_map[bottom, right, k] - feature_map[bottom, left, k])
            features[i, np.uint64(start + k)] = upper + fy * (lower - upper)


@kernel
def _interpolate_pyramid(fine: Float3D, coarse: Float3D, points: Float2D) -> Float2D:
    """Return the bilinear samples (N, C1 + C2) of `fine`, then of `coarse`, at `points` (N, 2)."""
    features = np.empty((len(points), fine.shape[2] + coarse.shape[2]), np.float32)
    _interpolate_map(fine, FINE_STRIDE_PX, points, 0, features)
    _interpolate_map(coarse, COARSE_STRIDE_PX, points, fine.shape[2], features)
    return features


@kernel
def _add_bias(descriptors: Float2D, bias: Float1D, is_normalised: bool) -> None:
    """Add `bias` (64,) to each of `descriptors` (N, 64) in place, and scale it to unit length if `is_normalised`."""
    for i in range(len(descriptors)):
        for k in range(len(bias)):
            descriptors[i, k] += bias[k]
    if is_normalised:
        normalise_rows(descriptors)
