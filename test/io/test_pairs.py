"""Stereo and depth inputs: pairing, depth images, and rigs from calibrations."""

import contextlib
import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from clips import make_interleaved_stamps_ms, write_file
from drivers import encode_rvl

from xfeat_ros import Camera, InputError
from xfeat_ros.evaluation.scene import CAMERA, build_pose
from xfeat_ros.io.calibration import read_stereo_calibration
from xfeat_ros.io.camera_info import build_stereo_info_fields, parse_camera_infos
from xfeat_ros.io.depth_images import decode_depth
from xfeat_ros.io.images import CompressedImage, RawImage
from xfeat_ros.io.pairing import SecondaryImage, pair_frames
from xfeat_ros.io.recording import RecordedFrame, UnpairedImageError

MS = 10**6


def pair_stamps(stamps_ms, secondary_stamps_ms, lead_count=0, max_gap_s=0.02):
    """Return each frame's secondary image index or None, when the secondary stream is `lead_count` images ahead."""
    items = [(i, RecordedFrame(stamp_ms * MS, None, CAMERA, "")) for i, stamp_ms in enumerate(stamps_ms)]
    items += [
        (i - lead_count + 0.5, SecondaryImage(stamp_ms * MS, i)) for i, stamp_ms in enumerate(secondary_stamps_ms)
    ]
    frames = pair_frames((item for _, item in sorted(items, key=lambda entry: entry[0])), max_gap_s)
    return [
        None if isinstance(frame.secondary_image, UnpairedImageError) else frame.secondary_image for frame in frames
    ]


@pytest.mark.parametrize("seed", range(10))
def test_frame_is_paired_with_its_own_secondary_image_or_none(seed):
    random = np.random.default_rng(seed)
    period = random.choice([11, 33, 100])
    stamps = period * np.arange(1, 81)
    kept_indices = np.flatnonzero(np.r_[[1] * 3, random.random(77)] > 0.1)
    secondary_stamps = stamps[kept_indices] + random.integers(-2, 3, len(kept_indices)) * (seed % 2)
    paired_indices = pair_stamps(stamps.tolist(), secondary_stamps.tolist(), random.integers(-8, 9))
    assert paired_indices == [list(kept_indices).index(i) if i in kept_indices else None for i in range(80)]


@pytest.mark.parametrize("seed", range(5))
def test_streams_half_a_period_apart_are_paired_by_nearest_stamp(seed):
    stamps, secondary_stamps = make_interleaved_stamps_ms(seed)
    expected = [int(abs(secondary_stamps - stamp).argmin()) for stamp in stamps]
    assert len(set(expected)) < len(expected)
    assert pair_stamps(stamps.tolist(), secondary_stamps.tolist(), lead_count=seed - 2) == expected


@pytest.mark.parametrize("lead_count", [0, 1])
@pytest.mark.parametrize("stamps", [[5000, 5033, 5066, 0, 33, 66], [0] * 6], ids=["a jump back", "all zero"])
def test_non_monotonic_stamps_are_paired(stamps, lead_count):
    assert pair_stamps(stamps, stamps, lead_count) == list(range(6))


def test_unpairable_streams_raise_an_error_that_names_max_pair_gap_s():
    with pytest.raises(InputError, match=r"Only 0 of 3 .* max_pair_gap_s"):
        pair_stamps([0, 100, 200], [5, 105, 205], max_gap_s=0)


def test_every_depth_encoding_decodes_to_metres():
    millimetres = np.random.default_rng(0).integers(400, 9000, (48, 64)).astype(np.uint16)
    millimetres[0, :2] = 0, 65535
    metres = np.where(millimetres % 65535, millimetres / 1000, 0).astype(np.float32)
    inverse = np.where(metres, 10100 / np.maximum(metres, 0.1) - 1009, 0).round().astype(np.uint16)

    def encode_compressed_depth(encoding, values, *constants):
        content = struct.pack("<iff", 0, *constants) + cv2.imencode(".png", values)[1].tobytes()
        return CompressedImage(f"{encoding}; compressedDepth png", content)

    assert decode_depth(RawImage.from_array(millimetres)) == pytest.approx(metres)
    assert decode_depth(RawImage.from_array(millimetres), 0.0002) == pytest.approx(metres / 5)
    assert decode_depth(RawImage.from_array(metres)) == pytest.approx(metres)
    assert decode_depth(encode_compressed_depth("16UC1", millimetres, 0, 0)) == pytest.approx(metres)
    assert decode_depth(encode_rvl(millimetres)) == pytest.approx(metres)
    assert decode_depth(encode_rvl(inverse, "32FC1", 10100, -1009)) == pytest.approx(metres, rel=1e-3)
    assert decode_depth(encode_compressed_depth("32FC1", inverse, 10100, -1009)) == pytest.approx(metres, rel=1e-3)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (RawImage.from_array(np.ones((48, 64), np.uint8)), "16UC1 or 32FC1, not 'mono8'"),
        (CompressedImage("16UC1; compressedDepth rvl", bytes(12) + struct.pack("<II", 64, 48) + bytes(80)), "corrupt"),
        (CompressedImage("32FC1; compressedDepth", bytes(5)), "corrupt"),
    ],
)
def test_invalid_depth_images_are_rejected(message, cause):
    with pytest.raises(InputError, match=cause):
        decode_depth(message)


def test_corrupted_rvl_decodes_or_raises_input_error():
    random = np.random.default_rng(0)
    decoded_count = 0
    intact_message = encode_rvl(random.integers(-2000, 5000, (20, 30)).clip(0).astype(np.uint16))
    for _ in range(200):
        data = intact_message.data[
            : random.integers(len(intact_message.data) // 2, 2 * len(intact_message.data))
        ].copy()
        data[random.integers(20, len(data), 2)] = random.integers(256)
        with contextlib.suppress(InputError):
            decoded_count += decode_depth(CompressedImage(intact_message.format, data)).shape == (20, 30)
    assert 0 < decoded_count < 200


def make_infos(*fields):
    roi = SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0)
    return [SimpleNamespace(**info_fields, roi=roi, binning_x=0, binning_y=0) for info_fields in fields]


@pytest.mark.parametrize("seed", range(5))
def test_a_rig_is_read_from_camera_infos_as_opencv_rectifies_it(seed):
    random = np.random.default_rng(seed)
    right_from_left = build_pose((-0.1, *random.normal(0, 0.004, 2)), random.normal(0, 2, 3))
    distortion = np.array([-0.2, 0.05, 0, 0, 0])
    rig = Camera(
        640, 480, CAMERA.K, distortion, right=Camera(640, 480, CAMERA.K, distortion), right_from_left=right_from_left
    )
    own_fields = build_stereo_info_fields(rig)
    rectification = cv2.stereoRectify(
        CAMERA.K,
        distortion,
        CAMERA.K,
        distortion,
        (640, 480),
        right_from_left[:3, :3].copy(),
        right_from_left[:3, 3:].copy(),
        flags=0,
    )
    opencv_fields = [
        info_fields | {"r": r.ravel(), "p": p.ravel()}
        for info_fields, r, p in zip(own_fields, rectification[:2], rectification[2:4], strict=True)
    ]
    for fields in (own_fields, opencv_fields):
        assert parse_camera_infos(make_infos(*fields), rectified=False).right_from_left == pytest.approx(
            right_from_left, abs=1e-9
        )
    rectified = parse_camera_infos(make_infos(*opencv_fields), rectified=True)
    assert rectified.right_from_left == pytest.approx(build_pose((-np.linalg.norm(right_from_left[:3, 3]), 0, 0)))
    assert pytest.approx(rectification[3][:, :3]) == rectified.right.K
    for fields, cause in ((opencv_fields[::-1], "swapped"), ([opencv_fields[0]] * 2, "baseline is zero")):
        with pytest.raises(InputError, match=cause):
            parse_camera_infos(make_infos(*fields), rectified=False)


@pytest.mark.parametrize("extrinsics_key", ["T_cn_cnm1", "T_cam_imu"])
def test_stereo_extrinsics_are_read_from_a_kalibr_chain(tmp_path, extrinsics_key):
    right_from_left = build_pose((-0.1, 0.002, 0), (1, 2, 0.5))
    left_from_imu = build_pose((0.1, 0.2, 0), (90, 0, 10))
    lens = {
        "intrinsics": [500, 500, 320, 240],
        "resolution": [640, 480],
        "distortion_model": "radtan",
        "distortion_coeffs": [0] * 4,
    }
    chain = {
        "cam0": lens | {"T_cam_imu": left_from_imu.tolist()},
        "cam1": lens
        | {extrinsics_key: (right_from_left @ left_from_imu if "imu" in extrinsics_key else right_from_left).tolist()},
    }
    path = write_file(tmp_path / "chain.yaml", yaml.safe_dump(chain))
    assert read_stereo_calibration(path, None).right_from_left == pytest.approx(right_from_left)
