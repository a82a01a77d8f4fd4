"""Simulates a robot's IMU and wheel odometry. A `trajectory` is a function from seconds to a world-from-camera pose."""

import numpy as np
import yaml
from clips import make_transform_message
from scenes import render_images
from scipy.spatial.transform import Rotation

from xfeat_ros.evaluation.scene import CAMERA, build_pose, build_room
from xfeat_ros.io.bags import types
from xfeat_ros.io.camera_info import build_info_fields
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.messages import build_header_fields, build_pose_fields

SMALL_CAMERA = CAMERA.resize(480, 360)
BASE_FROM_CAMERA = build_pose((0.2, 0, 0.4)) @ LEVEL_FROM_OPTICAL
GRAVITY = np.array([0, 9.81, 0])
CAMERA_FROM_IMU = build_pose((0.03, -0.02, -0.05), (69.28, -69.28, 69.28))
BIASES = np.array([0.02, -0.01, 0.015, 0.03, -0.04, 0.02])  # gyroscope in rad/s, then accelerometer in m/s²
IMU_SIGMAS = np.repeat([0.004, 0.04], 3)  # of one sample, in the units of `BIASES`
START_NS = 10**9
PERIOD_NS = 50_000_000
DIFFERENCE_STEP_S = 1e-3  # Time step of the central differences that give the IMU readings.


def to_elapsed_s(stamp_ns):
    return (stamp_ns - START_NS) / 1e9


def make_frame_stamps(frame_count):
    return [START_NS + index * PERIOD_NS for index in range(frame_count)]


def compute_oscillating_pose(time_s):
    """Return the pose on a trajectory that always accelerates and rotates. It starts pitched 10 degrees down."""
    position = 0.35 * np.sin(2.5 * time_s), 0.1 * np.sin(3.1 * time_s), 0.3 * time_s
    return build_pose(position, (5 * np.sin(2 * time_s) - 10, 12 * np.sin(1.7 * time_s), 4 * np.sin(2.9 * time_s)))


def compute_constant_velocity_pose(time_s):
    return build_pose((0.4 * time_s - 1, 0, 0))


def simulate_imu(
    trajectory, frame_count, rate_hz=200, seed=0, camera_from_imu=CAMERA_FROM_IMU, biases=BIASES, sigmas=IMU_SIGMAS
):
    """Return stamps_ns (N,) and readings (N, 6): angular velocity, then specific force.

    Each reading includes `biases` (6,) and white noise with the standard deviations `sigmas` (6,).
    """
    stamps_ns = np.arange(START_NS - 2 * PERIOD_NS, START_NS + (frame_count + 2) * PERIOD_NS, 10**9 // rate_hz)
    before, current, after = (
        np.array([trajectory(to_elapsed_s(stamp_ns) + offset_s) for stamp_ns in stamps_ns]) @ camera_from_imu
        for offset_s in (-DIFFERENCE_STEP_S, 0, DIFFERENCE_STEP_S)
    )
    rotation_vectors = Rotation.from_matrix(before[:, :3, :3].swapaxes(1, 2) @ after[:, :3, :3]).as_rotvec()
    angular_velocities = rotation_vectors / (2 * DIFFERENCE_STEP_S)
    accelerations = (before - 2 * current + after)[:, :3, 3] / DIFFERENCE_STEP_S**2
    specific_forces = np.einsum("nij,ni->nj", current[:, :3, :3], accelerations - GRAVITY)
    noise = sigmas * np.random.default_rng(seed).standard_normal((len(current), 6))
    return stamps_ns, np.c_[angular_velocities, specific_forces] + biases + noise


def simulate_wheel_odometry(trajectory, frame_count, scale=1.02):
    """Return stamps_ns (N,) and camera poses (N, 4, 4), with positions multiplied by `scale`.

    The poses are in an odometry frame that differs from the world. At 30 Hz, few stamps equal those of the images.
    """
    stamps_ns = np.arange(START_NS - 2 * PERIOD_NS, START_NS + (frame_count + 2) * PERIOD_NS, 33_333_333)
    poses = np.array([trajectory(to_elapsed_s(stamp_ns)) for stamp_ns in stamps_ns])
    poses[:, :3, 3] *= scale
    return stamps_ns, build_pose((5, 2, 1), (0, 0, 70)) @ poses


def generate_bag_messages(frame_count):
    """Yield (topic, type, receive_time_ns, fields) for `clips.write_bag`.

    They describe a mono camera that follows `compute_oscillating_pose`, with an IMU, wheel odometry and ground truth.
    """
    frame_stamps_ns = make_frame_stamps(frame_count)
    poses = [compute_oscillating_pose(to_elapsed_s(stamp_ns)) for stamp_ns in frame_stamps_ns]
    images = render_images(build_room(), poses, SMALL_CAMERA)
    for stamp_ns, true_pose, image in zip(frame_stamps_ns, poses, images, strict=True):
        header = {"header": build_header_fields(stamp_ns, "optical")}
        image_fields = get_image_fields(RawImage.from_array(image[..., 1].copy()))
        yield "/camera/camera_info", types.CAMERA_INFO, stamp_ns, header | build_info_fields(SMALL_CAMERA)
        yield "/camera/image_raw", types.IMAGE, stamp_ns + 1, header | image_fields
        yield "/ground_truth", types.ODOMETRY, stamp_ns, build_odometry_fields(stamp_ns, "optical", true_pose)
    imu_stamps_ns, readings = simulate_imu(compute_oscillating_pose, frame_count)
    for stamp_ns, reading in zip(imu_stamps_ns.tolist(), readings.tolist(), strict=True):
        fields = {
            "header": build_header_fields(stamp_ns, "imu"),
            "angular_velocity": dict(zip("xyz", reading[:3], strict=True)),
            "linear_acceleration": dict(zip("xyz", reading[3:], strict=True)),
        }
        yield "/imu", types.IMU, stamp_ns + 12_000_000, fields  # It is received after the image with the same stamp.
    for stamp_ns, odom_from_camera in zip(*simulate_wheel_odometry(compute_oscillating_pose, frame_count), strict=True):
        fields = build_odometry_fields(int(stamp_ns), "base_link", odom_from_camera @ np.linalg.inv(BASE_FROM_CAMERA))
        yield "/wheels", types.ODOMETRY, int(stamp_ns), fields
    for child_frame_id, base_from_child in (("optical", BASE_FROM_CAMERA), ("imu", BASE_FROM_CAMERA @ CAMERA_FROM_IMU)):
        yield make_transform_message("/tf_static", 1, "base_link", child_frame_id, base_from_child)


def build_odometry_fields(stamp_ns, child_frame_id, world_from_child):
    """Return the fields of a `nav_msgs/Odometry` with the pose `world_from_child` (4, 4) and no twist."""
    return {
        "header": build_header_fields(stamp_ns, "world"),
        "child_frame_id": child_frame_id,
        "pose": {"pose": build_pose_fields(world_from_child)},
    }


def format_kalibr_camchain():
    """Return the YAML text of a Kalibr camchain file for `SMALL_CAMERA` and `CAMERA_FROM_IMU`."""
    camera = {
        "intrinsics": SMALL_CAMERA.K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(),
        "resolution": [SMALL_CAMERA.width, SMALL_CAMERA.height],
        "distortion_model": "radtan",
        "distortion_coeffs": [0, 0, 0, 0],
        "T_cam_imu": CAMERA_FROM_IMU.tolist(),
    }
    return yaml.safe_dump({"cam0": camera})
