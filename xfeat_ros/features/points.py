"""The features of one image."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.utils.arrays import Array

DESCRIPTOR_SIZE = 64


@dataclass(frozen=True)
class Cells:
    """The network cells of N semi-dense features. Coordinates are in pixels of the input image."""

    centres: Array  # (N, 2) float32 initial positions of the keypoints, which matching then refines
    pixel_sizes: Array  # (N, 2) float32 width and height of a pixel of the network's input
    descriptor_norms: Array  # (N,) float32 norms of the descriptors before normalisation


@dataclass(frozen=True)
class Features:
    """The N keypoints of one frame, best first."""

    keypoints: Array  # (N, 2) float32 x and y, in pixels of the input image
    scores: Array  # (N,) float32 from 0 to 1: from the reliability and, if sparse, the keypoint's probability
    descriptors: Array  # (N, 64) float32 of unit length
    cells: Cells | None = None  # None for sparse features
    is_from_fallback: bool = False  # The descriptors are those of `Network.fallback`.

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def mode(self) -> str:
        return "sparse" if self.cells is None else "semi_dense"

    @property
    def descriptor_points(self) -> Array:
        """The points (N, 2) at which the descriptors were computed: the keypoints, or the cell centres."""
        return self.keypoints if self.cells is None else self.cells.centres

    @classmethod
    def create_empty(cls, mode: str) -> "Features":
        points = np.empty((0, 2), np.float32)
        scalars = np.empty(0, np.float32)
        cells = None if mode == "sparse" else Cells(points, points, scalars)
        return cls(points, scalars, np.empty((0, DESCRIPTOR_SIZE), np.float32), cells)
