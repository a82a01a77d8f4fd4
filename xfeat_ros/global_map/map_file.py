"""Reads and writes the map file: a ZIP archive of a manifest and of raw tables. docs/maps.md specifies it."""

import json
import os
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from xfeat_ros.geometry.se3 import is_rigid
from xfeat_ros.global_map.tables import EDGE, KEYFRAME, MAX_POINT_COUNT, POINT, MapTables
from xfeat_ros.global_map.view import DESCRIPTOR_SPACE
from xfeat_ros.matching.retrieval import GLOBAL_DESCRIPTOR_SIZE, RetrievalIndex
from xfeat_ros.utils.arrays import Array, validate_array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.files import create_scratch_directory

FORMAT_NAME = "xfeat_ros map"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 30  # packed or unpacked
MAX_MANIFEST_BYTES = 1 << 16
RESERVED_BYTES = 1 << 20  # for the manifest, the archive's headers, and one more keyframe with its edges
GLOBAL_DESCRIPTOR = np.dtype(("<f2", (GLOBAL_DESCRIPTOR_SIZE,)))
MEMBERS = {"keyframes": KEYFRAME, "edges": EDGE, "points": POINT, "global_descriptors": GLOBAL_DESCRIPTOR}
PARSE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError)


def has_capacity(tables: MapTables) -> bool:
    """Return True if the file of `tables` stays within `MAX_BYTES` with one more keyframe."""
    keyframe_bytes = len(tables.keyframes) * (KEYFRAME.itemsize + GLOBAL_DESCRIPTOR.itemsize)
    point_bytes = int(tables.keyframes["point_count"].sum()) * POINT.itemsize
    return keyframe_bytes + point_bytes + tables.edges.nbytes + RESERVED_BYTES <= MAX_BYTES


def write_map(path: Path, tables: MapTables) -> None:
    """Replace `path` atomically: whenever the process or the power fails, it holds the old map or the new one."""
    manifest = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "descriptor_space": DESCRIPTOR_SPACE,
        "main_component": int(tables.main_component),
        "level_from_map": tables.level_from_map.tolist(),
    }
    members = {
        "keyframes": [tables.keyframes],
        "edges": [tables.edges],
        "points": tables.points,
        "global_descriptors": [tables.retrieval_index.descriptors.astype(GLOBAL_DESCRIPTOR.base)],
    }
    path = path.resolve()  # A symbolic link stays one.
    with closing(create_scratch_directory(path.parent)) as scratch:
        with (scratch.path / path.name).open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest, indent=2))
                for name, parts in members.items():
                    with archive.open(zipfile.ZipInfo(name), "w") as member:
                        member.writelines(part.tobytes() for part in parts)
            file.flush()
            os.fsync(file.fileno())
        (scratch.path / path.name).replace(path)


def read_map(path: Path) -> MapTables:
    """Return the content of `path`. Raise `InputError`, which names it, unless it is a valid map."""
    try:
        file = path.open("rb") if path.is_file() or not path.exists() else None
    except OSError as error:
        raise InputError(f"cannot read the map {path}: {error.strerror}") from None
    if file is None:
        raise InputError(f"the map {path} is not a regular file")
    try:
        with file:
            _check_size(path, os.fstat(file.fileno()).st_size)
            with zipfile.ZipFile(file) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
                manifest = _read_manifest(path, archive)
                members = {name: np.frombuffer(archive.read(name), dtype) for name, dtype in MEMBERS.items()}
        return _build_tables(manifest, **members)
    except InputError:
        raise
    except PARSE_ERRORS as error:
        raise InputError(f"{path} is damaged, or is not a map: {error}") from None


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} holds {byte_count >> 20} MiB, and the limit for a map is {MAX_BYTES >> 20} MiB")


def _read_manifest(path: Path, archive: zipfile.ZipFile) -> Any:
    with archive.open("manifest.json") as member:
        manifest = json.loads(member.read(MAX_MANIFEST_BYTES))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise ValueError(f"its manifest does not have the format {FORMAT_NAME!r}")
    if (version := manifest["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, but this release reads {FORMAT_VERSION}; upgrade xfeat_ros"
        )
    if (space := manifest["descriptor_space"]) != DESCRIPTOR_SPACE:
        raise InputError(
            f"{path} is from an incompatible network: its descriptor space is {space!r}, not {DESCRIPTOR_SPACE!r}"
        )
    return manifest


def _build_tables(manifest: Any, keyframes: Array, edges: Array, points: Array, global_descriptors: Array) -> MapTables:
    """Return the validated tables. Raise `ValueError` if they are inconsistent."""
    count, components, point_counts = len(keyframes), keyframes["component"], keyframes["point_count"]
    main_component = manifest["main_component"]
    level_from_map = validate_array(manifest["level_from_map"], (4, 4), "the map's level_from_map")
    indices = np.concatenate([components, edges["source"], edges["target"]])
    if ((indices < 0) | (indices >= count)).any() or main_component not in components.tolist():
        raise ValueError("it refers to a keyframe that it does not have")
    crosses_components = components[edges["source"]] != components[edges["target"]]
    if crosses_components.any() or (components[components] != components).any():
        raise ValueError("its components do not match its edges")
    has_valid_counts = ((point_counts >= 0) & (point_counts <= MAX_POINT_COUNT)).all()
    if not has_valid_counts or point_counts.sum() != len(points) or len(global_descriptors) != count:
        raise ValueError("its tables differ in length")
    if not all(map(is_rigid, [level_from_map, *keyframes["pose"], *edges["pose"]])):
        raise ValueError("a pose is not a rigid transform")
    positive = points["inverse_depth_sigma"], keyframes["scene_distance_m"]
    finite = *positive, points["ray"], points["inverse_depth"], edges["covariance"], global_descriptors
    if not (all(np.isfinite(values).all() for values in finite) and all((values > 0).all() for values in positive)):
        raise ValueError("a value is out of range")
    np.linalg.cholesky(edges["covariance"])  # It raises a ValueError unless each is positive definite.
    return MapTables(
        keyframes.copy(),
        edges.copy(),
        np.split(points, np.cumsum(point_counts)[:-1]),
        RetrievalIndex(global_descriptors),
        int(main_component),
        level_from_map,
    )
