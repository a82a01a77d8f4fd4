"""Parses a calibration file into a mapping, from YAML, JSON, XML, INI, KITTI's format or a bare matrix."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from xfeat_ros.io.calibration.entries import Content
from xfeat_ros.io.tables import COMMENT, NUMBER, read_text, split_cells
from xfeat_ros.io.yaml_files import MAX_BYTES, parse_calibration_mapping
from xfeat_ros.utils.errors import InputError

MATRIX_DELIMITERS = re.compile(r"\b(np\.)?array\b|[\[\]()]")  # as printed by Python and OpenCV
MAX_MATRIX_CHARACTERS = 2000
# `topic echo` prints this after each message, and without a line break after its notice of a lost message.
ECHO_SEPARATOR = re.compile(r"^[ \t]*(?:total count: \d+)?---[ \t]*$", re.MULTILINE)
# A message's header, which precedes its calibration and differs from one message to the next.
ECHO_HEADER = re.compile(r"^([ \t]*)header:.*\n(?:\1[ \t]+\S.*\n|[ \t]*\n)*", re.MULTILINE)
KITTI_LINE = re.compile(r"^[ \t\"]*(\w+):[ \t\",;|]*(.*)$", re.MULTILINE)
FISHEYE_COEFFICIENT_COUNT = 4
INI_KEYS = {
    "width": "image_width",
    "height": "image_height",
    "camera matrix": "camera_matrix",
    "distortion": "distortion_coefficients",
    "rectification": "rectification_matrix",
    "projection": "projection_matrix",
}


def read_content(path: Path) -> Content:
    """Detect the syntax of the calibration file `path`, and return its entries by key."""
    text = read_text(path, MAX_BYTES)
    if "<opencv_storage>" in text:
        return _parse_xml(text, path)
    if re.search(r"^[ \t]*camera matrix[ \t]*$", text, re.MULTILINE):
        return _parse_ini(text)
    if re.search(r"^[ \t\"]*(P0|P_rect_00|calib_time):", text, re.MULTILINE):
        return {key: _split_numbers(value_text) for key, value_text in KITTI_LINE.findall(text)}
    documents = [document for document in ECHO_SEPARATOR.split(text) if document.strip()]
    if documents and (matrix := _parse_bare_matrix(documents[0])):
        return {"camera_matrix": matrix}
    if ":" not in text:
        raise InputError(f"{path} contains neither key-value pairs nor the 9 numbers of a camera matrix")
    messages = [document for document in documents if "distortion_model" in document]
    if len(messages) > 1 or (messages and "binning_x" in text):
        text = _select_echoed_message(messages, path)
    elif messages and len(documents) == 1:
        text = documents[0]
    return parse_calibration_mapping(text, path)


def _select_echoed_message(messages: list[str], path: Path) -> str:
    """Return the calibration that all `messages` share. The first and the last of them may be truncated."""
    bodies = [ECHO_HEADER.split(message, maxsplit=1)[-1] for message in messages]  # Warnings may precede a header.
    compact_bodies = ["".join(body.split()) for body in bodies]
    index = max(range(len(bodies)), key=lambda index: (0 < index < len(bodies) - 1, len(compact_bodies[index])))
    complete = compact_bodies[index]
    if not all(body in complete or body.startswith(complete) for body in set(compact_bodies)):
        raise InputError(f"{path} contains several messages with different calibrations; keep the one that applies")
    return bodies[index]


def _split_numbers(line: str) -> list[str]:
    """Return the cells of `line`, with decimal commas replaced by points."""
    return [cell.replace(",", ".") for cell in split_cells(line[:MAX_MATRIX_CHARACTERS])]


def _parse_xml(text: str, path: Path) -> Content:
    """Return the top-level entries of an OpenCV XML file, as strings or lists of strings. Entities are rejected."""

    def parse_value(element: ElementTree.Element) -> Any:
        tokens = (element.findtext("data") or element.text or "").split()
        return tokens[0] if len(tokens) == 1 else tokens

    with suppress(ElementTree.ParseError):
        if "<!ENTITY" not in text:
            return {child.tag: parse_value(child) for child in ElementTree.fromstring(text.strip())}
    raise InputError(f"{path} is not valid XML")


def _parse_ini(text: str) -> Content:
    """Return the entries of camera_calibration's printed output or ost.txt, where numbers follow each key's line.

    The entries of a second camera are nested under `right_camera`.
    """
    cameras: list[Content] = []
    numbers: list[str] = []
    for line in text.splitlines():
        if line.strip() == "width" or not cameras:
            cameras.append({})
        if key := INI_KEYS.get(line.strip()):
            numbers = cameras[-1][key] = []
        elif (cells := _split_numbers(line)) and NUMBER.fullmatch(cells[0]):
            numbers += cells
        elif cells:
            numbers = []
    for camera in cameras:  # The format names no model: camera_calibration writes 4 coefficients only for a fisheye.
        if len(camera.get("distortion_coefficients", ())) == FISHEYE_COEFFICIENT_COUNT:
            camera["distortion_model"] = "equidistant"
    left, *others = filter(None, cameras)
    return left | {"right_camera": others[0]} if others else left


def _parse_bare_matrix(text: str) -> list[str] | None:
    """Return the 9 numbers in `text`, or None if it contains anything else besides comments and title lines."""
    if len(text) > MAX_MATRIX_CHARACTERS:
        return None
    lines = [COMMENT.sub("", line) for line in text.splitlines()]
    has_brackets = any("[" in line for line in lines)  # Commas are then separators, and not decimal marks.
    rows = [MATRIX_DELIMITERS.sub(" ", line.rpartition("=")[2]) for line in lines]
    cells = [re.findall(r"[^\s,;]+", row) if has_brackets else _split_numbers(row) for row in rows]
    while cells and not (cells[0] and NUMBER.fullmatch(cells[0][0])) and ":" not in rows.pop(0):
        del cells[0]
    numbers = [cell for row in cells for cell in row if cell]
    return numbers if len(numbers) == 9 and all(map(NUMBER.fullmatch, numbers)) else None
