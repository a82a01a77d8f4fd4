"""The losses of the XFeat paper, and the distillation losses against the teacher."""

import torch
from torch import Tensor
from torch.nn import functional

from xfeat_ros.features.networks.corner_head import CornerHead
from xfeat_ros.features.networks.layers import FeatureNetwork
from xfeat_ros.features.semi_dense import CELL_PX
from xfeat_ros.matching.cells import PX_PER_BIN, ZERO_BINS
from xfeat_ros.training.augmentation import VIEW_SIZE
from xfeat_ros.training.batches import Batch

LOSS_WEIGHTS = {
    "descriptor direction": 3.0,
    "descriptor value": 1.0,
    "teacher's reliability": 1.5,
    "keypoints": 0.4,
    "dual softmax": 0.5,
    "reliability": 0.7,
    "offsets": 0.15,
}
# The tiny network has too little capacity to stay in XFeat's space unless the teacher's descriptors weigh more.
TINY_LOSS_WEIGHTS = LOSS_WEIGHTS | {"descriptor direction": 6.0, "descriptor value": 2.0}
INVERSE_TEMPERATURE = 20.0
# A cell's weight is the teacher's reliability plus this, since a textureless cell carries little information.
MIN_CELL_WEIGHT = 0.1
MARGIN_PX = 4  # Nearer than this to the other view's edge, a point has no correspondence.


def compute_losses(network: FeatureNetwork, batch: Batch) -> dict[str, Tensor]:
    """Return the unweighted scalar losses of `network` on `batch`, with the keys of `LOSS_WEIGHTS`."""
    if isinstance(network.keypoint_head, CornerHead):  # It is costly and has few parameters, so it gets one view.
        descriptors, reliability = network(batch.images, keypoints=False)
        keypoints = network.keypoint_head(batch.images[:1])
    else:
        descriptors, reliability, keypoints = network(batch.images)
    # From here on the channel axis is last, as in the memory layout.
    descriptors = descriptors.permute(0, 2, 3, 1)
    teacher_descriptors = batch.descriptors.permute(0, 2, 3, 1)
    weights = MIN_CELL_WEIGHT + batch.reliability[:, 0]
    unit_descriptors = _normalise_vectors(descriptors)
    return {
        "descriptor direction": _compute_weighted_mean(
            1 - (unit_descriptors * _normalise_vectors(teacher_descriptors)).sum(-1), weights
        ),
        "descriptor value": _compute_weighted_mean((descriptors - teacher_descriptors).square().mean(-1), weights)
        / teacher_descriptors.square().mean(),
        "teacher's reliability": functional.binary_cross_entropy_with_logits(reliability, batch.reliability),
        "keypoints": _compute_keypoint_loss(keypoints, batch.keypoints[: len(keypoints)]),
    } | _compute_correspondence_losses(network, batch, descriptors, unit_descriptors, reliability, weights)


def _compute_correspondence_losses(
    network: FeatureNetwork,
    batch: Batch,
    descriptors: Tensor,
    unit_descriptors: Tensor,
    reliability: Tensor,
    weights: Tensor,
) -> dict[str, Tensor]:
    """Return the dual-softmax, reliability and offset losses.

    The correspondences are the centres of `batch.cells` in the second views and their projections in the first views.
    """
    pair_count = len(batch.first_from_second)
    rows, columns = weights.shape[1:]

    def select_second_cells(maps: Tensor) -> Tensor:
        return maps[pair_count:].flatten(1, 2).index_select(1, batch.cells)

    points = _transform_points(
        CELL_PX * _to_grid_coordinates(batch.cells, columns) + (CELL_PX - 1) / 2, batch.first_from_second
    )
    sampled, is_visible = _sample_maps(unit_descriptors[:pair_count].permute(0, 3, 1, 2), points)
    weights = is_visible * select_second_cells(weights)
    points = points.transpose(1, 2)

    scores = INVERSE_TEMPERATURE * select_second_cells(unit_descriptors) @ functional.normalize(sampled, dim=1)
    log_confidence = 2 * scores.diagonal(dim1=1, dim2=2) - scores.logsumexp(1) - scores.logsumexp(2)
    confidence = (log_confidence.detach() / 2).exp()
    reliability_losses = functional.binary_cross_entropy_with_logits(
        select_second_cells(reliability[:, 0]), confidence, reduction="none"
    )

    cells = torch.div(points + 0.5, CELL_PX, rounding_mode="floor")
    indices = (cells[..., 1] * columns + cells[..., 0]).long().clamp(0, rows * columns - 1)
    first_descriptors = descriptors[:pair_count].flatten(1, 2).take_along_dim(indices[..., None], 1)
    bin_logits = network.fine_matcher(
        torch.cat([first_descriptors, select_second_cells(descriptors)], -1).flatten(0, 1)
    )
    bins = _compute_bin_targets((points - CELL_PX * cells - (CELL_PX - 1) / 2).flatten(0, 1))
    offset_losses = functional.cross_entropy(bin_logits, bins, reduction="none")
    return {
        "dual softmax": _compute_weighted_mean(-log_confidence / 2, weights),
        "reliability": _compute_weighted_mean(reliability_losses, is_visible),
        "offsets": _compute_weighted_mean(offset_losses, (weights * confidence).flatten()),
    }


def _compute_keypoint_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy of `probabilities` and `labels`, summed within cells and averaged over them."""
    cell_size = CELL_PX * labels.shape[3] // VIEW_SIZE[0]
    return functional.binary_cross_entropy(probabilities.clamp(1e-6, 1 - 1e-6), labels) * cell_size**2


def _compute_bin_targets(offsets_px: Tensor) -> Tensor:
    """Return the MLP's targets (M, 64) for `offsets_px` (M, 2) from a cell's centre: bilinear weights of four bins."""
    bin_coordinates = (offsets_px / PX_PER_BIN + offsets_px.new_tensor(ZERO_BINS)).clamp(0, 7)
    x, y = (
        (1 - (bin_coordinates[..., None] - torch.arange(8, device=bin_coordinates.device)).abs()).clamp(min=0).unbind(1)
    )
    return (y[:, :, None] * x[:, None]).flatten(1)


def _to_grid_coordinates(indices: Tensor, column_count: int) -> Tensor:
    """Return x and y (2, N) of flat `indices` (N,) into a grid with `column_count` columns."""
    return torch.stack([indices % column_count, indices // column_count]).float()


def _transform_points(points: Tensor, homographies: Tensor) -> Tensor:
    """Return `points` (2, N) transformed by each of `homographies` (B, 3, 3), as (B, 2, N)."""
    homogeneous = homographies[:, :, :2] @ points + homographies[:, :, 2:]
    return homogeneous[:, :2] / homogeneous[:, 2:]


def _sample_maps(maps: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return bilinear samples (B, C, N) of `maps` (B, C, h, w) at `points` (B, 2, N), which are in pixels of a view.

    Also return a mask (B, N) of the points that are more than `MARGIN_PX` inside the view.
    """
    size = points.new_tensor(VIEW_SIZE)[:, None]
    grid = (points + 0.5) * (2 / size) - 1
    is_inside = grid.abs() < 1 - 2 * MARGIN_PX / size
    values = functional.grid_sample(maps, grid.transpose(1, 2)[:, None], align_corners=False)
    return values[:, :, 0], is_inside[:, 0] & is_inside[:, 1]


def _normalise_vectors(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * (lengths + 1e-6).reciprocal()


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1e-6)
