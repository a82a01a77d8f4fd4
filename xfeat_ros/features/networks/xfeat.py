"""The XFeat network (Potje et al., CVPR 2024). Its attribute names are those of the authors' checkpoints."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xfeat_ros.features.networks.layers import (
    FeatureNetwork,
    FoldedConv,
    Layer,
    build_refinement_mlp,
    fold_block,
    upsample_map,
)


class XFeat(FeatureNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.skip1: nn.Module = nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(1, 24, 1))
        self.block1 = nn.Sequential(Layer(1, 4), Layer(4, 8, stride=2), Layer(8, 8), Layer(8, 24, stride=2))
        self.block2 = nn.Sequential(Layer(24, 24), Layer(24, 24))
        self.block3 = nn.Sequential(Layer(24, 64, stride=2), Layer(64, 64), Layer(64, 64, 1))
        self.block4 = nn.Sequential(Layer(64, 64, stride=2), Layer(64, 64), Layer(64, 64))
        self.block5 = nn.Sequential(Layer(64, 128, stride=2), Layer(128, 128), Layer(128, 128), Layer(128, 64, 1))
        self.block_fusion = nn.Sequential(Layer(64, 64), Layer(64, 64), nn.Conv2d(64, 64, 1))
        self.heatmap_head = nn.Sequential(Layer(64, 64, 1), Layer(64, 64, 1), nn.Conv2d(64, 1, 1))
        self.unshuffle: nn.Module = nn.PixelUnshuffle(8)
        self.keypoint_head = nn.Sequential(*(Layer(64, 64, 1) for _ in range(3)), nn.Conv2d(64, 65, 1))
        self.fine_matcher = build_refinement_mlp(512, 4)

    def forward(self, image: Tensor, keypoints: bool = True) -> tuple[Tensor, ...]:
        at_8 = self.block3(self.block2(self.block1(image) + self.skip1(image)))
        at_16 = self.block4(at_8)
        descriptors = self.block_fusion(at_8 + upsample_map(at_16, 2) + upsample_map(self.block5(at_16), 4))
        maps = descriptors, self.heatmap_head(descriptors)
        if not keypoints:
            return maps
        # Each cell's keypoint is one of its 64 pixels, or absent.
        probabilities = self.keypoint_head(self.unshuffle(image)).permute(0, 2, 3, 1).softmax(-1)
        return *maps, probabilities[..., :64].unflatten(3, (8, 8)).transpose(2, 3).reshape_as(image)

    def fold(self, int8: bool) -> None:
        """Fold the layers. The first one and the keypoint head are not quantised, so the keypoint map is fp32."""
        first, *others = cast(list[FoldedConv], fold_block(self.block1, int8))
        self.block1 = nn.Sequential(_PackedConv(first), *others)
        # A 4x4 average followed by a 1x1 convolution is a 4x4 convolution of stride 4.
        skip = cast(list[nn.Conv2d], self.skip1)[1]
        self.skip1 = FoldedConv(skip.weight.expand(-1, -1, 4, 4) / 16, cast(Tensor, skip.bias), 4, relu=False)
        for name in ("block2", "block3", "block4", "block5", "block_fusion", "heatmap_head"):
            setattr(self, name, fold_block(getattr(self, name), int8, signed_input=name in ("block2", "heatmap_head")))
        # A 1x1 convolution over the 64 pixels of each cell is an 8x8 convolution of stride 8.
        first, *others = cast(list[FoldedConv], fold_block(self.keypoint_head, int8=False))
        self.unshuffle = nn.Identity()
        self.keypoint_head = nn.Sequential(FoldedConv(first.weight.reshape(-1, 1, 8, 8), first.bias, 8), *others)


class _PackedConv(nn.Module):
    """An equivalent of a 3x3 `FoldedConv` with four output channels, which alone would leave most SIMD lanes empty.

    It computes two adjacent pixels as eight channels. In channels-last memory, unpacking them is free.
    """

    def __init__(self, convolution: FoldedConv) -> None:
        super().__init__()
        phases = [functional.pad(convolution.weight, padding) for padding in ((0, 1), (1, 0))]
        self.register_buffer("weight", torch.cat(phases))
        self.register_buffer("bias", convolution.bias.repeat(2))

    def forward(self, image: Tensor) -> Tensor:
        packed = functional.conv2d(image, self.get_buffer("weight"), self.get_buffer("bias"), stride=(1, 2), padding=1)
        return packed.relu().permute(0, 2, 3, 1).reshape(-1, image.shape[2], image.shape[3], 4).permute(0, 3, 1, 2)
