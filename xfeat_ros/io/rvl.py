"""Decodes run-length and variable-length (RVL) coded depth images (Wilson, 2017), as used by `compressedDepth`."""

import struct
from typing import Annotated

import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.images import check_size
from xfeat_ros.utils.jit import kernel, subroutine

SIZE_HEADER = struct.Struct("<II")
MAX_NUMBER_BITS = 33


def decode_rvl(content: memoryview) -> Array:
    """Return the uint16 image (H, W) in `content`, which is the width, the height and the RVL code."""
    if len(content) >= SIZE_HEADER.size:
        width, height = SIZE_HEADER.unpack(content[: SIZE_HEADER.size])
        check_size(width, height, 1)
        word_count = (len(content) - SIZE_HEADER.size) // 4
        words = np.frombuffer(content, "<u4", word_count, SIZE_HEADER.size).astype(np.uint32)
        if _decode_runs(words, values := np.zeros(width * height, np.uint16)):
            return values.reshape(height, width)
    raise InputError(f"the depth image (rvl, {len(content)} bytes) is corrupt")


@subroutine
def _read_number(words: Array, nibble_index: int) -> tuple[int, int]:
    """Return (the number that starts at `nibble_index`, or -1 if it is invalid; the index of the next nibble).

    Each nibble has 3 data bits and a continuation flag.
    """
    number = shift = 0
    while nibble_index < 8 * len(words) and shift < MAX_NUMBER_BITS:
        bits = np.int64(words[nibble_index // 8]) >> (28 - 4 * (nibble_index % 8))
        number, shift, nibble_index = number | int(bits & 7) << shift, shift + 3, nibble_index + 1
        if not bits & 8:
            return number, nibble_index
    return -1, nibble_index


@kernel
def _decode_runs(words: Annotated[Array, np.uint32, 1], values: Annotated[Array, np.uint16, 1]) -> bool:
    """Decode `words` into the zero-initialised `values` (H * W,). Return False if the code is truncated or too long.

    Each run is a count of zeros, a count of nonzero values, and the zigzag-coded differences of those values.
    """
    nibble_index = offset = value = 0
    while offset < len(values):
        zero_count, nibble_index = _read_number(words, nibble_index)
        value_count, nibble_index = _read_number(words, nibble_index)
        if min(zero_count, value_count) < 0 or offset + zero_count + value_count > len(values):
            return False
        for index in range(offset + zero_count, offset + zero_count + value_count):
            code, nibble_index = _read_number(words, nibble_index)
            if code < 0:
                return False
            value += (code >> 1) ^ -(code & 1)
            values[index] = value & 0xFFFF
        offset += zero_count + value_count
    return True
