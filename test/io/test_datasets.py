"""Data set directories, as downloaded and with files removed or renamed."""

import shutil

import clips
import cv2
import numpy as np
import pytest
import yaml
from clips import BODY_FROM_CAMERA, write_file
from scipy.spatial.transform import Rotation

from xfeat_ros import InputError
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import MissingImageError, ReadOptions
from xfeat_ros.io.trajectory import compute_relative_poses, format_tum_line

IMAGES = [np.full((480, 640), 10 * number, np.uint8) for number in range(1, 5)]
DEPTHS = [np.full((480, 640), depth_m, np.float32) for depth_m in range(1, 5)]
POSES = np.array([build_pose((0.3 * i, 0.1 * i, i), (2 * i, 5 * i, -i)) for i in range(4)])
RIGHT_FROM_LEFT = build_pose((-0.12, 0, 0))


def encode_png(image):
    return cv2.imencode(".png", image)[1].ravel()


def format_numbers(values):
    return " ".join(map(str, np.ravel(values)))


def write_icl_nuim_dataset(directory):
    for index, (image, depth) in enumerate(zip(IMAGES, DEPTHS, strict=True)):
        write_file(directory / f"rgb/{index}.png", encode_png(image))
        write_file(directory / f"depth/{index}.png", encode_png((5000 * depth).astype(np.uint16)))
    write_file(directory / "associations.txt", "".join(f"{i} depth/{i}.png {i} rgb/{i}.png\n" for i in range(4)))
    mirror = np.diag([1, -1, 1, 1])
    write_file(
        directory / "room.gt.freiburg",
        "\n".join(format_tum_line(i * 10**9, mirror @ pose @ mirror) for i, pose in enumerate(POSES)),
    )
    write_file(directory / "camera.yaml", clips.ROS_CALIBRATION)
    return directory


def write_seven_scenes_dataset(directory):
    for index, (image, depth, truth) in enumerate(zip(IMAGES, DEPTHS, POSES, strict=True)):
        write_file(directory / f"seq-01/frame-{index:06d}.color.png", encode_png(image))
        write_file(directory / f"seq-01/frame-{index:06d}.depth.png", encode_png((1000 * depth).astype(np.uint16)))
        write_file(
            directory / f"seq-01/frame-{index:06d}.pose.txt",
            "".join("\t".join(map(str, row)) + "\t\r\n" for row in truth),
        )
    write_file(directory / "camera-intrinsics.txt", "\n".join(map(format_numbers, CAMERA.K)))
    return directory / "seq-01"


def write_tum_vi_dataset(directory):
    clips.add_right_images(clips.write_euroc_dataset(directory, IMAGES, POSES), IMAGES, 0.12)
    for path in directory.glob("mav0/*/sensor.yaml"):
        path.unlink()
    (directory / "mav0/state_groundtruth_estimate0").rename(directory / "mav0/mocap0")
    lens = {"intrinsics": [500, 500, 319.5, 239.5], "resolution": [640, 480], "distortion_model": "none"}
    chain = {
        "cam0": lens | {"T_cam_imu": np.linalg.inv(BODY_FROM_CAMERA).tolist()},
        "cam1": lens | {"T_cn_cnm1": RIGHT_FROM_LEFT.tolist()},
    }
    write_file(directory / "dso/camchain.yaml", yaml.safe_dump(chain))
    return directory


def write_kitti_raw_dataset(directory):
    drive = directory / "drive_sync"
    dates = "".join(f"2011-09-26 13:04:32.{i}00000001\n" for i in range(4))
    rectified_from_camera = build_pose(rotation_deg=(1, 0.5, 0))
    camera_from_laser = np.linalg.inv(BODY_FROM_CAMERA)
    laser_from_imu = build_pose((1, 0, 0))
    lines = ["calib_time: 09-Jan-2012 13:57:47", f"R_rect_00: {format_numbers(rectified_from_camera[:3, :3])}"]
    for camera_index, camera_from_first in enumerate((np.eye(4), RIGHT_FROM_LEFT)):
        for index, image in enumerate(IMAGES):
            write_file(drive / f"image_0{camera_index}/data/{index:010d}.png", encode_png(image))
        write_file(drive / f"image_0{camera_index}/timestamps.txt", dates)
        lines += [
            f"S_0{camera_index}: 700 512",
            f"S_rect_0{camera_index}: 640 480",
            f"P_rect_0{camera_index}: {format_numbers(CAMERA.K @ camera_from_first[:3])}",
        ]
    write_file(directory / "calib_cam_to_cam.txt", "\n".join(lines))
    for name, transform in (("velo_to_cam", camera_from_laser), ("imu_to_velo", laser_from_imu)):
        write_file(
            directory / f"calib_{name}.txt",
            f"calib_time: today\nR: {format_numbers(transform[:3, :3])}\nT: {format_numbers(transform[:3, 3])}\n",
        )
    write_file(drive / "oxts/timestamps.txt", dates)
    for index, world_from_imu in enumerate(POSES @ rectified_from_camera @ camera_from_laser @ laser_from_imu):
        east, north, up = world_from_imu[:3, 3]
        geodetic_position = (
            49 + np.degrees(north / 6378137),
            8.4 + np.degrees(east / 6378137 / np.cos(np.radians(49))),
            up,
        )
        angles = Rotation.from_matrix(world_from_imu[:3, :3]).as_euler("ZYX")[::-1]
        write_file(drive / f"oxts/data/{index:010d}.txt", format_numbers([*geodetic_position, *angles, *[0] * 24]))
    return drive


@pytest.mark.parametrize(
    ("write_dataset", "sensor", "period_s"),
    [
        (write_icl_nuim_dataset, "rgbd", 1 / 30),
        (write_seven_scenes_dataset, "rgbd", 1 / 30),
        (write_tum_vi_dataset, "stereo", 0.1),
        (write_kitti_raw_dataset, "stereo", 0.1),
    ],
)
def test_dataset_provides_frames_sensor_and_camera_ground_truth(tmp_path, write_dataset, sensor, period_s):
    recording = open_recording(write_dataset(tmp_path), ReadOptions())
    frames = list(recording.frames)
    stamps = np.array([frame.stamp_ns for frame in frames])
    arrays = [frame.decode_images(sensor) for frame in frames]
    assert (recording.sensor, frames[0].camera.monocular) == (sensor, CAMERA)
    assert np.diff(stamps) / 1e9 == pytest.approx([period_s] * 3)
    assert [images["image"][0, 0] for images in arrays] == [10, 20, 30, 40]
    if sensor == "rgbd":
        assert [images["depth"][0, 0] for images in arrays] == pytest.approx([1, 2, 3, 4])
    else:
        assert frames[0].camera.right_from_left == pytest.approx(RIGHT_FROM_LEFT)
    truth = recording.truth.interpolate(stamps)
    assert compute_relative_poses(truth[[0] * 4], truth) == pytest.approx(POSES, abs=1e-5)


def test_seven_scenes_depth_is_not_used_without_a_calibration(tmp_path):
    directory = write_seven_scenes_dataset(tmp_path)
    (tmp_path / "camera-intrinsics.txt").unlink()
    assert open_recording(directory, ReadOptions()).sensor == "mono"
    with pytest.raises(InputError, match="not registered"):
        open_recording(directory, ReadOptions(sensor="rgbd"))


def test_indexed_images_are_found_in_renamed_directories_and_may_be_missing(tmp_path):
    tum = clips.add_depth_images(clips.write_tum_dataset(tmp_path / "tum", IMAGES, POSES), DEPTHS)
    (tum / "depth").rename(tum / "range")
    write_file(tum / "depth.txt", (tum / "depth.txt").read_text().replace("depth/", "range/"))
    euroc = clips.add_right_images(clips.write_euroc_dataset(tmp_path / "euroc", IMAGES, POSES), IMAGES, 0.12)
    for directory in euroc.glob("mav0/cam?/data"):
        min(directory.iterdir()).unlink()
        directory.rename(directory.with_name("images"))
    assert [open_recording(directory, ReadOptions()).sensor for directory in (tum, euroc)] == ["rgbd", "stereo"]
    assert [isinstance(frame.image, MissingImageError) for frame in open_recording(euroc, ReadOptions()).frames] == [
        1,
        0,
        0,
        0,
    ]
    shutil.rmtree(tum / "range")
    assert open_recording(tum, ReadOptions()).sensor == "mono"
