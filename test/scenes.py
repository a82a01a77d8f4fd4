"""Renders synthetic clips, tracks them, and computes the tracker's errors against their ground truth."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from xfeat_ros import Camera, Tracker, TrackerConfig
from xfeat_ros.evaluation import scene
from xfeat_ros.evaluation.pose_errors import compute_direction_errors_deg, compute_rotation_errors_deg
from xfeat_ros.io.trajectory import compute_relative_poses

PERIOD_NS = 33_333_333
STEREO = replace(scene.CAMERA, baseline=0.12)
# Many clips share views: the left images of stereo and RGB-D, the first frames of the walk, and those of parametrised
# tests. At 640x480, a cached image takes 0.9 MB and a depth image 1.2 MB, in each process.
CACHED_VIEW_COUNT = 96


@lru_cache(maxsize=2)
def _create_renderer(camera_arguments):
    return scene.Renderer(Camera(*camera_arguments))


@lru_cache(maxsize=CACHED_VIEW_COUNT)
def _render_view(camera_arguments, panels, pose_values, is_depth):
    """Return a read-only, noise-free image or depth image. `_render_views` builds the hashable arguments."""
    renderer = _create_renderer(camera_arguments)
    render = renderer.render_depth if is_depth else renderer
    view = render(panels, np.reshape(pose_values, (4, 4)))
    view.flags.writeable = False
    return view


def _render_views(panels, poses, camera, is_depth=False):
    """Yield the cached, read-only view from each of `poses`. A stereo `camera` shares the views of its left camera."""
    camera_arguments = camera.width, camera.height, tuple(camera.K.flat), tuple(camera.D), camera.model
    for index, pose in enumerate(poses):
        hashable_panels = tuple(
            scene.Panel(tuple(panel.corner), tuple(panel.edge_u), tuple(panel.edge_v))
            for panel in (panels(index) if callable(panels) else panels)
        )
        yield _render_view(camera_arguments, hashable_panels, tuple(pose.flat), is_depth)


def compute_circuit_pose(lap_fraction):
    """Return world_from_camera (4, 4) at `lap_fraction` of a lap around the room's centre, facing 30° outwards."""
    angle = 2 * math.pi * lap_fraction
    position_m = -1.5 * math.cos(angle), 0.1 * math.sin(3 * angle) - 0.3, 1.5 * math.sin(angle)
    return scene.build_pose(position_m, (0, 360 * lap_fraction - 30, 0))


def render_images(panels, poses, camera=scene.CAMERA, seed=0):
    """Return a BGR image with sensor noise for each world-from-camera pose in `poses`.

    `panels` is a list of `Panel`, or for a dynamic scene a function from the frame index to such a list.
    """
    rng = np.random.default_rng(seed)
    return [add_noise(view, rng) for view in _render_views(panels, poses, camera)]


def render_metric_frames(panels, poses, camera=scene.CAMERA):
    """Return keyword arguments of `Tracker.track` for each pose: `image`, and `right` if stereo or else `depth`."""
    images = render_images(panels, poses, camera)
    if camera.is_stereo:
        right_camera, right_from_left = camera.get_right_calibration()
        right_images = render_images(panels, poses @ np.linalg.inv(right_from_left), right_camera, seed=1)
        return [{"image": image, "right": right} for image, right in zip(images, right_images, strict=True)]
    depths = [view.copy() for view in _render_views(panels, poses, camera, is_depth=True)]
    return [{"image": image, "depth": depth} for image, depth in zip(images, depths, strict=True)]


def add_noise(image, rng, sigma=2):
    """Return a uint8 copy of `image` (H, W, C) with Gaussian noise of `sigma` grey levels, equal in all channels."""
    noise = sigma * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return np.clip(image + noise, 0, 255).astype(np.uint8)


def track_images(images, camera=scene.CAMERA, config=None, period_ns=PERIOD_NS):
    """Return the results of a new tracker on monocular `images`, stamped `period_ns` apart."""
    tracker = Tracker(camera, config)
    return [tracker.track(image, index * period_ns) for index, image in enumerate(images)]


def track_metric_frames(frames, camera=scene.CAMERA, period_ns=PERIOD_NS, **settings):
    """Return the results of a new stereo or RGB-D tracker on `frames` from `render_metric_frames`."""
    tracker = Tracker(camera, TrackerConfig(sensor="stereo" if "right" in frames[0] else "rgbd", **settings))
    return [tracker.track(stamp_ns=index * period_ns, **frame) for index, frame in enumerate(frames)]


def compute_max_pose_errors(results, poses):
    """Return the maximum errors (position_m, rotation_deg) of `TrackResult.pose` against `poses`, without alignment."""
    results = [result for result in results if result.pose is not None]
    estimates = np.array([result.pose for result in results])
    true_poses = (np.linalg.inv(poses[0]) @ poses)[[result.frame_index for result in results]]
    position_errors_m = np.linalg.norm((estimates - true_poses)[:, :3, 3], axis=1)
    return position_errors_m.max(), compute_rotation_errors_deg(estimates, true_poses).max()


def compute_relative_errors_deg(results, poses):
    """Return the rotation errors of all relative poses, and the direction errors of those with a translation."""
    results = [result for result in results if result.relative_pose is not None]
    poses = np.array(poses)
    true_poses = compute_relative_poses(
        poses[[result.keyframe_index for result in results]], poses[[result.frame_index for result in results]]
    )
    estimates = np.array([result.relative_pose for result in results])
    direction_errors = compute_direction_errors_deg(estimates, true_poses)[estimates[:, :3, 3].any(axis=1)]
    return compute_rotation_errors_deg(estimates, true_poses), direction_errors[np.isfinite(direction_errors)]


def format_states(results):
    """Return the first letter of each result's state, such as "ITTL" for INITIALIZING, TRACKING, TRACKING, LOST."""
    return "".join(result.state.name[0] for result in results)
