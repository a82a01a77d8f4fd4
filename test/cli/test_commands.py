import csv
import json
import signal
import subprocess
import sys

import clips
import cv2
import pytest
from evo.tools.file_interface import read_tum_trajectory_file

from xfeat_ros import Tracker
from xfeat_ros.cli import main


def run_command(*arguments):
    return main(list(map(str, arguments)))


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def read_state_initials(output_directory):
    """Return the first letter of each frame's state in `frames.csv`, as one string."""
    with (output_directory / "frames.csv").open() as file:
        return "".join(row["state"][0] for row in csv.DictReader(file))


@pytest.fixture
def clip(tmp_path, walk):
    return clips.write_euroc_dataset(tmp_path / "clip", *walk)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_eval_scores_a_clip_and_writes_an_evo_compatible_trajectory(clip, out, capsys):
    assert run_command("eval", clip, "--out", out, "--sensor", "mono", "--video") == 0
    assert sorted(path.name for path in out.iterdir()) == [
        "frames.csv",
        "metrics.json",
        "report.html",
        "tracks.mp4",
        "trajectory.tum",
        "truth_at_frames.tum",
    ]
    metrics = read_metrics(out)
    assert (metrics["complete"], metrics["tracking"]["tracked_share"], read_state_initials(out)) == (
        True,
        1,
        "I" + "T" * 11,
    )
    assert metrics["accuracy"]["rotation_error_deg"]["max"] < 0.1
    assert read_tum_trajectory_file(out / "trajectory.tum").timestamps == pytest.approx(
        [stamp_ns / 1e9 for stamp_ns in clips.STAMPS_NS], abs=1e-6
    )
    assert cv2.VideoCapture(str(out / "tracks.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 12
    assert "no metric scale" in capsys.readouterr().out
    assert (out / "report.html").read_text().count("<img") == 3


def test_dataset_converted_bags_and_recorded_output_give_identical_poses(clip, tmp_path):
    assert run_command("convert", clip, "--out", tmp_path / "mcap") == 0
    assert run_command("convert", clip, "--out", tmp_path / "sqlite", "--storage", "sqlite3", "--raw") == 0
    assert run_command("eval", clip, "--out", tmp_path / "first", "--bag") == 0
    for index, source in enumerate((clip, tmp_path / "mcap", tmp_path / "sqlite", tmp_path / "first/xfeat_bag")):
        out = tmp_path / str(index)
        assert run_command("eval", source, "--out", out) == 0
        assert (out / "trajectory.tum").read_text() == (tmp_path / "first/trajectory.tum").read_text()
        assert read_metrics(out)["tracking"] == read_metrics(tmp_path / "first")["tracking"]
        assert read_metrics(out)["accuracy"]["auc"]["pose"] == pytest.approx(
            read_metrics(tmp_path / "first")["accuracy"]["auc"]["pose"]
        )
    assert read_metrics(out)["settings"] is None


def test_options_override_the_parameter_file_and_compare_shows_the_difference(clip, tmp_path, capsys):
    file = clips.write_file(tmp_path / "p.yaml", "xfeat:\n  ros__parameters: {max_keypoints: 500, threads: 1}")
    run_command("eval", clip, "--out", tmp_path / "a", "--params-file", file)
    run_command(
        "eval", clip, "--out", tmp_path / "b", "--params-file", file, "--max-keypoints", 700, "--ground-truth", "none"
    )
    capsys.readouterr()
    assert run_command("compare", tmp_path / "a", tmp_path / "b") == 0
    rows = {line.split("  ")[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert rows["max_keypoints"][1:] == ["500", "700"]
    assert rows["ATE (m)"][-1] == "-"
    assert "threads" not in rows
    assert read_metrics(tmp_path / "b")["tracking"]["keypoints_median"] == 700
    assert run_command("compare", clips.write_file(tmp_path / "c/metrics.json", "{}").parent) == 1


def test_missing_and_corrupt_frames_are_reported_and_the_others_are_tracked(clip, out, capsys):
    files = sorted((clip / "mav0/cam0/data").iterdir())
    files[3].unlink()
    files[6].write_bytes(files[6].read_bytes()[:5000])
    assert run_command("eval", clip, "--out", out) == 1
    assert read_state_initials(out) == "ITTDTTDTTTTT"
    assert read_metrics(out)["tracking"]["tracked_share"] == 9 / 11
    error_output = capsys.readouterr().err
    assert files[3].name in error_output
    assert files[6].name in error_output


def test_truncated_bag_gives_partial_results_and_reports_the_truncation(tmp_path, walk, out, capsys):
    file = next(clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0])).glob("*.mcap"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 6 // 10])
    assert run_command("eval", file, "--out", out) == 1
    assert read_state_initials(out) == "ITTTTTT"
    assert all("damaged" in text for text in (capsys.readouterr().err, (out / "report.html").read_text()))
    assert not read_metrics(out)["complete"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_writes_the_results_of_the_processed_frames(clip, out, monkeypatch, signal_number):
    def track_and_interrupt(self, image, stamp_ns, original_track=Tracker.track):
        if stamp_ns == clips.STAMPS_NS[4]:
            signal.raise_signal(signal_number)
        return original_track(self, image, stamp_ns)

    monkeypatch.setattr(Tracker, "track", track_and_interrupt)
    assert run_command("eval", clip, "--out", out, "--bag") == 130
    assert run_command("eval", out / "xfeat_bag", "--out", out / "again") == 0
    assert read_state_initials(out) == read_state_initials(out / "again") == "ITTTT"


def test_earlier_results_are_replaced_only_by_a_successful_run_with_overwrite(clip, out, tmp_path):
    run_command("eval", clip, "--out", out, "--bag")
    clips.write_file(out / "notes.txt", "mine")
    original_metrics = (out / "metrics.json").read_text()
    assert run_command("eval", clip, "--out", out) == 1
    assert run_command("eval", tmp_path / "typo", "--out", out, "--overwrite") == 1
    assert run_command("eval", out / "xfeat_bag", "--out", out, "--overwrite") == 1
    assert run_command("convert", clip, "--out", out) == 1
    assert (out / "metrics.json").read_text() == original_metrics
    assert run_command("eval", clip, "--out", out, "--overwrite", "--threads", 1) == 0
    assert read_metrics(out)["settings"]["threads"] == 1
    assert (out / "notes.txt").exists()
    assert not (out / "xfeat_bag").exists()


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--sensor", "sonar"], "sensor must be"),
        (["--calibration", "nowhere.yaml"], "nowhere.yaml"),
        (["--ground-truth", "nowhere.txt"], "nowhere.txt"),
        (["--body-to-camera", *"0000000"], "quaternion"),
    ],
)
def test_invalid_option_is_reported_and_creates_no_output(clip, out, capsys, options, expected_error):
    assert run_command("eval", clip, "--out", out, *options) == 1
    assert expected_error in capsys.readouterr().err
    assert not out.exists()


def test_calibration_size_mismatch_is_an_error_with_both_sizes(clip, out, tmp_path, capsys):
    file = clips.write_file(tmp_path / "wide.yaml", clips.ROS_CALIBRATION.replace("640", "848"))
    assert run_command("eval", clip, "--out", out, "--calibration", file) == 1
    assert "640x480, but the calibration is for 848x480" in capsys.readouterr().err


def test_the_installed_command_runs_and_the_cli_needs_no_ros(clip, out):
    assert "eval" in subprocess.check_output(["xfeat-ros", "--help"], text=True)
    program = "import sys; sys.modules['rclpy'] = sys.modules['xfeat_ros.msg'] = None\n"
    program += "from xfeat_ros.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", program, "eval", clip, "--out", out, "--bag"], check=True)
