"""Safe output for all commands: check that no input is replaced, lock the output, stage it, and rename it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.files import WorkDirectory


@contextmanager
def stage_outputs(
    outputs: Sequence[Path], inputs: Iterable[Path], is_earlier_output: Callable[[Path], bool] = lambda _: False
) -> Iterator[Path]:
    """Lock `outputs`, which share one parent, and yield an empty staging directory on their file system.

    The caller renames finished files out of it. The rest is deleted on exit, or by the next run after a kill.
    Raises `InputError` if another run holds the lock, or if an output overlaps an input. An existing output inside an
    input directory counts as input data unless `is_earlier_output` returns True for it.
    """
    parent = outputs[0].parent
    work_root = parent / f".{outputs[0].name}.partial"
    for input_path in inputs:
        _check_no_overlap(input_path, work_root, may_be_inside=True)
        for output in outputs:
            _check_no_overlap(input_path, output, is_earlier_output(output))
    with ExitStack() as stack:
        for directory in reversed([path for path in (parent, *parent.parents) if not path.exists()]):
            directory.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, directory)
        try:
            work_directory = stack.enter_context(closing(WorkDirectory(work_root)))
        except BlockingIOError:
            raise InputError(f"Another run is writing {outputs[0]}. Choose another --out") from None
        yield work_directory.path


def check_replaceable(output: Path, overwrite: bool) -> None:
    """Raise `InputError` unless `output` is absent, or is a regular file and `overwrite` is True."""
    if output.exists() and not output.is_file():
        raise InputError(f"--out must name a file, and {output} is not one")
    if os.path.lexists(output) and not overwrite:
        raise InputError(f"{output} exists. Choose another --out, or pass --overwrite")


def _check_no_overlap(input_path: Path, output: Path, may_be_inside: bool) -> None:
    """Raise `InputError` if `output` contains the input, or lies inside it while `may_be_inside` is False."""
    if not (output.exists() and input_path.exists()):
        return
    for path in (input_path, *_find_symlinks(input_path)):
        if _is_within(path, output) or (not may_be_inside and _is_within(output, path)):
            raise InputError(
                f"The output {output} overlaps the input {path}, which would be lost. Choose another --out"
            )


def _find_symlinks(directory: Path) -> Iterator[Path]:
    """Yield the valid symbolic links under `directory`, through which a data set may use files elsewhere."""
    for parent, directory_names, file_names in os.walk(directory):
        paths = (Path(parent, name) for name in directory_names + file_names)
        yield from (path for path in paths if path.is_symlink() and path.exists())


def _is_within(path: Path, ancestor: Path) -> bool:
    """Return True if `path` is `ancestor` or lies under it. Inodes are compared, so links and mounts do not hide it."""
    resolved = path.resolve()
    return any(candidate.samefile(ancestor) for candidate in (resolved, *resolved.parents))


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
