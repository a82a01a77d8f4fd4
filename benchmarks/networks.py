"""Runs the tracker with one network: on clean and degraded clips, and after fine-tuning."""

import subprocess
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
from robustness import DEGRADATIONS, DegradeFunction, Frames, degrade_frames, load_clip
from tracking import add_noise

from xfeat_ros import Camera, Tracker, TrackerConfig, TrackResult
from xfeat_ros.evaluation import paths
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.matching.feature_matcher import FeatureMatcher
from xfeat_ros.utils.arrays import Array

NETWORKS = ("tiny", "small", "xfeat")
# For each condition: the stride between the frames that are kept, and the function that is applied to each image.
CONDITIONS: dict[str, tuple[int, DegradeFunction]] = {
    "an eighth of the light": (1, lambda image, _, random: add_noise(image / 8, 3, random)),
    "a twentieth of the light": DEGRADATIONS["low light"],
    "blur of 3 px": (1, lambda image, _, random: add_noise(cv2.GaussianBlur(image, (0, 0), 3), 2, random)),
    "blur of 6 px": DEGRADATIONS["blur of 6 px"],
    "every eighth frame": (8, lambda image, *_: image),
}
TOLERANCE_DEG = 3
TOLERANCE_M = 0.1
TUNING_MINUTES = 5
FRAME_PERIOD_S = 1 / 30


@dataclass(frozen=True)
class RunStatistics:
    """Statistics of one run of the tracker. The counts exclude the first frame."""

    frame_count: int
    posed_count: int  # of frames with a relative pose
    within_tolerance_count: int
    fallback_count: int  # of frames that were searched over the whole image, which tiny does with small
    mean_inlier_count: float
    segment_count: int
    ate_cm: float


def track_from_start_frames(clip: Path, network: str, start_indices: Iterable[int]) -> list[RunStatistics]:
    """Track `clip` once from each of `start_indices`, with its right or depth images if it has them."""
    frames, truth, camera, sensor = load_clip(clip, "")
    settings = {"sensor": sensor, "network": network}
    return [_track_frames(frames[start:], truth[start:], camera, settings) for start in start_indices]


def track_under_conditions(clip: Path, networks: Iterable[str]) -> dict[tuple[str, str], RunStatistics]:
    """Return the statistics by (condition, network), for each of `CONDITIONS`."""
    frames, truth, camera, sensor = load_clip(clip, "")
    runs = {}
    for condition, (stride, degrade) in CONDITIONS.items():
        degraded_frames = degrade_frames(frames[::stride], degrade)
        for network in networks:
            settings = {"sensor": sensor, "network": network}
            runs[condition, network] = _track_frames(degraded_frames, truth[::stride], camera, settings)
    return runs


def measure_frame_times_ms(clip: Path, settings: dict[str, Any]) -> tuple[float, float, float]:
    """Return the median time of `prepare` plus `extract`, the median frame time, and the mean CPU time of a frame."""
    frames, _, camera, _ = load_clip(clip, "mono")
    tracker = Tracker(camera, TrackerConfig(**settings))
    extraction_times_ms = []
    frame_times_ms = []
    start_cpu_s = time.process_time()
    for stamp_ns, images in frames:
        timings_ms = tracker.track(stamp_ns=stamp_ns, **images).timings_ms
        extraction_times_ms.append(timings_ms["prepare"] + timings_ms["extract"])
        frame_times_ms.append(sum(timings_ms.values()))
        time.sleep(max(0, FRAME_PERIOD_S - frame_times_ms[-1] / 1e3))
    cpu_time_ms = 1e3 * (time.process_time() - start_cpu_s) / len(frames)
    return np.median(extraction_times_ms), np.median(frame_times_ms), cpu_time_ms


def track_after_fine_tuning(clip: Path) -> dict[str, RunStatistics]:
    """Train on the first half of `clip`, converted to look thermal, and track its last third with each network."""
    frames, truth, camera, _ = load_clip(clip, "mono")
    frames = degrade_frames(frames, _simulate_thermal_image)
    held_out = np.s_[-len(frames) // 3 :]
    with tempfile.TemporaryDirectory() as directory:
        for index, (_, images) in enumerate(frames[: len(frames) // 2]):
            cv2.imwrite(f"{directory}/{index}.png", images["image"])
        weights_path = f"{directory}/tuned.npz"
        command = ["xfeat-ros", "train", directory, "--out", weights_path, "--minutes", str(TUNING_MINUTES)]
        subprocess.run(command, check=True)
        networks = {name: name for name in NETWORKS} | {"tiny, fine-tuned": weights_path}
        return {
            label: _track_frames(frames[held_out], truth[held_out], camera, {"network": network})
            for label, network in networks.items()
        }


def _simulate_thermal_image(image: Array, _: int, random: np.random.Generator) -> Array:
    """Return `image` blurred, with remapped brightness, in a narrow 16-bit band, and with column noise."""
    heat = cv2.GaussianBlur(np.cos(image * np.float32(1.3 * np.pi / 255)), (0, 0), 2)
    column_noise = random.normal(0, 0.12, image.shape[1])
    pixel_noise = random.normal(0, 0.03, image.shape)
    return (8000 + 300 * (heat + column_noise + pixel_noise)).astype(np.uint16)


def _track_frames(frames: Frames, truth: Array, camera: Camera, settings: dict[str, Any]) -> RunStatistics:
    tracker = Tracker(camera, TrackerConfig(**settings))
    fallback_indices = set()
    match_with_fallback = FeatureMatcher.match_with_fallback

    def record_fallback(matcher: FeatureMatcher, keyframe: Any, frame: Any, *arguments: Any) -> Any:
        fallback_indices.add(frame.index)
        return match_with_fallback(matcher, keyframe, frame, *arguments)

    with patch.object(FeatureMatcher, "match_with_fallback", record_fallback):
        results = [tracker.track(stamp_ns=stamp_ns, **images) for stamp_ns, images in frames]
    posed_results = [result for result in results if result.relative_pose is not None]
    poses = np.array([np.full((4, 4), np.nan) if result.pose is None else result.pose for result in results])
    trajectory = paths.join_segments(poses, np.array([result.segment for result in results]))
    return RunStatistics(
        len(results) - 1,
        len(posed_results),
        sum(_is_within_tolerance(result, truth) for result in posed_results),
        len(fallback_indices),
        np.mean([result.num_inliers for result in results[1:]]),
        results[-1].segment + 1,
        100 * paths.compute_ate_m(trajectory, truth, free_scale=not results[0].metric),
    )


def _is_within_tolerance(result: TrackResult, truth: Array) -> bool:
    true_motion = np.linalg.solve(truth[result.keyframe_index], truth[result.frame_index])
    error_m = np.linalg.norm((true_motion - result.relative_pose)[:3, 3]) if result.metric else 0
    error_deg = compute_rotation_errors_deg(result.relative_pose[None], true_motion[None])[0]
    return error_deg < TOLERANCE_DEG and error_m < TOLERANCE_M
