"""Draws each frame's inliers on the camera's own image, with cv_bridge, and publishes that on `drawn`."""

import cv2
import message_filters
import numpy as np
import rclpy
from cv_bridge import CvBridge
from sensor_msgs.msg import Image
from xfeat_ros.msg import Matches


def draw_inliers(image: Image, matches: Matches) -> None:
    canvas = bridge.imgmsg_to_cv2(image, "bgr8").copy()
    endpoints = [np.reshape(points, (-1, 2)) for points in (matches.keyframe_points, matches.points)]
    lines = np.rint(np.stack(endpoints, axis=1)[np.array(matches.inliers, bool)]).astype(np.int32)
    cv2.polylines(canvas, list(lines), False, (0, 255, 0))
    output_message = bridge.cv2_to_imgmsg(canvas, "bgr8")
    output_message.header = image.header
    publisher.publish(output_message)


rclpy.init()
node = rclpy.create_node("draw_matches")
bridge = CvBridge()
publisher = node.create_publisher(Image, "drawn", 1)
topics = ((Image, "camera/image_raw"), (Matches, "xfeat/matches"))
subscribers = [message_filters.Subscriber(node, message_type, topic) for message_type, topic in topics]
# Matches carry their image's header, so the stamps are equal.
message_filters.TimeSynchronizer(subscribers, 30).registerCallback(draw_inliers)
rclpy.spin(node)
