"""Data sets, image directories and videos."""

import clips
import cv2
import numpy as np
import pytest

from xfeat_ros import InputError
from xfeat_ros.evaluation.scene import CAMERA
from xfeat_ros.io.images import decode_image
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions


@pytest.fixture
def calibrated(tmp_path):
    return ReadOptions(calibration=clips.write_file(tmp_path / "camera.yaml", clips.ROS_CALIBRATION))


@pytest.mark.parametrize(
    "write_dataset", [clips.write_tum_dataset, clips.write_kitti_dataset, clips.write_euroc_dataset]
)
def test_dataset_provides_frames_camera_and_ground_truth(tmp_path, walk, write_dataset):
    images, poses = walk[0][:3], walk[1][:3]
    recording = open_recording(write_dataset(tmp_path, images, poses), ReadOptions())
    frames = list(recording.frames)
    stamps = np.array([frame.stamp_ns for frame in frames])
    assert recording.length == 3
    assert np.diff(stamps).tolist() == [10**8] * 2
    assert all(frame.camera == CAMERA for frame in frames)
    assert [frame.image.data.tobytes() for frame in frames] == [clips.encode_jpeg(image).tobytes() for image in images]
    assert recording.truth.interpolate(stamps) == pytest.approx(np.array(poses), abs=1e-8)


def test_an_index_may_be_saved_on_windows_with_spaces_and_more_columns(tmp_path, walk):
    directory = clips.write_tum_dataset(tmp_path, walk[0][:1], walk[1])
    (directory / "rgb/0.jpg").rename(directory / "rgb/my frame.jpg")
    clips.write_file(directory / "rgb.txt", "\ufefftime;file;remark\r\n\r\n1,5;rgb\\my frame.jpg;checked\r\n")
    (frame,) = open_recording(directory, ReadOptions()).frames
    assert (frame.stamp_ns, decode_image(frame.image).shape) == (1_500_000_000, (480, 640, 3))


def test_tum_directory_name_selects_the_default_camera(tmp_path, walk):
    directory = clips.write_tum_dataset(tmp_path / "rgbd_dataset_freiburg2_xyz", walk[0][:1], walk[1])
    (directory / "camera.yaml").unlink()
    assert next(open_recording(directory, ReadOptions()).frames).camera.K[0, 0] == 520.9
    with pytest.raises(InputError, match="--calibration"):
        open_recording(directory.rename(tmp_path / "mine"), ReadOptions())


@pytest.mark.parametrize(
    ("names", "stamps"),
    [
        (["f2", "f10", "f11"], [0, 33_333_333, 66_666_667]),
        (["9.5", "9.75", "10.0"], [9_500_000_000, 9_750_000_000, 10**10]),
        (list(map(str, clips.STAMPS_NS[:3])), clips.STAMPS_NS[:3]),
    ],
)
def test_an_image_directory_is_read_in_order_with_stamps_from_its_names(tmp_path, calibrated, names, stamps):
    for index, name in enumerate(names):
        clips.write_file(tmp_path / f"{name}.JPG", clips.encode_jpeg(np.full((48, 64), index, np.uint8)))
    clips.write_file(tmp_path / "._f2.JPG", b"resource fork")
    frames = open_recording(tmp_path, calibrated).frames
    assert [(frame.stamp_ns, decode_image(frame.image)[0, 0]) for frame in frames] == list(
        zip(stamps, range(3), strict=True)
    )


def test_video_is_read_completely_and_truncation_raises_input_error(tmp_path, walk, calibrated):
    path = tmp_path / "walk.avi"
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (640, 480))
    for image in walk[0]:
        video.write(image)
    video.release()
    assert [frame.stamp_ns for frame in open_recording(path, calibrated).frames] == [i * 10**8 for i in range(12)]
    with pytest.raises(InputError, match="--calibration"):
        open_recording(path, ReadOptions())
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="of 12 frames"):
        list(open_recording(path, calibrated).frames)
