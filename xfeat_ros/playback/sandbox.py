"""Isolates a DDS domain to this host, and runs the node as a subprocess.

Launch files import this, so it must not need our pip dependencies.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xfeat_ros.utils.errors import InputError

STOP_TIMEOUT_S = 5
DOMAINS = range(20, 100)
# The port mapping of the DDS standard.
FIRST_PORT = 7400
PORTS_PER_DOMAIN = 250
MAX_DOMAIN_ID = 232  # The ports of a higher domain exceed 65535.
# The middlewares that honour ROS_AUTOMATIC_DISCOVERY_RANGE, in order of preference. rmw_zenoh_cpp ignores it and
# connects to the router on this host, which is the robot's.
ISOLATABLE_MIDDLEWARES = ("rmw_fastrtps_cpp", "rmw_cyclonedds_cpp", "rmw_fastrtps_dynamic_cpp")
# These name other hosts, transports or ports, or a discovery server, which also joins domains.
DISCOVERY_VARIABLES = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "ROS_SUPER_CLIENT",
    "ROS2_EASY_MODE",
    "FASTDDS_ENVIRONMENT_FILE",  # Its values override the environment, and Fast DDS reloads it when it changes.
    "FASTDDS_BUILTIN_TRANSPORTS",
    "FASTRTPS_DEFAULT_PROFILES_FILE",
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "RMW_FASTRTPS_USE_QOS_FROM_XML",  # Without the user's profile, it would select fixed-size message buffers.
    "CYCLONEDDS_URI",
)
CYCLONEDDS_LOOPBACK_CONFIG = '<General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces></General>'


def build_isolated_environment(domain_id: str = "") -> dict[str, str]:
    """Return a copy of `os.environ` for a process whose messages must reach no robot.

    Discovery is limited to this host, the user's DDS configuration is ignored, and the domain differs from the
    caller's. An empty `domain_id` selects a domain that no process on this host uses.
    """
    environment = {name: value for name, value in os.environ.items() if name not in DISCOVERY_VARIABLES}
    environment["RMW_IMPLEMENTATION"] = _select_middleware()
    environment["ROS_DOMAIN_ID"] = str(_select_domain_id(domain_id))
    environment["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    environment["SKIP_DEFAULT_XML_FILE"] = "1"  # Fast DDS would load DEFAULT_FAST*_PROFILES.xml from the cwd.
    if os.environ.get("ROS_DISTRO") == "humble":  # It has no discovery range. This variable selects the interface.
        environment["ROS_LOCALHOST_ONLY"] = "1"
    else:  # The discovery range alone lets Cyclone DDS answer a host that lists this one as a static peer.
        environment["CYCLONEDDS_URI"] = CYCLONEDDS_LOOPBACK_CONFIG
    return environment


def isolate_process() -> None:
    """Apply `build_isolated_environment` to this process and its children. Call it before `rclpy.init`."""
    environment = build_isolated_environment()
    if "rclpy" in sys.modules:  # Importing it loads the middleware, which no variable can replace afterwards.
        loaded = sys.modules["rclpy"].get_rmw_implementation_identifier()
        selected = environment["RMW_IMPLEMENTATION"]
        if loaded != selected:
            raise InputError(f"rclpy has loaded {loaded}, which cannot be isolated: set RMW_IMPLEMENTATION={selected}")
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def use_isolatable_middleware() -> None:
    """Set `RMW_IMPLEMENTATION` as `isolate_process` will, for a program that imports rclpy before it calls that."""
    os.environ["RMW_IMPLEMENTATION"] = _select_middleware()


def _select_middleware() -> str:
    """Return `RMW_IMPLEMENTATION` if it can be isolated, or else an installed middleware that can."""
    requested = os.environ.get("RMW_IMPLEMENTATION", "")
    if requested in ISOLATABLE_MIDDLEWARES:
        return requested
    prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    index_pattern = "share/ament_index/resource_index/rmw_typesupport/*"
    installed = {entry.name for prefix in prefixes for entry in Path(prefix).glob(index_pattern)}
    # With no ROS 2 installed, as in the library's tests, no process loads the middleware that is returned.
    for middleware in ISOLATABLE_MIDDLEWARES:
        if middleware in installed or not installed:
            return middleware
    raise InputError(
        f"a replay cannot be isolated from robots on {requested or 'the installed middleware'}: "
        f"install one of {', '.join(ISOLATABLE_MIDDLEWARES)}"
    )


def _select_domain_id(requested: str) -> int:
    caller_domain_id = _read_caller_domain_id()
    if not requested:
        return _find_unused_domain_id(caller_domain_id)
    if not re.fullmatch("[0-9]{1,3}", requested) or int(requested) > MAX_DOMAIN_ID:
        raise InputError(f"domain_id must be an integer from 0 to {MAX_DOMAIN_ID}, not {requested!r}")
    if int(requested) == caller_domain_id:
        raise InputError(
            f"domain_id must be a number other than this shell's {caller_domain_id}, where a robot may be listening"
        )
    return int(requested)


def _read_caller_domain_id() -> int:
    """Return `ROS_DOMAIN_ID` as rcl parses it, with strtoul in base 0: 024 and 0x14 are both 20."""
    value = os.environ.get("ROS_DOMAIN_ID", "").strip() or "0"
    try:
        return int(value, 8 if re.fullmatch("0[0-9]+", value) else 0)
    except ValueError:
        raise InputError(f"ROS_DOMAIN_ID must be an integer, not {value!r}") from None


def _find_unused_domain_id(caller_domain_id: int) -> int:
    sockets = (line for table in Path("/proc/net").glob("udp*") for line in table.read_text().splitlines()[1:])
    ports = (int(line.split()[1].rpartition(":")[2], 16) for line in sockets)
    unused = sorted(set(DOMAINS) - {caller_domain_id, *((port - FIRST_PORT) // PORTS_PER_DOMAIN for port in ports)})
    if not unused:
        raise InputError(f"every ROS domain from {DOMAINS[0]} to {DOMAINS[-1]} has a UDP port in use on this host")
    return unused[os.getpid() % len(unused)]


@contextmanager
def run_node_process(ros_args: Sequence[str] = (), log: IO[Any] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Run the node in a subprocess that writes to `log`. On exit send SIGINT, and SIGKILL after `STOP_TIMEOUT_S`."""
    command = [sys.executable, "-m", "xfeat_ros.ros", "--ros-args", *ros_args]
    process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
