"""The optional per-frame outputs of `eval`: a video and a bag."""

from pathlib import Path

import cv2

from xfeat_ros.evaluation.log import RunLog
from xfeat_ros.io.bags.writer import BagWriter
from xfeat_ros.io.frames import AmbiguousOpticalFrameError
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.outputs.drawing import draw_result
from xfeat_ros.outputs.extrinsics import BaseExtrinsics
from xfeat_ros.outputs.odometry import Odometer
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError, XFeatError
from xfeat_ros.utils.images import get_image_size


class VideoSink:
    """Writes a video of the tracks, with the size of the first frame and the frame rate of the first two."""

    def __init__(self, path: Path, problems: list[str]) -> None:
        self._path = path
        self._problems = problems
        self._frame_count = 0
        self._first_frame: tuple[int, Array] | None = None  # (stamp_ns, drawing)
        self._writer: cv2.VideoWriter | None = None

    def __call__(self, frame: RecordedFrame, image: Array, result: TrackResult) -> None:
        drawing = draw_result(image, result)
        self._frame_count = self._frame_count + 1
        if self._first_frame is None:
            self._first_frame = frame.stamp_ns, drawing
        else:
            self._ensure_writer(frame.stamp_ns).write(cv2.resize(drawing, get_image_size(self._first_frame[1])))

    def close(self) -> None:
        if self._first_frame:
            self._ensure_writer(self._first_frame[0]).release()
            # OpenCV does not report write errors, so verify the frame count.
            if cv2.VideoCapture(str(self._path), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != self._frame_count:
                self._path.unlink(missing_ok=True)
                self._problems.append(f"{self._path.name} could not be written completely. Check the free disk space.")

    def _ensure_writer(self, second_stamp_ns: int) -> cv2.VideoWriter:
        """Return the video writer. The first call opens it and writes the buffered first frame."""
        if self._writer is None and self._first_frame:
            period_ns = second_stamp_ns - self._first_frame[0]
            drawing = self._first_frame[1]
            rate_hz = min(240, max(1, round(1e9 / period_ns))) if period_ns > 0 else 30
            self._writer = cv2.VideoWriter(
                str(self._path), cv2.VideoWriter.fourcc(*"mp4v"), rate_hz, get_image_size(drawing)
            )
            self._writer.write(drawing)
        if self._writer is None or not self._writer.isOpened():
            raise XFeatError(f"Cannot write {self._path.name}: the disk is full, or this build of OpenCV lacks MPEG-4")
        return self._writer


class BagSink:
    """Writes to a bag what the node would publish with `publish_tf`.

    If `base_extrinsics` are unavailable at the first pose, the odometry is that of the camera, by `camera_extrinsics`.
    """

    def __init__(
        self,
        bag: BagWriter,
        base_extrinsics: BaseExtrinsics,
        camera_extrinsics: BaseExtrinsics,
        odom_frame: str,
        is_planar: bool,
        log: RunLog,
    ) -> None:
        self._bag = bag
        self._extrinsics = base_extrinsics
        self._camera_extrinsics = camera_extrinsics
        self._odom_frame = odom_frame
        self._log = log
        self._odometer = Odometer(is_planar=is_planar)

    def __call__(self, frame: RecordedFrame, _: Array, result: TrackResult) -> None:
        self._bag.write_result(result, frame.frame_id)
        if not result.metric or result.pose is None:
            return
        try:
            base_from_camera, base_frame = self._find_base_from_camera(result, frame.frame_id)
        except InputError as error:
            if (problem := f"No odometry: {error}.") not in self._log.problems:
                self._log.problems.append(problem)
            return
        if odometry := self._odometer.update(result, base_from_camera, self._odom_frame, base_frame):
            self._bag.write_odometry(odometry)

    def _find_base_from_camera(self, result: TrackResult, frame_id: str) -> tuple[Array | None, str]:
        try:
            return self._extrinsics.find_base_from_camera(result, frame_id)
        except InputError as error:
            if isinstance(error, AmbiguousOpticalFrameError) or self._odometer.origin is not None:
                raise
            self._log.notes.append(f"The odometry in the bag is the camera's, not the base's, because {error}.")
            self._extrinsics = self._camera_extrinsics
            return self._camera_extrinsics.find_base_from_camera(result, frame_id)
