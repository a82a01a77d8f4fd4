"""The `doctor` command. A module that may be missing is imported only inside the check that needs it."""

import os
import platform
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from xfeat_ros.features.imports import format_torch_install_command, import_openvino, import_torch
from xfeat_ros.utils.cache import get_cache_directory
from xfeat_ros.utils.errors import XFeatError

OK = "ok"
WARN = "warn"
FAIL = "FAIL"
# Module name -> (pip package name, minimum version). Must match requirements/library.txt.
LIBRARIES = {
    "numpy": ("numpy", "1.24"),
    "cv2": ("opencv-python-headless", "4.5.4"),
    "numba": ("numba", "0.59"),
    "scipy": ("scipy", "1.10"),
    "openvino": ("openvino", "2025.0"),
    "PIL": ("pillow", "9"),
    "simplejpeg": ("simplejpeg", "1.7.4"),
    "threadpoolctl": ("threadpoolctl", "3.1"),
    "yaml": ("pyyaml", "5.4"),
    "rosbags": ("rosbags", "0.11.9"),
    "lz4": ("lz4", ""),
    "mcap": ("mcap", "1.2"),
    "tqdm": ("tqdm", "4.60"),
}
COVERAGE_REQUIREMENT = "coverage>=7.6.1"
ROS_MODULE_HINTS = {
    "rclpy": "The node needs ROS 2: source its setup.bash. The library and this command run without.",
    "xfeat_ros.msg": "The node needs the messages: build with colcon, and source install/setup.bash.",
    "message_filters": "The node's sensors stereo and rgbd need it: run rosdep install.",
    "tf2_ros": "The node's base_frame and publish_tf need it: run rosdep install.",
}
FRAME_COUNT = 30
RATE_HZ = 30
MAX_ERROR_DEG = 0.5


@dataclass(frozen=True)
class CheckResult:
    level: str
    subject: str
    description: str
    fix: str = ""


def check_installation() -> int:
    """Print the result of each check. Return the exit status: 1 if the tracker cannot run, otherwise 0."""
    has_failed = False
    for check in (_check_libraries, _check_torch, _check_cache, _check_ros, _check_weights, _check_tracker):
        if has_failed and check in (_check_weights, _check_tracker):
            break
        for result in check():
            print(f"{result.level:5} {result.subject:16} {result.description}", flush=True)
            print(result.fix and f"{'':23}{result.fix}\n", end="")
            has_failed |= result.level == FAIL
    print("The tracker cannot run: fix the checks marked FAIL, and try again." if has_failed else "The tracker works.")
    return int(has_failed)


def _check_libraries() -> Iterator[CheckResult]:
    yield CheckResult(OK, "Python", f"{platform.python_version()} on {platform.machine()}, {sys.executable}")
    for name, (package, min_version) in LIBRARIES.items():
        fix = f"{sys.executable} -m pip install '{package}{min_version and '>='}{min_version}'"
        try:
            module = import_openvino() if name == "openvino" else import_module(name)
        except Exception as error:  # A broken library can raise any exception type.
            if "numpy" in str(error).lower() and name != "numpy":
                fix = "It is incompatible with this NumPy version. With a distro's OpenCV 4: pip install 'numpy<2'"
            if "coverage" in str(error):
                fix = "The installed coverage is too old for Numba: "
                fix += f"{sys.executable} -m pip install {COVERAGE_REQUIREMENT!r}"
            if name == "openvino" and find_spec("torch"):
                yield CheckResult(WARN, name, f"{error}. PyTorch will run the network, several times slower", fix)
            else:
                yield CheckResult(FAIL, name, str(error), fix)
            continue
        version = str(getattr(module, "__version__", ""))
        if version and _parse_version(version) < _parse_version(min_version):
            yield CheckResult(FAIL, name, f"{version} is older than {min_version}", fix)
        else:
            yield CheckResult(OK, name, version or "installed")


def _parse_version(version: str) -> list[int]:
    return [int(component) for component in re.findall(r"\d+", version)[:3]]


def _check_torch() -> Iterator[CheckResult]:
    fix = f"Training, cuda and the XFeat authors' weights need it: {format_torch_install_command()}"
    if not find_spec("torch"):
        yield CheckResult(OK, "torch", "not installed; the default settings do not need it", fix)
        return
    try:
        yield CheckResult(OK, "torch", import_torch("Training").__version__)
    except Exception as error:
        yield CheckResult(WARN, "torch", str(error))


def _check_weights() -> Iterator[CheckResult]:
    """Verify the XFeat authors' weights if XFEAT_WEIGHTS_DIR is set. `_check_tracker` covers the built-in ones."""
    from xfeat_ros.features.weights import LIGHTERGLUE, XFEAT, load_authors_weights

    for download in (XFEAT, LIGHTERGLUE) if os.environ.get("XFEAT_WEIGHTS_DIR") else ():
        try:
            load_authors_weights(download)
            yield CheckResult(OK, download.title, f"{download.name} has the right checksum")
        except XFeatError as error:
            yield CheckResult(WARN, download.title, str(error), "The default settings do not need this file.")


def _check_cache() -> Iterator[CheckResult]:
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=get_cache_directory(), buffering=0) as probe:
            probe.write(b"room")
        yield CheckResult(OK, "cache", str(get_cache_directory()))
    except OSError as error:
        fix = "Missing entries are rebuilt at every start. Set XFEAT_CACHE_DIR to a writable directory."
        yield CheckResult(WARN, "cache", f"{get_cache_directory()}: {error.strerror}", fix)


def _check_ros() -> Iterator[CheckResult]:
    for name, fix in ROS_MODULE_HINTS.items():
        yield CheckResult(OK, name, "installed") if find_spec(name) else CheckResult(WARN, name, "not found", fix)
        if not find_spec("rclpy"):
            return


def _check_tracker() -> Iterator[CheckResult]:
    """Track a rendered scene with known motion, and yield results for the back end, the accuracy and the speed."""
    try:
        backend, timings_ms, errors_deg = _track_rendered_scene()
    except Exception as error:
        yield CheckResult(FAIL, "tracker", f"{type(error).__name__}: {error}")
        return
    yield CheckResult(OK, "back end", backend)
    if len(errors_deg) < FRAME_COUNT - 1 or max(errors_deg) > MAX_ERROR_DEG:
        description = (
            f"{len(errors_deg)} of {FRAME_COUNT - 1} poses, max error {max(errors_deg, default=0):.2f} degrees"
        )
        yield CheckResult(FAIL, "poses", description, "Set precision to fp32, and report this output.")
    else:
        yield CheckResult(OK, "poses", f"within {max(errors_deg):.2f} degrees on a rendered scene")
    stage_times_ms = {stage: statistics.median(frame[stage] for frame in timings_ms) for stage in timings_ms[0]}
    yield CheckResult(OK, "stages", ", ".join(f"{stage} {time_ms:.1f} ms" for stage, time_ms in stage_times_ms.items()))
    median_ms = statistics.median(sum(frame.values()) for frame in timings_ms)
    description = f"{median_ms:.1f} ms a frame at 640x480, or {1e3 / median_ms:.0f} Hz"
    if median_ms > 1e3 / RATE_HZ:
        yield CheckResult(
            WARN, "speed", description, "Above this rate, frames are dropped. Lower max_pixels, then max_keypoints."
        )
    else:
        yield CheckResult(OK, "speed", description)


def _track_rendered_scene() -> tuple[str, list[dict[str, float]], list[float]]:
    """Return the back end's name, each frame's stage timings in ms, and each pose's rotation error in degrees."""
    import numpy as np

    from xfeat_ros.evaluation import scene
    from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
    from xfeat_ros.tracking.tracker import Tracker

    poses = [scene.compute_walk_pose(index / RATE_HZ) for index in range(FRAME_COUNT)]
    renderer = scene.Renderer()
    images = [renderer(scene.build_room(), pose) for pose in poses]
    tracker = Tracker(scene.CAMERA)
    results = [tracker.track(image, index * 10**9 // RATE_HZ) for index, image in enumerate(images)]
    errors_deg = [
        compute_rotation_errors_deg(
            result.relative_pose[None], np.linalg.solve(poses[result.keyframe_index or 0], pose)[None]
        )[0]
        for result, pose in zip(results, poses, strict=True)
        if result.relative_pose is not None
    ]
    return tracker.backend, [result.timings_ms for result in results], errors_deg
