"""The small network: XFeat's three outputs from less than a third of its multiply-adds."""

from torch import Tensor, nn

from xfeat_ros.features.networks.corner_head import CornerHead
from xfeat_ros.features.networks.layers import FeatureNetwork, Layer, build_refinement_mlp, fold_block, upsample_map


class Small(FeatureNetwork):
    """A feature pyramid that starts at quarter resolution, skipping the layers that take much of XFeat's time."""

    def __init__(self, width_4: int = 16, width_8: int = 32) -> None:
        """`width_4` and `width_8` are the channel counts at strides 4 and 8."""
        super().__init__()
        self.stem = nn.Sequential(Layer(1, width_4, 6, stride=4))
        self.down_8 = nn.Sequential(Layer(width_4, width_8, stride=2), Layer(width_8, width_8))
        self.down_16 = nn.Sequential(Layer(width_8, 64, stride=2), Layer(64, 64))
        self.down_32 = nn.Sequential(Layer(64, 96, stride=2), Layer(96, 96), Layer(96, 64, 1))
        self.up_16 = nn.Sequential(Layer(64, 64), Layer(64, width_8, 1))
        self.up_8 = nn.Sequential(Layer(width_8, 64))
        self.descriptor_head = nn.Sequential(nn.Conv2d(64, 64, 1))
        self.reliability_head = nn.Sequential(nn.Conv2d(64, 1, 1))
        self.keypoint_head = CornerHead((0.7, 1.1))
        self.fine_matcher = build_refinement_mlp(128, 3)

    def forward(self, image: Tensor, keypoints: bool = True) -> tuple[Tensor, ...]:
        at_8 = self.down_8(self.stem(image))
        at_16 = self.down_16(at_8)
        fused = self.up_8(at_8 + upsample_map(self.up_16(at_16 + upsample_map(self.down_32(at_16), 2)), 2))
        maps = self.descriptor_head(fused), self.reliability_head(fused)
        return (*maps, self.keypoint_head(image)) if keypoints else maps

    def fold(self, int8: bool) -> None:
        """Fold the layers. The stem and the keypoint head are not quantised, since the image has no fixed range."""
        for name, block in list(self.named_children()):
            if isinstance(block, nn.Sequential) and block is not self.fine_matcher:
                setattr(self, name, fold_block(block, int8 and name != "stem"))
