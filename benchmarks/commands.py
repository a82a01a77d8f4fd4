"""Measures the time and memory of the package's commands, run as subprocesses."""

import csv
import json
import os
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from xfeat_ros.io.bags.writer import write_recording
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions, Recording
from xfeat_ros.io.trajectory import Trajectory

DEMO_SCRIPT = Path(__file__).parents[1] / "scripts/demo"


@dataclass(frozen=True)
class CommandCost:
    wall_time_s: float
    tracker_time_s: float  # the sum of `total_ms` in frames.csv
    peak_memory_mb: float
    metrics: dict[str, Any]  # the content of metrics.json


def measure_command(command: list[object], output_directory: Path) -> CommandCost:
    """Run `command` with `--out output_directory` and return its cost. If it fails, exit with its output."""
    start_s = time.perf_counter()
    with output_directory.with_suffix(".log").open("w+") as log:
        arguments = [*map(str, command), "--out", output_directory, "--overwrite"]
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall_time_s = time.perf_counter() - start_s
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    with (output_directory / "frames.csv").open() as file:
        tracker_time_s = sum(float(row["total_ms"] or 0) for row in csv.DictReader(file)) / 1e3
    metrics = json.loads((output_directory / "metrics.json").read_text())
    return CommandCost(wall_time_s, tracker_time_s, usage.ru_maxrss / 1024, metrics)


def write_bag(clip: Path, bag_path: Path, storage: str, frame_count: int) -> None:
    """Write a mono bag of `frame_count` frames, which repeats `clip` alternately forwards and backwards."""
    recording = open_recording(clip, ReadOptions(sensor="mono"))
    clip_frames = list(recording.frames)
    period_ns = clip_frames[1].stamp_ns - clip_frames[0].stamp_ns
    cycle_length = 2 * len(clip_frames) - 2
    phases = (index % cycle_length for index in range(frame_count))
    frames = [clip_frames[min(phase, cycle_length - phase)] for phase in phases]
    stamps_ns = [10**9 + index * period_ns for index in range(frame_count)]
    true_poses = recording.truth.interpolate(np.array([frame.stamp_ns for frame in frames]))
    truth = Trajectory.from_poses(stamps_ns, true_poses)
    stream = (replace(frame, stamp_ns=stamp_ns) for frame, stamp_ns in zip(frames, stamps_ns, strict=True))
    for _ in write_recording(Recording(stream, frame_count, truth), bag_path, storage, False, []):
        pass
