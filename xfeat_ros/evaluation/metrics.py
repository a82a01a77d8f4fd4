"""Computes the content of `metrics.json`. An unavailable value is None."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation.log import DROPPED, STATE_NAMES, STATES_WITH_POSE, RunLog
from xfeat_ros.evaluation.pose_errors import CHI2_95, compute_rotation_errors_deg
from xfeat_ros.evaluation.references import compare_with_wheels
from xfeat_ros.inertial.imu import Imu
from xfeat_ros.io.trajectory import Trajectory, compute_relative_poses
from xfeat_ros.tracking.result import State
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stopwatch import STAGES

FORMAT_VERSION = 2
AUC_LIMITS = (5, 10, 20)  # in degrees, and in centimetres
# A multiple of the 95% bound. With a consistent covariance, at most one frame in a million exceeds it.
FAR_OUTSIDE_BOUND_RATIO = 2
NO_SCALE_NOTE = "not given: a mono camera has no metric scale"
JOINING_NOTE = "segments are joined end to end, and a lost frame stays at the last pose"

Metrics = dict[str, Any]


def compute_metrics(log: RunLog) -> Metrics:
    """Return the tracking, timing and accuracy metrics of `log` as a JSON-serialisable dictionary."""
    rows = log.rows
    processed_rows = rows[rows["state"] != DROPPED]
    has_pose = np.isin(rows["state"], STATES_WITH_POSE)
    is_tracked = has_pose & (rows["state"] != State.PREDICTED)
    accuracy, reason = _compute_accuracy(log, has_pose)
    estimates = {name: value for name, value in log.sensor_calibration.items() if np.isfinite(value)}
    return {
        "complete": not log.problems,
        "problems": log.problems,
        "notes": log.notes,
        "tracking": {
            "frames": len(rows),
            "tracked_share": _to_finite_or_none(is_tracked[1:].mean()) if len(rows) > 1 else None,
            "states": {name: int(np.sum(rows["state"] == state)) for state, name in enumerate(STATE_NAMES)},
            "segments": len(np.unique(rows["segment"][np.isfinite(rows["pose"][:, 0, 0])])),
            "keyframes": int(rows["is_keyframe"].sum()),
            "keypoints_median": _compute_percentiles(processed_rows["keypoints"])["p50"],
            "inliers_median": _compute_percentiles((is_tracked * rows["inliers"])[1:])["p50"],
            "track_length_frames": _summarize_track_lengths(log.track_lengths),
        },
        "reasons": dict(Counter(log.reasons[reason_index] for reason_index in rows["reason"] if reason_index)),
        "depth_problems": dict(log.depth_problems),
        "online_calibration": asdict(log.calibration) if log.calibration else None,
        "aid_problems": dict(log.auxiliary_sensor_problems),
        "imu": {name: value for name, value in estimates.items() if not name.startswith("wheel_")} or None,
        "sensor_calibration": estimates,
        "time_ms": {name: _compute_percentiles(rows[f"{name}_ms"]) for name in ("total", *STAGES, "latency")},
        "accuracy": accuracy,
        "why_no_accuracy": reason,
        "wheel_comparison": _measure_against_wheels(log),
        "gyroscope_comparison": _measure_against_gyroscope(log),
        "topics": log.topics,
    }


def compute_auc(errors: Array, limit: float) -> float | None:
    """Return the area under the recall curve of `errors` (N,) from 0 to `limit`, normalised to at most 1.

    NaN errors are ignored. The result is None if all are NaN.
    """
    valid_errors = errors[~np.isnan(errors)]
    return float(np.mean(np.maximum(0, 1 - valid_errors / limit))) if len(valid_errors) else None


def _compute_accuracy(log: RunLog, has_pose: Array) -> tuple[Metrics | None, str | None]:
    """Return (accuracy metrics, None), or (None, reason) if `log` cannot be scored. `has_pose` is a mask (N,)."""
    if log.truth is None:
        return None, "There is no ground truth."
    rows = log.rows
    path = log.path
    has_truth = path.has_truth
    if has_truth.sum() < 2:
        spans = (
            f"{stamps.min() / 1e9:.3f} to {stamps.max() / 1e9:.3f} s"
            for stamps in (log.truth.stamps_ns, rows["stamp_ns"])
        )
        return None, "The ground truth, from {}, covers fewer than two of the frames, from {}.".format(*spans)
    if angle_deg := path.estimate_extrinsics_error_deg():
        return None, (
            f"The ground truth's frame appears rotated by {angle_deg:.0f} degrees from the camera's optical frame. "
            "Give --body-to-camera or --body-frame, or --optical-frame false if the images' frame_id is a link."
        )

    def select_errors(name: str, is_scored: Array = has_truth) -> Array:
        """Return column `name` (N - 1,) without the first frame: inf without a pose, NaN outside `is_scored`."""
        return np.where(is_scored, np.where(has_pose, rows[name], np.inf), np.nan)[1:]

    is_metric = path.is_metric
    rotation_errors_deg = select_errors("rotation_error_deg")
    direction_errors_deg = select_errors("direction_error_deg")
    translation_errors_m = select_errors("translation_error_m", has_truth & path.in_metres)
    bound_ratios = select_errors("bound_ratio")
    component_errors = {"rotation": rotation_errors_deg, "direction": direction_errors_deg} | (
        {"translation": 100 * translation_errors_m} if is_metric else {}
    )
    alignment = "rigid, SE(3), for ATE" if is_metric else "Sim(3), for the plot and the scaled ATE"
    return {
        "frames_with_truth": int(has_truth.sum()),
        "frames_without_pose": int(np.isinf(rotation_errors_deg).sum()),
        "rotation_error_deg": _compute_percentiles(rotation_errors_deg),
        "direction_error_deg": _compute_percentiles(direction_errors_deg),
        "translation_error_m": _compute_percentiles(translation_errors_m),
        "auc": _compute_auc_table(component_errors),
        "covariance": {
            "inside_95_share": float(np.mean(bound_ratios[~np.isnan(bound_ratios)] < 1))
            if np.isfinite(bound_ratios).any()
            else None,
            "bound_ratio_median": _compute_percentiles(bound_ratios[np.isfinite(bound_ratios)])["p50"],
            "far_outside": int(np.sum(bound_ratios[np.isfinite(bound_ratios)] > FAR_OUTSIDE_BOUND_RATIO)),
        },
        "metric": is_metric,
        "alignment": f"none for relative errors; {alignment}; {JOINING_NOTE}",
        "ate_note": None if is_metric else NO_SCALE_NOTE,
        "metric_share": float(path.in_metres.mean()) if is_metric else 0.0,
        "rpe_delta_frames": path.frames_per_second,
        **path.compute_metrics(),
    }, None


def _measure_against_wheels(log: RunLog) -> Metrics | None:
    """Return the path's final difference from the wheel odometry, or None if they cannot be compared."""
    if (path := compare_with_wheels(log.path, log.references.wheels)) is None:
        return None
    path_metrics = path.compute_metrics()
    return {
        "used_by_tracker": log.references.are_wheels_used,
        "is_ground_truth": log.references.is_truth_wheels,
        "path_length_m": path_metrics["path_length_m"],
        "final_difference_m": path_metrics["final_error_m"],
        "final_difference_deg": path_metrics["final_error_deg"],
    }


def _measure_against_gyroscope(log: RunLog) -> Metrics | None:
    """Return the differences from the integrated gyroscope, or None if they cannot be compared.

    The medians and the share are over the tracked frames' rotations relative to their keyframes.
    """
    if (path := log.compare_with_gyroscope()) is None:
        return None
    rows = log.rows[np.isin(log.rows["state"], (State.TRACKING, State.ROTATION_ONLY))]

    def get_steps(trajectory: Trajectory) -> Array:
        return compute_relative_poses(
            trajectory.interpolate(rows["keyframe_stamp_ns"]), trajectory.interpolate(rows["stamp_ns"])
        )

    gyroscope_steps = get_steps(Trajectory.from_poses(path.stamps_ns[path.has_truth], path.truth[path.has_truth]))
    rotations = rows["relative_rotation"]
    is_known = np.isfinite(gyroscope_steps[:, 0, 0] + rotations[:, 0, 0])
    inside_share = None
    if is_known.any() and not log.references.is_imu_used:  # Otherwise the rotations depend on the gyroscope.
        errors = Rotation.from_matrix(
            rotations[is_known] @ gyroscope_steps[is_known, :3, :3].swapaxes(1, 2)
        ).as_rotvec()
        durations_s = abs(rows["stamp_ns"] - rows["keyframe_stamp_ns"]) / 1e9
        gyroscope_covariances = Imu.gyroscope_noise_density**2 * durations_s[:, None, None] * np.eye(3)
        information = np.linalg.pinv((rows["rotation_covariance"] + gyroscope_covariances)[is_known])
        inside_share = float(np.mean(np.einsum("ni,nij,nj->n", errors, information, errors) < CHI2_95[3]))
    truth_differences_deg = (
        compute_rotation_errors_deg(get_steps(log.truth), gyroscope_steps) if log.truth else np.empty(0)
    )
    return {
        "used_by_tracker": log.references.is_imu_used,
        "final_difference_deg": path.compute_metrics()["final_error_deg"],
        "median_difference_deg": _compute_percentiles(compute_rotation_errors_deg(rotations, gyroscope_steps))["p50"],
        "truth_median_difference_deg": _compute_percentiles(truth_differences_deg)["p50"],
        "inside_95_share": inside_share,
    }


def _compute_auc_table(component_errors: dict[str, Array]) -> Metrics:
    """Return the AUC at each of `AUC_LIMITS` for each error component and for "pose", their per-frame maximum.

    The components are not all defined for the same frames, so the pose AUC is capped at their smallest AUC.
    """
    errors = component_errors | {"pose": np.fmax.reduce(list(component_errors.values()))}
    areas = {name: {str(limit): compute_auc(values, limit) for limit in AUC_LIMITS} for name, values in errors.items()}
    for limit in areas["pose"]:
        areas["pose"][limit] = min(
            (area for areas_by_limit in areas.values() if (area := areas_by_limit[limit]) is not None), default=None
        )
    return areas


def _compute_percentiles(values: Array) -> dict[str, float | None]:
    """Return p50, p95, p99 and max of the non-NaN `values`. Each is None if it is infinite or there are no values."""
    valid_values = values[~np.isnan(values)]
    ranks = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
    finite_values = np.sort(valid_values[np.isfinite(valid_values)])
    percentiles = dict.fromkeys(ranks)
    for name, rank in ranks.items():
        if len(finite_values) and (position := rank / 100 * (len(valid_values) - 1)) <= len(finite_values) - 1:
            percentiles[name] = float(np.interp(position, np.arange(len(finite_values)), finite_values))
    return percentiles


def _summarize_track_lengths(counts: Counter[int]) -> dict[str, float | None]:
    if not counts:
        return {"mean": None, "max": None}
    return {"mean": sum(length * count for length, count in counts.items()) / counts.total(), "max": max(counts)}


def _to_finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
