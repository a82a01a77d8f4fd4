"""Rolling-shutter compensation. Poses are those at the time of the middle row, and rays are rotated to that time.

A readout rotation is the camera's rotation vector from the top row's time to the bottom row's.
"""

from typing import TypeVar

import numpy as np

from xfeat_ros.geometry.linear_algebra import Vector, load_vector, rotate_vector, scale_vector, store_vector
from xfeat_ros.utils.arrays import Array, Double1D, Double2D
from xfeat_ros.utils.jit import kernel, subroutine

Values = TypeVar("Values", float, Array)


@subroutine
def compute_row_time(y: Values, height: int) -> Values:
    """Return when the pixel row `y` was exposed, in readout times: from -0.5 at the top to 0.5 at the bottom."""
    return (y + 0.5) / height - 0.5


@subroutine
def compensate_vector(vector: Vector, row_time: float, readout_rotation: Vector) -> Vector:
    """Return `vector`, which was observed at `row_time`, in the camera's frame at the time of the middle row."""
    return rotate_vector(vector, scale_vector(readout_rotation, row_time))


@kernel
def compensate_rolling_shutter(vectors: Double2D, row_times: Double1D, readout_rotation: Double1D) -> Array:
    """Return `compensate_vector` of each of `vectors` (N, 3) and `row_times` (N,)."""
    compensated = np.empty((len(vectors), 3))
    for i in range(len(vectors)):
        vector = compensate_vector(load_vector(vectors[i]), row_times[i], load_vector(readout_rotation))
        store_vector(compensated[i], vector)
    return compensated
