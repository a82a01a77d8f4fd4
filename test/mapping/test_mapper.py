"""Tests how the mapper handles an invalid bundle adjustment result and an exception, and who waits for it."""

import contextlib
import re
import threading

import numpy as np
import pytest
from scenes import PERIOD_NS, compute_max_pose_errors, format_states, track_metric_frames

from xfeat_ros import Tracker, TrackerConfig
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.mapping import insertion, mapper

ALL_KEYFRAMES_SETTINGS = {"keyframe_parallax_deg": 0.1}
DEADLOCK_TIMEOUT_S = 30


@pytest.mark.parametrize(
    "corrupt_update",
    [
        lambda update: update._replace(odom_from_bodies=update.odom_from_bodies * np.nan),
        lambda update: update._replace(calibration=update.calibration + np.inf),
        lambda update: update._replace(
            odom_from_bodies=update.odom_from_bodies @ build_pose((0.5, 0, 0)), cost_change=1.0
        ),
    ],
    ids=["NaN", "infinite", "cost increase"],
)
def test_an_invalid_adjustment_is_not_applied_to_the_map(monkeypatch, metric_walks, walk, corrupt_update):
    optimise_window = insertion.optimise_window
    monkeypatch.setattr(insertion, "optimise_window", lambda *args: corrupt_update(optimise_window(*args)))
    results = track_metric_frames(metric_walks["rgbd"][1][:8], **ALL_KEYFRAMES_SETTINGS)
    assert format_states(results) == "I" + "T" * 7
    assert all(result.is_keyframe for result in results)
    assert compute_max_pose_errors(results, walk[1])[0] < 0.005


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("failing_index", [1, 6], ids=["synchronous", "background"])
def test_an_exception_in_mapping_is_raised_once_and_a_new_segment_follows(
    monkeypatch, metric_walks, threads, failing_index
):
    def insert_or_raise(local_map, map_insertion):
        if map_insertion.keyframe.frame.stamp_ns == failing_index * PERIOD_NS:
            raise MemoryError
        return insertion.insert_keyframe(local_map, map_insertion)

    monkeypatch.setattr(mapper, "insert_keyframe", insert_or_raise)
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd", threads=threads, **ALL_KEYFRAMES_SETTINGS))
    results = []
    for index, frame in enumerate(metric_walks["rgbd"][1]):
        with contextlib.suppress(MemoryError):
            results.append(tracker.track(stamp_ns=index * PERIOD_NS, **frame))
    assert len(results) == 11
    assert re.fullmatch("IT*IT+", format_states(results))
    assert results[-1].segment == 1
    assert len(tracker.landmarks()) > 500


def test_landmarks_without_wait_returns_the_previous_map_while_the_mapper_is_blocked(monkeypatch, metric_walks):
    has_started = threading.Event()
    may_continue = threading.Event()

    def insert_when_released(local_map, map_insertion):
        has_started.set()
        assert may_continue.wait(DEADLOCK_TIMEOUT_S), "landmarks(wait=False) waited for the mapper"
        return insertion.insert_keyframe(local_map, map_insertion)

    monkeypatch.setattr(mapper, "insert_keyframe", insert_when_released)
    frames = metric_walks["rgbd"][1]
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd", threads=2, **ALL_KEYFRAMES_SETTINGS))
    assert tracker.landmarks(wait=False).shape == (0, 3)
    tracker.track(stamp_ns=0, **frames[0])
    first_landmarks = tracker.landmarks()
    try:
        assert tracker.track(stamp_ns=PERIOD_NS, **frames[1]).is_keyframe
        assert has_started.wait(DEADLOCK_TIMEOUT_S)
        assert np.array_equal(tracker.landmarks(wait=False), first_landmarks)
    finally:
        may_continue.set()
    assert len(tracker.landmarks()) > len(first_landmarks) > 500
    assert np.array_equal(tracker.landmarks(wait=False), tracker.landmarks())
