"""Reads launch arguments and parameter files. Launch files import this, so it must not need our pip dependencies."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import yaml

WILDCARD_PATTERNS = {"**": "(/[^/]+)*", "*": "/[^/]+"}


def find_command_line_arguments(launch_file: str) -> list[str]:
    """Return the names of the `name:=value` arguments, if this process was started on `launch_file` itself.

    An included launch file also sees its parent's arguments, which are not meant for it.
    """
    if Path(launch_file).name not in (Path(argument).name for argument in sys.argv if ":=" not in argument):
        return []
    return [argument.partition(":=")[0] for argument in sys.argv if ":=" in argument]


def check_argument_names(names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise for the first name that is not in `known_names`, which launch would ignore."""
    for name in names:
        if name not in known_names:
            raise ValueError(
                f"{name} is not a launch argument; --show-args lists them. Set other parameters in params_file"
            )


def read_node_parameters(files: Iterable[Path], node_name: str) -> dict[str, object]:
    """Return what the parameter `files` set for `node_name`, which includes the namespace. Later values override."""
    qualified_name = "".join(f"/{token}" for token in node_name.split("/") if token)
    parameters: dict[str, object] = {}
    for file in files:
        for pattern, section in _iterate_sections(yaml.safe_load(file.read_text()), ""):
            if re.fullmatch(pattern, qualified_name):
                parameters |= section
    return parameters


def is_true(value: object) -> bool:
    """Return whether launch_ros reads `value` as the boolean true, as it does for true, yes and on."""
    return yaml.safe_load(str(value)) is True


def _iterate_sections(content: object, pattern: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each `ros__parameters` mapping, with a regular expression for the names of the nodes that it is for."""
    for key, value in content.items() if isinstance(content, dict) else ():
        if key != "ros__parameters":
            tokens = filter(None, str(key).split("/"))
            suffix = "".join(WILDCARD_PATTERNS.get(token, f"/{re.escape(token)}") for token in tokens)
            yield from _iterate_sections(value, pattern + suffix)
        elif isinstance(value, dict):
            yield pattern, value
