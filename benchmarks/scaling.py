"""Measures a frame's time by sensor, image size and settings.

`python benchmarks/scaling.py DATA [SENSOR...]` prints the medians for the library, the command line and the node.
"""

import io
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
from robustness import has_required_images

from xfeat_ros import Tracker, TrackerConfig, cli
from xfeat_ros.io.bags.writer import write_recording
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions, RecordedFrame, Recording

CLIPS_BY_SENSOR = {"mono": "new_tsukuba", "stereo": "euroc_mh01", "rgbd": "tum_fr1_rpy"}
FRAME_COUNT = 60
WARM_UP_FRAMES = 3
PERIOD_S = 1 / 30
SURVEY_FRAME_COUNT = 30
# Each width is surveyed with these settings. Zero is the clip's own width.
SETTINGS_BY_WIDTH: dict[int, list[dict[str, Any]]] = {
    320: [{}],
    0: [{}, {"max_keypoints": 256}, {"max_keypoints": 8192}, {"mode": "semi_dense"}, {"mode": "auto"}],
    1920: [{}],
    3840: [{}],
}


def read_raw_frames(clip: Path, sensor: str, width: int = 0) -> Iterator[RecordedFrame]:
    """Yield the complete frames of `clip` with uncompressed images, resized to `width` unless that is 0."""
    for frame in open_recording(clip, ReadOptions(sensor=sensor)).frames:
        if not has_required_images(frame, sensor):
            continue
        size = (width, width * frame.camera.height // frame.camera.width) if width else None
        raw_images = [_build_raw_image(name, image, size) for name, image in frame.decode_images(sensor).items()]
        image, secondary_image, *_ = *raw_images, None
        camera = frame.camera.resize(*size) if size else frame.camera
        yield replace(frame, image=image, secondary_image=secondary_image, camera=camera, depth_unit_m=0)


def measure_frame_times_ms(
    data_directory: Path, sensor: str, width: int, settings: dict[str, Any]
) -> tuple[float, float]:
    """Return the median and the maximum frame time on the clip for `sensor`, resized to `width` unless that is 0."""
    frames = islice(read_raw_frames(data_directory / CLIPS_BY_SENSOR[sensor], sensor, width), FRAME_COUNT)
    return tuple(1e3 * np.percentile(time_library(frames, sensor, settings)[WARM_UP_FRAMES:], [50, 100]))


def time_library(frames: Iterable[RecordedFrame], sensor: str, settings: dict[str, Any]) -> list[float]:
    """Return the duration in seconds of `Tracker.track` for each of `frames`, which come at a camera's rate."""
    tracker = Tracker(None, TrackerConfig(sensor=sensor, **settings))
    times_s = []
    for frame in frames:
        images = frame.decode_images(sensor)
        tracker.camera = frame.camera
        start_s = time.perf_counter()
        tracker.track(stamp_ns=frame.stamp_ns, **images)
        times_s.append(time.perf_counter() - start_s)
        time.sleep(max(0, PERIOD_S - times_s[-1]))
    return times_s


def time_command(bag_path: Path, sensor: str, settings: dict[str, Any]) -> list[float]:
    """Return the seconds from each frame to the next in `xfeat-ros eval`, which include reading and mapping."""
    original_track = Tracker.track
    starts_s = []

    def record_start(*arguments: Any, **options: Any) -> Any:
        starts_s.append(time.perf_counter())
        return original_track(*arguments, **options)

    command = ["eval", str(bag_path), "--out", str(bag_path.with_name("out")), "--overwrite", "--sensor", sensor]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with patch.object(Tracker, "track", record_start), redirect_stdout(io.StringIO()) as log, redirect_stderr(log):
        exit_status = cli.main(command)
    if exit_status:
        raise SystemExit(log.getvalue())
    return np.diff(starts_s).tolist()


def print_survey(data_directory: Path, sensors: Iterable[str]) -> None:
    """Print a Markdown table of the median time of a frame. Without message_filters, the node runs as mono only."""
    import node_cost

    node_cost.initialise_ros()
    print(
        "| Sensor | Size | Setting | Library (ms) | `eval` (ms) | Node, image to `Matches` (ms) |\n" + "|---" * 6 + "|"
    )
    for sensor in sensors:
        clip = data_directory / CLIPS_BY_SENSOR[sensor]
        for width, variants in SETTINGS_BY_WIDTH.items():
            frames = list(islice(read_raw_frames(clip, sensor, width), SURVEY_FRAME_COUNT))
            has_node = sensor == "mono" or find_spec("message_filters")
            with tempfile.TemporaryDirectory() as directory:
                bag_path = Path(directory, "bag")
                list(write_recording(Recording(iter(frames), len(frames), sensor=sensor), bag_path, "mcap", True, []))
                for settings in variants:
                    columns = [time_library(frames, sensor, settings), time_command(bag_path, sensor, settings)]
                    columns.append(node_cost.time_node(frames, sensor, settings) if has_node else [])
                    cells = [sensor, f"{frames[0].camera.width}x{frames[0].camera.height}"]
                    cells.append("".join(f"`{name}: {value}`" for name, value in settings.items()) or "defaults")
                    cells += [f"{1e3 * np.median(times[WARM_UP_FRAMES:]):.1f}" if times else "" for times in columns]
                    print("|", " | ".join(cells), "|", flush=True)


def _build_raw_image(name: str, image: np.ndarray, size: tuple[int, int] | None) -> RawImage:
    """Return `image` as a `RawImage`, resized to `size` unless that is None; without blending if `name` is depth."""
    interpolation = cv2.INTER_NEAREST if name == "depth" else cv2.INTER_AREA
    return RawImage.from_array(cv2.resize(image, size, interpolation=interpolation) if size else image)


if __name__ == "__main__":
    print_survey(Path(sys.argv[1]), sys.argv[2:] or CLIPS_BY_SENSOR)
