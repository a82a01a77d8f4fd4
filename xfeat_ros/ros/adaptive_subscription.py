"""A subscription that adapts its topic, message type and QoS to those of its publishers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rclpy.callback_groups import CallbackGroup
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy


@dataclass(frozen=True)
class TopicSource:
    topic: str
    message_type: type
    reliable: bool = True
    latched: bool = False

    def __str__(self) -> str:
        qos = ("reliable" if self.reliable else "best effort") + (", latched" if self.latched else "")
        return f"{self.topic} ({self.message_type.__name__}, {qos})"


class AdaptiveSubscription:
    """Subscribes to the first of `candidates` that has a publisher. A `latched` candidate also receives past messages.

    No single QoS suits every camera: a reliable subscriber receives nothing from a best-effort publisher, and a
    best-effort subscriber loses most large images of a reliable publisher.
    """

    def __init__(
        self,
        node: Node,
        candidates: list[TopicSource],
        depth: int,
        callback: Callable[[Any], None],
        callback_group: CallbackGroup | None = None,
        is_raw: bool = False,
    ) -> None:
        """With `is_raw`, `callback` receives each message serialised."""
        self.source = replace(candidates[0], latched=False)
        self.depth = depth
        self._node = node
        self._candidates = candidates
        self._callback = callback
        self._subscription: Any = None
        self._callback_group = callback_group
        self._is_raw = is_raw

    def update(self) -> None:
        """Subscribe if there is no subscription, or if the publishers' source or `depth` has changed."""
        source = next(filter(None, map(self._match_publishers, self._candidates)), self.source)
        if not self._subscription or source != self.source or self.depth != self._subscription.qos_profile.depth:
            self.close()
            self.source = source
            self._subscription = self._create_subscription()
            self._node.get_logger().info(f"Subscribed to {source}")

    def drain_queue(self) -> None:
        if self._subscription:
            drain_subscription(self._subscription)

    def close(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._subscription = None

    def describe_publishers(self) -> list[str]:
        """Return the message type, reliability and node name of each publisher of the current topic."""
        publishers = self._node.get_publishers_info_by_topic(self.source.topic)
        return [
            f"{publisher.topic_type}, {publisher.qos_profile.reliability.name}, from {publisher.node_name}"
            for publisher in publishers
        ]

    def _match_publishers(self, candidate: TopicSource) -> TopicSource | None:
        """Return `candidate` with a QoS that is compatible with all its publishers, or None if it has no publisher."""
        publishers = self._node.get_publishers_info_by_topic(candidate.topic)
        type_name = format_type_name(candidate.message_type)
        profiles = [publisher.qos_profile for publisher in publishers if publisher.topic_type == type_name]
        if not profiles:
            return None
        reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in profiles)
        latched = candidate.latched and all(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in profiles)
        return TopicSource(candidate.topic, candidate.message_type, reliable, latched)

    def _create_subscription(self) -> Any:
        qos = QoSProfile(
            depth=self.depth,
            reliability=ReliabilityPolicy.RELIABLE if self.source.reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if self.source.latched else DurabilityPolicy.VOLATILE,
        )
        return self._node.create_subscription(
            self.source.message_type,
            self.source.topic,
            self._callback,
            qos,
            callback_group=self._callback_group,
            raw=self._is_raw,
        )


def drain_subscription(subscription: Any) -> None:
    """Run the callback on the middleware's queued messages, at a fraction of the executor's cost per message.

    rclpy has no public API for this. `take_message` is the executor's call, and is the same in Humble and Jazzy.
    """
    for _ in range(subscription.qos_profile.depth):
        with subscription.handle:
            message_and_info = subscription.handle.take_message(subscription.msg_type, subscription.raw)
        if message_and_info is None:
            return
        subscription.callback(message_and_info[0])


def format_type_name(message_type: type) -> str:
    """Return the ROS name of a message class, such as "sensor_msgs/msg/Image"."""
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"
