"""Reads video files, which contain no calibration."""

from collections.abc import Iterator
from pathlib import Path

import cv2

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.recording import RecordedFrame, Recording
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import check_size

MIN_FRAME_COUNT_FRACTION = 0.98  # Some containers only estimate their number of frames.


def open_video(path: Path, camera: Camera | None) -> Recording:
    """Return the video at `path` as a monocular recording whose frames have `camera`."""
    # Use only FFmpeg, and an absolute path, so that the name is never interpreted as a file pattern or a URL.
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    if not capture.isOpened():
        raise InputError(f"{path} is neither a bag nor a video that can be read")
    check_size(int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)))
    frame_count = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return Recording(_read_video_frames(path, capture, frame_count, camera), frame_count or None)


def _read_video_frames(
    path: Path, capture: cv2.VideoCapture, expected_count: int, camera: Camera | None
) -> Iterator[RecordedFrame]:
    """Yield the frames of `capture`. Raise `InputError` if it ends well before `expected_count` frames."""
    period_ns = round(1e9 / (capture.get(cv2.CAP_PROP_FPS) or 30))
    frame_count = 0
    stamp_ns = -period_ns
    while (read_result := capture.read())[0]:
        reported_ns = round(capture.get(cv2.CAP_PROP_POS_MSEC) * 1e6)
        stamp_ns = reported_ns if reported_ns > stamp_ns else stamp_ns + period_ns  # Some OpenCV releases report 0.
        yield RecordedFrame(stamp_ns, RawImage.from_array(read_result[1]), camera, f"{path}, frame {frame_count}")
        frame_count += 1
    # A variable-rate video reports its duration times a nominal rate as its frame count, so check the duration too.
    if max(frame_count, stamp_ns / period_ns + 1) < MIN_FRAME_COUNT_FRACTION * expected_count - 1:
        raise InputError(f"{path} is damaged: it ends after {frame_count} of {expected_count} frames")
