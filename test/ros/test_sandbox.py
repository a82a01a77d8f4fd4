"""The isolation of replays from robots. Every stand-in for a robot is a process of the test, on loopback."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import clips
import pytest
import rclpy
from rig import TIMEOUT_S

from xfeat_ros.playback import sandbox
from xfeat_ros.playback.sandbox import build_isolated_environment
from xfeat_ros.ros.transport import build_profile_environment
from xfeat_ros.utils.errors import InputError

DEMO = Path(__file__).parents[2] / "scripts/demo"
(PROFILE_VARIABLE,) = build_profile_environment("fastdds_replay.xml")
DEFAULT_PROFILE_NAMES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")
# Prints the name of each topic on which a message arrives, until it is terminated.
ROBOT_PROGRAM = """
import rclpy
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Empty
from xfeat_ros.msg import Matches
rclpy.init()
node = rclpy.create_node("robot")
message_types = {"/camera/camera_info": CameraInfo, "/cam/camera_info": CameraInfo, "/xfeat/matches": Matches}
for topic, message_type in (message_types | {"/control": Empty}).items():
    node.create_subscription(message_type, topic, lambda _, topic=topic: print(topic, flush=True), 10)
print("ready", flush=True)
rclpy.spin(node)
"""
CONTROL_PROGRAM = """
import time, rclpy
from std_msgs.msg import Empty
rclpy.init()
publisher = rclpy.create_node("control").create_publisher(Empty, "/control", 10)
while True:
    publisher.publish(Empty())
    time.sleep(0.1)
"""

needs_fastdds = pytest.mark.skipif(
    os.environ["RMW_IMPLEMENTATION"] != "rmw_fastrtps_cpp", reason="tests settings of Fast DDS"
)
needs_ros2_bag = pytest.mark.skipif(not find_spec("ros2bag"), reason="needs ros2 bag, which the wheels lack")


@contextlib.contextmanager
def run_in_background(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def build_profile(rtps_elements):
    return (
        '<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles"><profiles>'
        f'<participant profile_name="user" is_default_profile="true"><rtps>{rtps_elements}</rtps></participant>'
        "</profiles></dds>"
    )


def build_locator(port):
    return f"<locator><udpv4><address>127.0.0.1</address><port>{port}</port></udpv4></locator>"


@pytest.fixture
def peer_socket():
    """A UDP socket that stands in for a discovery server or a static peer."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as peer:
        peer.bind(("127.0.0.1", 0))
        yield peer


def configure_peer(setting, port, directory):
    """Return the variables that make Fast DDS, started in `directory`, send its announcements to `port`."""
    profile_xml = build_profile(f"<builtin><initialPeersList>{build_locator(port)}</initialPeersList></builtin>")
    server = {"ROS_DISCOVERY_SERVER": f"127.0.0.1:{port}"}
    if setting == "discovery_server":
        return server
    if setting == "environment_file":
        (directory / "environment.json").write_text(json.dumps(server))
        return {"FASTDDS_ENVIRONMENT_FILE": str(directory / "environment.json")}
    if setting == "profile_variable":
        (directory / "profile.xml").write_text(profile_xml)
        return {PROFILE_VARIABLE: str(directory / "profile.xml")}
    for name in DEFAULT_PROFILE_NAMES:
        (directory / name).write_text(profile_xml)
    return {"SKIP_DEFAULT_XML_FILE": "0"}


def assert_only_unisolated_process_announces(peer_socket, environment, directory):
    """Check that nothing has arrived so far, and that a process with the same settings and no isolation is seen."""
    peer_socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        peer_socket.recv(4)
    peer_socket.settimeout(TIMEOUT_S)
    with run_in_background([sys.executable, "-c", CONTROL_PROGRAM], env=environment, cwd=directory):
        assert peer_socket.recv(4) == b"RTPS"


def build_replay_command(route, directory, images):
    bag = clips.write_bag(directory / "bag", clips.generate_camera_messages(images), "sqlite3")
    if route == "demo":
        return [DEMO, bag, "--out", directory / "output"]
    return ["ros2", "launch", "xfeat_ros", "replay.launch.py", f"bag:={bag}", f"output:={directory / 'output'}"]


@needs_fastdds
@pytest.mark.parametrize("setting", ["discovery_server", "environment_file", "profile_variable", "default_profile"])
def test_an_isolated_process_sends_nothing_to_a_configured_peer(peer_socket, tmp_path, setting):
    environment = os.environ | configure_peer(setting, peer_socket.getsockname()[1], tmp_path)
    program = "from xfeat_ros.playback.sandbox import isolate_process; isolate_process()\n"
    program += "import rclpy; rclpy.init(); rclpy.spin_once(rclpy.create_node('player'), timeout_sec=1)"
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=tmp_path, check=True)
    assert_only_unisolated_process_announces(peer_socket, environment, tmp_path)


@needs_fastdds
@pytest.mark.parametrize("route", ["demo", pytest.param("launch", marks=needs_ros2_bag)])
def test_no_process_of_a_replay_uses_the_users_settings(peer_socket, tmp_path, walk, route):
    environment = dict(os.environ)
    for setting in ("environment_file", "default_profile"):
        environment |= configure_peer(setting, peer_socket.getsockname()[1], tmp_path)
    command = build_replay_command(route, tmp_path, walk[0][:3])
    # ros2 launch itself loads the middleware that it is given, so it cannot be given one that is not installed.
    middleware = {"RMW_IMPLEMENTATION": "rmw_zenoh_cpp"} if route == "demo" else {}
    subprocess.run(command, env=environment | middleware, cwd=tmp_path, check=True, timeout=TIMEOUT_S)
    assert_only_unisolated_process_announces(peer_socket, environment, tmp_path)


@needs_fastdds
@pytest.mark.parametrize("route", ["demo", pytest.param("launch", marks=needs_ros2_bag)])
def test_a_replay_ignores_a_robot_on_another_host_that_discovers_it(tmp_path, walk, route):
    # Fast DDS identifies a host by the first four bytes of the GUID prefix, so this robot counts as another host.
    (tmp_path / "robot.xml").write_text(build_profile("<prefix>72.6f.62.6f.74.00.00.00.00.00.00.01</prefix>"))
    robot_environment = build_isolated_environment()
    domain_id = robot_environment["ROS_DOMAIN_ID"]
    command = build_replay_command(route, tmp_path, walk[0][:3])
    if route == "launch":
        command.append(f"domain_id:={domain_id}")
    else:  # The demo has no option for the domain, and cannot see that another host uses the one that it selects.
        program = "from xfeat_ros.playback import demo, sandbox\n"
        program += f"sandbox._find_unused_domain_id = lambda _: {domain_id}; raise SystemExit(demo.main())"
        command[:1] = [sys.executable, "-c", program]
    with run_in_background(
        [sys.executable, "-c", ROBOT_PROGRAM],
        env=robot_environment | {PROFILE_VARIABLE: str(tmp_path / "robot.xml")},
        stdout=subprocess.PIPE,
    ) as robot:
        assert robot.stdout.readline() == "ready\n"
        subprocess.run(command, check=True, timeout=TIMEOUT_S)
        with run_in_background([sys.executable, "-c", CONTROL_PROGRAM], env=robot_environment):
            assert select.select([robot.stdout], [], [], TIMEOUT_S)[0]
            assert robot.stdout.readline() == "/control\n"


def install_middlewares(monkeypatch, prefix, names):
    """Make `prefix` the only ament prefix, with an index that lists these middlewares."""
    index = prefix / "share/ament_index/resource_index/rmw_typesupport"
    index.mkdir(parents=True)
    for name in names:
        (index / name).touch()
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(prefix))


@pytest.mark.parametrize(
    ("requested", "installed", "expected"),
    [
        ("rmw_zenoh_cpp", ["rmw_zenoh_cpp", "rmw_cyclonedds_cpp", "rmw_fastrtps_cpp"], "rmw_fastrtps_cpp"),
        ("rmw_connextdds", ["rmw_connextdds", "rmw_cyclonedds_cpp"], "rmw_cyclonedds_cpp"),
        ("rmw_cyclonedds_cpp", ["rmw_cyclonedds_cpp", "rmw_fastrtps_cpp"], "rmw_cyclonedds_cpp"),
        ("", ["rmw_zenoh_cpp", "rmw_fastrtps_cpp"], "rmw_fastrtps_cpp"),
    ],
)
def test_the_selected_middleware_can_be_isolated(monkeypatch, tmp_path, requested, installed, expected):
    install_middlewares(monkeypatch, tmp_path, installed)
    monkeypatch.setenv("RMW_IMPLEMENTATION", requested)
    assert build_isolated_environment()["RMW_IMPLEMENTATION"] == expected


@pytest.mark.parametrize("requested", ["rmw_zenoh_cpp", ""])
def test_a_replay_is_rejected_if_only_zenoh_is_installed(monkeypatch, tmp_path, requested):
    install_middlewares(monkeypatch, tmp_path, ["rmw_zenoh_cpp", "rmw_implementation"])
    monkeypatch.setenv("RMW_IMPLEMENTATION", requested)
    with pytest.raises(InputError, match=r"cannot be isolated.*install one of rmw_fastrtps_cpp"):
        build_isolated_environment()


def test_isolate_process_rejects_a_process_that_has_loaded_another_middleware(monkeypatch):
    monkeypatch.setattr(rclpy, "get_rmw_implementation_identifier", lambda: "rmw_zenoh_cpp")
    with pytest.raises(InputError, match="rclpy has loaded rmw_zenoh_cpp"):
        sandbox.isolate_process()


@pytest.mark.parametrize("distro", ["humble", "jazzy"])
def test_cyclone_dds_is_limited_to_loopback_by_exactly_one_setting(monkeypatch, distro):
    # Cyclone DDS rejects a configuration that selects an interface twice.
    monkeypatch.setenv("ROS_DISTRO", distro)
    monkeypatch.setenv("CYCLONEDDS_URI", "file:///robot/cyclonedds.xml")
    monkeypatch.delenv("ROS_LOCALHOST_ONLY", raising=False)
    environment = build_isolated_environment()
    expected = (None, "1") if distro == "humble" else (sandbox.CYCLONEDDS_LOOPBACK_CONFIG, None)
    assert (environment.get("CYCLONEDDS_URI"), environment.get("ROS_LOCALHOST_ONLY")) == expected


@pytest.mark.parametrize(("caller", "requested"), [("20", "20"), ("024", "20"), ("0x14", "20"), ("", "0")])
def test_the_callers_domain_is_rejected_in_any_notation(monkeypatch, caller, requested):
    monkeypatch.setenv("ROS_DOMAIN_ID", caller)
    with pytest.raises(InputError, match=f"other than this shell's {requested},"):
        build_isolated_environment(requested)


def test_a_domain_id_with_a_leading_zero_does_not_reach_rcl_as_octal(monkeypatch):
    monkeypatch.setenv("ROS_DOMAIN_ID", "20")
    assert build_isolated_environment("024")["ROS_DOMAIN_ID"] == "24"


@pytest.mark.parametrize("domain_id", ["233", "-1", "0x14", "1.5", "²"])
def test_an_invalid_domain_id_is_rejected(domain_id):
    with pytest.raises(InputError, match="domain_id must be an integer from 0 to 232"):
        build_isolated_environment(domain_id)


def test_an_invalid_domain_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("ROS_DOMAIN_ID", "robot")
    with pytest.raises(InputError, match="ROS_DOMAIN_ID must be an integer, not 'robot'"):
        build_isolated_environment()


def test_a_domain_with_a_port_in_use_is_not_selected(monkeypatch):
    domain_id = int(build_isolated_environment()["ROS_DOMAIN_ID"])
    monkeypatch.setattr(sandbox, "DOMAINS", range(domain_id, domain_id + 1))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as participant:
        participant.bind(("127.0.0.1", sandbox.FIRST_PORT + sandbox.PORTS_PER_DOMAIN * domain_id + 200))
        with pytest.raises(InputError, match="has a UDP port in use"):
            build_isolated_environment()
