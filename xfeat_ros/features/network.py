"""A feature network, ready to run on the inference engine that the settings select."""

import logging
import platform
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.util import find_spec

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from xfeat_ros.features import corners
from xfeat_ros.features.conversion import (
    CELL_EXTRACTOR,
    EXTRACTOR,
    LIGHTERGLUE_MATCHER,
    PAIRS_PER_CALL,
    PYRAMID_EXTRACTOR,
    REFINER,
)
from xfeat_ros.features.engines import OpenVinoEngine, Runner, TorchEngine
from xfeat_ros.features.image import Size, WorkingImage
from xfeat_ros.features.points import DESCRIPTOR_SIZE
from xfeat_ros.features.pyramid import FINE_STRIDE_PX, PyramidHeads, PyramidMaps
from xfeat_ros.features.sampling import sample_descriptors
from xfeat_ros.features.weights import LIGHTERGLUE, load_authors_weights, load_weights
from xfeat_ros.features.weights_file import Weights
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

FALLBACK_NETWORK = "small"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CellMaps:
    """A network's outputs for an image of (8h, 8w) pixels, valid until its next call."""

    descriptors: Array  # (h, w, 64) not normalised
    reliability: Array  # (h, w)
    probabilities: Array | None = None  # (8h, 8w) of a keypoint, from XFeat's keypoint head

    def sample_descriptors(self, points: Array) -> Array:
        """Return the unit descriptors (N, 64) at `points` (N, 2), in pixels of the network's input."""
        return sample_descriptors(self.descriptors, points)

    def compute_cell_descriptors(self, centres: Array) -> Array:
        """Return the descriptors (N, 64), not normalised, of the cells with `centres` (N, 2)."""
        columns, rows = (centres // FINE_STRIDE_PX).astype(int).T
        descriptors: Array = self.descriptors[rows, columns]
        return descriptors


class Network:
    """A feature network and its refinement MLP, ready to run."""

    def __init__(self, engine: OpenVinoEngine | TorchEngine, weights: Weights, weights_dir: str = "") -> None:
        self.engine_name = engine.name
        self._engine = engine
        self._weights_dir = weights_dir
        is_tiny = weights.architecture == "tiny"
        self._input_stride_px = corners.STRIDE_PX if is_tiny else 1
        self._pyramid_heads = PyramidHeads(weights.state) if is_tiny else None
        # The corner head of tiny and small is a kernel outside the graph: see `corners`. XFeat has no such filters.
        filters = weights.state.get("keypoint_head.filters")
        self.corner_filters = None if filters is None else corners.compute_odd_filters(filters)
        self._run_cells = engine.load(PYRAMID_EXTRACTOR if is_tiny else CELL_EXTRACTOR, weights)
        self._run_refiner = engine.load(REFINER, weights)
        if self.corner_filters is None:
            self._run_sparse = engine.load(EXTRACTOR, weights)
        self._latest_cells: tuple[Array, CellMaps | PyramidMaps] | None = None
        self._compute_input = lru_cache(1)(WorkingImage.compute_network_input)
        # The network that describes the frames which this one matches poorly, if there is a stronger built-in one.
        self.fallback = Network(engine, load_weights(FALLBACK_NETWORK)) if is_tiny else None

    @cached_property
    def lighterglue(self) -> Runner:
        """LighterGlue, on the same engine."""
        return self._engine.load(LIGHTERGLUE_MATCHER, load_authors_weights(LIGHTERGLUE, self._weights_dir))

    def compute_input(self, image: WorkingImage, size: Size) -> Array:
        """Return the array that the other methods take for `image` at `size`. The latest one is cached."""
        return self._compute_input(image, size, self._input_stride_px)

    def compute_sparse_maps(self, network_input: Array) -> CellMaps | PyramidMaps:
        """Return the maps from which keypoints are scored and described."""
        if self.corner_filters is None:
            self._latest_cells = network_input, CellMaps(*self._run_sparse(network_input[None, None]))
        return self.compute_cell_maps(network_input)

    def compute_cell_maps(self, network_input: Array) -> CellMaps | PyramidMaps:
        """Return the maps from which cells are scored and described. Those of the latest input are cached."""
        if not self._latest_cells or self._latest_cells[0] is not network_input:
            first, second = self._run_cells(network_input[None, None])
            maps = PyramidMaps(first, second, self._pyramid_heads) if self._pyramid_heads else CellMaps(first, second)
            self._latest_cells = network_input, maps
        return self._latest_cells[1]

    def compute_corner_probabilities(self, network_input: Array) -> Array:
        """Return the corner head's map (4h, 4w). It may be computed while another thread runs the network."""
        assert self.corner_filters is not None
        scale = self._input_stride_px / corners.STRIDE_PX
        if scale < 1:
            network_input = cv2.resize(network_input, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        return corners.compute_corner_probabilities(network_input, self.corner_filters)

    def compute_offsets(self, first: Array, second: Array) -> Array:
        """Return `Refiner`'s outputs (M, 3) for pairs of descriptors (M, 64) that are not normalised."""
        batches = np.zeros((-(-len(first) // PAIRS_PER_CALL), PAIRS_PER_CALL, 2, DESCRIPTOR_SIZE), np.float32)
        pairs = batches.reshape(-1, 2, DESCRIPTOR_SIZE)[: len(first)]
        pairs[:, 0], pairs[:, 1] = first, second
        outputs = [self._run_refiner(batch.reshape(PAIRS_PER_CALL, -1))[0].copy() for batch in batches]
        return np.concatenate([np.empty((0, 3), np.float32), *outputs])[: len(first)]


def compile_network(network: str, backend: str, precision: str, threads: int, weights_dir: str) -> Network:
    """Return the network for these `TrackerConfig` settings, and limit BLAS and OpenCV to one thread."""
    weights = load_weights(network, weights_dir)
    if backend == "auto":
        backend = "openvino" if find_spec("openvino") or not find_spec("torch") else "torch"
    engine: OpenVinoEngine | TorchEngine
    if backend == "openvino":
        # Integer kernels have been measured on x86 only.
        automatic_precision = "int8" if platform.machine() in ("x86_64", "AMD64") else "fp32"
        engine = OpenVinoEngine(precision.replace("auto", automatic_precision), threads)
    elif precision not in ("auto", "fp32"):
        raise InputError(f"precision {precision} needs the openvino back end, not {backend}")
    else:
        engine = TorchEngine("cuda" if backend == "cuda" else "cpu", threads)
    compiled_network = Network(engine, weights, weights_dir)
    # The work of BLAS and OpenCV is too small to parallelise, and their idle threads would spin against the network's.
    threadpool_limits(1, user_api="blas")
    cv2.setNumThreads(1)
    log.info("Back end: %s, %d thread(s). Network: %s", compiled_network.engine_name, threads, network)
    return compiled_network
