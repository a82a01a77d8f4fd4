"""Runs a network on OpenVINO or on PyTorch. Each library is imported only when it is used."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from xfeat_ros.features.conversion import Graph, get_openvino_core, load_openvino_model
from xfeat_ros.features.imports import import_openvino, import_torch
from xfeat_ros.features.weights_file import Weights
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

CACHED_SHAPE_COUNT = 4  # Enough for two images at two scales.
Runner = Callable[..., tuple[Array, ...]]  # Its outputs are valid until its next call.


class OpenVinoEngine:
    def __init__(self, precision: str, threads: int) -> None:
        """`precision` is fp32, fp16 or int8."""
        if precision == "fp16" and "FP16" not in get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise InputError("precision fp16 needs a CPU with half-precision arithmetic, such as ARMv8.2; use auto")
        self.name = f"openvino {precision}"
        self._int8 = precision == "int8"
        self._threads = threads
        self._options: dict[str, object] = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f16" if precision == "fp16" else "f32",
            "ENABLE_CPU_PINNING": False,  # Two nodes would pin themselves to the same cores.
        }

    def load(self, graph: Graph, weights: Weights) -> Runner:
        """Return a function that runs `graph` with `weights` on NumPy arrays."""
        model = load_openvino_model(graph, weights, self._int8)
        options = self._options | {"INFERENCE_NUM_THREADS": max(1, self._threads - graph.reserved_thread_count)}
        if graph.output_indices:
            results = [model.get_results()[index] for index in graph.output_indices]
            model = import_openvino().Model(results, model.get_parameters())
        if not graph.is_compiled_per_shape:  # Compiling lazily would stall a frame for half a second.
            # Fusion for dynamic shapes saves 10% of the time, but costs 30 MB.
            request = _create_request(model, options | {"SNIPPETS_MODE": "DISABLE"}, graph.shapes)
            return lambda *inputs: tuple(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())
        get_runner = lru_cache(CACHED_SHAPE_COUNT)(partial(_create_static_runner, model, options))
        return lambda array: get_runner(array.shape)(array)


class TorchEngine:
    """Runs the PyTorch definitions of the networks, in fp32."""

    def __init__(self, device: str, threads: int) -> None:
        self._torch = import_torch(f"backend {'cuda' if device == 'cuda' else 'torch'}")
        check_device(self._torch, device)
        self._torch.set_num_threads(threads)
        self.name = f"torch {device} fp32"
        self._device = device

    def load(self, graph: Graph, weights: Weights) -> Runner:
        """Return a function that runs `graph` with `weights` on NumPy arrays."""
        from xfeat_ros.features.networks.loading import build_inference_module

        torch = self._torch
        module: Any = build_inference_module(graph.name, weights, int8=False)
        method = getattr(module.to(self._device, memory_format=torch.channels_last), graph.method)

        def run_graph(*inputs: Array) -> tuple[Array, ...]:
            with torch.inference_mode():
                outputs = method(*(torch.from_numpy(array).to(self._device) for array in inputs))
                return tuple(np.ascontiguousarray(output.cpu().numpy()) for output in outputs)

        return run_graph


def check_device(torch: Any, device: str) -> None:
    """Raise `InputError` if `device` is cuda and no usable GPU exists.

    PyTorch reports a GPU as available even if its build has no kernels for it, so one operation is executed.
    """
    if device != "cuda":
        return
    if not torch.cuda.is_available():
        raise InputError(f"cuda needs a GPU, and PyTorch {torch.__version__} finds none")
    try:
        torch.ones(1, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"PyTorch {torch.__version__} cannot run on this GPU: {str(error).splitlines()[0]}") from None


def _create_static_runner(model: Any, options: dict[str, object], shape: tuple[int, ...]) -> Runner:
    """Return a function that runs `model` on one input of `shape`.

    It uses views of the request's own tensors, since OpenVINO's conversion of arguments takes dozens of Python calls.
    """
    request = _create_request(model, options, (shape,))
    input_array = request.get_input_tensor().data
    output_arrays = tuple(tensor.data for tensor in request.output_tensors)

    def run_request(array: Array) -> tuple[Array, ...]:
        input_array[:] = array
        request.infer(share_outputs=True)
        return output_arrays

    return run_request


def _create_request(model: Any, options: dict[str, object], shapes: tuple[tuple[int, ...], ...]) -> Any:
    """Compile `model` for the input `shapes`, where -1 is a dynamic size, and return an inference request."""
    model = model.clone()
    model.reshape(dict(enumerate(map(list, shapes))))
    return get_openvino_core().compile_model(model, "CPU", options).create_infer_request()
