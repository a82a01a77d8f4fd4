"""Opens an input path of any supported type: a bag, a data set directory or a video."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from xfeat_ros.io.bags import topics
from xfeat_ros.io.bags.camera import BagCamera
from xfeat_ros.io.bags.reader import Bag, is_bag
from xfeat_ros.io.bags.topic_selection import select_topics
from xfeat_ros.io.calibration import read_calibration
from xfeat_ros.io.datasets import LAYOUTS, list_directory
from xfeat_ros.io.datasets.listing import Listing
from xfeat_ros.io.datasets.loader import apply_camera_extrinsics, check_auxiliary_sensors, open_listing
from xfeat_ros.io.images import decode_image, read_image_file
from xfeat_ros.io.recording import ReadOptions, Recording
from xfeat_ros.io.trajectory_files import read_trajectory
from xfeat_ros.io.video import open_video
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError, escape_unprintable
from xfeat_ros.utils.images import check_image, get_image_size

log = logging.getLogger(__name__)


def open_recording(path: Path, options: ReadOptions) -> Recording:
    """Return the recording in the bag, data set directory or video at `path`."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if is_bag(path):
        select_topics(bag := Bag(path), options)  # This reports all ambiguous topics at once.
        return BagCamera(bag, options).open()
    if path.is_dir():
        return open_listing(path, _require_listing(path, options), options)
    if options.calibration is None:
        raise InputError(f"{path} is not a bag or a data set. For a video, pass --calibration")
    if options.sensor not in ("", "mono") or options.right_images or options.depth_images:
        raise InputError(f"{path} is a video, which has one camera: sensor must be mono, without right or depth images")
    check_auxiliary_sensors(options)
    calibration = read_calibration(
        options.calibration, options.rectified == "true", image_size=lambda: get_image_size(next(read_images(path)))
    )
    video = open_video(path, calibration.camera)
    if options.ground_truth in ("", "none"):
        return video
    ground_truth, description = apply_camera_extrinsics(
        read_trajectory(ground_truth_path := Path(options.ground_truth)), options, calibration.body_from_camera
    )
    return replace(video, truth=ground_truth, notes=[f"Ground truth: {ground_truth_path.name}, {description}."])


def _require_listing(directory: Path, options: ReadOptions) -> Listing:
    """Return the listing of `directory`, or raise an `InputError` that names any bag files in it."""
    if listing := list_directory(directory, options):
        return listing
    bag_names = ", ".join(sorted(path.name for path in directory.iterdir() if path.is_file() and is_bag(path)))
    raise InputError(
        f"{directory} is not a ROS 2 bag, and holds no images in a known layout ({'; '.join(LAYOUTS)})"
        + (bag_names and f". Pass one of its bag files: {bag_names}")
    )


def read_images(path: Path, image_topic: str = "") -> Iterator[Array]:
    """Yield the decoded images of any input, without a calibration. Skip unreadable ones, and log their count."""
    image_count = 0
    error_messages = []
    for origin, source in _iterate_image_sources(path, image_topic):
        try:
            check_image(image := decode_image(read_image_file(source) if isinstance(source, Path) else source))
        except InputError as error:
            error_messages.append(f"{origin}: {error}")
            continue
        image_count += 1
        yield image
    if not image_count:
        raise InputError(
            f"{path} holds no images that can be read"
            + "".join(f". {first_message}" for first_message in error_messages[:1])
        )
    if error_messages:
        log.warning(
            escape_unprintable(
                f"Skipped {len(error_messages)} unreadable image(s) of {path}. The first is {error_messages[0]}"
            )
        )


def _iterate_image_sources(path: Path, image_topic: str) -> Iterator[tuple[str, Any]]:
    """Return an iterator of (name for error messages, file path or image message) over the images of `path`."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if is_bag(path):
        topic = topics.select_image_topic(bag := Bag(path), image_topic)
        return ((f"{topic}, message {index}", message) for index, (_, message) in enumerate(bag.read_messages([topic])))
    if path.is_dir():
        return ((file.name, file) for file in _require_listing(path, ReadOptions()).images.files)
    return ((frame.origin, frame.image) for frame in open_video(path, None).frames)
