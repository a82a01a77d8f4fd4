"""Measures the time of each stage of a frame."""

import time
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scaling import CLIPS_BY_SENSOR, PERIOD_S, WARM_UP_FRAMES, read_raw_frames

from xfeat_ros import Tracker, TrackerConfig
from xfeat_ros.features.network import Network
from xfeat_ros.mapping import mapper


def measure_stage_times_ms(data_directory: Path, sensor: str) -> dict[str, float]:
    """Return each stage's median time over the non-keyframes, then a keyframe's extra time and its mapping time."""
    tracker = Tracker(None, TrackerConfig(sensor=sensor))
    latest_call_ms = Counter()
    rows_by_is_keyframe = {False: [], True: []}

    def measure_calls(owner: object, name: str) -> AbstractContextManager[object]:
        """Patch the function `name` of `owner` to store the duration of each call in `latest_call_ms[name]`."""
        function = getattr(owner, name)

        def wrapper(*arguments: object) -> object:
            start_s = time.perf_counter()
            result = function(*arguments)
            latest_call_ms[name] = 1e3 * (time.perf_counter() - start_s)
            return result

        return patch.object(owner, name, wrapper)

    with measure_calls(Network, "compute_sparse_maps"), measure_calls(mapper, "insert_keyframe"):
        for frame in list(read_raw_frames(data_directory / CLIPS_BY_SENSOR[sensor], sensor)):
            images = frame.decode_images(sensor)
            tracker.camera = frame.camera
            result = tracker.track(stamp_ns=frame.stamp_ns, **images)
            time.sleep(PERIOD_S)
            prepare_ms, extract_ms, match_ms, pose_ms = result.timings_ms.values()
            network_ms = latest_call_ms["compute_sparse_maps"]
            rows_by_is_keyframe[result.is_keyframe].append(
                [prepare_ms, network_ms, extract_ms - network_ms, match_ms, pose_ms, latest_call_ms["insert_keyframe"]]
            )
    non_keyframe_ms, keyframe_ms = (np.median(rows[WARM_UP_FRAMES:], axis=0) for rows in rows_by_is_keyframe.values())
    stage_names = "Prepare the image", "Network", "Peaks and descriptors", "Match and align", "Pose"
    return dict(zip(stage_names, non_keyframe_ms, strict=False)) | {
        "A keyframe adds": keyframe_ms[4] - non_keyframe_ms[4],
        "Its mapping, between frames": keyframe_ms[5],
    }
