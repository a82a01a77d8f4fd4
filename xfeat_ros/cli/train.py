"""The `train` command."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import is_zipfile

import numpy as np
from tqdm import tqdm

from xfeat_ros.cli import INTERRUPTED_EXIT_STATUS
from xfeat_ros.cli.options import list_input_paths
from xfeat_ros.cli.progress import LOG_PERIOD_S, collect_stop_signals, compile_kernels
from xfeat_ros.evaluation.summary import format_table
from xfeat_ros.features.imports import import_openvino, import_torch
from xfeat_ros.features.weights import BUILT_IN_PATHS, XFEAT, load_weights
from xfeat_ros.features.weights_file import ARCHITECTURES, Weights
from xfeat_ros.io.inputs import read_images
from xfeat_ros.io.staging import check_replaceable, stage_outputs
from xfeat_ros.training.config import DEFAULT_ARCHITECTURE, TrainingConfig
from xfeat_ros.training.dataset import create_procedural_dataset, create_recorded_dataset
from xfeat_ros.utils.cache import get_cache_directory
from xfeat_ros.utils.errors import InputError

if TYPE_CHECKING:
    from xfeat_ros.training.trainer import Trainer

CHECKPOINT_PERIOD_S = 60
LOSS_SMOOTHING = 0.02


def run_train(args: Namespace) -> int:
    """Train a network or resume from its checkpoint, write the weights to `args.out`, and return the exit status."""
    settings = {
        field.name: value for field in fields(TrainingConfig) if (value := getattr(args, field.name)) is not None
    }
    config = TrainingConfig(**settings)
    checkpoint_path = Path(f"{args.out}.checkpoint")
    if 0 in (args.minutes, args.steps):
        raise InputError(f"{'--minutes' if args.minutes == 0 else '--steps'} must be more than 0, not 0")
    if not args.out.parent.is_dir():
        raise InputError(f"--out must name a file in a directory that exists, not {args.out}")
    start_name = _resolve_start(config, bool(args.inputs))
    input_paths = list_input_paths(args, {}) + _list_weights_paths(config, start_name)
    with ExitStack() as stack:
        # Weights and checkpoints are ZIP archives, which no reader takes from an input directory.
        staging_directory = stack.enter_context(stage_outputs([args.out, checkpoint_path], input_paths, is_zipfile))
        check_replaceable(args.out, args.overwrite or checkpoint_path.exists())
        trainer, teacher = _create_trainer(args, config, start_name)
        initial_weights = trainer.export_weights()
        may_write_partial_weights = not args.out.exists()
        if checkpoint_path.exists() and not args.overwrite:
            trainer.resume(checkpoint_path)
            may_write_partial_weights = may_write_partial_weights or _contains_weights(
                args.out, trainer.export_weights()
            )
            print(f"Resuming at step {trainer.step_count}.")
        compile_kernels(stack)
        scores = {"teacher": trainer.score(teacher), "before": trainer.score(initial_weights)}
        _print_scores(scores)

        def write_output(path: Path, content: bytes) -> None:
            (staging_directory / path.name).write_bytes(content)
            (staging_directory / path.name).replace(path)

        with collect_stop_signals() as stop_signals:
            _run_training_loop(
                trainer, lambda: write_output(checkpoint_path, trainer.serialise_checkpoint()), stop_signals
            )
            if trainer.progress >= 1 or may_write_partial_weights:
                write_output(args.out, trainer.serialise_weights_file())
        if trainer.progress < 1:
            state = (
                "has the partially trained weights"
                if may_write_partial_weights
                else "is unchanged until the run completes"
            )
            print(f"Interrupted at step {trainer.step_count}. {args.out} {state}. To resume, run:")
            print(_format_resume_command(args, settings))
            return INTERRUPTED_EXIT_STATUS
        checkpoint_path.unlink()
    _print_scores(scores | {"after": trainer.score(trainer.export_weights())})
    print(f"Weights: {args.out}, after {trainer.step_count} steps. Run them with --network or the network parameter.")
    return 0


def _resolve_start(config: TrainingConfig, has_inputs: bool) -> str:
    """Return `config.start`, with "auto" resolved to a network name or "random"."""
    if config.start != "auto":
        return config.start
    return config.architecture.replace("auto", DEFAULT_ARCHITECTURE) if has_inputs else "random"


def _list_weights_paths(config: TrainingConfig, start_name: str) -> list[Path]:
    """Return the paths of the named teacher and start networks that the run may read."""
    directory = Path(config.weights_dir or os.environ.get("XFEAT_WEIGHTS_DIR") or get_cache_directory()).expanduser()
    paths = BUILT_IN_PATHS | {"xfeat": directory / XFEAT.name}
    teacher_names = {config.select_teacher(architecture) for architecture in ARCHITECTURES}
    return [paths[name] for name in (*teacher_names, start_name) if name in paths]


def _create_trainer(args: Namespace, config: TrainingConfig, start_name: str) -> tuple["Trainer", Weights]:
    """Return the trainer and its teacher's weights."""
    import_torch("Training")
    import_openvino()  # Writing the weights file requires OpenVINO, so fail before training starts.
    from xfeat_ros.training.trainer import Trainer

    start = None if start_name == "random" else load_weights(start_name, config.weights_dir)
    teacher = load_weights(config.select_teacher(start.architecture if start else None), config.weights_dir)
    inputs = [read_images(path, args.image_topic) for path in args.inputs]
    dataset = create_recorded_dataset(inputs, config.seed) if inputs else create_procedural_dataset(config.seed)
    trainer = Trainer(config, dataset, teacher, start)
    print(f"Training the {trainer.architecture} network. Images: {dataset.name}.")
    return trainer, teacher


def _contains_weights(path: Path, weights: Weights) -> bool:
    try:
        state = load_weights(str(path.resolve())).state
    except InputError:
        return False
    return all(name in state and np.array_equal(state[name], values) for name, values in weights.state.items())


def _format_resume_command(args: Namespace, settings: dict[str, object]) -> str:
    """Return this run's command line without `--overwrite`, which would discard the checkpoint."""
    options = {"out": args.out, **({"image_topic": args.image_topic} if args.image_topic else {}), **settings}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return shlex.join(["xfeat-ros", "train", *map(str, args.inputs), *arguments])


def _run_training_loop(trainer: "Trainer", write_checkpoint: Callable[[], None], stop_signals: list[int]) -> None:
    """Train until done or `stop_signals` is not empty. Write a checkpoint at the start, periodically and at the end."""
    write_checkpoint()
    last_checkpoint_s = trainer.elapsed_s
    mean_loss = None
    with tqdm(
        total=1,
        initial=trainer.progress,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=0.2 if sys.stderr.isatty() else LOG_PERIOD_S,
    ) as bar:
        while trainer.progress < 1 and not stop_signals:
            loss = trainer.step()
            mean_loss = loss if mean_loss is None else mean_loss + LOSS_SMOOTHING * (loss - mean_loss)
            bar.set_postfix_str(f"step {trainer.step_count}, loss {mean_loss:.2f}", refresh=False)
            bar.update(trainer.progress - bar.n)
            if trainer.elapsed_s - last_checkpoint_s > CHECKPOINT_PERIOD_S:
                write_checkpoint()
                last_checkpoint_s = trainer.elapsed_s
    write_checkpoint()


def _print_scores(scores: dict[str, dict[str, float]]) -> None:
    """Print a table with one column per network in `scores`, and one row per validation category."""
    rows = [
        [category, *(f"{network_scores[category]:.1f}" for network_scores in scores.values())]
        for category in scores["before"]
    ]
    print(format_table([["Correct matches in a held-out pair", *scores], *rows]), flush=True)
