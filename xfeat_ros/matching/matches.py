"""The matches between two images."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.utils.arrays import Array


@dataclass(frozen=True)
class Matches:
    """M correspondences between a keyframe and a frame, in pixels of the images as received."""

    keyframe_indices: Array  # (M,) into the keyframe's features
    indices: Array  # (M,) into the frame's features
    keyframe_points: Array  # (M, 2) float32
    points: Array  # (M, 2) float32, refined
    covariances: Array  # (M, 2, 2) float32 of `points`, given `keyframe_points`
    similarities: Array  # (M,) float32 cosines of the descriptors
    qualities: Array  # (M,) uint8 of the patch alignment: UNALIGNED, EDGE or CORNER
    refined_fraction: float = 1.0  # of the pairs that were found; the others were omitted to save time

    def __len__(self) -> int:
        return len(self.indices)

    @classmethod
    def create_empty(cls) -> "Matches":
        indices, points = np.empty(0, np.int64), np.empty((0, 2), np.float32)
        return cls(
            indices,
            indices,
            points,
            points,
            np.empty((0, 2, 2), np.float32),
            np.empty(0, np.float32),
            np.empty(0, np.uint8),
        )
