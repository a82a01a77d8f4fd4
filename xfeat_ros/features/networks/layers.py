"""The layers of the feature networks, and their folded forms for inference."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xfeat_ros.features.points import DESCRIPTOR_SIZE

# Batch normalisation gave every layer unit variance in training, so one range suits all layers, without calibration.
INT8_ACTIVATION_LIMIT = 12.0
# Seven bits: without VNNI, x86 adds pairs of 8-bit products in 16 bits, and full-range weights would saturate.
INT8_WEIGHT_LIMIT = 63


class FeatureNetwork(nn.Module):
    """Maps standardised grey images (B, 1, H, W), both sides multiples of 32, to three maps.

    They are the descriptors (B, 64, H/8, W/8) of 8x8 cells, not of unit length; the logit of their reliability
    (B, 1, H/8, W/8); and, unless `keypoints` is false, the probability of a keypoint (B, 1, H/s, W/s), with s 1 or 2.

    `fine_matcher` is the refinement MLP, which maps two cells' descriptors (M, 128) to the logits (M, 64) of 8x8 bins.
    """

    fine_matcher: nn.Sequential

    def fold(self, int8: bool) -> None:
        """Replace the layers by their folded forms, in place. With `int8`, the subclass selects which to quantise."""
        raise NotImplementedError


class Layer(nn.Module):
    """Convolution, batch normalisation and ReLU. The output is `stride` times smaller than the input."""

    def __init__(self, input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        convolution = nn.Conv2d(
            input_channels, output_channels, kernel_size, stride, (kernel_size - stride + 1) // 2, bias=False
        )
        self.layer = nn.Sequential(convolution, nn.BatchNorm2d(output_channels, affine=False), nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.layer(x))


class FoldedConv(nn.Module):
    """A convolution with fixed weights. With `int8` it has fake-quantisation nodes, which OpenVINO runs as integers."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0, relu: bool = True, int8: bool = False
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("bias", bias.detach())
        self.stride = stride
        self.padding = padding
        self.relu = relu
        self.int8 = int8
        self.signed_input = False  # Most inputs come from a ReLU.
        self.weight_step = self.weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / INT8_WEIGHT_LIMIT
        self.weight_zero = torch.zeros(len(weight), dtype=torch.int32)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.int8:
            low, high = (-128, 127) if self.signed_input else (0, 255)
            x = torch.fake_quantize_per_tensor_affine(x, INT8_ACTIVATION_LIMIT / high, 0, low, high)
            weight = torch.fake_quantize_per_channel_affine(weight, self.weight_step, self.weight_zero, 0, -127, 127)
        x = functional.conv2d(x, weight, self.bias, self.stride, self.padding)
        return functional.relu(x) if self.relu else x


def fold_block(block: nn.Sequential, int8: bool, signed_input: bool = False) -> nn.Sequential:
    """Return `block`, a sequence of `Layer`s and plain convolutions, as a sequence of `FoldedConv`s."""
    convolutions = []
    for module in block:
        if isinstance(module, Layer):
            convolution = cast(nn.Conv2d, module.layer[0])
            weight, bias = fold_normalisation(convolution.weight, 0, module.layer[1])
        else:
            convolution = cast(nn.Conv2d, module)
            weight, bias = convolution.weight, cast(Tensor, convolution.bias)
        stride = convolution.stride[0]
        padding = int(convolution.padding[0])
        convolutions.append(FoldedConv(weight, bias, stride, padding, isinstance(module, Layer), int8))
    convolutions[0].signed_input = signed_input
    return nn.Sequential(*convolutions)


def fold_normalisation(weight: Tensor, bias: Tensor | float, module: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the weight (O, I, h, w) and bias (O,) of a convolution merged with the batch normalisation `module`."""
    normalisation = cast(nn.BatchNorm2d, module)
    assert normalisation.running_var is not None and normalisation.running_mean is not None
    gain = (normalisation.running_var + normalisation.eps).rsqrt()
    return weight * gain[:, None, None, None], (bias - normalisation.running_mean) * gain


def build_refinement_mlp(width: int, hidden_layer_count: int) -> nn.Sequential:
    """Return an MLP from pairs of descriptors (M, 128) to the logits (M, 64) of 8x8 offset bins."""
    layers: list[nn.Module] = []
    for input_width in (2 * DESCRIPTOR_SIZE, *[width] * (hidden_layer_count - 1)):
        layers += nn.Linear(input_width, width), nn.BatchNorm1d(width, affine=False), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Linear(width, 64))


def upsample_map(x: Tensor, factor: int) -> Tensor:
    return functional.interpolate(x, scale_factor=float(factor), mode="bilinear")
