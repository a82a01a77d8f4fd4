"""Compares the poses of an emulated aarch64 CPU with this machine's. `scripts/test-arm` sets up the emulator."""

import os
import pickle
import shlex
import subprocess

import numpy as np
import pytest
import robot
import track_clips
from scenes import STEREO, render_metric_frames

from xfeat_ros import Imu
from xfeat_ros.evaluation.pose_errors import compute_rotation_errors_deg
from xfeat_ros.evaluation.scene import CAMERA, build_room

pytestmark = pytest.mark.skipif("XFEAT_ARM_PYTHON" not in os.environ, reason="run scripts/test-arm")

FRAME_COUNT = 20
BLACKOUT = range(14, 17)  # These are black in the clip with an IMU, so their poses are predicted.
SENSORS = ("mono", "stereo", "rgbd", "imu")
PRECISIONS = ("fp32", "fp16")


def build_clip(sensor):
    """Return the arguments of `track_clip`. The clip named imu is RGB-D with an IMU."""
    stamps_ns = robot.make_frame_stamps(FRAME_COUNT)
    camera = STEREO if sensor == "stereo" else CAMERA
    frames = render_metric_frames(
        build_room(), [robot.compute_oscillating_pose(robot.to_elapsed_s(stamp_ns)) for stamp_ns in stamps_ns], camera
    )
    for index, frame in enumerate(frames):
        frame["stamp_ns"] = stamps_ns[index]
        if sensor == "mono":
            del frame["depth"]
        if sensor == "imu" and index in BLACKOUT:
            frame["image"] = 0 * frame["image"]
    clip = {"camera": camera, "frames": frames, "settings": {"sensor": sensor.replace("imu", "rgbd")}}
    if sensor == "imu":
        samples = zip(*robot.simulate_imu(robot.compute_oscillating_pose, FRAME_COUNT), strict=True)
        clip |= {"imu": Imu(robot.CAMERA_FROM_IMU), "imu_samples": list(samples)}
    return clip


def set_precision(clip, precision):
    return clip | {"settings": clip["settings"] | {"precision": precision}}


@pytest.fixture(scope="module")
def clips():
    return {sensor: build_clip(sensor) for sensor in SENSORS}


@pytest.fixture(scope="module")
def arm_outputs(clips, tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm")
    runs = {
        (name, precision): set_precision(clip, precision) for name, clip in clips.items() for precision in PRECISIONS
    }
    (directory / "input").write_bytes(pickle.dumps(runs))
    python = shlex.split(os.environ["XFEAT_ARM_PYTHON"])
    subprocess.run([*python, track_clips.__file__, directory / "input", directory / "output"], check=True)
    machine, outputs = pickle.loads((directory / "output").read_bytes())
    assert machine == "aarch64"
    return outputs


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sensor", SENSORS)
def test_arm_poses_match_x86_poses(clips, arm_outputs, sensor, precision):
    backend, results = arm_outputs[sensor, precision]
    states, poses = zip(*results, strict=True)
    _, expected_results = track_clips.track_clip(**set_precision(clips[sensor], "fp32"))
    expected_states, expected_poses = zip(*expected_results, strict=True)
    assert backend == f"openvino {precision}"
    assert states == expected_states
    assert "LOST" not in states

    poses, expected_poses = np.array(poses), np.array(expected_poses)
    positions, expected_positions = poses[:, :3, 3], expected_poses[:, :3, 3]
    if sensor == "mono":  # The monocular scale is arbitrary.
        positions = positions * np.linalg.norm(expected_positions) / np.linalg.norm(positions)
    relative_position_error = np.linalg.norm(positions - expected_positions, axis=1).max() / np.ptp(expected_positions)
    rotation_error_deg = compute_rotation_errors_deg(poses, expected_poses).max()
    print(f"\n{sensor} {precision}: within {rotation_error_deg:.3f} degrees", end=" ")
    print(f"and {relative_position_error:.2%} of the path's extent")
    assert rotation_error_deg < 0.1
    assert relative_position_error < 0.02
