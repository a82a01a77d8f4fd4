"""Tracks pickled clips, in this process or as `python track_clips.py INPUT OUTPUT` on another architecture."""

import pickle
import platform
import sys
from pathlib import Path

from xfeat_ros import Tracker, TrackerConfig


def track_clip(camera, frames, settings, imu=None, imu_samples=()):
    """Return the back end's name, and the (state, pose) of each of `frames`, which are arguments of `track`."""
    tracker = Tracker(camera, TrackerConfig(threads=1, **settings), imu=imu)
    for stamp_ns, values in imu_samples:
        tracker.add_imu(stamp_ns, values[:3], values[3:])
    results = [tracker.track(**frame) for frame in frames]
    return tracker.backend, [(result.state.name, result.pose) for result in results]


if __name__ == "__main__":
    clips = pickle.loads(Path(sys.argv[1]).read_bytes())
    outputs = {name: track_clip(**clip) for name, clip in clips.items()}
    Path(sys.argv[2]).write_bytes(pickle.dumps((platform.machine(), outputs)))
