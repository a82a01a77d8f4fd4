"""Selects the node's DDS transport, and creates its participants.

A Fast DDS writer locks the shared-memory port of each subscriber on its host, while it holds the send mutex of its
participant and Python's GIL. A subscriber that is suspended with that lock therefore blocks the whole process. UDP has
no such lock, and it also avoids a camera's 512 KB segment, which one colour VGA image overflows.
"""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rclpy.context import Context
from rclpy.expand_topic_name import expand_topic_name
from rclpy.node import Node
from rclpy.utilities import get_rmw_implementation_identifier

from xfeat_ros.ros.node_profile import LOOPBACK_ADDRESS, NodeProfile
from xfeat_ros.ros.transport import PROFILE_VARIABLES, get_profile_path

NODE_NAME = "xfeat"
PACED_TOPICS = ("features", "keyframe", "tracks", "landmarks", "path")  # private topics whose messages can be large
RECEIVE_BUFFER_LIMIT_PATH = Path("/proc/sys/net/core/rmem_max")
# Linux doubles the requested size, so this holds one 1080p colour image, or a 720p image with its depth image.
MIN_RECEIVE_BUFFER_BYTES = 4 << 20
MAX_RECEIVE_BUFFER_BYTES = 32 << 20  # two 4K colour images; the kernel allocates only what is queued
BUILTIN_TRANSPORTS_VARIABLE = "FASTDDS_BUILTIN_TRANSPORTS"
RANGE_VARIABLE = "ROS_AUTOMATIC_DISCOVERY_RANGE"
# Each of these variables can select transports.
USER_TRANSPORT_VARIABLES = (*PROFILE_VARIABLES, "FASTDDS_ENVIRONMENT_FILE", "ROS2_EASY_MODE")
# Half-open ranges of the Fast DDS versions whose XML schema `NodeProfile` follows. A rejected profile would leave
# multicast discovery on, so any other version keeps its defaults.
SUPPORTED_VERSIONS = (((2, 6, 10), (2, 7)), ((2, 14), (3,)), ((3, 2), (4,)))


@dataclass(frozen=True)
class NodeTransport:
    """The default value leaves the middleware as the environment configures it."""

    fast_dds_version: tuple[int, ...] = ()  # empty for another middleware
    profile: NodeProfile | None = None

    @property
    def uses_shared_memory_for_images(self) -> bool:
        return self.profile is not None and self.profile.use_builtin_transports

    def get_environment_overrides(self) -> dict[str, str]:
        """Return the variables to set before `rclpy.init`."""
        if self.profile is None:
            return {}
        # AUTO takes each writer's publish mode from the profile.
        overrides = {"RMW_FASTRTPS_PUBLICATION_MODE": os.environ.get("RMW_FASTRTPS_PUBLICATION_MODE") or "AUTO"}
        # rmw_fastrtps adds shared memory whenever it restricts discovery, so the profile restricts it instead.
        if self.profile.unicast_peers:
            overrides[RANGE_VARIABLE] = "SYSTEM_DEFAULT"
        if (self.profile.unicast_peers or self.profile.loopback_only) and "ROS_LOCALHOST_ONLY" in os.environ:
            overrides["ROS_LOCALHOST_ONLY"] = "0"
        return overrides

    @contextmanager
    def apply_profile(self) -> Iterator[None]:
        """Create the first node of the process inside this context: Fast DDS reads its profile once, at that time."""
        if self.profile is None:
            yield
            return
        with tempfile.NamedTemporaryFile("w", prefix="xfeat_fastdds_", suffix=".xml") as profile_file:
            profile_file.write(self.profile.to_xml())
            profile_file.flush()
            os.environ.update({self._profile_variable: profile_file.name, BUILTIN_TRANSPORTS_VARIABLE: "NONE"})
            yield

    def create_image_node(self, node: Node) -> Node:
        """Return the node that subscribes to images: `node`, or one whose participant also has shared memory."""
        if not self.uses_shared_memory_for_images:
            return node
        os.environ[BUILTIN_TRANSPORTS_VARIABLE] = "SHM"
        return _ImageNode(node)

    def describe_loss_remedy(self) -> str:
        """Return the commands that stop large images from being lost in this configuration."""
        sysctl = f"run `sudo sysctl -w net.core.rmem_max={MAX_RECEIVE_BUFFER_BYTES}` and restart the node"
        if not self.fast_dds_version:
            return f"Enlarge the middleware's receive buffer. To allow that, {sysctl}."
        large_images, lossy_network = (
            f"`export {self._profile_variable}={get_profile_path(name)}`"
            for name in ("fastdds_large_images.xml", "fastdds_lossy_network.xml")
        )
        processes = "the camera" if self.uses_shared_memory_for_images else "the camera and the node"
        remedies = [f"start {processes} after {large_images}"]
        if self.profile and self.profile.receive_buffer_bytes < MAX_RECEIVE_BUFFER_BYTES:
            remedies.insert(0, sysctl)
        return f"On one host, {', or '.join(remedies)}. Across a network, start every process after {lossy_network}."

    @property
    def _profile_variable(self) -> str:
        return PROFILE_VARIABLES[self.fast_dds_version >= (3,)]


class _ImageNode(Node):
    """A hidden node in a context, and so a participant, of its own. It publishes no topic for a subscriber to block."""

    def __init__(self, owner: Node) -> None:
        self._owner = owner
        context = Context()
        context.init(args=[], initialize_logging=False)
        super().__init__(
            f"_{owner.get_name()}_images",
            namespace=owner.get_namespace(),
            context=context,
            enable_rosout=False,
            start_parameter_services=False,
        )

    def get_logger(self) -> Any:
        return self._owner.get_logger()


def select_transport() -> NodeTransport:
    """Return the transport for this process's middleware, environment and arguments."""
    version = _find_fast_dds_version()
    try:
        tempfile.gettempdir()  # raises if `apply_profile` could not write its file
        buffer_limit_bytes = int(RECEIVE_BUFFER_LIMIT_PATH.read_text())
    except FileNotFoundError:
        return NodeTransport(version)
    return NodeTransport(version, select_profile(version, os.environ, sys.argv, buffer_limit_bytes))


def select_profile(
    version: tuple[int, ...], environment: Mapping[str, str], arguments: Sequence[str], buffer_limit_bytes: int
) -> NodeProfile | None:
    """Return the node's profile, or None if the user has selected transports or Fast DDS `version` is unsupported."""
    builtin_transports = environment.get(BUILTIN_TRANSPORTS_VARIABLE, "")
    if (
        not any(first <= version < end for first, end in SUPPORTED_VERSIONS)
        or builtin_transports not in ("", "UDPv4")
        or any(map(environment.get, USER_TRANSPORT_VARIABLES))
        or any(Path().glob("DEFAULT_FAST*_PROFILES.xml"))
    ):
        return None
    profile = NodeProfile(
        major_version=version[0],
        receive_buffer_bytes=min(buffer_limit_bytes, MAX_RECEIVE_BUFFER_BYTES),
        paced_topics=_resolve_paced_topics(arguments),
        # With a small socket buffer, only shared memory can carry large images, given a camera with a large segment.
        use_builtin_transports=buffer_limit_bytes < MIN_RECEIVE_BUFFER_BYTES and not builtin_transports,
    )
    return _restrict_discovery(profile, version, environment)


def _restrict_discovery(
    profile: NodeProfile, version: tuple[int, ...], environment: Mapping[str, str]
) -> NodeProfile | None:
    """Return `profile` with the restriction that rcl and rmw_fastrtps derive from `environment`, or None."""
    is_localhost_only = environment.get("ROS_LOCALHOST_ONLY") == "1"
    if version < (2, 7):  # Humble has no discovery range.
        return replace(profile, loopback_only=is_localhost_only)
    if is_localhost_only and version < (3,):  # Jazzy then ignores the range and the peers; Kilted ignores the variable.
        return replace(profile, unicast_peers=[LOOPBACK_ADDRESS])
    discovery_range = environment.get(RANGE_VARIABLE) or "SUBNET"
    if discovery_range in ("SUBNET", "SYSTEM_DEFAULT"):
        return profile
    if discovery_range == "LOCALHOST":
        hosts = filter(None, environment.get("ROS_STATIC_PEERS", "").split(";"))
        with suppress(OSError, UnicodeError):  # rmw_fastrtps reports a peer that does not resolve.
            return replace(profile, unicast_peers=[*map(socket.gethostbyname, hosts), LOOPBACK_ADDRESS])
    return None


def _find_fast_dds_version() -> tuple[int, ...]:
    """Return the version in the file name of the loaded library, or () for another middleware."""
    if "fastrtps" not in get_rmw_implementation_identifier():  # This call loads the library.
        return ()
    match = re.search(r"/libfast(?:rtps|dds)\.so\.(\d+(?:\.\d+)*)", Path("/proc/self/maps").read_text(errors="replace"))
    return tuple(map(int, match[1].split("."))) if match else ()


def _resolve_paced_topics(arguments: Sequence[str]) -> list[str]:
    """Return the fully qualified names of `PACED_TOPICS` under the remapping rules in `arguments`.

    rcl resolves names only for an existing node, and the profile must be loaded before that.
    """
    matches = filter(None, (re.fullmatch(r"(?:\w+:)?(?:rostopic://)?(\S+):=(\S+)", argument) for argument in arguments))
    rules = [(match[1], match[2]) for match in matches]
    node_name = next((target for source, target in rules if source in ("__node", "__name")), NODE_NAME)
    namespace = next((target for source, target in rules if source == "__ns"), "/")
    topics = {f"~/{name}" for name in PACED_TOPICS}
    topics |= {target for source, target in rules if source.rpartition("/")[2] in PACED_TOPICS}
    resolved_topics = set()
    for topic in topics:
        with suppress(ValueError):  # `rclpy.init` reports an invalid rule.
            resolved_topics.add(expand_topic_name(topic, node_name, namespace))
    return sorted(resolved_topics)
