"""The content of a map. Its tables are packed and little-endian, as in the map file."""

from dataclasses import dataclass, field

import numpy as np

from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.global_map.uncertain_pose import UncertainPose
from xfeat_ros.global_map.view import View
from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL
from xfeat_ros.matching.retrieval import RetrievalIndex
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.tiles import select_uniformly

MAX_POINT_COUNT = 768  # of a keyframe
MIN_DISTANCE_M = 0.01
MIN_INVERSE_DEPTH_SIGMA = 1e-4  # Smaller values would underflow in float16.

KEYFRAME = np.dtype(
    [
        ("stamp_ns", "<i8"),
        ("camera_index", "<i4"),  # into a rig
        ("component", "<i4"),  # the index of the keyframe that is held fixed in its connected component
        ("point_count", "<i4"),  # zero if older keyframes have the same view
        ("scene_distance_m", "<f4"),  # the median distance of what it saw
        ("pose", "<f8", (4, 4)),  # map from camera
    ]
)
EDGE = np.dtype(
    [
        ("source", "<i4"),
        ("target", "<i4"),
        ("is_loop", "u1"),  # Otherwise it is from odometry.
        ("pose", "<f8", (4, 4)),  # source from target
        ("covariance", "<f8", (6, 6)),  # along the target's axes
    ]
)
POINT = np.dtype(
    [
        ("ray", "<f4", (3,)),  # unit, in its keyframe
        ("inverse_depth", "<f2"),
        ("inverse_depth_sigma", "<f2"),
        ("descriptor", "i1", (DESCRIPTOR_SIZE,)),  # of any length
    ]
)


@dataclass
class MapTables:
    """K keyframes, and the edges between them."""

    keyframes: Array = field(default_factory=lambda: np.empty(0, KEYFRAME))
    edges: Array = field(default_factory=lambda: np.empty(0, EDGE))
    points: list[Array] = field(default_factory=list)  # a table of `POINT` for each keyframe
    retrieval_index: RetrievalIndex = field(default_factory=RetrievalIndex)
    main_component: int = 0  # the only one whose place in the map's frame is known
    level_from_map: Array = field(default_factory=LEVEL_FROM_OPTICAL.copy)

    @property
    def is_in_main_component(self) -> Array:
        """(K,) bool."""
        is_main: Array = self.keyframes["component"] == self.main_component
        return is_main

    def add_keyframe(self, stamp_ns: int, component: int, pose: Array, points: Array, global_descriptor: Array) -> None:
        row = stamp_ns, 0, component, len(points), compute_scene_distance(points), pose
        self.keyframes = np.append(self.keyframes, np.array(row, KEYFRAME))
        self.points.append(points)
        self.retrieval_index.add_descriptor(global_descriptor)

    def remove_points(self, index: int) -> None:
        self.points[index] = np.empty(0, POINT)
        self.keyframes["point_count"][index] = 0

    def find_nearby(self, pose: Array, count: int, is_allowed: Array, max_distance: float) -> list[int]:
        """Return at most `count` keyframes of `is_allowed` (K,) within `max_distance` of `pose`, the nearest first."""
        distances = compute_view_distances(self.keyframes["pose"], self.keyframes["scene_distance_m"], pose)
        indices = np.flatnonzero(is_allowed & (distances < max_distance))
        nearest: list[int] = indices[np.argsort(distances[indices])[:count]].tolist()
        return nearest


def build_edge(source: int, target: int, source_from_target: UncertainPose, is_loop: bool) -> Array:
    """Return a table (1,) of `EDGE`."""
    return np.array([(source, target, is_loop, *source_from_target)], EDGE)


def compute_view_distances(poses: Array, scene_distances_m: Array | float, pose: Array) -> Array:
    """Return by about how many radians the views (K,) from `poses` (K, 4, 4) differ from that from `pose`."""
    cosines = (np.einsum("kij,ij->k", poses[:, :3, :3], pose[:3, :3]) - 1) / 2
    parallaxes = np.linalg.norm(poses[:, :3, 3] - pose[:3, 3], axis=1) / scene_distances_m
    distances: Array = np.hypot(np.arccos(cosines.clip(-1, 1)), parallaxes)
    return distances


def compute_scene_distance(points: Array) -> float:
    return 1 / max(MIN_INVERSE_DEPTH_SIGMA, float(np.median(points["inverse_depth"].astype(float))))


def build_points(view: View) -> Array:
    """Return the table of `POINT` for at most `MAX_POINT_COUNT` keypoints of `view` that have a depth."""
    positions = view.depths.positions
    distances = np.linalg.norm(positions, axis=1)
    relative_sigmas = view.depths.sigmas / np.abs(positions[:, 2]).clip(1e-9)
    rays = view.observations["bearing"]
    indices = np.flatnonzero((distances > MIN_DISTANCE_M) & np.isfinite(distances + relative_sigmas + rays[:, 0]))
    indices = indices[select_uniformly(view.pixels[indices], np.linspace(2, 1, len(indices)), MAX_POINT_COUNT)]
    descriptors = view.descriptors[indices]
    points = np.empty(len(indices), POINT)
    points["ray"] = rays[indices]
    points["inverse_depth"] = 1 / distances[indices]
    points["inverse_depth_sigma"] = (relative_sigmas[indices] / distances[indices]).clip(MIN_INVERSE_DEPTH_SIGMA)
    points["descriptor"] = np.rint(127 * descriptors / np.abs(descriptors).max(axis=1, keepdims=True).clip(1e-9))
    return points


def decode_descriptors(points: Array) -> Array:
    """Return the unit descriptors (N, 64) of a table of `POINT`."""
    descriptors: Array = points["descriptor"].astype(np.float32)
    descriptors /= np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors)).clip(1)[:, None]
    return descriptors
