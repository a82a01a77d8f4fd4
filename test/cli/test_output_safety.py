"""No command replaces an input or a user's file, and a killed or interrupted run loses nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import clips
import pytest
from rosbags.rosbag2 import CompressionFormat, CompressionMode

from xfeat_ros import Tracker
from xfeat_ros.cli import main
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.staging import stage_outputs

# Runs the command line, and kills itself as it writes the first message of a bag.
KILLED_PROGRAM = """
import os, signal, sys
from rosbags.rosbag2 import Writer
from xfeat_ros.cli import main
Writer.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def run_command(command):
    return main(command.split())


def read_tree(directory):
    """Return the content of each file under `directory`, and False for each subdirectory, keyed by path."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.fixture(scope="module")
def template(tmp_path_factory, walk, metric_walks):
    directory = tmp_path_factory.mktemp("template")
    depths = [frame["depth"] for frame in metric_walks["rgbd"][1][:6]]
    clips.add_depth_images(clips.write_tum_dataset(directory / "clip", walk[0][:6], walk[1]), depths)
    assert run_command(f"eval {directory}/clip --out {directory}/out --colmap --bag --keyframe-parallax-deg 1") == 0
    return directory


@pytest.fixture(autouse=True)
def working_directory(template, tmp_path, monkeypatch):
    """Change to a directory with `clip`, and its results in `out` with a bag and a COLMAP model."""
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))


def remove_manifest():
    """Remove the `files` key from `out/metrics.json`, which release 0.4.0 did not write."""
    path = Path("out/metrics.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "files"}))


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("options", ["", "--colmap --bag --keyframe-parallax-deg 1"])
def test_overwrite_replaces_only_files_that_an_earlier_run_wrote(has_manifest, options):
    if not has_manifest:
        remove_manifest()
    names = ("colmap/dense/fused.ply", "colmap/sparse/0/cameras.bin", "colmap/images/mine.jpg", "xfeat_bag/notes.txt")
    user_files = [clips.write_file(Path("out", name), "mine") for name in (*names, "tracks.mp4")]
    os.utime("out/tracks.mp4", ns=(2**62, 2**62))
    assert run_command(f"eval clip --out out --overwrite {options}") == 0
    assert [path.read_text() for path in user_files] == ["mine"] * 5
    manifest_paths = {
        Path("out", name) for name in ("metrics.json", *json.loads(Path("out/metrics.json").read_text())["files"])
    }
    assert {path for path in Path("out").rglob("*") if path.is_file()} == manifest_paths | set(user_files)
    assert Path("out/colmap/points.ply").exists() == bool(options)


def test_a_result_that_the_user_modified_is_never_replaced(capsys):
    modified_file = clips.write_file(Path("out/colmap/sparse/0/points3D.txt"), "adjusted")
    original_tree = read_tree("out")
    assert run_command("eval clip --out out --overwrite --colmap") == 1
    assert "points3D.txt is not from an earlier run" in capsys.readouterr().err
    assert read_tree("out") == original_tree
    assert run_command("eval clip --out out --overwrite") == 0
    assert modified_file.read_text() == "adjusted"


@pytest.mark.parametrize("name", ["report.html", "metrics.json", "trajectory.tum"])
def test_another_programs_file_with_a_results_name_is_never_replaced(name):
    path = clips.write_file(Path("other", name), "{}")
    assert run_command("eval clip --out other --overwrite") == 1
    assert read_tree("other") == {str(path): b"{}"}


@pytest.mark.parametrize(
    "command",
    [
        "eval clip --out out --ground-truth out/trajectory.tum",
        "eval clip --out out --ground-truth hard_link.tum",
        "eval clip --out alias --ground-truth out/trajectory.tum",
        "eval clip --out out --params-file mask.yaml",
        "eval out/colmap/images --out out --calibration clip/camera.yaml",
        "eval linked_clip --out out",
        "match clip/rgb/0.jpg clip/rgb/1.jpg --out clip/rgb/1.jpg",
        "compare out --out out/report.html",
        "compare out/metrics.json --out out/report.html",
        "train clip/rgb --out clip/rgb/0.jpg",
        "train dive.mp4 --out dive.mp4",
        "train dive.mp4.checkpoint --out dive.mp4",
        "train --start dive.mp4 --out dive.mp4",
        "train --teacher xfeat --weights-dir . --out xfeat.pt",
    ],
)
def test_an_input_at_an_outputs_path_is_refused(command, capsys):
    os.link("out/trajectory.tum", "hard_link.tum")
    Path("alias").symlink_to("out")
    shutil.copytree("clip", "linked_clip", ignore=shutil.ignore_patterns("groundtruth.txt"))
    Path("linked_clip/groundtruth.txt").symlink_to("../out/trajectory.tum")
    clips.write_file(
        Path("mask.yaml"), f"/**: {{ros__parameters: {{mask: {next(Path('out/colmap/images').iterdir())}}}}}"
    )
    for name in ("dive.mp4", "dive.mp4.checkpoint", "xfeat.pt"):
        Path(name).write_text("mine")
    original_tree = read_tree(".")
    assert run_command(f"{command} --overwrite") == 1
    assert "overlaps the input" in capsys.readouterr().err
    assert read_tree(".") == original_tree


@pytest.mark.parametrize("command", ["eval clip --out clip/results", "compare out --out out/comparison.html"])
def test_an_earlier_output_inside_an_input_directory_is_replaced(command):
    assert [run_command(f"{command} --overwrite") for _ in range(2)] == [0, 0]


def test_an_interrupted_overwrite_keeps_the_earlier_results(monkeypatch):
    def track_and_interrupt(self, *args, original_track=Tracker.track, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return original_track(self, *args, **kwargs)

    monkeypatch.setattr(Tracker, "track", track_and_interrupt)
    original_tree = read_tree("out")
    assert run_command("eval clip --out out --overwrite") == 130
    assert read_tree("out") == original_tree


@pytest.mark.parametrize(
    ("command", "locked_output"),
    [
        ("eval clip --overwrite --out out", "out/metrics.json"),
        ("train --overwrite --out mine.npz", "mine.npz"),
        ("convert clip --out bag", "bag"),
        ("upgrade out/xfeat_bag --out bag", "bag"),
        ("compare out --out page.html", "page.html"),
        ("match clip/rgb/0.jpg clip/rgb/1.jpg --out pair.png", "pair.png"),
    ],
)
def test_a_second_run_with_the_same_output_is_refused(command, locked_output, capsys):
    with stage_outputs([Path(locked_output)], []) as staging_directory:
        staged_file = clips.write_file(staging_directory / "staged", "first run")
        assert run_command(command) == 1
        assert staged_file.read_text() == "first run"
    assert "Another run" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval packed --bag", "convert packed", "upgrade out/xfeat_bag"])
def test_next_run_removes_the_temporary_files_of_a_killed_run(command, walk, monkeypatch):
    compression = CompressionMode.FILE, CompressionFormat.ZSTD
    clips.write_bag(Path("packed"), clips.generate_camera_messages(walk[0][:2]), compression=compression)
    (temporary_directory := Path("tmp").resolve()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    arguments = [sys.executable, "-c", KILLED_PROGRAM, *command.split(), "--out", "new"]
    assert (
        subprocess.run(arguments, env=os.environ | {"TMPDIR": str(temporary_directory)}).returncode == -signal.SIGKILL
    )
    assert list(Path().rglob(".*.partial"))
    assert not list(Path().glob("new/[!.]*"))
    leftover_paths = list(temporary_directory.glob(".xfeat_ros-*"))
    assert len(leftover_paths) == ("packed" in command)
    assert run_command(f"{command} --out new") == 0
    assert not list(Path().rglob(".*.partial"))
    assert not any(path.exists() for path in leftover_paths)
    assert Bag(next(Path("new").rglob("*.mcap"))).message_counts


def test_convert_leaves_no_empty_bag(capsys):
    for path in Path("clip/rgb").iterdir():
        path.write_bytes(path.read_bytes()[:2000])
    assert run_command("convert clip --out nested/bag") == 1
    assert not Path("nested").exists()
