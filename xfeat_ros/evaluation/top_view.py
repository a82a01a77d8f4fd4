"""Expresses a run's paths in a frame with z up, for the report's top view and height plot."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.evaluation.references import References, compare_with_wheels
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.utils.arrays import Array

MIN_GRAVITY_M_PER_S2 = 5.0  # A smaller mean reading is not an accelerometer's in m/s².
MIN_GRAVITY_COSINE = 0.85  # Gravity that is over 30° from the base's z axis indicates wrong IMU extrinsics.
LEVEL_CAMERA_WEIGHT = 0.02  # of the prior that the camera is level, against the evidence that it does not roll
MIN_UPWARD_Z = 0.25  # A ground truth has z up (REP 103) if the estimated up vector has at least this z component.


@dataclass(frozen=True)
class TopView:
    """Positions (N, 3) with z up; NaN where unknown."""

    estimate: Array
    wheels: Array | None
    truth: Array | None
    unit: str
    description: str  # of the alignment, or of where the up direction comes from


def build_top_view(path: ScoredPath, references: References, is_scored: bool) -> TopView:
    """Return the estimate, wheel odometry and ground truth with z up, aligned to the ground truth if `is_scored`."""
    wheel_path = compare_with_wheels(path, references.wheels)
    if is_scored:
        level_from_world = compute_level_from_world(path, references)
        wheels = _align_at_first_frame(wheel_path.truth, path.truth) @ level_from_world.T if wheel_path else None
        alignment = "SE(3)" if path.in_metres.all() else "Sim(3): its shape only"
        estimate = path.align_positions() @ level_from_world.T
        truth = path.truth[:, :3, 3] @ level_from_world.T
        return TopView(estimate, wheels, truth, "m", f"aligned by {alignment}")

    is_metric = bool(path.in_metres.any())
    poses = path.poses.copy()
    if is_metric:
        poses[~path.in_metres] = np.nan  # Earlier poses have another unit and another origin.
    first_pose = poses[np.argmax(np.isfinite(poses[:, 0, 0]) & path.has_pose)]
    up, source = _estimate_up(poses, path.stamps_ns, references)
    heading = np.cross(up, first_pose[:3, 0])  # Unlike the optical axis, it is defined for a camera that looks down.
    level_from_odom = _build_basis(up, heading if np.linalg.norm(heading) > 0.5 else first_pose[:3, 2])
    estimate = (poses[:, :3, 3] - first_pose[:3, 3]) @ level_from_odom.T
    unit = "m" if is_metric else "each segment's own unit"
    if wheel_path is None or not (is_shared := wheel_path.has_truth & np.isfinite(estimate[:, 0])).any():
        return TopView(estimate, None, None, unit, f"up from {source}")
    wheels = (_align_at_first_frame(wheel_path.truth, poses) - first_pose[:3, 3]) @ level_from_odom.T
    if not is_metric and (size := np.linalg.norm(estimate[is_shared].std(axis=0))) > 0:
        anchor = estimate[is_shared][0]
        estimate = (estimate - anchor) * np.linalg.norm(wheels[is_shared].std(axis=0)) / size
        return TopView(estimate, wheels - anchor, None, "m", f"up from {source}, scaled to the wheels")
    return TopView(estimate, wheels, None, unit, f"up from {source}")


def compute_level_from_world(path: ScoredPath, references: References) -> Array:
    """Return the rotation (3, 3) that maps the ground truth's vertical axis, such as KITTI's -y, to z."""
    up = _estimate_up(path.truth, path.stamps_ns, references)[0]
    axis_index = 2 if up[2] > MIN_UPWARD_Z and abs(up[1]) < 0.85 else int(np.argmax(abs(up)))
    return _build_basis(np.sign(up[axis_index]) * np.eye(3)[axis_index], np.eye(3)[int(axis_index == 0)])


def _estimate_up(poses: Array, stamps_ns: Array, references: References) -> tuple[Array, str]:
    """Return the unit up vector (3,) in the frame of `poses` (N, 4, 4), and the name of its source."""
    is_known = np.isfinite(poses[:, 0, 0])
    rotations = poses[is_known, :3, :3]
    stamps_ns = stamps_ns[is_known]
    base_up = None
    if references.base_from_camera is not None:
        base_up = _rotate_and_average(rotations, np.tile(references.base_from_camera[2, :3], (len(rotations), 1)))
    elif references.wheels:
        base_up = _rotate_and_average(rotations, references.wheels.interpolate(stamps_ns)[:, 2, :3])
    if (imu := references.imu) and len(imu.stamps_ns):
        forces = [np.interp(stamps_ns, imu.stamps_ns, axis, np.nan, np.nan) for axis in imu.values[:, 3:].T]
        # The accelerations average out, which leaves gravity.
        gravity_up = _rotate_and_average(rotations, (imu.camera_from_imu[:3, :3] @ forces).T, MIN_GRAVITY_M_PER_S2)
        if gravity_up is not None and (base_up is None or gravity_up @ base_up > MIN_GRAVITY_COSINE):
            return gravity_up, "the accelerometer"
    if base_up is not None:
        return base_up, "the robot's base"
    # Minimize the mean of (x_axis @ up)² + LEVEL_CAMERA_WEIGHT * |up - image_up|² over the frames.
    x_axes = rotations[:, :, 0]
    image_up = -rotations[:, :, 1].mean(axis=0)
    up = np.linalg.solve(x_axes.T @ x_axes / len(x_axes) + LEVEL_CAMERA_WEIGHT * np.eye(3), image_up)
    return up / np.linalg.norm(up), "an upright camera, as assumed"


def _rotate_and_average(rotations: Array, vectors: Array, min_length: float = 0.1) -> Array | None:
    """Return the direction (3,) of the mean of the finite rotated vectors, or None if it is under `min_length`."""
    rotated = np.einsum("nij,nj->ni", rotations, vectors)
    rotated = rotated[np.isfinite(rotated).all(axis=1)]
    mean: Array = rotated.sum(axis=0) / max(1, len(rotated))
    return mean / length if (length := float(np.linalg.norm(mean))) >= min_length else None


def _build_basis(up: Array, forward: Array) -> Array:
    """Return the rotation (3, 3) that maps `up` to z, and the horizontal part of `forward` to x."""
    left = np.cross(up, forward)
    left /= np.linalg.norm(left)
    return np.array([np.cross(left, up), left, up])


def _align_at_first_frame(poses: Array, target_poses: Array) -> Array:
    """Return the positions (N, 3) of `poses`, moved rigidly onto `target_poses` at the first frame that both have."""
    index = np.argmax(np.isfinite(poses[:, 0, 0] + target_poses[:, 0, 0]))
    return np.asarray((target_poses[index] @ np.linalg.inv(poses[index]) @ poses)[:, :3, 3])
