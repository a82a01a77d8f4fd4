"""A seeded simulator of features, an IMU and wheel odometry, without images, and the estimator's loop over it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import robot
from synthetic_matches import SIGMA_PX, build_frame, build_matches, build_measurements

from xfeat_ros import Camera, TrackerConfig
from xfeat_ros.depth.measurements import DepthMeasurements
from xfeat_ros.estimation.body_state import BodyState, predict_state, update_state
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.rig import CameraRig
from xfeat_ros.geometry.rolling_shutter import compute_row_time
from xfeat_ros.mapping.insertion import insert_keyframe
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.mapper import Mapper
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.tracking.keyframe_policy import needs_keyframe
from xfeat_ros.tracking.new_keyframe import build_insertion
from xfeat_ros.tracking.pose_estimation import PoseEstimator
from xfeat_ros.tracking.tracks import continue_tracks, update_keyframe
from xfeat_ros.tracking.verification import verify_estimate

CLOUD_BOUNDS_M = (-5, -4, 2), (5, 4, 7)  # in the frame of the first camera
MIN_DEPTH_M = 0.5
OUTLIER_RANGE_PX = 10, 40


class SimulatedFrame(NamedTuple):
    """One frame with N keypoints, and its ground truth."""

    frame: Frame
    measurements: DepthMeasurements
    point_indices: np.ndarray  # (N,) into `Simulator.generate_points`
    is_outlier: np.ndarray  # (N,)
    world_from_body: np.ndarray  # at the time of the middle row


@dataclass(frozen=True)
class Simulator:
    """A body that carries one camera and one IMU. Stamps and gravity are those of `robot`."""

    trajectory: Callable = robot.compute_oscillating_pose  # from seconds to world_from_body (4, 4)
    camera: Camera = field(default_factory=lambda: CAMERA)
    body_from_camera: np.ndarray = field(default_factory=lambda: np.eye(4))
    body_from_imu: np.ndarray = field(default_factory=robot.CAMERA_FROM_IMU.copy)
    frame_count: int = 30
    point_count: int = 1200
    sigma_px: float = SIGMA_PX
    outlier_fraction: float = 0.05
    inverse_depth_sigma: float = np.inf  # infinite for a mono camera
    readout_s: float = 0.0
    seed: int = 0

    @property
    def rig(self):
        return CameraRig([self.camera], [self.body_from_camera])

    @property
    def camera_from_imu(self):
        return np.linalg.solve(self.body_from_camera, self.body_from_imu)

    def compute_camera_pose(self, time_s):
        """Return world_from_camera (4, 4)."""
        return self.trajectory(time_s) @ self.body_from_camera

    def generate_points(self):
        """Return the positions (`point_count`, 3) of the scene's points in the world."""
        points = np.random.default_rng(self.seed).uniform(*CLOUD_BOUNDS_M, (self.point_count, 3))
        world_from_camera = self.compute_camera_pose(0)
        return points @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]

    def generate_frames(self):
        """Yield a `SimulatedFrame` of the visible points, in random order, for each of `frame_count` stamps."""
        rng = np.random.default_rng((self.seed, 1))
        world_points = self.generate_points()
        max_pixel = self.camera.width - 1, self.camera.height - 1
        first_id = 0
        for index, stamp_ns in enumerate(robot.make_frame_stamps(self.frame_count)):
            time_s = robot.to_elapsed_s(stamp_ns)
            points = self._compute_exposed_points(world_points, time_s)
            is_outlier = rng.random(len(points)) < self.outlier_fraction
            angles = rng.uniform(0, 2 * np.pi, len(points))
            offsets_px = is_outlier * rng.uniform(*OUTLIER_RANGE_PX, len(points)) * [np.cos(angles), np.sin(angles)]
            pixels = self.camera.project(points) + offsets_px.T + rng.normal(0, self.sigma_px, (len(points), 2))
            is_visible = (points[:, 2] > MIN_DEPTH_M) & ((pixels >= 0) & (pixels <= max_pixel)).all(axis=1)
            indices = rng.permutation(np.flatnonzero(is_visible))
            frame = build_frame(pixels[indices], index, stamp_ns, first_id, self.camera)
            first_id += len(indices)
            inverse_depths = 0.0
            if self.inverse_depth_sigma < np.inf:
                inverse_depths = rng.normal(1 / np.linalg.norm(points[indices], axis=1), self.inverse_depth_sigma)
            measurements = build_measurements(frame, inverse_depths, self.inverse_depth_sigma, self.camera)
            yield SimulatedFrame(frame, measurements, indices, is_outlier[indices], self.trajectory(time_s))

    def simulate_imu(self, **options):
        """Return `robot.simulate_imu` with its `options`, for this rig."""
        return robot.simulate_imu(
            self.compute_camera_pose, self.frame_count, seed=self.seed, camera_from_imu=self.camera_from_imu, **options
        )

    def simulate_wheel_odometry(self, **options):
        """Return `robot.simulate_wheel_odometry` with its `options`: stamps_ns (N,) and odom_from_camera (N, 4, 4)."""
        return robot.simulate_wheel_odometry(self.compute_camera_pose, self.frame_count, **options)

    def _compute_exposed_points(self, world_points, time_s):
        """Return `world_points` (N, 3) in the camera's frame, each at the time at which its row is exposed."""
        poses = (self.compute_camera_pose(time_s + row_time * self.readout_s) for row_time in (-0.5, 0, 0.5))
        top, middle, bottom = ((world_points - pose[:3, 3]) @ pose[:3, :3] for pose in poses)
        points = middle
        for _ in range(3):
            row_times = compute_row_time(self.camera.project(points)[:, 1:], self.camera.height)
            points = middle + np.clip(np.nan_to_num(row_times), -0.5, 0.5) * (bottom - top)
        return points


class EstimatorRun(NamedTuple):
    frames: list  # of `SimulatedFrame`
    odom_from_bodies: np.ndarray  # (frame count, 4, 4); odom is the first camera's frame
    estimates: list  # of the frames after the first
    maps: list  # the local map after each keyframe


def run_estimator(simulator, keyframe_parallax_deg=1.0):
    """Track the frames of `simulator` by the steps of `Tracker.track`, with the true data association as matches."""
    config = TrackerConfig(keyframe_parallax_deg=keyframe_parallax_deg)
    rig = simulator.rig
    frames = list(simulator.generate_frames())
    state = BodyState(frames[0].frame.stamp_ns, rig.cameras_from_body[0], np.zeros(6))
    empty_map = LocalMap(rig, simulator.inverse_depth_sigma < np.inf, OnlineCalibration.create_prior())
    mapper = Mapper()
    mapper.local_map = insert_keyframe(
        empty_map, build_insertion(frames[0].frame, state, frames[0].measurements, 0, empty_map)
    )
    poses = [state.odom_from_body]
    estimates = []
    maps = [mapper.local_map]
    for simulated in frames[1:]:
        local_map = mapper.local_map
        keyframe = local_map.keyframes[-1]
        _, keyframe_indices, indices = np.intersect1d(
            frames[keyframe.frame.index].point_indices, simulated.point_indices, return_indices=True
        )
        # The keyframe's pixel defines the point, so its noise adds to the frame's.
        matches = build_matches(keyframe.frame, simulated.frame, keyframe_indices, indices, 2**0.5 * simulator.sigma_px)
        prediction = predict_state(state, simulated.frame.stamp_ns)
        estimator = PoseEstimator(local_map, keyframe, simulated.frame, prediction)
        estimate = verify_estimate(estimator.estimate_pose(matches), estimator)
        assert estimate.failure is None, f"frame {simulated.frame.index} is lost: {estimate.failure}"

        static_counts = update_keyframe(estimate)
        continue_tracks(estimate)
        odom_from_camera = local_map.odom_from_cameras[-1] @ estimate.pose.keyframe_from_camera
        state = update_state(prediction, odom_from_camera @ rig.cameras_from_body[0], estimate.pose.has_scale)
        if estimate.frame.index == keyframe.frame.index + 1:
            mapper.update_angular_velocity(state.twist[3:])
        poses.append(state.odom_from_body)
        estimates.append(estimate)
        if needs_keyframe(estimate, local_map, config, lambda frame: frames[frame.index].measurements):
            mapper.submit_keyframe(
                build_insertion(estimate.frame, state, simulated.measurements, static_counts, local_map, estimate)
            )
            mapper.wait_for_update()
            maps.append(mapper.local_map)
            state = state._replace(odom_from_body=mapper.local_map.keyframe_table["odom_from_body"][-1].copy())
    return EstimatorRun(frames, np.array(poses), estimates, maps)
