"""Programs that play a recording to a running node: the demo, and the helper of `replay.launch.py`."""
