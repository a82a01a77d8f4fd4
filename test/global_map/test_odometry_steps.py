"""The steps between results, across losses of tracking."""

import numpy as np
import pytest
from map_clips import CAMERA, LAP_POSES, PERIOD_NS, render_lap

from xfeat_ros import State, Tracker, TrackerConfig
from xfeat_ros.global_map.odometry import Odometry
from xfeat_ros.global_map.uncertain_pose import UncertainPose


def track_through_darkness(has_wheels):
    """Return the results and the steps of 22 frames of the lap. The camera turns by 84° while it sees nothing."""
    tracker, odometry = Tracker(CAMERA, TrackerConfig(sensor="rgbd", threads=1)), Odometry()
    for index, pose in enumerate(LAP_POSES[:25] if has_wheels else []):
        tracker.add_odometry(index * PERIOD_NS, pose)
    results = []
    for index, frame in enumerate(render_lap()[:22]):
        results.append(tracker.track(frame["image"] * (not 5 <= index < 18), index * PERIOD_NS, depth=frame["depth"]))
    assert results[-1].segment > results[0].segment
    return results, list(map(odometry.compute_step, results))


def test_a_new_segment_is_not_connected_to_the_one_before():
    results, steps = track_through_darkness(has_wheels=False)
    assert [step is None for step in steps] == [result.state is State.LOST for result in results]
    assert [step.motion for step in steps if step and step.starts_segment] == [None]


def test_wheels_connect_two_segments_with_a_covariance_that_covers_the_error():
    _, steps = track_through_darkness(has_wheels=True)
    estimate = UncertainPose.from_exact(LAP_POSES[0])
    for step in steps[1:]:
        estimate = estimate.compose(step.motion)
    assert estimate.is_consistent(UncertainPose.from_exact(LAP_POSES[21]))
    assert estimate.pose == pytest.approx(LAP_POSES[21], abs=0.1)
    bridge, *_ = (step.motion for step in steps if step.starts_segment)
    assert np.trace(bridge.covariance) > np.trace(steps[3].motion.covariance + steps[3].frame_covariance)
