from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from xfeat_ros import Camera, InputError
from xfeat_ros.io.camera_info import build_info_fields, is_rectified, make_calibration_key, parse_camera_info

RAW = Camera(640, 480, [500, 0, 322, 0, 505, 238, 0, 0, 1], [-0.2, 0.05, 0.001, 0, 0])
RECTIFIED = Camera(640, 480, [450, 0, 318, 0, 450, 241, 0, 0, 1])


def make_info(camera=RAW, roi=(0, 0, 0, 0), **overrides):
    region = SimpleNamespace(**dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True)))
    defaults = {"binning_x": 0, "binning_y": 0, "roi": region, "p": build_info_fields(RECTIFIED)["p"], "r": np.zeros(9)}
    return SimpleNamespace(**build_info_fields(camera) | defaults | overrides)


@pytest.mark.parametrize(
    ("message", "rectified", "expected"),
    [
        (make_info(), False, RAW),
        (make_info(), True, RECTIFIED),
        (make_info(k=np.zeros(9)), False, RECTIFIED),
        (make_info(d=[], distortion_model=""), False, Camera(640, 480, RAW.K)),
        (make_info(p=np.zeros(12)), True, Camera(640, 480, RAW.K)),
        (make_info(distortion_model="equidistant"), False, Camera(640, 480, RAW.K, RAW.D, "equidistant")),
    ],
)
def test_rectified_flag_and_available_matrices_select_the_camera(message, rectified, expected):
    assert parse_camera_info(message, rectified) == expected


def test_roi_and_binning_preserve_pixel_bearings():
    camera = parse_camera_info(make_info(roi=(100, 40, 400, 300), binning_x=2, binning_y=4), False)
    assert (camera.width, camera.height) == (200, 75)
    assert camera.unproject(np.array([[10, 10]])) == pytest.approx(RAW.unproject(np.array([[120.5, 81.5]])))


@pytest.mark.parametrize("states_sensor_size", [True, False])
@pytest.mark.parametrize("rectified", [True, False])
@pytest.mark.parametrize(
    ("roi", "binning"),
    [((0, 0, 0, 0), 2), ((0, 0, 640, 480), 4), ((160, 120, 320, 240), 1), ((160, 120, 320, 240), 2)],
)
def test_binning_and_roi_that_k_already_includes_are_not_applied_again(roi, binning, rectified, states_sensor_size):
    fields = {"roi": roi, "binning_x": binning, "binning_y": binning}
    raw, expected = (parse_camera_info(make_info(**fields), is_rectified) for is_rectified in (False, rectified))
    size = {"width": 640, "height": 480} if states_sensor_size else {}
    camera = parse_camera_info(make_info(raw, p=build_info_fields(expected)["p"], **fields, **size), rectified)
    camera = camera.resize(expected.width, expected.height)  # as the tracker does, for the image that it receives
    assert pytest.approx(expected.K) == camera.K


@pytest.mark.parametrize("seed", range(20))
def test_a_camera_info_that_follows_rep_104_preserves_bearings(seed):
    random = np.random.default_rng(seed)
    lens = replace(RAW, K=RAW.K + np.c_[np.zeros((3, 2)), [*random.uniform(-20, 20, 2), 0]])
    binning = random.choice([1, 2, 4])
    roi = (*random.integers(0, 200, 2), 400, 240)
    camera = parse_camera_info(make_info(lens, roi, binning_x=binning, binning_y=binning), False)
    sensor_pixel = np.array([roi[:2]]) + (binning - 1) / 2
    assert camera.unproject(np.zeros((1, 2))) == pytest.approx(lens.unproject(sensor_pixel))


def test_a_principal_point_that_fits_no_pixel_grid_is_reported():
    lens = Camera(640, 480, [500, 0, 200, 0, 500, 150, 0, 0, 1])
    with pytest.raises(InputError, match=r"principal point \(200, 150\).*binning 2x2"):
        parse_camera_info(make_info(lens, binning_x=2, binning_y=2), False)


@pytest.mark.parametrize("rectified", [True, False])
@pytest.mark.parametrize(
    ("k", "cause"),
    [
        ([438.783367, 0, 305.593336, 0, 437.302876, 243.738352, 0, 0, 1], "usb_cam"),
        ([467.1411, 0, 158.56653, 0, 465.42608, 131.37432, 0, 0, 1], "gscam"),
        (np.eye(3).ravel(), "identity"),
    ],
)
def test_driver_placeholder_intrinsics_are_rejected(k, cause, rectified):
    with pytest.raises(InputError, match=f"{cause}.*not calibrated"):
        parse_camera_info(make_info(k=k), rectified)


def test_all_zero_k_and_p_are_rejected():
    with pytest.raises(InputError, match="all zero"):
        parse_camera_info(make_info(k=np.zeros(9), p=np.zeros(12)), False)


def test_auto_follows_the_image_rect_convention():
    topics = "/cam/image_raw", "/cam/image_rect_color", "/infra1/image_rect_raw/compressed"
    assert [is_rectified("auto", topic) for topic in topics] == [False, True, True]
    assert is_rectified("true", topics[0])
    assert not is_rectified("false", topics[1])


@pytest.mark.parametrize("name", "dkrp")
def test_changing_one_matrix_entry_changes_the_calibration_key(name):
    header = SimpleNamespace(frame_id="camera")
    first, same, other = (make_info(header=header) for _ in range(3))
    setattr(other, name, getattr(first, name) + np.eye(len(getattr(first, name)))[0])
    assert make_calibration_key(first) == make_calibration_key(same) != make_calibration_key(other)
