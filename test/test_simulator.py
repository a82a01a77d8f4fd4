"""Checks that the simulator's IMU and wheel odometry integrate to its trajectory, by the product's own integration."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import robot
from scenes import format_states, render_metric_frames
from simulator import Simulator

from xfeat_ros import Imu, Tracker, TrackerConfig
from xfeat_ros.evaluation.scene import build_pose, build_room
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.inertial.preintegration import preintegrate

SIMULATOR = Simulator(
    camera=robot.SMALL_CAMERA, body_from_camera=build_pose((0.2, -0.1, 0.2), (7, -25, 100)), frame_count=12
)


def integrate_imu(simulator, **options):
    """Return the errors (9,) of the IMU's preintegrated rotation, position and velocity, and their covariance."""
    stamps_ns, values = simulator.simulate_imu(**options)
    readings = SimpleNamespace(
        steps_s=np.diff(stamps_ns) / 1e9, values=(values[:-1] + values[1:]) / 2, at_ends=values[[0, -1]]
    )
    integral = preintegrate(readings, robot.BIASES, Imu(np.eye(4)))

    def compute_imu_state(stamp_ns):
        before, pose, after = (
            simulator.trajectory(robot.to_elapsed_s(stamp_ns) + offset_s) @ simulator.body_from_imu
            for offset_s in (-1e-5, 0, 1e-5)
        )
        return pose, (after - before)[:3, 3] / 2e-5

    (start, start_velocity), (end, end_velocity) = map(compute_imu_state, stamps_ns[[0, -1]])
    period_s = (stamps_ns[-1] - stamps_ns[0]) / 1e9
    world_from_start = start[:3, :3]
    expected = np.linalg.solve(start, end)
    expected[:3, 3] -= (start_velocity * period_s + robot.GRAVITY * period_s**2 / 2) @ world_from_start
    expected_velocity = (end_velocity - start_velocity - robot.GRAVITY * period_s) @ world_from_start
    pose = np.eye(4)
    pose[:3] = np.c_[integral.rotation, integral.increments[:3]]
    position_error, rotation_error = subtract_poses(pose, expected).reshape(2, 3)
    return np.r_[rotation_error, position_error, integral.increments[3:] - expected_velocity], integral.covariance


def test_noise_free_imu_samples_integrate_to_the_trajectory():
    errors, _ = integrate_imu(SIMULATOR, sigmas=0)
    assert errors == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_imu_samples_integrate_to_the_trajectory_within_the_covariance(seed):
    errors, covariance = integrate_imu(replace(SIMULATOR, seed=seed))
    assert 0.1 < errors @ np.linalg.solve(covariance, errors) < 27.9  # the 99.9% quantile for 9 degrees of freedom


def predict_poses(tracker, rendered_count):
    """Return the errors (N, 6) of the poses of `tracker`, whose images are black after the first `rendered_count`."""
    stamps_ns = robot.make_frame_stamps(SIMULATOR.frame_count)
    poses = np.array([SIMULATOR.compute_camera_pose(robot.to_elapsed_s(stamp_ns)) for stamp_ns in stamps_ns])
    frames = render_metric_frames(build_room(), poses[:rendered_count], SIMULATOR.camera)
    black_count = len(poses) - rendered_count
    frames += black_count * [frames[0] | {"image": 0 * frames[0]["image"]}]
    results = [tracker.track(stamp_ns=stamp_ns, **frame) for stamp_ns, frame in zip(stamps_ns, frames, strict=True)]
    assert format_states(results) == "I" + "T" * (rendered_count - 1) + "P" * black_count
    return np.array([subtract_poses(poses[0] @ result.pose, poses[result.frame_index]) for result in results])


def test_the_tracker_follows_the_trajectory_by_wheel_odometry_alone():
    tracker = Tracker(SIMULATOR.camera, TrackerConfig(sensor="rgbd"))
    for stamp_ns, odom_from_camera in zip(*SIMULATOR.simulate_wheel_odometry(scale=1), strict=True):
        tracker.add_odometry(stamp_ns, odom_from_camera)
    assert predict_poses(tracker, 1) == pytest.approx(0, abs=1e-3)


def test_the_tracker_follows_the_rotation_by_the_imu_alone():
    tracker = Tracker(SIMULATOR.camera, TrackerConfig(sensor="rgbd"), imu=Imu(SIMULATOR.camera_from_imu))
    for stamp_ns, reading in zip(*SIMULATOR.simulate_imu(biases=0), strict=True):
        tracker.add_imu(stamp_ns, reading[:3], reading[3:])
    # The IMU predicts only after it has agreed with the camera for several frames.
    assert predict_poses(tracker, 6)[:, 3:] == pytest.approx(0, abs=1e-3)
