"""The disk cache of downloaded weights, converted networks and compiled kernels.

The cache is optional: a missing, corrupt or unwritable file only slows the start.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from xfeat_ros.utils.files import write_atomically

CHECKSUM_BYTES = hashlib.sha256().digest_size

log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return `XFEAT_CACHE_DIR` if it is set, otherwise `xfeat_ros` under `XDG_CACHE_HOME` or `~/.cache`."""
    home = os.path.expanduser("~")  # noqa: PTH111  pathlib raises for a UID that has no passwd entry.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path(home if home != "~" else "/", ".cache"))
    return Path(os.environ.get("XFEAT_CACHE_DIR") or user_cache / "xfeat_ros")


def write_cache_file(paths: Sequence[Path], content: bytes) -> None:
    """Write `content` atomically to the first writable path in `paths`. Log one warning if none is writable."""
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
            return
        except OSError as error:
            cause = error.strerror
    _warn_unwritable_once(get_cache_directory(), cause)


def write_cache_entry(paths: Sequence[Path], cache_key: str, content: bytes) -> None:
    """Write `content` as `write_cache_file` does, prefixed by a checksum of `cache_key` and `content`."""
    write_cache_file(paths, _compute_checksum(cache_key, content) + content)


def read_cache_entry(paths: Sequence[Path], cache_key: str) -> bytes | None:
    """Return the content of the first intact entry in `paths` that was written for `cache_key`, or None."""
    for path in paths:
        try:
            entry = path.read_bytes()
        except OSError:
            continue
        if entry[:CHECKSUM_BYTES] == _compute_checksum(cache_key, content := entry[CHECKSUM_BYTES:]):
            return content
    return None


def compute_short_hash(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _compute_checksum(cache_key: str, content: bytes) -> bytes:
    return hashlib.sha256(cache_key.encode() + content).digest()


@cache
def _warn_unwritable_once(directory: Path, cause: str) -> None:
    log.warning(
        "Cannot write to %s (%s), so every start is as slow as the first. Set XFEAT_CACHE_DIR to a writable directory.",
        directory,
        cause,
    )
