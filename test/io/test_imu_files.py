"""The IMU samples of EuRoC directories and bags, with their calibration."""

import clips
import numpy as np
import pytest
import yaml

from xfeat_ros import InputError
from xfeat_ros.io import tables
from xfeat_ros.io.bags import types
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.messages import build_header_fields
from xfeat_ros.io.recording import ReadOptions

IMAGES = [np.zeros((480, 640), np.uint8)] * 2
ROWS = [f"{stamp_ns},0.1,0.2,0.3,9.8,0.5,-2.5e-01\n" for stamp_ns in clips.STAMPS_NS[:4]]


@pytest.fixture
def euroc_directory(tmp_path):
    return clips.write_euroc_dataset(tmp_path / "euroc", IMAGES, np.array([np.eye(4)] * 2))


def read_imu(directory, text, **options):
    clips.write_file(directory / "mav0/imu0/data.csv", "#timestamp [ns],wx,wy,wz,ax,ay,az\n" + text)
    return open_recording(directory, ReadOptions(imu=True, **options)).auxiliary_sensors.imu


def test_the_complete_rows_are_used_wherever_the_last_row_is_truncated(euroc_directory):
    for length in range(len(ROWS[-1])):
        imu = read_imu(euroc_directory, "".join(ROWS[:-1]) + ROWS[-1][:length])
        assert imu.stamps_ns.tolist() in (clips.STAMPS_NS[:3], clips.STAMPS_NS[:4])
        assert imu.values[:3].tolist() == [[0.1, 0.2, 0.3, 9.8, 0.5, -0.25]] * 3


@pytest.mark.parametrize("ending", ["", "\n", "\0" * 5000], ids=["none", "line end", "zeros"])
def test_a_truncated_last_row_is_skipped_with_a_warning(euroc_directory, caplog, monkeypatch, ending):
    monkeypatch.setattr(tables.log, "handlers", [caplog.handler])  # launch, if loaded, stops propagation.
    assert len(read_imu(euroc_directory, "".join(ROWS)[:-16] + ending).stamps_ns) == 3
    assert "line 5: the last row is truncated" in caplog.text


def test_a_short_row_before_the_last_is_rejected(euroc_directory):
    with pytest.raises(InputError, match="line 3"):
        read_imu(euroc_directory, ROWS[0] + ROWS[1][:30] + "\n" + ROWS[2])


def test_a_truncated_last_row_of_an_image_index_is_skipped(euroc_directory):
    with (euroc_directory / "mav0/cam0/data.csv").open("a") as index_file:
        index_file.write(f"{clips.STAMPS_NS[2]},14036")
    assert open_recording(euroc_directory, ReadOptions()).length == 2


def test_the_calibrations_time_shift_moves_imu_stamps_to_the_cameras_clock(euroc_directory, tmp_path):
    camera = yaml.safe_load((euroc_directory / "mav0/cam0/sensor.yaml").read_text())
    chain = clips.write_file(tmp_path / "chain.yaml", yaml.safe_dump({"cam0": camera | {"timeshift_cam_imu": -0.4}}))
    stamp_ns = clips.STAMPS_NS[0]
    readings = {"angular_velocity": dict.fromkeys("xyz", 0.1), "linear_acceleration": dict.fromkeys("xyz", 5.6)}
    imu_message = "/imu", types.IMU, stamp_ns, {"header": build_header_fields(stamp_ns, "imu")} | readings
    bag = clips.write_bag(tmp_path / "bag", [*clips.generate_camera_messages(IMAGES), imu_message])
    bag_imu = open_recording(bag, ReadOptions(imu=True, imu_calibration=chain)).auxiliary_sensors.imu
    directory_imu = read_imu(euroc_directory, ROWS[0], imu_calibration=chain)
    assert bag_imu.stamps_ns.tolist() == directory_imu.stamps_ns.tolist() == [stamp_ns + 400_000_000]
