"""RTAB-Map's mapping and loop closing on the tracker's odometry, for a depth camera."""

from pathlib import Path

from ament_index_python import get_package_share_directory
from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

ARGUMENTS = {
    "image_topic": "camera/image_raw",  # RTAB-Map takes it as rectified.
    "camera_info_topic": "camera/camera_info",
    "depth_topic": "camera/depth/image_raw",
    "base_frame": "base_link",
    "use_sim_time": "false",
    "database_path": "rtabmap.db",  # An existing database is extended.
}


def generate_launch_description() -> LaunchDescription:
    arguments = {name: LaunchConfiguration(name) for name in ARGUMENTS}
    launch_file = Path(get_package_share_directory("xfeat_ros"), "launch", "tracker.launch.py")
    # RTAB-Map adds map to odom, and no other node here broadcasts odom to the base frame.
    tracker = IncludeLaunchDescription(
        PythonLaunchDescriptionSource(str(launch_file)),
        launch_arguments={"sensor": "rgbd", "publish_tf": "true"}.items(),
    )
    parameters = {
        "frame_id": arguments["base_frame"],
        "database_path": arguments["database_path"],
        "use_sim_time": arguments["use_sim_time"],
        "subscribe_depth": True,
        "odom_frame_id": "",  # It then reads the topic, whose covariances signal tracking loss.
        "approx_sync": True,
        "sync_queue_size": 30,  # Images wait for their odometry.
    }
    remappings = {
        "odom": "xfeat/odom",
        "rgb/image": arguments["image_topic"],
        "rgb/camera_info": arguments["camera_info_topic"],
        "depth/image": arguments["depth_topic"],
    }
    rtabmap = Node(
        package="rtabmap_slam",
        executable="rtabmap",
        parameters=[parameters],
        remappings=remappings.items(),
        output="screen",
    )
    declarations = [DeclareLaunchArgument(name, default_value=value) for name, value in ARGUMENTS.items()]
    return LaunchDescription([*declarations, tracker, rtabmap])
