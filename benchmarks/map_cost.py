"""Measures the cost of `GlobalMap` on a stereo or RGB-D recording: `python benchmarks/map_cost.py INPUT`."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from robustness import has_required_images

from xfeat_ros import GlobalMap, Tracker, TrackerConfig
from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.global_map.localiser import BURST_PERIOD_NS, CONFIRMATION_COUNT
from xfeat_ros.global_map.map_file import read_map, write_map
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions

KEYFRAME_COUNTS = (500, 5000)
QUERY_COUNT = 30


def track_recording(path: Path, global_map: GlobalMap, frame_count: int | None) -> tuple[float, float, list]:
    """Return the tracker's and the map's CPU time a frame in ms, and (result, image) of every twentieth frame."""
    recording = open_recording(path, ReadOptions())
    tracker = Tracker(None, TrackerConfig(sensor=recording.sensor, threads=1))  # One thread separates the two times.
    times_s, samples = [], []
    for frame in islice(recording.frames, frame_count):
        if has_required_images(frame, recording.sensor):
            images = frame.decode_images(recording.sensor)
            tracker.camera = global_map.camera = frame.camera
            start_s = time.process_time()
            result = tracker.track(stamp_ns=frame.stamp_ns, **images)
            tracked_s = time.process_time()
            global_map.add_frame(result, images["image"])
            times_s.append((tracked_s - start_s, time.process_time() - tracked_s))
            samples += [(result, images["image"])] if result.frame_index % 20 == 0 and result.pose is not None else []
    return *(1000 * np.mean(times_s[1:], axis=0)), samples  # The first frame compiles the networks.


def write_padded_map(source: Path, path: Path, keyframe_count: int) -> None:
    """Write the map `source`, with distant keyframes of negated descriptors added up to `keyframe_count`."""
    tables = read_map(source)
    indices = np.flatnonzero(tables.keyframes["point_count"])
    for index in np.resize(indices, max(0, keyframe_count - len(tables.keyframes))):
        points = tables.points[index].copy()
        points["descriptor"] *= -1
        pose = build_transform(np.eye(3), np.array([1e5, 0, 0]))
        tables.add_keyframe(0, tables.main_component, pose, points, -tables.retrieval_index.descriptors[index])
    write_map(path, tables)


def measure_query_ms(global_map: GlobalMap, samples: list) -> float:
    """Return the median CPU time of the queries of cold starts, including the network."""
    times_ms = []
    for result, image in samples[:: max(1, len(samples) // QUERY_COUNT)][::-1]:  # Each earlier frame is a cold start.
        for index in range(CONFIRMATION_COUNT):  # The camera stands still, and each frame is due for a query.
            still_result = replace(result, frame_index=result.frame_index + index, stamp_ns=index * BURST_PERIOD_NS)
            start_s = time.process_time()
            global_map.add_frame(still_result, image)
            times_ms.append(1000 * (time.process_time() - start_s))
    return statistics.median(times_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--frames", type=int, help="use only this many")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path, padded_path = Path(directory, "site.map"), Path(directory, "padded.map")
        tracker_ms, map_ms, samples = track_recording(args.input, global_map := GlobalMap(None), args.frames)
        print(f"Mapping: {map_ms:.2f} ms of CPU time a frame, {map_ms / tracker_ms:.0%} of the tracker's")
        global_map.save(path)
        start_s = time.perf_counter()
        global_map = GlobalMap.load(path, None)
        load_s = time.perf_counter() - start_s
        print(f"{global_map.keyframe_count} keyframes, {path.stat().st_size / 1e6:.1f} MB, read in {load_s:.2f} s")
        tracker_ms, map_ms, _ = track_recording(args.input, global_map, args.frames)
        print(f"Localisation: {map_ms:.2f} ms of CPU time a frame, {map_ms / tracker_ms:.0%} of the tracker's")
        for keyframe_count in KEYFRAME_COUNTS:
            write_padded_map(path, padded_path, keyframe_count)
            query_ms = measure_query_ms(GlobalMap.load(padded_path, global_map.camera), samples)
            print(f"A query at {keyframe_count} keyframes: {query_ms:.1f} ms")


if __name__ == "__main__":
    main()
