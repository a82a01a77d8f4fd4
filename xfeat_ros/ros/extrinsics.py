"""Looks up the transforms between the camera and the robot's other frames in TF."""

from importlib.util import find_spec
from typing import Any

from rclpy.node import Node
from rclpy.time import Time

from xfeat_ros.io.frames import CameraFrames
from xfeat_ros.io.messages import build_pose_matrix
from xfeat_ros.ros.adaptive_subscription import drain_subscription
from xfeat_ros.ros.callback_groups import PolledCallbackGroup
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import StampHistory


class ExtrinsicsLookup:
    def __init__(self, node: Node, config: NodeConfig) -> None:
        self._node = node
        self._stamps = StampHistory()
        self._buffer: Any = None
        self.configure(config)

    def configure(self, config: NodeConfig) -> None:
        """Apply `config`. Subscribe to TF only if `config` needs it, as a high-rate /tf costs CPU time."""
        self.frames = CameraFrames(self._lookup_transform, config.optical_frame)
        camera_needs_tf = config.sensor == "stereo" or (config.sensor == "rgbd" and config.base_frame)
        needs_tf = camera_needs_tf or config.imu_topic or config.wheel_odom_topic or config.map_mode != "off"
        if self._buffer is None and needs_tf and find_spec("tf2_ros"):
            self._buffer = import_tf2_ros("TF").Buffer()
            self._listener = import_tf2_ros("TF").TransformListener(self._buffer, self._node)
            # Each lookup takes the new messages. The executor would wake for every one, including the node's own.
            self._listener.tf_sub.callback_group = PolledCallbackGroup()

    def record_stamp(self, stamp_ns: int) -> None:
        """Clear the TF buffer if the image stamps have jumped back, as it would reject the older transforms."""
        self._stamps.add(stamp_ns)
        if self._stamps.has_jumped_back and self._buffer:
            drain_subscription(self._listener.tf_sub)
            self._buffer.clear()

    def _lookup_transform(self, target: str, source: str, stamp_ns: int) -> Array:
        """Return target_from_source (4, 4) at `stamp_ns`, or else the latest. Raise `InputError` if TF has neither."""
        tf2_ros = import_tf2_ros(f"looking up {target!r} from the image's frame")
        drain_subscription(self._listener.tf_sub)
        last_error = None
        for time in (Time(nanoseconds=stamp_ns), Time()):
            try:
                transform = self._buffer.lookup_transform(target, source, time).transform
                return build_pose_matrix(transform.translation, transform.rotation)
            except tf2_ros.TransformException as error:
                last_error = error
        raise InputError(f"TF does not join {target!r} to the image's frame {source!r} ({str(last_error).strip('. ')})")


def import_tf2_ros(required_by: str) -> Any:
    """Return the `tf2_ros` module. If it is not installed, raise an `InputError` that names `required_by`."""
    try:
        import tf2_ros
    except ImportError:
        raise InputError(f"{required_by} needs the ROS package tf2_ros_py") from None
    return tf2_ros
