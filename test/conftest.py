import contextlib
import functools
import logging
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from xfeat_ros.playback.sandbox import isolate_process, run_node_process

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # As the product sets it, but tests import PyTorch before the product does.
isolate_process()
# A kernel that is compiled on first use rounds differently, and tests compare this process with others.
if "PYTEST_XDIST_WORKER" not in os.environ:  # Otherwise the controller has already filled the cache.
    LOAD_KERNELS_PROGRAM = "import xfeat_ros.tracking.tracker, xfeat_ros.utils.jit as jit; jit.load_kernels()"
    subprocess.run([sys.executable, "-c", LOAD_KERNELS_PROGRAM], check=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each module on one xdist worker, to reuse its fixtures, and all DDS tests on one, to keep domains apart."""
    for item in items:
        uses_dds = item.path.parent.name == "ros" or "ros" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("dds" if uses_dds else f"{item.path.parent.name}.{item.path.stem}"))


@pytest.fixture(scope="session", autouse=True)
def network_cache():
    """Parse each weights file and compile its embedded graphs once, which otherwise takes most of a short test."""
    from xfeat_ros.features import weights
    from xfeat_ros.features.engines import OpenVinoEngine

    load_graph = OpenVinoEngine.load
    runners = {}

    def load_cached_graph(engine, graph, network_weights):
        if not network_weights.openvino_graphs:  # Converted graphs go through the disk cache, which tests inspect.
            return load_graph(engine, graph, network_weights)
        key = graph, network_weights.content, engine.name, str(engine._options)
        if key not in runners:
            runners[key] = load_graph(engine, graph, network_weights)
        return runners[key]

    with (
        patch.object(OpenVinoEngine, "load", load_cached_graph),
        patch.object(weights, "parse_weights", functools.lru_cache(4)(weights.parse_weights)),
    ):
        yield


@pytest.fixture(autouse=True)
def package_logger():
    """Undo the changes that a node or the command line makes to the package's logger, which `caplog` depends on."""
    logger = logging.getLogger("xfeat_ros")
    with patch.object(logger, "handlers", []), patch.object(logger, "propagate", True):
        yield


@pytest.fixture(scope="session")
def walk():
    """Return twelve rendered frames at 10 Hz, and their true poses."""
    from scenes import render_images

    from xfeat_ros.evaluation import scene

    poses = [scene.compute_walk_pose(index / 10) for index in range(12)]
    return render_images(scene.build_room(), poses), poses


@pytest.fixture(scope="session")
def metric_walks(walk):
    """Return {sensor: (camera, frames)} of `walk`, for stereo and rgbd."""
    from scenes import STEREO, render_metric_frames

    from xfeat_ros.evaluation import scene

    cameras = {"stereo": STEREO, "rgbd": scene.CAMERA}
    return {
        sensor: (camera, render_metric_frames(scene.build_room(), walk[1], camera))
        for sensor, camera in cameras.items()
    }


@pytest.fixture(scope="session")
def robot_messages():
    """Return 3 s of bag messages from a camera, an IMU and wheels. Frames 50 to 55 are black."""
    import robot

    messages = list(robot.generate_bag_messages(60))
    for fields in [message[3] for message in messages if message[0] == "/camera/image_raw"][50:56]:
        fields["data"] = 0 * fields["data"]
    return sorted(messages, key=lambda message: message[2])


@pytest.fixture(scope="session")
def ros():
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    from xfeat_ros.ros.transport import build_camera_environment

    # Fast DDS reads the profile once. The nodes under test must not inherit it.
    with patch.dict(os.environ, build_camera_environment()):
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        rclpy.create_node("first").destroy_node()
    yield
    rclpy.shutdown()


@pytest.fixture
def rig(ros):
    from rig import Rig

    node = Rig()
    yield node
    node.destroy_node()


@pytest.fixture
def start(rig, tmp_path):
    """Yield a function that starts the node as a subprocess with ROS arguments. Its output goes to `node.log`."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "node.log").open("w"))
        yield lambda *arguments: stack.enter_context(run_node_process([*rig.ros_args, *arguments], log))
    print(output := (tmp_path / "node.log").read_text())
    assert "Traceback" not in output


def pytest_report_header():
    import cv2
    import numpy as np

    return f"NumPy {np.__version__}, OpenCV {cv2.__version__}"
