"""Loads networks as OpenVINO models. Native weights files contain them; a PyTorch checkpoint's are cached."""

import logging
import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from xfeat_ros.features.imports import import_openvino, import_torch
from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.features.weights_file import Weights
from xfeat_ros.utils.cache import compute_short_hash, get_cache_directory, read_cache_entry, write_cache_entry
from xfeat_ros.utils.errors import InputError, XFeatError

PAIRS_PER_CALL = 320  # A fixed batch size, so that nothing is compiled during tracking.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Graph:
    """A method of one of the modules that `networks.loading.build_inference_module` builds."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # of its inputs; -1 for any size
    is_compiled_per_shape: bool = True  # It gets few distinct input shapes, so compiling for each is worthwhile.
    method: str = "forward"
    output_indices: tuple[int, ...] = ()  # of the outputs of `forward` that `method` returns
    reserved_thread_count: int = 0  # of the `threads` setting, for the kernels that run beside the graph


EXTRACTOR = Graph("extractor", ((1, 1, -1, -1),))
CELL_EXTRACTOR = replace(EXTRACTOR, method="compute_cells", output_indices=(0, 1))
# Its layers are so short that OpenVINO's threads spend much of their time spinning between them.
PYRAMID_EXTRACTOR = replace(EXTRACTOR, output_indices=(-2, -1), reserved_thread_count=1)
REFINER = Graph("refiner", ((PAIRS_PER_CALL, 2 * DESCRIPTOR_SIZE),))
LIGHTERGLUE_MATCHER = Graph("lighterglue", 2 * ((-1, 2), (-1, DESCRIPTOR_SIZE)), is_compiled_per_shape=False)


@cache
def get_openvino_core() -> Any:
    return import_openvino().Core()


def load_openvino_model(graph: Graph, weights: Weights, int8: bool) -> Any:
    """Return the OpenVINO model of `graph`, read from `weights` if they contain it, otherwise converted."""
    embedded = weights.openvino_graphs.get(_format_graph_name(graph, int8))
    serialised = embedded or _convert_through_cache(graph, weights, int8)
    try:
        return _deserialise_model(serialised)
    except RuntimeError:
        version = import_openvino().__version__
        raise InputError(
            f"OpenVINO {version} cannot read {weights.origin}. Upgrade it, or set backend to torch"
        ) from None


def convert_graphs(weights: Weights) -> dict[str, bytes]:
    """Return the serialised OpenVINO graphs, by name, that let a weights file run without PyTorch."""
    return {
        _format_graph_name(graph, int8): _convert_graph(graph, weights, int8)
        for graph in (EXTRACTOR, REFINER)
        for int8 in (False, True)
    }


def _format_graph_name(graph: Graph, int8: bool) -> str:
    return f"{graph.name}-{'int8' if int8 else 'fp32'}"


def _deserialise_model(serialised: bytes) -> Any:
    xml, _, constants = serialised.partition(b"\0")
    return get_openvino_core().read_model(xml, constants)


def _convert_through_cache(graph: Graph, weights: Weights, int8: bool) -> bytes:
    """Return the result of `_convert_graph`, from the disk cache if it has a valid entry."""
    sources = [path.read_text() for path in sorted(Path(__file__).with_name("networks").glob("*.py"))]
    cache_key = (
        f"{sources} {_format_graph_name(graph, int8)} {graph.shapes} {weights.digest} {import_openvino().__version__}"
    )
    paths = [get_cache_directory() / f"{graph.name}-{compute_short_hash(cache_key)}.openvino"]
    if (serialised := read_cache_entry(paths, cache_key)) is None:
        log.info("Converting the %s of %s for OpenVINO, once", graph.name, weights.origin)
        write_cache_entry(paths, cache_key, serialised := _convert_graph(graph, weights, int8))
    return serialised


def _convert_graph(graph: Graph, weights: Weights, int8: bool) -> bytes:
    """Convert `graph` with PyTorch, and return OpenVINO's XML, a zero byte and the binary constants, concatenated."""
    openvino = import_openvino()
    torch = import_torch(f"Reading {weights.origin}")
    from xfeat_ros.features.networks.loading import build_inference_module

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Tracing warns of each size that it treats as a constant.
        model = openvino.convert_model(
            build_inference_module(graph.name, weights, int8),
            example_input=tuple(torch.zeros([64 if size < 0 else size for size in shape]) for shape in graph.shapes),
            input=[openvino.PartialShape(list(shape)) for shape in graph.shapes],
        )
    try:
        with tempfile.TemporaryDirectory() as directory:
            openvino.save_model(model, Path(directory, "model.xml"), compress_to_fp16=False)
            serialised = Path(directory, "model.xml").read_bytes() + b"\0" + Path(directory, "model.bin").read_bytes()
        _deserialise_model(serialised)  # OpenVINO does not report every failed write.
    except (OSError, RuntimeError):
        raise XFeatError(
            f"Cannot convert {weights.origin} for OpenVINO: the temporary directory is full or read-only. "
            "Free 20 MB there, or set TMPDIR to another directory."
        ) from None
    return serialised
