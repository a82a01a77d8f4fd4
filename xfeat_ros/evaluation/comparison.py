"""Scores runs and other systems' trajectories on the same frames against one ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from xfeat_ros.evaluation import charts
from xfeat_ros.evaluation.metrics import FORMAT_VERSION, Metrics
from xfeat_ros.evaluation.page import render_page, render_paragraphs, render_table
from xfeat_ros.evaluation.references import References
from xfeat_ros.evaluation.results import TRAJECTORY_NAME, TRUTH_NAME, read_frame_stamps, read_metrics
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.evaluation.summary import build_run_columns, merge_columns, summarize_path_metrics
from xfeat_ros.evaluation.top_view import compute_level_from_world
from xfeat_ros.io.bags.pose_topic import read_pose_topic, split_bag_topic
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.io.trajectory_files import read_trajectory
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

# Another system's path is plotted with a fitted scale, like a mono path, if its size differs by more than this factor.
MAX_SIZE_RATIO = 1.25
GROUND_TRUTH = "ground truth"


@dataclass(frozen=True)
class Comparison:
    rows: list[list[str]]  # Each row has a label, then one cell per entry.
    remarks: list[str]
    paths: dict[str, ScoredPath] = field(default_factory=dict)
    reference_name: str = GROUND_TRUTH

    def render_html(self) -> str:
        plots = []
        if self.paths:
            first_path = next(iter(self.paths.values()))
            names = {name: name + (" (scaled)" * (not path.in_metres.all())) for name, path in self.paths.items()}
            world_from_level = compute_level_from_world(first_path, References()).T
            truth = first_path.truth[:, :3, 3] @ world_from_level
            drifts = {name: path.compute_drift() for name, path in self.paths.items()}
            positions = {names[name]: path.align_positions() @ world_from_level for name, path in self.paths.items()}
            errors = {
                name: np.linalg.norm(path_positions - truth, axis=1) for name, path_positions in positions.items()
            }
            plots = [
                charts.draw_path_chart(
                    "Top view, each aligned",
                    "m",
                    positions,
                    truth,
                    {"start": truth[first_path.has_truth][:1]},
                    self.reference_name,
                ),
                charts.draw_series_chart("Position error after alignment (m)", errors),
                charts.draw_series_chart(
                    "Orientation error since the start (deg)", {name: drift[1] for name, drift in drifts.items()}
                ),
            ]
        body = f"<section>{''.join(plots)}</section><h2>Figures</h2>"
        body += render_table(self.rows) + render_paragraphs(self.remarks, "remark")
        return render_page("Comparison", body)


def is_run(path: Path) -> bool:
    """Return True if `path` names a run's results, and False for a trajectory file or BAG:TOPIC."""
    return not split_bag_topic(path) and (path.is_dir() or path.suffix == ".json" or not path.exists())


def compare_entries(
    entries: Sequence[Path], truth: Trajectory | None, body_from_camera: Array | None, should_plot: bool
) -> Comparison:
    """Return the comparison of `entries`: runs, trajectory files or BAG:TOPIC. Load paths only if `should_plot`.

    `truth` overrides the first run's ground truth. Without either, the first topic in `entries` is the reference.
    `body_from_camera` applies to trajectory files, and to a topic whose frame has no TF transform to the camera.
    """
    runs = {entry: read_metrics(entry) for entry in entries if is_run(entry)}
    columns = dict(zip(runs, build_run_columns(list(runs.values())), strict=True))
    remarks = [
        f"{name} is from an earlier release, whose percentiles and scaled ATE exclude lost frames."
        for name, run in runs.items()
        if run["format_version"] < FORMAT_VERSION
    ]
    paths: dict[str, ScoredPath] = {}
    reference_name = GROUND_TRUTH
    if should_plot:
        directories = [get_run_directory(entry) for entry in runs]
        first_run = next(iter(runs.values()), {})
        topic_paths = {
            entry: read_pose_topic(*source, _get_camera_options(first_run, body_from_camera))
            for entry in entries
            if (source := split_bag_topic(entry))
        }
        if truth is None and topic_paths and not any((directory / TRUTH_NAME).exists() for directory in directories):
            reference_entry, truth = next(iter(topic_paths.items()))
            reference_name = str(reference_entry)
            remarks.append(f"There is no ground truth, so every error is a difference from {reference_name}.")
        stamps_ns, true_poses = _load_reference(directories, truth)
        for entry in entries:
            if entry in runs:
                path, remark = _score_run(entry, runs[entry], stamps_ns, true_poses)
                if path and runs[entry]["accuracy"] is None:
                    columns[entry] |= summarize_path_metrics(path.compute_metrics() | {"metric": path.is_metric})
            else:
                trajectory = topic_paths.get(entry) or _read_camera_path(entry, stamps_ns, body_from_camera)
                path, remark, columns[entry] = _score_trajectory(entry, trajectory, stamps_ns, true_poses)
            paths |= {str(entry): path} if path and str(entry) != reference_name else {}
            remarks += [remark] if remark else []
    return Comparison(
        merge_columns([{"Run": str(entry)} | columns[entry] for entry in entries]), remarks, paths, reference_name
    )


def _get_camera_options(run: Metrics, body_from_camera: Array | None) -> ReadOptions:
    """Return the options that select the camera that `run` tracked."""
    return ReadOptions(
        image_topic=run.get("topics", {}).get("image_topic", ""),
        optical_frame=(run.get("settings") or {}).get("optical_frame", "auto"),
        body_from_camera=body_from_camera,
    )


def _read_camera_path(file_path: Path, stamps_ns: Array, body_from_camera: Array | None) -> Trajectory:
    trajectory = read_trajectory(file_path, stamps_ns.tolist())
    return trajectory if body_from_camera is None else trajectory.apply_extrinsics(body_from_camera)


def get_run_directory(run: Path) -> Path:
    return run if run.is_dir() else run.parent


def _load_reference(run_directories: Sequence[Path], truth: Trajectory | None) -> tuple[Array, Array]:
    """Return the stamps (N,) of the frames to compare on, and their ground-truth poses (N, 4, 4)."""
    scored_directories = [directory for directory in run_directories if truth or (directory / TRUTH_NAME).exists()]
    if truth is None and not scored_directories:
        raise InputError("No run has a stored ground truth. Give --ground-truth, or an odometry topic as BAG:TOPIC")
    truth = truth or read_trajectory(scored_directories[0] / TRUTH_NAME)
    stamps_ns = read_frame_stamps(scored_directories[0]) if scored_directories else truth.stamps_ns
    if np.isfinite((poses := truth.interpolate(stamps_ns))[:, 0, 0]).sum() < 2:
        raise InputError(f"The ground truth covers fewer than two of the {len(stamps_ns)} frames")
    return stamps_ns, poses


def _score_run(run: Path, metrics: Metrics, stamps_ns: Array, truth: Array) -> tuple[ScoredPath | None, str]:
    """Return (path, "") for `run`, or (None, remark) if it has no pose or does not match `stamps_ns` and `truth`."""
    directory = get_run_directory(run)
    is_mismatched = not np.array_equal(read_frame_stamps(directory), stamps_ns)
    if not is_mismatched and (directory / TRUTH_NAME).exists():
        run_truth = read_trajectory(directory / TRUTH_NAME).interpolate(stamps_ns)
        has_truth = np.isfinite(truth[:, 0, 0])
        run_steps, true_steps = (
            np.linalg.norm(np.diff(true_poses[has_truth, :3, 3], axis=0), axis=1) for true_poses in (run_truth, truth)
        )
        is_mismatched = bool(np.nansum(abs(run_steps - true_steps)) > 0.1 * true_steps.sum())
    if is_mismatched or not metrics["tracking"]["segments"]:
        return None, f"{run} is not plotted: its frames or ground truth differ from the reference, or it has no pose."
    trajectory = read_trajectory(directory / TRAJECTORY_NAME)
    poses = np.where(np.isin(stamps_ns, trajectory.stamps_ns)[:, None, None], trajectory.interpolate(stamps_ns), np.nan)
    # A mono run is in metres from the first metric segment after the last one in its own unit.
    metric_text = (directory / TRAJECTORY_NAME).read_text().rpartition("own unit")[2].partition("in metres")[2]
    metric_pose_count = sum(bool(line) and not line.startswith("#") for line in metric_text.splitlines())
    remaining_pose_counts = np.cumsum(np.isfinite(poses[::-1, 0, 0]))[::-1]
    return _build_scored_path(stamps_ns, poses, remaining_pose_counts <= metric_pose_count, truth), ""


def _score_trajectory(
    source: Path, trajectory: Trajectory, stamps_ns: Array, truth: Array
) -> tuple[ScoredPath | None, str, dict[str, str]]:
    """Return (path, remark, table column) for another system's trajectory. The path is None if it is not scored."""
    poses = trajectory.interpolate(stamps_ns)
    path = _build_scored_path(stamps_ns, poses, True, truth)
    if (path.has_pose & path.has_truth).sum() < 2:
        spans = (
            f"{stamps.min() / 1e9:.3f} to {stamps.max() / 1e9:.3f} s" for stamps in (trajectory.stamps_ns, stamps_ns)
        )
        raise InputError("{}, from {}, has a pose for fewer than two of the frames, from {}".format(source, *spans))
    column = {"Frames": str(len(poses)), "Tracked": f"{path.has_pose[1:].mean():.1%}"}
    if angle_deg := path.estimate_extrinsics_error_deg():
        return (
            None,
            f"{source} is not scored: its frame is rotated {angle_deg:.0f} degrees from the camera's. "
            "Give --body-to-camera.",
            column,
        )
    size, true_size = (
        compared_poses[path.has_truth, :3, 3].var(axis=0).sum() ** 0.5 for compared_poses in (path.poses, truth)
    )
    plotted_path = _build_scored_path(
        stamps_ns, poses, true_size / MAX_SIZE_RATIO <= size <= true_size * MAX_SIZE_RATIO, truth
    )
    return plotted_path, "", column | summarize_path_metrics(path.compute_metrics() | {"metric": True})


def _build_scored_path(stamps_ns: Array, poses: Array, metric: bool | Array, truth: Array) -> ScoredPath:
    return ScoredPath.from_poses(stamps_ns, poses, np.zeros(len(poses), int), np.full(len(poses), metric), truth)
