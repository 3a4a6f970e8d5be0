"""ONNX's operations in torch, by name.

Each takes a node's inputs by position and its attributes by name. Parameters have ONNX's names, so
an attribute that a later opset made an input arrives either way.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

from dawa_core.backends.onnx import resizing, windows

STEPS = (
    "Round",
    "Sign",
    "Floor",
    "Ceil",
    "Greater",
    "Less",
    "GreaterOrEqual",
    "LessOrEqual",
    "Cast",
)
"""Those that can stop a gradient, the likeliest culprit first."""

_BOOL, _INTEGERS = 9, (2, 3, 4, 5, 6, 7, 12, 13)  # ONNX's numbers for these types.


def _ints(values: Any) -> list[int]:
    return [] if values is None else torch.as_tensor(values, device="cpu").reshape(-1).tolist()


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Tensor:
    product = (a.T if flags.get("transA") else a) @ (b.T if flags.get("transB") else b)
    return alpha * product if c is None else alpha * product + beta * c


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **given: float
) -> Tensor:
    training, epsilon = bool(given.get("training_mode")), given.get("epsilon", 1e-5)
    if training:
        return f.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    return f.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def _layer_norm(x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, **given: Any) -> Tensor:
    return f.layer_norm(x, x.shape[axis:], scale, bias, given.get("epsilon", 1e-5))


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if noop_with_empty_axes and not _ints(axes):
        return x
    return function(x, dim=_ints(axes) or list(range(x.ndim)), keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([n or (0 if allowzero else x.shape[i]) for i, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    places = sorted(axis % (x.ndim + len(_ints(axes))) for axis in _ints(axes))
    return reduce(torch.unsqueeze, places, x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = _ints(starts), _ints(ends)
    axes, steps = _ints(axes) or range(len(starts)), _ints(steps) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        places = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, places.start, len(places))
        else:
            x = x.index_select(axis, torch.tensor(places, device=x.device))
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, (indices.flatten() % x.shape[axis]).to(x.device))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    return x.split(_ints(split) or math.ceil(x.shape[axis] / num_outputs), axis)


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    pads, axes = _ints(pads), [axis % x.ndim for axis in _ints(axes)] or range(x.ndim)
    of_axis = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    last_first = [n for axis in reversed(range(x.ndim)) for n in of_axis.get(axis, (0, 0))]
    if mode == "constant":
        return f.pad(x, last_first, value=0 if value is None else float(value))
    return f.pad(
        x, last_first[: 2 * x.ndim - 4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    )


def _cumulative_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    sums = x.flip(along).cumsum(along).flip(along) if reverse else x.cumsum(along)
    return sums - x if exclusive else sums


def _over_the_rest(function: Callable[..., Tensor], x: Tensor, axis: int = 1) -> Tensor:
    return function(x.flatten(axis), -1).reshape(x.shape)


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    return x.bool() if to == _BOOL else x.long() if to in _INTEGERS else x.float()


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, slope * x, x)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, rounding_mode=None if a.is_floating_point() else "trunc")


def _fold(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(function, inputs)


def _same_name(*names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(torch, name.lower()) for name in names}


OPERATIONS: dict[str, Callable[..., Any]] = {
    **_same_name("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "Less", "Log"),
    **_same_name("MatMul", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign"),
    **_same_name("IsNaN", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Sum": _fold(torch.add),
    "Min": _fold(torch.minimum),
    "Max": _fold(torch.maximum),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    # Activations.
    "Celu": f.celu,
    "Clip": _clip,
    "Elu": f.elu,
    "Gelu": f.gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": f.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: f.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Mish": f.mish,
    "PRelu": _prelu,
    "Selu": lambda x, **_: f.selu(x),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": f.softplus,
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    # Layers.
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": windows.convolve,
    "Dropout": lambda x, *_, **__: x,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GroupNormalization": lambda x, scale, bias, num_groups, epsilon=1e-5, **_: f.group_norm(
        x, num_groups, scale, bias, epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: f.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LpNormalization": lambda x, axis=-1, p=2: f.normalize(x, p, axis),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: f.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "MaxPool": windows.max_pool,
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceProd": lambda x, axes=0, keepdims=1, **_: x.prod(*_ints(axes), bool(keepdims)),
    "ReduceSum": partial(_reduce, torch.sum),
    "Resize": resizing.resize,
    "Upsample": resizing.upsample,
    # Shapes and constants.
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Constant": lambda **value: torch.as_tensor(value.popitem()[1], device="cpu"),
    "ConstantOfShape": lambda shape, value=0.0: (
        torch.as_tensor(value).squeeze().expand(_ints(shape))
    ),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": lambda *bounds: torch.arange(*(each.item() for each in bounds), device="cpu"),
    "Reshape": _reshape,
    "ScatterND": lambda x, at, updates, **_: x.index_put(tuple(at.movedim(-1, 0)), updates),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], device="cpu"),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Unsqueeze": _unsqueeze,
}
# What an operation meant before the opset that changed it.
_EARLIER: dict[str, tuple[int, Callable[..., Any]]] = {
    "LogSoftmax": (13, partial(_over_the_rest, torch.log_softmax)),
    "Resize": (11, resizing.upsample),
    "Softmax": (13, partial(_over_the_rest, torch.softmax)),
}


def operation_of(name: str, opset: int) -> Callable[..., Any]:
    changed_in, earlier = _EARLIER.get(name, (0, OPERATIONS[name]))
    return earlier if opset < changed_in else OPERATIONS[name]
