"""Reads the two weights formats: this project's native one, and a PyTorch checkpoint from the XFeat authors' code.

The native format is a NumPy archive. It holds the network's state and its OpenVINO graphs, so that it runs without
PyTorch. docs/training.md specifies it.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xfeat_ros.utils.errors import InputError

FORMAT_VERSION = 1
ARCHITECTURES = ("tiny", "small", "xfeat")
GRAPH_NAMES = ("extractor-fp32", "extractor-int8", "refiner-fp32", "refiner-int8")
MAX_BYTES = 16 << 20  # compressed or uncompressed; the largest weights, LighterGlue's, have 11 MB


@dataclass(frozen=True)
class Weights:
    origin: str  # the path or name of the source, for error messages
    content: bytes = field(repr=False)  # of the file
    architecture: str = "xfeat"
    # A PyTorch checkpoint has neither of these, as only PyTorch can read its content.
    state: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    openvino_graphs: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # keyed by GRAPH_NAMES

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def parse_weights(content: bytes, origin: str) -> Weights:
    """Parse `content` in either format. Raise `InputError`, which names `origin`, if it is invalid.

    Both formats are ZIP archives, whose checksums reveal corruption.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{origin} unpacks to more than the limit of {MAX_BYTES >> 20} MiB for weights")
            members = {name: archive.read(name) for name in archive.namelist()}
        if "manifest.json" in members:
            return _parse_native_weights(members, content, origin)
        if any(name.endswith("/data.pkl") for name in members):
            return Weights(origin, content)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        if content.startswith(b"PK"):
            raise InputError(f"{origin} is damaged or incomplete: {error}") from None
    raise InputError(f"{origin} is neither weights from `xfeat-ros train` nor a checkpoint of XFeat's training code")


def serialise_weights(
    architecture: str,
    state: Mapping[str, NDArray[Any]],
    openvino_graphs: Mapping[str, bytes],
    training: Mapping[str, object],
) -> bytes:
    """Return the content of a native weights file. `training` is provenance metadata for its manifest."""
    manifest = {"format_version": FORMAT_VERSION, "architecture": architecture, "training": training}
    members = {"manifest.json": json.dumps(manifest, indent=2).encode()}
    for name, values in state.items():
        np.save(buffer := io.BytesIO(), values)
        members[f"state/{name}.npy"] = buffer.getvalue()
    members |= {f"openvino/{name}": content for name, content in openvino_graphs.items()}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # no date, for reproducibility
    return file.getvalue()


def _parse_native_weights(members: dict[str, bytes], content: bytes, origin: str) -> Weights:
    manifest = json.loads(members["manifest.json"])
    if (version := manifest["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version!r}, but this release reads {FORMAT_VERSION}; upgrade xfeat_ros"
        )
    if (architecture := manifest["architecture"]) not in ARCHITECTURES:
        raise InputError(f"{origin} has the unsupported architecture {architecture!r}; upgrade xfeat_ros")
    tensor_names = {name: PurePosixPath(name).stem for name in members if name.startswith("state/")}
    state = {tensor_name: np.load(io.BytesIO(members[name])) for name, tensor_name in tensor_names.items()}
    return Weights(origin, content, architecture, state, {name: members[f"openvino/{name}"] for name in GRAPH_NAMES})
