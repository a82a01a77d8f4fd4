"""Parses the rows of index and trajectory files, in their original form or re-saved by an editor or a spreadsheet."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

from xfeat_ros.utils.errors import InputError, escape_unprintable
from xfeat_ros.utils.files import read_bounded

log = logging.getLogger(__name__)

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
# A spreadsheet's error value, for a cell that it cannot evaluate or display. It starts with "#", like a comment.
SPREADSHEET_ERROR = re.compile(r"#([A-Z]{3,9}(/0)?[!?]|N/?[AV]\b|#{3,}(?=\"?[,;\t]))")
COMMENT = re.compile(rf"(^[\s\"]*|\s)(?!{SPREADSHEET_ERROR.pattern})(#|%|//).*")
MISSING_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|", re.IGNORECASE)
IMAGE_NAME = re.compile(r".+\.(bmp|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
MAX_BYTES = 128 << 20  # An hour of EuRoC's ground truth, at 200 Hz, has 120 MB.
MAX_LINES = 1_000_000
MAX_LINE_LENGTH = 4000
MAX_HEADER_LINES = 1000
MIN_NANOSECOND_STAMP = 10**12  # Stamps in seconds are always smaller than this.


@dataclass(frozen=True)
class Row:
    """The cells of one line of a text file, with its location for error messages."""

    path: Path
    line_number: int
    cells: list[str]
    has_line_end: bool = True

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_number}: {message}")

    def parse_decimal(self, column: int) -> Decimal:
        """Return the exact number in `column`, which may have a decimal comma, or raise `InputError`."""
        cell = self.cells[column]
        if not NUMBER.fullmatch(number := cell.replace(",", ".")) or abs(Decimal(number)) >= 2**63:
            raise self.make_error(f"{cell!r} is not a number, or is out of range")
        return Decimal(number)

    def parse_numbers(self, start: int, stop: int) -> list[float]:
        """Return the finite numbers in the columns `range(start, stop)`."""
        return [float(self.parse_decimal(column)) for column in range(start, stop)]

    def parse_readings(self, columns: Iterable[int]) -> list[float]:
        """Return the numbers in `columns`, with NaN for a cell that is empty, NaN or infinite."""
        return [
            math.nan if MISSING_VALUE.fullmatch(self.cells[column]) else float(self.parse_decimal(column))
            for column in columns
        ]

    def parse_stamp_ns(self, unit_ns: int = 0, column: int = 0) -> int:
        """Return the stamp in `column` in nanoseconds, without floating-point error.

        If `unit_ns` is 0, the cell is in seconds below `MIN_NANOSECOND_STAMP`, and otherwise in nanoseconds.
        """
        value = self.parse_decimal(column)
        stamp_ns = value * (unit_ns or (10**9 if value < MIN_NANOSECOND_STAMP else 1))
        if int(value.as_tuple().exponent) > 6:
            raise self.make_error(
                f"the stamp {self.cells[column]} has lost its last digits, as when a spreadsheet saves it"
            )
        if abs(stamp_ns) >= 2**63:
            raise self.make_error(f"the stamp {self.cells[column]} is too large")
        return round(stamp_ns)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Return the UTF-8 text of `path` without a BOM and with universal newlines, or raise `InputError`."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bounded(path, max_bytes)), "utf-8-sig").read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it with UTF-8 encoding") from None


def split_cells(line: str) -> list[str]:
    """Return the cells of `line`, without comments and trailing empty cells.

    If semicolons, tabs or plain spaces separate the cells, a comma is a decimal mark.
    """
    line = COMMENT.sub("", line).strip()
    is_space_separated = len(line.split()) > 1 and not re.search(r',\s|\s,|",|,"|,[^\s,]*,|,[^\d]', line)
    separator = ";" if ";" in line else "|" if "|" in line else " " if is_space_separated or "," not in line else ","
    cells = [
        cell.strip() for cell in next(csv.reader([line.replace("\t", " ")], delimiter=separator, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def read_numbered_lines(path: Path, max_lines: int = MAX_LINES) -> Iterator[tuple[int, str]]:
    """Yield (line number from 1, line with its line end) for each line of `path`."""
    text = read_text(path).rstrip("\0")  # A power failure can leave zeros instead of a file's last block.
    if text.count("\n") > max_lines:
        raise InputError(f"{path} has more than the limit of {max_lines:,} lines")
    for line_number, line in enumerate(re.finditer(".*\n?", text), 1):
        if len(line[0]) > MAX_LINE_LENGTH:
            raise Row(path, line_number, []).make_error(
                f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters"
            )
        yield line_number, line[0]


def read_rows(path: Path, max_lines: int = MAX_LINES, trust_line_end: bool = True) -> tuple[list[str], Iterator[Row]]:
    """Return (header lines before the first data row, iterator that parses the data rows on demand).

    A last row that is truncated, as when a recorder is killed, is skipped with a warning. With `trust_line_end`,
    a row that has its line end is never treated as truncated.
    """
    header_lines: list[str] = []
    lines = read_numbered_lines(path, max_lines)
    for line_number, line in islice(lines, MAX_HEADER_LINES):
        if (first_row := _parse_row(path, line_number, line)).cells and _is_data(first_row.cells):
            other_rows = (row for numbered_line in lines if (row := _parse_row(path, *numbered_line)).cells)
            return header_lines, _skip_truncated_row(first_row, other_rows, trust_line_end)
        header_lines.append(line.rstrip("\n"))
    raise InputError(f"{path} has no rows that start with a number in its first {MAX_HEADER_LINES:,} lines")


def _skip_truncated_row(first_row: Row, other_rows: Iterable[Row], trust_line_end: bool) -> Iterator[Row]:
    """Yield all rows, except a last one that is a prefix of a row like the one before it."""
    previous_row, last_row = None, first_row
    for row in other_rows:
        yield last_row
        previous_row, last_row = last_row, row
    is_complete = trust_line_end and last_row.has_line_end
    if previous_row and not is_complete and _is_truncated(last_row.cells, previous_row.cells):
        log.warning(escape_unprintable(str(last_row.make_error("the last row is truncated, and is skipped"))))
    else:
        yield last_row


def _is_truncated(cells: list[str], previous_cells: list[str]) -> bool:
    """Return True if `cells` could be an incomplete prefix of a row with the structure of `previous_cells`."""
    if len(cells) > len(previous_cells) or IMAGE_NAME.fullmatch(cells[-1]) or not NUMBER.match(cells[0]):
        return False
    if len(cells) < len(previous_cells) or IMAGE_NAME.fullmatch(previous_cells[-1]):
        return True
    number = cells[-1].replace(",", ".")  # It may end in its sign or in the start of its exponent.
    return not NUMBER.fullmatch(number) and bool(NUMBER.fullmatch(number + "0"))


def _parse_row(path: Path, line_number: int, line: str) -> Row:
    try:
        return Row(path, line_number, split_cells(line), line.endswith("\n"))
    except csv.Error as error:
        raise Row(path, line_number, []).make_error(str(error)) from None


def _is_data(cells: list[str]) -> bool:
    """Return True if `cells` are a data row and not a header, even if their stamp is corrupt."""
    is_numeric = [bool(NUMBER.fullmatch(cell.replace(",", "."))) for cell in cells]
    has_image_name = len(cells) in (2, 4) and bool(IMAGE_NAME.fullmatch(cells[1]))
    return is_numeric[0] or sum(is_numeric) >= 7 or has_image_name or bool(SPREADSHEET_ERROR.match(cells[0]))
