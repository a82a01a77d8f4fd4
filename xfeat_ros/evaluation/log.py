"""The in-memory log of a run: one fixed-size row per frame, and full data for the few worst frames."""

import heapq
import math
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from xfeat_ros.evaluation.pose_errors import FrameErrors
from xfeat_ros.evaluation.references import References, compare_with_gyroscope
from xfeat_ros.evaluation.scored_path import ScoredPath
from xfeat_ros.io.messages import build_pose_matrix, read_stamp_ns
from xfeat_ros.io.sensor_clocks import IMU_CLOCK
from xfeat_ros.io.trajectory import Trajectory, compute_relative_poses
from xfeat_ros.tracking.result import Aiding, Calibration, State, TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.stopwatch import STAGES

DROPPED = len(State)  # the state of a frame that was unreadable, or that the node did not process
STATE_NAMES = (*(state.name for state in State), "DROPPED")
STATES_WITH_POSE = (State.TRACKING, State.ROTATION_ONLY, State.PREDICTED)
MAX_WORST_FRAME_COUNT = 3  # applies separately to tracked frames and to losses
MAX_PROBLEM_COUNT = 20
INTERRUPTED_MESSAGE = "Interrupted before the end."  # the entry of `RunLog.problems` after SIGINT or SIGTERM
KEYFRAME_HISTORY_LENGTH = 3
ERROR_COLUMNS = [error_field.name for error_field in fields(FrameErrors)]
ROW_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("stamp_ns", "keyframe_stamp_ns")),
        *((name, "i4") for name in ("state", "segment", "keypoints", "matches", "inliers")),
        *((name, "?") for name in ("is_keyframe", "has_keyframe", "metric")),
        *((name, "f8") for name in (*ERROR_COLUMNS, "total_ms", "latency_ms")),
        *((f"{stage}_ms", "f8") for stage in STAGES),
        ("pose", "f8", (4, 4)),
        *((name, "f8", (3, 3)) for name in ("relative_rotation", "rotation_covariance")),
        ("reason", "i2"),  # index into `RunLog.reasons`
    ]
)


@dataclass(frozen=True)
class FrameRecord:
    """The data of one frame that evaluation needs, from a `TrackResult` or a `Matches` message."""

    stamp_ns: int
    state: int
    segment: int
    is_keyframe: bool
    keyframe_stamp_ns: int | None
    keypoint_count: int
    size: tuple[int, int]
    points: Array  # (M, 2)
    keyframe_points: Array  # (M, 2)
    inliers: Array  # (M,) bool
    track_ids: Array  # (M,)
    relative_pose: Array | None
    pose: Array | None
    metric: bool
    times_ms: dict[str, float]  # "total", and each stage if known
    covariance: Array | None = None
    reason: str = ""  # This field and the next three are not available from a message.
    depth_problem: str = ""
    calibration: Calibration | None = None
    aiding: Aiding | None = None

    @classmethod
    def from_result(cls, result: TrackResult) -> "FrameRecord":
        return cls(
            result.stamp_ns,
            result.state,
            result.segment,
            result.is_keyframe,
            result.keyframe_stamp_ns,
            result.num_keypoints,
            result.size,
            result.matches.points,
            result.matches.keyframe_points,
            result.inliers,
            result.track_ids[result.matches.indices],
            result.relative_pose,
            result.pose,
            result.metric,
            result.timings_ms | {"total": sum(result.timings_ms.values())},
            result.covariance,
            result.reason,
            result.depth_problem,
            result.calibration,
            result.aiding,
        )

    @classmethod
    def from_message(cls, message: Any) -> "FrameRecord":
        relative_pose = message.relative_pose.pose
        pose = message.pose
        has_relative_pose = message.state in STATES_WITH_POSE
        has_pose = has_relative_pose or message.state == State.INITIALIZING
        return cls(
            read_stamp_ns(message.header.stamp),
            message.state,
            message.segment,
            message.is_keyframe,
            read_stamp_ns(message.keyframe_stamp) if message.has_keyframe else None,
            message.num_keypoints,
            (message.width, message.height),
            np.reshape(message.points, (-1, 2)),
            np.reshape(message.keyframe_points, (-1, 2)),
            np.array(message.inliers, bool),
            np.asarray(message.track_ids),
            build_pose_matrix(relative_pose.position, relative_pose.orientation) if has_relative_pose else None,
            build_pose_matrix(pose.position, pose.orientation) if has_pose else None,
            message.metric,
            {"total": message.processing_ms},
            np.reshape(message.relative_pose.covariance, (6, 6)) if has_relative_pose else None,
        )


@dataclass(frozen=True, order=True)
class ReportFrame:
    """A frame that the report shows. Instances are ordered by `severity`."""

    severity: float
    index: int
    record: FrameRecord = field(compare=False)
    image: Any = field(compare=False)  # an image message, or None
    keyframe: tuple[int, Any] | None = field(compare=False)  # (frame index, image), if still in the history


class RunLog:
    """Accumulates the per-frame results of a run, with their errors against `truth`."""

    def __init__(
        self,
        truth: Trajectory | None,
        notes: list[str],
        references: References | None = None,
        topics: dict[str, str] | None = None,
    ) -> None:
        self.truth = truth
        self.notes = notes
        self.references = references or References()
        self.topics = topics or {}  # the topics read from a bag, keyed by option name
        self.problems: list[str] = []  # Any of these makes the run incomplete.
        self.reasons = [""]
        self.depth_problems: Counter[str] = Counter()  # frame count per problem
        self.calibration: Calibration | None = None  # the latest estimate
        self.sensor_calibration: dict[str, float] = {}  # the latest value of each estimate in `Aiding.to_dict`
        self.sensor_calibration_columns: dict[str, array[float]] = {}  # by frame, up to the last one with a value
        self.auxiliary_sensor_problems: Counter[str] = Counter()
        self._rows = bytearray()
        self._worst_frames: list[ReportFrame] = []
        self._loss_frames: list[ReportFrame] = []
        self._was_lost = False
        # (stamp_ns, frame index, image) of the latest keyframes
        self._keyframes: deque[tuple[int, int, Any]] = deque(maxlen=KEYFRAME_HISTORY_LENGTH)
        self._observation_counts: Counter[int] = Counter()  # active track id -> inlier observation count
        self._ended_track_lengths: Counter[int] = Counter()  # length in frames -> track count

    def __len__(self) -> int:
        return len(self._rows) // ROW_DTYPE.itemsize

    @property
    def rows(self) -> Array:
        return np.frombuffer(self._rows, ROW_DTYPE)

    @property
    def path(self) -> ScoredPath:
        rows = self.rows
        truth = self.truth.interpolate(rows["stamp_ns"]) if self.truth else np.full_like(rows["pose"], np.nan)
        # Frames before the tracker's first input, such as those before the first depth image, are not scored.
        truth[: np.argmax(rows["state"] != DROPPED) if len(rows) else 0] = np.nan
        return ScoredPath.from_poses(rows["stamp_ns"], rows["pose"], rows["segment"], rows["metric"], truth)

    @property
    def report_frames(self) -> list[ReportFrame]:
        """The first frames of the earliest losses, then the frames with the largest error, or else fewest inliers."""
        return self._loss_frames + sorted(self._worst_frames, reverse=True)

    @property
    def track_lengths(self) -> Counter[int]:
        """The number of tracks for each track length in frames."""
        return self._ended_track_lengths + Counter(count + 1 for count in self._observation_counts.values())

    def compare_with_gyroscope(self) -> ScoredPath | None:
        """Return the path with the integrated gyroscope as its reference, or None if there are too few samples."""
        is_tracked = np.isin(self.rows["state"], (State.TRACKING, State.ROTATION_ONLY))
        clock_offset_s = self.sensor_calibration.get(IMU_CLOCK.estimate_name, 0.0)
        return compare_with_gyroscope(self.path, is_tracked, self.references.imu, clock_offset_s)

    def add(self, record: FrameRecord, image: Any = None, latency_ms: float = math.nan) -> None:
        """Append a row for a processed frame. `image` is its image message, kept only if the report may show it."""
        row = self._create_row(record.stamp_ns, record.state)
        row["segment"] = record.segment
        row["is_keyframe"] = record.is_keyframe
        row["metric"] = record.metric
        row["keypoints"] = record.keypoint_count
        row["matches"] = len(record.inliers)
        row["inliers"] = record.inliers.sum()
        row["has_keyframe"] = record.keyframe_stamp_ns is not None
        row["keyframe_stamp_ns"] = record.keyframe_stamp_ns or 0
        row["latency_ms"] = latency_ms
        row["pose"] = math.nan if record.pose is None else record.pose
        if record.reason not in self.reasons:
            self.reasons.append(record.reason)
        row["reason"] = self.reasons.index(record.reason)
        self.calibration = record.calibration
        if record.depth_problem:
            self.depth_problems[record.depth_problem] += 1
        if record.aiding:
            self._add_sensor_calibration(record.aiding.to_dict())
            self.auxiliary_sensor_problems.update(record.aiding.problems)
        for name, value in record.times_ms.items():
            row[f"{name}_ms"] = value
        if record.relative_pose is not None and record.covariance is not None:
            row["relative_rotation"] = record.relative_pose[:3, :3]
            row["rotation_covariance"] = record.covariance[3:, 3:]
        if self.truth and record.relative_pose is not None:
            truths = self.truth.interpolate(np.array([record.keyframe_stamp_ns, record.stamp_ns]))
            errors = FrameErrors.from_poses(
                record.relative_pose,
                compute_relative_poses(truths[:1], truths[1:])[0],
                record.covariance,
                record.metric,
            )
            for name, value in vars(errors).items():
                row[name] = value
        # An error of 1 cm is weighted like 1 degree, as in the pose AUC.
        pose_error = float(np.fmax(row["rotation_error_deg"], 100 * row["translation_error_m"]))
        self._update_report_frames(record, image, pose_error)
        self._count_tracks(record)
        self._rows += row.tobytes()

    def drop(self, stamp_ns: int, problem: str = "") -> None:
        """Append a DROPPED row. `problem` is added to `problems` until that has `MAX_PROBLEM_COUNT` entries."""
        self._rows += self._create_row(stamp_ns, DROPPED).tobytes()
        if problem and len(self.problems) <= MAX_PROBLEM_COUNT:
            self.problems.append(
                problem if len(self.problems) < MAX_PROBLEM_COUNT else "More frames are DROPPED in frames.csv."
            )

    def replace_sensor_problems(self, sensor_name: str, problem: str, frame_count: int) -> None:
        """Replace a sensor's entries in `auxiliary_sensor_problems` by `problem`, which is their cause."""
        prefix = f"{sensor_name}: "
        counts = {text: count for text, count in self.auxiliary_sensor_problems.items() if not text.startswith(prefix)}
        self.auxiliary_sensor_problems = Counter(counts | {prefix + problem: frame_count})

    def _add_sensor_calibration(self, estimates: dict[str, float]) -> None:
        """Record the `estimates` of the frame whose row is appended next."""
        self.sensor_calibration |= estimates
        for name, value in estimates.items():
            column = self.sensor_calibration_columns.setdefault(name, array("d"))
            column.extend([math.nan] * (len(self) - len(column)) + [value])

    def _create_row(self, stamp_ns: int, state: int) -> Any:
        row: Any = np.zeros((), ROW_DTYPE)
        for name in ROW_DTYPE.names or ():
            if ROW_DTYPE[name].base.kind == "f":
                row[name] = math.nan
        row["stamp_ns"] = stamp_ns
        row["state"] = state
        return row

    def _update_report_frames(self, record: FrameRecord, image: Any, error: float) -> None:
        """Keep the frame for the report if it starts a loss or is among the worst. `error` is NaN if unscored."""
        matching_keyframes = (
            (index, keyframe_image)
            for stamp_ns, index, keyframe_image in reversed(self._keyframes)
            if record.keyframe_stamp_ns in (None, stamp_ns)
        )
        keyframe = next(matching_keyframes, None)
        is_restart = record.state == State.INITIALIZING and keyframe is not None
        is_lost = record.state in (State.LOST, State.PREDICTED)
        if (is_lost or is_restart) and not self._was_lost and len(self._loss_frames) < MAX_WORST_FRAME_COUNT:
            self._loss_frames.append(ReportFrame(math.inf, len(self), record, image, keyframe))
        elif not is_lost and record.keyframe_stamp_ns is not None:
            severity = -float(record.inliers.sum()) if math.isnan(error) else error
            push = heapq.heappush if len(self._worst_frames) < MAX_WORST_FRAME_COUNT else heapq.heappushpop
            push(self._worst_frames, ReportFrame(severity, len(self), record, image, keyframe))
        if record.is_keyframe:
            self._keyframes.append((record.stamp_ns, len(self), image))
        self._was_lost = is_lost

    def _count_tracks(self, record: FrameRecord) -> None:
        inlier_track_ids = record.track_ids[record.inliers].tolist()
        self._observation_counts.update(inlier_track_ids)
        if record.is_keyframe:  # Only the tracks that are inliers in a keyframe continue.
            active_counts = Counter(
                {track_id: self._observation_counts.pop(track_id) for track_id in set(inlier_track_ids)}
            )
            self._ended_track_lengths.update(count + 1 for count in self._observation_counts.values())
            self._observation_counts = active_counts
