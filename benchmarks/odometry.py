"""Scores whole trajectories: on clips, on rendered scenes, and with a stationary camera."""

import resource
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation
from scipy.stats import chi2
from tracking import add_noise

from xfeat_ros import Camera, State, Tracker, TrackerConfig
from xfeat_ros.evaluation import paths, scene
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.evaluation.scene import CAMERA, Panel, build_box, build_pose
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.utils.arrays import Array

Frames = Iterable[tuple[int, dict[str, Array]]]


@dataclass(frozen=True)
class TrajectoryScore:
    posed_fraction: float  # of frames that have a pose
    ate_cm: float
    rpe_deg: float
    length_m: float
    is_within_bound: Array  # for each TRACKING frame, whether its error is within the 95% bound of its covariance


@dataclass(frozen=True)
class Scenario:
    """A scene and a trajectory to render, with the image degradations and calibration errors to apply."""

    sensor: str
    panels: list[Panel]
    poses: list[Array]
    noise_sigma: float = 2  # in grey levels
    max_blur_px: float = 0  # The blur's sigma oscillates between 0 and this.
    exposure_amplitude: float = 0  # of the brightness oscillation, as a fraction
    right_shift_px: float = 0  # of the right camera's principal point
    right_rotation_deg: tuple[float, float, float] = (0, 0, 0)
    focal_error_fraction: float = 0


def score_trajectory(
    frames: Frames, truth: Array, camera: Camera, sensor: str, frames_per_second: int
) -> TrajectoryScore:
    """Track `frames`, and score the result against `truth` (N, 4, 4). The RPE is over `frames_per_second` frames."""
    tracker = Tracker(camera, TrackerConfig(sensor=sensor))
    poses = []
    segments = []
    is_within_bound = []
    for stamp_ns, images in frames:
        result = tracker.track(stamp_ns=stamp_ns, **images)
        poses.append(np.full((4, 4), np.nan) if result.pose is None else result.pose)
        segments.append(result.segment)
        if result.state is State.TRACKING:
            true_motion = np.linalg.solve(truth[result.keyframe_index], truth[result.frame_index])
            rotation_error = Rotation.from_matrix(result.relative_pose[:3, :3] @ true_motion[:3, :3].T).as_rotvec()
            observable = slice(0 if result.metric else 3, 6)
            error = np.r_[result.relative_pose[:3, 3] - true_motion[:3, 3], rotation_error][observable]
            squared_mahalanobis = error @ np.linalg.solve(result.covariance[observable, observable], error)
            is_within_bound.append(squared_mahalanobis < chi2.ppf(0.95, len(error)))
    trajectory = paths.join_segments(np.array(poses), np.array(segments))
    return TrajectoryScore(
        np.isfinite(poses).all(axis=(1, 2)).mean(),
        100 * paths.compute_ate_m(trajectory, truth, free_scale=sensor == "mono"),
        paths.compute_rpe(trajectory, truth, frames_per_second)[1],
        np.linalg.norm(np.diff(truth[:, :3, 3], axis=0), axis=1).sum(),
        np.array(is_within_bound),
    )


def score_clip(clip: Path, start_indices: Iterable[int]) -> tuple[str, list[TrajectoryScore]]:
    """Return the sensor type of `clip`, and the score of a run from each frame index in `start_indices`."""
    recording = open_recording(clip, ReadOptions())
    frames = [frame for frame in recording.frames if not isinstance(frame.secondary_image, Exception)]
    decoded_frames = [(frame.stamp_ns, frame.decode_images(recording.sensor)) for frame in frames]
    stamps_ns = np.array([frame.stamp_ns for frame in frames])
    truth = recording.truth.interpolate(stamps_ns)
    frames_per_second = round(1e9 / np.median(np.diff(stamps_ns)))
    return recording.sensor, [
        score_trajectory(decoded_frames[start:], truth[start:], frames[0].camera, recording.sensor, frames_per_second)
        for start in start_indices
    ]


def build_scenarios() -> dict[str, Scenario]:
    """Return the rendered scenarios by name. None of them was used to tune the covariance's constants."""
    hall_panels = build_box((-2.4, -1.9, -3), (2.4, 0.9, 44))
    for z in range(2, 40, 3):
        hall_panels += build_box((z % 2 * 3 - 2, -0.7, z), (z % 2 * 3 - 1.1, 0.9, z + 0.8))
    hall_poses = [
        build_pose((0.4 * np.sin(i / 17), 0.04 * np.sin(i / 3), 0.12 * i), (4 * np.sin(i / 8), 18 * np.cos(i / 16), 0))
        for i in range(250)
    ]
    room_poses = [
        build_pose(
            (1.3 * np.sin(i / 21), 0.3 * np.sin(i / 13) - 0.4, 0.9 * np.sin(i / 34)),
            (5 * np.sin(i / 9), 35 * np.sin(i / 27), 8 * np.sin(i / 14)),
        )
        for i in range(150)
    ]
    room = Scenario("stereo", scene.build_room()[::-1], room_poses)
    hall = Scenario("stereo", hall_panels, hall_poses[:120])
    return {
        "Room": room,
        "Room, noise of 7 grey levels": replace(room, noise_sigma=7),
        "Room, blur and exposure swings": replace(room, max_blur_px=2, exposure_amplitude=0.4),
        "Room, depth": replace(room, sensor="rgbd"),
        "Room, depth, blur and noise": replace(room, sensor="rgbd", max_blur_px=1.5, noise_sigma=4),
        "Room, mono": replace(room, sensor="mono"),
        "Hall": hall,
        "Hall, right camera shifted by 1 px": replace(hall, right_shift_px=1),
        "Hall, right camera turned by 0.15°": replace(hall, right_rotation_deg=(0.06, 0.12, -0.06)),
        "Hall, focal length 0.5% off": replace(hall, focal_error_fraction=0.005),
        "Hall, depth, long": Scenario("rgbd", hall_panels, hall_poses, noise_sigma=3),
        "Hall, mono": replace(hall, sensor="mono"),
    }


def score_scenario(name: str) -> TrajectoryScore:
    """Render the scenario `name` of `build_scenarios` at 15 Hz, track it, and return the score."""
    scenario = build_scenarios()[name]
    random = np.random.default_rng(0)
    true_camera = replace(CAMERA, K=CAMERA.K * np.c_[np.full((3, 2), 1 + scenario.focal_error_fraction), np.ones(3)])
    left_renderer, right_renderer = (
        scene.Renderer(replace(true_camera, K=true_camera.K + np.eye(3, k=2) * shift_px))
        for shift_px in (0, scenario.right_shift_px)
    )
    left_from_right = build_pose((scene.BASELINE_M, 0, 0), scenario.right_rotation_deg)

    def degrade_image(image: Array, index: int) -> Array:
        gain = np.float32(1 + scenario.exposure_amplitude * np.sin(index / 2))
        grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) * gain
        grey = cv2.GaussianBlur(grey, (0, 0), 1e-3 + scenario.max_blur_px * abs(np.sin(index / 4)))
        return add_noise(grey, scenario.noise_sigma, random)

    def render_frames() -> Iterator[tuple[int, dict[str, Array]]]:
        for index, pose in enumerate(scenario.poses):
            images = {"image": degrade_image(left_renderer(scenario.panels, pose), index)}
            if scenario.sensor == "stereo":
                images["right"] = degrade_image(right_renderer(scenario.panels, pose @ left_from_right), index)
            elif scenario.sensor == "rgbd":
                depth = left_renderer.render_depth(scenario.panels, pose)
                images["depth"] = (
                    (depth < 8) * depth / (1 + 0.002 * depth * random.standard_normal(depth.shape, np.float32))
                )
            yield index * 10**9 // 15, images

    camera = replace(CAMERA, baseline=scene.BASELINE_M)
    return score_trajectory(render_frames(), np.array(scenario.poses), camera, scenario.sensor, 15)


def measure_stationary_drift(clip: Path, minutes: float) -> tuple[float, float, int, float, float]:
    """Track the stereo `clip` alternately forwards and backwards for `minutes`, with new noise on each frame.

    Return the largest drift in mm and in degrees between poses of the same image, the keyframe count, and the peak
    memory in MB after the first minute and at the end.
    """
    recording = open_recording(clip, ReadOptions())
    random = np.random.default_rng(0)
    frames = list(islice(recording.frames, 100))
    frame_images = [frame.decode_images("stereo") for frame in frames]
    period_ns = frames[1].stamp_ns - frames[0].stamp_ns
    tracker = Tracker(frames[0].camera, TrackerConfig(sensor="stereo"))
    cycle_length = 2 * len(frames) - 2
    first_poses = {}
    max_drift = np.zeros(2)
    keyframe_count = 0
    early_peak_mb = 0.0
    for index in range(round(minutes * 60e9 / period_ns)):
        clip_index = min(index % cycle_length, cycle_length - index % cycle_length)
        images = {name: add_noise(image, 2, random) for name, image in frame_images[clip_index].items()}
        result = tracker.track(stamp_ns=index * period_ns, **images)
        drift = compute_relative_poses(first_poses.setdefault(clip_index, result.pose)[None], result.pose[None])
        drift_mm = 1e3 * np.linalg.norm(drift[0, :3, 3])
        drift_deg = compute_rotation_errors_deg(drift, np.eye(4)[None])[0]
        max_drift = np.maximum(max_drift, [drift_mm, drift_deg])
        keyframe_count += result.is_keyframe
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        early_peak_mb = peak_mb if index * period_ns < 60e9 else early_peak_mb
    return *max_drift, keyframe_count, early_peak_mb, peak_mb
