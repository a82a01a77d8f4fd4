"""Publishes tracks on the topics that the VINS estimators subscribe to."""

from typing import Any

from geometry_msgs.msg import Point32
from rclpy.node import Node
from sensor_msgs.msg import ChannelFloat32, PointCloud
from std_msgs.msg import Bool

from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.outputs.vins import VinsTracks
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.tracking.result import TrackResult

RESTART_TOPICS = {"mono": "feature_tracker/restart", "fusion": "vins_restart"}


class VinsOutput:
    def __init__(self, node: Node, config: NodeConfig, history_depth: int) -> None:
        self._node = node
        self._history_depth = history_depth
        self._tracks = VinsTracks()
        self._variant = "none"
        self._publishers: list[Any] = []
        self.configure(config)

    def configure(self, config: NodeConfig) -> None:
        self._rate_hz = config.vins_rate_hz
        if config.vins == self._variant:
            return
        self._variant = config.vins
        while self._publishers:
            self._node.destroy_publisher(self._publishers.pop())
        if config.vins in RESTART_TOPICS:
            topics = (PointCloud, "feature_tracker/feature"), (Bool, RESTART_TOPICS[config.vins])
            self._publishers = [
                self._node.create_publisher(message_type, topic, self._history_depth) for message_type, topic in topics
            ]

    def publish(self, result: TrackResult, frame_id: str) -> None:
        if not self._publishers or (cloud := self._tracks.update(result, self._variant, self._rate_hz)) is None:
            return
        cloud_publisher, restart_publisher = self._publishers
        if cloud.restart:
            restart_publisher.publish(Bool(data=True))
        message = fill_message(PointCloud(), {"header": build_header_fields(result.stamp_ns, frame_id)})
        message.points = [Point32(x=x, y=y, z=1.0) for x, y in cloud.points.tolist()]
        message.channels = [
            fill_message(ChannelFloat32(name=name), {"values": values}) for name, values in cloud.channels.items()
        ]
        cloud_publisher.publish(message)
