"""The training loop, and the checkpoint that lets it resume."""

import io
import time
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import nn

from xfeat_ros.features.conversion import convert_graphs
from xfeat_ros.features.engines import TorchEngine
from xfeat_ros.features.network import Network
from xfeat_ros.features.networks.layers import FeatureNetwork
from xfeat_ros.features.networks.loading import ARCHITECTURES, load_network
from xfeat_ros.features.weights_file import Weights, serialise_weights
from xfeat_ros.training.batches import BatchSampler
from xfeat_ros.training.config import DEFAULT_ARCHITECTURE, FINE_TUNING_MINUTES, FROM_SCRATCH_MINUTES, TrainingConfig
from xfeat_ros.training.dataset import ImageDataset
from xfeat_ros.training.losses import LOSS_WEIGHTS, TINY_LOSS_WEIGHTS, compute_losses
from xfeat_ros.training.optimiser import Optimiser
from xfeat_ros.training.scoring import score_network
from xfeat_ros.utils.errors import InputError, XFeatError

FROM_SCRATCH_LEARNING_RATE = 5e-3
FINE_TUNING_LEARNING_RATE = 1e-3
WARM_UP_STEPS = 20
DECAY_FRACTION = 0.8  # of the run, over which the learning rate falls to zero
# The batch statistics of three pairs are noisy. In this final fraction of a run, batch normalisation uses its running
# averages, as in inference. Fine-tuning keeps the initial averages throughout.
FROZEN_STATISTICS_FRACTION = 0.25
MIN_STATISTICS_MOMENTUM = 0.01


class Trainer:
    """One training run. `start` holds the initial weights, or is None for random initialisation."""

    def __init__(self, config: TrainingConfig, dataset: ImageDataset, teacher: Weights, start: Weights | None) -> None:
        self._config = config
        self._dataset = dataset
        self._engine = TorchEngine(config.device, config.threads)
        cv2.setNumThreads(1)
        self.architecture = start.architecture if start else config.architecture.replace("auto", DEFAULT_ARCHITECTURE)
        if config.architecture not in ("auto", self.architecture):
            raise InputError(
                f"architecture is {config.architecture}, but the weights to start from are {self.architecture}"
            )
        if self.architecture == "xfeat" and teacher.architecture != "xfeat":
            raise InputError(
                "the xfeat architecture learns its keypoints from its teacher, which must be xfeat too, "
                f"not {teacher.architecture}"
            )

        torch.manual_seed(config.seed)
        self._network = self._move_to_device(load_network(start) if start else ARCHITECTURES[self.architecture]())
        self._optimiser = Optimiser(self._network)
        self._loss_weights = TINY_LOSS_WEIGHTS if self.architecture == "tiny" else LOSS_WEIGHTS
        self._peak_learning_rate = FINE_TUNING_LEARNING_RATE if start else FROM_SCRATCH_LEARNING_RATE
        self._frozen_fraction = 1 if start else FROZEN_STATISTICS_FRACTION
        self._minutes = config.minutes or (FINE_TUNING_MINUTES if start else FROM_SCRATCH_MINUTES)
        teacher_network = load_network(teacher)
        teacher_network.fold(int8=False)
        uses_corners = self.architecture != "xfeat"
        self._sample_batch = BatchSampler(
            dataset.get_source_image, self._move_to_device(teacher_network), uses_corners, config.seed, config.device
        )
        # A resumed run must match its checkpoint in these. Its length, device and thread count may change.
        self._run_identity = {
            "architecture": self.architecture,
            "start": start.digest if start else "random",
            "teacher": teacher.digest,
            "pictures": dataset.name,
            "seed": config.seed,
        }
        self.step_count = 0
        self.elapsed_s = 0.0

    @property
    def progress(self) -> float:
        """The completed fraction of the run, from 0 to 1."""
        return min(
            1.0, self.step_count / self._config.steps if self._config.steps else self.elapsed_s / 60 / self._minutes
        )

    def step(self) -> float:
        """Run one optimisation step, and return its weighted loss."""
        started_s = time.monotonic()
        remaining = 1 - self.progress
        self._network.train(remaining > self._frozen_fraction)
        for module in self._network.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):  # They average over the last tenth of the steps.
                module.momentum = max(MIN_STATISTICS_MOMENTUM, 10 / (self.step_count + 20))
        losses = compute_losses(self._network, self._sample_batch(self.step_count))
        loss = torch.stack([self._loss_weights[name] * value for name, value in losses.items()]).sum()
        if not loss.isfinite():
            raise XFeatError(f"Training diverged at step {self.step_count}. Try another seed")
        torch.autograd.backward(loss)
        self._optimiser.step(
            self._peak_learning_rate * min((self.step_count + 1) / WARM_UP_STEPS, 1, remaining / DECAY_FRACTION)
        )
        self.step_count += 1
        self.elapsed_s = self.elapsed_s + time.monotonic() - started_s
        return loss.item()

    def export_weights(self) -> Weights:
        """Return a copy of the current weights. Matrices are rounded to float16, which halves their size."""
        state = {
            name: (values.half() if values.ndim > 1 else values).cpu().numpy().copy(order="C")
            for name, values in self._network.state_dict().items()
        }
        return Weights("the trained network", b"", self.architecture, state)

    def score(self, weights: Weights) -> dict[str, float]:
        """Return the result of `score_network` for `weights` on the held-out images."""
        return score_network(Network(self._engine, weights), self._dataset.held_out)

    def serialise_weights_file(self) -> bytes:
        """Return the content of a weights file for the current network, including its OpenVINO graphs."""
        weights = self.export_weights()
        training = self._run_identity | {"steps": self.step_count}
        return serialise_weights(self.architecture, weights.state, convert_graphs(weights), training)

    def serialise_checkpoint(self) -> bytes:
        """Return the content of a checkpoint file for `resume`."""
        state = {"recipe": self._run_identity, "steps": self.step_count, "seconds": self.elapsed_s}
        state_dicts = {"network": self._network.state_dict(), "optimiser": self._optimiser.state_dict()}
        torch.save(state | state_dicts, file := io.BytesIO())
        return file.getvalue()

    def resume(self, checkpoint: Path) -> None:
        """Restore the state in `checkpoint`. Raise `InputError` if it is corrupt or belongs to a different run."""
        try:
            saved: dict[str, Any] = torch.load(checkpoint, map_location="cpu", weights_only=True)
            mismatched_keys = [name for name, value in self._run_identity.items() if saved["recipe"][name] != value]
            if not mismatched_keys:
                self._network.load_state_dict(saved["network"])
                self._optimiser.load_state_dict(saved["optimiser"])
                self.step_count = saved["steps"]
                self.elapsed_s = saved["seconds"]
        except Exception:  # The unpickler raises arbitrary exception types on a corrupt file.
            raise InputError(f"{checkpoint} is damaged. Pass --overwrite to restart training") from None
        if mismatched_keys:
            raise InputError(
                f"{checkpoint} belongs to a run that differs in its {' and '.join(mismatched_keys)}. "
                "Repeat that run's command, or pass --overwrite to restart training"
            )

    def _move_to_device(self, network: FeatureNetwork) -> FeatureNetwork:
        network.to(self._config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network
