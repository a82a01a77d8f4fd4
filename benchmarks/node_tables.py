"""Tables of the time, memory and transport behaviour of the node and the command line."""

import itertools
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import commands
import inertial
import numpy as np
import scaling
from tables import CLIPS, Rows, run_in_subprocess


def report_node_latency(data_directory: Path) -> Rows:
    yield ["Clip", "Answered", "Tracker p50 (ms)", "Image to `Matches` p50 / p95 / p99 (ms)"]
    with tempfile.TemporaryDirectory() as directory:
        for clip, mode in (*((clip, "sparse") for clip in CLIPS[:3]), (CLIPS[0], "semi_dense")):
            command = [commands.DEMO_SCRIPT, data_directory / clip, "--sensor", "mono", "--mode", mode]
            metrics = commands.measure_command(command, Path(directory, "out")).metrics
            frame_count = metrics["tracking"]["frames"]
            times_ms = metrics["time_ms"]
            yield [
                f"`{clip}`, {mode}",
                f"{frame_count - metrics['tracking']['states']['DROPPED']} of {frame_count}",
                f"{times_ms['total']['p50']:.1f}",
                "{p50:.1f} / {p95:.1f} / {p99:.1f}".format(**times_ms["latency"]),
            ]


def report_node_overhead(data_directory: Path) -> Rows:
    yield ["Sensor", "Width", "Added to a frame (ms)", "Start (s)", "Peak memory (MB)", "After losses (MB)", "Idle CPU"]
    sensors = scaling.CLIPS_BY_SENSOR if find_spec("message_filters") else ["mono"]
    for sensor, width in [*((sensor, 0) for sensor in sensors), ("mono", 1920)]:
        clip = data_directory / scaling.CLIPS_BY_SENSOR[sensor]
        values = _run_script("node_cost.py", clip, sensor, str(width)).values()
        yield [sensor, str(width or "own"), *map(format, values, (".2f", ".1f", ".0f", ".0f", ".1%"))]


def report_imu_cpu_load(data_directory: Path) -> Rows:
    yield ["Without an IMU", f"With one at {inertial.IMU_RATE_HZ} Hz"]
    clip = data_directory / CLIPS[0]
    yield [f"{run_in_subprocess(inertial.measure_node_cpu_load, clip, with_imu):.1%}" for with_imu in (False, True)]


def report_replay_cost(data_directory: Path) -> Rows:
    yield ["Input", "Frames", "Seconds, less start-up", "Over the tracker's own time", "Peak memory (MB)"]
    clip = data_directory / CLIPS[1]
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "out")
        inputs = {"Folder": clip}
        for storage, frame_count in (("mcap", 1), ("mcap", 240), ("mcap", 2400), ("sqlite3", 240), ("sqlite3", 2400)):
            bag_path = Path(directory, f"{storage}_{frame_count}")
            run_in_subprocess(commands.write_bag, clip, bag_path, storage, frame_count)
            inputs[f"{storage} {frame_count}"] = bag_path
        single_frame_command = ["xfeat-ros", "eval", inputs.pop("mcap 1")]
        start_up_s = np.median(
            [commands.measure_command(single_frame_command, output_directory).wall_time_s for _ in range(3)]
        )
        yield ["Start-up", "1", f"({start_up_s:.1f})", "", ""]
        for name, path in inputs.items():
            cost = commands.measure_command(["xfeat-ros", "eval", path, "--sensor", "mono"], output_directory)
            replay_time_s = cost.wall_time_s - start_up_s
            yield [
                name.split()[0],
                str(cost.metrics["tracking"]["frames"]),
                f"{replay_time_s:.1f}",
                f"{replay_time_s / cost.tracker_time_s:.2f}x",
                f"{cost.peak_memory_mb:.0f}",
            ]


def report_soak_test(_: Path) -> Rows:
    yield ["Figure", "After 30 minutes"]
    for name, value in _run_script("soak.py").items():
        yield [name, f"{value:.6g}"]


def report_network_transport(_: Path) -> Rows:
    yield ["Images", "Profile", "Answers a second", "Latency (ms)", "Longest silence (s)", "Tracking again after (s)"]
    for image_format, options in itertools.product(("jpeg", "raw"), ([], ["--profile"])):
        values = _run_script("hosts.py", "--form", image_format, *options).values()
        yield [image_format, "yes" if options else "no", *map(format, values, (".1f", ".0f", ".2f", ".2f"))]


def report_local_transport(_: Path) -> Rows:
    yield ["Measurement", "Figures"]
    for command in ("loss --count 400", "loss --count 400 --size 1280 720", "suspension --size 160 120"):
        yield [f"`{command}`", json.dumps(_run_script("transport.py", *command.split()))]


def _run_script(script_name: str, *arguments: object) -> dict[str, float]:
    """Run a script of this directory with `arguments`, and return the JSON object that it prints."""
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name(script_name), *arguments]))


SECTIONS = {
    "node": report_node_latency,
    "footprint": report_node_overhead,
    "imu_cost": report_imu_cpu_load,
    "replay": report_replay_cost,
    "soak": report_soak_test,
    "transport": report_local_transport,
    "hosts": report_network_transport,
}
