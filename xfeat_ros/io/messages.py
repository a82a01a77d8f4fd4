"""Builds message contents as nested dicts, which the node and the bag writer convert to their own message types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xfeat_ros.depth.measurements import Depths
from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.geometry.covariance import UNKNOWN_VARIANCE
from xfeat_ros.geometry.se3 import build_transform, from_quaternion, to_quaternion
from xfeat_ros.io.camera_info import build_info_fields, build_stereo_info_fields
from xfeat_ros.io.images import get_image_fields
from xfeat_ros.io.recording import RecordedFrame
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import MODES, SENSORS

Fields = dict[str, Any]  # Omitted fields keep their defaults. Arrays are flat, and have their field's type.
UPPER_TRIANGLE = np.array([0, 1, 3])  # of a flat 2x2 matrix


def read_stamp_ns(stamp: Any) -> int:
    return int(stamp.sec) * 10**9 + int(stamp.nanosec)


def build_stamp_fields(nanoseconds: int) -> Fields:
    return dict(zip(("sec", "nanosec"), divmod(nanoseconds, 10**9), strict=True))


def build_header_fields(nanoseconds: int, frame_id: str) -> Fields:
    return {"stamp": build_stamp_fields(nanoseconds), "frame_id": frame_id}


def build_pose_fields(pose: Array | None) -> Fields:
    """Return the `geometry_msgs/Pose` fields of `pose` (4, 4), or of the identity if it is None."""
    pose = np.eye(4) if pose is None else pose
    return {
        "position": dict(zip("xyz", pose[:3, 3].tolist(), strict=True)),
        "orientation": dict(zip("xyzw", to_quaternion(pose[:3, :3]), strict=True)),
    }


def build_transform_fields(odometry: Fields) -> Fields:
    """Return the `TransformStamped` fields with the same frames and pose as the `Odometry` fields `odometry`."""
    position, orientation = odometry["pose"]["pose"].values()
    frame_fields = {name: odometry[name] for name in ("header", "child_frame_id")}
    return frame_fields | {"transform": {"translation": position, "rotation": orientation}}


def build_pose_matrix(position: Any, orientation: Any) -> Array:
    """Return the pose (4, 4) of a point and a quaternion. Raise `ValueError` for a zero or non-finite quaternion."""
    rotation = from_quaternion(orientation.x, orientation.y, orientation.z, orientation.w)
    return build_transform(rotation, np.array([position.x, position.y, position.z]))


def get_imu_readings(message: Any) -> tuple[tuple[float, float, float], ...]:
    """Return (angular velocity, linear acceleration) of a `sensor_msgs/Imu`, each as (x, y, z)."""
    return tuple((vector.x, vector.y, vector.z) for vector in (message.angular_velocity, message.linear_acceleration))


def build_camera_messages(frame: RecordedFrame, sensor: str) -> list[tuple[str, Fields]]:
    """Return the (topic, fields) that a driver would publish for `frame` on the default topics, `CameraInfo` first."""
    header = {"header": build_header_fields(frame.stamp_ns, frame.frame_id)}
    infos: Sequence[Fields] = []
    if frame.camera:
        infos = build_stereo_info_fields(frame.camera) if sensor == "stereo" else [build_info_fields(frame.camera)]
    images = {"camera": frame.image, "camera/right" if sensor == "stereo" else "camera/depth": frame.secondary_image}
    transports = {name: "/compressedDepth" if name == "camera/depth" else "/compressed" for name in images}
    return [(f"{name}/camera_info", info | header) for name, info in zip(images, infos, strict=False)] + [
        (f"{name}/image_raw{transports[name] * hasattr(image, 'format')}", get_image_fields(image) | header)
        for name, image in images.items()
        if image is not None
    ]


class ResultMessages:
    """Builds the `Features` and `Matches` fields of one tracker's results, which must be passed in order."""

    def __init__(self) -> None:
        self._keyframe_frame_id = ""

    def build_features_fields(self, result: TrackResult, frame_id: str) -> Fields:
        return _build_shared_fields(result, frame_id) | {
            "keypoints": _to_flat_float32(result.features.keypoints),
            "scores": _to_flat_float32(result.features.scores),
            "descriptor_size": DESCRIPTOR_SIZE,
            "descriptors": _to_flat_float32(result.features.descriptors),
            "track_ids": result.track_ids,
            "positions": _to_flat_float32(result.depths.positions if result.depths else np.empty(0)),
            **_build_depth_fields(result.depths),
        }

    def build_matches_fields(self, result: TrackResult, frame_id: str) -> Fields:
        keyframe_frame_id = self._keyframe_frame_id
        if result.is_keyframe:
            self._keyframe_frame_id = frame_id
        matches = result.matches
        covariance = UNKNOWN_VARIANCE * np.eye(6) if result.covariance is None else result.covariance
        return _build_shared_fields(result, frame_id) | {
            "state": int(result.state),
            "num_keypoints": result.num_keypoints,
            "processing_ms": sum(result.timings_ms.values()),
            "has_keyframe": result.keyframe_index is not None,
            "keyframe_stamp": build_stamp_fields(result.keyframe_stamp_ns or 0),
            "keyframe_frame_id": "" if result.keyframe_index is None else keyframe_frame_id,
            "keyframe_index": result.keyframe_index or 0,
            "indices": matches.indices.astype(np.uint32),
            "keyframe_indices": matches.keyframe_indices.astype(np.uint32),
            "track_ids": result.track_ids[matches.indices],
            "inliers": result.inliers.astype(np.uint8),
            "similarities": _to_flat_float32(matches.similarities),
            "points": _to_flat_float32(matches.points),
            "keyframe_points": _to_flat_float32(matches.keyframe_points),
            "point_covariances": _to_flat_float32(matches.covariances.reshape(-1, 4).take(UPPER_TRIANGLE, axis=1)),
            "bearings": _to_flat_float32(result.bearings),
            "keyframe_bearings": _to_flat_float32(result.keyframe_bearings),
            "relative_pose": {"pose": build_pose_fields(result.relative_pose), "covariance": covariance.ravel()},
            "metric": result.metric,
            "unit_translation": result.unit_translation,
            "sensor": SENSORS.index(result.sensor),
            **_build_depth_fields(result.depths and result.depths[matches.indices]),
            **_build_depth_fields(result.keyframe_depths, "keyframe_"),
            "pose": build_pose_fields(result.pose),
        }


def _build_shared_fields(result: TrackResult, frame_id: str) -> Fields:
    """Return the fields that `Features` and `Matches` have in common."""
    return {
        "header": build_header_fields(result.stamp_ns, frame_id),
        "frame_index": result.frame_index,
        "segment": result.segment,
        "is_keyframe": result.is_keyframe,
        "mode": MODES.index(result.mode),
        "width": result.size[0],
        "height": result.size[1],
    }


def _build_depth_fields(depths: Depths | None, prefix: str = "") -> Fields:
    if depths is None:
        return {}
    values = {"depths": depths.positions[:, 2], "depth_sigmas": depths.sigmas, "right_points": depths.right_points}
    return {prefix + name: _to_flat_float32(array) for name, array in values.items()}


def _to_flat_float32(values: Array) -> Array:
    return np.asarray(values, np.float32).ravel()
