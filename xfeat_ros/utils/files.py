"""Bounded reads, atomic writes, and the locked work directories in which files are written before their rename."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
import uuid
import weakref
from contextlib import closing, suppress
from pathlib import Path

SCRATCH_NAME = ".xfeat_ros-{}.tmp"


class WorkDirectory:
    """An empty directory, `path`, under `root`, which this process owns until `close`. Raises `BlockingIOError` if
    another process owns `root`.

    The kernel releases the lock of a killed process, so the next owner deletes whatever that process left.
    """

    def __init__(self, root: Path) -> None:
        descriptor, is_locked = _lock_directory(root)
        # On a file system without locks, existing files may belong to a running process and must stay.
        self.path = root / ("files" if is_locked else uuid.uuid4().hex)
        self.close = weakref.finalize(self, _remove_work_directory, self.path, descriptor)
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()


def create_scratch_directory(parent: Path | None = None) -> WorkDirectory:
    """Return a new work directory in `parent` (default: `TMPDIR`), after deleting those of killed processes."""
    parent = parent or Path(tempfile.gettempdir())
    for root in list(parent.glob(SCRATCH_NAME.format("*"))):
        with suppress(OSError):
            WorkDirectory(root).close()
    while True:
        with suppress(BlockingIOError):  # Another process's cleanup can lock the new directory first.
            return WorkDirectory(parent / SCRATCH_NAME.format(uuid.uuid4().hex))


def read_bounded(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`. Raise `OSError` if it is unreadable or exceeds `max_bytes`."""
    size = path.stat().st_size
    if size <= max_bytes:
        with path.open("rb") as file:
            content = file.read((size or max_bytes) + 1)  # A pipe or a device reports a size of 0.
        if len(content) <= max_bytes:
            return content
    raise OSError(errno.EFBIG, f"it is larger than the limit of {max_bytes >> 20} MiB")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. Readers never see a partial file, and a failure leaves the old content."""
    with closing(create_scratch_directory(path.parent)) as scratch:
        (scratch.path / path.name).write_bytes(content)
        (scratch.path / path.name).replace(path)


def _lock_directory(root: Path) -> tuple[int, bool]:
    """Create `root`, and return its lock file's descriptor and whether the file system supports locks."""
    while True:
        with suppress(FileExistsError):
            root.mkdir(0o700)
        with suppress(FileNotFoundError):  # The previous owner can remove `root` between any two of these calls.
            status = root.lstat()
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(root))
            descriptor = os.open(root / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                is_locked = _lock_file(descriptor)
                if os.path.samestat(os.fstat(descriptor), (root / "lock").stat()):
                    return os.dup(descriptor), is_locked
            finally:
                os.close(descriptor)


def _lock_file(descriptor: int) -> bool:
    """Lock `descriptor` exclusively. Return False if locks are unsupported; raise `BlockingIOError` if it is held."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # Some network file systems have no locks.
        return False
    return True


def _remove_work_directory(path: Path, lock_descriptor: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        (path.parent / "lock").unlink()
        path.parent.rmdir()
    os.close(lock_descriptor)
