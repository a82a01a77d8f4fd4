"""Extracts keypoints and descriptors from an image."""
