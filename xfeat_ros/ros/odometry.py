"""Publishes results in the odometry frame: as odometry, a path, TF and landmarks."""

import math
import traceback
from collections.abc import Callable
from typing import Any

from geometry_msgs.msg import Pose, PoseStamped, TransformStamped
from nav_msgs.msg import Odometry, Path
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2

from xfeat_ros.io.frames import LEVEL_FROM_OPTICAL, AmbiguousOpticalFrameError
from xfeat_ros.io.messages import Fields, build_pose_matrix, build_transform_fields
from xfeat_ros.outputs.extrinsics import BaseExtrinsics
from xfeat_ros.outputs.odometry import Odometer
from xfeat_ros.ros.auxiliary_input import AuxiliarySensorInput
from xfeat_ros.ros.camera_input import CameraInput
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup, import_tf2_ros
from xfeat_ros.ros.messages import build_point_cloud, fill_message
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import CLOCK_JUMP_NS, StampHistory

MAX_PATH_POSES = 1000  # A longer path is decimated by 2.
UNSCALED_FRAME_SUFFIX = "_unscaled"  # for a mono map. Its unit is not the metre, so TF connects it to no other frame.
MAX_START_DISTANCE_M = 1e8
UNIT_CHANGES = (Reason.SCALE_FOUND, Reason.SCALE_UNKNOWN)
CAMERA_PERIOD_LIMITS_NS = (5_000_000, 1_000_000_000)  # for predictions at the camera's rate
MAX_TIMER_PERIOD_NS = 3600 * 10**9
MISSING_FRAME_PERIODS = 1.5  # A frame is missing after this many of the camera's periods.
MAX_LATENCY_NS = 500_000_000  # A frame that is published later than this after its stamp came from a backlog.
LOG_THROTTLE_S = 5.0


class OdometrySchedule:
    """Decides which frames and predictions are published, so that their stamps rise until the clock restarts."""

    def __init__(self) -> None:
        self.rate_hz = 0.0  # as odom_rate_hz
        self._frame_stamps = StampHistory()
        self._last_stamp_ns = -math.inf  # of the last published message
        self._is_last_predicted = False
        self._is_predicting = False  # The last attempt at a prediction succeeded.
        self._early_frame_count = 0  # consecutive frames that are not later than the last published frame
        self._latency_ns = 0  # from the last frame's stamp to its publication
        self._due_ns = -math.inf  # the earliest stamp of the next prediction

    @property
    def period_ns(self) -> int:
        """The interval between predictions."""
        if self.rate_hz:
            return round(min(1e9 / self.rate_hz, MAX_TIMER_PERIOD_NS))
        return round(min(max(self._frame_stamps.period_ns, CAMERA_PERIOD_LIMITS_NS[0]), CAMERA_PERIOD_LIMITS_NS[1]))

    def record_frame(self, stamp_ns: int, present_ns: int | None) -> None:
        """Record a processed frame, with or without a pose. `present_ns` is None without an IMU or wheels."""
        self._frame_stamps.add(stamp_ns)
        self._latency_ns = 0 if present_ns is None else min(max(present_ns - stamp_ns, 0), MAX_LATENCY_NS)
        is_early = stamp_ns <= self._last_stamp_ns and not self._is_last_predicted
        self._early_frame_count = self._early_frame_count + 1 if is_early else 0
        # Two early frames show that the last published stamp was an outlier, or that the camera's stamps are constant.
        if self._frame_stamps.has_restarted or self._early_frame_count > 1:
            self._last_stamp_ns = -math.inf
            self._due_ns = -math.inf

    def accept_frame(self, stamp_ns: int) -> bool:
        """Return True, and record it, if the odometry of the last recorded frame is to be published."""
        # If the samples stop, no prediction is attempted. The frames then overtake the last one.
        is_predicted = self._is_predicting and stamp_ns < self._last_stamp_ns + MISSING_FRAME_PERIODS * self.period_ns
        if stamp_ns <= self._last_stamp_ns or (self.rate_hz and is_predicted):
            return False
        self._is_predicting = False
        self._last_stamp_ns = stamp_ns
        self._is_last_predicted = False
        return True

    def select_prediction_stamp(self, present_ns: int) -> int | None:
        """Return the stamp to predict at `present_ns`, or None if no prediction is due.

        In place of missing frames, it has the frames' latency, so that the next frame is not older than it.
        """
        stamp_ns = present_ns if self.rate_hz else present_ns - self._latency_ns
        if not self.rate_hz and 0 <= stamp_ns - self._frame_stamps.latest_ns < MISSING_FRAME_PERIODS * self.period_ns:
            return None
        is_due = stamp_ns > self._last_stamp_ns and stamp_ns >= self._due_ns
        return stamp_ns if is_due or stamp_ns < self._last_stamp_ns - CLOCK_JUMP_NS else None

    def record_prediction(self, stamp_ns: int | None) -> None:
        """Record a published prediction, or with None that the tracker has none, so that frames are published."""
        self._is_predicting = stamp_ns is not None
        if stamp_ns is not None:
            # The timer runs on the steady clock. This limits the mean rate if simulated time is slower.
            self._due_ns = max(self._due_ns + self.period_ns, stamp_ns) if stamp_ns > self._last_stamp_ns else stamp_ns
            self._last_stamp_ns = stamp_ns
            self._is_last_predicted = True


class OdometryOutput:
    def __init__(
        self,
        node: Node,
        config: NodeConfig,
        history_depth: int,
        extrinsics: ExtrinsicsLookup,
        auxiliary_input: AuxiliarySensorInput,
        camera_input: CameraInput,
    ) -> None:
        self._node = node
        self._config = config
        self._auxiliary_input = auxiliary_input
        self._camera_input = camera_input
        self._odometer = Odometer(None, config.planar)
        self._odom_from_base_pose: Pose | None = None  # of the last frame with odometry, or of the last reset
        self._base_frame: str | None = None  # of the last frame with odometry; None while predictions must wait for one
        self._schedule = OdometrySchedule()
        # Constructing a message costs more than filling it.
        self._predicted_odometry = Odometry()
        self._transform = TransformStamped()
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # The node's clock is throttled if it is simulated.
        self._prediction_timer = node.create_timer(1.0, self._on_prediction_timer, clock=steady_clock)
        self._extrinsics = extrinsics
        self._odometry_publisher = node.create_publisher(Odometry, "~/odom", history_depth)
        self._path_publisher = node.create_publisher(Path, "~/path", 1)
        self._landmark_publisher = node.create_publisher(PointCloud2, "~/landmarks", 1)
        self._landmark_subscriber_count = 0
        self._is_map_update_pending = False  # The tracker applies it during the next frame.
        self._keyframe_poses: list[PoseStamped] = []
        self._latest_odometry: Odometry | None = None  # None once a path with it has been published
        self._broadcaster: Any = None
        self.validate_config(config)
        self.configure(config)

    @property
    def origin(self) -> Array | None:
        """Odom from the frame of the tracker's poses (4, 4), or None before the first odometry."""
        return self._odometer.origin

    def validate_config(self, config: NodeConfig) -> None:
        """Raise `InputError` if `odom_frame` is invalid, or if `publish_tf` is set and tf2_ros is missing."""
        if not config.odom_frame or config.odom_frame == config.base_frame:
            raise InputError(
                f"odom_frame must be non-empty and differ from base_frame {config.base_frame!r}, "
                f"not {config.odom_frame!r}"
            )
        if config.publish_tf:
            import_tf2_ros("publish_tf")

    def configure(self, config: NodeConfig) -> None:
        if config.publish_tf and self._broadcaster is None:
            self._broadcaster = import_tf2_ros("publish_tf").TransformBroadcaster(self._node)
        previous, self._config = self._config, config
        if config.planar != previous.planar:
            self.reset(self._odom_from_base_pose)
        if config.base_frame != previous.base_frame:
            self._base_frame = None
        self._schedule.rate_hz = config.odom_rate_hz
        self._restart_prediction_timer()
        self.problem = ""
        self._base_extrinsics = BaseExtrinsics(self._extrinsics.frames, config.base_frame, not config.imu_calibration)

    def reset(self, pose: Pose | None = None) -> None:
        """Clear the path, and restart the odometry with the base at `pose`, or at the origin if it is None."""
        odom_from_base = None
        if pose is not None:
            position, orientation = pose.position, pose.orientation
            distance_m = math.hypot(position.x, position.y, position.z)
            quaternion_norm = math.hypot(orientation.x, orientation.y, orientation.z, orientation.w)
            if not (distance_m < MAX_START_DISTANCE_M and 1e-6 < quaternion_norm < 1e6):
                raise InputError(
                    f"pose needs a position within {MAX_START_DISTANCE_M:g} m of the origin and a finite, non-zero "
                    f"quaternion; their norms are {distance_m:g} m and {quaternion_norm:g}"
                )
            odom_from_base = build_pose_matrix(position, orientation)
        self._odometer = Odometer(odom_from_base, self._config.planar)
        self._odom_from_base_pose = pose
        self._keyframe_poses = []
        self._latest_odometry = None

    def publish(self, result: TrackResult, frame_id: str) -> None:
        """Publish the odometry of `result`, and with `publish_tf` its transform, if it has a metric pose."""
        self._schedule.record_frame(result.stamp_ns, self._auxiliary_input.find_present_stamp_ns())
        if not self._config.odom_rate_hz:
            self._restart_prediction_timer()
        if not result.metric or result.pose is None:
            return
        try:
            base_from_camera, base_frame = self._base_extrinsics.find_base_from_camera(result, frame_id)
        except InputError as error:
            is_ambiguous = isinstance(error, AmbiguousOpticalFrameError)
            hint = "" if is_ambiguous else " Set base_frame to '' to publish the odometry of the image's frame."
            self.problem = f"No odometry: {error}.{hint}"
            self._base_frame = None
            return
        self.problem = ""
        if (fields := self._odometer.update(result, base_from_camera, self._config.odom_frame, base_frame)) is None:
            return
        self._base_frame = base_frame
        self._latest_odometry = fill_message(Odometry(), fields)
        self._odom_from_base_pose = self._latest_odometry.pose.pose
        if self._schedule.accept_frame(result.stamp_ns):
            self._publish_odometry(self._latest_odometry, fields)
        if result.is_keyframe:
            if len(self._keyframe_poses) == MAX_PATH_POSES - 1:
                del self._keyframe_poses[1::2]
            self._keyframe_poses.append(_to_pose_stamped(self._latest_odometry))

    def publish_landmarks(self, result: TrackResult, get_landmarks: Callable[[], Array]) -> None:
        """Publish the landmarks (N, 3) if the map has changed and there is a subscriber, or if there is a new one."""
        starts_segment = result.is_keyframe and result.keyframe_index is None
        has_map_changed = starts_segment or self._is_map_update_pending
        # A new map's first keyframe is inserted at once. A change of unit starts a segment within the old map.
        self._is_map_update_pending = result.is_keyframe and (not starts_segment or result.reason_code in UNIT_CHANGES)
        previous_count = self._landmark_subscriber_count
        self._landmark_subscriber_count = self._landmark_publisher.get_subscription_count()
        odom_from_map = self._odometer.origin if result.metric else LEVEL_FROM_OPTICAL
        is_due = self._landmark_subscriber_count > (0 if has_map_changed else previous_count)
        if odom_from_map is not None and is_due:
            frame_id = self._config.odom_frame + ("" if result.metric else UNSCALED_FRAME_SUFFIX)
            points = get_landmarks() @ odom_from_map[:3, :3].T + odom_from_map[:3, 3]
            self._landmark_publisher.publish(build_point_cloud(points, result.stamp_ns, frame_id))

    def publish_path(self) -> None:
        """Publish the poses of the keyframes and the latest frame, if there is a new pose and a subscriber."""
        odometry = self._latest_odometry
        if odometry is not None and self._path_publisher.get_subscription_count():
            is_keyframe = self._keyframe_poses and self._keyframe_poses[-1].header is odometry.header
            poses = self._keyframe_poses + ([] if is_keyframe else [_to_pose_stamped(odometry)])
            self._path_publisher.publish(Path(header=odometry.header, poses=poses))
            self._latest_odometry = None

    def _publish_odometry(self, odometry: Odometry, fields: Fields) -> None:
        self._odometry_publisher.publish(odometry)
        if self._config.publish_tf:
            self._broadcaster.sendTransform(fill_message(self._transform, build_transform_fields(fields)))

    def _restart_prediction_timer(self) -> None:
        if self._auxiliary_input.has_sensors:
            self._prediction_timer.timer_period_ns = self._schedule.period_ns
            self._prediction_timer.reset()
        else:
            self._prediction_timer.cancel()
            self._schedule.record_prediction(None)

    def _on_prediction_timer(self) -> None:
        try:
            self._publish_prediction()
        except Exception:  # As with a frame, a failure must not terminate the node.
            self._schedule.record_prediction(None)
            message = f"Prediction dropped: {traceback.format_exc()}"
            self._node.get_logger().error(message, throttle_duration_sec=LOG_THROTTLE_S)

    def _publish_prediction(self) -> None:
        """Publish the odometry that the IMU or the wheels give for the present time, if it is due and known."""
        config = self._config
        # A queued frame is not missing. In a replay's backlog, the samples are also far ahead of the tracker.
        is_frame_awaited = self._camera_input.next_header and (config.queue_frames or not config.odom_rate_hz)
        present_ns = self._auxiliary_input.find_present_stamp_ns()
        if present_ns is None or self._base_frame is None or is_frame_awaited:
            self._schedule.record_prediction(None)
            return
        if (stamp_ns := self._schedule.select_prediction_stamp(present_ns)) is None:
            return
        state = self._auxiliary_input.predict_state(stamp_ns)
        fields = None if state is None else self._odometer.predict(state, config.odom_frame, self._base_frame)
        self._schedule.record_prediction(None if fields is None else stamp_ns)
        if fields is not None:
            self._publish_odometry(fill_message(self._predicted_odometry, fields), fields)


def _to_pose_stamped(odometry: Odometry) -> PoseStamped:
    return PoseStamped(header=odometry.header, pose=odometry.pose.pose)
