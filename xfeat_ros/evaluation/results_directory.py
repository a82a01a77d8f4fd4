"""Replaces the results of an earlier run, and no other file. `metrics.json` lists each result's SHA-256."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xfeat_ros.evaluation.log import INTERRUPTED_MESSAGE
from xfeat_ros.evaluation.metrics import Metrics
from xfeat_ros.evaluation.results import (
    BAG_NAME,
    COLMAP_NAME,
    FRAMES_NAME,
    MAP_TRAJECTORY_NAME,
    METRICS_NAME,
    REPORT_NAME,
    TRACKS_IMAGE_NAME,
    TRAJECTORY_NAME,
    TRUTH_NAME,
    VIDEO_NAME,
    read_metrics,
)
from xfeat_ros.io.staging import stage_outputs
from xfeat_ros.utils.errors import InputError

CORE_NAMES = (METRICS_NAME, TRAJECTORY_NAME, TRUTH_NAME, FRAMES_NAME, REPORT_NAME)
RESULT_NAMES = (*CORE_NAMES, VIDEO_NAME, TRACKS_IMAGE_NAME, BAG_NAME, COLMAP_NAME, MAP_TRAJECTORY_NAME)
# The relative paths of the files that a run can write into the directories among `RESULT_NAMES`.
FILE_PATTERNS = {
    BAG_NAME: re.compile(rf"metadata\.yaml|{BAG_NAME}(_\d+)?\.mcap"),
    COLMAP_NAME: re.compile(r"(sparse/\d+/)?(cameras|images|points3D)\.txt|points\.ply|images/\d{6,}_-?\d+\.jpg"),
}
HASH_BLOCK_BYTES = 1 << 20

log = logging.getLogger(__name__)


@contextmanager
def stage_results(
    output_directory: Path, inputs: Iterable[Path], overwrite: bool, optional_names: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a staging directory, whose files replace an earlier run's on exit unless this run was interrupted.

    `optional_names` are those of `RESULT_NAMES` that this run writes besides `CORE_NAMES`.
    """
    outputs = [output_directory / name for name in RESULT_NAMES]
    written_names = (*CORE_NAMES, *optional_names)
    with stage_outputs(outputs, inputs, is_earlier_output=lambda _: True) as staging_directory:
        _find_replaceable_files(output_directory, written_names, overwrite)
        yield staging_directory
        earlier_files = _find_replaceable_files(output_directory, written_names, overwrite)  # The run may take hours.
        metrics = read_metrics(staging_directory)
        if earlier_files and INTERRUPTED_MESSAGE in metrics["problems"]:
            log.warning("Interrupted. The earlier results in %s are unchanged.", output_directory)
            raise KeyboardInterrupt
        _publish_results(staging_directory, metrics, output_directory, earlier_files)


def _publish_results(
    staging_directory: Path, metrics: Metrics, output_directory: Path, earlier_files: list[Path]
) -> None:
    """Delete `earlier_files`, and move the staged files to `output_directory` with their hashes in `metrics.json`.

    The order keeps every result listed in the current `metrics.json`, even if the process is killed midway.
    """
    staged_files = sorted(path for path in staging_directory.rglob("*") if path.is_file())
    hashes = {path.relative_to(staging_directory).as_posix(): _hash_file(path) for path in staged_files}
    del hashes[METRICS_NAME]
    (staging_directory / METRICS_NAME).write_text(json.dumps(metrics | {"files": hashes}, indent=2) + "\n")
    for path in earlier_files:
        if path != output_directory / METRICS_NAME:
            path.unlink()
        with suppress(OSError):  # A directory that still has files stays.
            for directory in path.relative_to(output_directory).parents[:-1]:
                (output_directory / directory).rmdir()
    for name in (METRICS_NAME, *hashes):
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(output_directory / name)


def _find_replaceable_files(output_directory: Path, written_names: Collection[str], overwrite: bool) -> list[Path]:
    """Return an earlier run's unmodified files. Raises `InputError` if this run would replace any other file."""
    try:
        metrics = read_metrics(output_directory / METRICS_NAME)
    except InputError:
        metrics = None
    earlier_files = []
    for name in RESULT_NAMES:
        for path in _find_colliding_paths(output_directory / name):
            if metrics and _is_unmodified_result(path, output_directory, metrics):
                earlier_files.append(path)
            elif name in written_names:
                raise InputError(
                    f"{path} is not from an earlier run, or was modified since, and would be lost. "
                    "Move it, or choose another --out"
                )
    if earlier_files and not overwrite:
        raise InputError(f"{output_directory} contains earlier results. Choose another --out, or give --overwrite")
    return earlier_files


def _find_colliding_paths(output: Path) -> Iterator[Path]:
    """Yield the existing paths that writing `output` could replace."""
    if output.name in FILE_PATTERNS and output.is_dir() and not output.is_symlink():
        pattern = FILE_PATTERNS[output.name]
        yield from (path for path in output.rglob("*") if pattern.fullmatch(path.relative_to(output).as_posix()))
        # Results cannot be renamed through a link into another directory, whose files this search does not cover.
        subdirectories = (output / "images", output / "sparse", *output.glob("sparse/[0-9]*"))
        yield from (path for path in subdirectories if path.is_symlink() or path.is_file())
    elif os.path.lexists(output):
        yield output


def _is_unmodified_result(path: Path, output_directory: Path, metrics: Metrics) -> bool:
    name = path.relative_to(output_directory).as_posix()
    if path.is_symlink() or not path.is_file():
        return False
    if name == METRICS_NAME:
        return True
    if isinstance(hashes := metrics.get("files"), dict):
        return name in hashes and hashes[name] == _hash_file(path)
    # Releases up to 0.4.0 listed no files. They wrote all but two before `metrics.json`, and noted a COLMAP model.
    if name in CORE_NAMES or name == TRACKS_IMAGE_NAME:
        return name != TRUTH_NAME or metrics["accuracy"] is not None
    if name == MAP_TRAJECTORY_NAME or (
        name.startswith(COLMAP_NAME) and "COLMAP model" not in str(metrics.get("notes"))
    ):
        return False
    return path.stat().st_mtime_ns <= (output_directory / METRICS_NAME).stat().st_mtime_ns


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
