"""Renders `report.html`, a self-contained page without scripts."""

import base64
from html import escape
from typing import Any

import cv2
import numpy as np

from xfeat_ros.evaluation import charts
from xfeat_ros.evaluation.findings import list_findings
from xfeat_ros.evaluation.log import DROPPED, STATE_NAMES, ReportFrame, RunLog
from xfeat_ros.evaluation.map_run import MapRun
from xfeat_ros.evaluation.metrics import Metrics
from xfeat_ros.evaluation.page import render_page, render_paragraphs, render_table
from xfeat_ros.evaluation.references import compare_with_wheels
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.evaluation.summary import list_remarks, summarize_metrics
from xfeat_ros.evaluation.top_view import TopView, build_top_view
from xfeat_ros.io.images import decode_image
from xfeat_ros.outputs.drawing import draw_tracks
from xfeat_ros.tracking.result import State
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stopwatch import STAGES

MAX_IMAGE_WIDTH_PX = 1600
STATE_COLOURS = ("#1f6fc4", "#2a9a5b", "#e5b81e", "#cf3434", "#b0439a", "#e07b28", "#555b66")
STATES_BY_SEVERITY = (
    State.TRACKING,
    State.ROTATION_ONLY,
    State.INITIALIZING,
    State.PREDICTED,
    State.UNCALIBRATED,
    DROPPED,
    State.LOST,
)


def render_report(log: RunLog, metrics: Metrics, map_run: MapRun | None = None) -> str:
    """Return the HTML report of a run."""
    rows = log.rows
    path = log.path
    is_scored = metrics["accuracy"] is not None
    findings = list_findings(metrics)
    plots = _draw_error_charts(rows, path) if is_scored else []
    plots += [
        charts.draw_series_chart("Counts", {name: rows[name] for name in ("inliers", "matches", "keypoints")}),
        charts.draw_series_chart("Time (ms)", {name: rows[f"{name}_ms"] for name in (*STAGES, "total")}),
        charts.draw_state_chart(rows["state"], STATE_NAMES, STATE_COLOURS, STATES_BY_SEVERITY),
        charts.draw_series_chart("Image to Matches (ms)", {"latency": rows["latency_ms"]}),
    ]
    trajectory = time_plots = ""
    if path.has_pose.any():
        view = build_top_view(path, log.references, is_scored)
        trajectory = _draw_trajectory(path, view, rows["segment"])
        time_plots = f"<h2>Over time</h2><section>{''.join(_draw_time_charts(log, path, view))}</section>"
    settings = metrics["settings"] and render_table(
        (metrics["topics"] | metrics["settings"] | {"back end in use": metrics["backend"]}).items()
    )
    summary = render_table(summarize_metrics(metrics).items()) + render_paragraphs(list_remarks(metrics), "remark")
    figures = "".join(_render_frame_figure(log, report_frame, is_scored) for report_frame in log.report_frames)
    map_chart = map_run.draw_chart(is_scored) if map_run else ""
    body = f"""
<div class="findings{" fault" * findings[0].is_fault}">{render_paragraphs(finding.text for finding in findings)}</div>
{render_paragraphs(metrics["problems"], "problem")}
<section><div>{summary}</div>
{trajectory}</section>
{f"<h2>Map</h2><section>{map_chart}</section>" if map_chart else ""}
{time_plots}
{_render_sensor_calibration(metrics["sensor_calibration"])}
<h2>Frame by frame</h2><section>{"".join(plots)}</section>
<h2>Failed and worst frames</h2>
<p class="remark">The keyframe is on the left. Green: inliers, with a line to their match. Red: outliers.</p>
<section class="pictures">{figures}</section>
{f"<h2>Settings</h2><section>{settings}</section>" if settings else ""}"""
    return render_page(f"xfeat_ros on {metrics['input']}", body)


def _render_sensor_calibration(estimates: dict[str, float]) -> str:
    """Return an HTML section with the latest `estimates` for the IMU and the wheels, or "" if there are none."""
    if not estimates:
        return ""
    table = render_table((name, f"{value:.4f}") for name, value in estimates.items())
    remark = "The last estimate of each value. Copy a suggested_ value to the parameter that it names."
    return f"<h2>Sensor calibration</h2>{render_paragraphs([remark], 'remark')}<section>{table}</section>"


def draw_report_frame(report_frame: ReportFrame) -> Array:
    """Return a BGR image of the frame's matches, on a grey background if the run had no images."""
    record = report_frame.record
    image = _decode_or_create_image(report_frame.image, record.size)
    return draw_tracks(image, record.points, record.keyframe_points, record.inliers, f"frame {report_frame.index}")


def _decode_or_create_image(message: Any, size: tuple[int, int]) -> Array:
    """Return `message` decoded and resized to `size` (width, height), or a grey image if it is None."""
    return np.full(size[::-1], 40, np.uint8) if message is None else cv2.resize(decode_image(message), size)


def _draw_error_charts(rows: Array, path: ScoredPath) -> list[str]:
    is_lost = ~path.has_pose
    drift_m, drift_deg = path.compute_drift()
    errors = [
        ("Translation error against the keyframe (m)", rows["translation_error_m"], rows["translation_bound_m"]),
        ("Rotation error against the keyframe (deg)", rows["rotation_error_deg"], rows["rotation_bound_deg"]),
        ("Position error since the start (m)", drift_m, None),
        ("Orientation error since the start (deg)", drift_deg, None),
        ("Direction error against the keyframe (deg)", rows["direction_error_deg"], None),
    ]
    return [charts.draw_series_chart(title, {"error": values}, bounds, is_lost) for title, values, bounds in errors]


def _draw_trajectory(path: ScoredPath, view: TopView, segments: Array) -> str:
    positions = view.estimate
    pose_indices = np.flatnonzero(path.has_pose)
    markers = {
        "start": positions[np.isfinite(positions[:, 0])][:1],
        "loss": positions[1:][path.has_pose[:-1] & ~path.has_pose[1:]],
        "new segment": positions[pose_indices[1:][np.diff(segments[pose_indices]) != 0]],
    }
    paths = {"estimate": positions} | ({} if view.wheels is None else {"wheel odometry": view.wheels})
    return charts.draw_path_chart(f"Top view, {view.description}", view.unit, paths, view.truth, markers)


def _draw_time_charts(log: RunLog, path: ScoredPath, view: TopView) -> list[str]:
    heights = {"estimate": view.estimate[:, 2]} | ({} if view.truth is None else {"ground truth": view.truth[:, 2]})
    distances_m = {}
    angles_deg = {}
    if gyroscope_path := log.compare_with_gyroscope():
        angles_deg["gyroscope"] = gyroscope_path.compute_drift()[1]
    if wheel_path := compare_with_wheels(path, log.references.wheels):
        distances_m["wheel odometry"], angles_deg["wheel odometry"] = wheel_path.compute_drift()
    plots = {
        f"Height ({view.unit})": heights,
        "Position difference from the wheel odometry (m)": distances_m,
        f"Orientation difference from the {' and the '.join(angles_deg)} (deg)": angles_deg,
    }
    return [
        charts.draw_series_chart(title, series, is_lost=~path.has_pose, stamps_ns=path.stamps_ns)
        for title, series in plots.items()
    ]


def _render_frame_figure(log: RunLog, report_frame: ReportFrame, is_scored: bool) -> str:
    """Return an HTML figure with the frame's matches next to its keyframe's, and its state and errors."""
    record = report_frame.record
    row = log.rows[report_frame.index]
    drawing = draw_report_frame(report_frame)
    caption = f"Frame {report_frame.index}: {STATE_NAMES[record.state]}{record.reason and f', as {record.reason}'}. "
    caption += f"{record.inliers.sum()} inliers of {len(record.inliers)} matches."
    for name, template in (
        ("rotation_error_deg", " Rotation error {:.2f}°."),
        ("translation_error_m", " Translation error {:.3f} m."),
    ):
        caption += template.format(row[name]) if is_scored and np.isfinite(row[name]) else ""
    if report_frame.keyframe:
        index, image = report_frame.keyframe
        keyframe_drawing = draw_tracks(
            _decode_or_create_image(image, record.size),
            record.keyframe_points,
            record.points,
            record.inliers,
            f"keyframe {index}",
        )
        drawing = np.hstack([keyframe_drawing, drawing])
    scale = min(1.0, MAX_IMAGE_WIDTH_PX / drawing.shape[1])
    drawing = cv2.resize(drawing, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    jpeg_base64 = base64.b64encode(cv2.imencode(".jpg", drawing, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()).decode()
    image_html = f'<img alt="" src="data:image/jpeg;base64,{jpeg_base64}">'
    return f"<figure>{image_html}<figcaption>{escape(caption)}</figcaption></figure>"
