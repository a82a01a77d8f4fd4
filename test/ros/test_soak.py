"""A short run of benchmarks/soak.py. Latency and memory are evaluated in the benchmarks, not here."""

import json
import subprocess
import sys
from pathlib import Path

import clips

SOAK_SCRIPT = Path(__file__).parents[2] / "benchmarks/soak.py"


def test_node_keeps_tracking_a_looped_bag_through_all_injected_faults(tmp_path, walk):
    bag = clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0]))
    process = subprocess.run([sys.executable, SOAK_SCRIPT, bag, "--minutes", "0.36"], capture_output=True, text=True)
    assert "Traceback" not in process.stderr
    assert "999 bytes" in process.stderr
    metrics = json.loads(process.stdout)
    assert metrics["alive"]
    assert metrics["changes"] >= 6
    assert metrics["with_pose"] > metrics["answered"] / 2 > 10
