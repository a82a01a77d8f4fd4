"""Muon (Jordan et al., 2024) for the hidden layers, and Adam for the rest.

PyTorch's own Muon takes no convolution kernels, and computes in bfloat16, which many CPUs only emulate.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from xfeat_ros.features.networks.layers import FeatureNetwork

MOMENTUM = 0.9
WEIGHT_DECAY = 0.04
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # the quintic's coefficients
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # relative to the learning rate, as Adam's typically is
# Adam's parameters include the keypoint head's filters, which are small and start near their optimum.
ADAM_RATE_FACTOR = 0.25


class Optimiser:
    def __init__(self, network: FeatureNetwork) -> None:
        matrices = [module.weight for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        matrices = [matrix for matrix in matrices if min(matrix.flatten(1).shape) > 1]
        adam_parameters = [
            parameter for parameter in network.parameters() if not any(parameter is matrix for matrix in matrices)
        ]
        self._matrices: list[Tensor] = matrices
        self._momenta = [torch.zeros_like(matrix) for matrix in matrices]
        self._adam = torch.optim.Adam(adam_parameters, betas=(0.9, 0.98))

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients, and clear them."""
        for weight, momentum in zip(self._matrices, self._momenta, strict=True):
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            direction = _orthogonalise_matrix(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            step_size = learning_rate * UPDATE_RMS * math.sqrt(max(direction.shape))
            weight.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(direction.reshape(weight.shape), alpha=step_size)
            weight.grad = None
        self._adam.param_groups[0]["lr"] = ADAM_RATE_FACTOR * learning_rate
        self._adam.step()
        self._adam.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self._momenta, "adam": self._adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for momentum, saved in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
        self._adam.load_state_dict(state["adam"])


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values brought near 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (torch.linalg.norm(matrix) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
