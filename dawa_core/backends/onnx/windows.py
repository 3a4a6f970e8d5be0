"""ONNX's convolution and pooling, whose padding may differ on each side."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

# By the number of the input's axes.
_CONVOLVE: dict[int, Callable[..., Tensor]] = {3: f.conv1d, 4: f.conv2d, 5: f.conv3d}
_MAX_POOL: dict[int, Callable[..., Tensor]] = {3: f.max_pool1d, 4: f.max_pool2d, 5: f.max_pool3d}
_AVERAGE: dict[int, Callable[..., Tensor]] = {3: f.avg_pool1d, 4: f.avg_pool2d, 5: f.avg_pool3d}


def convolve(x: Tensor, weight: Tensor, bias: Any = None, group: int = 1, **window: Any) -> Tensor:
    window.setdefault("kernel_shape", weight.shape[2:])
    x, (_, strides, padding, dilations) = _padded(x, 0, **window)
    return _CONVOLVE[x.ndim](x, weight, bias, strides, padding, dilations, group)


def max_pool(x: Tensor, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Tensor:
    x, arguments = _padded(x, -torch.inf, **window)
    return _MAX_POOL[x.ndim](x, *arguments, ceil_mode=bool(ceil_mode))


def average_pool(
    x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    def pooled(values: Tensor) -> Tensor:
        values, (kernel, strides, padding, _) = _padded(values, 0, **window)
        return _AVERAGE[x.ndim](values, kernel, strides, padding, bool(ceil_mode))

    return pooled(x) if count_include_pad else pooled(x) / pooled(torch.ones_like(x[:1, :1]))


def _padded(
    x: Tensor,
    value: float,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> tuple[Tensor, tuple[Any, Any, Any, Any]]:
    """The input, padded where torch could not do it itself, and torch's window arguments."""
    axes = len(kernel_shape)
    strides, dilations, pads = (
        strides or [1] * axes,
        dilations or [1] * axes,
        pads or [0] * 2 * axes,
    )
    if auto_pad.startswith("SAME"):
        sides = zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
        totals = [max(0, (k - 1) * d - (n - 1) % s) for n, k, s, d in sides]
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = less + more if auto_pad == "SAME_UPPER" else more + less
    before, after = pads[:axes], pads[axes:]
    if before == after:
        return x, (kernel_shape, strides, before, dilations)
    last_first = [n for axis in reversed(range(axes)) for n in (before[axis], after[axis])]
    return f.pad(x, last_first, value=value), (kernel_shape, strides, 0, dilations)
