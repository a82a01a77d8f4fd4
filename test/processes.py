"""Wait for a condition while a child process runs."""

import time
from pathlib import Path


def wait_until(process, condition):
    """Poll until `condition()` is true. Fail if `process` exits first."""
    while not condition():
        assert process.poll() is None
        time.sleep(0.001)


def wait_until_loaded(process, library):
    """Wait until `process` has mapped a file whose path contains `library`."""
    wait_until(process, lambda: library in Path(f"/proc/{process.pid}/maps").read_text())
