"""Compares the tracker with ORB-SLAM3, on the same rectified frames at the camera's rate.

ORB-SLAM3 comes from the `pyorbslam3` wheel. It is GPL, so it is installed only for this comparison.
"""

import atexit
import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from robustness import Frames, load_clip

from xfeat_ros import Camera, Tracker, TrackerConfig
from xfeat_ros.evaluation import paths
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.io.trajectory import compute_relative_poses
from xfeat_ros.training.procedural import draw_procedural_image
from xfeat_ros.utils.arrays import Array

WARM_UP_FRAMES = 3
BRANCHING_FACTOR = 10
TREE_DEPTH = 4
# ORB-SLAM3 groups features four levels above the depth in the file's header. With this value, its search is as fast as
# with its authors' vocabulary.
DECLARED_TREE_DEPTH = 6
VOCABULARY_IMAGE_COUNT = 150
KINECT_BASELINE_M = 0.0773  # ORB-SLAM3 converts depth to the disparity of a stereo rig with this baseline.
M_PERTURB = -6  # glibc's mallopt option that fills allocated memory with the complement of a byte
TrackFunction = Callable[[int, dict[str, Array]], Array | None]


@dataclass(frozen=True)
class RunMetrics:
    ate_cm: float  # over the frames with a pose; with a free scale for mono
    rpe_deg: float  # over one second
    posed_fraction: float
    median_ms: float
    p99_ms: float
    cpu_ms: float  # of all threads, including the pause until the next frame


def evaluate_clip(clip: Path, vocabulary_path: Path | None) -> RunMetrics:
    """Return the metrics of ORB-SLAM3 on `clip`, or those of the tracker if `vocabulary_path` is None."""
    frames, truth, camera, sensor = load_clip(clip, "")
    if sensor == "stereo" and camera.baseline is None:
        frames, truth, camera = _rectify_clip(frames, truth, camera)
    period_s = np.median(np.diff([stamp_ns for stamp_ns, _ in frames])) / 1e9
    rate_hz = round(1 / period_s)
    if vocabulary_path:
        track_frame = _create_orbslam3(camera, sensor, rate_hz, vocabulary_path)
    else:
        track_frame = _create_tracker(camera, sensor)
    poses = np.full((len(frames), 4, 4), np.nan)
    times_ms = []
    for index, (stamp_ns, images) in enumerate(frames):
        start_s = time.perf_counter()
        start_cpu_s = time.process_time()
        pose = track_frame(stamp_ns, images)
        wall_s = time.perf_counter() - start_s
        time.sleep(max(0, period_s - wall_s))
        times_ms.append((1e3 * wall_s, 1e3 * (time.process_time() - start_cpu_s)))
        poses[index] = np.nan if pose is None else pose
    has_pose = np.isfinite(poses).all(axis=(1, 2))
    has_motion = has_pose[:-rate_hz] & has_pose[rate_hz:]
    motions, true_motions = (
        compute_relative_poses(trajectory[:-rate_hz][has_motion], trajectory[rate_hz:][has_motion])
        for trajectory in (poses, truth)
    )
    errors_deg = compute_rotation_errors_deg(motions, true_motions)
    wall_ms, cpu_ms = np.transpose(times_ms[WARM_UP_FRAMES:])
    return RunMetrics(
        100 * paths.compute_ate_m(poses[has_pose], truth[has_pose], free_scale=sensor == "mono"),
        np.sqrt(np.mean(errors_deg**2)),
        has_pose.mean(),
        *np.percentile(wall_ms, [50, 99]),
        cpu_ms.mean(),
    )


def prepare_vocabulary(output_directory: Path) -> Path:
    """Return the path in `ORB_VOCABULARY`, such as the authors' `ORBvoc.txt`.

    If that variable is unset, train a small vocabulary, write it to `output_directory`, and return its path.
    """
    if configured_path := os.environ.get("ORB_VOCABULARY"):
        return Path(configured_path)
    orb = cv2.ORB_create(1000)
    random = np.random.default_rng(0)
    rows = []
    image_descriptors = [
        orb.detectAndCompute(draw_procedural_image(0, index), None)[1] for index in range(VOCABULARY_IMAGE_COUNT)
    ]
    image_descriptors = [descriptors for descriptors in image_descriptors if descriptors is not None]
    image_count = len(image_descriptors)
    bits = np.unpackbits(np.concatenate(image_descriptors), axis=1).astype(np.float32)
    image_indices = np.repeat(np.arange(image_count), [len(descriptors) for descriptors in image_descriptors])

    def split_cluster(members: Array, parent_id: int, level: int) -> None:
        """Append the subtree of descriptor indices `members` to `rows`, by k-majority (k-means for binary vectors)."""
        centres = bits[random.choice(members, BRANCHING_FACTOR, replace=False)]
        for _ in range(8):
            labels = (centres.sum(axis=1) - 2 * bits[members] @ centres.T).argmin(axis=1)
            clusters = [members[labels == label] for label in np.unique(labels)]
            centres = np.array([bits[cluster].mean(axis=0) > 0.5 for cluster in clusters], np.float32)
        for centre, cluster in zip(centres, clusters, strict=True):
            is_word = level == TREE_DEPTH or (len(cluster) < BRANCHING_FACTOR and level >= 2)
            weight = np.log(image_count / len(set(image_indices[cluster]))) if is_word else 0
            rows.append(f"{parent_id} {int(is_word)} {' '.join(map(str, np.packbits(centre > 0)))} {weight:.4f}")
            if not is_word:
                split_cluster(cluster, len(rows), level + 1)

    split_cluster(np.arange(len(bits)), 0, 1)
    path = output_directory / "vocabulary.txt"
    path.write_text("\n".join([f"{BRANCHING_FACTOR} {DECLARED_TREE_DEPTH} 0 0", *rows]))
    return path


def _rectify_clip(frames: Frames, truth: Array, camera: Camera) -> tuple[Frames, Array, Camera]:
    """Return the rectified stereo frames, the true poses (N, 4, 4) of the rectified view, and its calibration."""
    right, right_from_left = camera.get_right_calibration()
    size = camera.width, camera.height
    rotation = right_from_left[:3, :3].copy()
    translation = right_from_left[:3, 3:].copy()
    rectification = cv2.stereoRectify(camera.K, camera.D, right.K, right.D, size, rotation, translation, alpha=0)
    rotations = rectification[:2]
    projections = rectification[2:4]
    maps = {
        name: cv2.initUndistortRectifyMap(lens.K, lens.D, rotations[side], projections[side], size, cv2.CV_32F)
        for side, (name, lens) in enumerate((("image", camera), ("right", right)))
    }
    frames = [
        (stamp_ns, {name: cv2.remap(image, *maps[name], cv2.INTER_LINEAR) for name, image in images.items()})
        for stamp_ns, images in frames
    ]
    camera_from_view = np.eye(4)
    camera_from_view[:3, :3] = rotations[0].T
    return frames, truth @ camera_from_view, Camera(*size, projections[0][:, :3], baseline=np.linalg.norm(translation))


def _create_tracker(camera: Camera, sensor: str) -> TrackFunction:
    tracker = Tracker(camera, TrackerConfig(sensor=sensor))
    return lambda stamp_ns, images: tracker.track(stamp_ns=stamp_ns, **images).pose


def _create_orbslam3(camera: Camera, sensor: str, rate_hz: int, vocabulary_path: Path) -> TrackFunction:
    import pyorbslam3

    sensor_type = getattr(pyorbslam3.Sensor, sensor.upper().replace("MONO", "MONOCULAR"))
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        _write_settings(file.name, camera, sensor, rate_hz)
        # ORB-SLAM3's loop closer reads an uninitialised pointer, and crashes unless that memory is zero.
        ctypes.CDLL(None).mallopt(M_PERTURB, 255)
        slam = pyorbslam3.Slam(
            vocab_file=str(vocabulary_path), settings_file=file.name, sensor=sensor_type, use_viewer=False
        )
        ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    atexit.register(lambda _: os._exit(0), slam)  # ORB-SLAM3's threads never terminate.
    track_method = getattr(slam, "track_monocular" if sensor == "mono" else f"track_{sensor}")

    def track_frame(stamp_ns: int, images: dict[str, Array]) -> Array | None:
        result = track_method(*images.values(), stamp_ns / 1e9)
        return np.array(result.pose_wc, float) if result.ok else None

    return track_frame


def _write_settings(path: str, camera: Camera, sensor: str, rate_hz: int) -> None:
    """Write ORB-SLAM3's settings as in its authors' examples for KITTI, EuRoC and TUM, with loop closing disabled."""
    is_kitti = camera.width > 1000
    feature_count, depth_ratio = (2000, 35.0) if is_kitti else (1200, 60.0) if sensor == "stereo" else (1000, 40.0)
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    lens = dict(zip(("k1", "k2", "p1", "p2", "k3"), camera.D.tolist(), strict=False), fx=fx, fy=fy, cx=cx, cy=cy)
    baseline_m = camera.baseline or KINECT_BASELINE_M
    viewer_keys = ("KeyFrameSize", "KeyFrameLineWidth", "GraphLineWidth", "PointSize", "CameraSize", "CameraLineWidth")
    groups = {
        "File": {"version": '"1.0"'},
        "Camera": {"type": '"PinHole"', "width": camera.width, "height": camera.height, "fps": rate_hz, "RGB": 1},
        "Camera1": lens,
        "Camera2": lens,
        "Stereo": {"b": baseline_m, "ThDepth": depth_ratio},
        "RGBD": {"DepthMapFactor": 1.0},
        "ORBextractor": {"nFeatures": feature_count, "scaleFactor": 1.2, "nLevels": 8, "iniThFAST": 20, "minThFAST": 7},
        "Viewer": dict.fromkeys([*viewer_keys, *(f"Viewpoint{axis}" for axis in "XYZF")], 1.0),
    }
    lines = ["%YAML:1.0", "loopClosing: 0"]
    for group, values in groups.items():  # ORB-SLAM3 distinguishes a float from an integer by its decimal point.
        lines += [
            f"{group}.{name}: {format(value, '.9f' if isinstance(value, float) else '')}"
            for name, value in values.items()
        ]
    left_from_right = np.eye(4) + baseline_m * np.eye(4, k=3)
    lines += [
        "Stereo.T_c1_c2: !!opencv-matrix",
        "  rows: 4",
        "  cols: 4",
        "  dt: f",
        f"  data: {left_from_right.ravel().tolist()}",
    ]
    Path(path).write_text("\n".join(lines) + "\n")
