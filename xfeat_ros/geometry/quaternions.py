"""Unit quaternions (x, y, z, w) for kernels. They are tuples, so a chain of rotations allocates nothing."""

import math

from xfeat_ros.geometry.linear_algebra import Vector, add_scaled, compute_norm, cross, dot, scale_vector
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine

Quaternion = tuple[float, float, float, float]


@subroutine
def load_quaternion(values: Array) -> Quaternion:
    return values[0], values[1], values[2], values[3]


@subroutine
def invert_quaternion(q: Quaternion) -> Quaternion:
    return -q[0], -q[1], -q[2], q[3]


@subroutine
def multiply_quaternions(a: Quaternion, b: Quaternion) -> Quaternion:
    u = a[0], a[1], a[2]
    v = b[0], b[1], b[2]
    x, y, z = add_scaled(add_scaled(cross(u, v), u, b[3]), v, a[3])
    return x, y, z, a[3] * b[3] - dot(u, v)


@subroutine
def apply_quaternion(q: Quaternion, vector: Vector) -> Vector:
    axis = q[0], q[1], q[2]
    return add_scaled(vector, cross(axis, add_scaled(cross(axis, vector), vector, q[3])), 2.0)


@subroutine
def exp_quaternion(rotation_vector: Vector) -> Quaternion:
    """Return the quaternion of the axis times the angle, `rotation_vector`."""
    angle = compute_norm(rotation_vector) + 1e-300
    x, y, z = scale_vector(rotation_vector, math.sin(angle / 2) / angle)
    return x, y, z, math.cos(angle / 2)


@subroutine
def log_quaternion(q: Quaternion) -> Vector:
    """Return the axis times the angle of `q`. The angle is at most pi."""
    axis = q[0], q[1], q[2]
    half_sine = compute_norm(axis) + 1e-300
    return scale_vector(axis, math.copysign(2 * math.atan2(half_sine, abs(q[3])) / half_sine, q[3]))
