"""Prints each frame's optical flow and camera translation. It imports only the messages, not the tracker."""

import numpy as np
import rclpy
from xfeat_ros.msg import Matches


def on_matches(message: Matches) -> None:
    if message.state != Matches.TRACKING:
        print(f"frame {message.frame_index}: no translation, state {message.state}", flush=True)
        return
    inliers = np.array(message.inliers, bool)
    flow = np.reshape(np.subtract(message.points, message.keyframe_points), (-1, 2))[inliers]
    flow_px = np.median(np.linalg.norm(flow, axis=1))
    translation = message.relative_pose.pose.position
    print(
        f"frame {message.frame_index}: {len(flow)} inliers moved {flow_px:.1f} px, and the camera {translation}",
        flush=True,
    )


rclpy.init()
node = rclpy.create_node("subscriber")
node.create_subscription(Matches, "xfeat/matches", on_matches, 10)
rclpy.spin(node)
