"""A SLAM back end on GTSAM, for any sensor: `python examples/back_end`. It publishes `back_end/path`."""

import time
from contextlib import suppress

import gtsam
import numpy as np
import rclpy
from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion
from graph import Graph
from keyframes import Keyframe
from nav_msgs.msg import Path
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Header
from xfeat_ros.msg import Features, Matches

QUEUE_DEPTH = 2000  # Messages queue up during an optimisation.
IDLE_RATIO = 2  # Idle time per unit of optimisation time, which leaves CPU time for the front-end.
MAP_FROM_FIRST_CAMERA = gtsam.Pose3(gtsam.Rot3(np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])), np.zeros(3))


class BackEnd(Node):
    def __init__(self) -> None:
        super().__init__("back_end")
        self._graph = Graph()
        self._previous_matches = None
        self._has_changed = False
        self._next_optimisation_s = 0.0
        self._descriptors: dict[int, np.ndarray] = {}  # The two topics arrive in either order.
        latched = QoSProfile(depth=QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._path_publisher = self.create_publisher(Path, "~/path", QoSProfile(depth=1, durability=latched.durability))
        self.create_subscription(Matches, "xfeat/matches", self._on_matches, QUEUE_DEPTH)
        self.create_subscription(Features, "xfeat/keyframe", self._on_features, latched)
        self.create_timer(0.5, self._optimise)

    def _on_matches(self, message: Matches) -> None:
        previous = self._previous_matches
        self._previous_matches = message
        if previous is None:
            print(f"The first frame is {message.frame_index}", flush=True)
        if previous and (message.frame_index <= previous.frame_index or _has_unit_changed(previous, message)):
            self._graph = Graph()
            self._descriptors = {
                index: descriptors for index, descriptors in self._descriptors.items() if index == message.frame_index
            }
        self._graph.update_odometry(message)
        if message.is_keyframe and message.state < Matches.LOST:
            self._graph.add_keyframe(message)
            self._has_changed = True
            self._attach_descriptors(message.frame_index)

    def _on_features(self, message: Features) -> None:
        self._descriptors[message.frame_index] = np.reshape(message.descriptors, (-1, message.descriptor_size))
        self._attach_descriptors(message.frame_index)

    def _attach_descriptors(self, frame_index: int) -> None:
        """Attach descriptors to the keyframe once both of its messages have arrived, and search for a loop closure."""
        keyframe = self._graph.keyframes.get(frame_index)
        if keyframe and keyframe.descriptors is None and frame_index in self._descriptors:
            keyframe.descriptors = self._descriptors.pop(frame_index)
            self._has_changed = True
            self._graph.detect_loop(keyframe)

    def _optimise(self) -> None:
        if (
            not self._has_changed
            or not self._graph.keyframes
            or (start_s := time.monotonic()) < self._next_optimisation_s
        ):
            return
        self._graph.optimise()
        poses = list(map(_to_pose_stamped, self._graph.keyframes.values()))
        self._path_publisher.publish(Path(header=poses[-1].header, poses=poses))
        self.get_logger().info(f"{len(poses)} keyframes, {len(self._graph.loops)} loops")
        self._has_changed = False
        self._next_optimisation_s = start_s + (1 + IDLE_RATIO) * (time.monotonic() - start_s)


def _has_unit_changed(previous: Matches, message: Matches) -> bool:
    """Return True if `message` starts a segment whose length unit may differ from that of `previous`."""
    return message.segment != previous.segment and not (message.metric and previous.metric)


def _to_pose_stamped(keyframe: Keyframe) -> PoseStamped:
    pose = MAP_FROM_FIRST_CAMERA.compose(keyframe.pose)
    (x, y, z) = pose.translation()
    rotation = pose.rotation().toQuaternion()
    return PoseStamped(
        header=Header(stamp=keyframe.message.header.stamp, frame_id="map"),
        pose=Pose(
            position=Point(x=x, y=y, z=z),
            orientation=Quaternion(x=rotation.x(), y=rotation.y(), z=rotation.z(), w=rotation.w()),
        ),
    )


if __name__ == "__main__":
    rclpy.init()
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(BackEnd())
