"""Seeded fuzz tests: valid input is accepted, and any other gives a finite result or an `InputError`."""

import contextlib

import clips
import cv2
import numpy as np
import pytest
from rosbags.rosbag2 import CompressionFormat, CompressionMode
from synthetic_matches import build_correspondences, build_covariances

from xfeat_ros import Camera, InputError, State, Tracker, TrackerConfig
from xfeat_ros.estimation.two_view import estimate_two_view_motion
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io.bags import types
from xfeat_ros.io.calibration import read_calibration
from xfeat_ros.io.camera_info import build_info_fields, build_stereo_info_fields, parse_camera_infos
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.outputs.odometry import Odometer

EDGE_VALUES = [0, -1, 1, 1e-300, 1e-9, 0.3, 50, 1e6, 1e30, 1e300, -1e300, np.nan, np.inf]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def inject_edge_values(values, random, count=1):
    """Return `values` as a float array with up to `count` random elements replaced from `EDGE_VALUES`."""
    modified = np.array(values, float)
    modified.flat[random.integers(modified.size, size=count)] = random.choice(EDGE_VALUES, count)
    return modified


def allow_input_error(is_allowed):
    """Return a context manager that suppresses `InputError` if `is_allowed`, and otherwise lets it fail the test."""
    return contextlib.suppress(InputError) if is_allowed else contextlib.nullcontext()


def assert_valid_result(result):
    has_pose = result.state in (State.TRACKING, State.ROTATION_ONLY)
    assert (result.relative_pose is not None) == (result.covariance is not None) == has_pose
    for array in (result.pose, result.relative_pose, result.covariance, result.matches.points, result.features.scores):
        assert array is None or np.isfinite(array).all()
    if has_pose:
        assert result.relative_pose[:3, :3].T @ result.relative_pose[:3, :3] == pytest.approx(np.eye(3), abs=1e-6)
        assert (np.diag(result.covariance) > 0).all()


@pytest.mark.parametrize("model", ["plumb_bob", "equidistant"])
def test_any_camera_info_gives_rays_that_project_back_or_none(model):
    random = np.random.default_rng(0)
    accepted_count = 0
    valid_count = 0
    stereo_camera = Camera(640, 480, CAMERA.K, [-0.1, 0.01, 0, 0], model, baseline=0.1)
    for _ in range(600):
        infos = list(build_stereo_info_fields(stereo_camera))[: random.integers(1, 3)]
        field_name = random.choice(list("kdrp"))
        original = infos[-1][field_name]
        infos[-1][field_name] = inject_edge_values(original, random)
        infos[-1] |= {"binning_x": int(random.choice([0, 1, 2, 5000])), "width": int(random.choice([640] * 5 + [0, 1]))}
        rectified = random.random() < 0.3
        # Rectified images need neither D nor R. Raw images of a single camera need neither R nor P.
        unused_fields = "dr" if rectified else "rp" if len(infos) == 1 else ""
        has_valid_matrices = field_name in unused_fields or np.array_equal(infos[-1][field_name], original)
        is_valid = has_valid_matrices and infos[-1]["width"] == 640 and infos[-1]["binning_x"] <= 2
        valid_count += is_valid
        with allow_input_error(not is_valid):
            camera = parse_camera_infos([types.build_message(types.CAMERA_INFO, info) for info in infos], rectified)
            pixels = random.uniform(0, 1, (20, 2)) * (camera.width, camera.height)
            has_ray = np.isfinite(rays := camera.unproject(pixels)).all(axis=1)
            assert has_ray.all() or not is_valid
            assert np.linalg.norm(rays[has_ray], axis=1) == pytest.approx(1)
            assert camera.project(rays[has_ray]) == pytest.approx(pixels[has_ray], abs=1e-3)
            assert np.isnan(rays[~has_ray]).all()
            accepted_count += 1
    assert valid_count > 50
    assert accepted_count > 200  # Many edge values give an unusual but usable calibration.


def estimate_degenerate_motion(random):
    """Return (two-view motion or None, is_static) for random matches, `is_static` if they determine the identity."""
    match_count = random.choice([0, 1, 5, 16, 200])
    extent_px = random.choice([0, 1e-6, 3, 200], 2)
    keyframe_points = (320, 240) + extent_px * random.uniform(-1, 1, (match_count, 2))
    gain = random.choice([0, 1, 1, -1, 1.1])
    shift_px = random.choice([0, 9])
    points = keyframe_points * gain + shift_px
    missing_fraction = random.choice([0, 0.3, 1])
    points[random.random(match_count) < missing_fraction] = np.nan
    covariances = build_covariances(match_count, 1 / 3)
    is_static = (match_count, gain, shift_px) == (200, 1, 0) and missing_fraction < 1 and min(extent_px) >= 3
    correspondences = build_correspondences(CAMERA.unproject(keyframe_points), points, covariances, pixel_rad=0.002)
    return estimate_two_view_motion(correspondences), is_static


def test_degenerate_matches_give_a_finite_motion_or_none_and_a_static_camera_gives_the_identity():
    random = np.random.default_rng(0)
    trials = [estimate_degenerate_motion(random) for _ in range(1000)]
    assert all(
        np.isfinite(motion.rotation).all() and np.isfinite(motion.covariance).all() for motion, _ in trials if motion
    )
    static_rotations = [motion.rotation for motion, is_static in trials if is_static]
    assert len(static_rotations) >= 3
    assert np.allclose(static_rotations, np.eye(3), atol=1e-5)


def corrupt_image(image, random):
    """Return `image` (H, W) unchanged, or a randomly chosen distortion or replacement of it."""
    y, x = np.mgrid[: len(image), : image.shape[1]]
    return random.choice(
        [
            *[lambda: image] * 5,
            lambda: image[::-1],
            lambda: (255 * ((x // 8 + y // 8) % 2)).astype(np.uint8),
            lambda: (x % 16 * 15).astype(np.uint8),
            lambda: image * (abs(y - 100) < 3),
            lambda: image * 10.0 ** random.choice([-44, -30, 20, 36]),
            lambda: inject_edge_values(image, random, 3),
            lambda: image.astype(np.int64) - 2**40,
            lambda: np.roll(image, random.integers(200), random.integers(2)),
        ]
    )()


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
@pytest.mark.parametrize("seed", range(6))
def test_any_frames_give_a_valid_result(metric_walks, sensor, seed):
    random = np.random.default_rng(seed)
    camera, frames = metric_walks["stereo" if sensor == "stereo" else "rgbd"]
    focal_scale = random.choice([1, 1, 0.01, 300])
    lens = {"K": camera.K * [[focal_scale], [focal_scale], [1]], "D": random.choice([0, -3, 9], 1)}
    camera = Camera(640, 480, **lens, baseline=camera.baseline and random.choice([0.12, 2e-4, 900]))
    config = TrackerConfig(
        sensor=sensor, mode=str(random.choice(["sparse", "auto"])), max_keypoints=(64, 500)[seed % 2]
    )
    tracker = Tracker(camera, config)
    odometer = Odometer()
    accepted_count = 0
    for index in range(24):
        image, secondary_image = (
            array if array.ndim == 2 else array[::2, ::2, 1] for array in frames[index // 2].values()
        )
        arrays = {"image": corrupt_image(image, random)}
        if sensor == "stereo":
            arrays["right"] = corrupt_image(secondary_image, random)
        elif sensor == "rgbd":
            arrays["depth"] = inject_edge_values(
                secondary_image * random.choice([1, 1, 1, 0, 1e-2, 1e9]), random, 50_000
            )
        # Any depth is valid, and any image that fits float32. A modified stereo pair may look swapped or identical.
        images = [array for name, array in arrays.items() if name != "depth"]
        is_valid = all((abs(array) <= np.finfo(np.float32).max).all() for array in images)
        if sensor == "stereo":
            is_valid = arrays["image"] is image and arrays["right"] is secondary_image
        with allow_input_error(not is_valid):
            result = tracker.track(stamp_ns=int(random.choice([index * 10**8] * 5 + [0, -5, 2**62])), **arrays)
            assert_valid_result(result)
            if fields := odometer.update(result, None, "odom", "camera"):
                assert np.isfinite([fields[key]["covariance"] for key in ("pose", "twist")]).all()
            accepted_count += 1
    assert accepted_count >= 18  # of 24. Only 2 of the 13 choices in corrupt_image can exceed the range of float32.


@pytest.mark.parametrize(
    ("storage", "compression"),
    [("mcap", None), ("sqlite3", None), ("mcap", (CompressionMode.STORAGE, CompressionFormat.ZSTD))],
)
def test_any_corruption_of_a_bag_gives_frames_or_an_input_error(tmp_path, walk, storage, compression):
    images = [cv2.resize(image, (48, 36)) for image in walk[0][:3]]
    random = np.random.default_rng(0)
    frame_count = 0
    bag = clips.write_bag(
        tmp_path / "bag", clips.generate_camera_messages(images, info=build_info_fields(CAMERA)), storage, compression
    )
    contents = {path: np.fromfile(path, np.uint8) for path in sorted(bag.iterdir())}
    intact_count = 0
    for _ in range(80):
        is_intact = True
        for path, content in contents.items():
            corrupted = content.copy()
            corrupted[random.choice(np.flatnonzero(content), random.integers(3))] = random.integers(256)
            corrupted.tofile(path)
            is_intact &= np.array_equal(corrupted, content)
        intact_count += is_intact
        with allow_input_error(not is_intact):
            frames = open_recording(bag, ReadOptions()).frames
            decoded_count = sum(frame.decode_images("mono")["image"].size > 0 for frame in frames)
            assert decoded_count == len(images) or not is_intact
            frame_count += decoded_count
    assert intact_count >= 5
    # A trial changes at most two bytes per file. One in an image payload or an unused field costs at most one frame.
    assert frame_count >= 0.4 * 80 * len(images)


def test_any_value_in_a_calibration_file_gives_a_camera_or_an_input_error(tmp_path):
    replacements = [
        "",
        "~",
        "[]",
        "{}",
        "[[1]]",
        ".inf",
        ".nan",
        "1e999",
        "9" * 5000,
        "2001-99-99",
        "!!int x",
        "!!bool x",
        "*a",
    ]
    rejected_count = 0
    for original in ("640", "500", "plumb_bob", "[0, 0, 0, 0, 0]", "{rows: 1, cols: 5, data: [0, 0, 0, 0, 0]}"):
        for replacement in replacements:
            try:
                path = clips.write_file(
                    tmp_path / "camera.yaml", clips.ROS_CALIBRATION.replace(original, replacement, 1)
                )
                assert np.isfinite(read_calibration(path).camera.K).all()
            except InputError:
                rejected_count += 1
    assert rejected_count > 40


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("640", "640"),
        ("640", "0x280"),
        ("500", "5.0e+2"),
        ("500", "5e2"),
        ("plumb_bob", "'plumb_bob'"),
        ("[0, 0, 0, 0, 0]", "[0., -0.0, 0, 0, 0]"),
    ],
)
def test_any_notation_of_a_valid_value_in_a_calibration_file_gives_the_same_camera(tmp_path, original, replacement):
    path = clips.write_file(tmp_path / "camera.yaml", clips.ROS_CALIBRATION.replace(original, replacement, 1))
    assert read_calibration(path).camera == CAMERA
