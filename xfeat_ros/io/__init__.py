"""Readers and converters for images, calibrations, messages and recordings. None of them needs ROS."""
