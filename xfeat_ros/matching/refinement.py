"""Turns pairs of features into matches: neighbours confirm them, and patch alignment makes them precise."""

import numpy as np

from xfeat_ros.features.frame import Extraction
from xfeat_ros.features.image import WorkingImage
from xfeat_ros.features.network import Network
from xfeat_ros.matching.alignment import UNALIGNED, align_patches
from xfeat_ros.matching.cells import locate_in_cells
from xfeat_ros.matching.matches import Matches
from xfeat_ros.matching.nearest import Pairs
from xfeat_ros.matching.neighbours import fit_local_warps
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.images import rescale_points
from xfeat_ros.utils.tiles import select_uniformly
from xfeat_ros.utils.workers import Workers

PATCHES_PER_TASK = 32
TRACK_SCORE_BONUS = 3  # Cells that continue a track are preferred, so that tracks last.


def refine_pairs(
    keyframe: Extraction,
    frame: Extraction,
    pairs: Pairs,
    is_guided: bool,
    limit: int,
    network: Network,
    workers: Workers,
) -> Matches:
    """Return the matches of at most `limit` of `pairs`, selected uniformly. The keyframe's points are not moved."""
    sources, indices, similarities = pairs
    first, second = keyframe.features, frame.features
    fraction = 1.0
    if sources.size > limit:
        fraction = limit / sources.size
        is_tracked = (first.keypoints[:, 0] != first.descriptor_points[:, 0])[sources]
        scores = first.scores[sources] * (1 + TRACK_SCORE_BONUS * is_tracked)
        selected = select_uniformly(first.keypoints.take(sources, 0), scores, limit)
        sources, indices, similarities = sources[selected], indices[selected], similarities[selected]
    points = second.descriptor_points.take(indices, 0)
    if is_dense := first.cells is not None or second.cells is not None:
        offsets, is_confident = locate_in_cells(first, sources, second, indices, network)
        points += offsets

    points = to_patch_pixels(points, frame.image)
    centres = to_patch_pixels(first.descriptor_points.take(sources, 0), keyframe.image)
    kept, warps = fit_local_warps(centres, points, frame.image.smooth_size, is_guided)
    points = points.take(kept, 0)
    anchors = to_patch_pixels(first.keypoints.take(sources[kept], 0), keyframe.image)
    if first.cells:  # A point that continues a track is not at the centre of its cell.
        points += _apply_inverse_warps(warps, anchors - centres.take(kept, 0))

    covariances: Array = np.empty((kept.size, 2, 2), np.float32)
    qualities: Array = np.empty(kept.size, np.uint8)
    images = keyframe.image.smooth, frame.image.smooth
    workers.map_chunks(
        lambda rows: align_patches(
            *images, anchors[rows], warps[rows], points[rows], covariances[rows], qualities[rows]
        ),
        kept.size,
        PATCHES_PER_TASK,
    )
    if is_dense:  # On a bare surface any cell matches its neighbours. Only the MLP or the patch can confirm a match.
        confirmed = np.flatnonzero(is_confident[kept] | (qualities != UNALIGNED))
        kept, points, covariances, qualities = (
            rows.take(confirmed, 0) for rows in (kept, points, covariances, qualities)
        )
    points, covariances = from_patch_pixels(points, covariances, frame.image)
    keyframe_points = first.keypoints.take(sources[kept], 0)
    return Matches(
        sources[kept], indices[kept], keyframe_points, points, covariances, similarities[kept], qualities, fraction
    )


def to_patch_pixels(points: Array, image: WorkingImage) -> Array:
    """Return `points` (N, 2) of the input image in pixels of `image.smooth`. It may be the same array."""
    return points if image.smooth.shape[::-1] == image.size else rescale_points(points, image.size, image.smooth_size)


def from_patch_pixels(points: Array, covariances: Array, image: WorkingImage) -> tuple[Array, Array]:
    """Return `points` (N, 2) and `covariances` (N, 2, 2) of `image.smooth` in pixels of the input image."""
    if image.smooth.shape[::-1] == image.size:
        return points, covariances
    zoom = np.divide(image.size, image.smooth_size, dtype=np.float32)
    return rescale_points(points, image.smooth_size, image.size), covariances * (zoom[:, None] * zoom)


def _apply_inverse_warps(warps: Array, offsets: Array) -> Array:
    (a, b), (c, d) = warps.transpose(1, 2, 0)
    x, y = offsets.T
    mapped: Array = np.stack([d * x - b * y, a * y - c * x], axis=1) / np.maximum(a * d - b * c, 0.1)[:, None]
    return mapped
