"""Aligns a pose with a vertical direction, or holds it to a plane."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.se3 import build_cross_matrix, build_transform, from_rotation_vector
from xfeat_ros.utils.arrays import Array


def compute_alignment(source: Array, target: Array) -> Array:
    """Return the rotation vector (3,) of the smallest rotation that maps the unit vector `source` to `target`."""
    axis = build_cross_matrix(source) @ target
    angle = math.atan2(sine := math.hypot(*axis), source @ target)
    if sine < 1e-12:  # Any perpendicular axis serves.
        axis = build_cross_matrix(source)[int(abs(source).argmin())]
    rotation_vector: Array = axis * angle / math.hypot(*axis)
    return rotation_vector


class Plane(NamedTuple):
    """The plane in which a body moves."""

    normal: Array  # (3,) unit, in the frame of the body's poses
    height: float  # of the body's origin along `normal`
    body_normal: Array  # (3,) the same direction along the body's axes

    @classmethod
    def from_pose(cls, pose: Array, body_normal: Array) -> "Plane":
        normal = pose[:3, :3] @ body_normal
        return cls(normal, float(normal @ pose[:3, 3]), body_normal)

    def project_pose(self, pose: Array) -> Array:
        """Return `pose` (4, 4) without its roll, its pitch and its change of height."""
        rotation = from_rotation_vector(compute_alignment(pose[:3, :3] @ self.body_normal, self.normal))
        position = pose[:3, 3] + (self.height - np.dot(self.normal, pose[:3, 3])) * self.normal
        return build_transform(rotation @ pose[:3, :3], position)
