"""Lists EuRoC directories, and TUM-VI directories, whose calibration is a single Kalibr chain."""

from functools import partial
from pathlib import Path

from xfeat_ros.io.calibration import (
    Calibration,
    read_body_from_sensor,
    read_calibration,
    read_imu_calibration,
    read_stereo_calibration,
)
from xfeat_ros.io.datasets.listing import ImageSequence, Listing, find_first_existing, read_index
from xfeat_ros.io.recording import ReadOptions, RecordedImu
from xfeat_ros.io.sensor_clocks import compute_imu_offset_ns
from xfeat_ros.io.tables import read_rows
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

GROUND_TRUTH_DIRECTORIES = ("state_groundtruth_estimate0", "mocap0")  # Both contain the IMU's trajectory.


def list_directory(directory: Path, options: ReadOptions) -> Listing | None:
    """Return the listing of `directory`, or None if neither it nor its mav0 has cam0/data.csv."""
    if not (index_path := find_first_existing(root / "cam0" / "data.csv" for root in (directory / "mav0", directory))):
        return None
    base = index_path.parents[1]
    sensor_path = base / "cam0" / "sensor.yaml"
    calibration_path = find_first_existing([sensor_path, base.resolve().parent / "dso" / "camchain.yaml"])
    right_path = base / "cam1" / "sensor.yaml" if calibration_path == sensor_path else None

    def get_body_from_camera(calibration: Calibration) -> Array | None:
        if calibration.body_from_camera is not None or calibration_path is None:
            return calibration.body_from_camera
        return read_calibration(calibration_path).body_from_camera

    return Listing(
        _list_images(base / "cam0"),
        partial(read_calibration, calibration_path) if calibration_path else None,
        partial(_list_images, base / "cam1") if (base / "cam1" / "data.csv").exists() else None,
        partial(read_stereo_calibration, calibration_path, right_path) if calibration_path else None,
        ground_truth_path=find_first_existing(base / name / "data.csv" for name in GROUND_TRUTH_DIRECTORIES),
        get_body_from_camera=get_body_from_camera,
        read_imu=partial(_read_imu, base / "imu0", calibration_path or options.calibration, options)
        if (base / "imu0").is_dir()
        else None,
    )


def _list_images(camera_directory: Path) -> ImageSequence:
    """Return the images in `camera_directory`/data.csv, which may be in it, a subdirectory or its parent."""
    search_directories = [
        camera_directory / "data",
        camera_directory,
        *sorted(path for path in camera_directory.iterdir() if path.is_dir()),
        camera_directory.parent,
    ]
    return read_index(camera_directory / "data.csv", search_directories, unit_ns=1)


def _read_imu(imu_directory: Path, calibration_path: Path | None, options: ReadOptions) -> RecordedImu:
    """Return the IMU samples of `imu_directory`/data.csv, with stamps on the camera's clock, and the extrinsics."""
    if not (imu_calibration_path := options.imu_calibration or calibration_path):
        raise InputError("The camera-IMU extrinsics are unknown: pass --imu-calibration")
    imu_calibration = read_imu_calibration(imu_calibration_path, rectified=options.rectified == "true")
    camera_from_imu = imu_calibration.camera_from_imu
    if options.imu_calibration is None and (imu_directory / "sensor.yaml").exists():
        camera_from_imu = camera_from_imu @ read_body_from_sensor(imu_directory / "sensor.yaml")
    offset_ns = compute_imu_offset_ns(options.imu_time_offset_s, imu_calibration)
    stamps_ns, readings = [], []
    for row in read_rows(imu_directory / "data.csv", trust_line_end=False)[1]:
        if len(row.cells) < 7:
            raise row.make_error("expected 7 columns: a stamp, 3 angular velocities and 3 accelerations")
        if row.parse_decimal(0) % 1:
            raise row.make_error("the first column must be the stamp, in integer nanoseconds")
        stamps_ns.append(row.parse_stamp_ns(1) + offset_ns)
        readings.append(row.parse_readings(range(1, 7)))
    return RecordedImu.from_samples(camera_from_imu, stamps_ns, readings)
