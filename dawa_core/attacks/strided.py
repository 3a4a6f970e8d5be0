"""Faster input gradients on a CPU, for the two kinds of strided convolution that are slow there."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_CHANNELS = 4


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, layer: "_Strided") -> Tensor:
        context.layer, context.size = layer, features.shape[2:]
        return layer.convolution(features)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        phases = F.conv2d(gradient, layer.phases.to(gradient.dtype), padding=layer.taps - 1)
        return layer.interleave(phases, *context.size), None


class _Strided(nn.Module):
    """Its gradient is one plain convolution, whose channels are the phases of the stride."""

    phases: Tensor

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution = convolution
        self.stride, self.padding = convolution.stride[0], convolution.padding[0]
        self.taps = -(-convolution.kernel_size[0] // self.stride)
        phases = self.split(convolution.weight.detach()).flip(2, 3).transpose(0, 1)
        self.register_buffer("phases", phases.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad:
            return _Convolve.apply(features, self)
        return self.convolution(features)

    def split(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def interleave(self, phases: Tensor, height: int, width: int) -> Tensor:
        raise NotImplementedError


class _Stem(_Strided):
    """With three input channels, the usual pass leaves most of each vector register empty."""

    def split(self, weight: Tensor) -> Tensor:
        spare = self.taps * self.stride - weight.shape[2]
        return F.pixel_unshuffle(F.pad(weight, (0, spare, 0, spare)), self.stride)

    def interleave(self, phases: Tensor, height: int, width: int) -> Tensor:
        padded = F.pixel_shuffle(phases, self.stride)
        edge, (rows, columns) = self.padding, padded.shape[2:]
        return F.pad(padded, (-edge, width + edge - columns, -edge, height + edge - rows))


class _Shortcut(_Strided):
    """A 1 × 1 kernel reads one phase only, and the others' gradient is zero."""

    def split(self, weight: Tensor) -> Tensor:
        return weight

    def interleave(self, phases: Tensor, height: int, width: int) -> Tensor:
        spread = phases.new_zeros(len(phases), height, width, phases.shape[1]).permute(0, 3, 1, 2)
        spread[:, :, :: self.stride, :: self.stride] = phases
        return spread


def _quicker_kind(layer: nn.Module) -> type[_Strided] | None:
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str) or layer.stride[0] == 1:
        return None
    square = all(a == b for a, b in (layer.kernel_size, layer.stride, layer.padding))
    if not square or (layer.groups, layer.dilation, layer.padding_mode) != (1, (1, 1), "zeros"):
        return None
    if (layer.kernel_size[0], layer.padding[0]) == (1, 0):
        return _Shortcut
    return _Stem if layer.in_channels <= _FEW_CHANNELS else None


def quicken_strides(module: nn.Module) -> None:
    """In place, on a frozen module."""
    for name, layer in list(module.named_modules()):
        if name and (kind := _quicker_kind(layer)):
            module.set_submodule(name, kind(layer))
