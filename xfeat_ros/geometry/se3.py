"""Rotations and rigid transforms, as 3x3 and 4x4 matrices.

SciPy is several times slower for the single rotations of a frame, and would cost the node a tenth of its memory.
"""

import math

import numpy as np

from xfeat_ros.geometry.quaternions import exp_quaternion, log_quaternion
from xfeat_ros.utils.arrays import Array, validate_array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.jit import subroutine


@subroutine
def to_quaternion(rotation: Array) -> tuple[float, float, float, float]:
    """Return (x, y, z, w) by Shepperd's method, which divides by the largest component and makes that positive."""
    xx, xy, xz = rotation[0, 0], rotation[0, 1], rotation[0, 2]
    yx, yy, yz = rotation[1, 0], rotation[1, 1], rotation[1, 2]
    zx, zy, zz = rotation[2, 0], rotation[2, 1], rotation[2, 2]
    if xx + yy >= 0 and yy + zz >= 0 and xx + zz >= 0:
        x, y, z, w = zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz
    elif xx >= yy and xx >= zz:
        x, y, z, w = 1 + xx - yy - zz, xy + yx, xz + zx, zy - yz
    elif yy >= zz:
        x, y, z, w = xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx
    else:
        x, y, z, w = xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy
    norm = math.sqrt(x * x + y * y + z * z + w * w)
    return float(x / norm), float(y / norm), float(z / norm), float(w / norm)


@subroutine
def _build_rotation(x: float, y: float, z: float, w: float) -> Array:
    """Return the rotation (3, 3) of a unit quaternion."""
    rotation = np.empty((3, 3))
    rotation[0, 0], rotation[0, 1], rotation[0, 2] = 1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)
    rotation[1, 0], rotation[1, 1], rotation[1, 2] = 2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)
    rotation[2, 0], rotation[2, 1], rotation[2, 2] = 2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)
    return rotation


def from_quaternion(x: float, y: float, z: float, w: float) -> Array:
    """Return the rotation (3, 3) of a quaternion of any norm. Raise `ValueError` if it is zero or not finite."""
    if not 0 < (norm := math.hypot(x, y, z, w)) < math.inf:
        raise ValueError("a quaternion must be finite, and not zero")
    return _build_rotation(x / norm, y / norm, z / norm, w / norm)


@subroutine
def to_rotation_vector(rotation: Array) -> Array:
    """Return the axis times the angle (3,) of `rotation`, or of the rotation in a transform."""
    return np.array(log_quaternion(to_quaternion(rotation)))


@subroutine
def from_rotation_vector(vector: Array) -> Array:
    """Return the rotation (3, 3) of the axis times the angle, `vector` (3,)."""
    x, y, z, w = exp_quaternion((float(vector[0]), float(vector[1]), float(vector[2])))
    return _build_rotation(x, y, z, w)


@subroutine
def compute_rotation_angle(rotation: Array) -> float:
    """Return the angle in radians of `rotation`, or of the rotation in a transform."""
    x, y, z, w = to_quaternion(rotation)
    return 2 * math.atan2(math.sqrt(x * x + y * y + z * z), abs(w))


@subroutine
def build_transform(rotation: Array, translation: Array) -> Array:
    """Return the rigid transform (4, 4) of `rotation` (3, 3) and `translation` (3,)."""
    transform = np.zeros((4, 4))
    for i in range(3):
        transform[i, 0], transform[i, 1], transform[i, 2] = rotation[i, 0], rotation[i, 1], rotation[i, 2]
        transform[i, 3] = translation[i]
    transform[3, 3] = 1.0
    return transform


def is_rigid(transform: Array) -> bool:
    """Return True if `transform` (4, 4) is rigid, to the precision of a calibration file."""
    (*x, tx), (*y, ty), (*z, tz), bottom = transform.tolist()
    normal = x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]
    errors = math.hypot(*x) - 1, math.hypot(*y) - 1, math.hypot(*z) - 1, math.dist(normal, z)
    return math.hypot(*errors, math.dist(bottom, (0, 0, 0, 1))) < 1e-2 and math.hypot(tx, ty, tz) < 1e12


def validate_transform(value: object, name: str) -> Array:
    """Return a copy of `value` with an orthonormal rotation. Raise `InputError`, naming `name`, unless it is rigid."""
    if not is_rigid(transform := validate_array(value, (4, 4), name)):
        raise InputError(f"{name} is not a rigid transform")
    u, _, vt = np.linalg.svd(transform[:3, :3])
    return build_transform(u @ vt, transform[:3, 3])


def scale_translation(factor: float, pose: Array) -> Array:
    """Return `pose` (4, 4) with its translation multiplied by `factor`."""
    scaled = pose.copy()
    scaled[:3, 3] *= factor
    return scaled


def subtract_poses(pose: Array, other: Array) -> Array:
    """Return the translation and the rotation (6,) from `other` to `pose`, along the axes of their common frame."""
    return np.concatenate([pose[:3, 3] - other[:3, 3], to_rotation_vector(pose[:3, :3] @ other[:3, :3].T)])


def build_cross_matrix(vector: Array) -> Array:
    """Return the matrix (3, 3) whose product with another vector is the cross product of `vector` and that one."""
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
