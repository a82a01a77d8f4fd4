"""The report and `compare` for a robot's bag, which has an IMU and wheel odometry but no ground truth."""

import json

import clips
import pytest

from xfeat_ros.cli import main


def run_command(command):
    return main(command.split())


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def rename_topic(messages, topic, new_topic):
    return [(new_topic, *message[1:]) for message in messages if message[0] == topic]


@pytest.fixture(scope="module")
def directory(robot_messages, tmp_path_factory):
    """A directory with `bag`, its results with both sensors in `aided`, and those with neither in `unaided`."""
    path = tmp_path_factory.mktemp("robot")
    clips.write_bag(path / "bag", [message for message in robot_messages if message[0] != "/ground_truth"])
    assert run_command(f"eval {path}/bag --out {path}/aided --imu --wheels") == 0
    assert run_command(f"eval {path}/bag --out {path}/unaided --ground-truth none") == 0
    return path


@pytest.mark.parametrize("name", ["aided", "unaided"])
def test_the_report_compares_with_the_wheels_and_the_gyroscope(directory, name):
    page = (directory / name / "report.html").read_text()
    assert "</i>wheel odometry" in page.partition("Over time")[0]
    for text in ("Top view, up from the accelerometer", "Height (m)", "gyroscope and the wheel odometry", "time (s)"):
        assert text in page
    metrics = read_metrics(directory / name)
    assert metrics["accuracy"] is None
    assert metrics["gyroscope_comparison"]["median_difference_deg"] < 0.1
    assert metrics["gyroscope_comparison"]["used_by_tracker"] == (name == "aided")


def test_the_advice_names_only_sensors_that_the_run_left_unused(directory):
    assert "--imu" not in (directory / "aided/report.html").read_text()
    assert "Give --imu --wheels" in (directory / "unaided/report.html").read_text()


def test_the_settings_show_the_automatically_chosen_topics(directory):
    page = (directory / "aided/report.html").read_text()
    expected = {"image_topic": "/camera/image_raw", "imu_topic": "/imu", "wheel_odom_topic": "/wheels"}
    assert all(f"<th>{name}</th><td>{topic}</td>" in page for name, topic in expected.items())
    assert read_metrics(directory / "aided")["settings"]["imu_topic"] == "/imu"
    assert read_metrics(directory / "unaided")["settings"]["imu_topic"] == ""


def test_wheel_odometry_used_as_ground_truth_is_reported_as_such(directory, tmp_path, capsys):
    assert run_command(f"eval {directory}/bag --out {tmp_path}") == 0
    assert "The ground truth is wheel odometry" in capsys.readouterr().out


@pytest.mark.parametrize("entry", ["bag:/wheels", "bag"])
def test_compare_takes_an_odometry_topic_as_a_path(directory, tmp_path, capsys, entry):
    assert run_command(f"compare {directory}/aided {directory}/{entry} --out {tmp_path}/page.html") == 0
    output = capsys.readouterr().out
    assert f"a difference from {directory}/{entry}" in output
    run_ate_m, topic_ate_m = next(line for line in output.splitlines() if line.startswith("ATE (m)")).split()[2:]
    assert 0 < float(run_ate_m) < 0.02
    assert float(topic_ate_m) == 0
    assert f"</i>{directory}/{entry}" in (tmp_path / "page.html").read_text()


def test_compare_scores_an_odometry_topic_against_a_ground_truth(robot_messages, tmp_path, capsys):
    bag = clips.write_bag(tmp_path / "bag", robot_messages)
    assert run_command(f"compare {bag}:/wheels --ground-truth {bag}:/ground_truth --out {tmp_path}/page.html") == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("ATE (m)"))
    assert 0.003 < float(row.split()[-1]) < 0.015  # The wheels overstate distances by 2%.
    assert run_command(f"compare {bag}:/typo --out {tmp_path}/other.html") == 1
    assert "it has: /ground_truth, /wheels" in capsys.readouterr().err


def test_all_ambiguous_topics_are_reported_in_one_message(robot_messages, tmp_path, capsys):
    messages = robot_messages[:90]
    copies = {"/camera/image_raw": "/rear/image_raw", "/imu": "/imu2", "/wheels": "/wheels2", "/ground_truth": "/truth"}
    extra = [message for names in copies.items() for message in rename_topic(messages, *names)]
    assert (
        run_command(f"eval {clips.write_bag(tmp_path / 'bag', messages + extra)} --out {tmp_path} --imu --wheels") == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert "--image-topic: /camera/image_raw, /rear/image_raw" in line
    assert "--imu-topic: /imu, /imu2" in line
    assert "--wheel-odom-topic: /wheels, /wheels2" in line
    assert "--ground-truth: /ground_truth, /truth" in line
