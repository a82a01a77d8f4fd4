"""The source images of a training run: procedural or recorded. Some are held out for scoring."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import Any

import cv2
import numpy as np

from xfeat_ros.features.image import prepare_image
from xfeat_ros.training.procedural import draw_procedural_image
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

HELD_OUT_IMAGE_COUNT = 24
HELD_OUT_SEED = 2**32  # outside the range of `TrainingConfig.seed`
# Drawing an image costs a third of a step, so each is used for this many pairs, interleaved with other images' pairs.
PAIRS_PER_IMAGE = 8
INTERLEAVED_IMAGE_COUNT = 127

MAX_FRAMES = 1000  # of all inputs together; longer inputs are subsampled uniformly
MAX_PIXELS = 640 * 480  # as the tracker's network sees them by default
MIN_ALIGNED_CORRELATION = 0.85
HELD_OUT_FRACTION = 0.1  # of each input, from its end, since neighbouring frames are nearly the same


@dataclass(frozen=True)
class ImageDataset:
    """Grey uint8 source images: (H, W), or (H, W, 2) for two aligned frames."""

    get_source_image: Callable[[int], Array]  # takes a pair index
    held_out: Sequence[Array]
    name: str  # identifies the content, for checkpoints and the manifest


def create_procedural_dataset(seed: int) -> ImageDataset:
    """Return a dataset of images that are drawn on demand from `seed`. The held-out images do not depend on it."""
    draw_cached = lru_cache(2 * INTERLEAVED_IMAGE_COUNT)(partial(draw_procedural_image, seed))
    held_out = [draw_procedural_image(HELD_OUT_SEED, index) for index in range(HELD_OUT_IMAGE_COUNT)]
    return ImageDataset(
        lambda pair_index: draw_cached(pair_index // PAIRS_PER_IMAGE + pair_index % INTERLEAVED_IMAGE_COUNT),
        held_out,
        "procedural",
    )


def create_recorded_dataset(inputs: Sequence[Iterable[Array]], seed: int) -> ImageDataset:
    """Return a dataset of the non-blank images of `inputs`, in any format that the tracker accepts."""
    training: list[Array] = []
    held_out: list[Array] = []
    for images in inputs:
        source_images = _sample_source_images(images, max(2, MAX_FRAMES // len(inputs)))
        training_count = len(source_images) - max(not held_out, round(HELD_OUT_FRACTION * len(source_images)))
        training += source_images[:training_count]
        held_out += source_images[training_count:]
    if not training:
        raise InputError("training needs at least two images that are not blank: one to train on and one to score on")
    digest = hashlib.sha256()
    for source_image in training:
        digest.update(source_image.data)
    return ImageDataset(
        lambda pair_index: training[np.random.default_rng([seed, pair_index, 4]).integers(len(training))],
        [held_out[index * len(held_out) // HELD_OUT_IMAGE_COUNT] for index in range(HELD_OUT_IMAGE_COUNT)],
        f"{len(training)} frames ({digest.hexdigest()[:12]})",
    )


def _sample_source_images(images: Iterable[Array], max_count: int) -> list[Array]:
    """Return at most `max_count` uniformly spaced source images from `images`, a stream of unknown length."""
    source_images: list[Array] = []
    stride = 1
    for index, (image, next_image) in enumerate(pairwise(chain(images, [None]))):
        if index % stride == 0 and (source_image := _prepare_source_image(image, next_image)) is not None:
            source_images.append(source_image)
        if len(source_images) > max_count:
            source_images = source_images[::2]
            stride = 2 * stride
    return source_images


def _prepare_source_image(image: Any, next_image: Array | None) -> Array | None:
    """Return `image` as grey uint8, or None if it is blank.

    If `next_image` shows the same scene, it is aligned and added as a second channel. Two views of one frame would
    share its noise, and the network would learn to match that.
    """
    if (working_image := prepare_image(image, MAX_PIXELS)).is_blank:
        return None
    values = working_image.compute_network_input(working_image.network_size)
    offset = values.min()
    gain = 255 / np.ptp(values)
    first: Array = np.rint(gain * (values - offset)).astype(np.uint8)
    if next_image is None or next_image.shape != image.shape:
        return first
    next_values = prepare_image(next_image, MAX_PIXELS).compute_network_input(working_image.network_size)
    second = np.rint(gain * (next_values - offset)).clip(0, 255).astype(np.uint8)
    aligned = _align_image(second, first)
    correlation = cv2.matchTemplate(_apply_band_pass(first), _apply_band_pass(aligned), cv2.TM_CCOEFF_NORMED).item()
    return np.dstack([first, aligned]) if correlation > MIN_ALIGNED_CORRELATION else first


def _align_image(image: Array, target: Array) -> Array:
    """Return `image` warped onto `target` by dense optical flow. Pixels that map outside `image` come from `target`."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(target, image, None)  # type: ignore[call-overload]
    sources = flow + np.indices(target.shape, np.float32)[::-1].transpose(1, 2, 0)
    return cv2.remap(image, sources, None, cv2.INTER_CUBIC, target.copy(), cv2.BORDER_TRANSPARENT)


def _apply_band_pass(image: Array) -> Array:
    """Return the difference of Gaussians of `image` at about the scale of a cell.

    Sensor noise is finer, and optical flow can fit coarser structure to any image.
    """
    values = image.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), 4) - cv2.GaussianBlur(values, (0, 0), 8)
