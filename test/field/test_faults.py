"""Faults of caches, disks and first starts. Each ends in recovery or in a single error message."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import clips
import pytest
from processes import wait_until, wait_until_loaded

from xfeat_ros import Tracker, TrackerConfig, XFeatError
from xfeat_ros.features.imports import import_openvino
from xfeat_ros.utils import cache

CONVERTED_NETWORK_CONFIG = TrackerConfig(network="xfeat")  # Only the authors' weights are converted and cached.
COMPILATION_NOTICE = "Compiling the tracker's kernels, which can take a minute. Later starts load them from cache.\n"
LAZY_KERNELS_PROGRAM = """
from xfeat_ros.utils.jit import kernel, load_kernels

@kernel
def double(x: float) -> float:
    return 2 * x

@kernel
def increment(x: float) -> float:
    return x + 1

def print_signature_counts():
    print(len(double.signatures), len(increment.signatures))

print_signature_counts()
print(double(2.5))
print_signature_counts()
load_kernels()
print_signature_counts()
try:
    increment(1j)
except TypeError:
    print("rejected")
"""
KERNEL_PROGRAM = """
from xfeat_ros.utils.jit import kernel
from callee import inner

@kernel
def outer(x: float) -> float:
    return inner(x) + 1

print(outer(2.0), "cached" if outer.stats.cache_hits else "compiled")
"""
CALLEE_TEMPLATE = """
from xfeat_ros.utils.jit import subroutine
FACTOR = {}

@subroutine
def inner(x):
    return FACTOR * x
"""


@pytest.fixture
def run_kernel_program(tmp_path):
    """Return a function that runs a small Numba program in a new process and returns (stdout, stderr)."""
    (tmp_path / "program.py").write_text(KERNEL_PROGRAM)
    (tmp_path / "callee.py").write_text(CALLEE_TEMPLATE.format(3))

    def run_program(**variables):
        environment = (
            os.environ | {"XFEAT_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"} | variables
        )
        result = subprocess.run(
            [sys.executable, tmp_path / "program.py"], env=environment, capture_output=True, text=True
        )
        return result.stdout.strip(), result.stderr

    return run_program


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Point `XFEAT_CACHE_DIR` at a copy of the populated cache, and return its path."""
    Tracker(None, CONVERTED_NETWORK_CONFIG)
    shutil.copytree(cache.get_cache_directory(), tmp_path / "cache")
    monkeypatch.setenv("XFEAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda content: bytes(len(content))])
def test_a_corrupt_cached_kernel_is_recompiled(run_kernel_program, tmp_path, corrupt):
    assert run_kernel_program() == ("7.0 compiled", COMPILATION_NOTICE)
    for path in tmp_path.glob("__pycache__/*.kernel"):
        path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel_program(), run_kernel_program()] == [("7.0 compiled", COMPILATION_NOTICE), ("7.0 cached", "")]


def test_a_kernel_is_recompiled_when_a_callee_in_another_file_changes(run_kernel_program, tmp_path):
    run_kernel_program()
    (tmp_path / "callee.py").write_text(CALLEE_TEMPLATE.format(4))
    assert run_kernel_program() == ("9.0 compiled", COMPILATION_NOTICE)


def test_a_read_only_installation_caches_kernels_in_the_cache_directory_or_warns(run_kernel_program, tmp_path):
    (tmp_path / "__pycache__").touch()  # Permissions would not stop root.
    assert [run_kernel_program(), run_kernel_program()] == [("7.0 compiled", COMPILATION_NOTICE), ("7.0 cached", "")]
    output, error_output = run_kernel_program(XFEAT_CACHE_DIR=str(tmp_path / "program.py/cache"))
    assert (output, error_output.removeprefix(COMPILATION_NOTICE).count("\n")) == ("7.0 compiled", 1)
    assert "XFEAT_CACHE_DIR" in error_output


def test_a_stale_kernel_in_a_read_only_installation_is_compiled_only_once(run_kernel_program, tmp_path):
    run_kernel_program()
    (install_cache := tmp_path / "__pycache__").rename(tmp_path / "stale")
    install_cache.touch()
    (tmp_path / "callee.py").write_text(CALLEE_TEMPLATE.format(4))  # This changes the cache key, as another CPU does.
    assert run_kernel_program() == ("9.0 compiled", COMPILATION_NOTICE)
    install_cache.unlink()
    (tmp_path / "stale").rename(install_cache)
    assert run_kernel_program() == ("9.0 cached", "")


def test_a_kernel_compiles_on_first_use_or_in_load_kernels_and_is_cached(run_kernel_program, tmp_path):
    (tmp_path / "program.py").write_text(LAZY_KERNELS_PROGRAM)
    expected_output = "0 0\n5.0\n1 0\n1 1\nrejected"
    assert run_kernel_program() == (expected_output, COMPILATION_NOTICE)
    assert run_kernel_program() == (expected_output, "")


@pytest.fixture
def cold_environment(tmp_path):
    return os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XFEAT_CACHE_DIR"), str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("eval clip", "required: --out"),
        ("eval typo --out out", "typo does not exist"),
        ("eval clip --out out --max-keypoints 1", "max_keypoints must be"),
        ("eval clip --out out --network typo.npz", "typo.npz"),
        ("match typo.png typo.png", "typo.png"),
    ],
)
def test_a_usage_error_on_a_cold_cache_compiles_nothing(tmp_path, walk, cold_environment, command, expected_message):
    clips.write_tum_dataset(tmp_path / "clip", walk[0][:2], walk[1])
    arguments = ["xfeat-ros", *command.split()]
    error_output = subprocess.run(arguments, cwd=tmp_path, env=cold_environment, capture_output=True, text=True).stderr
    assert expected_message in error_output
    assert COMPILATION_NOTICE not in error_output
    assert not list(tmp_path.glob("cache/*.kernel"))


def test_compilation_is_announced_and_sigint_during_it_leaves_no_output(tmp_path, walk, cold_environment):
    clip = clips.write_tum_dataset(tmp_path / "clip", walk[0][:2], walk[1])
    command = ["xfeat-ros", "eval", clip, "--out", tmp_path / "out"]
    with subprocess.Popen(command, env=cold_environment, stderr=subprocess.PIPE, text=True) as process:
        assert COMPILATION_NOTICE in iter(process.stderr.readline, "")  # This reads up to that line.
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
    assert process.returncode == 130
    assert not (tmp_path / "out").exists()


def test_corrupt_cached_networks_are_converted_again(own_cache, walk):
    paths = list(own_cache.glob("refiner-*"))
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1000])
    truncated_sizes = [path.stat().st_size for path in paths]
    assert Tracker(None, TrackerConfig(network="xfeat", mode="semi_dense")).track(walk[0][0], 0).num_keypoints == 4096
    assert [path.stat().st_size for path in paths] != truncated_sizes


def test_a_full_cache_disk_logs_one_warning_and_leaves_no_partial_file(own_cache, monkeypatch, caplog, walk):
    def write_to_full_disk(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    for path in own_cache.glob("refiner-*"):
        path.unlink()
    paths_before = set(own_cache.iterdir())
    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    monkeypatch.setattr(cache.log, "handlers", [caplog.handler])  # launch, if loaded, stops propagation.
    monkeypatch.setattr(cache.log, "propagate", False)
    assert all(Tracker(None, CONVERTED_NETWORK_CONFIG).track(walk[0][0], 0).num_keypoints for _ in range(2))
    assert caplog.text.count("No space left") == 1
    assert set(own_cache.iterdir()) == paths_before


def test_a_full_temporary_directory_is_reported_and_nothing_is_cached(own_cache, monkeypatch):
    openvino = import_openvino()
    original_save_model = openvino.save_model

    def save_truncated_model(model, path, **options):
        original_save_model(model, path, **options)
        os.truncate(path.with_suffix(".bin"), 1000)

    for path in own_cache.glob("refiner-*"):
        path.unlink()
    monkeypatch.setattr(openvino, "save_model", save_truncated_model)
    with pytest.raises(XFeatError, match="TMPDIR"):
        Tracker(None, CONVERTED_NETWORK_CONFIG)
    assert not list(own_cache.glob("refiner-*"))


def test_two_nodes_start_concurrently_after_a_kill_during_the_first_start(rig, start, walk, tmp_path, monkeypatch):
    monkeypatch.setenv("XFEAT_CACHE_DIR", str(tmp_path / "cache"))
    start = partial(start, "-p", "network:=xfeat")
    first_process = start()
    wait_until(first_process, lambda: list(tmp_path.glob("cache/*")))
    first_process.kill()
    first_process.wait()
    processes = start(), start("-r", "__node:=other", "-r", "~/matches:=xfeat/matches")
    namespace = rig.get_namespace()[1:]
    rig.wait_until(
        lambda: len({array.status[0].name for array in rig.diagnostics if namespace in array.status[0].name}) == 2
    )
    rig.connect_camera()
    rig.wait_until(lambda: rig.image_publisher.get_subscription_count() == 2)
    rig.send_image(walk[0][0])
    rig.wait_until(lambda: len(rig.matches) == 2)
    assert [matches.num_keypoints for matches in rig.matches] == [1024, 1024]
    assert [process.poll() for process in processes] == [None, None]


def test_a_log_directory_that_cannot_be_created_is_reported(start, tmp_path, monkeypatch):
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "node.log/log"))
    assert start().wait(120) == 1
    assert "Set ROS_LOG_DIR" in (tmp_path / "node.log").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("library", ["llvmlite", "libtorch"], ids=["importing", "converting"])
def test_a_signal_during_a_first_start_ends_the_command_without_a_traceback(tmp_path, walk, signal_number, library):
    clip = clips.write_tum_dataset(tmp_path / "clip", *walk)
    environment = os.environ | {"XFEAT_CACHE_DIR": str(tmp_path / "cache")}
    command = ["xfeat-ros", "eval", clip, "--out", tmp_path / "out", "--network", "xfeat"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        wait_until_loaded(process, library)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not (tmp_path / "out").exists()
