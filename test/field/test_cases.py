"""Every field case through the library and `xfeat-ros eval`, and those about transport also through the node."""

import re
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from field_cases import CASES, TRANSPORT_CASE_NAMES
from field_routes import format_states, run_eval, run_library

from xfeat_ros import State
from xfeat_ros.evaluation.pose_errors import compute_direction_errors_deg, compute_rotation_errors_deg
from xfeat_ros.io.messages import build_pose_matrix
from xfeat_ros.playback.sandbox import run_node_process


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


@pytest.fixture(scope="module")
def through_node(ros, tmp_path_factory):
    from node_route import NodeRoute
    from rig import Rig

    rig = Rig()
    log_path = tmp_path_factory.mktemp("field") / "node.log"
    with log_path.open("w") as log, run_node_process([*rig.ros_args, "-p", "base_frame:=''"], log):
        yield NodeRoute(rig)
    rig.destroy_node()
    assert "Traceback" not in log_path.read_text()


def check_rotation(case, matches, estimated, expected):
    """Assert that the rotation error between the relative poses (1, 4, 4) is within the fixed tolerance of `case`."""
    error_deg = compute_rotation_errors_deg(estimated, expected)[0]
    if matches.state != State.ROTATION_ONLY:
        assert error_deg < case.max_error_deg
        return
    assert error_deg < max(case.max_error_deg, case.max_rotation_only_error_deg)
    # The published covariance must also cover any error above the usual tolerance.
    sigma_deg = np.degrees(np.sqrt(matches.relative_pose.covariance[[21, 28, 35]].sum()))
    assert error_deg < max(case.max_error_deg, 3 * sigma_deg)


def check_outputs(case, outputs, error_output):
    """Assert that `outputs` and `error_output` have the states, message, segments and poses that `case` expects."""
    assert re.fullmatch(case.state_pattern, format_states(outputs))
    if case.expected_message:
        assert case.expected_message in error_output
    processed = {
        matches.frame_index: (matches, frame) for matches, frame in zip(outputs, case.frames, strict=True) if matches
    }
    segments = {matches.segment for matches, _ in processed.values() if matches.state != State.LOST}
    assert len(segments) == case.segment_count
    for matches, frame in processed.values():
        estimated = build_pose_matrix(matches.relative_pose.pose.position, matches.relative_pose.pose.orientation)[None]
        if matches.state not in (State.TRACKING, State.ROTATION_ONLY):
            assert np.array_equal(estimated[0], np.eye(4))
            if matches.state == State.UNCALIBRATED and matches.has_keyframe:
                assert sum(map(int, matches.inliers)) > 100
            continue
        expected = np.linalg.solve(processed[matches.keyframe_index][1].true_pose, frame.true_pose)[None]
        check_rotation(case, matches, estimated, expected)
        assert np.max(matches.points) > 0.6 * max(matches.width, matches.height)
        assert matches.metric == (case.sensor != "mono")
        if matches.metric:
            assert estimated[0, :3, 3] == pytest.approx(expected[0, :3, 3], abs=0.01)
        elif matches.state == State.TRACKING:
            assert compute_direction_errors_deg(estimated, expected)[0] < 6
        else:
            assert not estimated[0, :3, 3].any()


def test_library_gives_the_expected_outputs(case):
    outputs, error_output = run_library(case)
    check_outputs(case, outputs, error_output)
    assert case.expected_message or not error_output


def test_eval_gives_the_expected_outputs(case, tmp_path, capsys):
    outputs, error_output = run_eval(case, tmp_path, capsys)
    if outputs is None:  # No frame could have had a pose.
        assert set(case.state_pattern) <= set("DU")
        assert case.expected_message in error_output
    else:
        check_outputs(case, outputs, error_output)


@pytest.mark.parametrize("case_name", TRANSPORT_CASE_NAMES)
def test_node_gives_the_expected_outputs(case_name, through_node):
    case = CASES[case_name]()
    if case.sensor != "mono" and not find_spec("message_filters"):
        pytest.skip("needs message_filters, which the wheels lack")
    check_outputs(case, *through_node(case))


def test_eval_without_camera_info_gives_matches_and_reports_the_missing_calibration(tmp_path, capsys):
    case = CASES["all-zero camera info"]()
    case = replace(
        case, frames=[replace(frame, infos=()) for frame in case.frames], expected_message="no CameraInfo for"
    )
    check_outputs(case, *run_eval(case, tmp_path, capsys))
