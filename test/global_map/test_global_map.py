"""Mapping and localisation in a rendered room, through the public `GlobalMap`."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import scenes
from map_clips import (
    CAMERA,
    DISTORTED_CAMERA,
    LAP_POSES,
    MAP_FROM_WORLD,
    PERIOD_NS,
    add_frames,
    build_lap_map,
    build_visit_poses,
    compute_errors_m,
    render_lap,
    track_frames,
    track_lap,
    track_poses,
)

from xfeat_ros import GlobalMap, InputError
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.paths import compute_ate_m
from xfeat_ros.global_map import map_file
from xfeat_ros.global_map.map_file import read_map, write_map


@pytest.fixture(scope="module")
def map_path(tmp_path_factory):
    build_lap_map().save(path := tmp_path_factory.mktemp("map") / "room.map")
    return path


@pytest.fixture(autouse=True)
def propagating_loggers(monkeypatch):
    """launch's pytest plugin turns propagation off in new loggers, and `caplog` depends on it."""
    for name in ("builder", "global_map"):
        monkeypatch.setattr(logging.getLogger(f"xfeat_ros.global_map.{name}"), "propagate", True)


def shift_frames(tracked_frames, transform, **fields):
    """Return `tracked_frames` with `transform` (4, 4) applied to their poses, and with other `fields`."""
    return [(replace(result, pose=transform @ result.pose, **fields), image) for result, image in tracked_frames]


def test_closing_the_loop_halves_the_error_of_a_drifting_lap():
    global_map = GlobalMap(DISTORTED_CAMERA)
    poses = add_frames(global_map, tracked_frames := track_lap(is_distorted=True))
    keyframe_poses = global_map.get_keyframe_poses()
    indices = [stamp_ns // PERIOD_NS for stamp_ns in keyframe_poses]
    odometry = np.array([result.pose for result, _ in tracked_frames])
    corrected_ate_m = compute_ate_m(np.array([*keyframe_poses.values()]), LAP_POSES[indices])
    assert corrected_ate_m < compute_ate_m(odometry[indices], LAP_POSES[indices]) / 2
    assert compute_errors_m(poses, LAP_POSES)[-1] < compute_errors_m(odometry, LAP_POSES)[-1] / 2
    assert all(newer - older > 40 * PERIOD_NS for older, newer in global_map.get_loops())


def test_a_loop_that_the_odometry_contradicts_is_not_closed():
    """The lap's last frames are moved by 3 m, as if another room looked like the first."""
    global_map = GlobalMap(CAMERA)
    add_frames(global_map, track_lap()[:40] + shift_frames(track_lap()[40:], scene.build_pose((0, 3, 0))))
    assert global_map.get_loops() == []
    assert build_lap_map().get_loops()


@pytest.mark.parametrize("lap_fraction", [0.1, 0.45, 0.8])
def test_a_cold_start_is_localised_after_three_frames_agree(map_path, lap_fraction):
    true_poses = build_visit_poses(lap_fraction)
    global_map = GlobalMap.load(map_path, CAMERA)
    poses = add_frames(global_map, track_poses(true_poses))
    assert [pose is not None for pose in poses] == [False] * 2 + [True] * 4
    assert max(errors_m := compute_errors_m(poses, true_poses)) < 0.03
    assert errors_m[-1] / 3 < np.sqrt(np.trace(global_map.covariance[:3, :3])) < 0.05


def test_a_mono_camera_with_another_lens_is_localised_in_metres(map_path):
    true_poses = build_visit_poses(0.3, 8)
    images = scenes.render_images(scene.build_room(), true_poses)
    results = scenes.track_images(images, period_ns=PERIOD_NS)
    poses = add_frames(GlobalMap.load(map_path, scene.CAMERA), zip(results, images, strict=True))
    assert len(errors_m := compute_errors_m(poses, true_poses)) >= 5
    assert max(errors_m) < 0.05


def test_a_camera_that_is_carried_elsewhere_is_found_again_without_a_wrong_pose(map_path):
    true_poses = np.concatenate([build_visit_poses(0.1, 4), build_visit_poses(0.6, 12)])
    poses = add_frames(GlobalMap.load(map_path, CAMERA), track_poses(true_poses))
    assert poses[3] is not None and poses[4] is None and poses[-1] is not None
    assert max(compute_errors_m(poses, true_poses)) < 0.03


def test_localisation_corrects_drifting_odometry(map_path):
    drifting_frames = [
        (replace(result, pose=scene.build_pose((0.004 * index, 0, 0)) @ result.pose), image)
        for index, (result, image) in enumerate(track_lap()[:45])
    ]
    poses = add_frames(GlobalMap.load(map_path, CAMERA), drifting_frames)
    assert len(errors_m := compute_errors_m(poses, LAP_POSES[:45])) == 43
    assert max(errors_m) < 0.07  # The odometry ends 18 cm off.


def test_a_scale_model_of_the_room_is_not_taken_for_it(map_path):
    frames = [frame | {"depth": frame["depth"] / 2} for frame in render_lap()[:5]]
    assert add_frames(GlobalMap.load(map_path, CAMERA), track_frames(frames)) == [None] * 5


def test_a_known_poster_on_an_unknown_wall_is_not_taken_for_the_room(map_path):
    frames = [frame | {"image": frame["image"][::-1].copy()} for frame in 4 * render_lap()[:1]]
    for frame in frames:
        frame["image"][80:240, 112:336] = render_lap()[0]["image"][80:240, 112:336]
    assert add_frames(GlobalMap.load(map_path, CAMERA), track_frames(frames)) == [None] * 4


def test_new_furniture_that_hides_most_of_the_view_is_no_obstacle(map_path):
    true_poses = build_visit_poses(0.0, 1).repeat(10, axis=0)
    rotation, position = true_poses[0, :3, :3], true_poses[0, :3, 3]
    cabinet = scene.Panel(position + rotation @ (-1, -1, 1), rotation @ (1.15, 0, 0), rotation @ (0, 2, 0))
    poses = add_frames(GlobalMap.load(map_path, CAMERA), track_poses(true_poses, [*scene.build_room(), cabinet]))
    assert compute_errors_m(poses, true_poses)[-1] < 0.05


def test_of_two_identical_rooms_none_is_chosen_until_a_hint_selects_one(map_path, tmp_path):
    tables = read_map(map_path)
    second_from_first = scene.build_pose((20, 0, 0))
    for index, keyframe in enumerate(tables.keyframes):
        pose = second_from_first @ keyframe["pose"]
        tables.add_keyframe(0, 0, pose, tables.points[index], tables.retrieval_index.descriptors[index])
    write_map(tmp_path / "twin.map", tables)
    global_map = GlobalMap.load(tmp_path / "twin.map", CAMERA)
    true_poses = build_visit_poses(0.1, 8)
    tracked_frames = track_poses(true_poses)
    assert add_frames(global_map, tracked_frames[:5]) == [None] * 5
    global_map.set_pose_hint(second_from_first @ MAP_FROM_WORLD @ true_poses[4] @ scene.build_pose((0.5, 0, 0.5)))
    pose = add_frames(global_map, tracked_frames[5:])[-1]
    assert pose == pytest.approx(second_from_first @ MAP_FROM_WORLD @ true_poses[-1], abs=0.03)


def test_a_wrong_hint_does_not_prevent_localisation(map_path):
    global_map = GlobalMap.load(map_path, CAMERA)
    global_map.set_pose_hint(scene.build_pose((50, 0, 0)))
    poses = add_frames(global_map, track_poses(true_poses := build_visit_poses(0.1)))
    assert compute_errors_m(poses, true_poses)[-1] < 0.03


def test_a_segment_after_a_loss_has_no_pose_until_it_is_connected_to_the_map(caplog, tmp_path):
    global_map = GlobalMap(CAMERA)
    add_frames(global_map, track_lap()[:25])
    first_stamps = set(global_map.get_keyframe_poses())
    later_frames = shift_frames(track_lap()[40:], scene.build_pose((1, 0, 2), (0, 70, 0)), segment=9)
    assert add_frames(global_map, later_frames[:7]) == [None] * 7
    assert set(global_map.get_keyframe_poses()) == first_stamps
    global_map.save(tmp_path / "parts.map")
    assert "are not connected" in caplog.text
    assert compute_errors_m(add_frames(global_map, later_frames[7:]), LAP_POSES[47:])[-1] < 0.05
    keyframe_poses = global_map.get_keyframe_poses()
    assert len(keyframe_poses) == global_map.keyframe_count
    indices = [stamp_ns // PERIOD_NS for stamp_ns in keyframe_poses]
    assert max(compute_errors_m(keyframe_poses.values(), LAP_POSES[indices])) < 0.06


def test_a_loaded_map_is_extended_in_its_own_frame(tmp_path):
    first_map = GlobalMap(CAMERA)
    add_frames(first_map, track_lap()[:15])
    first_map.save(tmp_path / "site.map")
    global_map = GlobalMap.load(tmp_path / "site.map", CAMERA, extend=True)
    poses = add_frames(global_map, shift_frames(track_lap()[8:45], scene.build_pose((5, 0, 0), (0, 90, 0))))
    assert poses[0] is None
    assert max(compute_errors_m(poses[3:], LAP_POSES[11:45])) < 0.05
    assert len(global_map.get_keyframe_poses()) > 2 * first_map.keyframe_count


def test_a_second_lap_stores_few_points(map_path, tmp_path):
    global_map = GlobalMap.load(map_path, CAMERA, extend=True)
    add_frames(global_map, track_lap())
    global_map.save(tmp_path / "twice.map")
    assert (tmp_path / "twice.map").stat().st_size < 1.3 * map_path.stat().st_size


def test_a_full_map_takes_no_more_keyframes_and_still_opens(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(map_file, "MAX_BYTES", map_file.RESERVED_BYTES + 100_000)
    global_map = GlobalMap(CAMERA)
    assert add_frames(global_map, track_lap()[:30])[-1] is not None
    global_map.save(tmp_path / "full.map")
    assert GlobalMap.load(tmp_path / "full.map", CAMERA).keyframe_count == 2
    assert caplog.text.count("size limit") == 1


def test_bad_input_is_refused(tmp_path):
    result, image = track_lap()[0]
    global_map = GlobalMap(CAMERA)
    with pytest.raises(InputError, match="image has the size"):
        global_map.add_frame(result, image[:200])
    with pytest.raises(InputError, match="map_from_camera"):
        global_map.set_pose_hint(np.zeros((4, 4)))
    with pytest.raises(InputError, match="needs a calibration"):
        GlobalMap(None).add_frame(result, image)
    assert global_map.add_frame(replace(result, metric=False, depths=None), image) is None
    with pytest.raises(InputError, match="no keyframes"):
        global_map.save(tmp_path / "empty.map")
    assert not list(tmp_path.iterdir())
