"""The depths that a stereo pair or a depth image measures at keypoints, and the form in which results give depths."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from xfeat_ros.features.frame import Extraction
from xfeat_ros.geometry.linear_algebra import Vector, load_vector, scale_vector, store_vector
from xfeat_ros.utils.arrays import Array, Double1D, Double2D, Float2D
from xfeat_ros.utils.jit import kernel, subroutine
from xfeat_ros.utils.workers import Workers

# A stereo rig's disparities are off by a constant, and by a slope along the rows where its focal lengths differ.
# More terms, free to follow the floor and the walls, would absorb errors of the left lens and bias the scale.
OFFSET_TERM_COUNT = 2
# Relative to a depth: no calibration is better than the first, and beyond the second the point may be anywhere.
MIN_DEPTH_SIGMA = 0.005
MAX_DEPTH_SIGMA = 0.3


class DepthMeasurements(NamedTuple):
    """Of N keypoints."""

    rays: Double2D  # (N, 3) unit
    inverse_depths: Double1D  # (N,) in inverse metres along `rays`
    sigmas: Double1D  # (N,) infinite where nothing was measured
    offset_jacobians: Double2D  # (N, OFFSET_TERM_COUNT) of `inverse_depths`, by each term of the disparity offset
    right_points: Float2D  # (N, 2) pixels of the right image as received, or NaN


def create_empty_measurements(rays: Array) -> DepthMeasurements:
    """Return measurements without any depth for the keypoints with unit `rays` (N, 3)."""
    count = rays.shape[0]
    return DepthMeasurements(
        rays,
        np.zeros(count),
        np.zeros(count) + math.inf,
        np.zeros((count, OFFSET_TERM_COUNT)),
        np.zeros((count, 2), np.float32) + math.nan,
    )


class DepthSource(Protocol):
    """A frame's right image or depth image, validated but not yet processed."""

    @property
    def is_cheap(self) -> bool:
        """True if measuring is fast enough for every frame, and not only for keyframes."""

    @property
    def is_empty(self) -> bool:
        """True if a small sample of it has no depth."""

    def measure_depths(self, frame: Extraction, rays: Array, offset_px: float, workers: Workers) -> DepthMeasurements:
        """Measure at the keypoints of `frame`, with unit `rays` (N, 3). `offset_px` is the known disparity offset."""


@dataclass(frozen=True)
class Depths:
    """The positions of N keypoints, in metres in their camera's optical frame. NaN where they are not known."""

    positions: Array  # (N, 3)
    sigmas: Array  # (N,) standard deviations of z
    right_points: Array  # (N, 2) pixels of the right image as received; measured in stereo keyframes alone

    def __len__(self) -> int:
        return len(self.sigmas)

    def __getitem__(self, indices: Array) -> "Depths":
        return Depths(self.positions.take(indices, 0), self.sigmas[indices], self.right_points.take(indices, 0))

    @classmethod
    def create_unknown(cls, count: int) -> "Depths":
        return cls(np.zeros((count, 3)) + math.nan, np.zeros(count) + math.nan, np.zeros((count, 2), "f4") + math.nan)

    @classmethod
    def from_rays(cls, rays: Array, inverse_depths: Array, sigmas: Array, right_points: Array) -> "Depths":
        """Return the points at `inverse_depths` (N,) with `sigmas` (N,) along the unit `rays` (N, 3)."""
        return cls(*_compute_positions(rays, inverse_depths, sigmas), right_points)

    def rescale(self, factor: float, relative_sigma: float) -> "Depths":
        """Return these depths multiplied by `factor`, which has the standard deviation `relative_sigma * factor`."""
        sigmas = factor * np.hypot(self.sigmas, relative_sigma * self.positions[:, 2])
        return Depths(factor * self.positions, sigmas, self.right_points)


@subroutine
def write_position(
    positions: Array, sigmas: Array, index: int, ray: Vector, inverse_depth: float, sigma: float
) -> None:
    """Write row `index` of the columns of `Depths`, for the point at `inverse_depth` along the unit `ray`."""
    distance = 1 / inverse_depth if sigma < MAX_DEPTH_SIGMA * inverse_depth else math.nan
    store_vector(positions[index], scale_vector(ray, distance))
    sigmas[index] = abs(ray[2] * distance) * math.sqrt((sigma * distance) ** 2 + MIN_DEPTH_SIGMA**2)


@kernel
def _compute_positions(rays: Double2D, inverse_depths: Double1D, sigmas: Double1D) -> tuple[Array, Array]:
    positions, z_sigmas = np.empty((len(rays), 3)), np.empty(len(rays))
    for i in range(len(rays)):
        write_position(positions, z_sigmas, i, load_vector(rays[i]), inverse_depths[i], sigmas[i])
    return positions, z_sigmas
