"""Counts wrong poses that are reported as TRACKING on degraded input, and the frames until recovery from a blackout."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from tracking import add_noise

from xfeat_ros import Camera, State, Tracker, TrackerConfig, TrackResult
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions, RecordedFrame
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.utils.arrays import Array

MAX_ROTATION_ERROR_DEG = 5  # A pose with a larger error counts as wrong.
Frames = list[tuple[int, dict[str, Array]]]  # (stamp_ns, images by the argument names of `Tracker.track`)
DegradeFunction = Callable[[Array, int, np.random.Generator], Array]  # of (grey image, frame index, random generator)


def _draw_moving_occluder(image: Array, index: int, _: np.random.Generator) -> Array:
    """Return `image` with a strip of a third of its width, which moves with `index`, replaced by flipped content."""
    strip_width = image.shape[1] // 3
    left = 9 * index % (2 * strip_width)
    occluded = image.copy()
    occluded[:, left : left + strip_width] = image[::-1, :strip_width]
    return occluded


def _mask_periphery(image: Array, *_: object) -> Array:
    """Return `image` with uniform grey outside the central fifth of its width and height."""
    height, width = image.shape
    centre = np.s_[2 * height // 5 : 3 * height // 5, 2 * width // 5 : 3 * width // 5]
    masked = np.full_like(image, 100)
    masked[centre] = image[centre]
    return masked


# For each degradation: the stride between the frames that are kept, and the function that is applied to each image.
DEGRADATIONS: dict[str, tuple[int, DegradeFunction]] = {
    "none": (1, lambda image, *_: image),
    "low light": (1, lambda image, _, random: add_noise(image / 20, 3, random)),
    "blur of 6 px": (1, lambda image, _, random: add_noise(cv2.GaussianBlur(image, (0, 0), 6), 2, random)),
    "streaks of 25 px that come and go": (1, lambda image, index, _: cv2.blur(image, (1 + index % 4 * 8, 1))),
    "exposure steps of 8 times": (
        1,
        lambda image, index, _: cv2.convertScaleAbs(image, alpha=(0.3, 2.4)[index // 5 % 2]),
    ),
    "JPEG quality 5": (1, lambda image, *_: cv2.imdecode(cv2.imencode(".jpg", image, [1, 5])[1], 0)),
    "a third of the view crossed": (1, _draw_moving_occluder),
    "all but 4% of the view covered": (1, _mask_periphery),
    "every fifth frame": (5, lambda image, *_: image),
    "every fifteenth frame": (15, lambda image, *_: image),
}


def degrade_frames(frames: Frames, degrade: DegradeFunction) -> Frames:
    """Return `frames` with `degrade` applied to every image except depth."""
    random = np.random.default_rng(0)
    return [
        (stamp_ns, {key: image if key == "depth" else degrade(image, index, random) for key, image in images.items()})
        for index, (stamp_ns, images) in enumerate(frames)
    ]


def count_wrong_poses(clip: Path, sensor: str) -> dict[str, Array]:
    """Return for each of `DEGRADATIONS` the counts (3,) of all frames, TRACKING frames, and wrong TRACKING frames."""
    frames, truth, camera, sensor = load_clip(clip, sensor)
    counts = {}
    for name, (stride, degrade) in DEGRADATIONS.items():
        results = _track_frames(degrade_frames(frames[::stride], degrade), camera, sensor)
        tracking_results = [result for result in results if result.state is State.TRACKING]
        true_poses = compute_relative_poses(
            truth[::stride][[result.keyframe_index for result in tracking_results]],
            truth[::stride][[result.frame_index for result in tracking_results]],
        )
        poses = np.reshape([result.relative_pose for result in tracking_results], (-1, 4, 4))
        wrong_count = np.count_nonzero(compute_rotation_errors_deg(poses, true_poses) > MAX_ROTATION_ERROR_DEG)
        counts[name] = np.array([len(results), len(tracking_results), wrong_count])
    return counts


def count_recovery_frames(clip: Path) -> list[float]:
    """Insert blackouts of several start indices and lengths into `clip`, one per run.

    Return for each the number of frames after it up to and including the first TRACKING frame, or inf if there is none.
    """
    frames, _, camera, sensor = load_clip(clip, "")
    frame_counts = []
    for start in (5, len(frames) // 4, len(frames) // 2):
        for length in (2, 6, 15, 40):
            excerpt = frames[max(0, start - 15) : start + length + 12]
            blackout_end = min(start, 15) + length
            if len(excerpt) < blackout_end + 3:
                continue
            for index in range(blackout_end - length, blackout_end):
                stamp_ns, images = excerpt[index]
                excerpt[index] = stamp_ns, {key: np.zeros_like(image) for key, image in images.items()}
            results = _track_frames(excerpt, camera, sensor)
            is_tracking = [result.state is State.TRACKING for result in results[blackout_end:]]
            frame_counts.append(is_tracking.index(True) + 1 if any(is_tracking) else np.inf)
    return frame_counts


def _track_frames(frames: Frames, camera: Camera, sensor: str) -> list[TrackResult]:
    tracker = Tracker(camera, TrackerConfig(sensor=sensor))
    return [tracker.track(stamp_ns=stamp_ns, **images) for stamp_ns, images in frames]


def has_required_images(frame: RecordedFrame, sensor: str) -> bool:
    """Return False if `sensor` requires a right or depth image, and `frame` has no readable one."""
    return sensor == "mono" or not (frame.secondary_image is None or isinstance(frame.secondary_image, Exception))


def load_clip(clip: Path, sensor: str) -> tuple[Frames, Array, Camera, str]:
    """Return the complete frames of `clip` in grey, their true poses (N, 4, 4), the camera, and the sensor type.

    An empty `sensor` selects stereo or rgbd if `clip` has the images for it.
    """
    recording = open_recording(clip, ReadOptions(sensor=sensor))
    recorded_frames = [frame for frame in recording.frames if has_required_images(frame, recording.sensor)]
    frames = [(frame.stamp_ns, frame.decode_images(recording.sensor)) for frame in recorded_frames]
    for _, images in frames:
        images.update(
            {key: cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for key, image in images.items() if image.ndim == 3}
        )
    truth = recording.truth.interpolate(np.array([frame.stamp_ns for frame in recorded_frames]))
    return frames, truth, recorded_frames[0].camera, recording.sensor
