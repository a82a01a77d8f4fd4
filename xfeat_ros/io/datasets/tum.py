"""Lists TUM RGB-D directories, and ICL-NUIM directories, which have a similar layout."""

from functools import partial
from pathlib import Path

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.calibration import Calibration, read_calibration
from xfeat_ros.io.datasets.listing import ImageSequence, Listing, find_first_existing, parse_file_name, read_index
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.tables import read_rows
from xfeat_ros.io.trajectory_files import ICL_SUFFIX
from xfeat_ros.utils.errors import InputError

# The published K and D of TUM's three colour cameras, and ICL-NUIM's K with the y axis flipped to point down.
CAMERAS = {
    "freiburg1": ([517.3, 0, 318.6, 0, 516.5, 255.3, 0, 0, 1], [0.2624, -0.9531, -0.0054, 0.0026, 1.1633]),
    "freiburg2": ([520.9, 0, 325.1, 0, 521.0, 249.7, 0, 0, 1], [0.2312, -0.7849, -0.0033, -0.0001, 0.9172]),
    "freiburg3": ([535.4, 0, 320.1, 0, 539.2, 247.6, 0, 0, 1], []),
    ICL_SUFFIX: ([481.2, 0, 319.5, 0, 480.0, 239.5, 0, 0, 1], []),
}
DEPTH_UNIT_M = 1 / 5000
ASSOCIATION_FILE_NAMES = ("associations.txt", "association.txt", "associate.txt")


def list_directory(directory: Path, options: ReadOptions) -> Listing | None:
    """Return the listing of `directory`, or None if it has neither rgb.txt nor an association file."""
    ground_truth_path = find_first_existing(
        [directory / "groundtruth.txt", *sorted(directory.glob(f"[!.]*{ICL_SUFFIX}"))]
    )
    frame_period_ns = 0
    if (directory / "rgb.txt").exists():
        images = read_index(directory / "rgb.txt", [directory])
        depth_index_path = directory / "depth.txt"
        list_depth_images = partial(read_index, depth_index_path, [directory]) if depth_index_path.exists() else None
    elif association_path := find_first_existing(directory / name for name in ASSOCIATION_FILE_NAMES):
        images, depth_images = _read_associations(association_path)
        list_depth_images = partial(ImageSequence, depth_images.stamps_ns, depth_images.files)
    else:
        return None
    if images.stamps_ns[0] < 10**15 and set(np.diff(images.stamps_ns)) == {10**9}:  # The stamps are frame indices.
        frame_period_ns = round(1e9 / options.rate_hz)
        images = _convert_indices_to_stamps(images, frame_period_ns)
        if list_depth_images:
            list_depth_images = partial(_convert_indices_to_stamps, list_depth_images(), frame_period_ns)
    return Listing(
        images,
        partial(_find_calibration, directory, ground_truth_path, images),
        list_depth_images=list_depth_images,
        depth_unit_m=DEPTH_UNIT_M,
        ground_truth_path=ground_truth_path,
        get_body_from_camera=lambda _: None,  # The ground truth is the camera's, so extrinsics do not apply.
        frame_period_ns=frame_period_ns,
    )


def _read_associations(path: Path) -> tuple[ImageSequence, ImageSequence]:
    """Return (colour images, depth images). Each row has a stamp and a file name for both, in either order."""
    entries = []
    for row in read_rows(path)[1]:
        if len(row.cells) != 4:
            raise row.make_error(f"expected 4 columns (stamp, image file, stamp, image file), not {len(row.cells)}")
        pair = [(row.parse_stamp_ns(column=index), parse_file_name(row, [row.cells[index + 1]])) for index in (0, 2)]
        entries.append(sorted(pair, key=lambda entry: "depth" in entry[1].lower()))
    colour, depth = (
        ImageSequence([stamp for stamp, _ in column], [path.parent / name for _, name in column])
        for column in zip(*entries, strict=True)
    )
    return colour, depth


def _convert_indices_to_stamps(images: ImageSequence, frame_period_ns: int) -> ImageSequence:
    """Return `images` with its frame indices, which were parsed as seconds, scaled to `frame_period_ns`."""
    return ImageSequence([stamp_ns // 10**9 * frame_period_ns for stamp_ns in images.stamps_ns], images.files)


def _find_calibration(directory: Path, ground_truth_path: Path | None, images: ImageSequence) -> Calibration:
    """Return the calibration in camera.yaml, or else the entry of `CAMERAS` that the data set's names identify."""
    if (directory / "camera.yaml").exists():
        return read_calibration(directory / "camera.yaml", image_size=images.read_image_size)
    searched_names = directory.resolve().name + (ground_truth_path.name if ground_truth_path else "")
    matches = [camera for name, camera in CAMERAS.items() if name in searched_names]
    if len(matches) != 1:
        raise InputError(f"{directory} has no camera.yaml, and its name has no freiburg1, 2 or 3: pass --calibration")
    k, d = matches[0]
    return Calibration(Camera(640, 480, np.array(k), np.array(d)))
