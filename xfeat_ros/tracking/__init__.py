"""The tracker: its state machine, motion model, pose estimation, keyframe policy and relocalisation."""
