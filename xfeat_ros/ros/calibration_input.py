"""Builds the camera model from the `CameraInfo` messages that the node receives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rclpy.node import Node

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.camera_info import is_rectified, parse_camera_infos
from xfeat_ros.io.rectified_check import RECTIFIED_IMAGES_NOTICE, RectifiedCheck
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class CameraInfoVersion:
    """A `CameraInfo` that compares by identity. A new instance means that the calibration has changed."""

    message: Any


class CalibrationInput:
    def __init__(self, node: Node, extrinsics: ExtrinsicsLookup) -> None:
        self._node = node
        self._extrinsics = extrinsics
        self.problem = ""
        self.rectified_check = RectifiedCheck(None, None)
        self._cache_key: list[object] = []
        self._rectified: bool | None = None
        self._cameras: tuple[Camera | None, Camera | None] = None, None  # (configured, rectified alternative)

    def resolve_camera(
        self, config: NodeConfig, image_topic: str, infos: dict[str, CameraInfoVersion], frame_ids: Sequence[str]
    ) -> Camera | None:
        """Return the camera that `infos` describe, or None with the cause in `problem`.

        `infos` is keyed by topic. `frame_ids` are those of the latest image pair, and are empty before the first.
        """
        if (rectified := is_rectified(config.rectified, image_topic)) != self._rectified:
            self._rectified = rectified
            interpretation = "rectified, with P" if rectified else "raw, with K and D"
            self._node.get_logger().info(f"Treating {image_topic} as {interpretation} (rectified: {config.rectified})")
        stereo_frame_ids = frame_ids[: 2 * (len(infos) - 1)]
        cache_key = [rectified, config.rectified, config.optical_frame, *infos.values(), *stereo_frame_ids]
        # A failure is retried, since TF may have received the baseline in the meantime.
        if cache_key != self._cache_key or self._cameras[0] is None:
            self._cameras = self._parse_cameras(infos, frame_ids, rectified, config.rectified == "auto")
            self._cache_key = cache_key
            self.rectified_check = RectifiedCheck(*self._cameras)
        if self.rectified_check.is_rectified and self._cameras[0] is not self._cameras[1]:
            self._node.get_logger().warning(
                f"{RECTIFIED_IMAGES_NOTICE} Set rectified to true or false to disable this detection."
            )
            self._cameras = self._cameras[1], self._cameras[1]
        if self._cameras[0]:
            self.problem = ""
        return self._cameras[0]

    def _parse_cameras(
        self, infos: dict[str, CameraInfoVersion], frame_ids: Sequence[str], rectified: bool, may_be_rectified: bool
    ) -> tuple[Camera | None, Camera | None]:
        """Return (camera, rectified_camera), or (None, None) with the cause in `problem`.

        `rectified_camera` is the alternative for raw images that `may_be_rectified`, and otherwise None.
        """
        messages = [info.message for info in infos.values()]

        def lookup_right_from_left() -> Array:
            left_frame_id, right_frame_id = frame_ids or [message.header.frame_id for message in messages]
            return self._extrinsics.frames.lookup_right_from_left(left_frame_id, right_frame_id, 0)

        try:
            camera = parse_camera_infos(messages, rectified, frame_ids, lookup_right_from_left)
        except InputError as error:
            self.problem = f"No pose: in the CameraInfo on {' and '.join(infos)}, {error}."
            return None, None
        if may_be_rectified and not rectified:
            with suppress(InputError):
                return camera, parse_camera_infos(messages, True, frame_ids, lookup_right_from_left)
        return camera, None
