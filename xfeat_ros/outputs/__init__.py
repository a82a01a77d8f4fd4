"""Converts tracking results to odometry, VINS feature tracks, COLMAP models and visualisations."""
