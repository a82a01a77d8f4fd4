"""Launch arguments are applied or rejected, never ignored."""

import sys

import pytest

from xfeat_ros.ros.launch_arguments import (
    check_argument_names,
    find_command_line_arguments,
    is_true,
    read_node_parameters,
)

PARAMETER_FILE = """
/**:
  ros__parameters: {sensor: rgbd, odom_frame: shared}
/front/xfeat:
  ros__parameters: {odom_frame: front_vo}
rear:
  xfeat:
    ros__parameters: {publish_tf: true}
/*/other:
  ros__parameters: {sensor: stereo}
"""


@pytest.mark.parametrize(
    ("node_name", "expected"),
    [("/xfeat", {}), ("front/xfeat", {"odom_frame": "front_vo"}), ("//rear/xfeat", {"publish_tf": True})],
)
def test_a_parameter_file_is_read_for_one_node(tmp_path, node_name, expected):
    (file := tmp_path / "parameters.yaml").write_text(PARAMETER_FILE)
    assert read_node_parameters([file], node_name) == {"sensor": "rgbd", "odom_frame": "shared"} | expected


def test_only_the_command_line_of_the_launch_file_itself_is_checked(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ros2", "launch", "xfeat_ros", "tracker.launch.py", "max_keypoints:=500"])
    assert find_command_line_arguments("/share/launch/cameras.launch.py") == []
    with pytest.raises(ValueError, match=r"max_keypoints is not a launch argument.*params_file"):
        check_argument_names(find_command_line_arguments("/share/launch/tracker.launch.py"), ["sensor"])


def test_booleans_are_read_as_yaml():
    assert all(map(is_true, (True, "true", "True", "yes", "on")))
    assert not any(map(is_true, (False, None, "", "false")))
