"""The tracker as a ROS 2 node. Everything runs on the executor's single thread."""

import logging
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time_source import CLOCK_TOPIC
from rclpy.waitable import Waitable
from std_srvs.srv import Trigger

from xfeat_ros.geometry.camera import Camera
from xfeat_ros.io.messages import ResultMessages
from xfeat_ros.io.recording import Capture
from xfeat_ros.msg import Features, Matches
from xfeat_ros.ros import parameters
from xfeat_ros.ros.auxiliary_input import AuxiliarySensorInput
from xfeat_ros.ros.callback_groups import IntermittentCallbackGroup, ThrottledCallbackGroup
from xfeat_ros.ros.camera_input import MAX_STALL_TIMEOUT_S, CameraInput
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.diagnostics import DIAGNOSTICS_PERIOD_S, HealthMonitor
from xfeat_ros.ros.extrinsics import ExtrinsicsLookup
from xfeat_ros.ros.managed import ManagedNode
from xfeat_ros.ros.map_output import MapOutput
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.node_transport import NODE_NAME, NodeTransport
from xfeat_ros.ros.odometry import OdometryOutput
from xfeat_ros.ros.scheduling import FrameScheduler
from xfeat_ros.ros.vins import VinsOutput
from xfeat_ros.ros.visualisation_output import VisualisationOutput
from xfeat_ros.srv import ResetToPose
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.tracking.tracker import Tracker
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.jit import load_kernels

HISTORY_DEPTH = 50  # A subscriber that lags by more messages loses some, and does not block the node.
UPDATE_PERIOD_S = 0.2
SENSOR_POLL_PERIOD_S = 0.003  # while a frame waits for the IMU or the wheel odometry
LOG_THROTTLE_S = 5.0


class TrackerNode(ManagedNode):
    def __init__(self, transport: NodeTransport | None = None) -> None:
        """The executor must also spin `image_node`, which is this node unless `transport` needs a second one."""
        transport = transport or NodeTransport()
        with transport.apply_profile():
            super().__init__(NODE_NAME)
        self.image_node = transport.create_image_node(self)
        _forward_logs(self)
        config = parameters.declare_config(self)
        self._tracker = Tracker(None, config)
        self._extrinsics = ExtrinsicsLookup(self, config)
        self._scheduler = FrameScheduler(self, self._track_next_frame, lambda: self._camera_input.image_message_count)
        self._camera_input: CameraInput = CameraInput(
            self, self.image_node, config, self._extrinsics, self._on_frame, transport.describe_loss_remedy()
        )
        load_kernels()  # A running camera's CameraInfo arrives meanwhile.
        self._result_messages = ResultMessages()
        self._next_matches = Matches()  # It is constructed between frames, so that no result waits for that.

        self._features_publisher = self.create_publisher(Features, "~/features", HISTORY_DEPTH)
        self._matches_publisher = self.create_publisher(Matches, "~/matches", HISTORY_DEPTH)
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._keyframe_publisher = self.create_publisher(Features, "~/keyframe", latched_qos)
        self._visualisation_output = VisualisationOutput(self)
        self._auxiliary_input = AuxiliarySensorInput(self, config, self._tracker, self._extrinsics)
        self._odometry_output = OdometryOutput(
            self, config, HISTORY_DEPTH, self._extrinsics, self._auxiliary_input, self._camera_input
        )
        self._vins_output = VinsOutput(self, config, HISTORY_DEPTH)
        self._map_output = None
        if config.map_mode != "off":
            self._map_output = MapOutput(self, config, HISTORY_DEPTH, self._extrinsics)
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_service(Trigger, "~/reset", self._on_reset)
        self.create_service(ResetToPose, "~/reset_to_pose", self._on_reset_to_pose)
        self.create_service(Trigger, "~/pause", partial(self._set_paused, True))
        self.create_service(Trigger, "~/resume", partial(self._set_paused, False))
        self._is_paused = False
        self._published_level = DiagnosticStatus.WARN

        self._health_monitor = HealthMonitor(
            self._camera_input, self._auxiliary_input, self._odometry_output, self._map_output
        )
        parameters.register_config_callback(self, config, self._apply_config)
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # The timers must run while simulated time is paused.
        self.create_timer(UPDATE_PERIOD_S, self._on_update_timer, clock=steady_clock)
        self.create_timer(DIAGNOSTICS_PERIOD_S, self._on_diagnostics_timer, clock=steady_clock)
        self._sensor_poll_timer = self.create_timer(SENSOR_POLL_PERIOD_S, self._on_sensor_poll, clock=steady_clock)
        self._sensor_poll_timer.cancel()
        # Compile the network for the image size before subscribing to images. Otherwise they fill the middleware's
        # history meanwhile, and it never frees that memory.
        self._camera_input.drain_camera_infos()
        self._track_next_frame()
        self.start_lifecycle(config.autostart)

    def close_map(self) -> None:
        """Save the map, if there is one, and return when it is written. Any thread may call it."""
        if self._map_output:
            self._map_output.close()

    def destroy_node(self) -> None:
        self.close_map()
        if self.image_node is not self:
            self.image_node.destroy_node()
            self.image_node.context.shutdown()
        super().destroy_node()

    def update_activation(self) -> None:
        self._auxiliary_input.set_enabled(self.is_active and not self._is_paused)
        self._camera_input.set_enabled(self.is_active and not self._is_paused)

    def reset_state(self) -> None:
        self._tracker.reset()
        self._odometry_output.reset()
        self._is_paused = False

    def create_subscription(self, message_type: type, topic: str, *arguments: Any, **options: Any) -> Any:
        """Create a subscription, throttled if `topic` is /clock.

        rclpy would run a Python callback for each tick of simulated time. A prediction takes the latest itself.
        """
        if topic == CLOCK_TOPIC:
            options["callback_group"] = ThrottledCallbackGroup(UPDATE_PERIOD_S)
        return super().create_subscription(message_type, topic, *arguments, **options)

    def add_waitable(self, waitable: Waitable) -> None:
        """Add one of rclpy's handlers that log an incompatible QoS or type, and check it only every few seconds.

        Each publisher and subscription has them, and together they would double the cost of every callback.
        """
        waitable.callback_group = IntermittentCallbackGroup(1.5 * UPDATE_PERIOD_S, LOG_THROTTLE_S)
        super().add_waitable(waitable)

    def _on_frame(self, is_complete: bool) -> None:
        if is_complete:
            self._scheduler.track_if_idle()
        else:
            self._scheduler.schedule_tracking()

    def _on_sensor_poll(self) -> None:
        self._sensor_poll_timer.cancel()
        self._scheduler.track_if_idle()

    def _track_next_frame(self) -> bool:
        """Track or reject the oldest queued frame. Return False if no frame is ready."""
        try:
            # With only a CameraInfo, the tracker can already prepare for the image size.
            if not self._camera_input.received_frame_count:
                self._tracker.camera = self._camera_input.camera
            header = self._camera_input.next_header
            if header and not self._auxiliary_input.is_ready_for(header, self._camera_input.latest_stamp_ns):
                self._sensor_poll_timer.reset()
                return False
            if (frame := self._camera_input.pop_frame()) is None:
                return False
            if self._camera_input.calibration.problem:
                self.get_logger().warning(self._camera_input.calibration.problem, throttle_duration_sec=LOG_THROTTLE_S)
            self._track_and_publish(*frame)
        except InputError as error:
            self._health_monitor.record_rejection(f"Frame dropped: {error}")
            self.get_logger().error(f"Frame dropped: {error}", throttle_duration_sec=LOG_THROTTLE_S)
        except Exception as error:  # A failure on one frame must not terminate the node.
            self._health_monitor.record_rejection(f"Internal error: {error!r}")
            self.get_logger().error(f"Frame dropped: {traceback.format_exc()}", throttle_duration_sec=LOG_THROTTLE_S)
        return self._camera_input.received_frame_count > 0  # An error before the first frame is the CameraInfo's.

    def _track_and_publish(self, capture: Capture, camera: Camera | None) -> None:
        images = capture.decode_images(self._tracker.config.sensor)
        frame_id = capture.frame_id
        rectified_check = self._camera_input.calibration.rectified_check
        if not rectified_check.is_rectified:
            rectified_check.add_images(images["image"], images.get("right"))
            camera = self._camera_input.camera if rectified_check.is_rectified else camera
        self._tracker.camera = camera
        self._extrinsics.record_stamp(capture.stamp_ns)
        result = self._tracker.track(stamp_ns=capture.stamp_ns, **images)
        self._publish_matches(result, frame_id)
        self._odometry_output.publish(result, frame_id)
        if self._odometry_output.problem:
            self.get_logger().warning(self._odometry_output.problem, throttle_duration_sec=LOG_THROTTLE_S)
        self._vins_output.publish(result, frame_id)
        if result.is_keyframe or self._features_publisher.get_subscription_count():
            features = fill_message(Features(), self._result_messages.build_features_fields(result, frame_id))
            self._features_publisher.publish(features)
            if result.is_keyframe:
                self._keyframe_publisher.publish(features)
        self._odometry_output.publish_landmarks(result, partial(self._tracker.landmarks, wait=False))
        self._visualisation_output.publish(images["image"], result, frame_id)
        if self._map_output:
            self._map_output.add_frame(result, images["image"], camera, frame_id, self._odometry_output.origin)
        rectified_check.add_result(result)
        self._health_monitor.record_result(result)
        self._publish_diagnostics_if_level_changed()

    def _publish_matches(self, result: TrackResult, frame_id: str) -> None:
        fields = self._result_messages.build_matches_fields(result, frame_id)
        try:
            self._matches_publisher.publish(fill_message(self._next_matches, fields))
        finally:
            self._next_matches = Matches()

    def _apply_config(self, config: NodeConfig) -> None:
        """Apply `config` to every component, or raise and change nothing if it is invalid."""
        self._camera_input.create_synchroniser(config)  # only to check that message_filters is installed
        self._odometry_output.validate_config(config)
        self._auxiliary_input.validate_config(config)
        if self._map_output:
            self._map_output.validate_config(config)
        # This is the last step that can raise, and it then changes nothing. A new sensor needs another camera.
        self._tracker.configure(replace(config, sensor=self._tracker.config.sensor))
        if config.sensor != self._tracker.config.sensor:
            self._tracker.camera = None  # The next frame sets the camera of the new sensor.
            self._tracker.configure(config)
        self._extrinsics.configure(config)
        self._auxiliary_input.configure(config)
        self._odometry_output.configure(config)
        self._vins_output.configure(config)
        self._camera_input.configure(config)
        if self._map_output:
            self._map_output.configure(config)

    def _on_reset(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._tracker.reset()
        response.success = True
        response.message = "The next usable frame starts a new segment."
        return response

    def _on_reset_to_pose(self, request: ResetToPose.Request, response: ResetToPose.Response) -> ResetToPose.Response:
        try:
            if self._tracker.config.sensor == "mono" and not self._auxiliary_input.has_sensors:
                raise InputError("There is no odometry to reset: sensor is mono, with no imu_topic or wheel_odom_topic")
            self._odometry_output.reset(request.pose)
        except InputError as error:
            return ResetToPose.Response(success=False, message=f"{error}.")
        self._tracker.reset()
        return ResetToPose.Response(success=True, message="The next usable frame starts a new segment at that pose.")

    def _set_paused(self, is_paused: bool, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._is_paused = is_paused
        self.update_activation()
        return Trigger.Response(success=True, message=self._get_idle_reason() or "Processing frames")

    def _get_idle_reason(self) -> str:
        """Return why the node processes no frames, or "" if it does."""
        if not self.is_active:
            return "Not active: waiting for the lifecycle transition activate"
        return "Paused" if self._is_paused else ""

    def _on_update_timer(self) -> None:
        self._camera_input.update_subscriptions()
        self._auxiliary_input.update_subscriptions()
        self._odometry_output.publish_path()
        if self._map_output:
            self._map_output.publish_finished()
        # A frame may be waiting for a CameraInfo or a secondary image that never arrives.
        if self._camera_input.pending_frame_count:
            self._scheduler.schedule_tracking()
        self._publish_diagnostics_if_level_changed()

    def _on_diagnostics_timer(self) -> None:
        self._health_monitor.update_statistics()
        if self._camera_input.stall_duration_s > MAX_STALL_TIMEOUT_S:  # long enough for DDS discovery
            self.get_logger().warning(self._camera_input.describe_stall(), throttle_duration_sec=2 * LOG_THROTTLE_S)
        elif problem := self._camera_input.describe_image_loss():
            self.get_logger().warning(problem, throttle_duration_sec=12 * LOG_THROTTLE_S)
        self._publish_diagnostics()

    def _publish_diagnostics_if_level_changed(self) -> None:
        if self._health_monitor.compute_level(self._get_idle_reason()) != self._published_level:
            self._publish_diagnostics()

    def _publish_diagnostics(self) -> None:
        name = f"{self.get_fully_qualified_name()[1:]}: tracker"
        status = self._health_monitor.build_status(name, self._tracker.backend, self._get_idle_reason())
        self._published_level = status.level
        report = DiagnosticArray(status=[status])
        report.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(report)


def _forward_logs(node: Node) -> None:
    """Send the library's log records, such as its choice of back end, to the ROS log."""

    class RosLogHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno < logging.WARNING:  # rclpy allows only one severity per call site.
                node.get_logger().info(record.getMessage())
            else:
                node.get_logger().warning(record.getMessage())

    logger = logging.getLogger("xfeat_ros")
    logger.handlers = [RosLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
