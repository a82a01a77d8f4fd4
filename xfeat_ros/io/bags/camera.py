"""Reads a bag's camera topics as a `Recording`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.bags import realsense, topics
from xfeat_ros.io.bags.auxiliary_sensors import read_auxiliary_sensors
from xfeat_ros.io.bags.ground_truth import find_ground_truth
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.bags.transforms import TransformTree
from xfeat_ros.io.calibration import Calibration, read_calibration, read_stereo_calibration
from xfeat_ros.io.calibration.depth_factor import resolve_depth_unit_m
from xfeat_ros.io.camera_info import is_rectified, make_calibration_key, parse_camera_info, parse_camera_infos
from xfeat_ros.io.depth_images import check_registered
from xfeat_ros.io.frames import CameraFrames
from xfeat_ros.io.images import decode_image
from xfeat_ros.io.messages import read_stamp_ns
from xfeat_ros.io.pairing import SecondaryImage, choose_sensor, pair_frames
from xfeat_ros.io.recording import ReadOptions, RecordedFrame, Recording, SensorUnavailableError
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import get_image_size

# Between the focal lengths or principal points of two calibrations of one camera, as a fraction of the image size.
MAX_INTRINSICS_DIFFERENCE = 0.02


@dataclass(frozen=True)
class CameraStreams:
    """The topics of one camera sensor, and its initial calibration."""

    image_topic: str
    info_topics: tuple[str, ...]  # (left, right) for stereo; empty if the calibration comes from a file
    camera: Camera | None
    secondary_topic: str = ""  # right or depth images
    calibration_error: str = ""  # why `camera` is None
    depth_unit_m: float = 0


class BagCamera:
    """Selects the camera topics for the sensor in `options`, or else the first available of stereo, rgbd, mono."""

    def __init__(self, bag: Bag, options: ReadOptions) -> None:
        self._bag = bag
        self._options = options
        self._image_topic = topics.select_image_topic(bag, options.image_topic)
        self._rectified = is_rectified(options.rectified, self._image_topic)
        self._tf = CameraFrames(lambda *arguments: self._tree.lookup_transform(*arguments), options.optical_frame)
        self._calibration: Calibration | None = None
        if options.calibration:
            self._calibration = read_calibration(
                options.calibration, self._rectified, self._image_topic, self._read_image_size
            )
        mono = self._find_mono_streams()
        implied_sensor = "stereo" if options.right_topic else "rgbd" if options.depth_topic else ""
        finders: dict[str, Callable[[], CameraStreams]] = {
            "stereo": partial(self._find_stereo_streams, mono),
            "rgbd": partial(self._find_rgbd_streams, mono),
        }
        self.sensor, streams = choose_sensor(options.sensor or implied_sensor, finders)
        self.streams = streams or mono

    def open(self) -> Recording:
        """Return a `Recording` that reads frames lazily, with the ground truth and auxiliary sensors loaded."""
        bag = self._bag
        options = self._options
        streams = self.streams
        frame_id = bag.read_first_message(streams.image_topic).header.frame_id
        ground_truth, ground_truth_note = find_ground_truth(bag, frame_id, options, self._calibration, self._tree)
        auxiliary_sensors, auxiliary_notes = read_auxiliary_sensors(
            bag, self._tree, streams.image_topic, options, self._calibration
        )
        image_topics = " and ".join(filter(None, (streams.image_topic, streams.secondary_topic)))
        calibration_source = options.calibration or " and ".join(streams.info_topics) or "none"
        notes = [
            f"Images: {image_topics}, {'rectified' if self._rectified else 'raw'}. Calibration: {calibration_source}.",
            *auxiliary_notes,
            ground_truth_note,
        ]
        problems = [streams.calibration_error] if streams.calibration_error else []
        items = self._read_images(problems)
        frames = (
            pair_frames(items, options.max_pair_gap_s)
            if streams.secondary_topic
            else (item for item in items if isinstance(item, RecordedFrame))
        )
        frame_count = bag.message_counts[streams.image_topic]
        return Recording(
            frames,
            frame_count,
            ground_truth,
            notes,
            self.sensor,
            problems,
            auxiliary_sensors,
            self._tf,
            self._find_rectified_camera(),
        )

    @cached_property
    def _tree(self) -> TransformTree:
        return TransformTree(self._bag)

    def _read_image_size(self) -> tuple[int, int]:
        return get_image_size(decode_image(self._bag.read_first_message(self._image_topic)))

    def _find_mono_streams(self) -> CameraStreams:
        """Return the mono streams. A missing or invalid `CameraInfo` is reported in `calibration_error`."""
        if self._calibration:
            return CameraStreams(self._image_topic, (), self._calibration.camera)
        try:
            info_topic = topics.select_info_topic(self._bag, self._image_topic, self._options.camera_info_topic)
        except SensorUnavailableError as error:
            return CameraStreams(self._image_topic, (), None, calibration_error=f"No pose: {error}")
        camera, calibration_error = self._try_parse_camera(self._read_first_infos([info_topic]), "")
        return CameraStreams(self._image_topic, (info_topic,), camera, calibration_error=calibration_error)

    def _find_stereo_streams(self, mono: CameraStreams) -> CameraStreams:
        """Return the stereo streams. Raise `SensorUnavailableError` if the bag has no calibrated stereo pair."""
        bag = self._bag
        options = self._options
        image_topic = self._image_topic
        right_topic = topics.select_right_topic(bag, image_topic, options.right_topic)
        if options.calibration:
            calibration_paths = options.calibration, options.right_calibration
            camera = read_stereo_calibration(
                *calibration_paths, self._rectified, (image_topic, right_topic), self._read_image_size
            )
            return CameraStreams(image_topic, (), camera, right_topic)
        if mono.camera is None:
            raise SensorUnavailableError(mono.calibration_error)
        info_topics = (
            *mono.info_topics,
            topics.select_right_info_topic(bag, right_topic, mono.info_topics[0], options.right_camera_info_topic),
        )
        try:
            return CameraStreams(
                image_topic,
                info_topics,
                self._parse_camera(self._read_first_infos(info_topics), right_topic, self._rectified),
                right_topic,
            )
        except InputError as error:  # With an explicit image topic, the user may intend mono, so allow the fallback.
            raise SensorUnavailableError(str(error)) if options.image_topic else error from None

    def _find_rgbd_streams(self, mono: CameraStreams) -> CameraStreams:
        """Return `mono` with a depth topic and its unit. Raise `SensorUnavailableError` if no depth topic is usable."""
        bag = self._bag
        topic = topics.select_depth_topic(
            bag, self._image_topic, self._options.depth_topic, self._find_depth_rejection_reason
        )
        unit_m = self._options.depth_unit_m or resolve_depth_unit_m(
            self._calibration, partial(bag.read_first_message, topic), realsense.read_depth_unit_m(bag, topic)
        )
        return replace(mono, secondary_topic=topic, depth_unit_m=unit_m)

    def _find_depth_rejection_reason(self, depth_topic: str) -> str:
        """Return why `depth_topic` is not registered to the image topic, or "" if it is usable.

        The intrinsics are compared only if the topic was selected automatically.
        """
        read_first = self._bag.read_first_message
        info_topics = [topics.get_sibling_info_topic(self._bag, topic) for topic in (self._image_topic, depth_topic)]
        try:
            if not realsense.has_same_imager(self._bag, self._image_topic, depth_topic):
                check_registered(read_first(self._image_topic).header.frame_id, read_first(depth_topic).header.frame_id)
        except InputError as error:
            return str(error)
        if not self._options.depth_topic and all(self._bag.message_counts[topic] for topic in info_topics):
            with suppress(InputError):
                intrinsics, depth_intrinsics = (
                    _compute_normalised_intrinsics(read_first(topic)) for topic in info_topics
                )
                if abs(intrinsics[:, None] - depth_intrinsics).max(axis=2).min() > MAX_INTRINSICS_DIFFERENCE:
                    return "the CameraInfo has another camera's intrinsics: depth must be registered to the image"
        return ""

    def _read_first_infos(self, info_topics: Sequence[str]) -> dict[str, Any]:
        return {topic: self._bag.read_first_message(topic) for topic in info_topics}

    def _parse_camera(self, infos: dict[str, Any], right_topic: str, rectified: bool) -> Camera:
        """Return the mono or stereo camera described by `infos`, the `CameraInfo` messages by topic."""
        frame_ids = [
            self._bag.read_first_message(topic).header.frame_id
            for topic in (self._image_topic, right_topic)[: len(infos)]
        ]
        try:
            return parse_camera_infos(
                list(infos.values()),
                rectified,
                frame_ids,
                partial(self._lookup_right_from_left, right_topic, frame_ids),
            )
        except InputError as error:
            raise InputError(f"In the CameraInfo on {' and '.join(infos)}, {error}. Give --calibration") from None

    def _lookup_right_from_left(self, right_topic: str, frame_ids: Sequence[str]) -> Array:
        """Return right_from_left (4, 4) from RealSense Viewer's extrinsics topics, or else from TF."""
        right_from_left = realsense.read_infrared_extrinsics(self._bag, self._image_topic, right_topic)
        if right_from_left is not None:
            return right_from_left
        return self._tf.lookup_right_from_left(
            frame_ids[0], frame_ids[1], read_stamp_ns(self._bag.read_first_message(right_topic).header.stamp)
        )

    def _try_parse_camera(self, infos: dict[str, Any], right_topic: str) -> tuple[Camera | None, str]:
        """Return (camera, ""), or (None, error message) if `infos` are invalid."""
        try:
            return self._parse_camera(infos, right_topic, self._rectified), ""
        except InputError as error:
            return None, f"No pose: {error}"

    def _find_rectified_camera(self) -> Camera | None:
        """Return the rectified calibration if `rectified` is "auto" and the images are assumed raw, or else None."""
        if self._options.rectified == "auto" and not self._rectified and self.streams.info_topics:
            with suppress(InputError):
                return self._parse_camera(
                    self._read_first_infos(self.streams.info_topics), self.streams.secondary_topic, True
                )
        return None

    def _read_images(self, problems: list[str]) -> Iterator[RecordedFrame | SecondaryImage]:
        """Yield frames and secondary images in bag order. Append a calibration error to `problems` if it is empty.

        As in the node, each image gets the latest preceding calibration, or the first one if none precedes it.
        """
        bag = self._bag
        streams = self.streams
        image_topic = self._image_topic
        image_count = 0
        camera = streams.camera
        infos = self._read_first_infos(streams.info_topics)
        unit_m = streams.depth_unit_m
        has_same_imager = realsense.has_same_imager(bag, image_topic, streams.secondary_topic)
        for topic, message in bag.read_messages([image_topic, streams.secondary_topic, *infos]):
            if topic in infos:
                if make_calibration_key(message) != make_calibration_key(infos[topic]):
                    infos[topic] = message
                    camera, calibration_error = self._try_parse_camera(infos, streams.secondary_topic)
                    problems += [calibration_error] if calibration_error and not problems else []
            elif topic == image_topic:
                origin = f"{image_topic}, message {image_count}"
                header = message.header
                yield RecordedFrame(
                    read_stamp_ns(header.stamp), message, camera, origin, frame_id=header.frame_id, depth_unit_m=unit_m
                )
                image_count += 1
            else:
                if has_same_imager:
                    message.header.frame_id = bag.read_first_message(image_topic).header.frame_id
                yield SecondaryImage(read_stamp_ns(message.header.stamp), message)
        if image_count < bag.message_counts[image_topic]:
            raise InputError(
                f"The bag is damaged: only {image_count} of the {bag.message_counts[image_topic]} indexed images on "
                f"{image_topic} could be read"
            )


def _compute_normalised_intrinsics(info: Any) -> Array:
    """Return (fx, fy, cx, cy) divided by the image size, as (2, 4): for the raw and the rectified image."""
    cameras = [parse_camera_info(info, rectified) for rectified in (False, True)]
    return np.array(
        [(camera.K[:2] / [[camera.width], [camera.height]])[[0, 1, 0, 1], [0, 1, 2, 2]] for camera in cameras]
    )
