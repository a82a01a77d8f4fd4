"""Runs pose estimation, verification and mapping on simulated features, against the simulator's ground truth."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import robot
from simulator import Simulator, run_estimator

from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.geometry.se3 import scale_translation
from xfeat_ros.mapping.local_map import MAX_KEYFRAME_COUNT

SIMULATORS = {"metric": Simulator(inverse_depth_sigma=0.003), "mono": Simulator()}
MAP_TYPES = pytest.mark.parametrize("map_type", SIMULATORS)
BODY_FROM_CAMERA = build_pose((0.2, -0.1, 0.2), (70, -50, 100))  # a lever of 0.3 m, and a rotation of 132 degrees
FREQUENT_KEYFRAME_PARALLAX_DEG = 0.1


def assert_trajectory_recovered(run, max_position_error_m, max_rotation_error_deg, first_index=0):
    """Compare the frames from `first_index` with their ground truth. A mono run is first scaled to it.

    The rig must have identity extrinsics.
    """
    true_poses = np.linalg.inv(run.frames[0].world_from_body) @ [frame.world_from_body for frame in run.frames]
    positions, true_positions = run.odom_from_bodies[:, :3, 3], true_poses[:, :3, 3]
    scale = 1 if run.maps[0].is_metric else np.linalg.norm(true_positions) / np.linalg.norm(positions)
    assert np.linalg.norm(scale * positions - true_positions, axis=1)[first_index:].max() < max_position_error_m
    assert compute_rotation_errors_deg(run.odom_from_bodies, true_poses)[first_index:].max() < max_rotation_error_deg


@MAP_TYPES
@pytest.mark.parametrize("seed", range(3))
def test_the_trajectory_is_recovered_and_outliers_are_rejected(map_type, seed):
    run = run_estimator(replace(SIMULATORS[map_type], frame_count=40, seed=seed))
    assert len(run.maps) >= 3
    assert run.estimates[-1].pose.has_scale
    assert_trajectory_recovered(run, 0.006, 0.06)
    inliers = np.concatenate([estimate.inliers for estimate in run.estimates])
    is_outlier = np.concatenate(
        [
            run.frames[estimate.frame.index].is_outlier[estimate.matches.indices]
            | run.frames[estimate.keyframe.frame.index].is_outlier[estimate.matches.keyframe_indices]
            for estimate in run.estimates
        ]
    )
    assert inliers[~is_outlier].mean() > 0.95
    assert inliers[is_outlier].mean() < 0.05


def test_translation_does_not_bias_the_readout_time():
    run = run_estimator(replace(SIMULATORS["metric"], readout_s=0.02, frame_count=40), FREQUENT_KEYFRAME_PARALLAX_DEG)
    assert run.maps[-1].calibration.readout_s == pytest.approx(0.02, abs=0.002)


def test_the_readout_time_of_a_rolling_shutter_is_estimated():
    def compute_slow_pose(time_s):
        """A frame's pose against its keyframe models only the rotation during the readout."""
        return scale_translation(0.1, robot.compute_oscillating_pose(time_s))

    simulator = replace(SIMULATORS["metric"], trajectory=compute_slow_pose, readout_s=0.02, frame_count=40)
    run = run_estimator(simulator, FREQUENT_KEYFRAME_PARALLAX_DEG)
    assert run.maps[-1].calibration.readout_s == pytest.approx(0.02, abs=0.002)
    # Until the second keyframe is adjusted, the readout time is unknown and the shutter is uncompensated.
    assert_trajectory_recovered(run, 0.006, 0.06, first_index=run.maps[1].keyframes[-1].frame.index + 1)


@MAP_TYPES
@pytest.mark.parametrize("readout_s", [0, 0.02])
def test_the_choice_of_the_body_frame_does_not_change_the_camera_trajectory(map_type, readout_s):
    camera_from_body = np.linalg.inv(BODY_FROM_CAMERA)
    simulator = replace(SIMULATORS[map_type], readout_s=readout_s)
    lever_simulator = replace(
        simulator,
        trajectory=lambda time_s: simulator.trajectory(time_s) @ camera_from_body,
        body_from_camera=BODY_FROM_CAMERA,
    )
    expected, run = run_estimator(simulator, 0.5), run_estimator(lever_simulator, 0.5)
    assert len(run.maps) == len(expected.maps) >= 4

    # The constant-velocity predictions differ, and Gauss-Newton stops within a fraction of a sigma of the optimum.
    assert run.odom_from_bodies == pytest.approx(expected.odom_from_bodies @ camera_from_body, abs=3e-4)
    local_map, expected_map = run.maps[-1], expected.maps[-1]
    assert local_map.odom_from_cameras == pytest.approx(expected_map.odom_from_cameras, abs=3e-4)
    assert local_map.calibration.readout_s == pytest.approx(expected_map.calibration.readout_s, abs=2e-4)


@pytest.fixture(scope="module", params=SIMULATORS)
def full_map_run(request):
    """Return a run in which several keyframes have left the map.

    Without patches a landmark has at most three observations, so a mono map drifts in proportion to `sigma_px`. A low
    value leaves only the errors that the removal of keyframes would cause.
    """
    simulator = replace(SIMULATORS[request.param], frame_count=40, sigma_px=0.02)
    run = run_estimator(simulator, FREQUENT_KEYFRAME_PARALLAX_DEG)
    assert len(run.maps) >= MAX_KEYFRAME_COUNT + 5
    return run


def list_observations(local_map):
    """Return (landmark id, keyframe id) for each row of the observation table."""
    landmark_ids = local_map.landmarks["id"].repeat(local_map.landmarks["observation_count"])
    keyframe_ids = local_map.keyframe_table["id"][local_map.observations["keyframe"]]
    return list(zip(landmark_ids.tolist(), keyframe_ids.tolist(), strict=True))


def test_the_tables_stay_sorted_and_consistent_when_keyframes_are_removed(full_map_run):
    for count, local_map in enumerate(full_map_run.maps, 1):
        landmarks, observations = local_map.landmarks, local_map.observations
        assert len(local_map.keyframes) == min(count, MAX_KEYFRAME_COUNT)
        assert local_map.keyframe_table["id"].tolist() == [keyframe.frame.index for keyframe in local_map.keyframes]
        assert (np.diff(landmarks["id"]) > 0).all()
        ends = np.cumsum(landmarks["observation_count"])
        assert landmarks["first_observation"].tolist() == [0, *ends[:-1]]
        assert ends[-1] == len(observations)
        assert np.array_equal(observations["keyframe"][landmarks["first_observation"]], landmarks["host"])
        assert list_observations(local_map) == sorted(set(list_observations(local_map)))


def test_a_landmark_keeps_its_id_and_its_observations_until_their_keyframes_are_removed(full_map_run):
    for before, after in pairwise(full_map_run.maps):
        *kept_ids, new_id = after.keyframe_table["id"].tolist()
        host_ids = before.keyframe_table["id"][before.landmarks["host"]]
        is_kept = np.isin(host_ids, kept_ids)
        indices = after.find_landmarks(before.landmarks["id"])
        assert np.array_equal(indices >= 0, is_kept)
        assert np.array_equal(after.keyframe_table["id"][after.landmarks["host"][indices[is_kept]]], host_ids[is_kept])
        assert np.array_equal(after.landmarks["ray"][indices[is_kept]], before.landmarks["ray"][is_kept])
        kept_landmark_ids = set(before.landmarks["id"][is_kept].tolist())
        expected = [pair for pair in list_observations(before) if pair[0] in kept_landmark_ids and pair[1] in kept_ids]
        assert [pair for pair in list_observations(after) if pair[1] != new_id] == expected


def test_each_keypoint_of_a_keyframe_refers_to_a_landmark_of_the_same_scene_point(full_map_run):
    point_indices_by_id = np.concatenate([frame.point_indices for frame in full_map_run.frames])
    for local_map in full_map_run.maps[1:]:
        frame, landmark_ids = local_map.keyframes[-1].frame, local_map.keyframes[-1].keypoints["landmark_id"]
        assert np.array_equal(point_indices_by_id[landmark_ids], full_map_run.frames[frame.index].point_indices)
        assert {(landmark_id, frame.index) for landmark_id in landmark_ids.tolist()} <= set(
            list_observations(local_map)
        )
        assert (landmark_ids < frame.first_id).any()


def test_the_trajectory_is_recovered_when_keyframes_are_removed(full_map_run):
    assert_trajectory_recovered(full_map_run, 0.003, 0.03)
