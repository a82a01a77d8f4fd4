"""Lists a directory of image files that has no index file and no calibration."""

import re
from decimal import Decimal
from functools import partial
from pathlib import Path

from xfeat_ros.io.datasets.listing import ImageSequence, Listing
from xfeat_ros.io.images import list_image_files, sort_naturally
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.utils.errors import InputError

STAMP_IN_SECONDS = re.compile(r"\d{1,10}\.\d+")
STAMP_IN_NANOSECONDS = re.compile(r"1\d{18}")


def list_directory(directory: Path, options: ReadOptions) -> Listing | None:
    """Return the listing of the images in `directory`, or None if it has none."""
    if not (files := list_image_files(directory)):
        return None

    def list_secondary_images(secondary_directory: Path) -> ImageSequence:
        if not secondary_directory.is_dir() or not (secondary_files := list_image_files(secondary_directory)):
            raise InputError(f"{secondary_directory} is not a directory of images")
        images = _sort_and_stamp(secondary_files, options.rate_hz)
        if not images.stamps_ns[0] and len(secondary_files) != len(files):
            raise InputError(
                f"{secondary_directory} holds {len(secondary_files)} images for {len(files)} in {directory}, and their "
                "file names have no stamps to pair them by"
            )
        return images

    list_right_images, list_depth_images = (
        partial(list_secondary_images, path) if path else None for path in (options.right_images, options.depth_images)
    )
    return Listing(
        _sort_and_stamp(files, options.rate_hz),
        list_right_images=list_right_images,
        list_depth_images=list_depth_images,
    )


def _sort_and_stamp(files: list[Path], rate_hz: float) -> ImageSequence:
    """Return `files` sorted by name. Stamps are the names if all are seconds or nanoseconds, else from `rate_hz`."""
    for pattern, unit_ns in ((STAMP_IN_SECONDS, 10**9), (STAMP_IN_NANOSECONDS, 1)):
        if all(pattern.fullmatch(path.stem) for path in files):
            files = sorted(files, key=lambda path: Decimal(path.stem))
            return ImageSequence([round(Decimal(path.stem) * unit_ns) for path in files], files)
    return ImageSequence([round(index * 1e9 / rate_hz) for index in range(len(files))], sort_naturally(files))
