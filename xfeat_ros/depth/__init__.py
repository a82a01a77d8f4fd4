"""The depths of keypoints, from a second camera or a depth image."""
