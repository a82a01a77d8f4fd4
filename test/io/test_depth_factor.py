"""The depth factor of a calibration file, applied to data set directories and bags."""

import clips
import numpy as np
import pytest

from xfeat_ros import InputError
from xfeat_ros.io.bags import types
from xfeat_ros.io.images import RawImage, get_image_fields
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.io.recording import ReadOptions

IMAGES = [np.zeros((480, 640), np.uint8)] * 2
ORBSLAM_CALIBRATION = "%YAML:1.0\nCamera.fx: 500\nCamera.fy: 500\nCamera.cx: 319.5\nCamera.cy: 239.5\n"


def write_tum_directory(path):
    """Write a TUM RGB-D data set to `path`, with a depth count of 2000 in every pixel."""
    return clips.add_depth_images(
        clips.write_tum_dataset(path, IMAGES, [np.eye(4)] * 2), [np.full((480, 640), 0.4)] * 2
    )


def write_bag(path, depth_value=2000, dtype=np.uint16):
    fields = get_image_fields(RawImage.from_array(np.full((480, 640), depth_value, dtype)))
    depth_messages = [
        ("/cam/depth/image_raw", types.IMAGE, stamp_ns, fields | {"header": build_header_fields(stamp_ns, "optical")})
        for stamp_ns in clips.STAMPS_NS[:2]
    ]
    return clips.write_bag(path, [*clips.generate_camera_messages(IMAGES), *depth_messages])


def read_first_depth_m(path, calibration_text, **options):
    calibration = clips.write_file(path.with_name("calibration.yaml"), calibration_text)
    frame = next(open_recording(path, ReadOptions(calibration=calibration, **options)).frames)
    return frame.decode_images("rgbd")["depth"][0, 0]


@pytest.mark.parametrize("write_recording", [write_tum_directory, write_bag])
@pytest.mark.parametrize(
    ("text", "expected_m"),
    [
        (ORBSLAM_CALIBRATION + "DepthMapFactor: 1000.0", 2),
        (ORBSLAM_CALIBRATION + "RGBD.DepthMapFactor: 4000.0", 0.5),
        (clips.ROS_CALIBRATION + "depth_scale: 0.0005", 1),
    ],
)
def test_the_files_depth_factor_scales_the_depth(tmp_path, write_recording, text, expected_m):
    path = write_recording(tmp_path / "recording")
    assert read_first_depth_m(path, text) == pytest.approx(expected_m)
    assert read_first_depth_m(path, text, depth_unit_m=0.002) == pytest.approx(4)


def test_the_depth_factor_of_a_directorys_own_calibration_is_used(tmp_path):
    clips.write_file(write_tum_directory(tmp_path) / "camera.yaml", ORBSLAM_CALIBRATION + "DepthMapFactor: 1000.0")
    frame = next(open_recording(tmp_path, ReadOptions()).frames)
    assert frame.decode_images("rgbd")["depth"][0, 0] == pytest.approx(2)


def test_a_depth_factor_must_agree_with_the_type_of_the_depth_image(tmp_path):
    floats, integers = write_bag(tmp_path / "floats", 2, np.float32), write_bag(tmp_path / "integers")
    assert read_first_depth_m(floats, ORBSLAM_CALIBRATION + "DepthMapFactor: 1.0") == 2
    with pytest.raises(InputError, match="5000 per metre, but the depth images are floats"):
        read_first_depth_m(floats, ORBSLAM_CALIBRATION + "DepthMapFactor: 5000.0")
    with pytest.raises(InputError, match="1 per metre, but the depth images are integers"):
        read_first_depth_m(integers, ORBSLAM_CALIBRATION + "DepthMapFactor: 1.0")
