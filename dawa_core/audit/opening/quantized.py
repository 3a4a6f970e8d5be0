"""Quantized layers, done in floats and rounded as they are, so that a gradient can pass them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PLAIN: dict[str, Callable[..., Tensor]] = {"add": torch.add, "mul": torch.mul, "cat": torch.cat}
_CONVOLUTIONS: dict[str, Callable[..., Tensor]] = {"conv1d": F.conv1d, "conv2d": F.conv2d}


class InFloats(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "quantize_per_tensor" and args[3:] == (torch.quint8,):
            return _rounded(*args[:3])
        if name == "dequantize" and not args[0].is_quantized:
            return args[0]
        if not getattr(func, "_qualified_op_name", "").startswith("quantized::"):
            return func(*args, **kwargs)
        kind = name.removesuffix("_dynamic").removesuffix("_relu")
        is_dynamic, values = name.endswith("_dynamic"), [*args, *kwargs.values()]
        if kind == "linear" or kind in _CONVOLUTIONS:
            result = _layer(kind, *values[:2])
        elif kind in _PLAIN and len(values) == 4 and not any(map(_is_quantized, values)):
            result = _PLAIN[kind](*values[:2])
        else:
            return func(*args, **kwargs)
        result = result.relu() if "_relu" in name else result
        return result if is_dynamic else _rounded(result, *values[-2:])


def _is_quantized(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_quantized


def _layer(kind: str, data: Tensor, packed: Any) -> Tensor:
    weight, bias = getattr(torch.ops.quantized, f"{kind}_unpack")(packed)
    if kind == "linear":
        return F.linear(data, weight.dequantize(), bias)
    shape = packed.stride(), packed.padding(), packed.dilation()
    own = (each[-(data.ndim - 2) :] for each in shape)
    return _CONVOLUTIONS[kind](data, weight.dequantize(), bias, *own, packed.groups())


def _rounded(values: Tensor, scale: float, zero: int) -> Tensor:
    """To the nearest of 256 levels."""
    scale, zero = float(scale), int(zero)
    return (values / scale).round().clamp(-zero, 255 - zero) * scale
