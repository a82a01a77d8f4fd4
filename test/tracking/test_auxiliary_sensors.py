"""Tests the tracker with an IMU and wheel odometry, on a rendered clip with a one-second blackout."""

from itertools import pairwise

import numpy as np
import pytest
import robot
from robot import CAMERA_FROM_IMU, SMALL_CAMERA, compute_oscillating_pose, simulate_imu, simulate_wheel_odometry
from scenes import compute_max_pose_errors, format_states, render_metric_frames

from xfeat_ros import Imu, InputError, State, Tracker, TrackerConfig
from xfeat_ros.evaluation.paths import compute_ate_m
from xfeat_ros.evaluation.scene import build_room
from xfeat_ros.geometry.se3 import subtract_poses
from xfeat_ros.outputs.odometry import Odometer
from xfeat_ros.tracking.reasons import Reason

FRAME_COUNT = 110
BLACKOUT = range(70, 90)
STAMPS_NS = robot.make_frame_stamps(FRAME_COUNT)
POSES = np.array([compute_oscillating_pose(robot.to_elapsed_s(stamp_ns)) for stamp_ns in STAMPS_NS])


@pytest.fixture(scope="module")
def frames():
    """Return RGB-D frames, black during `BLACKOUT`. The images are then negatives, which the old map cannot match."""
    frames = render_metric_frames(build_room(), POSES, SMALL_CAMERA)
    for index, frame in enumerate(frames[BLACKOUT.start :], BLACKOUT.start):
        frame["image"] = 0 * frame["image"] if index in BLACKOUT else 255 - frame["image"]
    return frames


def create_tracker(sensor, auxiliary_sensors, camera_from_imu=CAMERA_FROM_IMU):
    """Return a tracker with all samples. `auxiliary_sensors` is a string that may contain "imu" and "wheels"."""
    imu = Imu(camera_from_imu) if "imu" in auxiliary_sensors else None
    tracker = Tracker(SMALL_CAMERA, TrackerConfig(sensor=sensor), imu=imu)
    if "imu" in auxiliary_sensors:
        for stamp_ns, reading in zip(*simulate_imu(compute_oscillating_pose, FRAME_COUNT), strict=True):
            tracker.add_imu(stamp_ns, reading[:3], reading[3:])
    if "wheels" in auxiliary_sensors:
        for stamp_ns, pose in zip(*simulate_wheel_odometry(compute_oscillating_pose, FRAME_COUNT), strict=True):
            tracker.add_odometry(stamp_ns, pose)
    return tracker


def track_frames(frames, sensor, auxiliary_sensors, camera_from_imu=CAMERA_FROM_IMU):
    """Return (tracker, results)."""
    tracker = create_tracker(sensor, auxiliary_sensors, camera_from_imu)
    return tracker, [
        tracker.track(frame["image"], stamp_ns, depth=frame["depth"] if sensor == "rgbd" else None)
        for frame, stamp_ns in zip(frames, STAMPS_NS, strict=False)
    ]


def build_odometry_messages(results):
    odometer = Odometer()
    return [odometer.update(result, None, "odom", "camera") for result in results]


def compute_tilt_error_deg(message, true_pose):
    """Return the angle between the camera-frame up vectors of the odometry `message` and of `true_pose` (4, 4)."""
    x, y, z, w = message["pose"]["pose"]["orientation"].values()
    up = 2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)
    return np.degrees(np.arccos(min(1, -true_pose[1, :3] @ up)))


@pytest.mark.parametrize("auxiliary_sensors", ["imu", "wheels", "imu wheels"])
def test_odometry_is_predicted_during_a_blackout_and_continues_in_the_next_segment(frames, auxiliary_sensors):
    results = track_frames(frames, "rgbd", auxiliary_sensors)[1]
    assert format_states(results)[BLACKOUT.start - 1 : BLACKOUT.stop] == "T" + "P" * len(BLACKOUT)
    assert (results[BLACKOUT.start].reason, results[-1].segment) == (Reason.BLANK.value, 1)
    position_error_m, rotation_error_deg = compute_max_pose_errors(results, POSES)
    assert position_error_m < 0.04 and rotation_error_deg < 0.5
    for result in results[BLACKOUT.start : BLACKOUT.stop]:
        true_pose = np.linalg.solve(POSES[result.keyframe_index], POSES[result.frame_index])
        error = subtract_poses(result.relative_pose, true_pose)
        assert error @ np.linalg.solve(result.covariance, error) < 22.5

    messages = build_odometry_messages(results)
    variances = [np.reshape(message["pose"]["covariance"], (6, 6))[:3, :3].trace() for message in messages]
    assert all(before < after for before, after in pairwise(variances[BLACKOUT.start : BLACKOUT.stop + 1]))
    assert variances[-1] < 0.2**2
    for message, before, after in zip(messages[5:], POSES[4:], POSES[5:], strict=False):
        velocity = (after - before)[:3, 3] @ after[:3, :3] * 20
        assert list(message["twist"]["twist"]["linear"].values()) == pytest.approx(velocity, abs=0.1)
    assert (compute_tilt_error_deg(messages[-1], POSES[-1]) < 1) == ("imu" in auxiliary_sensors)


@pytest.mark.parametrize("auxiliary_sensors", ["imu", "wheels"])
def test_mono_starts_a_metric_segment_when_the_scale_is_estimated(frames, auxiliary_sensors):
    tracker, results = track_frames(frames[: BLACKOUT.start], "mono", auxiliary_sensors)
    first = next(result for result in results if result.metric)
    assert (first.state, first.reason, first.is_keyframe) == (State.INITIALIZING, Reason.SCALE_FOUND.value, True)
    assert all(
        result.metric == (result.segment == 1) == (result.frame_index >= first.frame_index) for result in results
    )
    assert 5 < first.frame_index < 60
    assert compute_max_pose_errors(results[first.frame_index :], POSES)[0] < 0.05

    last = results[-1]
    true_depths = frames[BLACKOUT.start - 1]["depth"]
    columns, rows = np.rint(last.features.keypoints).astype(int).clip(0, (479, 359)).T
    assert np.nanmedian(last.depths.positions[:, 2] / true_depths[rows, columns]) == pytest.approx(1, abs=0.04)
    landmark_y_m = (tracker.landmarks() @ POSES[0, :3, :3].T)[:, 1]
    assert np.percentile(landmark_y_m, 95) == pytest.approx(1.3, abs=0.08)  # The floor is at y = 1.3 m.


def test_mono_with_wheel_odometry_stays_metric_across_a_new_map(frames):
    results = track_frames(frames, "mono", "wheels")[1][40:]
    assert all(result.metric and result.pose is not None for result in results)
    assert Reason.NO_SCALE.value in {result.reason for result in results}
    assert compute_ate_m(np.array([result.pose for result in results]), POSES[40:]) < 0.03


def test_wrong_imu_extrinsics_affect_neither_the_poses_nor_the_odom_frame(frames):
    visual_results = track_frames(frames, "rgbd", "", np.eye(4))[1]
    inertial_results = track_frames(frames, "rgbd", "imu", np.eye(4))[1]
    assert format_states(inertial_results) == format_states(visual_results)
    assert "extrinsics are wrong" in inertial_results[-1].aiding.imu_problem and visual_results[-1].aiding is None
    assert inertial_results[-1].pose == pytest.approx(visual_results[-1].pose, abs=0.005)
    visual_error_deg, inertial_error_deg = (
        compute_tilt_error_deg(build_odometry_messages(results)[BLACKOUT.start - 1], POSES[BLACKOUT.start - 1])
        for results in (visual_results, inertial_results)
    )
    assert inertial_error_deg == pytest.approx(visual_error_deg, abs=0.3)


def track_frame(tracker, frames, index, stamp_ns=None):
    depth = frames[index]["depth"] if tracker.config.sensor == "rgbd" else None
    return tracker.track(frames[index]["image"], STAMPS_NS[index] if stamp_ns is None else stamp_ns, depth=depth)


def get_position(message):
    return np.array(list(message["pose"]["pose"]["position"].values()))


def test_predict_state_follows_the_motion_without_frames(frames):
    assert create_tracker("rgbd", "imu wheels").predict_state(STAMPS_NS[0]) is None
    tracker, results = track_frames(frames[:20], "rgbd", "imu wheels")
    assert tracker.predict_state(STAMPS_NS[19] - 1) is None
    assert tracker.predict_state(STAMPS_NS[19]).pose == pytest.approx(results[-1].pose, abs=1e-5)
    for index in range(20, 62):
        state = tracker.predict_state(STAMPS_NS[index])
        error = subtract_poses(state.pose, np.linalg.solve(POSES[0], POSES[index]))
        assert np.linalg.norm(error[:3]) < 0.02 and error @ np.linalg.solve(state.covariance, error) < 22.5
        velocity = (POSES[index + 1] - POSES[index - 1])[:3, 3] @ POSES[index, :3, :3] * 10
        assert state.twist[:3] == pytest.approx(velocity, abs=0.05)
    assert tracker.predict_state(STAMPS_NS[-1] + 10**9) is None


def test_predict_state_changes_no_later_result(frames):
    tracker = create_tracker("rgbd", "imu wheels")
    reference = create_tracker("rgbd", "imu wheels")
    for index in (*range(20), *range(60, 65)):
        assert np.array_equal(track_frame(tracker, frames, index).pose, track_frame(reference, frames, index).pose)
        tracker.predict_state(STAMPS_NS[index] + (2 * 10**9 if index == 19 else 10**7))


@pytest.mark.parametrize("stamp_ns", [0, STAMPS_NS[74], STAMPS_NS[99], STAMPS_NS[75] + 10**15])
def test_one_outlier_stamp_in_a_blackout_does_not_end_the_prediction(frames, stamp_ns):
    tracker = create_tracker("rgbd", "imu wheels")
    results = [track_frame(tracker, frames, index, stamp_ns if index == 75 else None) for index in range(55, 85)]
    assert format_states(results[-9:]) == "P" * 9
    assert compute_max_pose_errors(results[:1] + results[-1:], POSES[55:])[0] < 0.02
    assert not results[-1].aiding.problems


def test_odom_does_not_jump_when_the_pose_returns_to_the_map(frames):
    tracker = Tracker(SMALL_CAMERA, TrackerConfig(sensor="rgbd"))
    for stamp_ns, pose in zip(*simulate_wheel_odometry(compute_oscillating_pose, FRAME_COUNT), strict=True):
        pose[0, 3] += 0.2 * np.clip(robot.to_elapsed_s(stamp_ns) - 0.5, 0, 0.5)  # Nothing can see this slip.
        tracker.add_odometry(stamp_ns, pose)
    frames = [frames[BLACKOUT.start] if 10 < index <= 20 else frame for index, frame in enumerate(frames)]
    results = [track_frame(tracker, frames, index) for index in range(24)]
    assert format_states(results[19:]) == "PPTTT"
    true_step_m = np.linalg.norm((POSES[21] - POSES[20])[:3, 3])
    assert np.linalg.norm((results[21].pose - results[20].pose)[:3, 3]) > true_step_m + 0.03
    before, after = build_odometry_messages(results)[20:22]
    assert np.linalg.norm(get_position(after) - get_position(before)) == pytest.approx(true_step_m, abs=0.01)
    assert after["pose"]["covariance"][0] >= before["pose"]["covariance"][0]


def test_a_reset_keeps_the_heading_of_a_metric_mono_camera(frames):
    tracker, results = track_frames(frames[:45], "mono", "wheels")
    tracker.reset()
    results += [track_frame(tracker, frames, index) for index in range(45, 65)]
    assert all(result.metric for result in results[44:]) and results[45].reason_code is Reason.RESET
    assert compute_max_pose_errors(results[44:], POSES)[1] < 1


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: Imu(np.eye(3)), "camera_from_imu must be 4x4"),
        (lambda: Imu(np.diag([1, 1, -1, 1])), "not a rigid transform"),
        (lambda: Imu(np.full((4, 4), np.nan)), "not a rigid transform"),
        (lambda: Imu(np.eye(4), gyroscope_noise_density=0), "gyroscope_noise_density"),
        (lambda: Tracker(SMALL_CAMERA, imu=np.eye(4)), "must be an Imu"),
        (lambda: Tracker(SMALL_CAMERA).add_imu(0, (0, 0, 0), (0, 0, 9.8)), "extrinsics"),
        (lambda: Tracker(SMALL_CAMERA, imu=Imu(np.eye(4))).add_imu(0, (0, 0), (0, 0, 9.8)), "angular_velocity"),
        (lambda: Tracker(SMALL_CAMERA).add_odometry(np.nan, np.eye(4)), "stamp_ns"),
        (lambda: Tracker(SMALL_CAMERA).add_odometry(0, "pose"), "odom_from_camera"),
    ],
)
def test_errors_name_the_invalid_argument(call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call()
