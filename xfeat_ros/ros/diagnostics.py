"""Builds the node's status for `/diagnostics`."""

import math
import statistics
import time
from dataclasses import asdict

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from xfeat_ros.ros.auxiliary_input import AuxiliarySensorInput
from xfeat_ros.ros.camera_input import CameraInput
from xfeat_ros.ros.map_output import MapOutput
from xfeat_ros.ros.odometry import OdometryOutput
from xfeat_ros.tracking.result import State, TrackResult

DIAGNOSTICS_PERIOD_S = 1.0
DEPTH_TIMEOUT_S = 0.5  # Single frames without depth are harmless, and are not reported.
UNTRACKED_STATES = (State.LOST, State.PREDICTED)
FEW_DEPTHS_CAUSES = {  # by sensor, for a right or depth image that has no `depth_problem`
    "stereo": "The scene is probably too far for the baseline, or the right camera's calibration is wrong",
    "rgbd": "The scene is probably outside the depth camera's range, or depth_unit_m is wrong",
}


class HealthMonitor:
    """Counts processed and rejected frames, and collects the problems of the node's inputs and outputs."""

    def __init__(
        self,
        camera_input: CameraInput,
        auxiliary_input: AuxiliarySensorInput,
        odometry_output: OdometryOutput,
        map_output: MapOutput | None,
    ) -> None:
        self._camera_input = camera_input
        self._auxiliary_input = auxiliary_input
        self._odometry_output = odometry_output
        self._map_output = map_output
        self._sensor_problem_times_s: dict[str, float] = {}  # the last occurrence of each IMU or wheel odometry problem
        self._processed_count = 0
        self._rejected_count = 0
        self._last_result: TrackResult | None = None
        self._last_rejection_reason = ""
        self._last_loss_reason = ""
        self._last_restart_reason = ""
        self._last_result_s = -math.inf
        self._last_rejection_s = -math.inf
        self._last_depth_s = -math.inf
        self._processing_times_ms: list[float] = []
        self._rotation_only_causes: list[str] = []  # one for each such frame of a metric camera in this period
        self._rotation_only_problem = ""  # of the previous period
        self._period_start_s = time.monotonic()
        self._rate_hz = 0.0
        self._median_processing_ms = 0.0

    def record_result(self, result: TrackResult) -> None:
        self._processed_count += 1
        self._last_result = result
        self._last_result_s = time.monotonic()
        self._processing_times_ms.append(sum(result.timings_ms.values()))
        if not result.depth_problem:
            self._last_depth_s = self._last_result_s
        if result.aiding:
            recent_times_s = {
                problem: time_s for problem, time_s in self._sensor_problem_times_s.items() if self._is_recent(time_s)
            }
            self._sensor_problem_times_s = recent_times_s | dict.fromkeys(result.aiding.problems, self._last_result_s)
        if result.state in UNTRACKED_STATES:
            self._last_loss_reason = result.reason
        elif result.state is State.INITIALIZING:
            self._last_restart_reason = result.reason
        elif result.state is State.ROTATION_ONLY and result.sensor in FEW_DEPTHS_CAUSES:
            self._rotation_only_causes.append(
                result.depth_problem or f"{result.reason}. {FEW_DEPTHS_CAUSES[result.sensor]}"
            )

    def record_rejection(self, reason: str) -> None:
        self._rejected_count += 1
        self._last_rejection_reason = reason
        self._last_rejection_s = time.monotonic()

    def update_statistics(self) -> None:
        """Compute the frame rate, the median processing time and the rotation-only problem since the previous call."""
        now_s = time.monotonic()
        self._rate_hz = len(self._processing_times_ms) / (now_s - self._period_start_s)
        self._median_processing_ms = statistics.median(self._processing_times_ms or [0])
        self._rotation_only_problem = self._describe_rotation_only_frames()
        self._processing_times_ms = []
        self._rotation_only_causes = []
        self._period_start_s = now_s

    def compute_level(self, idle_reason: str) -> bytes:
        """Return the `DiagnosticStatus` level. `idle_reason` is empty unless the node is inactive or paused."""
        level: bytes = DiagnosticStatus.OK
        if idle_reason or self._camera_input.stall_duration_s or self._collect_problems() or self._last_result is None:
            level = DiagnosticStatus.WARN
        if (
            not idle_reason
            and self._last_rejection_s > self._last_result_s
            and time.monotonic() > self._last_result_s + DIAGNOSTICS_PERIOD_S
        ):
            level = DiagnosticStatus.ERROR
        return level

    def build_status(self, name: str, backend: str, idle_reason: str) -> DiagnosticStatus:
        """Return the current status. A non-empty `idle_reason` replaces its message."""
        result = self._last_result
        calibration = asdict(result.calibration) if result and result.calibration else {}
        if result and result.aiding:
            estimates = result.aiding.to_dict()
            calibration |= estimates | self._auxiliary_input.suggest_time_offsets(estimates)
        values = {
            "state": result.state.name if result else "",
            "reason": result.reason if result else "",
            "last_loss": self._last_loss_reason,
            "last_restart": self._last_restart_reason,
            "mode": result.mode if result else "",
            "segment": result.segment if result else 0,
            "keypoints": result.num_keypoints if result else 0,
            "inliers": result.num_inliers if result else 0,
            "frames_received": self._camera_input.received_frame_count,
            "frames_processed": self._processed_count,
            "frames_dropped": self._camera_input.dropped_frame_count,
            "frames_rejected": self._rejected_count,
            "frames_waiting": self._camera_input.pending_frame_count,
            "rate_hz": f"{self._rate_hz:.1f}",
            "processing_ms": f"{self._median_processing_ms:.1f}",
            "backend": backend,
        } | {key: f"{value:.4f}" for key, value in calibration.items()}
        values |= self._map_output.diagnostic_values if self._map_output else {}
        pairs = [KeyValue(key=key, value=str(value)) for key, value in values.items()]
        message = idle_reason or self._format_message()
        level = self.compute_level(idle_reason)
        return DiagnosticStatus(level=level, name=name, message=message, hardware_id="none", values=pairs)

    def _describe_rotation_only_frames(self) -> str:
        """Return a warning with the commonest cause if most frames of this period lack a translation, or else ""."""
        causes = self._rotation_only_causes
        frame_count = len(self._processing_times_ms)
        if 2 * len(causes) <= frame_count:
            return ""
        return f"ROTATION_ONLY in {len(causes)} of {frame_count} frames. No depth: {statistics.mode(causes)}"

    def _format_message(self) -> str:
        """Return the current problems as sentences, or the tracking state if there are none."""
        problems = self._collect_problems()
        if self._camera_input.stall_duration_s:
            problems.append(self._camera_input.describe_stall())
        if problems:
            return " ".join(f"{problem.rstrip('.')}." for problem in problems)
        return self._last_result.state.name if self._last_result else "Waiting for the first image"

    def _collect_problems(self) -> list[str]:
        problems = [self._camera_input.calibration.problem, self._odometry_output.problem]
        result = self._last_result
        if self._last_rejection_s > min(self._last_result_s, time.monotonic() - DIAGNOSTICS_PERIOD_S):
            problems.insert(0, self._last_rejection_reason)
        if result and result.state in UNTRACKED_STATES:
            problems.append(f"{result.state.name}: {result.reason}")
        elif self._rotation_only_problem:
            problems.append(self._rotation_only_problem)
        elif result and result.depth_problem and self._last_result_s > self._last_depth_s + DEPTH_TIMEOUT_S:
            problems.append(f"No depth: {result.depth_problem}")
        problems.append(self._camera_input.describe_image_loss())
        problems += self._auxiliary_input.problems
        problems += [self._map_output.problem] if self._map_output and result else []
        problems += [problem for problem, time_s in self._sensor_problem_times_s.items() if self._is_recent(time_s)]
        return list(filter(None, problems))

    def _is_recent(self, time_s: float) -> bool:
        """Return whether `time_s` is within the last period, so that every problem is in at least one report."""
        return time_s > time.monotonic() - DIAGNOSTICS_PERIOD_S
