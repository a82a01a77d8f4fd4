"""Poses with covariances."""

from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.covariance import rotate_covariance
from xfeat_ros.geometry.se3 import build_cross_matrix, build_transform, from_rotation_vector, to_rotation_vector
from xfeat_ros.utils.arrays import Array

MAX_CHI2 = 22.5  # 99.9% for six degrees of freedom


class UncertainPose(NamedTuple):
    pose: Array  # (4, 4) reference frame from camera
    covariance: Array  # (6, 6) of a translation and then a rotation, along the camera's own axes

    @classmethod
    def from_exact(cls, pose: Array) -> "UncertainPose":
        return cls(pose, np.zeros((6, 6)))

    @classmethod
    def from_reference_axes(cls, pose: Array, covariance: Array) -> "UncertainPose":
        """Return `pose` with a `covariance` (6, 6) that is given along the reference frame's axes."""
        return cls(pose, rotate_covariance(covariance, pose[:3, :3].T))

    @property
    def reference_covariance(self) -> Array:
        """The covariance (6, 6) along the reference frame's axes, as in ROS messages."""
        return rotate_covariance(self.covariance, self.pose[:3, :3])

    def compose(self, step: "UncertainPose") -> "UncertainPose":
        """Return this pose followed by the independent `step`."""
        jacobian = np.zeros((6, 6))
        jacobian[:3, :3] = jacobian[3:, 3:] = step.pose[:3, :3].T
        jacobian[:3, 3:] = -step.pose[:3, :3].T @ build_cross_matrix(step.pose[:3, 3])
        return UncertainPose(self.pose @ step.pose, jacobian @ self.covariance @ jacobian.T + step.covariance)

    def add_covariance(self, covariance: Array) -> "UncertainPose":
        return UncertainPose(self.pose, self.covariance + covariance)

    def transform(self, target_from_reference: Array) -> "UncertainPose":
        return UncertainPose(target_from_reference @ self.pose, self.covariance)

    def is_consistent(self, other: "UncertainPose") -> bool:
        """Return True if the two poses differ by no more than their covariances allow."""
        difference = self._subtract_from(other)
        return bool(difference @ np.linalg.solve(self.covariance + other.covariance, difference) < MAX_CHI2)

    def fuse(self, other: "UncertainPose") -> "UncertainPose":
        """Return the covariance intersection, which stays consistent although both share the errors of one map."""
        gain = self.covariance @ np.linalg.inv(self.covariance + other.covariance)
        shift = gain @ self._subtract_from(other)
        covariance = gain @ other.covariance
        pose = self.pose @ build_transform(from_rotation_vector(shift[3:]), shift[:3])
        return UncertainPose(pose, covariance + covariance.T)

    def _subtract_from(self, other: "UncertainPose") -> Array:
        difference = np.linalg.solve(self.pose, other.pose)
        return np.concatenate([difference[:3, 3], to_rotation_vector(difference)])


def build_isotropic_covariance(sigma_m: float, sigma_rad: float) -> Array:
    return np.diag([sigma_m**2] * 3 + [sigma_rad**2] * 3)
