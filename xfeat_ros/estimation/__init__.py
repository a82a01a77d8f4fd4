"""Pose estimation from correspondences: PnP, two-view geometry and the motion model."""
