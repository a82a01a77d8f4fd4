"""Builds training batches. A batch depends only on the seed and the step, so resuming does not change a run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from xfeat_ros.features.networks.corner_head import compute_corner_probabilities, create_gradient_filters
from xfeat_ros.features.networks.layers import FeatureNetwork
from xfeat_ros.training.augmentation import ViewPair, create_view_pair, degrade_views
from xfeat_ros.utils.arrays import Array

PAIRS_PER_BATCH = 3
# The teacher costs more than the student, so each step labels one new pair. The pair is reused at this interval, with
# new degradations, until it has been at every index of a batch.
REUSE_STEPS = 64
LABEL_SIGMA = 0.85  # of the gradient filters whose corners are the labels
SAMPLED_CELL_COUNT = 384  # of each second view, for the losses on correspondences


@dataclass(frozen=True)
class Batch:
    """B pairs of views, of h by w cells. All the first views come before the second ones."""

    images: Tensor  # (2B, 1, 8h, 8w) degraded
    first_from_second: Tensor  # (B, 3, 3) homographies in pixels
    cells: Tensor  # (SAMPLED_CELL_COUNT,) flat indices
    # Labels, from the views before they were degraded.
    descriptors: Tensor  # (2B, 64, h, w)
    reliability: Tensor  # (2B, 1, h, w)
    keypoints: Tensor  # (2B, 1, H, W) probabilities, at the resolution of the student's


class BatchSampler:
    """Maps a step index to its `Batch`."""

    def __init__(
        self,
        get_source_image: Callable[[int], Array],
        teacher: FeatureNetwork,
        uses_corners: bool,
        seed: int,
        device: str,
    ) -> None:
        """`get_source_image` takes a pair index. Keypoint labels are corners if `uses_corners`, else the teacher's."""
        self._uses_corners = uses_corners
        self._get_source_image = get_source_image
        self._teacher = teacher
        self._seed = seed
        self._device = device
        self._get_labelled_pair = lru_cache(PAIRS_PER_BATCH * (REUSE_STEPS + 1))(self._create_labelled_pair)

    def __call__(self, step: int) -> Batch:
        random = np.random.default_rng([self._seed, step, 2])
        pairs, labels = zip(
            *(self._get_labelled_pair(step + REUSE_STEPS * slot) for slot in range(PAIRS_PER_BATCH)), strict=True
        )
        images = torch.from_numpy(np.stack([degrade_views(pair.views, random) for pair in pairs])[:, :, None])
        descriptors, reliability, keypoints = (
            self._flatten_pairs(torch.stack(maps)) for maps in zip(*labels, strict=True)
        )
        return Batch(
            self._flatten_pairs(images),
            torch.from_numpy(np.array([pair.first_from_second for pair in pairs], np.float32)).to(self._device),
            torch.from_numpy(random.permutation(reliability[0].numel())[:SAMPLED_CELL_COUNT]).to(self._device),
            descriptors,
            reliability,
            keypoints,
        )

    @torch.no_grad()
    def _create_labelled_pair(self, pair_index: int) -> tuple[ViewPair, tuple[Tensor, ...]]:
        """Return the views of `pair_index`, and their labels (descriptors, reliability, keypoints) as float16."""
        pair = create_view_pair(self._get_source_image(pair_index), np.random.default_rng([self._seed, pair_index, 3]))
        views = self._flatten_pairs(torch.from_numpy(pair.teacher_views[None, :, None]))
        if self._uses_corners:
            descriptors, reliability = self._teacher(views, keypoints=False)
            keypoints = compute_corner_probabilities(views, create_gradient_filters(LABEL_SIGMA)[None].to(views))
        else:
            descriptors, reliability, keypoints = self._teacher(views)
        return pair, (descriptors.half(), reliability.sigmoid().half(), keypoints.half())

    def _flatten_pairs(self, pairs: Tensor) -> Tensor:
        """Reshape `pairs` (B, 2, C, H, W) to (2B, C, H, W) on the device, channels last for faster convolutions."""
        maps = pairs.transpose(0, 1).flatten(0, 1)
        return maps.to(self._device, torch.float32, copy=True, memory_format=torch.channels_last)
