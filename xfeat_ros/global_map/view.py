"""Describes a frame for the map: its keypoints, with rays, depths and descriptors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xfeat_ros.depth.measurements import Depths
from xfeat_ros.estimation.correspondences import build_observation_rows, compensate_rows
from xfeat_ros.features.image import compute_network_size, prepare_image
from xfeat_ros.features.network import Network, compile_network
from xfeat_ros.features.points import DESCRIPTOR_SIZE, Features
from xfeat_ros.features.sparse import describe_keypoints
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.matching.retrieval import compute_global_descriptor
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.tiles import select_uniformly

# Whatever network tracks, this one describes, so that a map does not depend on the tracker's settings or weights.
NETWORK = "small"
DESCRIPTOR_SPACE = "xfeat"  # which that network is trained to reproduce
NO_DESCRIPTORS = np.empty((0, DESCRIPTOR_SIZE), np.float32)
MAX_KEYPOINT_COUNT = 1024
KEYPOINT_SIGMA_PX = 1.2  # of a match without patch alignment, in pixels of the network's input


@dataclass(frozen=True)
class View:
    """An image with N keypoints, best first."""

    camera: Camera  # at the image's size
    pixels: Array  # (N, 2) float32
    descriptors: Array  # (N, 64) float32
    observations: Array  # (N,) of `CORRESPONDENCE`, with rolling-shutter compensation and without reference points
    depths: Depths
    track_ids: Array  # (N,)
    pixel_size: float  # of a pixel of the network's input, in pixels of the image

    @property
    def pixel_rad(self) -> float:
        return self.pixel_size / self.camera.focal_px

    @cached_property
    def global_descriptor(self) -> Array:
        return compute_global_descriptor(self.descriptors)


class ViewExtractor:
    def __init__(self, camera: Camera | None, config: TrackerConfig) -> None:
        self.camera = camera
        self._config = config

    @cached_property
    def _network(self) -> Network:
        config = self._config
        return compile_network(NETWORK, config.backend, config.precision, 1, config.weights_dir)

    def extract_view(self, result: TrackResult, image: Array, angular_velocity: Array) -> View:
        """Return the view of the tracker's keypoints in `image`, with the descriptors of `NETWORK`."""
        keypoints, scores = result.features.keypoints, result.features.scores
        indices = select_uniformly(keypoints, scores, MAX_KEYPOINT_COUNT)
        working_image = prepare_image(image, self._config.max_pixels, self._config.remove_dots)
        features = Features(keypoints[indices], scores[indices], NO_DESCRIPTORS)
        descriptors = describe_keypoints(self._network, working_image, features).descriptors
        return replace(self.select_keypoints(result, indices, angular_velocity), descriptors=descriptors)

    def select_keypoints(self, result: TrackResult, indices: Array, angular_velocity: Array) -> View:
        """Return the view of the keypoints at `indices` (N,), without descriptors."""
        assert self.camera is not None
        camera = self.camera.resize(*result.size)
        pixels = result.features.keypoints[indices]
        pixel_size = camera.width / compute_network_size(*result.size, self._config.max_pixels)[0]
        covariances = np.tile((np.eye(2) * (KEYPOINT_SIGMA_PX * pixel_size) ** 2).astype("f4"), (len(pixels), 1, 1))
        observations = build_observation_rows(camera.lens, pixels, covariances, pixel_size / camera.focal_px)
        if result.calibration:
            observations = compensate_rows(observations, result.calibration.readout_s * angular_velocity)
        depths = Depths.create_unknown(len(pixels)) if result.depths is None else result.depths[indices]
        return View(camera, pixels, NO_DESCRIPTORS, observations, depths, result.track_ids[indices], pixel_size)
