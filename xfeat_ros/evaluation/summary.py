"""Formats a run's metrics as rows of text, for the terminal and the report."""

from collections.abc import Mapping, Sequence

from xfeat_ros.evaluation.metrics import NO_SCALE_NOTE, Metrics
from xfeat_ros.utils.errors import escape_unprintable


def summarize_metrics(metrics: Metrics) -> dict[str, str]:
    """Return the summary table of a run, as formatted values by row label."""
    tracking = metrics["tracking"]
    times = metrics["time_ms"]
    accuracy = metrics["accuracy"]
    rows = {
        "Frames": f"{tracking['frames']}" + ("" if metrics["complete"] else " (incomplete)"),
        "Tracked": _format_values("{:.1%}", tracking["tracked_share"]),
        **({"Predicted": str(predicted_count)} if (predicted_count := tracking["states"].get("PREDICTED")) else {}),
        "Segments / keyframes": f"{tracking['segments']} / {tracking['keyframes']}",
        "Keypoints / inliers, median": _format_values(
            "{:.0f}", tracking["keypoints_median"], tracking["inliers_median"]
        ),
        "Track length, mean (frames)": _format_values("{:.1f}", tracking["track_length_frames"]["mean"]),
    }
    for label, name in (("Time a frame", "total"), ("Image to Matches", "latency")):
        if times[name]["p50"] is not None:
            rows[f"{label}, p50 / p95 / p99 (ms)"] = _format_values(
                "{:.1f}", *(times[name][percentile] for percentile in ("p50", "p95", "p99"))
            )
    if wheels := metrics.get("wheel_comparison"):
        differences = wheels["final_difference_deg"], wheels["final_difference_m"]
        rows["Final difference from the wheels (deg / m)"] = _format_values("{:.3f}", *differences)
    if gyroscope := metrics.get("gyroscope_comparison"):
        rows["Final difference from the gyroscope (deg)"] = _format_values("{:.3f}", gyroscope["final_difference_deg"])
        if gyroscope["inside_95_share"] is not None:
            rows["Rotations within their 95% bound of the gyroscope"] = f"{gyroscope['inside_95_share']:.1%}"
    if map_metrics := metrics.get("map"):
        rows["Map keyframes / loops"] = f"{map_metrics['keyframes']} / {map_metrics['loops']}"
        rows["Frames with a pose in the map"] = f"{map_metrics['localised_share']:.1%}"
        rows["ATE in the map (m)"] = _format_values("{:.4f}", map_metrics["ate_m"])
    if accuracy is None:
        return rows
    placeholder = "lost" if accuracy.get("frames_without_pose") else "-"
    for name, unit, template in (
        ("rotation", "deg", "{:.3f}"),
        ("direction", "deg", "{:.2f}"),
        ("translation", "m", "{:.4f}"),
    ):
        if (errors := accuracy.get(f"{name}_error_{unit}")) and (unit == "deg" or accuracy["metric"]):
            rows[f"{name.title()} error, p50 / p95 ({unit})"] = _format_values(
                template, errors["p50"], errors["p95"], placeholder=placeholder
            )
    for name, areas in accuracy["auc"].items():
        unit = {"translation": "cm", "pose": "deg (and cm, if metric)"}.get(name, "deg")
        rows[f"{name.title()} AUC at {' / '.join(areas)} {unit}"] = _format_values("{:.3f}", *areas.values())
    if covariance := accuracy.get("covariance"):
        rows["Frames with a pose inside its 95% bound"] = _format_values("{:.1%}", covariance["inside_95_share"])
        rows["Error over that bound, median"] = _format_values("{:.2f}", covariance["bound_ratio_median"])
        rows["Poses beyond twice that bound"] = str(covariance["far_outside"])
    return rows | summarize_path_metrics(accuracy)


def summarize_path_metrics(accuracy: Metrics) -> dict[str, str]:
    """Return the rows that depend only on the path, and so are available for any system."""
    rows = {"ATE (m)": _format_values("{:.4f}", accuracy["ate_m"]) if accuracy["metric"] else NO_SCALE_NOTE}
    if 0 < accuracy.get("metric_share", 1) < 1:
        rows["Frames in metres, which lengths are scored on"] = f"{accuracy['metric_share']:.1%}"
    return rows | {
        "ATE after fitting the scale (m)": _format_values("{:.4f}", accuracy.get("ate_scaled_m")),
        "Final error (deg / m)": _format_values(
            "{:.3f}", accuracy.get("final_error_deg"), accuracy.get("final_error_m")
        ),
        "RPE over 1 s (deg / m)": _format_values("{:.3f}", accuracy["rpe_deg"], accuracy["rpe_m"]),
        "KITTI drift (deg per 100 m / %)": _format_values(
            "{:.2f}", accuracy["kitti_drift_deg_per_100m"], accuracy["kitti_drift_percent"]
        ),
    }


def list_remarks(metrics: Metrics) -> list[str]:
    """Return the run's notes, and a description of the alignment if the run is scored."""
    accuracy = metrics["accuracy"]
    return [*metrics["notes"], *([f"Alignment: {accuracy['alignment']}."] if accuracy else [])]


def build_run_columns(runs: Sequence[Metrics]) -> list[dict[str, str]]:
    """Return one table column per run: its input, the settings that differ between `runs`, and its summary."""
    settings = [run["settings"] or {} for run in runs]
    known_settings = list(filter(None, settings))
    differing_names = [
        name
        for run_settings in known_settings
        for name in run_settings
        if any(run_settings[name] != other.get(name) for other in known_settings)
    ]
    return [
        {"Input": run["input"]}
        | {key: str(run_settings.get(key, "-")) for key in differing_names}
        | summarize_metrics(run)
        for run, run_settings in zip(runs, settings, strict=True)
    ]


def merge_columns(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Return table rows of a label and one cell per column, with "-" where a column lacks the label."""
    labels = dict.fromkeys(label for column in columns for label in column)
    return [[label, *(column.get(label, "-") for column in columns)] for label in labels]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as left-aligned text columns, with unprintable characters escaped."""
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _format_values(template: str, *values: float | None, placeholder: str = "-") -> str:
    """Return `values` formatted by `template` and joined by " / ", with `placeholder` for None."""
    return " / ".join(placeholder if value is None else template.format(value) for value in values)
