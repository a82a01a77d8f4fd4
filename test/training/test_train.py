"""`xfeat-ros train`."""

import json
import os
import re
import shlex
import signal
import zipfile

import clips
import cv2
import numpy as np
import pytest
import torch
from scenes import compute_relative_errors_deg, format_states, track_images

from xfeat_ros import TrackerConfig
from xfeat_ros.cli import INTERRUPTED_EXIT_STATUS, main
from xfeat_ros.features.weights import BUILT_IN_PATHS, load_weights
from xfeat_ros.training import batches, dataset, procedural
from xfeat_ros.training.trainer import Trainer


@pytest.fixture(autouse=True)
def few_pictures(monkeypatch, tmp_path):
    """Reduces the image counts, since drawing, labelling and scoring would dominate the time of these short runs."""
    monkeypatch.setattr(dataset, "HELD_OUT_IMAGE_COUNT", 4)
    monkeypatch.setattr(dataset, "INTERLEAVED_IMAGE_COUNT", 7)
    monkeypatch.setattr(dataset, "PAIRS_PER_IMAGE", 64)
    monkeypatch.setattr(procedural, "TEXTURE_COUNT", 18)
    monkeypatch.setattr(batches, "REUSE_STEPS", 2)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def image_directory(tmp_path, walk):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(walk[0][:4]):
        cv2.imwrite(f"images/{index}.png", image)
    return "images"


def run_training(arguments):
    return main(["train", "--threads", "1", *arguments.split()])


def parse_scores(output):
    """Return the printed scores (teacher, before, after) in `output`, by condition."""
    rows = re.findall(r"^([a-z, -]+?) +([\d.]+) +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    return {condition: np.array(scores_text, float) for condition, *scores_text in rows}


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def inject_interrupt(monkeypatch, step):
    """Patch `Trainer.step` to send SIGINT to this process during the 1-based `step`."""
    original_step = Trainer.step

    def step_with_interrupt(trainer):
        if trainer.step_count + 1 == step:
            os.kill(os.getpid(), signal.SIGINT)
        return original_step(trainer)

    monkeypatch.setattr(Trainer, "step", step_with_interrupt)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_a_short_run_from_scratch_learns_to_match_and_tracks(capsys, walk, tmp_path, device):
    assert run_training(f"--out mine.npz --steps 100 --device {device}") == 0
    scores = parse_scores(capsys.readouterr().out)
    assert len(scores) == 3
    _, before, after = np.transpose(list(scores.values()))
    assert np.all(after > before)
    assert after.sum() > 2 * before.sum()
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine.npz"]
    results = track_images(walk[0][:5], config=TrackerConfig(network="mine.npz"))
    assert "L" not in format_states(results)
    assert compute_relative_errors_deg(results, walk[1])[0].max() < 0.2


def test_an_interrupted_run_saves_a_checkpoint_and_resumes_to_the_same_weights(
    monkeypatch, capsys, image_directory, tmp_path
):
    assert run_training(f"{image_directory} --out whole.npz --steps 6 --seed 5") == 0
    inject_interrupt(monkeypatch, 3)
    assert run_training(f"{image_directory} --out parts.npz --steps 6 --seed 5") == INTERRUPTED_EXIT_STATUS
    assert read_manifest("parts.npz")["training"]["steps"] == 3
    halfway = load_weights("parts.npz").state

    assert run_training(f"{image_directory} --out parts.npz --steps 6 --seed 6") == 1
    assert "differs in its seed" in capsys.readouterr().err
    assert run_training(f"{image_directory} --out parts.npz --steps 6 --seed 5") == 0
    assert "Resuming at step 3" in capsys.readouterr().out
    uninterrupted, resumed = (load_weights(path).state for path in ("whole.npz", "parts.npz"))
    assert all(np.array_equal(uninterrupted[name], resumed[name]) for name in uninterrupted)
    assert not any(
        np.array_equal(halfway[name], resumed[name]) for name in uninterrupted if uninterrupted[name].ndim > 1
    )
    assert not list(tmp_path.glob("*.checkpoint"))


def test_an_interrupted_overwrite_keeps_the_old_weights_and_prints_a_working_command(
    monkeypatch, capsys, image_directory, tmp_path
):
    (tmp_path / "mine.npz").write_bytes(BUILT_IN_PATHS["tiny"].read_bytes())
    inject_interrupt(monkeypatch, 1)
    assert (
        run_training(f"{image_directory} --out mine.npz --steps 2 --teacher small --overwrite")
        == INTERRUPTED_EXIT_STATUS
    )
    assert (tmp_path / "mine.npz").read_bytes() == BUILT_IN_PATHS["tiny"].read_bytes()
    assert main(shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]) == 0
    assert "Resuming at step 1" in capsys.readouterr().out
    assert read_manifest("mine.npz")["training"]["steps"] == 2


def test_the_papers_architecture_is_fine_tuned_on_a_bag_by_minutes(capsys, walk, tmp_path):
    bag = clips.write_bag(tmp_path / "bag", clips.generate_camera_messages(walk[0][:4]))
    assert run_training(f"{bag} --out mine.npz --architecture xfeat --minutes 0.02") == 0
    assert all(
        teacher == pytest.approx(before, rel=0.1)
        for teacher, before, _ in parse_scores(capsys.readouterr().out).values()
    )
    assert read_manifest("mine.npz")["architecture"] == "xfeat"
    assert (
        format_states(track_images(walk[0][:3], config=TrackerConfig(network="mine.npz", mode="semi_dense"))) == "ITT"
    )


def test_fine_tuning_needs_no_authors_weights_by_default(monkeypatch, capsys, image_directory, tmp_path):
    monkeypatch.setenv("XFEAT_WEIGHTS_DIR", str(tmp_path))
    assert run_training(f"{image_directory} --out mine.npz --steps 1 --teacher xfeat") == 1
    assert "XFEAT_WEIGHTS_DIR" in capsys.readouterr().err
    assert run_training(f"{image_directory} --out mine.npz --steps 1") == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--out taken", "taken exists"),
        ("--out images", "must name a file"),
        ("--out nowhere/mine.npz", "directory that exists"),
        ("--out mine.npz --minutes 1 --steps 5", "not both"),
        ("--out mine.npz --minutes 0", "more than 0"),
        ("--out mine.npz --minutes nan", "minutes must be from"),
        ("nothing --out mine.npz", "nothing does not exist"),
        ("taken --out mine.npz", "neither a bag nor a video"),
        (". --out mine.npz", "holds no images"),
        ("images --out mine.npz --start xfeat --architecture small", "to start from are xfeat"),
        ("images --out mine.npz --architecture xfeat --teacher small", "must be xfeat too"),
        ("images --out mine.npz --start taken", "taken is neither weights"),
        ("images --out broken", "broken.checkpoint is damaged"),
    ],
)
def test_invalid_arguments_are_rejected_and_nothing_is_written(
    capsys, image_directory, tmp_path, arguments, expected_message
):
    for name in ("taken", "broken.checkpoint"):
        (tmp_path / name).write_text("mine")
    assert run_training(arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir() if entry.is_file()} == dict.fromkeys(
        ("taken", "broken.checkpoint"), "mine"
    )
