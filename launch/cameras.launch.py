"""Starts one tracker for each camera, in a namespace of the camera's name.

Every argument of tracker.launch.py applies to all of them, or, written as front.image_topic, to one.
"""

from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, IncludeLaunchDescription, OpaqueFunction
from launch.launch_description_sources import PythonLaunchDescriptionSource

from xfeat_ros.ros.launch_arguments import (
    check_argument_names,
    find_command_line_arguments,
    is_true,
    read_node_parameters,
)

TRACKER_FILE = str(Path(__file__).with_name("tracker.launch.py"))


def read_camera_names(context: LaunchContext) -> list[str]:
    """Return the names in `cameras`. Raise if an argument is for no camera or is unknown to tracker.launch.py."""
    configurations = context.launch_configurations
    names = configurations["cameras"].replace(",", " ").split()
    if not names or len(set(names)) < len(names):
        raise ValueError(f"cameras must be unique names, such as front,rear; not {configurations['cameras']!r}")
    prefixed_keys = [key for key in configurations if "." in key]
    if unknown := [key for key in prefixed_keys if key.partition(".")[0] not in names]:
        raise ValueError(f"{unknown[0]} has a prefix that is not in cameras: {', '.join(names)}")
    declarations = PythonLaunchDescriptionSource(TRACKER_FILE).get_launch_description(context).get_launch_arguments()
    prefixes = ["", *(f"{name}." for name in names)]
    known_names = {"cameras", *(prefix + declaration.name for prefix in prefixes for declaration in declarations)}
    check_argument_names([*prefixed_keys, *find_command_line_arguments(__file__)], known_names)
    return names


def read_tracker_settings(arguments: dict[str, str]) -> dict[str, object]:
    """Return what `params_file` sets for the tracker with these launch arguments, overridden by them."""
    file = Path(arguments.get("params_file", "")).expanduser()
    files = [file] if file.is_file() else []  # tracker.launch.py reports a missing file.
    parameters = read_node_parameters(files, f"{arguments['namespace']}/xfeat")
    return parameters | {key: value for key, value in arguments.items() if value}


def create_trackers(context: LaunchContext) -> list[GroupAction]:
    configurations = context.launch_configurations
    groups = []
    tf_publisher_names = []
    for name in read_camera_names(context):
        arguments = {"namespace": f"{configurations.get('namespace', '')}/{name}"}
        for key, value in configurations.items():
            if key.startswith(f"{name}."):
                arguments[key.partition(".")[2]] = value
        settings = read_tracker_settings(dict(configurations) | arguments)
        # Each tracker drifts independently, so the default odometry frames differ. A copy of config/tracker.yaml
        # holds the node's default, which does not count as set by the user.
        is_argument = arguments.get("odom_frame") or configurations.get("odom_frame")
        if not is_argument and settings.get("odom_frame", "odom") == "odom":
            arguments["odom_frame"] = f"{name}_odom"
        if is_true(settings.get("publish_tf")):
            tf_publisher_names.append(name)
        source = PythonLaunchDescriptionSource(TRACKER_FILE)
        groups.append(GroupAction([IncludeLaunchDescription(source, launch_arguments=arguments.items())]))
    if len(tf_publisher_names) > 1:
        raise ValueError(
            f"A frame has one parent in TF: set publish_tf for one camera, such as {tf_publisher_names[0]}.publish_tf"
        )
    return groups


def generate_launch_description() -> LaunchDescription:
    cameras = DeclareLaunchArgument("cameras", default_value="front,rear", description="Comma-separated camera names.")
    return LaunchDescription([cameras, OpaqueFunction(function=create_trackers)])
