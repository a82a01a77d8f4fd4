"""Builds PyTorch modules from `Weights`."""

import io
import warnings

import torch
from torch import Tensor, nn

from xfeat_ros.features.networks.inference import Extractor, PyramidExtractor, Refiner
from xfeat_ros.features.networks.layers import FeatureNetwork
from xfeat_ros.features.networks.lighterglue import LighterGlue
from xfeat_ros.features.networks.small import Small
from xfeat_ros.features.networks.tiny import Tiny
from xfeat_ros.features.networks.xfeat import XFeat
from xfeat_ros.features.weights_file import Weights
from xfeat_ros.utils.errors import InputError

ARCHITECTURES: dict[str, type[FeatureNetwork]] = {"tiny": Tiny, "small": Small, "xfeat": XFeat}


def load_network(weights: Weights) -> FeatureNetwork:
    """Return the unfolded network of `weights`, in evaluation mode. Raise `InputError` if a tensor is invalid."""
    with torch.random.fork_rng([]):  # Initialisation would otherwise advance the caller's random generator.
        network = ARCHITECTURES[weights.architecture]()
    state = _load_state_dict(weights)
    expected_state = network.state_dict()
    for name in sorted(state.keys() | expected_state.keys()):
        if name not in state or name not in expected_state or state[name].shape != expected_state[name].shape:
            mismatch = (
                "is missing"
                if name not in state
                else "is unexpected"
                if name not in expected_state
                else "differs in shape"
            )
            raise InputError(f"{weights.origin} does not fit the {weights.architecture} network: {name!r} {mismatch}")
        if not state[name].isfinite().all() or (name.endswith("running_var") and (state[name] < 0).any()):
            raise InputError(f"{weights.origin} is damaged: {name!r} holds NaN, infinity or a negative variance")
    network.load_state_dict(state)
    return network.eval()


def build_inference_module(name: str, weights: Weights, int8: bool) -> nn.Module:
    """Return the module `name` (extractor, refiner or lighterglue) with `weights`, in evaluation mode."""
    if name == "lighterglue":
        return LighterGlue(_load_state_dict(weights)).eval()
    network = load_network(weights)
    if name == "refiner":
        return Refiner(network, int8).eval()
    return (PyramidExtractor(network, int8) if isinstance(network, Tiny) else Extractor(network, int8)).eval()


def _load_state_dict(weights: Weights) -> dict[str, Tensor]:
    if weights.state:
        return {name: torch.tensor(values) for name, values in weights.state.items()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = torch.load(io.BytesIO(weights.content), map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises arbitrary exception types on a corrupt file.
        state = None
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise InputError(
            f"{weights.origin} is damaged, or holds more than the tensors of a state_dict. Pickled code is never run"
        )
    return state
