"""Writes ROS 2 bags: a tracker's output, or a recording as a camera would publish it."""

import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from rosbags.interfaces import Qos, QosDurability, QosHistory, QosLiveliness, QosReliability, QosTime
from rosbags.rosbag2 import StoragePlugin, Writer, WriterError

from xfeat_ros.io.bags import types
from xfeat_ros.io.messages import (
    Fields,
    ResultMessages,
    build_camera_messages,
    build_header_fields,
    build_pose_fields,
    build_transform_fields,
)
from xfeat_ros.io.recording import RecordedFrame, Recording, UnpairedImageError
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.errors import InputError, XFeatError

STORAGE_PLUGINS = {"mcap": StoragePlugin.MCAP, "sqlite3": StoragePlugin.SQLITE3}
METADATA_VERSION: Final = 8
UNSPECIFIED_DURATION = QosTime(0, 0)
LATCHED_QOS = Qos(
    QosHistory.KEEP_LAST,
    1,
    QosReliability.RELIABLE,
    QosDurability.TRANSIENT_LOCAL,
    UNSPECIFIED_DURATION,
    UNSPECIFIED_DURATION,
    QosLiveliness.AUTOMATIC,
    UNSPECIFIED_DURATION,
    False,
)


class BagWriter:
    """Writes a bag, interleaving the poses of `truth`, if any, on `/ground_truth` in stamp order."""

    def __init__(self, path: Path, truth: Trajectory | None, storage: str = "mcap") -> None:
        self._path = path
        with self._wrap_write_errors():
            self._writer = Writer(path, version=METADATA_VERSION, storage_plugin=STORAGE_PLUGINS[storage])
            self._writer.open()
        self._connections: dict[str, Any] = {}
        self._pending_ground_truth = (
            deque(zip(truth.stamps_ns.tolist(), truth.poses, strict=True)) if truth else deque()
        )
        self._result_messages = ResultMessages()
        self._time_ns = 0
        self._frame_id = ""

    def write_result(self, result: TrackResult, frame_id: str) -> None:
        self._advance_time(result.stamp_ns, frame_id)
        self._write_message(
            "/xfeat/matches", types.MATCHES, self._result_messages.build_matches_fields(result, frame_id)
        )
        features = self._result_messages.build_features_fields(result, frame_id)
        self._write_message("/xfeat/features", types.FEATURES, features)
        if result.is_keyframe:
            self._write_message("/xfeat/keyframe", types.FEATURES, features, LATCHED_QOS)

    def write_odometry(self, odometry: Fields) -> None:
        """Write `odometry` and its TF transform. Call this after `write_result` for the same frame."""
        self._write_message("/xfeat/odom", types.ODOMETRY, odometry)
        transform = types.build_message("geometry_msgs/msg/TransformStamped", build_transform_fields(odometry))
        self._write_message("/tf", types.TRANSFORMS[0], {"transforms": [transform]})

    def write_frame(self, frame: RecordedFrame, sensor: str) -> None:
        self._advance_time(frame.stamp_ns, frame.frame_id)
        for topic, fields in build_camera_messages(frame, sensor):
            message_type = (
                types.CAMERA_INFO if "k" in fields else types.COMPRESSED_IMAGE if "format" in fields else types.IMAGE
            )
            self._write_message(f"/{topic}", message_type, fields)

    def close(self) -> None:
        # Write one more pose, so that ground truth can be interpolated at the last frame's stamp.
        self._pending_ground_truth = deque(list(self._pending_ground_truth)[:1])
        if self._pending_ground_truth:
            self._advance_time(self._pending_ground_truth[0][0], self._frame_id)
        with self._wrap_write_errors():
            self._writer.close()

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        """Convert storage errors to `XFeatError`."""
        try:
            yield
        except (OSError, sqlite3.Error, WriterError) as error:
            raise XFeatError(f"Cannot write the bag {self._path.name}: {error}") from None

    def _advance_time(self, stamp_ns: int, frame_id: str) -> None:
        """Write the ground truth poses up to `stamp_ns`, and advance the bag time to it."""
        # One pose before the first frame is enough; more would only delay the start of a replay.
        while (
            not self._connections
            and len(self._pending_ground_truth) > 1
            and self._pending_ground_truth[1][0] <= stamp_ns
        ):
            self._pending_ground_truth.popleft()
        while self._pending_ground_truth and self._pending_ground_truth[0][0] <= stamp_ns:
            pose_ns, pose = self._pending_ground_truth.popleft()
            self._time_ns = max(self._time_ns, pose_ns)
            fields = {"header": build_header_fields(pose_ns, "world"), "child_frame_id": frame_id}
            self._write_message("/ground_truth", types.ODOMETRY, fields | {"pose": {"pose": build_pose_fields(pose)}})
        self._time_ns = max(self._time_ns, stamp_ns)
        self._frame_id = frame_id

    def _write_message(self, topic: str, message_type: str, fields: Fields, *qos: Qos) -> None:
        store = types.get_ros2_typestore()
        with self._wrap_write_errors():
            if topic not in self._connections:
                self._connections[topic] = self._writer.add_connection(
                    topic, message_type, typestore=store, offered_qos_profiles=qos
                )
            self._writer.write(
                self._connections[topic],
                self._time_ns,
                store.serialize_cdr(types.build_message(message_type, fields), message_type),
            )
        self._time_ns += 1  # Readers order by this time, so it must increase even when header stamps do not.


def write_recording(recording: Recording, path: Path, storage: str, raw: bool, problems: list[str]) -> Iterator[None]:
    """Write `recording` as a bag at `path`, yielding after each frame. With `raw`, images are written uncompressed.

    Unreadable frames are skipped and reported in `problems`. Unpaired frames are skipped silently.
    """
    writer = BagWriter(path, recording.truth, storage)
    is_compressed: bool | None = None
    try:
        for frame in recording.frames:
            try:
                decoded_frame = frame.decompress_images(recording.sensor)
            except InputError as error:
                problems += [] if isinstance(error, UnpairedImageError) else [f"{frame.origin}: {error}"]
                continue
            if is_compressed is None:  # ROS's tools read only these two formats.
                is_compressed = not raw and any(
                    name in getattr(frame.image, "format", "") for name in ("jpeg", "jpg", "png")
                )
            image, secondary_image = (
                original if original is not None and hasattr(original, "format") == is_compressed else decoded
                for original, decoded in (
                    (frame.image, decoded_frame.image),
                    (frame.secondary_image, decoded_frame.secondary_image),
                )
            )
            writer.write_frame(
                replace(
                    frame,
                    image=image,
                    secondary_image=decoded_frame.secondary_image if recording.sensor == "rgbd" else secondary_image,
                ),
                recording.sensor,
            )
            yield
    finally:
        writer.close()
