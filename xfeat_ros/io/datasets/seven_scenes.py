"""Lists a sequence of 7-Scenes, or of a data set with the same layout."""

import re
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import validate_transform
from xfeat_ros.io.calibration import Calibration, read_calibration
from xfeat_ros.io.datasets.listing import ImageSequence, Listing, find_first_existing
from xfeat_ros.io.images import list_image_files, sort_naturally
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.tables import Row, read_numbered_lines, split_cells
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.utils.errors import InputError

COLOUR_NAME = re.compile(r"(frame-(\d{1,9}))\.color\.\w+")
# The Kinect's nominal colour camera. The data set has no calibration, and its depth is in the depth camera's frame.
KINECT_CAMERA = Camera(640, 480, np.array([525, 0, 320, 0, 525, 240, 0, 0, 1]))
UNREGISTERED_DEPTH_NOTE = (
    "7-Scenes has no calibration, so nominal Kinect intrinsics are used. Its depth is not registered, so it is "
    "ignored. With --calibration, the depth is assumed to be registered."
)


def list_directory(directory: Path, options: ReadOptions) -> Listing | None:
    """Return the listing of `directory`, or None if it has no frame-N.color images."""
    files = sort_naturally(list_image_files(directory))
    if not (matches := [match for path in files if (match := COLOUR_NAME.fullmatch(path.name))]):
        return None
    frame_period_ns = round(1e9 / options.rate_hz)
    stamps_ns = [frame_period_ns * int(match[2]) for match in matches]
    images = ImageSequence(stamps_ns, [directory / match[0] for match in matches])
    depth_files = [directory / f"{match[1]}.depth.png" for match in matches]
    pose_files = [directory / f"{match[1]}.pose.txt" for match in matches]
    calibration_path = find_first_existing(
        parent / "camera-intrinsics.txt" for parent in (directory, directory.resolve().parent)
    )
    is_calibrated = bool(calibration_path or options.calibration)
    return Listing(
        images,
        partial(read_calibration, calibration_path, image_size=images.read_image_size)
        if calibration_path
        else partial(Calibration, KINECT_CAMERA),
        list_depth_images=partial(ImageSequence, stamps_ns, depth_files) if is_calibrated else None,
        ground_truth_path=find_first_existing(pose_files) and directory / "frame-*.pose.txt",
        read_ground_truth=lambda _: _read_poses(stamps_ns, pose_files),
        get_body_from_camera=lambda _: None,
        frame_period_ns=frame_period_ns,
        notes=[] if is_calibrated else [UNREGISTERED_DEPTH_NOTE],
    )


def _read_poses(stamps_ns: list[int], files: list[Path]) -> Trajectory:
    """Return the trajectory from one 4x4 matrix per file. Skip missing files and non-finite (unknown) poses."""
    poses_by_stamp = {}
    for stamp_ns, path in zip(stamps_ns, files, strict=True):
        if path.exists():
            rows = (
                Row(path, line_number, cells)
                for line_number, line in read_numbered_lines(path)
                if (cells := split_cells(line))
            )
            numbers = [value for row in islice(rows, 17) for value in row.parse_readings(range(len(row.cells)))]
            if len(numbers) != 16:
                raise InputError(f"{path} does not contain the 16 numbers of a 4x4 matrix")
            if np.isfinite(numbers).all():
                poses_by_stamp[stamp_ns] = validate_transform(np.reshape(numbers, (4, 4)), str(path))
    if not poses_by_stamp:
        raise InputError(f"The pose files of {files[0].parent} contain no finite pose. Pass --ground-truth none")
    return Trajectory.from_poses(list(poses_by_stamp), list(poses_by_stamp.values()))
