"""`eval` with an IMU and wheel odometry."""

import csv
import json

import clips
import numpy as np
import pytest
import robot
import yaml
from sensor_messages import insert_unknown_wheel_frame, shift_stamps, split_imu

from xfeat_ros.cli import main
from xfeat_ros.evaluation.scene import build_pose
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions


def run_eval(source, output_directory, *options):
    """Run `eval` on `source`, assert that it succeeds, and return the metrics."""
    assert main(["eval", str(source), "--out", str(output_directory), *map(str, options)]) == 0
    return json.loads((output_directory / "metrics.json").read_text())


def exclude_topics(messages, *topics):
    return [message for message in messages if message[0] not in topics]


def test_mono_bag_is_scored_in_metres_and_its_recorded_matches_score_the_same(robot_messages, tmp_path):
    metrics = run_eval(
        clips.write_bag(tmp_path / "bag", robot_messages), tmp_path / "out", "--imu", "--wheels", "--bag"
    )
    assert metrics["tracking"]["states"]["PREDICTED"] == 6
    assert metrics["tracking"]["tracked_share"] < 0.9
    assert metrics["accuracy"]["ate_m"] < 0.01 and 0.4 < metrics["accuracy"]["metric_share"] < 1
    assert metrics["accuracy"]["rpe_deg"] < 0.1
    assert not metrics["aid_problems"]
    assert metrics["imu"]["gyroscope_bias_x"] == pytest.approx(robot.BIASES[0], abs=0.003)
    estimates = metrics["sensor_calibration"]
    assert estimates["suggested_imu_time_offset_s"] == -estimates["imu_clock_offset_s"]
    assert "<th>suggested_imu_time_offset_s</th>" in (tmp_path / "out/report.html").read_text()
    last_row = list(csv.DictReader((tmp_path / "out/frames.csv").read_text().splitlines()))[-1]
    assert float(last_row["gyroscope_bias_x"]) == pytest.approx(estimates["gyroscope_bias_x"], abs=1e-5)
    assert "Ground truth: /ground_truth" in metrics["notes"][-1]
    assert Bag(tmp_path / "out/xfeat_bag").list_topics([types.MATCHES])
    recorded = run_eval(tmp_path / "out/xfeat_bag", tmp_path / "again")
    assert recorded["tracking"]["states"] == metrics["tracking"]["states"]
    assert recorded["accuracy"]["ate_m"] == pytest.approx(metrics["accuracy"]["ate_m"], abs=1e-6)


def test_wheel_odometry_in_use_is_not_selected_as_ground_truth(robot_messages, tmp_path):
    bag = clips.write_bag(tmp_path / "bag", exclude_topics(robot_messages, "/ground_truth"))
    recording = open_recording(bag, ReadOptions(wheels=True))
    assert recording.truth is None
    assert recording.auxiliary_sensors.wheels.poses == pytest.approx(
        robot.simulate_wheel_odometry(robot.compute_oscillating_pose, 60)[1]
    )


def test_imu_extrinsics_come_from_tf_or_a_kalibr_camchain(robot_messages, tmp_path):
    camchain = clips.write_file(tmp_path / "camchain.yaml", robot.format_kalibr_camchain())
    complete_bag, bag_without_tf = (
        clips.write_bag(tmp_path / name, exclude_topics(robot_messages, f"/{name}")) for name in ("all", "tf_static")
    )
    for bag, options in (
        (complete_bag, {}),
        (bag_without_tf, {"imu_calibration": camchain}),
        (bag_without_tf, {"calibration": camchain}),
    ):
        imu = open_recording(bag, ReadOptions(imu=True, ground_truth="none", **options)).auxiliary_sensors.imu
        assert imu.camera_from_imu == pytest.approx(robot.CAMERA_FROM_IMU)


def read_sensors(directory, messages, **options):
    recording = open_recording(clips.write_bag(directory, messages), ReadOptions(ground_truth="none", **options))
    return recording.auxiliary_sensors, recording.notes


def test_a_gyroscope_and_an_accelerometer_topic_are_found_and_merged(robot_messages, tmp_path):
    whole = read_sensors(tmp_path / "whole", robot_messages, imu=True)[0].imu
    sensors, notes = read_sensors(tmp_path / "split", split_imu(robot_messages), imu=True)
    assert "IMU: /imu and /accel." in notes
    assert np.array_equal(sensors.imu.stamps_ns, whole.stamps_ns)
    assert np.array_equal(sensors.imu.values[:, :3], whole.values[:, :3])
    assert sensors.imu.values[:, 3:] == pytest.approx(whole.values[:, 3:], abs=6 * robot.IMU_SIGMAS[-1])


def test_a_topic_with_both_readings_is_preferred_to_a_pair(robot_messages, tmp_path):
    united = [("/united", *message[1:]) for message in robot_messages if message[0] == "/imu"]
    assert "IMU: /united." in read_sensors(tmp_path / "bag", split_imu(robot_messages) + united, imu=True)[1][1]


@pytest.mark.parametrize(("topic", "expected"), [("/imu", "Set accelerometer_topic"), ("/accel", "Set imu_topic")])
def test_half_an_imu_is_not_used_and_the_parameter_is_named(robot_messages, tmp_path, topic, expected):
    bag = clips.write_bag(tmp_path / "bag", split_imu(robot_messages[:90]))
    metrics = run_eval(bag, tmp_path / "out", "--imu-topic", topic, "--ground-truth=none")
    ((problem, frame_count),) = metrics["aid_problems"].items()
    assert expected in problem and frame_count == metrics["tracking"]["frames"]
    assert metrics["imu"] is None


def test_sensors_on_another_epoch_are_reported_with_offsets_that_correct_them(robot_messages, tmp_path):
    messages = shift_stamps(shift_stamps(robot_messages, "/imu", 96 * 86400), "/wheels", 1.7e9)
    metrics = run_eval(clips.write_bag(tmp_path / "bag", messages), tmp_path / "out", "--imu", "--wheels")
    suggestions = {words[-3]: float(words[-1]) for words in map(str.split, metrics["aid_problems"])}
    expected = {"imu_time_offset_s": -96 * 86400, "wheel_time_offset_s": -1.7e9}
    assert suggestions == pytest.approx(expected, abs=0.2)
    corrected = read_sensors(tmp_path / "shifted", messages, imu=True, wheels=True, **expected)[0]
    original = read_sensors(tmp_path / "original", robot_messages, imu=True, wheels=True)[0]
    assert np.array_equal(corrected.imu.stamps_ns, original.imu.stamps_ns)
    assert np.array_equal(corrected.wheels.stamps_ns, original.wheels.stamps_ns)


def test_wheel_messages_in_a_frame_that_tf_lacks_are_ignored(robot_messages, tmp_path):
    sensors, notes = read_sensors(tmp_path / "bag", insert_unknown_wheel_frame(robot_messages), wheels=True)
    expected_poses = robot.simulate_wheel_odometry(robot.compute_oscillating_pose, 60)[1]
    assert sensors.wheels.poses == pytest.approx(np.delete(expected_poses, [9, -1], axis=0))
    assert any("'nowhere'" in note and "Ignored messages: 2" in note for note in notes)


def test_euroc_imu_extrinsics_combine_the_camera_and_imu_body_transforms(walk, tmp_path):
    directory = clips.write_euroc_dataset(tmp_path, walk[0][:2], np.array(walk[1][:2]))
    body_from_imu = build_pose((0.1, 0, 0), (0, 0, 90))
    clips.write_file(
        directory / "mav0/imu0/sensor.yaml", yaml.safe_dump({"T_BS": {"data": body_from_imu.ravel().tolist()}})
    )
    clips.write_file(
        directory / "mav0/imu0/data.csv", "#timestamp [ns],w,w,w,a,a,a\r\n20,nan,0,0,0,0,0\r\n10,1,2,3,4,5,6e0\r\n"
    )
    imu = open_recording(directory, ReadOptions(imu=True)).auxiliary_sensors.imu
    assert imu.camera_from_imu == pytest.approx(np.linalg.solve(clips.BODY_FROM_CAMERA, body_from_imu))
    assert (imu.stamps_ns.tolist(), imu.values[0].tolist()) == ([10, 20], [1, 2, 3, 4, 5, 6])
    assert np.isnan(imu.values[1, 0])


@pytest.mark.parametrize(
    ("missing_topic", "option", "expected_error"),
    [
        ("/imu", "--imu", "has no IMU topic"),
        ("/tf_static", "--imu", "Give --imu-calibration"),
        ("/wheels", "--wheels", "has no wheel odometry"),
        ("/tf_static", "--wheels", "TF does not join"),
        ("", "--imu-topic=/other", "For --imu-topic it has: /imu"),
    ],
)
def test_error_names_the_missing_topic_or_transform(
    robot_messages, tmp_path, capsys, missing_topic, option, expected_error
):
    bag = clips.write_bag(tmp_path / "bag", exclude_topics(robot_messages[:90], missing_topic))
    assert main(["eval", str(bag), "--out", str(tmp_path / "out"), "--ground-truth=none", option]) != 0
    assert expected_error in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--imu", "--wheels"])
def test_dataset_without_the_requested_sensor_is_rejected(walk, tmp_path, capsys, option):
    directory = clips.write_tum_dataset(tmp_path / "clip", walk[0][:2], walk[1][:2])
    assert main(["eval", str(directory), "--out", str(tmp_path / "out"), option]) != 0
    assert "The input has no" in capsys.readouterr().err
