"""The Fast DDS profiles in `config/`. Launch files import this, so it must not need our pip dependencies."""

import os
from pathlib import Path

from ament_index_python import get_package_share_directory

PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")


def get_profile_path(name: str) -> Path:
    return Path(get_package_share_directory("xfeat_ros"), "config", name)


def build_profile_environment(name: str) -> dict[str, str]:
    """Return the environment variable that selects the profile `name`.

    Kilted renamed the variable, and only one of the two names may be set.
    """
    variable = PROFILE_VARIABLES[os.environ.get("ROS_DISTRO", "") >= "kilted"]
    return {variable: str(get_profile_path(name))}


def build_camera_environment() -> dict[str, str]:
    """Return the environment variable that selects the profile for a process that publishes images."""
    return build_profile_environment("fastdds_large_images.xml")
