"""Tests bundle adjustment on random points with known noise, and its Jacobians against finite differences."""

import numpy as np
import pytest
from finite_differences import differentiate
from synthetic_matches import SIGMA_PX, build_correspondences, build_covariances, project_landmarks, sample_landmarks

from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.geometry.rig import CameraRig
from xfeat_ros.geometry.rolling_shutter import compensate_rolling_shutter, compute_row_time
from xfeat_ros.mapping import window_optimiser
from xfeat_ros.mapping.local_map import LocalMap
from xfeat_ros.mapping.online_calibration import OnlineCalibration
from xfeat_ros.mapping.tables import KEYFRAME, LANDMARK, OBSERVATION
from xfeat_ros.mapping.window_equations import Window, build_window_equations, compute_residuals
from xfeat_ros.mapping.window_optimiser import apply_pose_step, build_views, optimise_window

KEYFRAME_COUNT = 4
IS_FREE = np.arange(KEYFRAME_COUNT) > 0
INVERSE_DEPTH_SIGMA = 0.002
BODY_FROM_CAMERAS = {"identity": np.eye(4), "lever": build_pose((0.2, -0.1, 0.2), (70, -50, 100))}
RIGS = pytest.mark.parametrize("body_from_camera", BODY_FROM_CAMERAS.values(), ids=BODY_FROM_CAMERAS)


def simulate_window(rng, hosts, calibration, body_from_camera, offset_jacobians, noise_factor=1.0):
    """Return a map at the true poses and inverse depths, in which every keyframe observes every landmark.

    `hosts` (L,) are ascending. The observations follow the true `calibration` (3,), and the map's own is zero.
    `offset_jacobians` broadcasts to (L, K, 2).
    """
    count = len(hosts)
    rays, inverse_depths = sample_landmarks(rng, count)
    poses = np.array([build_pose(), *(build_pose(rng.normal(0, 0.15, 3), rng.normal(0, 3, 3)) for _ in range(3))])
    table = np.zeros(KEYFRAME_COUNT, KEYFRAME)
    table["odom_from_body"] = poses @ np.linalg.inv(body_from_camera)
    table["angular_velocity"][1:] = rng.normal(0, 0.3, (KEYFRAME_COUNT - 1, 3))
    table["linear_velocity"] = rng.normal(0, 0.5, (KEYFRAME_COUNT, 3))

    landmarks = np.zeros(count, LANDMARK)
    landmarks["id"] = np.arange(count)
    landmarks["host"] = hosts
    landmarks["first_observation"] = KEYFRAME_COUNT * np.arange(count)
    landmarks["observation_count"] = KEYFRAME_COUNT
    observations = np.zeros((count, KEYFRAME_COUNT), OBSERVATION)
    observations["keyframe"] = np.arange(KEYFRAME_COUNT)
    observations["inverse_depth_sigma"] = INVERSE_DEPTH_SIGMA
    observations["offset_jacobian"] = offset_jacobians
    for index, pose in enumerate(poses):
        readout_rotation = calibration[-1] * table["angular_velocity"][index]
        shifted_rays = rays  # from the origin to each landmark, less the camera's translation until its row's time
        for _ in range(3):
            pixels = project_landmarks(shifted_rays, inverse_depths, pose, readout_rotation)
            times_s = calibration[-1] * compute_row_time(pixels[:, 1], CAMERA.height)
            shifted_rays = rays - np.outer(inverse_depths * times_s, table["linear_velocity"][index])
        pixels += noise_factor * SIGMA_PX * rng.standard_normal(pixels.shape)
        rows = build_correspondences(rays, pixels, build_covariances(count)).rows
        observations["row_time"][:, index] = rows["row_time"]
        for column, axes in (("first_weight", rows["long_axis"]), ("second_weight", rows["short_axis"])):
            observations[column][:, index] = axes / np.sum(axes**2, axis=1, keepdims=True)
        points = (shifted_rays / inverse_depths[:, None] - pose[:3, 3]) @ pose[:3, :3]
        observed_inverse_depths = 1 / np.linalg.norm(points, axis=1)
        observations["inverse_depth"][:, index] = observed_inverse_depths
        observed_rays = points * observed_inverse_depths[:, None]
        is_hosted = hosts == index
        raw_rays = compensate_rolling_shutter(observed_rays, rows["row_time"].copy(), -readout_rotation)
        landmarks["ray"][is_hosted] = raw_rays[is_hosted]
        landmarks["row_time"][is_hosted] = rows["row_time"][is_hosted]
        landmarks["inverse_depth"][is_hosted] = observed_inverse_depths[is_hosted]
    observations = observations.ravel()
    observations["inverse_depth"] -= observations["offset_jacobian"] @ calibration[:-1]
    observations["inverse_depth"] += noise_factor * INVERSE_DEPTH_SIGMA * rng.standard_normal(len(observations))
    rig = CameraRig([CAMERA], [body_from_camera])
    return LocalMap(rig, True, OnlineCalibration(np.zeros(3), np.eye(3)), (), table, landmarks, observations, 0.5)


@RIGS
@pytest.mark.parametrize("seed", range(4))
def test_adjustment_recovers_poses_depths_offset_and_readout_time(seed, body_from_camera, monkeypatch):
    rng = np.random.default_rng(seed)
    true_calibration = np.array([0.01, 0, 0.02])
    local_map = simulate_window(rng, np.zeros(300, int), true_calibration, body_from_camera, (1, 0))
    true_poses = local_map.keyframe_table["odom_from_body"] @ body_from_camera
    true_inverse_depths = local_map.landmarks["inverse_depth"].copy()
    for index in np.flatnonzero(IS_FREE):
        initial_pose = true_poses[index] @ build_pose(rng.normal(0, 0.002, 3), rng.normal(0, 0.05, 3))
        local_map.keyframe_table["odom_from_body"][index] = initial_pose @ np.linalg.inv(body_from_camera)
    local_map.landmarks["inverse_depth"] = local_map.observations["inverse_depth"][::KEYFRAME_COUNT]

    update = optimise_window(local_map, IS_FREE)
    poses = update.odom_from_bodies @ body_from_camera
    assert update.is_valid
    assert update.calibration == pytest.approx(true_calibration, abs=1.5e-3)
    assert compute_rotation_errors_deg(poses, true_poses).max() < 0.02
    assert poses[:, :3, 3] == pytest.approx(true_poses[:, :3, 3], abs=1e-3)
    assert 0.5 < np.std((update.inverse_depths - true_inverse_depths[update.landmarks]) / update.sigmas) < 1.6

    monkeypatch.setattr(
        window_optimiser, "apply_pose_step", lambda poses, columns, step: apply_pose_step(poses, columns, step + 0.05)
    )
    assert not optimise_window(local_map, IS_FREE).is_valid


@RIGS
@pytest.mark.parametrize("is_free", [IS_FREE, [True, False, True, True]], ids=["first fixed", "second fixed"])
@pytest.mark.parametrize("hosts", [[0, 1, 2, 3] * 6, [2] * 60], ids=["every host", "more residuals than one buffer"])
def test_the_normal_equations_match_finite_differences_of_the_residuals(body_from_camera, is_free, hosts):
    rng = np.random.default_rng(0)
    count = len(hosts)
    calibration = np.array([0.01, -0.004, 0.02])
    offset_jacobians = rng.uniform(0.5, 1.5, (count, KEYFRAME_COUNT, 2))
    local_map = simulate_window(rng, np.sort(hosts), calibration, body_from_camera, offset_jacobians, 0.01)
    landmarks, observations = local_map.landmarks, local_map.observations
    observations["inverse_depth_sigma"][::5] = np.inf
    columns = np.where(is_free, 6 * np.cumsum(is_free) - 6, -1)
    pose_size = 6 * np.count_nonzero(is_free)
    shared_size = pose_size + len(calibration)
    prior_sigma = 0.01

    def build_window(step):
        """Return the window after `step`: of the free poses, the calibration, and then the inverse depths."""
        poses = local_map.keyframe_table["odom_from_body"].copy()
        apply_pose_step(poses, columns, step)
        return Window(
            build_views(local_map, poses, columns),
            landmarks,
            observations,
            np.arange(count),
            landmarks["inverse_depth"] + step[shared_size:],
            prior_sigma,
            calibration + step[pose_size:shared_size],
        )

    def compute_residual_vector(step):
        window = build_window(step)
        prior_residuals = (window.inverse_depths - landmarks["inverse_depth"]) / prior_sigma
        return np.r_[np.nan_to_num(compute_residuals(window)[0]).ravel(), prior_residuals]

    zero_step = np.zeros(shared_size + count)
    jacobian = differentiate(compute_residual_vector, len(zero_step))
    window = build_window(zero_step)
    system, schur_rows, roots = build_window_equations(
        window, compute_residuals(window)[0], (1.0, 1.0), shared_size + 1
    )

    # The residuals are so small that every robust weight is one. Columns are compared at a norm of one.
    shared = np.c_[jacobian[:, :shared_size], compute_residual_vector(zero_step)]
    by_depths = jacobian[:, shared_size:]
    norms, expected_roots = np.linalg.norm(shared, axis=0), np.linalg.norm(by_depths, axis=0)
    shared /= norms
    assert roots == pytest.approx(expected_roots, rel=1e-3)
    assert system / np.outer(norms, norms) == pytest.approx(shared.T @ shared, abs=1e-3)
    assert schur_rows / norms == pytest.approx((by_depths / expected_roots).T @ shared, abs=3e-4)
