"""A trained feature network as the two modules that the inference engines run."""

from typing import cast

import torch
from torch import Tensor, nn

from xfeat_ros.features.networks.layers import FeatureNetwork, FoldedConv, fold_normalisation
from xfeat_ros.features.networks.tiny import Tiny

REFINER_SHARPNESS = 3.0  # The XFeat authors' inverse softmax temperature.


class Extractor(nn.Module):
    """Maps a standardised grey image (1, 1, H, W) to the arrays of `CellMaps`. The network is folded in place."""

    def __init__(self, network: FeatureNetwork, int8: bool) -> None:
        super().__init__()
        network.fold(int8)
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        descriptors, reliability, keypoints = self.network(image)
        return *_to_cell_maps(descriptors, reliability), keypoints[0, 0]

    def compute_cells(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the descriptors and the reliability of `CellMaps`. Semi-dense matching needs no keypoint map."""
        return _to_cell_maps(*self.network(image, keypoints=False))


class PyramidExtractor(nn.Module):
    """Maps a standardised, halved image (1, 1, H/2, W/2) to the two feature maps of `PyramidMaps`."""

    def __init__(self, network: Tiny, int8: bool) -> None:
        super().__init__()
        network.fold(int8)
        self.network = network

    def forward(self, halved_image: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(_move_channels_last, self.network.compute_pyramid(halved_image)))


class Refiner(nn.Module):
    """XFeat*'s MLP. Maps pairs of cells' descriptors (M, 128) to (M, 3): x, y and the weight of the likeliest bin.

    x and y are means over 8x8 bins, from 0 to 7, of the position of the second cell's point within the first cell.
    """

    def __init__(self, network: FeatureNetwork, int8: bool) -> None:
        super().__init__()
        *hidden, last = cast(list[nn.Linear], network.fine_matcher)
        convolutions = [
            FoldedConv(*fold_normalisation(linear.weight[:, :, None, None], linear.bias, normalisation), int8=int8)
            for linear, normalisation in zip(hidden[::3], hidden[1::3], strict=True)
        ]
        convolutions[0].signed_input = True
        output = FoldedConv(last.weight[:, :, None, None], last.bias, relu=False, int8=int8)
        self.layers = nn.Sequential(*convolutions, output)
        self.register_buffer("bins", torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).flip(1))

    def forward(self, pairs: Tensor) -> tuple[Tensor]:
        logits = self.layers(pairs.reshape(1, -1, 16, pairs.shape[1]).permute(0, 3, 1, 2))
        weights = (REFINER_SHARPNESS * logits.permute(0, 2, 3, 1).flatten(0, 2)).softmax(1)
        return (torch.cat([weights @ self.get_buffer("bins"), weights.amax(1, keepdim=True)], 1),)


def _to_cell_maps(descriptors: Tensor, reliability: Tensor) -> tuple[Tensor, Tensor]:
    """Return the descriptors (h, w, 64) and the reliability (h, w), from a batch of one with reliability logits."""
    return _move_channels_last(descriptors), reliability.sigmoid()[0, 0]


def _move_channels_last(feature_map: Tensor) -> Tensor:
    """Return (h, w, C) from (1, C, h, w)."""
    return feature_map.permute(0, 2, 3, 1)[0]
