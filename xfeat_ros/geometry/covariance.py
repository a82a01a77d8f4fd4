"""Pose covariances: 6x6, for x, y and z, and then the rotations about those axes."""

import math

import numpy as np

from xfeat_ros.geometry.linear_algebra import compute_largest_eigenvalue, load_matrix
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine

UNKNOWN_VARIANCE = 1e6


def build_rotation_only_covariance(rotation_covariance: Array) -> Array:
    """Return the covariance (6, 6) of a pose with `rotation_covariance` (3, 3) and an unknown translation."""
    covariance = UNKNOWN_VARIANCE * np.eye(6)
    covariance[3:, 3:] = rotation_covariance
    return covariance


@subroutine
def compute_rotation_sigma(covariance: Array) -> float:
    """Return the standard deviation in radians about the least certain axis of `covariance` (6, 6)."""
    return math.sqrt(compute_largest_eigenvalue(load_matrix(covariance[3:, 3:])))


def scale_covariance(factor: float, covariance: Array) -> Array:
    """Return `covariance` (6, 6) for lengths that are multiplied by `factor`."""
    factors = np.array([factor, factor, factor, 1.0, 1.0, 1.0])
    scaled: Array = factors[:, None] * covariance * factors
    return scaled


def rotate_covariance(covariance: Array, rotation: Array) -> Array:
    """Return `covariance` (6, 6) along the axes of the target frame of `rotation` (3, 3)."""
    block_rotation = np.zeros((6, 6))
    block_rotation[:3, :3] = block_rotation[3:, 3:] = rotation
    rotated: Array = block_rotation @ covariance @ block_rotation.T
    return rotated


def has_translation(covariance: Array) -> bool:
    """Return False if `covariance` (6, 6) is that of a pose with an unknown translation."""
    return bool(covariance[0, 0] < UNKNOWN_VARIANCE / 2)
