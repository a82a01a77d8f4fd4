"""Tables that compare the networks, in tracking and in two-image matching."""

from itertools import product
from pathlib import Path

import networks
import numpy as np
import pairs
import relative_pose
from scipy.stats import gmean
from tables import CLIPS, POSE_DATASETS, START_FRAMES, Rows, run_in_subprocess

COMPARED_NETWORKS = ("tiny", "small")
LONG_CLIPS = ("tum_fr1_desk",)  # used if the data directory has them


def list_clips(data_directory: Path) -> list[Path]:
    return [data_directory / name for name in CLIPS] + [
        data_directory / name for name in LONG_CLIPS if (data_directory / name).is_dir()
    ]


def report_network_times(data_directory: Path) -> Rows:
    yield ["Network", "Precision", "Threads", "Prepare and extract (ms)", "Frame (ms)", "CPU (ms)"]
    for network, (precision, thread_count) in product(networks.NETWORKS, (("int8", 1), ("int8", 2), ("fp32", 1))):
        settings = {"network": network, "precision": precision, "threads": thread_count}
        times_ms = run_in_subprocess(networks.measure_frame_times_ms, data_directory / CLIPS[0], settings)
        yield [f"`{network}`", precision, str(thread_count), *(f"{time_ms:.1f}" for time_ms in times_ms)]


def compare_networks(data_directory: Path) -> Rows:
    yield ["Clip", "Inliers", "ATE (cm)", "With a pose", "Within tolerance", "Segments", "Needed `small`"]
    ratios = []
    for clip in list_clips(data_directory):
        runs = [
            run_in_subprocess(networks.track_from_start_frames, clip, name, START_FRAMES) for name in COMPARED_NETWORKS
        ]
        summaries = [_summarise_runs(network_runs) for network_runs in runs]
        formats = "{:.0f} / {:.0f}", "{:.2f} / {:.2f}", "{:.1%} / {:.1%}", "{:.1%} / {:.1%}", "{} / {}", "{:.1%}"
        yield [f"`{clip.name}`", *map(str.format, formats, *summaries)]
        ratios.append(np.divide(summaries[0][:2], summaries[1][:2]))
    yield ["Geometric mean of the ratios", *(f"{ratio:.2f}" for ratio in gmean(ratios)), "", "", "", ""]


def _summarise_runs(runs: list[networks.RunStatistics]) -> tuple[float, ...]:
    """Return the columns of `compare_networks` over `runs`.

    They are the median inlier count and ATE, the fractions of frames with a pose and within tolerance, the maximum
    segment count, and the fraction of frames that used the fallback search.
    """
    frame_count = sum(run.frame_count for run in runs)
    return (
        np.median([run.mean_inlier_count for run in runs]),
        np.median([run.ate_cm for run in runs]),
        sum(run.posed_count for run in runs) / frame_count,
        sum(run.within_tolerance_count for run in runs) / frame_count,
        max(run.segment_count for run in runs),
        sum(run.fallback_count for run in runs) / frame_count,
    )


def compare_networks_on_degraded_input(data_directory: Path) -> Rows:
    yield ["Condition", "Frames", "With a pose", "Inliers, geometric mean of the ratios", "Needed `small`"]
    runs = [
        run_in_subprocess(networks.track_under_conditions, clip, COMPARED_NETWORKS)
        for clip in list_clips(data_directory)
    ]
    for condition in networks.CONDITIONS:
        tiny, small = ([clip_runs[condition, network] for clip_runs in runs] for network in COMPARED_NETWORKS)
        inlier_ratios = [
            tiny_run.mean_inlier_count / small_run.mean_inlier_count
            for tiny_run, small_run in zip(tiny, small, strict=True)
            if tiny_run.posed_count and small_run.posed_count
        ]
        frame_count = sum(run.frame_count for run in tiny)
        yield [
            condition,
            str(frame_count),
            " / ".join(str(sum(run.posed_count for run in column)) for column in (tiny, small)),
            f"{gmean(inlier_ratios):.2f}",
            f"{sum(run.fallback_count for run in tiny) / frame_count:.0%}",
        ]


def report_descriptor_compatibility(data_directory: Path) -> Rows:
    yield ["Network", "Stored `small`", "Stored `xfeat`", "Itself, by LighterGlue"]
    for network in COMPARED_NETWORKS:
        cases = (("small", "nearest"), ("xfeat", "nearest"), (network, "lighterglue"))
        counts = (
            run_in_subprocess(pairs.count_correct_matches, data_directory / "oxford_affine", network, *case)
            for case in cases
        )
        yield [f"`{network}`", *(f"{count:.0f}" for count in counts)]


def report_fine_tuning(data_directory: Path) -> Rows:
    yield ["Network", "Inliers", "With a pose"]
    for name, run in run_in_subprocess(networks.track_after_fine_tuning, data_directory / "euroc_mh01").items():
        yield [name, f"{run.mean_inlier_count:.0f}", f"{run.posed_count / run.frame_count:.0%}"]


def report_agreement_with_authors(data_directory: Path) -> Rows:
    yield ["Back end", "Keypoints, worst image", "Cosine, worst", "Cosine, median"]
    for backend in (("torch", "fp32"), ("openvino", "fp32"), ("openvino", "int8")):
        keypoint_fraction, min_cosine, median_cosine = run_in_subprocess(
            pairs.measure_agreement, data_directory / "oxford_affine", *backend
        )
        yield [" ".join(backend), f"{keypoint_fraction:.1%}", f"{min_cosine:.5f}", f"{median_cosine:.5f}"]


def report_homography_accuracy(data_directory: Path) -> Rows:
    yield ["Way", "Network", "Within 1 px", "3 px", "5 px", "7 px"]
    for method in pairs.METHOD_SETTINGS:
        for network in (*networks.NETWORKS, None):
            errors_px = run_in_subprocess(
                pairs.measure_corner_errors_px, data_directory / "oxford_affine", method, network
            )
            yield [
                method if network == networks.NETWORKS[0] else "",
                f"`{network}`" if network else "XFeat authors' code",
                *(f"{np.mean(errors_px < threshold_px):.0%}" for threshold_px in (1, 3, 5, 7)),
            ]


def report_pose_auc(data_directory: Path) -> Rows:
    yield ["Pairs", "Way", "Network", *(f"AUC at {threshold}°" for threshold in relative_pose.AUC_THRESHOLDS_DEG)]
    for directory in filter(Path.is_dir, (data_directory / name for name in POSE_DATASETS)):
        for method, network in product(list(pairs.METHOD_SETTINGS)[:2], networks.NETWORKS):
            aucs = run_in_subprocess(
                relative_pose.compute_pose_auc, directory, pairs.METHOD_SETTINGS[method] | {"network": network}
            )
            yield [f"`{directory.name}`", method, f"`{network}`", *(f"{100 * auc:.1f}" for auc in aucs)]


def report_shift_errors(data_directory: Path) -> Rows:
    yield ["Way", "Network", "Mean error, worst pair (px)", "Median error (px)"]
    for method, network in product(list(pairs.METHOD_SETTINGS)[:2], networks.NETWORKS):
        errors_px = run_in_subprocess(pairs.measure_shift_errors_px, data_directory / "oxford_affine", method, network)
        yield [method, f"`{network}`", *(f"{error_px:.3f}" for error_px in errors_px)]


SECTIONS = {
    "network_times": report_network_times,
    "both_networks": compare_networks,
    "degraded": compare_networks_on_degraded_input,
    "compatibility": report_descriptor_compatibility,
    "fine_tuning": report_fine_tuning,
    "parity": report_agreement_with_authors,
    "homography": report_homography_accuracy,
    "pose": report_pose_auc,
    "shift": report_shift_errors,
}
