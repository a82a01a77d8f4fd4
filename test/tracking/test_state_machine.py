"""Tests the state machine's transitions, without images."""

from types import SimpleNamespace

import pytest

from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.state_machine import (
    MIN_MAP_AGE_FRAMES,
    MOVING_OBJECT_TIMEOUT_FRAMES,
    TIMEOUT_FRAMES,
    Phase,
    StateMachine,
)


def apply_events(events, period_ns=10**7):
    """Return (state machine, last frame) after one frame for each letter of `events`.

    N: new map. P: new map after a tracking loss. R: reset. T: tracked frame. L: lost frame. B: blank frame.
    M: frame occluded by a moving object.
    """
    machine = StateMachine()
    for index, event in enumerate(events):
        frame = SimpleNamespace(index=index, stamp_ns=index * period_ns, image=SimpleNamespace(is_blank=event == "B"))
        frame.features = [] if event == "B" else range(100)
        if event in "NP":
            machine.on_new_map(
                frame, SimpleNamespace(invalidates_map=False, failure=Reason.FEW_INLIERS) if event == "P" else None
            )
        elif event == "T":
            machine.on_tracked(SimpleNamespace(frame=frame, pose=None), is_metric=False)
        elif event == "R":
            machine.reset(Reason.RESET)
        else:
            machine.on_lost(frame, Reason.MOVING_OBJECT if event == "M" else Reason.FEW_INLIERS)
    return machine, frame


@pytest.mark.parametrize(
    ("events", "expected_phase"),
    [
        ("BL", Phase.NO_MAP),
        ("NTLR", Phase.NO_MAP),
        ("BN", Phase.NEW_MAP),
        ("NL", Phase.LOST),
        ("NT", Phase.TRACKING),
        ("NTBBT", Phase.TRACKING),
        ("NT" + "L" * TIMEOUT_FRAMES, Phase.RECENTLY_LOST),
        ("NT" + "L" * (TIMEOUT_FRAMES + 1), Phase.LOST),
        ("NTLM" + "L" * 2 * TIMEOUT_FRAMES, Phase.RECENTLY_LOST),
        ("NT" + "M" * (MOVING_OBJECT_TIMEOUT_FRAMES + 1), Phase.LOST),
        ("NTLBL", Phase.LOST),
        ("PTL", Phase.LOST),
        ("P" + "T" * MIN_MAP_AGE_FRAMES + "L", Phase.RECENTLY_LOST),
    ],
)
def test_events_lead_to_the_expected_phase(events, expected_phase):
    assert apply_events(events)[0].phase is expected_phase


def test_the_recently_lost_phase_also_times_out_by_stamp():
    assert apply_events("NTLL", period_ns=3 * 10**8)[0].phase is Phase.LOST


@pytest.mark.parametrize(
    ("events", "is_scale_lost", "should_discard_map"),
    [
        ("NTL", False, False),
        ("NTBL", False, True),
        ("NTLB", False, False),
        ("NT", True, True),
    ],
)
def test_the_map_is_discarded_only_when_waiting_cannot_recover_it(events, is_scale_lost, should_discard_map):
    machine, frame = apply_events(events)
    estimate = SimpleNamespace(frame=frame, invalidates_map=is_scale_lost, failure=Reason.FEW_INLIERS)
    assert machine.should_discard_map(estimate) == should_discard_map


@pytest.mark.parametrize(
    ("outcomes", "expected"), [("S", True), ("F", False), ("W", False), ("WW", True), ("WFW", False), ("WFS", True)]
)
def test_a_weak_estimate_replaces_the_map_only_when_the_previous_frames_succeeded_too(outcomes, expected):
    """Each letter of `outcomes` is one frame's estimate. S: strong. W: weak. F: failed."""
    machine = StateMachine()
    for index, outcome in enumerate(outcomes, 1):
        keyframe = SimpleNamespace(frame=SimpleNamespace(index=index))
        failure = Reason.FEW_INLIERS if outcome == "F" else None
        previous = SimpleNamespace(index=index - 1)
        estimate = SimpleNamespace(keyframe=keyframe, frame=previous, failure=failure, is_weak=outcome == "W")
        is_confirmed = machine.confirm_new_map(estimate)
    assert is_confirmed == expected
