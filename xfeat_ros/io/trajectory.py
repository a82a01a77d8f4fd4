"""Stamped pose sequences: interpolation, relative poses and TUM formatting."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.utils.arrays import Array

# Poses are not interpolated across a gap longer than both of these.
MAX_GAP_NS = 200_000_000
MAX_GAP_PERIODS = 2.5
STAMP_TOLERANCE_NS = 1_000_000  # A rounded stamp may differ from a pose's stamp by this much.
UNIT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Trajectory:
    stamps_ns: Array  # (N,) int64, increasing
    poses: Array  # (N, 4, 4) world from body

    @classmethod
    def from_poses(cls, stamps_ns: Sequence[int] | Array, poses: Sequence[Array] | Array) -> "Trajectory":
        """Return `poses` (N, 4, 4) sorted by `stamps_ns` (N,), keeping the first of any duplicate stamps."""
        unique_stamps_ns, first_indices = np.unique(np.asarray(stamps_ns, np.int64), return_index=True)
        return cls(unique_stamps_ns, np.reshape(poses, (-1, 4, 4))[first_indices])

    def apply_extrinsics(self, body_from_camera: Array) -> "Trajectory":
        """Return the trajectory of a camera whose pose in the body frame is `body_from_camera` (4, 4)."""
        return Trajectory(self.stamps_ns, self.poses @ body_from_camera)

    def interpolate(self, stamps_ns: Array) -> Array:
        """Return the poses (M, 4, 4) at `stamps_ns` (M,). They are NaN outside the trajectory and in its gaps."""
        pose_stamps_ns = self.stamps_ns
        before = np.clip(np.searchsorted(pose_stamps_ns, stamps_ns, "right") - 1, 0, len(pose_stamps_ns) - 1)
        after = np.minimum(before + 1, len(pose_stamps_ns) - 1)
        span_ns = pose_stamps_ns[after] - pose_stamps_ns[before]
        elapsed_ns = stamps_ns - pose_stamps_ns[before]
        fraction = np.clip(elapsed_ns / np.maximum(span_ns, 1), 0, 1)[:, None]
        first, second = (Rotation.from_matrix(self.poses[indices, :3, :3]) for indices in (before, after))
        poses: Array = self.poses[before] + fraction[:, None] * (self.poses[after] - self.poses[before])
        poses[:, :3, :3] = (first * Rotation.from_rotvec(fraction * (first.inv() * second).as_rotvec())).as_matrix()
        is_near_pose = np.minimum(np.abs(elapsed_ns), np.abs(span_ns - elapsed_ns)) <= STAMP_TOLERANCE_NS
        poses[~is_near_pose & ((elapsed_ns < 0) | (elapsed_ns > span_ns) | (span_ns > self._max_gap_ns))] = np.nan
        return poses

    @cached_property
    def _max_gap_ns(self) -> float:
        periods = np.diff(self.stamps_ns)
        return max(MAX_GAP_NS, MAX_GAP_PERIODS * float(np.median(periods))) if len(periods) else 0


def compute_relative_poses(first: Array, second: Array) -> Array:
    """Return inverse(first) @ second for two arrays of poses (N, 4, 4). NaN propagates."""
    result = second.copy()
    result[:, :3, 3] -= first[:, :3, 3]
    result[:, :3] = first[:, :3, :3].swapaxes(1, 2) @ result[:, :3]
    return result


def format_tum_line(stamp_ns: int, pose: Array) -> str:
    """Return `pose` (4, 4) as a line of a TUM trajectory: seconds, x, y, z, qx, qy, qz, qw."""
    values = *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()
    return " ".join([format_seconds(stamp_ns), *(f"{value:.9f}" for value in values)])


def format_seconds(stamp_ns: int) -> str:
    """Return `stamp_ns` in seconds with 9 decimals, without floating-point error."""
    return f"{Decimal(int(stamp_ns)).scaleb(-9):.9f}"


def build_poses(positions: Array, quaternions: Array) -> Array:
    """Return poses (N, 4, 4) from `positions` (N, 3) and `quaternions` (N, 4) in the order x, y, z, w."""
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3] = Rotation.from_quat(quaternions).as_matrix()
    poses[:, :3, 3] = positions
    return poses
