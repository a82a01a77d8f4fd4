"""Decompresses a bag's chunks and messages with a size limit, since a few kilobytes can expand to gigabytes."""

import bz2
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import lz4.frame
from rosbags.rosbag1 import reader as rosbag1
from rosbags.rosbag2 import storage_mcap

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["decompress_chunk", "zstd"]

MAX_BYTES = 512 << 20  # Recorders write chunks of 1 MB, or of one message; a 4K colour image has 25 MB.
BLOCK_BYTES = 32 << 20
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}


def decompress_chunk(compression: str, content: bytes, declared_bytes: int = 0, allow_truncated: bool = False) -> bytes:
    """Return `content` decompressed. Raise `ValueError` if its actual size or `declared_bytes` exceeds `MAX_BYTES`.

    A truncated chunk raises `EOFError`; with `allow_truncated`, its decodable prefix is returned instead.
    """
    if compression in ("", "none"):
        return content
    # The first pass only counts bytes, so that an oversized chunk is never held in memory. Most chunks fit in one
    # block, and need no second pass.
    decompressor = DECOMPRESSORS[compression]()
    size = 0
    pending_input = content
    while max(size, declared_bytes) <= MAX_BYTES:
        block = decompressor.decompress(pending_input, BLOCK_BYTES)
        pending_input = b""
        size += len(block)
        if decompressor.eof or len(block) < BLOCK_BYTES:
            break
    if max(size, declared_bytes) > MAX_BYTES:
        raise ValueError(f"a chunk decompresses to more than the limit of {MAX_BYTES >> 20} MiB")
    if not allow_truncated and not decompressor.eof:
        raise EOFError(f"a {compression} chunk is truncated")
    return bytes(block if len(block) == size else DECOMPRESSORS[compression]().decompress(content))


# rosbags decompresses a whole chunk before it checks the size, and has no public API to limit that. Its decompressor
# tables are therefore patched, and `requirements/library.txt` caps its version.
storage_mcap.DECOMPRESSORS.update({name: partial(decompress_chunk, name) for name in ("lz4", "zstd")})
rosbag1.decompressors.update({name: partial(decompress_chunk, name) for name in ("bz2", "lz4")})
