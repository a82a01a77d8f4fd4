"""Decodes image messages, from rclpy or from a bag, to arrays. The node and the readers share this decoder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from xfeat_ros.io.tables import IMAGE_NAME
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.files import read_bounded
from xfeat_ros.utils.image_codecs import MAX_BYTES, decompress_image
from xfeat_ros.utils.images import check_size

# For each family of encodings: channel count, and OpenCV's conversion to grey. OpenCV names a Bayer pattern after
# its second row, ROS after its first.
FAMILIES = {
    "mono": (1, None),
    "rgb": (3, cv2.COLOR_RGB2GRAY),
    "bgr": (3, cv2.COLOR_BGR2GRAY),
    "rgba": (4, cv2.COLOR_RGBA2GRAY),
    "bgra": (4, cv2.COLOR_BGRA2GRAY),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2GRAY),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2GRAY),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2GRAY),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2GRAY),
}
# For each encoding: NumPy type, channel count, conversion. Planar YUV data starts with the full luma plane.
ENCODINGS: dict[str, tuple[str, int, int | None]] = {
    **{f"{family}{bits}": (f"u{bits // 8}", *layout) for family, layout in FAMILIES.items() for bits in (8, 16)},
    **{
        f"{bits}uc{FAMILIES[name][0]}": (f"u{bits // 8}", *FAMILIES[name])
        for name in ("mono", "bgr", "bgra")
        for bits in (8, 16)
    },
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2GRAY_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2GRAY_YUY2)),
    **dict.fromkeys(("nv12", "nv21", "nv24"), ("u1", 1, None)),
    "16sc1": ("i2", 1, None),
    "32fc1": ("f4", 1, None),
}


@dataclass(frozen=True)
class RawImage:
    """The fields of `sensor_msgs/Image` besides its header."""

    height: int
    width: int
    encoding: str
    is_bigendian: int
    step: int
    data: Any

    @classmethod
    def from_array(cls, image: Array) -> "RawImage":
        """Return the message fields of `image`: grey (H, W) or BGR (H, W, 3) of 8 or 16 bits, or (H, W) of float32."""
        encoding = (
            "32FC1" if image.dtype == np.float32 else f"{'mono' if image.ndim == 2 else 'bgr'}{8 * image.itemsize}"
        )
        data = np.ascontiguousarray(image).view(np.uint8).ravel()
        return cls(image.shape[0], image.shape[1], encoding, 0, image[0].nbytes, data)


@dataclass(frozen=True)
class CompressedImage:
    """The fields of `sensor_msgs/CompressedImage` besides its header."""

    format: str
    data: Any


def get_image_fields(message: Any) -> dict[str, Any]:
    """Return the fields of a raw or compressed image `message` by name, without the header."""
    return {
        field.name: getattr(message, field.name)
        for field in fields(CompressedImage if hasattr(message, "format") else RawImage)
    }


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files in `directory`, unsorted. Skip hidden files, such as macOS's `._` metadata files."""
    return [path for path in directory.iterdir() if IMAGE_NAME.fullmatch(path.name) and not path.name.startswith(".")]


def sort_naturally(files: Iterable[Path]) -> list[Path]:
    """Return `files` sorted by name, with numbers compared by value (2 before 10)."""
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def read_image_file(path: Path) -> CompressedImage:
    """Return the bytes of `path` as a `CompressedImage`, without decoding them."""
    try:
        content = read_bounded(path, MAX_BYTES)
    except OSError as error:
        raise InputError(f"the file cannot be read: {error.strerror}") from None
    return CompressedImage(path.suffix[1:].lower().replace("jpg", "jpeg"), np.frombuffer(content, np.uint8))


def decode_image(message: Any) -> Array:
    """Return a raw or compressed image `message` as grey (H, W) or BGR (H, W, 3), at its original bit depth."""
    return _decompress_image(message) if hasattr(message, "format") else _unpack_image(message)


def _unpack_image(message: RawImage) -> Array:
    """Return a raw image `message` as a single-channel array (H, W) in native byte order."""
    encoding = message.encoding.lower()
    height, width, step = message.height, message.width, message.step
    if encoding not in ENCODINGS:
        raise InputError(f"the image encoding {message.encoding!r} is not supported")
    check_size(width, height)
    type_code, channel_count, conversion = ENCODINGS[encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    data = np.frombuffer(message.data, np.uint8)
    if encoding in ("nv12", "nv21") and len(data) == height * step and 2 * step >= 3 * width:
        step = step * 2 // 3  # Some drivers include the chroma plane in the step.
    if step < (row_bytes := width * channel_count * dtype.itemsize):
        raise InputError(f"the image's step is {step} bytes, but a row of {width} {encoding} pixels needs {row_bytes}")
    if len(data) < height * step:
        raise InputError(f"the image's data has {len(data)} bytes, but height * step is {height * step}")
    rows = np.ascontiguousarray(data[: height * step].reshape(height, step)[:, :row_bytes])
    pixels = rows.view(dtype).astype(type_code, copy=False).reshape(height, width, channel_count)
    return pixels[..., 0] if conversion is None else cv2.cvtColor(pixels, conversion)


def _decompress_image(message: CompressedImage) -> Array:
    """Return a compressed image `message` as an array. Demosaic it to grey if its format names a Bayer pattern."""
    image = decompress_image(bytes(memoryview(message.data)), message.format)
    bayer_match = re.match("bayer_[bgr]{4}", message.format)
    if bayer_match and image.ndim == 2 and bayer_match[0] in FAMILIES:
        return _unpack_image(replace(RawImage.from_array(image), encoding=f"{bayer_match[0]}{8 * image.itemsize}"))
    return image
