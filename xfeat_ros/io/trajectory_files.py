"""Reads the trajectory files of TUM, EuRoC, KITTI, ICL-NUIM, ORB-SLAM3 and VINS, and any with named columns."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from xfeat_ros.io.tables import MIN_NANOSECOND_STAMP, Row, read_rows, split_cells
from xfeat_ros.io.trajectory import UNIT_TOLERANCE, Trajectory, build_poses
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

KITTI_COLUMN_COUNT = 12
STAMPED_COLUMN_COUNTS = (8, 11, 17)  # VINS and EuRoC add velocities and biases.
# These patterns match column names in lower case, with underscores between words. The first matching pattern is used.
STAMP_NAMES = (r".*stamp_sec|secs?", r".*stamp.*", r".*time.*|t|ts|t_[nmu]?s")
NANOSECOND_NAME = r"(.*stamp_)?(nanosec|nsecs?)"
POSITION_NAME = r"((.*_)?(pos|position|trans|translation)_?|t_?|p_?|p_\w+_)?{}(_m)?"
QUATERNION_NAME = r"((.*_)?(quat|quaternion|ori|orientation|rot|rotation)_?|q_?|q_\w+_){}"
STAMP_UNITS_NS = {"ns": 1, "us": 10**3, "ms": 10**6}
# ICL-NUIM's cameras have y up, and its stamps are frame indices.
ICL_SUFFIX = ".gt.freiburg"
ICL_MIRROR = np.diag([1.0, -1, 1, 1])


@dataclass(frozen=True)
class _Columns:
    """The column indices of a trajectory file."""

    pose: Sequence[int]  # x, y, z, qx, qy, qz, qw
    stamp: int = 0
    unit_ns: int = 0  # the stamp's unit, or 0 if it is unknown
    nanoseconds: int | None = None  # a separate column of nanoseconds, which are added to the stamp

    def parse_stamp_ns(self, row: Row) -> int:
        fraction_ns = 0 if self.nanoseconds is None else row.parse_stamp_ns(1, self.nanoseconds) % 10**9
        return row.parse_stamp_ns(self.unit_ns, self.stamp) + fraction_ns


def read_trajectory(path: Path, frame_stamps_ns: Sequence[int] | None = None, frame_period_ns: int = 0) -> Trajectory:
    """Return the trajectory in `path`, without the rows that contain NaN.

    A KITTI file has no stamps, and must have one row for each of `frame_stamps_ns`. If `frame_period_ns` is nonzero
    and all stamps are whole seconds, they are treated as frame indices and scaled to that period.
    """
    header_lines, rows = read_rows(path)
    first_row = next(rows)
    rows = chain([first_row], rows)
    named_columns = _find_named_columns(header_lines, len(first_row.cells))
    if named_columns is None and len(first_row.cells) == KITTI_COLUMN_COUNT:
        return _read_kitti(path, rows, frame_stamps_ns)
    line_numbers = array("q")
    stamps_ns = array("q")
    numbers = array("d")
    columns = named_columns
    column_count = 0
    for row in rows:
        if len(row.cells) == 1 and column_count:  # Spreadsheets leave the cells of an unknown pose empty.
            row.parse_decimal(0)
            continue
        column_count = column_count or len(row.cells)
        if len(row.cells) != column_count or not (named_columns or column_count in STAMPED_COLUMN_COUNTS):
            raise row.make_error(
                f"{len(row.cells)} values; all rows must have the same count: 8 (TUM), 8 or 17 (EuRoC), 11 (VINS) or "
                "12 (KITTI), unless a header names the columns stamp, x, y, z, qx, qy, qz and qw"
            )
        columns = columns or _infer_default_columns(" ".join(header_lines), row)
        line_numbers.append(row.line_number)
        stamps_ns.append(columns.parse_stamp_ns(row))
        numbers.extend(row.parse_readings(columns.pose))
    values = np.reshape(numbers, (-1, 7))
    stamps = np.array(stamps_ns)
    quaternion_norms = np.linalg.norm(values[:, 3:], axis=1)
    is_valid = _find_valid_rows(path, line_numbers, values, quaternion_norms, "the quaternion's length")
    poses = build_poses(values[is_valid, :3], values[is_valid, 3:])
    if path.name.endswith(ICL_SUFFIX):
        poses = ICL_MIRROR @ poses @ ICL_MIRROR
    if frame_period_ns and not (stamps % 10**9).any():
        stamps = stamps // 10**9 * frame_period_ns
    return Trajectory.from_poses(stamps[is_valid], poses)


def _read_kitti(path: Path, rows: Iterable[Row], frame_stamps_ns: Sequence[int] | None) -> Trajectory:
    """Return the trajectory from `rows` of 3x4 matrices, one for each of `frame_stamps_ns`."""
    line_numbers = array("q")
    numbers = array("d")
    for row in rows:
        if len(row.cells) != KITTI_COLUMN_COUNT:
            raise row.make_error(f"{len(row.cells)} values; expected {KITTI_COLUMN_COUNT}, as in the first row")
        line_numbers.append(row.line_number)
        numbers.extend(row.parse_readings(range(KITTI_COLUMN_COUNT)))
    if frame_stamps_ns is None or len(frame_stamps_ns) != len(line_numbers):
        raise InputError(
            f"{path} has {len(line_numbers)} poses without stamps, so it needs a data set with as many frames"
        )
    poses = np.tile(np.eye(4), (len(line_numbers), 1, 1))
    poses[:, :3] = values = np.reshape(numbers, (-1, 3, 4))
    is_valid = _find_valid_rows(
        path, line_numbers, values, np.linalg.det(np.nan_to_num(values[..., :3])), "the rotation's determinant"
    )
    return Trajectory.from_poses(np.array(frame_stamps_ns)[is_valid], poses[is_valid])


def _find_valid_rows(path: Path, line_numbers: Sequence[int], values: Array, norms: Array, norm_name: str) -> Array:
    """Return the mask (N,) of the rows of `values` that are finite.

    Raise `InputError` if there is none, or if `norms` (N,) is not 1 in such a row. `norm_name` is for the message.
    """
    is_valid = np.asarray(np.isfinite(values.reshape(len(values), -1)).all(axis=1))
    if not is_valid.any():
        raise InputError(f"{path} holds no pose: every row has NaN or an empty cell")
    if len(invalid_indices := np.flatnonzero(is_valid & (np.abs(norms - 1) > UNIT_TOLERANCE))):
        raise Row(path, line_numbers[invalid_indices[0]], []).make_error(
            f"{norm_name} is {norms[invalid_indices[0]]:.4g}, not 1"
        )
    return is_valid


def _find_named_columns(header_lines: list[str], column_count: int) -> _Columns | None:
    """Return the columns from the last of `header_lines` that names a stamp and a whole pose, or None."""
    return next(
        filter(
            None, (_match_columns(list(_parse_column_names(line)), column_count) for line in reversed(header_lines))
        ),
        None,
    )


def _parse_column_names(line: str) -> Iterator[str]:
    """Return the column names in `line` in snake case. A bracketed unit becomes a suffix: "Time (ms)" is "time_ms"."""
    line = re.sub(r"\s*[\[(]([^\[\](),;]*)[\])]", r"_\1", re.sub(r"[#%]|//", "", line))
    return (re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in split_cells(line))


def _match_columns(names: list[str], column_count: int) -> _Columns | None:
    """Return the columns that `names` identify in rows of `column_count` cells, or None if any is missing."""

    def find_column(*patterns: str) -> int | None:
        return next(
            (index for pattern in patterns for index, name in enumerate(names) if re.fullmatch(pattern, name)), None
        )

    patterns = *map(POSITION_NAME.format, "xyz"), *map(QUATERNION_NAME.format, "xyzw")
    pose = [column for pattern in patterns if (column := find_column(pattern)) is not None]
    stamp = find_column(*STAMP_NAMES)
    if stamp is None or len(pose) < len(patterns) or max(stamp, *pose) >= column_count or len(names) < column_count:
        return None
    nanoseconds = find_column(NANOSECOND_NAME) if re.fullmatch(STAMP_NAMES[0], names[stamp]) else None
    unit_ns = STAMP_UNITS_NS.get(names[stamp].rpartition("_")[2], 0)
    return _Columns(pose, stamp, unit_ns, nanoseconds if (nanoseconds or 0) < column_count else None)


def _infer_default_columns(header: str, first_row: Row) -> _Columns:
    """Return the columns of a stamp, a position and a quaternion, inferring the stamp's unit and where w is.

    EuRoC and VINS write integer nanoseconds, and w first. TUM writes seconds, and ORB-SLAM3 nanoseconds with decimals.
    """
    in_nanoseconds = first_row.parse_decimal(0) >= MIN_NANOSECOND_STAMP or "[ns]" in header
    if match := re.search(r"(?<![a-z])q(?:_\w\w)?_?([wx])\b", header, re.IGNORECASE):
        is_w_first = match[1].lower() == "w"
    else:
        starts_at_identity = np.allclose(first_row.parse_readings(range(1, 8)), [0, 0, 0, 0, 0, 0, 1], atol=1e-6)
        has_decimals = -int(first_row.parse_decimal(0).as_tuple().exponent) > 2  # A spreadsheet may add two.
        is_w_first = len(first_row.cells) > 8 or (in_nanoseconds and not has_decimals and not starts_at_identity)
    return _Columns([1, 2, 3, 5, 6, 7, 4] if is_w_first else range(1, 8), unit_ns=int(in_nanoseconds))
