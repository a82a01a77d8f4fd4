"""Converts the `Listing` of a data set directory into a `Recording`."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.calibration import Calibration, read_calibration, read_stereo_calibration
from xfeat_ros.io.calibration.depth_factor import resolve_depth_unit_m
from xfeat_ros.io.datasets.listing import ImageSequence, Listing
from xfeat_ros.io.images import CompressedImage, read_image_file
from xfeat_ros.io.pairing import SecondaryImage, choose_sensor, pair_frames
from xfeat_ros.io.recording import (
    MissingImageError,
    ReadOptions,
    RecordedAuxiliarySensors,
    RecordedFrame,
    Recording,
    SensorUnavailableError,
)
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.io.trajectory_files import ICL_SUFFIX, read_trajectory
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError


@dataclass(frozen=True)
class _SecondaryStream:
    images: ImageSequence  # the right images or the depth images
    camera: Camera  # the left camera
    depth_unit_m: float = 0


def open_listing(directory: Path, listing: Listing, options: ReadOptions) -> Recording:
    """Return the recording that `listing` describes, with the sensor, calibration and ground truth of `options`."""
    if options.calibration:
        calibration = read_calibration(
            options.calibration, options.rectified == "true", "", listing.images.read_image_size
        )
    elif listing.read_calibration:
        calibration = listing.read_calibration()
    else:
        raise InputError(f"{directory} contains no calibration: pass --calibration")
    stream_openers: dict[str, Callable[[], _SecondaryStream]] = {}
    if list_right_images := listing.list_right_images:
        stream_openers["stereo"] = lambda: _SecondaryStream(
            list_right_images().require_any_file(), _read_stereo_camera(listing, options)
        )
    if list_depth_images := listing.list_depth_images:
        stream_openers["rgbd"] = lambda: _open_depth(
            list_depth_images().require_any_file(), listing, calibration, options
        )
    if options.sensor not in ("", "mono", *stream_openers):
        stream_name = "right" if options.sensor == "stereo" else "depth"
        raise InputError(
            " ".join([f"{directory} has no {stream_name} images for sensor {options.sensor}.", *listing.notes])
        )
    sensor, secondary_stream = choose_sensor(options.sensor or "stereo" * bool(options.right_images), stream_openers)
    check_auxiliary_sensors(options, has_imu=listing.read_imu is not None)
    auxiliary_sensors = RecordedAuxiliarySensors(listing.read_imu() if options.imu and listing.read_imu else None)
    frames = _read_frames(listing.images, calibration.camera, secondary_stream, options)
    ground_truth, ground_truth_notes = _read_ground_truth(listing, calibration, options)
    notes = [*listing.notes, *ground_truth_notes]
    return Recording(
        frames, len(listing.images.files), ground_truth, notes, sensor, auxiliary_sensors=auxiliary_sensors
    )


def check_auxiliary_sensors(options: ReadOptions, has_imu: bool = False) -> None:
    """Raise `InputError` if `options` requests wheel odometry or an absent IMU from an input that is not a bag."""
    if options.wheels:
        raise InputError("The input has no wheel odometry, which can be read only from a bag")
    if options.imu and not has_imu:
        raise InputError("The input has no IMU, which can be read only from a bag or from EuRoC's imu0 directory")


def apply_camera_extrinsics(
    body_trajectory: Trajectory, options: ReadOptions, body_from_camera: Array | None
) -> tuple[Trajectory, str]:
    """Return (camera trajectory, description of the extrinsics used), for a body that has no frame id in TF.

    `options.body_from_camera` takes precedence over `body_from_camera` (4, 4). Without either, the body is the camera.
    """
    if options.body_from_camera is not None:
        return body_trajectory.apply_extrinsics(options.body_from_camera), "moved to the camera by --body-to-camera"
    if body_from_camera is not None:
        return body_trajectory.apply_extrinsics(body_from_camera), "moved to the camera by the calibration"
    return body_trajectory, "taken as the camera's optical frame"


def _open_depth(
    images: ImageSequence, listing: Listing, calibration: Calibration, options: ReadOptions
) -> _SecondaryStream:
    unit_m = options.depth_unit_m or resolve_depth_unit_m(calibration, images.read_first_image) or listing.depth_unit_m
    return _SecondaryStream(images, calibration.camera, unit_m)


def _read_stereo_camera(listing: Listing, options: ReadOptions) -> Camera:
    """Return the stereo camera from the calibration files in `options`, or else from those of the data set."""
    if options.calibration is None:
        if listing.read_stereo_camera is None:
            raise SensorUnavailableError("The right camera has no calibration: pass --calibration")
        return listing.read_stereo_camera()
    files = options.calibration, options.right_calibration
    return read_stereo_calibration(*files, options.rectified == "true", image_size=listing.images.read_image_size)


def _read_ground_truth(
    listing: Listing, calibration: Calibration, options: ReadOptions
) -> tuple[Trajectory | None, list[str]]:
    """Return (the camera's ground-truth trajectory or None, notes on its source)."""
    path = Path(options.ground_truth) if options.ground_truth else listing.ground_truth_path
    if options.ground_truth == "none" or not path:
        return None, []
    frame_period_ns = listing.frame_period_ns or round(1e9 / options.rate_hz) * path.name.endswith(ICL_SUFFIX)
    if listing.read_ground_truth and not options.ground_truth:
        body_trajectory = listing.read_ground_truth(path)
    else:
        body_trajectory = read_trajectory(path, listing.images.stamps_ns, frame_period_ns)
    trajectory, description = apply_camera_extrinsics(
        body_trajectory, options, listing.get_body_from_camera(calibration)
    )
    return trajectory, [f"Ground truth: {path.name}, {description}."]


def _read_frames(
    images: ImageSequence, camera: Camera, secondary_stream: _SecondaryStream | None, options: ReadOptions
) -> Iterator[RecordedFrame]:
    """Return an iterator that reads `images` on demand, paired with those of `secondary_stream` if there is one."""
    camera, unit_m = (secondary_stream.camera, secondary_stream.depth_unit_m) if secondary_stream else (camera, 0)
    frames = (
        RecordedFrame(stamp_ns, _read_image_or_error(path, "the file"), camera, str(path), depth_unit_m=unit_m)
        for stamp_ns, path in zip(images.stamps_ns, images.files, strict=True)
    )
    if secondary_stream is None:
        return frames
    secondary_images = (
        SecondaryImage(stamp_ns, _read_image_or_error(path, str(path)))
        for stamp_ns, path in zip(secondary_stream.images.stamps_ns, secondary_stream.images.files, strict=True)
    )
    streams: list[Iterable[RecordedFrame | SecondaryImage]] = [frames, secondary_images]
    return pair_frames(heapq.merge(*streams, key=lambda item: item.stamp_ns), options.max_pair_gap_s)


def _read_image_or_error(path: Path, display_name: str) -> CompressedImage | InputError:
    """Return the image in `path`, or return (not raise) an `InputError`. `display_name` names a missing file."""
    try:
        return read_image_file(path)
    except InputError as error:
        return InputError(f"{path}: {error}") if path.exists() else MissingImageError(f"{display_name} is missing")
