"""Parses the YAML dialects of ROS, Kalibr and OpenCV."""

import re
from pathlib import Path
from typing import Any

import yaml

from xfeat_ros.io.tables import read_text
from xfeat_ros.utils.errors import InputError

# OpenCV's directive and tags are not standard YAML, and it needs no space between a key and its value.
OPENCV_SYNTAX = re.compile(r"^[ \t]*%YAML[: ].*|!!opencv-(nd-)?matrix|(?<=data:)(?=\[)", re.MULTILINE)
UNSPACED_KEY = re.compile(r"^[ \t]*[A-Za-z_][\w.]*:(?=\S)", re.MULTILINE)
MAX_BYTES = 2 << 20
MAX_NODE_COUNT = 200_000  # after expanding aliases, with which a few lines can represent billions of nodes


class _UniqueKeyLoader(yaml.SafeLoader):
    """OpenCV keeps the first value of a repeated key and PyYAML the last, so different values are ambiguous."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        entries = [entry for entry in node.value if entry[0].value != "<<"]  # A merged key may be overridden.
        mapping = super().construct_mapping(node, deep=True)
        for key_node, value_node in entries:
            key, value = self.construct_object(key_node), self.construct_object(value_node)
            if value is not mapping[key] and value != mapping[key]:
                raise ValueError(f"{key} on line {key_node.start_mark.line + 1} is repeated with a different value")
        return mapping


def read_mapping(path: Path) -> dict[Any, Any]:
    return parse_mapping(read_text(path, MAX_BYTES), path)


def parse_calibration_mapping(text: str, path: Path) -> dict[Any, Any]:
    """Return the mapping in `text`, accepting OpenCV's `key:value` and rejecting a repeated key whose values differ."""
    return parse_mapping(UNSPACED_KEY.sub(r"\g<0> ", text), path, _UniqueKeyLoader)


def parse_mapping(text: str, path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[Any, Any]:
    """Return the top-level mapping in the YAML `text`, or raise an `InputError` that names `path`."""
    text = OPENCV_SYNTAX.sub(" ", text).expandtabs(2)
    try:
        _check_node_count(yaml.compose(text, yaml.SafeLoader))
        content = yaml.load(text, loader)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # An invalid tag can raise any of these.
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not contain a YAML mapping of keys to values")
    return content


def _check_node_count(node: yaml.Node | None, remaining_count: int = MAX_NODE_COUNT) -> int:
    """Return `remaining_count` minus the number of nodes under `node`. Raise `ValueError` if they exceed it."""
    if not remaining_count:
        raise ValueError(f"the document has more than the limit of {MAX_NODE_COUNT} values")
    remaining_count -= 1
    for entry in node.value if isinstance(node, yaml.CollectionNode) else ():
        for child in entry if isinstance(entry, tuple) else (entry,):
            remaining_count = _check_node_count(child, remaining_count)
    return remaining_count
