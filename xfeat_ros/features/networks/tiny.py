"""The default network: descriptors in XFeat's space from a fifth of the small network's multiply-adds."""

import torch
from torch import Tensor, nn

from xfeat_ros.features.networks.corner_head import CornerHead, halve_resolution
from xfeat_ros.features.networks.layers import FeatureNetwork, Layer, build_refinement_mlp, fold_block, upsample_map
from xfeat_ros.features.points import DESCRIPTOR_SIZE

FINE_WIDTH = 32
COARSE_WIDTH = 32


class Tiny(FeatureNetwork):
    """A feature pyramid on the half-resolution image, with a fine output map at stride 8 and a coarse one at stride 16.

    The descriptor head is linear in those two maps, so sparse extraction interpolates them at the keypoints first and
    evaluates the head there alone.
    """

    def __init__(self, widths: tuple[int, int, int, int] = (8, 16, 32, 64)) -> None:
        """`widths` are the channel counts at strides 4, 8, 16 and 32."""
        super().__init__()
        width_4, width_8, width_16, width_32 = widths
        self.stem = nn.Sequential(Layer(1, width_4, 4, stride=2))
        self.down_8 = nn.Sequential(Layer(width_4, width_8, stride=2))
        self.down_16 = nn.Sequential(Layer(width_8, width_16, stride=2), Layer(width_16, width_16))
        self.down_32 = nn.Sequential(
            Layer(width_16, width_32, stride=2), Layer(width_32, width_32), Layer(width_32, width_16, 1)
        )
        self.fine_output = nn.Sequential(Layer(width_8, FINE_WIDTH))
        self.coarse_output = nn.Sequential(Layer(width_16, COARSE_WIDTH, 1))
        self.descriptor_head = nn.Sequential(nn.Conv2d(FINE_WIDTH + COARSE_WIDTH, DESCRIPTOR_SIZE, 1))
        self.reliability_head = nn.Sequential(nn.Conv2d(FINE_WIDTH + COARSE_WIDTH, 1, 1))
        self.keypoint_head = CornerHead((1.1,))
        self.fine_matcher = build_refinement_mlp(128, 3)

    def forward(self, image: Tensor, keypoints: bool = True) -> tuple[Tensor, ...]:
        maps = self.apply_heads(*self.compute_pyramid(halve_resolution(image)))
        return (*maps, self.keypoint_head(image)) if keypoints else maps

    def compute_pyramid(self, halved_image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fine map (B, 32, H/8, W/8) and the coarse map (B, 32, H/16, W/16) of images (B, 1, H/2, W/2)."""
        at_8 = self.down_8(self.stem(halved_image))
        at_16 = self.down_16(at_8)
        return self.fine_output(at_8), self.coarse_output(at_16 + upsample_map(self.down_32(at_16), 2))

    def apply_heads(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the descriptors and the reliability logits of every cell."""
        fused = torch.cat([fine, upsample_map(coarse, 2)], 1)
        return self.descriptor_head(fused), self.reliability_head(fused)

    def fold(self, int8: bool) -> None:
        """Fold the layers. The stem is not quantised, since the image has no fixed range.

        Neither are the heads, which `features.pyramid` also evaluates in floats.
        """
        for name, block in list(self.named_children()):
            if isinstance(block, nn.Sequential) and block is not self.fine_matcher:
                setattr(self, name, fold_block(block, int8 and name != "stem" and not name.endswith("_head")))
