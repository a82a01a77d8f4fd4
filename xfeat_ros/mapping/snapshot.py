"""The local map as plain arrays, for consumers that keep more of it than the tracker does."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.mapping.local_map import MAX_MISS_COUNT, LocalMap
from xfeat_ros.utils.arrays import Array


@dataclass(frozen=True)
class KeyframeSnapshot:
    """A keyframe with its O observations, and the L landmarks of known depth that it hosts."""

    frame_index: int
    odom_from_camera: Array
    readout_rotation: Array  # (3,) the rotation of the camera from its top row to its bottom one
    observed_ids: Array  # (O,)
    observed_rays: Array  # (O, 3) unit, with z ahead, and without rolling-shutter compensation
    row_times: Array  # (O,)
    hosted_ids: Array  # (L,)
    hosted_positions: Array  # (L, 3) in the odometry frame


@dataclass(frozen=True)
class MapSnapshot:
    camera: Camera
    metres_per_unit: float | None  # None for a mono map without a scale
    keyframes: list[KeyframeSnapshot]  # oldest first


def take_snapshot(local_map: LocalMap, metres_per_unit: float | None) -> MapSnapshot:
    """Return a copy of `local_map`, which must have a rig."""
    landmarks, observations = local_map.landmarks, local_map.observations
    assert local_map.rig is not None
    indices, positions = local_map.compute_positions(
        (landmarks["miss_count"] < MAX_MISS_COUNT) | (landmarks["observation_count"] > 2)
    )
    observed_ids = landmarks["id"].repeat(landmarks["observation_count"])
    rays = np.cross(observations["first_weight"], observations["second_weight"])
    rays *= (np.sign(rays[:, 2]) / np.linalg.norm(rays, axis=1))[:, None]
    keyframes = []
    for index, keyframe in enumerate(local_map.keyframes):
        is_observed = observations["keyframe"] == index
        is_hosted = landmarks["host"][indices] == index
        keyframes.append(
            KeyframeSnapshot(
                keyframe.frame.index,
                local_map.odom_from_cameras[index].copy(),
                local_map.readout_rotations[index].copy(),
                observed_ids[is_observed],
                rays[is_observed],
                observations["row_time"][is_observed],
                landmarks["id"][indices[is_hosted]],
                positions[is_hosted],
            )
        )
    return MapSnapshot(local_map.rig.cameras[0], metres_per_unit, keyframes)
