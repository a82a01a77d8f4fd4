"""Conversion of tracking results to `nav_msgs/Odometry`, following REP 103 and REP 105."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scenes import PERIOD_NS, render_metric_frames, track_images, track_metric_frames

from xfeat_ros import InputError, Tracker, TrackerConfig
from xfeat_ros.evaluation.scene import CAMERA, build_pose, build_room
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL, CameraFrames
from xfeat_ros.io.messages import build_pose_matrix
from xfeat_ros.outputs.extrinsics import BaseExtrinsics
from xfeat_ros.outputs.odometry import Odometer

BASE_FROM_CAMERA = build_pose((0.4, 0.1, 0.5), (0, 10, 0)) @ LEVEL_FROM_OPTICAL
SPEED_M_PER_S = 1.2
YAW_RATE_RAD_PER_S = 0.5


@pytest.fixture(scope="module")
def drive():
    """Return (base poses, RGB-D frames) of a robot that drives forwards and turns left."""
    angles = YAW_RATE_RAD_PER_S * np.arange(16) / 30
    base_poses = [
        build_pose(
            SPEED_M_PER_S / YAW_RATE_RAD_PER_S * np.array([np.sin(angle), 1 - np.cos(angle), 0]),
            (0, 0, np.degrees(angle)),
        )
        for angle in angles
    ]
    return base_poses, render_metric_frames(
        build_room(), LEVEL_FROM_OPTICAL.T @ np.array(base_poses) @ BASE_FROM_CAMERA
    )


def compute_odometry(results, base_from_camera=BASE_FROM_CAMERA):
    odometer = Odometer()
    return [odometer.update(result, base_from_camera, "odom", "base_link") for result in results]


def get_pose_matrix(fields):
    return build_pose_matrix(*(SimpleNamespace(**components) for components in fields["pose"]["pose"].values()))


def get_twist(fields):
    return [value for vector in fields["twist"]["twist"].values() for value in vector.values()]


def get_variances(fields, part):
    return fields[part]["covariance"][::7]


def test_pose_and_twist_refer_to_the_base_frame(drive):
    messages = compute_odometry(results := track_metric_frames(drive[1], keyframe_parallax_deg=0.4))
    assert [get_pose_matrix(message) for message in messages] == [pytest.approx(pose, abs=2e-3) for pose in drive[0]]
    for message in messages[1:]:
        assert get_twist(message) == pytest.approx([SPEED_M_PER_S, 0, 0, 0, 0, YAW_RATE_RAD_PER_S], abs=0.03)
        for part in ("pose", "twist"):
            assert np.linalg.eigvalsh(message[part]["covariance"].reshape(6, 6)).min() > 0
    assert get_variances(messages[-1], "twist").max() < 0.1**2
    assert get_variances(messages[0], "twist").min() >= 1e6
    keyframe_variances = [
        get_variances(message, "pose") for message, result in zip(messages, results, strict=True) if result.is_keyframe
    ]
    assert len(keyframe_variances) > 2
    assert (np.diff(keyframe_variances, axis=0)[:, 3:] > 0).all()


def test_without_a_base_odom_still_has_z_up(drive):
    messages = compute_odometry(track_metric_frames(drive[1][:4]), None)
    assert get_pose_matrix(messages[0]) == pytest.approx(LEVEL_FROM_OPTICAL)
    assert get_pose_matrix(messages[3])[0, 3] == pytest.approx(0.1 * SPEED_M_PER_S, abs=0.01)


def test_pose_is_continuous_and_covariance_grows_across_tracking_loss(drive):
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd"))
    frames = drive[1]
    results = [tracker.track(stamp_ns=i * PERIOD_NS, **frames[i]) for i in range(4)]
    results.append(tracker.track(0 * frames[4]["image"], 4 * PERIOD_NS, depth=frames[4]["depth"]))
    tracker.reset()
    results += [tracker.track(stamp_ns=i * PERIOD_NS, **frames[i]) for i in (12, 13)]
    *_, before, lost, after, moving = compute_odometry(results)
    assert lost is None
    assert get_pose_matrix(after) == pytest.approx(get_pose_matrix(before))
    assert get_variances(after, "pose")[:3].min() > (0.9 * SPEED_M_PER_S * 9 / 30) ** 2
    assert (get_twist(after), get_variances(after, "twist").min() >= 1e6) == ([0] * 6, True)
    assert get_twist(moving)[0] == pytest.approx(SPEED_M_PER_S, abs=0.03)


def test_repeated_stamps_give_no_velocity(drive):
    last = compute_odometry([replace(result, stamp_ns=7) for result in track_metric_frames(drive[1][:3])])[-1]
    assert (get_twist(last), get_variances(last, "twist").min() >= 1e6) == ([0] * 6, True)


def test_mono_is_never_published_as_metric(walk):
    assert compute_odometry(track_images(walk[0][:3])) == [None] * 3


@pytest.mark.parametrize("stamps_ms", [[100, 200, 0, 400], [100, 300, 200, 400], [100, 200, 200.001, 9e9]])
def test_outlier_stamp_marks_velocity_as_unknown(metric_walks, stamps_ms):
    odometer = Odometer()
    results = track_metric_frames(metric_walks["rgbd"][1][:4])
    messages = [
        odometer.update(replace(result, stamp_ns=round(1e6 * stamp_ms)), None, "odom", "camera")
        for result, stamp_ms in zip(results, stamps_ms, strict=True)
    ]
    assert [message["twist"]["covariance"][0] for message in messages[2:]] == pytest.approx([1e6, 1e6])


def test_the_first_pose_is_exactly_the_identity(drive):
    first = compute_odometry(track_metric_frames(drive[1][:1]))[0]["pose"]["pose"]
    assert [value for part in first.values() for value in part.values()] == [0, 0, 0, 0, 0, 0, 1]


def test_gravity_direction_detects_a_non_optical_camera_frame():
    def make_result(down):
        return SimpleNamespace(stamp_ns=0, aiding=SimpleNamespace(imu=SimpleNamespace(down=np.array(down))))

    with pytest.raises(InputError, match="optical_frame"):
        BaseExtrinsics(CameraFrames(), "", True).find_base_from_camera(make_result([0, 0, -1]), "camera_link")
    extrinsics = BaseExtrinsics(CameraFrames(), "", True)
    assert (
        extrinsics.find_base_from_camera(make_result([0, 1, 0]), "camera")
        == extrinsics.find_base_from_camera(make_result([0, 0, -1]), "camera")
        == (None, "camera")
    )


def test_planar_odometry_keeps_its_height_roll_and_pitch_despite_wrong_extrinsics(drive):
    odometer = Odometer(is_planar=True)
    base_from_camera = build_pose(rotation_deg=(0, 4, 0)) @ BASE_FROM_CAMERA
    for result, expected_pose in zip(track_metric_frames(drive[1]), drive[0], strict=True):
        message = odometer.update(result, base_from_camera, "odom", "base_link")
        assert get_pose_matrix(message)[2] == pytest.approx([0, 0, 1, 0], abs=1e-9)
        assert get_pose_matrix(message) == pytest.approx(expected_pose, abs=0.015)
        assert get_twist(message)[2:5] == pytest.approx([0, 0, 0], abs=1e-9)


def test_a_planar_tracker_holds_its_poses_to_the_plane_of_the_wheels(drive):
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd", planar=True, keyframe_parallax_deg=1))
    base_from_camera = build_pose(rotation_deg=(0, 3, 0)) @ BASE_FROM_CAMERA
    for index, (base_pose, frame) in enumerate(zip(*drive, strict=True)):
        tracker.add_odometry(index * PERIOD_NS, base_pose @ base_from_camera)
        pose = base_from_camera @ tracker.track(stamp_ns=index * PERIOD_NS, **frame).pose
        assert (pose @ np.linalg.inv(base_from_camera))[2] == pytest.approx([0, 0, 1, 0], abs=1e-6)


def test_a_new_segment_after_a_short_loss_continues_at_the_last_twist(drive):
    blank = drive[1][0] | {"image": 0 * drive[1][0]["image"]}
    negatives = [frame | {"image": 255 - frame["image"]} for frame in drive[1][13:]]  # The old map cannot match them.
    results = track_metric_frames([*drive[1][:5], *[blank] * 8, *negatives])
    message = compute_odometry(results)[-1]
    assert results[-1].segment == 1
    assert get_pose_matrix(message) == pytest.approx(drive[0][-1], abs=0.02)
    assert get_variances(message, "pose")[5] > (YAW_RATE_RAD_PER_S * 9 / 30) ** 2
