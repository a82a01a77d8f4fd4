"""Tests the tracker's states, segments, track ids and settings."""

import cv2
import numpy as np
import pytest
from scenes import PERIOD_NS, compute_relative_errors_deg, format_states, render_images, track_images

from xfeat_ros import InputError, Reason, State, Tracker, TrackerConfig
from xfeat_ros.evaluation.scene import CAMERA, Renderer, build_pose, build_room


def make_featureless_images():
    """Return images without a scene: black, white, and strong, weak and blurred noise."""
    rng = np.random.default_rng(0)
    noise = [rng.integers(0, 256, (480, 640), np.uint8) for _ in range(3)]
    return [
        np.zeros((480, 640), np.uint8),
        np.full((480, 640), 255, np.uint8),
        noise[0],
        noise[1] // 64,
        cv2.blur(noise[2], (3, 3)),
    ]


def test_blank_frames_are_lost_and_the_same_segment_continues(walk):
    results = track_images([*walk[0][:2], *make_featureless_images() * 3, walk[0][2]])
    assert format_states(results) == "IT" + "L" * 15 + "T"
    assert all(result.pose is result.relative_pose is result.covariance is None for result in results[2:-1])
    assert {(result.segment, result.num_inliers) for result in results[2:-1]} == {(0, 0)}
    assert results[-1].segment == 0


def test_no_segment_starts_on_a_blank_frame(walk):
    assert format_states(track_images([*make_featureless_images()[:4], *walk[0][:2]])) == "LLLLIT"


def test_a_different_scene_starts_a_new_segment_after_the_relocalisation_timeout(walk):
    rear_images = render_images(build_room(), [build_pose((0.03 * i, 0, 0), (0, 170, 0)) for i in range(13)])
    results = track_images([*walk[0][:2], *rear_images[:3], walk[0][2], *rear_images])
    assert format_states(results) == "IT" + "LLL" + "T" + "L" * 10 + "ITT"
    assert [result.segment for result in results] == [0] * 16 + [1] * 3
    assert results[16].keyframe_stamp_ns is None


@pytest.mark.parametrize(
    ("stamps_s", "expected_segments"),
    [
        ([5, 6, 7, 1, 2, 3], [0, 0, 0, 0, 1, 1]),
        ([1, 2, 4, 3, 5, 6], [0] * 6),
        ([5, 6, 7, 0, 8, 9], [0] * 6),
        ([1, 2, 900, 3, 4, 5], [0] * 6),
        ([0] * 6, [0] * 6),
        ([1, 2, 3, 60, 61, 62], [0] * 6),
    ],
    ids=["jump back", "out of order", "one zero", "one in the future", "all zero", "gap"],
)
def test_only_a_persistent_backward_stamp_jump_starts_a_new_segment(walk, stamps_s, expected_segments):
    tracker = Tracker(CAMERA)
    assert [
        tracker.track(image, stamp_s * 10**9).segment for image, stamp_s in zip(walk[0], stamps_s, strict=False)
    ] == expected_segments


def test_the_reason_code_is_none_exactly_while_tracking(walk):
    results = track_images([*walk[0][:2], 0 * walk[0][0], walk[0][2]])
    assert format_states(results) == "ITLT"
    assert [result.reason_code for result in results] == [Reason.FIRST_FRAME, None, Reason.BLANK, None]
    assert [result.reason for result in results] == ["the tracker has started", "", "the image is blank", ""]


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
def test_the_pose_is_the_adjusted_keyframe_pose_times_the_relative_pose(walk, metric_walks, sensor):
    camera, frames = metric_walks.get(sensor, (CAMERA, [{"image": image} for image in walk[0]]))
    tracker = Tracker(camera, TrackerConfig(sensor=sensor, threads=2, keyframe_parallax_deg=0.4))
    results = [tracker.track(stamp_ns=0, **frames[0])]
    adjusted_count = 0
    for index, frame in enumerate(frames[1:], 1):
        keyframe_poses = {keyframe.frame_index: keyframe.odom_from_camera for keyframe in tracker.snapshot().keyframes}
        results.append(result := tracker.track(stamp_ns=index * PERIOD_NS, **frame))
        assert result.state is State.TRACKING
        odom_from_keyframe = keyframe_poses[result.keyframe_index]
        relative_pose = result.relative_pose.copy()
        if result.unit_translation:  # It has no length, whereas `pose` has a provisional one.
            relative_pose[:3, 3] *= np.linalg.norm(result.pose[:3, 3] - odom_from_keyframe[:3, 3])
        assert result.pose == pytest.approx(odom_from_keyframe @ relative_pose, abs=1e-12)
        adjusted_count += abs(odom_from_keyframe - results[result.keyframe_index].pose).max() > 1e-6
    assert adjusted_count >= 3
    assert not results[-1].unit_translation


def test_a_reset_a_new_size_and_a_new_camera_each_start_a_segment(walk):
    tracker = Tracker(CAMERA)
    first, second, *_ = walk[0]
    results = [tracker.track(first, 0)]
    tracker.reset()
    results += [tracker.track(first, 1), tracker.track(first[::2, ::2], 2), tracker.track(second[::2, ::2], 3)]
    tracker.camera = CAMERA.resize(320, 240)
    results.append(tracker.track(second[::2, ::2], 4))
    assert (format_states(results), [result.segment for result in results]) == ("IIITI", [0, 1, 2, 2, 3])


def test_a_rejected_frame_leaves_the_state_unchanged(walk):
    tracker = Tracker(CAMERA)
    tracker.track(walk[0][0], 0)
    with pytest.raises(InputError, match=r"640x300.*640x480"):
        tracker.track(walk[0][1][:300], 1)
    assert np.array_equal(tracker.track(walk[0][1], 2).relative_pose, track_images(walk[0][:2])[1].relative_pose)


def test_without_a_camera_there_are_matches_but_no_pose(walk):
    results = track_images([walk[0][0], *walk[0]], None)
    assert format_states(results) == "U" * 13
    assert all(result.num_inliers > 100 and result.pose is result.relative_pose is None for result in results[1:])


def test_track_ids_follow_points_across_keyframes(walk):
    results = track_images(walk[0], config=TrackerConfig(keyframe_parallax_deg=0.3))
    for result in results[1:]:
        keyframe, matches = results[result.keyframe_index], result.matches
        assert keyframe.is_keyframe
        assert len(set(result.track_ids)) == result.num_keypoints
        assert np.array_equal(
            result.track_ids[matches.indices] == keyframe.track_ids[matches.keyframe_indices], result.inliers
        )
        assert np.array_equal(result.features.keypoints[matches.indices], matches.points)
        assert np.array_equal(keyframe.features.keypoints[matches.keyframe_indices], matches.keyframe_points)
    assert sum(result.is_keyframe for result in results) >= 4
    _, first_indices, last_indices = np.intersect1d(results[0].track_ids, results[-1].track_ids, return_indices=True)
    motion = np.linalg.inv(walk[1][0]) @ walk[1][-1]
    normals = np.cross(motion[:3, 3], CAMERA.unproject(results[0].features.keypoints[first_indices]))
    rays = CAMERA.unproject(results[-1].features.keypoints[last_indices]) @ motion[:3, :3].T
    errors_px = CAMERA.focal_px * np.abs(np.sum(rays * normals, axis=1)) / np.linalg.norm(normals, axis=1)
    assert len(first_indices) > 30
    assert np.median(errors_px) < 0.3


def test_results_are_identical_for_any_thread_count(walk):
    single_thread_results = track_images(walk[0], config=TrackerConfig(threads=1, keyframe_parallax_deg=0.1))
    tracker = Tracker(CAMERA, TrackerConfig(threads=2, keyframe_parallax_deg=0.1))
    results = []
    background_update_count = 0
    for index, image in enumerate(walk[0]):
        results.append(tracker.track(image, index * PERIOD_NS))
        background_update_count += tracker._mapper._next_map is not None
    assert background_update_count >= 5
    assert np.array_equal([result.pose for result in single_thread_results], [result.pose for result in results])


@pytest.mark.parametrize(
    "convert_image",
    [lambda grey: grey * 4, lambda grey: grey + 29_000, lambda grey: grey / 255],
    ids=["10 bits", "thermal", "float"],
)
def test_high_bit_depth_images_keep_their_contrast(walk, convert_image):
    images = [convert_image(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.uint16)) for image in walk[0][:3]]
    for image in images:
        image[::97, ::89] = 65535  # hot pixels
    results = track_images(images)
    assert format_states(results) == "ITT"
    assert compute_relative_errors_deg(results, walk[1])[0].max() < 0.05


def test_configure_applies_valid_settings_and_keeps_them_after_an_invalid_call(walk):
    tracker = Tracker(CAMERA)
    tracker.track(walk[0][0], 0)
    tracker.configure(TrackerConfig(max_keypoints=300, precision="fp32"))
    with pytest.raises(InputError, match=r"missing\.png"):
        tracker.configure(TrackerConfig(mask="missing.png"))
    result = tracker.track(walk[0][1], 1)
    assert (result.num_keypoints, result.state.name, tracker.backend[-4:]) == (300, "TRACKING", "fp32")


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"max_keypoints": 5}, "from 64 to 8192"),
        ({"max_keypoints": 100.5}, "an integer"),
        ({"threads": True}, "an integer"),
        ({"keyframe_overlap": float("nan")}, "from 0.1"),
        ({"mode": "dense"}, "must be sparse or semi_dense or auto"),
        ({"max_keypoint": 100}, "did you mean max_keypoints"),
    ],
)
def test_invalid_settings_are_rejected_with_the_reason(values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        TrackerConfig.from_mapping(values)


@pytest.mark.parametrize(("stamp_ns", "expected_search_count"), [(3 * 10**8, 1), (0, 0)])
def test_relocalisation_runs_on_a_lost_frame_unless_the_stamp_jumped_back(
    walk, monkeypatch, stamp_ns, expected_search_count
):
    tracker = Tracker(CAMERA)
    calls = []
    monkeypatch.setattr("xfeat_ros.tracking.relocalisation.Relocaliser.relocalise", lambda *args: calls.append(args))
    for index in (1, 2):
        tracker.track(walk[0][index], index * 10**8)
    rear_image = Renderer()(build_room(), build_pose(rotation_deg=(0, 180, 0)))
    assert tracker.track(rear_image, stamp_ns).relative_pose is None
    assert len(calls) == expected_search_count
