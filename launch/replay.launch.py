"""Plays a bag through the node on simulated time, records the output, and exits.

Everything runs on loopback in a separate ROS domain, so that no recorded goal, TF or clock message reaches a robot.
"""

import json
import math
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import yaml
from ament_index_python import get_package_prefix
from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    GroupAction,
    IncludeLaunchDescription,
    LogInfo,
    OpaqueFunction,
    RegisterEventHandler,
    SetEnvironmentVariable,
    Shutdown,
    UnsetEnvironmentVariable,
)
from launch.event_handlers import OnProcessExit
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.logging import launch_config

from xfeat_ros.playback.sandbox import build_isolated_environment
from xfeat_ros.ros.launch_arguments import check_argument_names, find_command_line_arguments
from xfeat_ros.ros.transport import build_profile_environment

ARGUMENTS = {
    "bag": (None, "The ROS 2 bag to play."),
    "output": ("", "The bag to record, which must not exist. If empty, xfeat_replay_<date and time>."),
    "rate": ("1.0", "The playback speed factor. Lower it if the node drops frames."),
    "domain_id": ("", "The ROS_DOMAIN_ID to replay in, which cannot be this shell's. If empty, an unused one."),
    "image_topic": ("", "The bag's image topic, if it has several."),
    "camera_info_topic": ("", "The bag's CameraInfo topic, if several match."),
    "right_topic": ("", "The bag's right image topic, if its name does not identify it."),
    "right_camera_info_topic": ("", "The right CameraInfo topic, if it is not in right_topic's namespace."),
    "depth_topic": ("", "The bag's depth image topic, if several match."),
    "imu_topic": ("", "The bag's IMU, to play and use it."),
    "accelerometer_topic": ("", "The bag's accelerometer, if imu_topic has the gyroscope alone."),
    "wheel_odom_topic": ("", "The bag's wheel odometry, to play and use it."),
    "sensor": ("", "mono, stereo or rgbd. If empty, from params_file, or else detected from the bag's topics."),
}
DISCOVERY_DELAY_S = "3"  # between the player's publishers appearing and its first message
ACKNOWLEDGEMENT_TIMEOUT_MS = "30000"


def build_player_qos(topic: str) -> dict[str, object]:
    """Return the QoS that replaces the recorded one, which may be best effort or absent.

    Best effort loses large images. tf2 accepts only reliable publishers, and on tf_static only transient-local ones.
    """
    durability = "transient_local" if topic.endswith("/tf_static") else "volatile"
    return {"reliability": "reliable", "durability": durability, "history": "keep_last", "depth": 100}


def check_rate(rate: str) -> None:
    with suppress(ValueError):
        if 0 < float(rate) < math.inf:
            return
    raise ValueError(f"rate must be a positive number, not {rate!r}")


def create_replay_actions(context: LaunchContext) -> list[object]:
    arguments = context.launch_configurations
    program_directory = Path(get_package_prefix("xfeat_ros"), "lib", "xfeat_ros")
    tracker_source = PythonLaunchDescriptionSource(str(Path(__file__).with_name("tracker.launch.py")))
    tracker_arguments = tracker_source.get_launch_description(context).get_launch_arguments()
    known_names = {*ARGUMENTS, *(argument.name for argument in tracker_arguments)}
    check_argument_names(find_command_line_arguments(__file__), known_names)
    bag = str(Path(arguments["bag"]).expanduser())
    output = Path(arguments["output"] or time.strftime("xfeat_replay_%Y%m%d_%H%M%S")).expanduser()
    if output.exists():
        raise FileExistsError(f"output {output} already exists")
    if Path(bag).suffix == ".bag" and Path(bag).is_file():
        raise ValueError(f"bag {bag} is a ROS 1 bag, which ros2 bag cannot play: run xfeat-ros convert on it first")
    check_rate(arguments["rate"])
    environment = build_isolated_environment(arguments["domain_id"]) | build_profile_environment("fastdds_replay.xml")
    # Run as a subprocess, since launch may use a Python interpreter that lacks the package's dependencies.
    option_names = [*(name for name in ARGUMENTS if name.endswith("_topic")), "sensor", "params_file"]
    topic_options = [f"--{name.replace('_', '-')}={arguments[name]}" for name in option_names if arguments.get(name)]
    topics_process = subprocess.run(
        [program_directory / "xfeat-ros", "topics", bag, *topic_options], capture_output=True, text=True
    )
    if topics_process.returncode:
        raise ValueError(
            re.sub(r"--([a-z-]+-topic)", lambda match: match[1].replace("-", "_"), topics_process.stderr.strip())
        )
    topics = json.loads(topics_process.stdout)
    input_topics = {f"{name}_topic": topic for name, topic in topics.items() if name not in ("sensor", "ground_truth")}
    played_topics = [*input_topics.values(), *topics["ground_truth"]]
    qos_file = Path(launch_config.log_dir, "replay_qos.yaml")
    qos_file.write_text(yaml.safe_dump({topic: build_player_qos(topic) for topic in played_topics}))

    namespace = f"/{arguments.get('namespace', '').strip('/')}"
    output_topics = [f"{namespace.rstrip('/')}/xfeat/{name}" for name in ("matches", "features", "keyframe", "odom")]
    recorded_pattern = "|".join(map(re.escape, output_topics + topics["ground_truth"]))
    recorder = ExecuteProcess(
        cmd=["ros2", "bag", "record", "--output", str(output), "--regex", f"^({recorded_pattern})$"],
        output="screen",
        env=environment,
    )
    play_command = ["ros2", "bag", "play", bag, "--clock", "--rate", arguments["rate"], "--delay", DISCOVERY_DELAY_S]
    play_command += ["--wait-for-all-acked", ACKNOWLEDGEMENT_TIMEOUT_MS, "--qos-profile-overrides-path", str(qos_file)]
    play_command += ["--disable-keyboard-controls", "--topics", *played_topics]
    player = ExecuteProcess(
        cmd=play_command, output="screen", env=environment | build_profile_environment("fastdds_replay_player.xml")
    )
    wait_command = [str(program_directory / "wait_for_tracker"), "--ros-args", "-r", f"__ns:={namespace}"]
    wait_until_ready, wait_until_drained = (
        ExecuteProcess(cmd=wait_command, output="screen", env=environment) for _ in range(2)
    )
    final_actions = [
        LogInfo(msg=f"Score it with: xfeat-ros eval {output} --out DIR"),
        Shutdown(reason="the replay has finished"),
    ]
    next_actions = {wait_until_ready: [player], player: [wait_until_drained], wait_until_drained: final_actions}

    def on_exit(event: object, context: LaunchContext) -> list[object]:
        if context.is_shutdown:
            return []
        if event.returncode or event.action not in next_actions:
            raise RuntimeError(f"{event.process_name} ended early, with status {event.returncode}")
        return next_actions[event.action]

    tracker = IncludeLaunchDescription(
        tracker_source,
        launch_arguments=[
            *input_topics.items(),
            ("sensor", topics["sensor"]),
            ("queue_frames", "true"),
            ("use_sim_time", "true"),
        ],
    )
    environment_actions = [
        SetEnvironmentVariable(name, value) for name, value in environment.items() - os.environ.items()
    ]
    environment_actions += [UnsetEnvironmentVariable(name) for name in os.environ.keys() - environment.keys()]
    settings = " ".join(f"{name}={environment[name]}" for name in ("ROS_DOMAIN_ID", "RMW_IMPLEMENTATION"))
    announcement = LogInfo(msg=f"Replaying with {settings}, on this host only")
    return [
        RegisterEventHandler(OnProcessExit(on_exit=on_exit)),
        GroupAction([*environment_actions, tracker]),
        recorder,
        wait_until_ready,
        announcement,
    ]


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_replay_actions)])
