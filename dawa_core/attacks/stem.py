"""A faster input gradient for a network's first, strided convolution on a CPU.

With three input channels, the usual backward pass leaves most of each vector register empty.
Computing all of a stride's phases as the channels of one plain convolution fills them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_CHANNELS = 4


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, stem: "_Stem") -> Tensor:
        context.stem, context.size = stem, images.shape[2:]
        return stem.convolution(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        stem, (height, width) = context.stem, context.size
        phases = F.conv2d(gradient, stem.phases.to(gradient.dtype), padding=stem.taps - 1)
        padded = F.pixel_shuffle(phases, stem.stride)
        edge, (rows, columns) = stem.padding, padded.shape[2:]
        return F.pad(padded, (-edge, width + edge - columns, -edge, height + edge - rows)), None


class _Stem(nn.Module):
    phases: Tensor

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution, kernel = convolution, convolution.kernel_size[0]
        self.stride, self.padding = convolution.stride[0], convolution.padding[0]
        self.taps = -(-kernel // self.stride)
        spare = self.taps * self.stride - kernel
        weight = F.pad(convolution.weight.detach(), (0, spare, 0, spare))
        phases = F.pixel_unshuffle(weight, self.stride).flip(2, 3).transpose(0, 1)
        self.register_buffer("phases", phases.contiguous())

    def forward(self, images: Tensor) -> Tensor:
        return _Convolve.apply(images, self) if images.requires_grad else self.convolution(images)


def _is_stem(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str):
        return False
    square = all(a == b for a, b in (layer.kernel_size, layer.stride, layer.padding))
    usual = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return square and usual and layer.in_channels <= _FEW_CHANNELS and layer.stride[0] > 1


def quicken_stems(module: nn.Module) -> None:
    """In place, on a frozen module."""
    for name, layer in list(module.named_modules()):
        if name and _is_stem(layer):
            module.set_submodule(name, _Stem(layer))
