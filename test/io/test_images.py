"""Decoding of raw and compressed image messages."""

import re
from dataclasses import replace
from functools import partial

import cv2
import drivers
import numpy as np
import pytest

from xfeat_ros import InputError
from xfeat_ros.io.images import ENCODINGS, CompressedImage, RawImage, decode_image

# The image is smooth, so that demosaicing is nearly exact. Its channels differ enough to detect a swap of two.
Y, X = np.mgrid[:48, :64]
BGR = np.dstack([10 + X, 60 + 2 * Y, 250 - X - Y]).astype(np.uint8)
GREY = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)
PIXELS = {encoding: convert(BGR) for encoding, convert in drivers.LAYOUTS.items()}
make_raw_image = partial(drivers.make_raw_image, BGR)


def compress_image(format_name, suffix, pixels=BGR):
    return drivers.make_compressed_image(pixels, format_name, suffix)


def assert_matches_test_image(image):
    grey = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    assert (grey / (16 if grey.itemsize == 2 else 1))[2:-2, 2:-2] == pytest.approx(GREY[2:-2, 2:-2], abs=2)


@pytest.mark.parametrize("encoding", PIXELS)
@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (3, False), (8, True)])
def test_every_encoding_decodes_to_the_source_image(encoding, padding, big_endian):
    assert_matches_test_image(decode_image(make_raw_image(encoding, padding, big_endian)))


def test_nv12_step_may_include_the_chroma_plane():
    assert_matches_test_image(decode_image(replace(make_raw_image("nv12"), step=96)))


@pytest.mark.parametrize(
    "message",
    [
        *(compress_image(label, ".jpg") for label in ("jpeg", "jpg", "bgr8; jpeg compressed bgr8", "")),
        compress_image("png", ".png"),
        compress_image("mono16; png compressed ", ".png", PIXELS["mono16"]),
        compress_image("bayer_grbg8; png compressed ", ".png", PIXELS["bayer_grbg8"]),
    ],
    ids=lambda message: message.format,
)
def test_compressed_images_decode_to_the_source_image(message):
    assert_matches_test_image(decode_image(message))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (replace(make_raw_image("mono8"), data=b"\0" * 100), "100 bytes"),
        (replace(make_raw_image("bgr8"), step=64), "step is 64"),
        (replace(make_raw_image("mono8"), width=0, height=0), "0x0"),
        (replace(make_raw_image("mono8"), width=100_000), "100000x48"),
        (replace(make_raw_image("mono8"), encoding="h264"), "h264"),
        (CompressedImage("jpeg", b""), "corrupt"),
        (CompressedImage("jpeg", compress_image("", ".jpg").data[:-200]), "corrupt"),
        (CompressedImage("png", compress_image("", ".png").data[:-200]), "corrupt"),
        (compress_image("png", ".png", np.zeros((40, 9000), np.uint8)), "9000x40"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_invalid_images_are_rejected_with_the_cause(message, cause):
    with pytest.raises(InputError, match=cause):
        decode_image(message)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tiff", ".webp", ".pgm"])
def test_corrupted_bytes_decode_or_raise_input_error(suffix):
    random = np.random.default_rng(0)
    content = compress_image("", suffix, GREY).data
    assert_matches_test_image(decode_image(CompressedImage("", content)))
    rejected_count = 0
    for _ in range(300):
        corrupted = content.copy()
        corrupted[random.integers(random.choice([60, len(corrupted)]), size=3)] = random.integers(256, size=3)
        try:
            assert decode_image(CompressedImage("", corrupted)).size > 0
        except InputError:
            rejected_count += 1
    assert rejected_count > 0


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tiff", ".webp", ".pgm"])
def test_random_valid_lossless_images_decode_exactly(suffix):
    random = np.random.default_rng(0)
    for _ in range(20):
        size = random.integers(32, 70, 2)
        expected = random.integers(256, size=(*size, 3) if suffix == ".webp" else size, dtype=np.uint8)
        assert np.array_equal(decode_image(compress_image("", suffix, expected)), expected)


def get_pixel_layout(encoding):
    """Return (NumPy type code, channel count) of a ROS `encoding`, independently of the decoder's table."""
    if match := re.fullmatch(r"(\d+)([usf])c(\d)", encoding):
        return f"{match[2].replace('s', 'i')}{int(match[1]) // 8}", int(match[3])
    if encoding.startswith(("yu", "uy")):
        return "u1", 2
    channel_count = len(encoding.rstrip("168")) if encoding.startswith(("rgb", "bgr")) else 1
    return "u2" if encoding.endswith("16") else "u1", channel_count


def compute_row_byte_count(encoding, width):
    type_code, channel_count = get_pixel_layout(encoding)
    return width * channel_count * np.dtype(type_code).itemsize


def assert_decodes_to_its_pixels(message):
    """Assert that the valid raw `message` decodes to the grey values (H, W) of its bytes."""
    encoding, height, width, step = message.encoding, message.height, message.width, message.step
    if encoding in ("nv12", "nv21") and len(message.data) == height * step and 2 * step >= 3 * width:
        step = step * 2 // 3  # The step includes the chroma plane.
    type_code, channel_count = get_pixel_layout(encoding)
    dtype = np.dtype(type_code).newbyteorder(">" if message.is_bigendian else "<")
    rows = [np.frombuffer(message.data, dtype, width * channel_count, row * step) for row in range(height)]
    pixels = np.array(rows, type_code).reshape(height, width, channel_count)
    image = decode_image(message)
    assert (image.shape, image.dtype) == ((height, width), np.dtype(type_code))
    if channel_count >= 3:
        weights = [0.299, 0.587, 0.114] if encoding.startswith("rgb") else [0.114, 0.587, 0.299]
        assert abs(image - pixels[..., :3] @ weights).max() <= 1 + 1e-4 * np.iinfo(type_code).max  # fixed-point weights
    elif encoding.startswith("bayer"):  # The demosaicing itself is tested above, on a smooth image.
        unpadded = replace(RawImage.from_array(pixels[..., 0]), encoding=encoding)
        assert np.array_equal(image, decode_image(unpadded))
    else:
        luma_channel = int(encoding in ("yuv422", "uyvy"))
        assert np.array_equal(image, pixels[..., luma_channel], equal_nan=True)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_random_valid_raw_images_decode_to_their_pixels(encoding):
    random = np.random.default_rng(0)
    for _ in range(10):
        height, width = random.choice([32, 33, 35, 48], 2).tolist()
        step = compute_row_byte_count(encoding, width) + int(random.choice([0, 1, 8]))
        data = random.bytes(height * step + random.integers(3))
        assert_decodes_to_its_pixels(RawImage(height, width, encoding, random.integers(2), step, data))


def test_random_raw_fields_are_decoded_if_valid_and_otherwise_rejected():
    random = np.random.default_rng(0)
    valid_count = 0
    for _ in range(2000):
        height, width = random.choice([0, 1, 32, 33, 35, 48, 2**31, 2**32 - 1], 2).tolist()
        step = int(random.choice([0, width, width + 1, 3 * width // 2, 2 * width, 3 * width, 9 * width, 2**32 - 1]))
        data = random.bytes(min(height * step, 30_000) + random.integers(3))
        message = RawImage(height, width, random.choice(list(ENCODINGS)), random.integers(2), step, data)
        has_valid_size = 32 <= min(height, width) <= max(height, width) <= 8192
        if has_valid_size and step >= compute_row_byte_count(message.encoding, width) and len(data) >= height * step:
            assert_decodes_to_its_pixels(message)
            valid_count += 1
        else:
            with pytest.raises(InputError):
                decode_image(message)
    assert valid_count > 50


@pytest.mark.parametrize("seed", range(5))
def test_jpeg_with_a_dropped_packet_is_rejected(walk, seed):
    content = compress_image("", ".jpg", walk[0][0]).data
    start = np.random.default_rng(seed).integers(1000, len(content) - 2000)
    with pytest.raises(InputError, match="corrupt"):
        decode_image(CompressedImage("jpeg", np.delete(content, slice(start, start + 1400))))


@pytest.mark.parametrize(
    "modify_jpeg",
    [
        lambda jpeg: jpeg + bytes(999),
        lambda jpeg: jpeg[:-2] + b"\x17\x2a\x03" * 4 + jpeg[-2:],
        lambda jpeg: jpeg[:-2] + bytes(500) + jpeg[-2:],
        lambda jpeg: jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :],
    ],
    ids=["padded buffer", "spare bytes", "padded scan", "no Huffman tables"],
)
def test_nonstandard_usb_camera_jpeg_decodes_to_the_source_image(modify_jpeg):
    assert_matches_test_image(
        decode_image(CompressedImage("jpeg", modify_jpeg(compress_image("", ".jpg").data.tobytes())))
    )


@pytest.mark.parametrize(
    "encoding", [name for name in PIXELS if name.endswith("8") or name in ("yuv422", "yuv422_yuy2")]
)
def test_the_decoder_agrees_with_cv_bridge(encoding):
    cv_bridge = pytest.importorskip("cv_bridge", reason="needs cv_bridge, which the ROS wheels lack")
    from sensor_msgs.msg import Image

    message = Image(**vars(make_raw_image(encoding)) | {"data": make_raw_image(encoding).data.tobytes()})
    assert np.array_equal(decode_image(message), cv_bridge.CvBridge().imgmsg_to_cv2(message, "mono8"))
