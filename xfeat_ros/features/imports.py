"""Imports OpenVINO and PyTorch lazily, after setting the environment variables that they read at import."""

import os
import sys
from functools import cache
from typing import Any

from xfeat_ros.utils.errors import InputError

MIN_TORCH_VERSION = "2.6"  # In earlier versions, a checkpoint can execute code despite `weights_only=True`.


@cache
def import_openvino() -> Any:
    """Return the `openvino` module with telemetry disabled. By default it reports the import and each conversion."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Older releases ignore that variable; without this package they all use a stub that sends nothing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise InputError(f"backend openvino needs the openvino package: {error}") from None
    return openvino


def import_torch(purpose: str) -> Any:
    """Return the optional `torch` module. Raise `InputError`, which names `purpose`, if it is missing or too old."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Idle threads sleep between frames.
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"{purpose} needs PyTorch ({error}). To install it, run: {format_torch_install_command()}"
        ) from None
    if torch.__version__ < MIN_TORCH_VERSION:  # `TorchVersion` compares by version number, not as a string.
        raise InputError(
            f"{purpose} needs PyTorch {MIN_TORCH_VERSION}, not {torch.__version__}. "
            f"Run: {format_torch_install_command()}"
        )
    return torch


def format_torch_install_command() -> str:
    # A later setuptools, which PyTorch would install, breaks colcon.
    return f"{sys.executable} -m pip install 'torch>={MIN_TORCH_VERSION}' 'setuptools<80' 'packaging>=24.2'"
