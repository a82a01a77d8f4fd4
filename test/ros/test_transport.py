"""The node's DDS transport: suspended subscribers, large images, and the user's own settings."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from ament_index_python import get_package_share_directory
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from xfeat_ros.msg import Features

from xfeat_ros.ros import node_transport
from xfeat_ros.ros.node_transport import MIN_RECEIVE_BUFFER_BYTES, NodeTransport, select_profile
from xfeat_ros.ros.transport import PROFILE_VARIABLES, build_profile_environment

HUMBLE, JAZZY, KILTED = (2, 6, 10), (2, 14, 5), (3, 2, 2)  # their versions of Fast DDS
SMALL_BUFFER_BYTES = 212_992  # net.core.rmem_max of many kernels
HOST_BUFFER_BYTES = int(node_transport.RECEIVE_BUFFER_LIMIT_PATH.read_text())
LOCALHOST = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
# More than the node's history for a subscriber. A blocked writer waits 1 s for each, so the rig would time out.
FRAME_COUNT = 130

# The real node, reading the kernel's limit from the file in its first argument.
NODE_PROGRAM = """
import pathlib, sys
from xfeat_ros.ros import __main__, node_transport
node_transport.RECEIVE_BUFFER_LIMIT_PATH = pathlib.Path(sys.argv.pop(1))
sys.exit(__main__.main())
"""
SUBSCRIBER_PROGRAM = """
import pathlib, rclpy
from xfeat_ros.msg import Features, Matches
rclpy.init()
node = rclpy.create_node("suspended")
node.create_subscription(Features, "xfeat/features", lambda _: pathlib.Path("received").touch(), 1)
node.create_subscription(Matches, "xfeat/matches", lambda _: None, 1)
rclpy.spin(node)
"""
# A best-effort camera on Fast DDS's defaults. For each input line it sends a 720p colour image and prints a line.
CAMERA_PROGRAM = """
import array, sys, rclpy
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
rclpy.init()
publisher = rclpy.create_node("camera").create_publisher(Image, "camera/image_raw", qos_profile_sensor_data)
image = Image(width=1280, height=720, step=3840, encoding="rgb8", data=array.array("B", bytes(3840 * 720)))
for line in sys.stdin:
    image.header.stamp.sec = int(line)
    publisher.publish(image)
    print(flush=True)
"""


@pytest.fixture
def run_program(rig, tmp_path):
    """Return a function that starts a Python program in the rig's namespace. The test's end kills it."""
    with ExitStack() as stack:

        def start_program(program, *arguments, environment=None, **options):
            command = [sys.executable, "-c", program, *arguments, "--ros-args", *rig.ros_args]
            process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | (environment or {}), **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_program


@pytest.fixture
def start_with_limit(run_program, tmp_path):
    """Return a function that starts the node as on a host whose net.core.rmem_max is `buffer_bytes`."""

    def start_node(buffer_bytes, environment=None):
        (tmp_path / "rmem_max").write_text(str(buffer_bytes))
        return run_program(NODE_PROGRAM, "rmem_max", environment=environment)

    return start_node


@contextmanager
def suspend_inside_read(process):
    """Stop `process` with the mutexes of its shared-memory ports locked, as they are while it reads from them.

    A signal alone hits that moment too rarely for a test. Yields a function that returns whether another Fast DDS
    thread has waited for one of the mutexes, which shows that they are the right ones.
    """
    libc = ctypes.CDLL(None)
    open_paths = (os.path.realpath(path) for path in Path(f"/proc/{process.pid}/fd").iterdir())
    mutexes = []
    for match in filter(None, (re.fullmatch(r"(/dev/shm/fast\w+_port\d+)_el", path) for path in open_paths)):
        words = np.memmap(match[1], np.uint32)
        # A port's last process-shared mutex guards its queue. glibc stores that type, 128, in a mutex's fifth word.
        mutexes.append(words[np.flatnonzero(words == 128)[-1] - 4 :])
    addresses = [ctypes.c_void_p(mutex.ctypes.data) for mutex in mutexes]
    assert {libc.pthread_mutex_lock(address) for address in addresses} == {0}
    process.send_signal(signal.SIGSTOP)
    try:
        yield lambda: any(mutex[0] == 2 for mutex in mutexes)
    finally:
        for address in addresses:
            libc.pthread_mutex_unlock(address)
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("buffer_bytes", [MIN_RECEIVE_BUFFER_BYTES, SMALL_BUFFER_BYTES])
def test_a_subscriber_that_is_suspended_at_any_moment_does_not_stop_the_node(
    rig, walk, tmp_path, run_program, start_with_limit, buffer_bytes
):
    start_with_limit(buffer_bytes)
    subscriber = run_program(SUBSCRIBER_PROGRAM)
    features = rig.collect_messages(Features, "xfeat/features")
    rig.connect_camera()
    rig.publish_camera_info()
    image = walk[0][0][::2, ::2, 0]
    rig.wait_until(lambda: rig.track_image(image) and (tmp_path / "received").exists())
    for _ in range(20):
        rig.track_image(image)  # The subscriber is now receiving this frame's messages.
        subscriber.send_signal(signal.SIGSTOP)
        rig.track_image(image)
        subscriber.send_signal(signal.SIGCONT)
    with suspend_inside_read(subscriber) as is_contended:
        expected_count = len(rig.matches) + FRAME_COUNT
        rig.wait_until(lambda: rig.track_image(image) and len(rig.matches) >= expected_count)
        rig.wait_until(lambda: features and features[-1].header == rig.matches[-1].header)
        rig.wait_until(is_contended)  # by the rig's own port watchdog


@pytest.mark.skipif(HOST_BUFFER_BYTES < MIN_RECEIVE_BUFFER_BYTES, reason="needs net.core.rmem_max of at least 4 MiB")
def test_best_effort_720p_images_arrive_even_while_the_node_is_not_scheduled(rig, start, run_program):
    node = start()
    camera = run_program(CAMERA_PROGRAM, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    stamps_s = iter(range(1, 10**6))

    def send_image():
        print(stamp_s := next(stamps_s), file=camera.stdin)
        camera.stdout.readline()
        return stamp_s * 10**9

    rig.wait_until(lambda: send_image() and rig.spin_until(lambda: rig.matches, 0.5))
    rig.wait_for_matches(send_image())
    for _ in range(5):
        node.send_signal(signal.SIGSTOP)
        stamp_ns = send_image()
        node.send_signal(signal.SIGCONT)
        rig.wait_for_matches(stamp_ns)


def test_with_a_small_buffer_a_camera_with_the_large_segment_still_delivers(rig, start_with_limit):
    node = start_with_limit(SMALL_BUFFER_BYTES)
    rig.connect_camera(qos=qos_profile_sensor_data)  # The rig has fastdds_large_images.xml.
    image = np.zeros((720, 1280, 3), np.uint8)
    rig.wait_until(lambda: rig.send_image(image) and rig.spin_until(lambda: rig.matches, 0.5))
    node.send_signal(signal.SIGSTOP)
    stamp_ns = rig.send_image(image)
    node.send_signal(signal.SIGCONT)
    rig.wait_for_matches(stamp_ns)
    node.send_signal(signal.SIGINT)
    assert node.wait() == 0


def test_lost_images_are_a_warning_with_the_commands_to_run(rig, walk, start_with_limit):
    start_with_limit(SMALL_BUFFER_BYTES)
    rig.connect_camera()
    rig.publish_camera_info()
    image = walk[0][0][::2, ::2, 0]
    for index in range(60):
        if index % 4:
            rig.track_image(image)
        else:
            next(rig.stamps_ns)
    status = rig.wait_for_status(lambda status: "do not arrive" in status["message"])
    assert status["level"] == DiagnosticStatus.WARN
    assert "`sudo sysctl -w net.core.rmem_max=" in status["message"]
    profile_paths = re.findall(r"`export FAST\w+_DEFAULT_PROFILES_FILE=(.+?)`", status["message"])
    assert [Path(path).is_file() for path in profile_paths] == [True, True]


def test_visualisations_too_large_for_the_frame_rate_are_skipped(rig, start):
    start()
    visualisations = rig.collect_messages(Image, "xfeat/tracks")
    rig.connect_camera()
    rig.stamps_ns = iter(range(10**9, 10**10, 50_000_000))
    for expected_count in (1, 1, 2, 2, 3):
        rig.track_image(np.zeros((720, 1280), np.uint8))
        rig.wait_until(lambda count=expected_count: len(visualisations) >= count)
    assert [image.header for image in visualisations] == [matches.header for matches in rig.matches[::2]]


@pytest.mark.parametrize(
    ("buffer_bytes", "environment"),
    [
        (MIN_RECEIVE_BUFFER_BYTES, {}),
        (MIN_RECEIVE_BUFFER_BYTES, {"ROS_STATIC_PEERS": "localhost"}),
        (SMALL_BUFFER_BYTES, {"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"}),
    ],
)
def test_the_node_uses_udp_alone_and_joins_no_multicast_group(rig, walk, start_with_limit, buffer_bytes, environment):
    node = start_with_limit(buffer_bytes, environment)
    rig.connect_camera()
    rig.track_image(walk[0][0])
    assert "/dev/shm/fast" not in Path(f"/proc/{node.pid}/maps").read_text()
    sockets = Path(f"/proc/{node.pid}/net/udp").read_text().splitlines()[1:]
    ports = {int(line.split()[1].partition(":")[2], 16) for line in sockets}
    multicast_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])
    assert os.environ.get("ROS_DISTRO") == "humble" or multicast_port not in ports  # Humble's is on loopback.


@pytest.mark.parametrize(
    "environment",
    [
        *({variable: "mine.xml"} for variable in PROFILE_VARIABLES),
        *({"FASTDDS_BUILTIN_TRANSPORTS": value} for value in ("SHM", "LARGE_DATA", "UDPv4?max_msg_size=1400")),
        {"FASTDDS_ENVIRONMENT_FILE": "environment.json"},
        {"ROS2_EASY_MODE": "127.0.0.1"},
        {"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF"},
        {"ROS_AUTOMATIC_DISCOVERY_RANGE": "localhost"},
    ],
)
def test_the_users_transport_settings_are_not_overridden(environment):
    assert select_profile(JAZZY, {}, [], MIN_RECEIVE_BUFFER_BYTES)
    assert select_profile(JAZZY, environment, [], MIN_RECEIVE_BUFFER_BYTES) is None
    assert NodeTransport(JAZZY, None).get_environment_overrides() == {}


def test_a_default_profile_in_the_working_directory_is_not_overridden(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("DEFAULT_FASTRTPS_PROFILES.xml").touch()
    assert select_profile(JAZZY, {}, [], MIN_RECEIVE_BUFFER_BYTES) is None


@pytest.mark.parametrize("version", [(), (2, 6, 7), (2, 10, 4), (4, 0, 0)])
def test_discovery_stays_restricted_on_an_unknown_middleware(version):
    assert select_profile(version, LOCALHOST, [], MIN_RECEIVE_BUFFER_BYTES) is None


@pytest.mark.parametrize(
    ("version", "environment", "expected_peers", "expected_loopback_only"),
    [
        (JAZZY, {"ROS_STATIC_PEERS": "127.0.0.2"}, [], False),
        (JAZZY, LOCALHOST | {"ROS_STATIC_PEERS": "127.0.0.2;"}, ["127.0.0.2", "127.0.0.1"], False),
        (JAZZY, {"ROS_LOCALHOST_ONLY": "1", "ROS_STATIC_PEERS": "127.0.0.2"}, ["127.0.0.1"], False),
        (KILTED, {"ROS_LOCALHOST_ONLY": "1"}, [], False),
        (KILTED, LOCALHOST, ["127.0.0.1"], False),
        (HUMBLE, {"ROS_LOCALHOST_ONLY": "1"}, [], True),
        (HUMBLE, LOCALHOST, [], False),
    ],
)
def test_the_profile_restricts_discovery_as_each_distro_does(
    version, environment, expected_peers, expected_loopback_only
):
    node_profile = select_profile(version, environment, [], MIN_RECEIVE_BUFFER_BYTES)
    root = ElementTree.fromstring(node_profile.to_xml())
    assert [address.text for address in root.iterfind(".//{*}initialPeersList//{*}address")] == expected_peers
    assert (root.find(".//{*}interfaceWhiteList") is not None) == expected_loopback_only


def test_paced_topics_follow_the_remapping_rules():
    arguments = ["--ros-args", "-r", "__node:=vo", "-r", "__ns:=/front", "-r", "~/tracks:=debug/image"]
    topics = select_profile(JAZZY, {}, arguments, MIN_RECEIVE_BUFFER_BYTES).paced_topics
    assert {"/front/vo/features", "/front/debug/image"} <= set(topics)
    assert "/front/vo/matches" not in topics


def test_a_profile_is_named_by_the_distros_variable(monkeypatch):
    for distro, variable in zip(("jazzy", "kilted"), PROFILE_VARIABLES, strict=True):
        monkeypatch.setenv("ROS_DISTRO", distro)
        assert build_profile_environment("fastdds_large_images.xml").keys() == {variable}


@pytest.mark.parametrize(
    "path", sorted(Path(get_package_share_directory("xfeat_ros"), "config").glob("*.xml")), ids=lambda path: path.name
)
def test_each_shipped_profile_has_only_elements_that_fast_dds_2_and_3_share(path):
    shared_tags = {
        *("dds", "profiles", "participant", "rtps", "userTransports", "useBuiltinTransports"),
        *("transport_descriptors", "transport_descriptor", "transport_id", "type", "segment_size", "maxMessageSize"),
        *("builtin", "discovery_config", "ignoreParticipantFlags"),
    }
    assert {element.tag.partition("}")[2] for element in ElementTree.parse(path).iter()} <= shared_tags
