"""Tracked clips of a room, which the tests of the global map share."""

from dataclasses import replace
from functools import cache

import numpy as np
import scenes

from xfeat_ros import Camera, GlobalMap
from xfeat_ros.evaluation import scene

CAMERA = Camera(448, 320, np.array([[300.0, 0, 223.5], [0, 300, 159.5], [0, 0, 1]]))
DISTORTED_CAMERA = replace(CAMERA, D=np.array([0.02, 0, 0, 0, 0]))  # As a calibration of CAMERA, it causes drift.
PERIOD_NS = 100_000_000
LAP_FRAME_COUNT = 60
LAP_POSES = np.array([scenes.compute_circuit_pose(index / LAP_FRAME_COUNT) for index in range(LAP_FRAME_COUNT + 12)])
MAP_FROM_WORLD = np.linalg.inv(LAP_POSES[0])


def build_visit_poses(lap_fraction, count=6):
    """Return `count` poses from `lap_fraction` on, which are 30 cm and 8° off the mapped lap."""
    offset = scene.build_pose((0.2, 0.1, -0.2), (3, 7, 2))
    return np.array([scenes.compute_circuit_pose(lap_fraction + index / 200) @ offset for index in range(count)])


def track_frames(frames, camera=CAMERA):
    """Return (result, image) for each of the metric `frames`."""
    results = scenes.track_metric_frames(frames, camera, PERIOD_NS, threads=1)
    return [(result, frame["image"]) for result, frame in zip(results, frames, strict=True)]


def track_poses(poses, panels=None):
    return track_frames(scenes.render_metric_frames(panels or scene.build_room(), poses, CAMERA))


@cache
def render_lap():
    return scenes.render_metric_frames(scene.build_room(), LAP_POSES, CAMERA)


@cache
def track_lap(is_distorted=False):
    return track_frames(render_lap(), DISTORTED_CAMERA if is_distorted else CAMERA)


@cache
def build_lap_map():
    global_map = GlobalMap(CAMERA)
    add_frames(global_map, track_lap())
    return global_map


def add_frames(global_map, tracked_frames):
    return [global_map.add_frame(result, image) for result, image in tracked_frames]


def compute_errors_m(poses, true_poses):
    """Return the position errors of those of `poses`, in the lap's map, that are not None."""
    pairs = zip(poses, MAP_FROM_WORLD @ true_poses, strict=True)
    return [np.linalg.norm((pose - true_pose)[:3, 3]) for pose, true_pose in pairs if pose is not None]
