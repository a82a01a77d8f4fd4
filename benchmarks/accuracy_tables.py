"""Tables of the tracker's errors: compared with the baselines, over whole trajectories, and on degraded input."""

import tempfile
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import inertial
import localisation
import numpy as np
import odometry
import orbslam
import robustness
import tracking
from baselines import SEMI_DENSE_BASELINES
from scipy.stats import gmean
from tables import CLIPS, START_FRAMES, Rows, format_rotation_percentiles, run_all_front_ends, run_in_subprocess
from tracking import TRACKER_NAME, Trial


def compare_front_ends(data_directory: Path) -> Rows:
    yield [
        "Clip",
        "Front-end",
        "ms",
        "CPU ms",
        "With a pose",
        "Rotation p50 / p95 (°)",
        "Direction p50 (°)",
        "Over 5° wrong",
    ]
    for clip in CLIPS:
        for name, result in run_all_front_ends(Trial(data_directory / clip, {})).items():
            keyframe_gaps = [
                index - keyframe_index
                for index, keyframe_index in enumerate(result.keyframe_indices)
                if keyframe_index is not None
            ]
            yield [
                f"`{clip}`, gap {np.median(keyframe_gaps):.0f}" if name == TRACKER_NAME else "",
                name,
                f"{result.total_ms:.1f}",
                f"{result.cpu_ms:.0f}",
                f"{np.isfinite(result.rotation_errors_deg).mean():.0%}",
                format_rotation_percentiles(result),
                f"{np.nanmedian(result.direction_errors_deg):.2f}",
                f"{np.mean(result.rotation_errors_deg > 5):.1%}",
            ]


def compare_with_orbslam3(data_directory: Path) -> Rows:
    def run_with_retries(clip: str, vocabulary_path: Path | None) -> tuple[float, ...]:
        for _ in range(3):
            with suppress(BrokenProcessPool):  # ORB-SLAM3 crashes intermittently.
                return astuple(run_in_subprocess(orbslam.evaluate_clip, data_directory / clip, vocabulary_path))
        raise SystemExit(f"The subprocess crashed in all 3 attempts on clip {clip}")

    yield ["Clip", "ATE (cm)", "RPE (°)", "With a pose", "ms", "p99 ms", "CPU ms"]
    format_specs = ".2f", ".3f", ".0%", ".1f", ".0f", ".0f"
    ratios = []
    with tempfile.TemporaryDirectory() as directory:
        vocabulary_path = orbslam.prepare_vocabulary(Path(directory))
        for clip in CLIPS[:5]:
            tracker_metrics, orbslam_metrics = (
                np.median([run_with_retries(clip, path) for _ in range(3)], axis=0) for path in (None, vocabulary_path)
            )
            columns = zip(tracker_metrics, orbslam_metrics, format_specs, strict=True)
            yield [f"`{clip}`", *(f"{first:{spec}} / {second:{spec}}" for first, second, spec in columns)]
            ratios.append(tracker_metrics / orbslam_metrics)
    yield ["Geometric mean of the ratios", *(f"{ratio:.2f}" for ratio in gmean(ratios))]


def score_clip_trajectories(data_directory: Path) -> Rows:
    yield ["Clip", "Sensor", "With a pose", "ATE (cm)", "RPE (°)", "Inside the 95% bound"]
    for clip in CLIPS[:5]:
        sensor, scores = run_in_subprocess(odometry.score_clip, data_directory / clip, START_FRAMES)
        errors_cm = [score.ate_cm for score in scores]
        yield [
            f"`{clip}`",
            sensor,
            f"{np.mean([score.posed_fraction for score in scores]):.0%}",
            f"{np.median(errors_cm):.2f} ({min(errors_cm):.2f} to {max(errors_cm):.2f})",
            f"{np.median([score.rpe_deg for score in scores]):.3f}",
            f"{np.concatenate([score.is_within_bound for score in scores]).mean():.0%}",
        ]


def score_rendered_trajectories(_: Path) -> Rows:
    yield ["Scene", "Path (m)", "With a pose", "ATE (cm)", "RPE (°)", "Inside the 95% bound"]
    scores = {name: run_in_subprocess(odometry.score_scenario, name) for name in odometry.build_scenarios()}
    for name, score in scores.items():
        cells = f"{score.length_m:.0f}", f"{score.posed_fraction:.0%}", f"{score.ate_cm:.2f}", f"{score.rpe_deg:.3f}"
        yield [name, *cells, f"{score.is_within_bound.mean():.0%}"]
    is_within_bound = np.concatenate([score.is_within_bound for score in scores.values()])
    yield ["All", "", "", "", "", f"{is_within_bound.mean():.0%}"]


def report_stationary_drift(data_directory: Path) -> Rows:
    yield ["Drift (mm)", "Drift (°)", "Keyframes", "Peak memory after 1 / 10 minutes (MB)"]
    drift_mm, drift_deg, keyframe_count, early_peak_mb, final_peak_mb = run_in_subprocess(
        odometry.measure_stationary_drift, data_directory / "euroc_v101_still", 10
    )
    yield [f"{drift_mm:.2f}", f"{drift_deg:.3f}", str(keyframe_count), f"{early_peak_mb:.0f} / {final_peak_mb:.0f}"]


def compare_modes(data_directory: Path) -> Rows:
    yield ["Clip", "Front-end", "ms", "CPU ms", "Inliers", "Rotation p50 / p95 (°)"]
    for clip in CLIPS[:2]:
        semi_dense_trial = Trial(data_directory / clip, {"mode": "semi_dense"})
        results = {
            "sparse": run_in_subprocess(tracking.run_trial, Trial(data_directory / clip, {}), TRACKER_NAME),
            "semi_dense": run_in_subprocess(tracking.run_trial, semi_dense_trial, TRACKER_NAME),
        }
        keyframe_indices = results["semi_dense"].keyframe_indices
        for name in SEMI_DENSE_BASELINES:
            results[name] = run_in_subprocess(tracking.run_trial, semi_dense_trial, name, keyframe_indices)
        for name, result in results.items():
            yield [
                f"`{clip}`" * (name == "sparse"),
                name,
                f"{result.total_ms:.1f}",
                f"{result.cpu_ms:.0f}",
                f"{result.median_inlier_count:.0f}" * (name not in SEMI_DENSE_BASELINES),
                format_rotation_percentiles(result),
            ]


def compare_modes_on_degraded_input(data_directory: Path) -> Rows:
    yield [
        "`euroc_mh01` with",
        "Front-end",
        "ms",
        "With a pose",
        "Rotation p50 / p95 (°)",
        "Over 5° wrong",
        "Semi-dense frames",
    ]
    for degradation in filter(None, tracking.DEGRADATIONS):
        trials = {
            mode: Trial(data_directory / CLIPS[1], {"mode": mode}, degradation=degradation)
            for mode in ("sparse", "semi_dense", "auto")
        }
        results = {mode: run_in_subprocess(tracking.run_trial, trial, TRACKER_NAME) for mode, trial in trials.items()}
        results["ORB"] = run_in_subprocess(tracking.run_trial, trials["auto"], "ORB", results["auto"].keyframe_indices)
        for name, result in results.items():
            yield [
                degradation * (name == "sparse"),
                name,
                f"{result.total_ms:.1f}",
                f"{np.isfinite(result.rotation_errors_deg).mean():.0%}",
                format_rotation_percentiles(result),
                f"{np.mean(result.rotation_errors_deg > 5):.1%}",
                f"{result.semi_dense_fraction:.0%}" * (name == "auto"),
            ]


def report_wrong_poses(data_directory: Path) -> Rows:
    yield ["Degradation", "Frames", "`TRACKING`", "Of those, over 5° wrong"]
    runs = [(clip, "mono") for clip in CLIPS] + [(clip, "") for clip in CLIPS[1:5]]
    run_counts = [
        run_in_subprocess(robustness.count_wrong_poses, data_directory / clip, sensor) for clip, sensor in runs
    ]
    totals = {name: sum(counts[name] for counts in run_counts) for name in robustness.DEGRADATIONS}
    for name, (frame_count, tracking_count, wrong_count) in (totals | {"All": sum(totals.values())}).items():
        yield [name, str(frame_count), str(tracking_count), str(wrong_count)]


def report_blackout_recovery(data_directory: Path) -> Rows:
    yield ["Clip", "Blackouts", "First `TRACKING` frame, median", "Worst"]
    for clip in CLIPS[1:5]:
        frame_counts = run_in_subprocess(robustness.count_recovery_frames, data_directory / clip)
        yield [f"`{clip}`", str(len(frame_counts)), f"{np.median(frame_counts):.0f}", f"{max(frame_counts):.0f}"]


def report_imu_accuracy(data_directory: Path) -> Rows:
    yield ["Clip", "Sensor", "Frames in metres", "ATE (cm)", "Error of gravity (°)", "ms"]
    for clip, sensor in (("euroc_mh01", "mono"), ("euroc_mh01", "stereo"), ("euroc_v101_still", "stereo")):
        value_pairs = zip(*run_in_subprocess(inertial.evaluate_clip, data_directory / clip, sensor), strict=True)
        columns = zip(value_pairs, (".0%", ".2f", ".2f", ".1f"), strict=True)
        yield [
            f"`{clip}`",
            sensor,
            *(" / ".join(format(value, spec) for value in pair).replace("nan", "-") for pair, spec in columns),
        ]


def report_colmap_localisation(data_directory: Path) -> Rows:
    yield ["Clip", "Images", "Points", "Reprojection error (px)", "Left out", "Localised", "Error (cm)", "Error (°)"]
    for clip in ("euroc_mh01", "tum_fr1_rpy"):
        values = run_in_subprocess(localisation.evaluate_localisation, data_directory / clip).values()
        yield [f"`{clip}`", *(f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)]


SECTIONS = {
    "clips": compare_front_ends,
    "orbslam3": compare_with_orbslam3,
    "paths": score_clip_trajectories,
    "rendered": score_rendered_trajectories,
    "rest": report_stationary_drift,
    "modes": compare_modes,
    "spoilt": compare_modes_on_degraded_input,
    "lies": report_wrong_poses,
    "recovery": report_blackout_recovery,
    "imu": report_imu_accuracy,
    "colmap": report_colmap_localisation,
}
