"""Writes and reads the files in a run's results directory."""

import csv
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from xfeat_ros.evaluation.log import DROPPED, ERROR_COLUMNS, ROW_DTYPE, STATE_NAMES, RunLog
from xfeat_ros.evaluation.map_run import MapRun
from xfeat_ros.evaluation.metrics import FORMAT_VERSION, Metrics, compute_metrics
from xfeat_ros.evaluation.report import render_report
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.evaluation.summary import build_run_columns
from xfeat_ros.io.sensor_clocks import suggest_time_offsets
from xfeat_ros.io.tables import read_text
from xfeat_ros.io.trajectory import format_tum_line
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

VIDEO_NAME = "tracks.mp4"
BAG_NAME = "xfeat_bag"
TRACKS_IMAGE_NAME = "tracks.png"
COLMAP_NAME = "colmap"
TRAJECTORY_NAME = "trajectory.tum"
MAP_TRAJECTORY_NAME = "map_trajectory.tum"
TRUTH_NAME = "truth_at_frames.tum"
FRAMES_NAME = "frames.csv"
METRICS_NAME = "metrics.json"
REPORT_NAME = "report.html"
TUM_HEADER = "# timestamp tx ty tz qx qy qz qw of the camera's optical frame"
# Columns added in later releases come last, for programs that select columns by index.
COLUMNS = sorted(
    (name for name in ROW_DTYPE.names or () if not ROW_DTYPE[name].shape and name not in ("has_keyframe", "metric")),
    key=ERROR_COLUMNS[2:].__contains__,
)


def write_results(
    output_directory: Path,
    log: RunLog,
    source: str,
    settings: dict[str, Any] | None,
    backend: str | None,
    map_run: MapRun | None = None,
) -> Metrics:
    """Write the trajectories, `frames.csv`, `metrics.json` and the report, and return the metrics."""
    if not (log.rows["state"] != DROPPED).any():
        raise InputError(f"No frame could be used. {' '.join(log.problems[:1])}".strip())
    metrics: Metrics = {
        "format_version": FORMAT_VERSION,
        "input": source,
        **compute_metrics(log),
        "settings": settings,
        "backend": backend,
    }
    if settings:
        metrics["sensor_calibration"] |= suggest_time_offsets(metrics["sensor_calibration"], settings)
    path = log.path
    is_scored = metrics["accuracy"] is not None
    _write_trajectory(output_directory / TRAJECTORY_NAME, log.rows, path)
    if is_scored:
        _write_known_poses(output_directory / TRUTH_NAME, path.stamps_ns, path.truth)
    if map_run:
        metrics["map"] = map_run.compute_metrics(is_scored)
        _write_known_poses(output_directory / MAP_TRAJECTORY_NAME, path.stamps_ns, map_run.poses)
    _write_frames(output_directory / FRAMES_NAME, log, path.compute_drift()[0] if is_scored else None)
    (output_directory / METRICS_NAME).write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    (output_directory / REPORT_NAME).write_text(
        render_report(log, metrics, map_run), encoding="utf-8", errors="replace"
    )
    return metrics


def read_metrics(run_path: Path) -> Metrics:
    """Return the validated metrics from `run_path`, a results directory or its `metrics.json`."""
    path = run_path / METRICS_NAME if run_path.is_dir() else run_path
    text = read_text(path)
    try:
        metrics: Metrics = json.loads(text)
        if (version := metrics["format_version"]) <= FORMAT_VERSION:
            build_run_columns([metrics])  # Detects a missing key here, where the error can name the file.
            return metrics
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the metrics.json of a run ({type(error).__name__}: {error})") from None
    raise InputError(
        f"{path} has format_version {version}, from a newer release; this one reads up to {FORMAT_VERSION}"
    )


def read_frame_stamps(run_directory: Path) -> Array:
    """Return the `stamp_ns` column (N,) of the run's `frames.csv`."""
    with (run_directory / FRAMES_NAME).open(newline="", errors="replace") as file:
        try:
            return np.array([int(row["stamp_ns"]) for row in csv.DictReader(file)], np.int64)
        except (KeyError, OverflowError, TypeError, ValueError, csv.Error):
            raise InputError(f"{run_directory / FRAMES_NAME} has no integer column stamp_ns") from None


def _write_known_poses(file_path: Path, stamps_ns: Array, poses: Array) -> None:
    """Write those of `poses` (N, 4, 4) that are not NaN in TUM format."""
    is_known = np.isfinite(poses[:, 0, 0])
    file_path.write_text("\n".join([TUM_HEADER, *map(format_tum_line, stamps_ns[is_known], poses[is_known]), ""]))


def _write_trajectory(file_path: Path, rows: Array, path: ScoredPath) -> None:
    """Write the frames that have a pose in TUM format, with a comment line at the start of each segment."""
    segment = None
    with file_path.open("w") as file:
        print(TUM_HEADER, file=file)
        for row, pose in zip(rows, path.poses, strict=True):
            if np.isfinite(row["pose"][0, 0]):
                if row["segment"] != segment:
                    segment = row["segment"]
                    print(f"# segment {segment}, {'in metres' if row['metric'] else 'in its own unit'}", file=file)
                print(format_tum_line(row["stamp_ns"], pose), file=file)


def _write_frames(path: Path, log: RunLog, position_errors_m: Array | None) -> None:
    """Write one CSV row per frame of `log`. `position_errors_m` (N,) is None if the run is not scored."""
    is_scored = position_errors_m is not None
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["frame", *COLUMNS, "position_error_m", *log.sensor_calibration_columns])
        writer.writeheader()
        for index, row in enumerate(log.rows):
            cells = {name: _format_cell(row[name].item()) for name in COLUMNS if is_scored or name not in ERROR_COLUMNS}
            cells["reason"] = log.reasons[row["reason"]]
            if not row["has_keyframe"]:
                del cells["keyframe_stamp_ns"]
            if row["state"] == DROPPED:
                cells = {"stamp_ns": cells["stamp_ns"]}
            if position_errors_m is not None:
                cells["position_error_m"] = _format_cell(float(position_errors_m[index]))
            for name, column in log.sensor_calibration_columns.items():
                cells[name] = _format_cell(column[index] if index < len(column) else math.nan)
            writer.writerow(cells | {"frame": index, "state": STATE_NAMES[row["state"]]})


def _format_cell(value: float) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.5f}"
    return int(value)
