"""Reads a ROS parameter file, and writes the default one. This file does not import ROS."""

import difflib
import textwrap
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from xfeat_ros.io.yaml_files import read_mapping
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.settings import format_allowed_values

MIN_TYPO_SIMILARITY = 0.85


def read_parameters(path: Path) -> dict[str, Any]:
    """Return the validated parameters that the file at `path` sets for the node named xfeat, in any namespace."""
    sections = dict(_iterate_sections(read_mapping(path), ""))
    wildcard_sections = [values for name, values in sections.items() if name.endswith("*")]
    node_sections = [values for name, values in sections.items() if name.endswith("/xfeat")]
    if not wildcard_sections + node_sections or len(node_sections) > 1:
        section_names = ", ".join(sections) or "none"
        raise InputError(
            f"{path} needs ros__parameters under /** or under one node named xfeat; it has: {section_names}"
        )
    known_names = [field.name for field in fields(NodeConfig)]
    # Other names belong to ROS or to other nodes, unless they look like a typing error.
    values = {
        name: value
        for section in wildcard_sections + node_sections
        for name, value in section.items()
        if difflib.get_close_matches(str(name), known_names, 1, MIN_TYPO_SIMILARITY)
    }
    try:
        NodeConfig.from_mapping(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def _iterate_sections(content: dict[Any, Any], prefix: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield (node name, parameters) for each `ros__parameters` key in `content`. Names start with `prefix`."""
    for name, value in content.items():
        if name == "ros__parameters":
            yield prefix, value if isinstance(value, dict) else {}
        elif isinstance(value, dict):
            yield from _iterate_sections(value, f"{prefix}/{str(name).strip('/')}")


def format_default_parameter_file() -> str:
    """Return the text of `config/tracker.yaml`."""
    lines = ["# The defaults. Copy this file and pass it as params_file. Most can also change at run time."]
    lines += ["/**:", "  ros__parameters:"]
    for field in fields(NodeConfig):
        comment = field.metadata["description"] + (f" ({allowed})" if (allowed := format_allowed_values(field)) else "")
        lines += textwrap.wrap(comment, 116, initial_indent="    # ", subsequent_indent="    # ")
        lines.append(f"    {yaml.safe_dump({field.name: field.default}).strip()}")
    return "\n".join(lines) + "\n"


def format_parameter_table() -> str:
    """Return the Markdown table of `docs/parameters.md`."""
    lines = ["| Parameter | Default | Allowed | Meaning |", "|---|---|---|---|"]
    for field in fields(NodeConfig):
        default = yaml.safe_dump(field.default).splitlines()[0]
        lines.append(
            f"| `{field.name}` | `{default}` | {format_allowed_values(field)} | {field.metadata['description']} |"
        )
    return "\n".join(lines) + "\n"
