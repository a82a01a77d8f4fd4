"""A test node that publishes camera messages to the node under test and collects its outputs, in a unique namespace."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import GetState
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo, Image
from xfeat_ros.msg import Matches

from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io.images import RawImage
from xfeat_ros.io.messages import build_camera_messages, build_header_fields, read_stamp_ns
from xfeat_ros.io.recording import OPTICAL_FRAME, RecordedFrame
from xfeat_ros.playback.spinning_node import SpinningNode
from xfeat_ros.ros.adaptive_subscription import format_type_name
from xfeat_ros.ros.messages import build_camera_message, fill_message

TIMEOUT_S = 120  # Only a failing test reaches it. It allows for kernel compilation on the first start.
NAMESPACE_INDICES = itertools.count()


def make_info_message(frame):
    return build_camera_message(build_camera_messages(replace(frame, image=None), "mono")[0][1])


def make_image_message(frame):
    return build_camera_message(build_camera_messages(frame, "mono")[1][1])


def get_node_statuses(rig):
    """Return the diagnostic statuses from the rig's namespace, as dicts of `message`, `level` and the key-values."""
    statuses = (array.status[0] for array in rig.diagnostics)
    return [
        {"message": status.message, "level": status.level} | {pair.key: pair.value for pair in status.values}
        for status in statuses
        if f"/{status.name}".startswith(f"{rig.get_namespace()}/")
    ]


class Rig(SpinningNode):
    def __init__(self, namespace=""):
        super().__init__("rig", namespace or f"test_{next(NAMESPACE_INDICES)}")
        self.stamps_ns = itertools.count(10**9, 10**8)
        self.matches = self.collect_messages(Matches, "xfeat/matches")
        self.diagnostics = self.collect_messages(DiagnosticArray, "/diagnostics")
        self.image_publisher = None
        self.frame_id = OPTICAL_FRAME

    @property
    def ros_args(self):
        return ["-r", f"__ns:={self.get_namespace()}"]

    def attach_node(self, node):
        """Add `node` to this rig's executor."""
        self._spin_executor.add_node(node)

    def collect_messages(self, message_type, topic, qos=100):
        """Subscribe to `topic`, and return the list to which its messages are appended."""
        messages = []
        self.create_subscription(message_type, topic, messages.append, qos)
        return messages

    def wait_until(self, condition):
        """Spin until `condition()` is true. Fail the test after `TIMEOUT_S`."""
        if not self.spin_until(condition, TIMEOUT_S):
            pytest.fail(f"the condition is still false after {TIMEOUT_S} s")

    def synchronise_with_node(self):
        """Wait until the node has discovered this rig's endpoints and has spun since the small messages sent so far.

        Each side discovers a connection independently. Endpoints are announced in order, so a response to a new client
        shows that the node has discovered all earlier endpoints.
        """
        client = self.create_client(GetState, "xfeat/get_state")
        self.wait_until(client.service_is_ready)
        # Retry, because a server drops its response if it has not discovered the client yet.
        self.wait_until(lambda: self.spin_until(client.call_async(GetState.Request()).done, 2))
        self.destroy_client(client)

    def wait_for_node(self, *publishers):
        """Wait until the node subscribes to every one of `publishers` with that publisher's type and reliability."""

        def is_subscribed(publisher):
            subscriptions = self.get_subscriptions_info_by_topic(publisher.topic_name)
            subscribed = {(info.topic_type, info.qos_profile.reliability) for info in subscriptions}
            expected = format_type_name(publisher.msg_type), publisher.qos_profile.reliability
            return publisher.get_subscription_count() and expected in subscribed

        self.wait_until(lambda: all(map(is_subscribed, publishers)) and self.count_publishers("xfeat/matches"))
        self.synchronise_with_node()

    def connect_publisher(self, message_type, topic, qos=100):
        """Create a publisher, wait until the node subscribes to it, and return it."""
        self.wait_for_node(publisher := self.create_publisher(message_type, topic, qos))
        return publisher

    def connect_camera(self, message_type=Image, topic="camera/image_raw", qos=100):
        self.image_publisher = self.connect_publisher(message_type, topic, qos)

    def publish_camera_info(self, camera=CAMERA, topic="camera/camera_info"):
        self.connect_publisher(CameraInfo, topic).publish(make_info_message(RecordedFrame(0, None, camera, "")))
        self.synchronise_with_node()

    def send_image(self, image):
        """Publish `image`, an array, `RawImage` or `CompressedImage`, and return its stamp in nanoseconds."""
        frame = RecordedFrame(
            next(self.stamps_ns), image if hasattr(image, "__dict__") else RawImage.from_array(image), CAMERA, ""
        )
        self.image_publisher.publish(make_image_message(frame))
        return frame.stamp_ns

    def connect_pair(self, sensor, camera, topics=None, qos=100):
        """Create the publishers of a stereo or RGB-D camera, and publish its `CameraInfo` messages.

        `topics` replaces the default topic names: those of the `CameraInfo` messages, then those of the two images.
        """
        self.sensor = sensor
        self.camera = camera
        blank = np.zeros((32, 32), np.uint8)
        messages = self._build_pair_messages(0, {"image": blank, "second": blank})
        topic_names = topics or list(messages)
        self.pair_publishers = [
            self.create_publisher(type(message), topic, qos)
            for topic, message in zip(topic_names, messages.values(), strict=True)
        ]
        self.wait_for_node(*self.pair_publishers)
        for publisher, info in zip(self.pair_publishers[:-2], messages.values(), strict=False):
            publisher.publish(info)
        self.synchronise_with_node()

    def send_pair(self, frame, lag_ns=0, frame_id=None):
        """Publish `frame`, a dict of the two images for `Tracker.track`, and return its stamp in nanoseconds.

        The secondary image is stamped `lag_ns` later, and has `frame_id` if that is set.
        """
        stamp_ns = next(self.stamps_ns)
        *_, image, secondary_image = self._build_pair_messages(stamp_ns, frame).values()
        header = build_header_fields(stamp_ns + lag_ns, frame_id or secondary_image.header.frame_id)
        fill_message(secondary_image, {"header": header})
        self.pair_publishers[-2].publish(image)
        self.pair_publishers[-1].publish(secondary_image)
        return stamp_ns

    def track_pair(self, frame, lag_ns=0):
        """Publish `frame` as `send_pair` does, and return the node's `Matches` for it."""
        return self.wait_for_matches(self.send_pair(frame, lag_ns))

    def _build_pair_messages(self, stamp_ns, frame):
        image, secondary_image = map(RawImage.from_array, frame.values())
        recorded = RecordedFrame(
            stamp_ns, image, self.camera, "", secondary_image=secondary_image, frame_id=self.frame_id
        )
        return {topic: build_camera_message(fields) for topic, fields in build_camera_messages(recorded, self.sensor)}

    def wait_for_matches(self, stamp_ns):
        """Wait until the latest `Matches` has the stamp `stamp_ns`, and return it."""
        self.wait_until(lambda: self.matches and read_stamp_ns(self.matches[-1].header.stamp) == stamp_ns)
        return self.matches[-1]

    def track_image(self, image):
        """Publish `image`, and return the node's `Matches` for it."""
        return self.wait_for_matches(self.send_image(image))

    def call_service(self, service_type, name, request=None):
        """Call the node's service `name`, and return the response."""
        client = self.create_client(service_type, f"xfeat/{name}")
        self.wait_until(client.service_is_ready)
        future = client.call_async(request or service_type.Request())
        self.wait_until(future.done)
        return future.result()

    def set_parameter(self, name, value):
        request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
        return self.call_service(SetParameters, "set_parameters", request).results[0]

    def wait_for_status(self, predicate=lambda status: True):
        """Return the node's next diagnostic status that satisfies `predicate`, in the form of `get_node_statuses`."""

        def find_status():
            return next(filter(predicate, get_node_statuses(self)), None)

        self.diagnostics.clear()
        self.wait_until(find_status)
        return find_status()
