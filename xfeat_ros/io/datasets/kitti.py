"""Lists KITTI odometry sequences and raw drives."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.geometry.se3 import build_transform, validate_transform
from xfeat_ros.io.calibration import Calibration, build_stereo_camera, kitti
from xfeat_ros.io.calibration.entries import Request, wrap_parse_errors
from xfeat_ros.io.calibration.syntax import read_content
from xfeat_ros.io.datasets.listing import ImageSequence, Listing, find_first_existing
from xfeat_ros.io.images import list_image_files
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.tables import Row, read_numbered_lines, read_rows, split_cells
from xfeat_ros.io.trajectory import Trajectory, build_poses
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

MAX_FRAMES = 100_000  # The longest drive has 11,000.
EARTH_RADIUS_M = 6_378_137
DATE_AND_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T\",;\t]+(\d\d:\d\d:\d\d)[.,](\d{1,9})")


def list_sequence(directory: Path, _: ReadOptions) -> Listing | None:
    """Return the listing of an odometry sequence, or None if `directory` has neither image_0 nor image_2."""
    if (camera_index := next((index for index in (0, 2) if (directory / f"image_{index}").is_dir()), None)) is None:
        return None
    # Each row has one number, so a comma can only be a decimal mark.
    stamps_ns = [
        replace(row, cells=[",".join(row.cells)]).parse_stamp_ns()
        for row in read_rows(directory / "times.txt", MAX_FRAMES)[1]
    ]
    sequence = directory.resolve()
    ground_truth_path = find_first_existing(
        [directory / "poses.txt", sequence.parent.parent / "poses" / f"{sequence.name}.txt"]
    )
    listing = _build_listing(
        lambda index: directory / f"image_{index}", camera_index, stamps_ns, 6, directory / "calib.txt"
    )
    return replace(listing, ground_truth_path=ground_truth_path)


def list_drive(directory: Path, _: ReadOptions) -> Listing | None:
    """Return the listing of a raw drive, or None if `directory` has neither image_00/data nor image_02/data."""
    if (
        camera_index := next((index for index in (0, 2) if (directory / f"image_0{index}" / "data").is_dir()), None)
    ) is None:
        return None
    calibration_directory = directory if (directory / "calib_cam_to_cam.txt").exists() else directory.resolve().parent
    stamps_ns = _read_datetime_stamps(
        directory / f"image_0{camera_index}" / "timestamps.txt"
    )  # The cameras are triggered together.
    listing = _build_listing(
        lambda index: directory / f"image_0{index}" / "data",
        camera_index,
        stamps_ns,
        10,
        calibration_directory / "calib_cam_to_cam.txt",
    )
    ground_truth_inputs = (
        directory / "oxts" / "timestamps.txt",
        calibration_directory / "calib_imu_to_velo.txt",
        calibration_directory / "calib_velo_to_cam.txt",
    )
    if not all(path.exists() for path in ground_truth_inputs):
        return listing
    return replace(
        listing, ground_truth_path=directory / "oxts", read_ground_truth=partial(_read_oxts, calibration_directory)
    )


def _build_listing(
    get_image_directory: Callable[[int], Path],
    left_index: int,
    stamps_ns: Sequence[int],
    digit_count: int,
    calibration_path: Path,
) -> Listing:
    """Return the listing of the cameras `left_index` and `left_index + 1`. The ground truth refers to camera 0.

    Image files are named by their frame index, zero-padded to `digit_count` digits.
    """

    def list_images(camera_index: int) -> ImageSequence:
        directory = get_image_directory(camera_index)
        if not (files := list_image_files(directory)):
            raise InputError(f"{directory} holds no images")
        if len(files) > len(stamps_ns):
            raise InputError(f"{directory} holds {len(files)} images, but there are only {len(stamps_ns)} stamps")
        suffix = min(files).suffix
        paths = [directory / f"{index:0{digit_count}d}{suffix}" for index in range(len(stamps_ns))]
        return ImageSequence(stamps_ns, paths)

    def read_camera(camera_index: int) -> Calibration:
        content = read_content(calibration_path)
        with wrap_parse_errors(calibration_path):
            request = Request(calibration_path, image_size=list_images(camera_index).read_image_size)
            return kitti.read_camera(content, camera_index, request)

    def get_body_from_camera(calibration: Calibration) -> Array | None:
        camera_from_first = calibration.camera_from_first
        if camera_from_first is None or np.array_equal(camera_from_first, np.eye(4)):
            return None
        return np.linalg.inv(camera_from_first)

    return Listing(
        list_images(left_index),
        partial(read_camera, left_index),
        partial(list_images, left_index + 1) if get_image_directory(left_index + 1).is_dir() else None,
        lambda: build_stereo_camera(read_camera(left_index), read_camera(left_index + 1)),
        get_body_from_camera=get_body_from_camera,
    )


def _read_datetime_stamps(path: Path) -> list[int]:
    """Return the stamps in nanoseconds of a timestamps.txt, which has a date and a time on each line."""
    stamps_ns = []
    for line_number, line in read_numbered_lines(path, MAX_FRAMES):
        try:
            if match := DATE_AND_TIME.search(line):
                seconds = int(np.datetime64(f"{match[1]}T{match[2]}", "s").astype(np.int64))
                stamps_ns.append(int(np.int64(10**9 * seconds + int(match[3].ljust(9, "0")))))
            elif (cells := split_cells(line)) and (stamps_ns or cells[0][:1] in "#0123456789"):
                raise ValueError
        except (ValueError, OverflowError):
            raise Row(path, line_number, []).make_error("expected a stamp such as 2011-09-26 13:04:32.3458") from None
    if not stamps_ns:
        raise InputError(f"{path} contains no stamps")
    return stamps_ns


def _read_oxts(calibration_directory: Path, oxts_directory: Path) -> Trajectory:
    """Return the trajectory of camera 0's rectified frame, from the GPS/IMU log in `oxts_directory`.

    Positions use the Mercator projection, as KITTI's tools do.
    """
    stamps_ns, values = [], []
    for index, stamp_ns in enumerate(_read_datetime_stamps(oxts_directory / "timestamps.txt")):
        if (path := oxts_directory / "data" / f"{index:010d}.txt").exists():
            if len((row := next(read_rows(path)[1])).cells) < 6:
                raise row.make_error("expected 6 columns: latitude, longitude, altitude, roll, pitch and yaw")
            stamps_ns.append(stamp_ns)
            values.append(row.parse_numbers(0, 6))
    if not values:
        raise InputError(f"{oxts_directory} contains no poses. Pass --ground-truth none")
    latitudes, longitudes, altitudes, *angles = np.transpose(values)
    radius_m = EARTH_RADIUS_M * np.cos(np.radians(latitudes[0]))
    northings = radius_m * np.log(np.tan(np.radians(90 + latitudes) / 2))
    positions = np.c_[radius_m * np.radians(longitudes), northings, altitudes]
    poses = build_poses(positions - positions[0], Rotation.from_euler("xyz", np.transpose(angles)).as_quat())
    camera_from_imu = (
        _read_transform(calibration_directory / "calib_cam_to_cam.txt", "R_rect_00")
        @ _read_transform(calibration_directory / "calib_velo_to_cam.txt", "R", "T")
        @ _read_transform(calibration_directory / "calib_imu_to_velo.txt", "R", "T")
    )
    return Trajectory.from_poses(stamps_ns, poses @ np.linalg.inv(camera_from_imu))


def _read_transform(path: Path, rotation_key: str, translation_key: str = "") -> Array:
    """Return the rigid transform (4, 4) in `path`. Without a `translation_key`, its translation is zero."""
    content = read_content(path)
    with wrap_parse_errors(path):
        translation = kitti.read_numbers(content, translation_key, 3) if translation_key else np.zeros(3)
        return validate_transform(
            build_transform(kitti.read_numbers(content, rotation_key, 9).reshape(3, 3), translation), rotation_key
        )
