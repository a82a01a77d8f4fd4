"""Runs one front-end on one clip at the camera's rate. The baselines match the frame pairs that the tracker chose."""

import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from baselines import BASELINES, SEMI_DENSE_BASELINES

from xfeat_ros import Camera, Tracker, TrackerConfig
from xfeat_ros.evaluation.pose_errors import compute_direction_errors_deg, compute_rotation_errors_deg
from xfeat_ros.io.images import decode_image
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.utils.arrays import Array

TRACKER_NAME = "xfeat_ros"
WARM_UP_FRAMES = 3
MAX_PERIOD_S = 0.05
# For each degradation: the stride between the frames that are kept, and a function of (grey image, random generator).
DEGRADATIONS = {
    "": (1, lambda image, _: image),
    "a twentieth of the light, noise of 3 levels, gain 10": (1, lambda image, random: add_noise(image / 2, 30, random)),
    "blur with a sigma of 6 px": (1, lambda image, random: add_noise(cv2.GaussianBlur(image, (0, 0), 6), 2, random)),
    "every tenth frame": (10, lambda image, _: image),
}


@dataclass(frozen=True)
class Trial:
    clip: Path
    settings: dict[str, Any]
    image_size: tuple[int, int] | None = None  # (width, height); None keeps the clip's size
    frame_count: int | None = None  # None for the whole clip
    degradation: str = ""  # a key of DEGRADATIONS


@dataclass(frozen=True)
class TrialResult:
    keyframe_indices: list[int | None]  # for each frame, the index of the keyframe that it was matched against
    stage_times_ms: Array  # (3,) medians of extraction, matching and pose estimation
    total_ms: float
    cpu_ms: float  # of all threads, including the pause until the next frame
    rotation_errors_deg: Array  # for each frame but the first; NaN without a pose
    direction_errors_deg: Array
    median_inlier_count: float  # 0 for a baseline
    semi_dense_fraction: float  # of the tracker's frames; 0 for a baseline


def run_trial(trial: Trial, front_end: str, keyframe_indices: list[int | None] | None = None) -> TrialResult:
    """Run `front_end` on `trial`. It is `TRACKER_NAME`, or a baseline's name with the tracker's `keyframe_indices`."""
    images, stamps_ns, truth, camera = _load_trial(trial)
    config = TrackerConfig(**trial.settings)
    if front_end == TRACKER_NAME:
        tracker = Tracker(camera, config)
        keyframe_indices = []
    else:
        keypoint_count = config.max_cells if front_end in SEMI_DENSE_BASELINES else config.max_keypoints
        baseline = (BASELINES | SEMI_DENSE_BASELINES)[front_end](keypoint_count)
        keyframe_features = {}
    poses = np.full((len(images), 4, 4), np.nan)
    inlier_counts = []
    is_semi_dense = []
    times_ms = []
    period_s = min(MAX_PERIOD_S, np.median(np.diff(stamps_ns)) / 1e9)
    for index, image in enumerate(images):
        start_s = time.perf_counter()
        start_cpu_s = time.process_time()
        if front_end == TRACKER_NAME:
            result = tracker.track(image, stamps_ns[index])
            keyframe_indices.append(result.keyframe_index)
            inlier_counts.append(result.num_inliers)
            is_semi_dense.append(result.mode == "semi_dense")
            pose = result.relative_pose
            stage_times_ms = np.add.reduceat(list(result.timings_ms.values()), [0, 2, 3])
        else:
            is_keyframe = index in keyframe_indices
            keyframe = keyframe_features.get(keyframe_indices[index])
            features, pose, stage_times_ms = baseline.process_frame(image, is_keyframe, keyframe, camera)
            if is_keyframe:
                keyframe_features[index] = features
        wall_s = time.perf_counter() - start_s
        time.sleep(max(0, period_s - wall_s))
        times_ms.append([*stage_times_ms, 1e3 * wall_s, 1e3 * (time.process_time() - start_cpu_s)])
        poses[index] = np.nan if pose is None else pose
    times_ms = np.array(times_ms[WARM_UP_FRAMES:])
    true_poses = compute_relative_poses(truth[[index or 0 for index in keyframe_indices]], truth)
    medians_ms = np.median(times_ms, axis=0)
    return TrialResult(
        keyframe_indices,
        medians_ms[:3],
        medians_ms[3],
        times_ms[:, 4].mean(),
        compute_rotation_errors_deg(poses[1:], true_poses[1:]),
        compute_direction_errors_deg(poses[1:], true_poses[1:]),
        np.median(inlier_counts or [0]),
        np.mean(is_semi_dense or [0]),
    )


def add_noise(image: Array, sigma: float, random: np.random.Generator) -> Array:
    """Return `image` plus Gaussian noise of `sigma` grey levels, rounded and clipped to uint8."""
    return np.clip(np.rint(image + sigma * random.standard_normal(image.shape, np.float32)), 0, 255).astype(np.uint8)


def _load_trial(trial: Trial) -> tuple[list[Array], Array, Array, Camera]:
    """Return the degraded and resized grey images, their stamps (N,), their true poses (N, 4, 4), and the camera."""
    recording = open_recording(trial.clip, ReadOptions(sensor="mono"))
    stride, degrade = DEGRADATIONS[trial.degradation]
    random = np.random.default_rng(0)
    frames = list(islice(recording.frames, 0, trial.frame_count, stride))
    camera = frames[0].camera
    images = [decode_image(frame.image) for frame in frames]
    images = [
        degrade(image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), random) for image in images
    ]
    if trial.image_size:
        images = [cv2.resize(image, trial.image_size, interpolation=cv2.INTER_AREA) for image in images]
        camera = camera.resize(*trial.image_size)
    stamps_ns = np.array([frame.stamp_ns for frame in frames])
    return images, stamps_ns, recording.truth.interpolate(stamps_ns), camera
