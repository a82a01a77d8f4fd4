"""Readers of data set directories. To add a layout, write its listing function and add an entry to `LAYOUTS`."""

from pathlib import Path

from xfeat_ros.io.datasets import euroc, image_directory, kitti, seven_scenes, tum
from xfeat_ros.io.datasets.listing import Listing
from xfeat_ros.io.recording import ReadOptions

# Each function returns None for a directory with another layout. The first match is used.
LAYOUTS = {
    "TUM RGB-D, ICL-NUIM": tum.list_directory,
    "KITTI odometry": kitti.list_sequence,
    "KITTI raw": kitti.list_drive,
    "EuRoC, TUM-VI": euroc.list_directory,
    "7-Scenes": seven_scenes.list_directory,
    "image files only": image_directory.list_directory,
}


def list_directory(directory: Path, options: ReadOptions) -> Listing | None:
    """Return the listing of `directory` in the first layout that matches, or None."""
    return next(filter(None, (list_layout(directory, options) for list_layout in LAYOUTS.values())), None)
