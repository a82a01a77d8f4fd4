"""Convert a BGR image to the encodings that camera drivers publish."""

import itertools
import re
import struct

import cv2
import numpy as np

from xfeat_ros.io.images import CompressedImage, RawImage


def _to_grey(bgr):
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)


def _make_constant_plane(bgr):
    return np.full(bgr.shape[:2], 128, np.uint8)


def _make_bayer_converter(pattern):
    cell = np.reshape(["bgr".index(channel) for channel in pattern], (2, 2))
    return lambda bgr: np.choose(np.tile(cell, (len(bgr) // 2, bgr.shape[1] // 2)), bgr.transpose(2, 0, 1))


def _make_12_bit_converter(convert):
    return lambda bgr: convert(bgr).astype(np.uint16) * 16


BASE_LAYOUTS = {
    "mono": _to_grey,
    "rgb": lambda bgr: bgr[..., ::-1],
    "bgr": lambda bgr: bgr,
    "rgba": lambda bgr: np.dstack([bgr[..., ::-1], _make_constant_plane(bgr)]),
    "bgra": lambda bgr: np.dstack([bgr, _make_constant_plane(bgr)]),
    **{f"bayer_{pattern}": _make_bayer_converter(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}
LAYOUTS = {
    **{f"{name}8": convert for name, convert in BASE_LAYOUTS.items()},
    **{f"{name}16": _make_12_bit_converter(convert) for name, convert in BASE_LAYOUTS.items()},
    **dict.fromkeys(("yuv422", "uyvy"), lambda bgr: np.dstack([_make_constant_plane(bgr), _to_grey(bgr)])),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), lambda bgr: np.dstack([_to_grey(bgr), _make_constant_plane(bgr)])),
    **dict.fromkeys(("nv12", "nv21"), lambda bgr: np.vstack([_to_grey(bgr), _make_constant_plane(bgr)[::2]])),
    "8UC1": _to_grey,
    "8UC3": BASE_LAYOUTS["bgr"],
    "16UC1": _make_12_bit_converter(_to_grey),
}


def make_raw_image(bgr, encoding, padding=0, big_endian=False):
    """Return `bgr` (H, W, 3) as a `RawImage` in `encoding`, with `padding` extra bytes per row."""
    pixels = LAYOUTS[encoding](bgr)
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">" if big_endian else "<")).reshape(len(pixels), -1)
    rows = np.pad(rows.view(np.uint8), ((0, 0), (0, padding)), constant_values=77)
    return RawImage(*bgr.shape[:2], encoding, int(big_endian), rows.shape[1], rows.ravel())


def make_compressed_image(pixels, image_format, suffix, *options):
    return CompressedImage(image_format, cv2.imencode(suffix, pixels, options)[1].ravel())


def encode_rvl(values, encoding="16UC1", *quantisation_parameters):
    """Return the uint16 image `values` (H, W) as an RVL `CompressedImage` of compressed_depth_image_transport."""
    runs = []
    previous = 0
    nibbles = []
    for zero_run, valid_run in re.findall(b"(?=.)(0*)(1*)", (values.ravel().astype(bool) + np.uint8(48)).tobytes()):
        runs.append([len(zero_run), len(valid_run)])
    valid_values = iter(values[values > 0].tolist())
    for run in runs:
        for value in itertools.islice(valid_values, run[1]):
            run.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    for number in itertools.chain(*runs):
        while number > 7:  # Octal digits, the lowest first. The fourth bit marks that another follows.
            nibbles.append(8 + number % 8)
            number //= 8
        nibbles.append(number)
    words = np.reshape(nibbles + [0] * (-len(nibbles) % 8), (-1, 8)) @ 16 ** np.arange(7, -1, -1)
    header = struct.pack("<iffII", 0, *quantisation_parameters or (0, 0), *values.shape[::-1])
    return CompressedImage(
        f"{encoding}; compressedDepth rvl", np.frombuffer(header + words.astype("<u4").tobytes(), np.uint8)
    )
