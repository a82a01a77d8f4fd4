"""Times the stages of a frame."""

import time

STAGES = ("prepare", "extract", "match", "pose")


class Stopwatch:
    """Accumulates the time of each of `STAGES` in `timings_ms`. It starts in the first stage."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.timings_ms = dict.fromkeys(STAGES, 0.0)
        self._stage = STAGES[0]
        self._start_s = time.perf_counter()

    def start_stage(self, stage: str) -> None:
        """Add the time since the last call to the current stage, and switch to `stage`."""
        now_s = time.perf_counter()
        self.timings_ms[self._stage] += 1e3 * (now_s - self._start_s)
        self._stage = stage
        self._start_s = now_s
