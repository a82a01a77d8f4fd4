"""The global map in the node: `map_pose`, TF from the map to the odometry frame, `initialpose` and `save_map`."""

import math
import os
import sys
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import rclpy.task
from geometry_msgs.msg import PoseWithCovarianceStamped, TransformStamped
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from std_srvs.srv import Trigger

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.se3 import is_rigid
from xfeat_ros.global_map.uncertain_pose import UncertainPose
from xfeat_ros.io.frames import normalise_frame_id
from xfeat_ros.io.messages import build_header_fields, build_pose_fields, build_pose_matrix, build_transform_fields
from xfeat_ros.outputs.extrinsics import BaseExtrinsics
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup, import_tf2_ros
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

if TYPE_CHECKING:
    from xfeat_ros.outputs.map_worker import MapWorker

# The transform is stamped this long after its image, as AMCL's is, so that lookups at the present time succeed.
TRANSFORM_TOLERANCE_NS = 500_000_000
MIN_HINT_SIGMA_M = 0.25  # A hint often comes with a zero covariance.
MIN_HINT_SIGMA_RAD = 0.2
MAX_HINT_SIGMA = 1e3


class _PendingFrame(NamedTuple):
    estimate: Future[UncertainPose | None]
    stamp_ns: int
    segment: int
    has_pose: bool
    base_from_camera: Array | None  # None if TF lacks it
    base_frame: str
    odom_from_camera: Array | None  # by this node's own odometry


class MapOutput:
    """Create it only if `map_mode` is not off. All of its ROS calls are on the executor's thread."""

    def __init__(self, node: Node, config: NodeConfig, history_depth: int, extrinsics: ExtrinsicsLookup) -> None:
        self._node = node
        self._extrinsics = extrinsics
        self.validate_config(config)
        self._broadcaster = import_tf2_ros("map_mode").TransformBroadcaster(node)
        self.configure(config)
        self._worker = start_worker(config)
        self._pose_publisher = node.create_publisher(PoseWithCovarianceStamped, "~/map_pose", history_depth)
        node.create_subscription(PoseWithCovarianceStamped, "initialpose", self._on_initial_pose, 1)
        # The default group would take no image while a save is awaited.
        node.create_service(Trigger, "~/save_map", self._on_save, callback_group=MutuallyExclusiveCallbackGroup())
        self._pending_frames = deque[_PendingFrame]()
        self._unsent_frame: _PendingFrame | None = None  # the latest one, until a transform is sent for its stamp
        self._pending_saves: list[tuple[Future[Any], rclpy.task.Future]] = []
        self._hint: tuple[Array, float, float] | None = None  # map_from_base and its sigmas, until the next frame
        self._map_from_odom: Array | None = None
        self._localised_segment: int | None = None
        self._extrinsics_problem = ""

    @property
    def problem(self) -> str:
        """Why no pose in the map is published, or ""."""
        is_localised = self._localised_segment is not None
        return self._extrinsics_problem or ("" if is_localised else "Not localised in the map")

    @property
    def diagnostic_values(self) -> dict[str, object]:
        return {"map_localised": self._localised_segment is not None, "map_keyframes": self._worker.keyframe_count}

    def validate_config(self, config: NodeConfig) -> None:
        if not config.map_frame or config.map_frame in (config.odom_frame, config.base_frame):
            raise InputError(
                f"map_frame must be non-empty and differ from odom_frame and base_frame, not {config.map_frame!r}"
            )

    def configure(self, config: NodeConfig) -> None:
        self._config = config
        self._base_extrinsics = BaseExtrinsics(self._extrinsics.frames, config.base_frame, not config.imu_calibration)

    def close(self) -> None:
        """Save the map. Any thread may call it."""
        self._worker.close()

    def add_frame(
        self, result: TrackResult, image: Array, camera: Camera | None, frame_id: str, origin: Array | None
    ) -> None:
        """Pass a frame to the map, without waiting for it. `origin` is that of the `Odometer`."""
        base_from_camera, base_frame = self._find_base_from_camera(result, frame_id)
        if self._hint and base_from_camera is not None:
            self._worker.submit_hint(self._hint[0] @ base_from_camera, *self._hint[1:])
            self._hint = None
        odom_from_camera = None
        if origin is not None and result.metric and result.pose is not None:
            odom_from_camera = origin @ result.pose
        estimate = self._worker.submit_frame(result, image, camera, origin)
        has_pose = result.pose is not None
        self._unsent_frame = _PendingFrame(
            estimate, result.stamp_ns, result.segment, has_pose, base_from_camera, base_frame, odom_from_camera
        )
        self._pending_frames.append(self._unsent_frame)
        self.publish_finished()

    def publish_finished(self) -> None:
        """Publish the poses that the worker has finished and the transform, and answer the finished saves."""
        while self._pending_frames and self._pending_frames[0].estimate.done():
            if (frame := self._pending_frames.popleft()).has_pose:
                self._publish_pose(frame)
        # While the camera is lost the transform holds, as other odometry may go on. A new segment has to be found.
        latest = self._unsent_frame
        if (
            latest
            and self._map_from_odom is not None
            and (not latest.has_pose or latest.segment == self._localised_segment)
        ):
            self._broadcast_transform(self._map_from_odom, latest.stamp_ns)
            self._unsent_frame = None
        while self._pending_saves and self._pending_saves[0][0].done():
            self._pending_saves.pop(0)[1].set_result(None)

    def _find_base_from_camera(self, result: TrackResult, frame_id: str) -> tuple[Array | None, str]:
        try:
            base_from_camera, base_frame = self._base_extrinsics.find_base_from_camera(result, frame_id)
        except InputError as error:
            self._extrinsics_problem = f"No map pose: {error}. Set base_frame to '' for the pose of the image's frame"
            return None, ""
        self._extrinsics_problem = ""
        return np.eye(4) if base_from_camera is None else base_from_camera, base_frame

    def _publish_pose(self, frame: _PendingFrame) -> None:
        self._map_from_odom = self._localised_segment = None
        if (estimate := frame.estimate.result()) is None or frame.base_from_camera is None:
            return
        self._localised_segment = frame.segment
        map_from_base = estimate.compose(UncertainPose.from_exact(np.linalg.inv(frame.base_from_camera)))
        covariance = map_from_base.reference_covariance
        fields = {
            "header": build_header_fields(frame.stamp_ns, self._config.map_frame),
            "pose": {
                "pose": build_pose_fields(map_from_base.pose),
                "covariance": (covariance + covariance.T).ravel() / 2,
            },
        }
        self._pose_publisher.publish(fill_message(PoseWithCovarianceStamped(), fields))
        odom_from_camera = frame.odom_from_camera
        if not self._config.publish_tf:  # Another node may own the odometry frame.
            with suppress(InputError):
                lookup = self._extrinsics.frames.lookup
                odom_frame = normalise_frame_id(self._config.odom_frame)
                odom_from_camera = lookup(odom_frame, frame.base_frame, frame.stamp_ns) @ frame.base_from_camera
        if odom_from_camera is not None:
            self._map_from_odom = estimate.pose @ np.linalg.inv(odom_from_camera)

    def _broadcast_transform(self, map_from_odom: Array, stamp_ns: int) -> None:
        fields = {
            "header": build_header_fields(stamp_ns + TRANSFORM_TOLERANCE_NS, self._config.map_frame),
            "child_frame_id": self._config.odom_frame,
            "pose": {"pose": build_pose_fields(map_from_odom)},
        }
        self._broadcaster.sendTransform(fill_message(TransformStamped(), build_transform_fields(fields)))

    def _on_initial_pose(self, message: PoseWithCovarianceStamped) -> None:
        try:
            self._hint = _read_hint(message, self._config.map_frame)
        except ValueError as error:
            self._node.get_logger().warning(f"initialpose is ignored: {error}")

    async def _on_save(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        outcome, finished = self._worker.submit_save(), rclpy.task.Future(executor=self._node.executor)
        self._pending_saves.append((outcome, finished))
        await finished
        if error := outcome.exception():
            return Trigger.Response(success=False, message=f"Internal error: {error!r}")
        response.success, response.message = outcome.result()
        return response


def _read_hint(message: PoseWithCovarianceStamped, map_frame: str) -> tuple[Array, float, float]:
    """Return (map_from_base (4, 4), sigma_m, sigma_rad). Raise `ValueError` if `message` is unusable."""
    if normalise_frame_id(message.header.frame_id) not in ("", normalise_frame_id(map_frame)):
        raise ValueError(f"its frame is {message.header.frame_id!r}, and map_frame is {map_frame!r}")
    pose = build_pose_matrix(message.pose.pose.position, message.pose.pose.orientation)
    variances = np.reshape(message.pose.covariance, (6, 6)).diagonal()
    if not (is_rigid(pose) and np.isfinite(variances).all()):
        raise ValueError("its position and its covariance must be finite")
    sigma_m, sigma_rad = (math.sqrt(part.max(initial=0)) for part in np.split(variances.clip(max=MAX_HINT_SIGMA**2), 2))
    return pose, max(MIN_HINT_SIGMA_M, sigma_m), max(MIN_HINT_SIGMA_RAD, sigma_rad)


def start_worker(config: NodeConfig) -> "MapWorker":
    """Open or start the map of `config`. Raise `InputError` if it cannot be read, or could not be saved later."""
    path = Path(config.map_file).expanduser().absolute() if config.map_file else None
    is_mapping = config.map_mode == "mapping"
    if not is_mapping and path is None:
        raise InputError("map_mode localization needs a map_file")
    if is_mapping and config.sensor == "mono" and not (config.imu_topic or config.wheel_odom_topic):
        raise InputError("map_mode mapping needs metres: a stereo or rgbd sensor, or an imu_topic or wheel_odom_topic")
    if is_mapping and path and not os.access(path.resolve().parent, os.W_OK | os.X_OK):
        raise InputError(f"map_file {path} could not be saved: its directory is missing or not writable")
    # The node's entry point blocks SciPy to save memory, and the pose graph needs its solver.
    if sys.modules.get("scipy", sys) is None:
        del sys.modules["scipy"]
    from xfeat_ros.outputs.map_session import MapSession
    from xfeat_ros.outputs.map_worker import MapWorker

    is_new = is_mapping and not (path and path.exists())
    return MapWorker(MapSession(None if is_new else path, is_mapping, config), path if is_mapping else None)
