"""Input that exceeds a documented limit is rejected before memory is allocated for it."""

import json
import os
import struct
import subprocess
import sys
import zlib
from functools import cache

import clips
import cv2
import numpy as np
import pytest
from rosbags.rosbag2 import CompressionFormat, CompressionMode

from xfeat_ros import Camera, InputError, Tracker, TrackerConfig
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io.bags import decompression
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions

# After its imports, the command may map another 300 MiB. Loading one of the oversized inputs would take gigabytes.
# Each line of input is a directory and a command, which runs in a fork, so that the imports take their time only once.
MEMORY_LIMITED_SERVER = """
import json, os, resource, sys
import xfeat_ros.cli.arguments
for line in sys.stdin:
    directory, arguments = json.loads(line)
    if not os.fork():
        os.chdir(directory)
        for descriptor, name in enumerate(("stdout.txt", "stderr.txt"), 1):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (300 << 20),) * 2)
        sys.exit(xfeat_ros.cli.main(arguments))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def run_with_memory_limit():
    """Yield a function of a directory and a command line of `xfeat-ros`, which returns (exit status, error output)."""
    command = [sys.executable, "-c", MEMORY_LIMITED_SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run_command(directory, command_line):
            print(json.dumps([str(directory), command_line.split()]), file=server.stdin, flush=True)
            return int(server.stdout.readline()), (directory / "stderr.txt").read_text()

        yield run_command


def make_oversized_png(side_px):
    """Return an 8x8 PNG whose header declares a width and height of `side_px`."""
    encoded = cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    header = b"IHDR" + struct.pack(">II", side_px, side_px) + encoded[24:29]
    return encoded[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded[33:]


def make_oversized_jpeg(side_px):
    """Return an 8x8 JPEG whose header declares a width and height of `side_px`."""
    encoded = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    size_offset = encoded.index(b"\xff\xc0") + 5
    return encoded[:size_offset] + struct.pack(">HH", side_px, side_px) + encoded[size_offset + 4 :]


def make_yaml_alias_bomb():
    """Return a YAML document whose aliases expand to 9**11 values."""
    lines = [f"k{i}: &k{i} {{{', '.join(f'n{j}: *k{i - 1}' for j in range(9))}}}" for i in range(1, 12)]
    return "\n".join(["k0: &k0 {a: 1}", *lines])


@cache
def make_zstd_bomb():
    """Return a Zstandard frame that decompresses to 2 GiB."""
    compressor = decompression.zstd.ZstdCompressor()
    return b"".join([*(compressor.compress(bytes(1 << 24)) for _ in range(128)), compressor.flush()])


@pytest.mark.parametrize(
    ("file_name", "content", "command", "expected_message"),
    [
        ("a.png", make_oversized_png(9000), "match a.png a.png", "9000x9000"),
        ("a.png", make_oversized_png(60_000), "match a.png a.png", "more than 8192"),
        ("a.jpg", make_oversized_jpeg(60_000), "match a.jpg a.jpg", "more than 8192"),
        ("a.png", None, "match a.png a.png", "limit of 256 MiB"),
        ("a.png", make_oversized_png(60_000), "eval clip --out out --mask a.png", "more than 8192"),
        ("clip/groundtruth.txt", None, "eval clip --out out", "limit of 128 MiB"),
        ("clip/camera.yaml", None, "eval clip --out out", "limit of 2 MiB"),
        ("a.yaml", make_yaml_alias_bomb(), "eval clip --out out --params-file a.yaml", "200000 values"),
        ("a.yaml", "a: " + "[" * 5000, "eval clip --out out --calibration a.yaml", "nested too deeply"),
        ("a.yaml", "a: &a {b: *a}", "eval clip --out out --params-file a.yaml", "nested too deeply"),
        ("xfeat.pt", None, "eval clip --out out --network xfeat --weights-dir .", "limit of 16 MiB"),
        ("a.npz", None, "eval clip --out out --network a.npz", "limit of 16 MiB"),
        ("a.mcap.zstd", make_zstd_bomb, "eval a.mcap.zstd --out out", "200 times its size"),
        ("a.mcap", None, "eval a.mcap --out out", "signature of a .mcap file"),
        ("a.bag", None, "eval a.bag --out out", "signature of a .bag file"),
        ("a.db3", None, "convert a.db3 --out out", "signature of a .db3 file"),
        ("a.txt", "", "eval clip --out out --max-keypoints 1000000000", "from 64 to 8192"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_oversized_input_is_rejected_within_a_memory_limit(
    run_with_memory_limit, tmp_path, walk, file_name, content, command, expected_message
):
    clips.write_tum_dataset(tmp_path / "clip", walk[0][:2], walk[1])
    clips.write_file(tmp_path / file_name, content() if callable(content) else content or b"")
    if content is None:
        os.truncate(tmp_path / file_name, 8 << 30)
    exit_status, error_output = run_with_memory_limit(tmp_path, command)
    assert (exit_status, error_output.count("\n")) == (1, 1)
    assert expected_message in error_output


def test_a_decompression_bomb_in_a_bag_is_rejected_within_a_memory_limit(
    run_with_memory_limit, tmp_path, walk, monkeypatch
):
    bomb = make_zstd_bomb()
    monkeypatch.setattr(decompression.zstd, "compress", lambda *_, **__: bomb)
    compression = CompressionMode.MESSAGE, CompressionFormat.ZSTD
    clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:1]), compression=compression)
    assert "limit of 512 MiB" in run_with_memory_limit(tmp_path, "eval bag --out out")[1]


@pytest.mark.parametrize("kept_fraction", [0.0001, 0.6])
def test_zeros_after_the_start_of_a_bag_are_not_scanned(tmp_path, walk, kept_fraction):
    path = next(clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0])).glob("*.mcap"))
    os.truncate(path, round(kept_fraction * path.stat().st_size))
    os.truncate(path, 64 << 30)  # A scan of this would take hours.
    with pytest.raises(InputError, match="truncated or corrupt"):
        list(open_recording(path, ReadOptions()).frames)


def test_bag_chunks_may_span_blocks_but_not_exceed_the_size_limit(tmp_path, walk, monkeypatch):
    compression = CompressionMode.STORAGE, CompressionFormat.ZSTD
    bag = clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:3]), compression=compression)
    monkeypatch.setattr(decompression, "BLOCK_BYTES", 10_000)
    assert len(list(open_recording(bag, ReadOptions()).frames)) == 3
    monkeypatch.setattr(decompression, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="more than the limit"):
        list(open_recording(bag, ReadOptions()).frames)


def test_the_library_rejects_huge_arrays_without_reading_them(walk):
    tracker = Tracker(CAMERA, TrackerConfig(sensor="rgbd"))
    huge_array = np.broadcast_to(np.float32(1), (600_000, 800_000))
    for image, depth in ((huge_array, huge_array), (walk[0][0], huge_array)):
        with pytest.raises(InputError, match="800000x600000"):
            tracker.track(image, 0, depth=depth)


@pytest.mark.parametrize("stamp_ns", [None, "1", float("nan"), float("inf"), 2**64, 10**400], ids=type)
def test_an_invalid_stamp_is_rejected(walk, stamp_ns):
    with pytest.raises(InputError, match="stamp_ns"):
        Tracker(CAMERA).track(walk[0][0], stamp_ns)


def test_the_largest_image_is_tracked(walk):
    camera = Camera(8192, 6144, CAMERA.resize(8192, 6144).K)
    tracker = Tracker(camera)
    results = [tracker.track(cv2.resize(walk[0][i][..., 1], (8192, 6144)), i * 10**8) for i in range(2)]
    assert results[1].state.name == "TRACKING"
