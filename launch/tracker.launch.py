"""Starts the tracker node, named xfeat."""

from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from xfeat_ros.ros.launch_arguments import (
    check_argument_names,
    find_command_line_arguments,
    is_true,
    read_node_parameters,
)

CONFIG_DIRECTORY = Path(__file__).parents[1] / "config"
# The topics of each camera driver. Its parameters are in config/presets.
PRESETS = {
    "usb_camera": {"image_topic": "image_raw"},
    "usb_cam": {"image_topic": "camera1/image_raw"},
    "realsense": {
        "image_topic": "camera/camera/color/image_raw",
        "depth_topic": "camera/camera/aligned_depth_to_color/image_raw",
    },
    "realsense_infra": {"image_topic": "camera/camera/infra1/image_rect_raw"},
    "zed": {"image_topic": "zed/zed_node/rgb/color/rect/image", "depth_topic": "zed/zed_node/depth/depth_registered"},
    "oak_d": {"image_topic": "oak/rgb/image_rect", "depth_topic": "oak/stereo/image_raw"},
    "oak_d_v3": {"image_topic": "oak/rgb/image_raw", "depth_topic": "oak/stereo/image_raw"},
    "stereo_rig": {"image_topic": "left/image_raw"},
}
SIGKILL_TIMEOUT_S = "120"  # Saving a large map to a slow disk can outlast the default of 5 s.
STEREO_NAME_PAIRS = (("left", "right"), ("infra1", "infra2"))
ARGUMENTS = {
    "preset": ("", f"Topics and parameters for a {', '.join(PRESETS)}. Other arguments override it."),
    "image_topic": ("", "The camera's Image or CompressedImage topic. If empty, camera/image_raw."),
    "camera_info_topic": ("", "The CameraInfo topic. If empty, camera_info in the image topic's namespace."),
    "right_topic": ("", "The right camera's images. If empty, image_topic with right for left, or the default."),
    "right_camera_info_topic": ("", "The right CameraInfo topic. If empty, camera_info in right_topic's namespace."),
    "depth_topic": ("", "The depth images, registered to the camera's. If empty, the default."),
    "namespace": ("", "The node's namespace."),
    "params_file": ("", "A parameter file, such as a copy of config/tracker.yaml."),
    "rviz": ("false", "true to start RViz too."),
}
# Parameters that are launch arguments too. If one is left empty, the parameter file's value applies.
OVERRIDES = {
    "sensor": (str, "mono, stereo or rgbd."),
    "mode": (str, "sparse, semi_dense or auto."),
    "network": (str, "tiny, small, xfeat or the path of a weights file."),
    "matcher": (str, "nearest or lighterglue."),
    "recovery": (str, "semi_dense or lighterglue."),
    "imu_topic": (str, "The topic of an IMU to use."),
    "accelerometer_topic": (str, "The accelerometer's topic, if imu_topic has the gyroscope alone."),
    "imu_time_offset_s": (float, "Added to the IMU's stamps."),
    "imu_calibration": (str, "A Kalibr chain or a EuRoC sensor.yaml with the IMU's extrinsics, if TF lacks it."),
    "wheel_odom_topic": (str, "The topic of wheel odometry to use."),
    "wheel_time_offset_s": (float, "Added to the wheel odometry's stamps."),
    "threads": (int, "The maximum number of threads that process a frame."),
    "vins": (str, "mono or fusion, to publish tracks for that VINS estimator."),
    "autostart": (bool, "false to wait for a lifecycle manager."),
    "base_frame": (str, "The child frame of the odometry."),
    "odom_frame": (str, "The parent frame of the odometry."),
    "odom_rate_hz": (float, "The rate of the odometry, with an IMU or wheels. 0 is the camera's."),
    "planar": (bool, "true if the base moves in a plane."),
    "publish_tf": (bool, "true to broadcast the odometry on TF."),
    "map_mode": (str, "off, mapping or localization."),
    "map_file": (str, "The map to open, and in mapping to save."),
    "map_frame": (str, "The frame of the map."),
    "rectified": (str, "true if the images are already undistorted, or false."),
    "optical_frame": (str, "false if the images name a link with x forward, as some simulators' do."),
    "queue_frames": (bool, "true to track every frame instead of the newest."),
    "use_sim_time": (bool, "true to follow /clock."),
}
ARGUMENTS |= {
    name: ("", f"{text} If empty, the parameter file's value applies.") for name, (_, text) in OVERRIDES.items()
}


def infer_info_topic(topic: str) -> str:
    """Return the camera_info topic in the namespace of the image `topic`."""
    namespace, slash, _ = topic.removesuffix("/compressed").rpartition("/")
    return f"{namespace}{slash}camera_info"


def infer_right_topic(topic: str) -> str:
    """Return the right image topic for the left image `topic`, or the default if it has no left camera name."""
    candidates = (right.join(topic.rsplit(left, 1)) for left, right in STEREO_NAME_PAIRS if left in topic)
    return next(candidates, "camera/right/image_raw")


def list_parameter_files(preset: str, params_file: str) -> list[Path]:
    """Return the parameter files of `preset` and `params_file`, in that order. An empty argument adds none."""
    if preset and preset not in PRESETS:
        raise ValueError(f"preset must be {' or '.join(PRESETS)}, not {preset!r}")
    files = [CONFIG_DIRECTORY / "presets" / f"{preset}.yaml"] if preset else []
    if params_file:
        files.append(Path(params_file).expanduser())
        if not files[-1].is_file():  # launch_ros would only warn, and run on the defaults.
            raise FileNotFoundError(f"params_file {files[-1]} does not exist")
    return files


def create_rviz_node(arguments: dict[str, str], files: list[Path]) -> Node:
    """Return an RViz node whose fixed frame is that of the landmarks, given the launch `arguments` and `files`."""
    values: dict[str, object] = {"sensor": "mono", "odom_frame": "odom", "use_sim_time": False}
    values |= read_node_parameters(files, f"{arguments['namespace']}/xfeat")
    values |= {name: arguments[name] for name in OVERRIDES if arguments[name]}
    frame = f"{values['odom_frame']}{'_unscaled' if values['sensor'] == 'mono' else ''}"
    return Node(
        package="rviz2",
        executable="rviz2",
        namespace=arguments["namespace"],
        arguments=["--display-config", str(CONFIG_DIRECTORY / "tracker.rviz"), "--fixed-frame", frame],
        parameters=[{"use_sim_time": is_true(values["use_sim_time"])}],
    )


def create_nodes(context: LaunchContext) -> list[Node]:
    check_argument_names(find_command_line_arguments(__file__), ARGUMENTS)
    arguments = dict(context.launch_configurations)
    files = list_parameter_files(arguments["preset"], arguments["params_file"])
    arguments |= {name: arguments[name] or topic for name, topic in PRESETS.get(arguments["preset"], {}).items()}
    image_topic = arguments["image_topic"] or "camera/image_raw"
    right_topic = arguments["right_topic"] or infer_right_topic(image_topic)
    overrides = {
        name: ParameterValue(LaunchConfiguration(name), value_type=value_type)
        for name, (value_type, _) in OVERRIDES.items()
        if arguments[name]
    }
    node = Node(
        package="xfeat_ros",
        executable="tracker_node",
        name="xfeat",
        namespace=arguments["namespace"],
        parameters=[*files, overrides],
        remappings=[
            ("camera/image_raw", image_topic),
            ("camera/camera_info", arguments["camera_info_topic"] or infer_info_topic(image_topic)),
            ("camera/right/image_raw", right_topic),
            ("camera/right/camera_info", arguments["right_camera_info_topic"] or infer_info_topic(right_topic)),
            ("camera/depth/image_raw", arguments["depth_topic"] or "camera/depth/image_raw"),
        ],
        output="screen",
        sigkill_timeout=SIGKILL_TIMEOUT_S,
    )
    return [node, create_rviz_node(arguments, files)] if IfCondition(arguments["rviz"]).evaluate(context) else [node]


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_nodes)])
