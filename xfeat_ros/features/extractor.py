"""Feature extraction under one set of settings."""

from dataclasses import replace

import numpy as np

from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.image import WorkingImage, compute_network_size, scale_network_size
from xfeat_ros.features.mask import combine_masks, read_mask
from xfeat_ros.features.network import Network, compile_network
from xfeat_ros.features.points import DESCRIPTOR_SIZE, Features
from xfeat_ros.features.semi_dense import ONE_SCALE, RECOVERY_SCALES, TWO_SCALES, Scales, describe_cells, extract_cells
from xfeat_ros.features.sparse import describe_keypoints, extract_keypoints
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.workers import Workers

NETWORK_SETTINGS = ("network", "backend", "precision", "threads", "weights_dir")


class Extractor:
    def __init__(self, config: TrackerConfig, previous: "Extractor | None" = None) -> None:
        """The network of the `previous` extractor is reused if its `NETWORK_SETTINGS` are the same."""
        self.config = config
        self.workers = Workers(config.threads)
        self._mask = read_mask(config.mask)
        self._scales: Scales = TWO_SCALES if config.two_scales else ONE_SCALE
        settings = [getattr(config, name) for name in NETWORK_SETTINGS]
        has_same_settings = previous and settings == [getattr(previous.config, name) for name in NETWORK_SETTINGS]
        self.network: Network = previous.network if previous and has_same_settings else compile_network(*settings)

    def warm_up(self, width: int, height: int) -> None:
        """Compile the graphs that images of `width` by `height` need, so that no frame waits for them."""
        pixels = np.zeros((1, 1), np.float32)
        size = compute_network_size(width, height, self.config.max_pixels)
        image = WorkingImage((width, height), pixels, 0.0, 0.0, size, is_blank=True)

        def warm_up_network(network: Network) -> None:
            scales = self._scales if self.config.mode != "sparse" else ()
            if not network.fallback and (self.config.matcher, self.config.recovery) == ("nearest", "semi_dense"):
                scales += RECOVERY_SCALES
            if self.config.mode != "semi_dense":
                network.compute_sparse_maps(network.compute_input(image, size))
            for zoom, _ in scales:
                network_input = network.compute_input(image, scale_network_size(size, zoom))
                # In sparse mode, the cells at full scale are cached with the keypoints. Otherwise they are run alone.
                network.compute_cell_maps(network_input if self.config.mode == "sparse" else network_input.copy())
            if scales:
                network.compute_offsets(*np.zeros((2, 1, DESCRIPTOR_SIZE), np.float32))

        networks = [*filter(None, (self.network.fallback, self.network))]
        self.workers.map_chunks(lambda rows: [*map(warm_up_network, networks[rows])], len(networks), 1)

    def extract(self, image: WorkingImage, mode: str) -> Features:
        """Return the features of `image`. `mode` is sparse or semi_dense."""
        if image.is_blank:
            return Features.create_empty(mode)
        mask = combine_masks(self._mask, image.texture_mask)
        if mode == "semi_dense":
            return extract_cells(self.network, image, self.config.max_cells, self._scales, mask)
        return extract_keypoints(self.network, image, self.config.max_keypoints, mask, self.workers)

    def extract_for_recovery(self, image: WorkingImage) -> Features:
        """Return semi-dense features at `RECOVERY_SCALES`, from the fallback network if there is one."""
        network = self.network.fallback or self.network
        mask = combine_masks(self._mask, image.texture_mask)
        features = extract_cells(network, image, self.config.max_cells, RECOVERY_SCALES, mask)
        return replace(features, is_from_fallback=network is not self.network)

    def describe_with_fallback(self, extraction: Extraction) -> Extraction:
        """Return `extraction` with the fallback network's descriptors at the same points. The result is cached."""
        features = extraction.features
        cache = extraction.fallback_cache
        if self.network.fallback is None or features.is_from_fallback or not len(features):
            return extraction
        if not cache:
            describe = describe_cells if features.cells else describe_keypoints
            cache.append(describe(self.network.fallback, extraction.image, features))
        return Extraction(extraction.image, replace(cache[0], keypoints=features.keypoints, is_from_fallback=True))
