"""Commands that run without PyTorch, a network connection or the authors' weights."""

import os
import subprocess
import sys

import clips
import pytest

from xfeat_ros.features.weights import BUILT_IN_PATHS

COMMAND = """
import sys
def reject_socket_event(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(event)
sys.addaudithook(reject_socket_event)
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args, **kwargs: None if name == "torch" else find_spec(name, *args, **kwargs)
from xfeat_ros.cli import main
status = main()
assert not sys.modules.get("openvino_telemetry") and "rclpy" not in sys.modules
sys.exit(status)
"""


@pytest.fixture
def run(tmp_path, walk):
    """A function that runs `xfeat-ros` with an empty cache, next to a clip in which one frame needs recovery."""
    clips.write_tum_dataset(tmp_path / "clip", [*walk[0][:3], walk[0][3][::-1], *walk[0][4:6]], walk[1])
    env = {name: value for name, value in os.environ.items() if name != "XFEAT_WEIGHTS_DIR"}

    def run_command(*arguments, **variables):
        variables = env | {"XFEAT_CACHE_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-c", COMMAND, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run_command


@pytest.mark.parametrize(
    "options",
    [(), ("--mode", "semi_dense", "--precision", "fp32"), ("--mode", "auto", "--network", BUILT_IN_PATHS["small"])],
)
def test_native_weights_run_offline_without_pytorch_or_conversion(run, tmp_path, options):
    process = run("eval", "clip", "--out", "out", *options)
    assert process.returncode == 0, process.stderr
    assert len((tmp_path / "out/trajectory.tum").read_text().splitlines()) >= 5
    assert not list(tmp_path.glob("cache/*.openvino"))


def test_the_default_results_do_not_depend_on_the_authors_weights(run, tmp_path):
    run("eval", "clip", "--out", "without")
    run("eval", "clip", "--out", "with", XFEAT_WEIGHTS_DIR=os.environ["XFEAT_WEIGHTS_DIR"])
    assert (tmp_path / "with/trajectory.tum").read_text() == (tmp_path / "without/trajectory.tum").read_text()


def test_two_images_are_matched_offline_by_the_network_that_the_error_names(run, tmp_path):
    first, second, *_ = sorted(tmp_path.glob("clip/rgb/*"))
    failed = run("match", first, second, XFEAT_WEIGHTS_DIR=str(tmp_path))
    assert (failed.returncode, "networks tiny and small need no such file" in failed.stderr) == (1, True)
    assert run("match", first, second, "--network", "small").returncode == 0


def test_doctor_passes(run):
    process = run("doctor")
    assert (process.returncode, process.stdout.splitlines()[-1]) == (0, "The tracker works.")


@pytest.mark.parametrize(
    "arguments",
    [
        "train --out mine.npz",
        "eval clip --out out --network xfeat",
        "eval clip --out out --recovery lighterglue",
        "eval clip --out out --backend cuda",
    ],
)
def test_a_command_that_needs_pytorch_prints_the_install_command(run, arguments):
    process = run(*arguments.split(), XFEAT_WEIGHTS_DIR=os.environ["XFEAT_WEIGHTS_DIR"])
    assert process.returncode == 1
    assert f"{sys.executable} -m pip install 'torch" in process.stderr.splitlines()[-1]
