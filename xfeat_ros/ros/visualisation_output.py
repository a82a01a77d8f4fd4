"""Publishes an image with the tracks drawn on it."""

from rclpy.node import Node
from sensor_msgs.msg import Image

from xfeat_ros.io.images import RawImage
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.outputs.drawing import draw_result
from xfeat_ros.ros.messages import fill_message
from xfeat_ros.ros.node_profile import PACED_BYTES_PER_S
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array

# An image that is still being sent is replaced by the next, so none would arrive at a rate above the pacing rate.
# Half of it is enough for VGA at 30 Hz, and leaves the rest to the features.
MAX_BYTES_PER_S = PACED_BYTES_PER_S // 2


class VisualisationOutput:
    def __init__(self, node: Node) -> None:
        self._publisher = node.create_publisher(Image, "~/tracks", 1)
        self._skipped_stamps_ns = range(0)

    def publish(self, image: Array, result: TrackResult, frame_id: str) -> None:
        """Publish if there is a subscriber, unless that would exceed `MAX_BYTES_PER_S` by the frames' stamps."""
        if not self._publisher.get_subscription_count() or result.stamp_ns in self._skipped_stamps_ns:
            return
        annotated_image = draw_result(image, result)
        fields = vars(RawImage.from_array(annotated_image)) | {"header": build_header_fields(result.stamp_ns, frame_id)}
        self._publisher.publish(fill_message(Image(), fields))
        interval_ns = annotated_image.nbytes * 10**9 // MAX_BYTES_PER_S
        # A repeated stamp is not skipped, since some cameras stamp every image with zero.
        self._skipped_stamps_ns = range(result.stamp_ns + 1, result.stamp_ns + interval_ns)
