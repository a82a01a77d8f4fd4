"""Ray-casts a room with exact ground truth, for the demo, `doctor` and tests. Axes: x right, y down, z forward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.recording import RecordedFrame, Recording
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.utils.arrays import Array, Double2D, Double3D, Float2D
from xfeat_ros.utils.jit import kernel

TEXTURE_SIDE = 2048
TEXTURE_PERIOD = TEXTURE_SIDE - 32  # of its repetition on a panel
TEXELS_PER_M = 200
MIP_LEVEL_COUNT = 6
SHAPE_COUNT = 22_000
BASELINE_M = 0.1
CAMERA = Camera(640, 480, np.array([[500.0, 0, 319.5], [0, 500, 239.5], [0, 0, 1]]))


@dataclass(frozen=True)
class Panel:
    """A textured rectangle: a corner and two perpendicular edges, in metres."""

    corner: ArrayLike
    edge_u: ArrayLike
    edge_v: ArrayLike


def build_box(low: ArrayLike, high: ArrayLike) -> list[Panel]:
    """Return the six faces of the axis-aligned box with the opposite corners `low` and `high`."""
    edges = np.diag(np.subtract(high, low))
    return [Panel(low + side * edges[k], edges[k - 2], edges[k - 1]) for k in range(3) for side in (0, 1)]


def build_room() -> list[Panel]:
    """Return the panels of a room around the origin, with two crates and a pillar."""
    crates = build_box((-2.2, 0.2, 2.6), (-1.0, 1.3, 3.6)) + build_box((0.3, 0.6, 2.2), (1.1, 1.3, 3.0))
    return build_box((-4, -1.8, -3), (4, 1.3, 6)) + crates + build_box((1.8, -1.8, 3.4), (2.4, 1.3, 4.0))


def build_pose(position_m: ArrayLike = (0, 0, 0), rotation_deg: ArrayLike = (0, 0, 0)) -> Array:
    """Return the pose (4, 4) with the position `position_m` and the rotation vector `rotation_deg`."""
    matrix = np.eye(4)
    matrix[:3, :3] = cv2.Rodrigues(np.radians(np.array(rotation_deg, float)))[0]
    matrix[:3, 3] = position_m
    return matrix


def compute_walk_pose(time_s: float) -> Array:
    """Return world_from_camera (4, 4) at `time_s` on a simulated hand-held loop through `build_room()`."""
    slow_wave = math.sin(0.7 * time_s)
    fast_wave = math.sin(1.9 * time_s)
    return build_pose(
        (1.1 * slow_wave, 0.08 * fast_wave, 0.7 - 0.7 * math.cos(0.7 * time_s)),
        (2 * fast_wave - 5, -16 * slow_wave, 3 * fast_wave),
    )


class Renderer:
    """Renders textured panels through `camera`, with any lens model."""

    def __init__(self, camera: Camera = CAMERA) -> None:
        self.camera = camera
        pixels = np.mgrid[: camera.height, : camera.width][::-1].reshape(2, -1).T
        self._rays = np.array(camera.unproject(pixels), float, order="C")

    def __call__(self, panels: Sequence[Panel], world_from_camera: Array) -> Array:
        """Return a BGR image (H, W, 3), black where a ray hits no panel."""
        lookups = self._compute_lookups(panels, world_from_camera)
        fine_level, coarse_level = (
            cv2.remap(_build_texture_atlas(), lookups[k], lookups[k + 1], cv2.INTER_LINEAR) for k in (0, 2)
        )
        return cv2.blendLinear(fine_level, coarse_level, 1 - lookups[4], lookups[4])

    def render_depth(self, panels: Sequence[Panel], world_from_camera: Array) -> Array:
        """Return the depth (H, W) in metres along the optical axis as float32, zero where a ray hits no panel."""
        return np.array(self._compute_lookups(panels, world_from_camera)[5])

    def _compute_lookups(self, panels: Sequence[Panel], world_from_camera: Array) -> Array:
        """Return the output of `_cast_rays` for each pixel, as (6, H, W)."""
        geometry = np.array([[panel.corner, panel.edge_u, panel.edge_v] for panel in panels], float)
        geometry[:, 0] -= world_from_camera[:3, 3]
        corner, edge_u, edge_v = (geometry @ world_from_camera[:3, :3]).swapaxes(0, 1)
        # mapping @ ray = (u, v, 1) / distance to the panel, with u and v from 0 to 1 inside the panel.
        mappings = np.ascontiguousarray(np.linalg.pinv(np.stack([edge_u, edge_v, corner], axis=2)))
        texels = np.linalg.norm(geometry[:, 1:], axis=2) * TEXELS_PER_M
        return _cast_rays(self._rays, mappings, texels, self.camera.focal_px).reshape(6, self.camera.height, -1)


@cache
def _build_texture_atlas() -> Array:
    """Return a BGR texture with its mip levels side by side.

    The texture has overlapping polygons of all sizes, which have the statistics of natural images.
    """
    rng = np.random.default_rng(1)
    texture = np.full((TEXTURE_SIDE, TEXTURE_SIDE, 3), 128, np.uint8)
    for radius in np.sort(np.minimum(150, 6 / np.sqrt(rng.uniform(1e-4, 1, SHAPE_COUNT))))[::-1]:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 7)))
        vertices = rng.uniform(0, TEXTURE_SIDE, 2) + radius * np.array([np.cos(angles), np.sin(angles)]).T
        colour = rng.uniform(30, 225) + rng.uniform(-30, 30, 3)
        cv2.fillPoly(texture, [vertices.astype(np.int32, order="C")], colour.tolist(), cv2.LINE_AA)
    atlas = np.zeros((TEXTURE_SIDE, 2 * TEXTURE_SIDE, 3), np.uint8)
    level = cv2.GaussianBlur(texture, (3, 3), 0)
    for _ in range(MIP_LEVEL_COUNT):
        left = 2 * (TEXTURE_SIDE - len(level))
        atlas[: len(level), left : left + len(level)] = level
        level = cv2.pyrDown(level)
    return atlas


@kernel
def _cast_rays(rays: Double2D, mappings: Double3D, texels: Double2D, focal_px: float) -> Float2D:
    """Return (6, N) for `rays` (N, 3): atlas (x, y) at two mip levels, the coarser level's weight, and the depth."""
    lookups = np.empty((6, len(rays)), np.float32)
    for i in range(len(rays)):
        x, y, z = rays[i, 0], rays[i, 1], rays[i, 2]
        max_inverse_distance, hit_index, hit_u, hit_v = 1e-3, -1, 0.0, 0.0
        for k in range(len(mappings)):
            inverse_distance = mappings[k, 2, 0] * x + mappings[k, 2, 1] * y + mappings[k, 2, 2] * z
            if inverse_distance > max_inverse_distance:
                u = mappings[k, 0, 0] * x + mappings[k, 0, 1] * y + mappings[k, 0, 2] * z
                v = mappings[k, 1, 0] * x + mappings[k, 1, 1] * y + mappings[k, 1, 2] * z
                if 0 <= u <= inverse_distance and 0 <= v <= inverse_distance:
                    max_inverse_distance, hit_index, hit_u, hit_v = inverse_distance, k, u, v
        if hit_index < 0:
            for j in range(6):
                lookups[j, i] = -9 if j < 4 else 0
            continue
        distance = 1 / max_inverse_distance
        normal_norm = math.sqrt(
            mappings[hit_index, 2, 0] ** 2 + mappings[hit_index, 2, 1] ** 2 + mappings[hit_index, 2, 2] ** 2
        )
        # The cosine of the angle of incidence is 1 / (distance * normal_norm).
        texels_per_px = 0.6 * TEXELS_PER_M / focal_px * distance * distance * normal_norm
        mip_level = min(math.log2(texels_per_px), MIP_LEVEL_COUNT - 1.001) if texels_per_px > 1 else 0.0
        # Each panel shows another part of the texture.
        column = hit_u * distance * texels[hit_index, 0] + 733 * hit_index
        row = hit_v * distance * texels[hit_index, 1] + 1259 * hit_index
        column -= TEXTURE_PERIOD * np.floor(column / TEXTURE_PERIOD)  # The operator % takes many times as long.
        row -= TEXTURE_PERIOD * np.floor(row / TEXTURE_PERIOD)
        for j in range(2):
            side = TEXTURE_SIDE >> (int(mip_level) + j)
            lookups[2 * j, i] = 2 * (TEXTURE_SIDE - side) + column * side / TEXTURE_SIDE
            lookups[2 * j + 1, i] = row * side / TEXTURE_SIDE
        lookups[4, i], lookups[5, i] = mip_level - int(mip_level), z * distance
    return lookups


def render_recording(frame_count: int = 150, rate_hz: int = 30, sensor: str = "mono") -> Recording:
    """Return a recording of `compute_walk_pose` through `build_room()`, whose frames are rendered lazily."""
    stamps_ns = [10**9 + index * 10**9 // rate_hz for index in range(frame_count)]
    poses = [compute_walk_pose(index / rate_hz) for index in range(frame_count)]
    renderer = Renderer()
    panels = build_room()

    def render_frame(index: int) -> RecordedFrame:
        camera = CAMERA
        secondary_image = None
        if sensor == "stereo":
            camera = replace(CAMERA, baseline=BASELINE_M)
            secondary_image = RawImage.from_array(renderer(panels, poses[index] @ build_pose((BASELINE_M, 0, 0))))
        elif sensor == "rgbd":
            secondary_image = RawImage.from_array(renderer.render_depth(panels, poses[index]))
        image = RawImage.from_array(renderer(panels, poses[index]))
        return RecordedFrame(
            stamps_ns[index], image, camera, f"rendered frame {index}", secondary_image=secondary_image
        )

    notes = ["A rendered scene with exact ground truth."]
    return Recording(
        map(render_frame, range(frame_count)), frame_count, Trajectory.from_poses(stamps_ns, poses), notes, sensor
    )
