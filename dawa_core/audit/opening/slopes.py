"""Slopes for what has none: comparisons of many values at once, and nearest neighbours.

A comparison's result keeps its 0 or 1, and on the way back it is a sigmoid of the difference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1}
COMPARISONS |= {"lt": -1, "le": -1, "less": -1, "less_equal": -1}
SEARCHES = {"topk", "argmin", "argmax", "argsort", "sort", "min", "max"}
LOOKUPS = {"getitem", "take", "index_select", "gather", "embedding"}

# As a share of the differences' median size.
_WIDTH = 0.25
_SAMPLE = 512
_CASTS = {"to", "type", "type_as", "float", "double", "half", "long", "int", "byte", "bool"}
_LINEAR = {"add", "sub", "mul", "div", "truediv", "neg", "sum", "mean", "matmul", "stack", "cat"}
_MOVES = {"getitem", "view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "expand"}
_MOVES |= {"permute", "transpose", "contiguous", "clone", "expand_as", "repeat"}
_LOGIC: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("invert", "not"), lambda a: 1 - a),
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    **dict.fromkeys(("xor", "ne"), lambda a, b: a + b - 2 * a * b),
    "eq": lambda a, b: 1 - a - b + 2 * a * b,
    "where": lambda chosen, a, b: chosen * a + (1 - chosen) * b,
}


def soft_step(difference: Tensor) -> Tensor:
    """As wide as each row's differences are, so that their scale does not matter."""
    rows = difference.detach().flatten(1).abs().float()
    typical = rows[:, :: rows.shape[1] // _SAMPLE + 1 | 1].median(1).values.clamp(min=1e-12)
    return (difference / (_WIDTH * typical).view(-1, *[1] * (difference.ndim - 1))).sigmoid()


def softly(name: str, func: Any, args: Any, kwargs: Any, twin: Callable[[Any], Any]) -> Any:
    """An operation on truth values or counts, done on their float twins. None if it has no such."""
    name = name.removeprefix("logical_").removeprefix("bitwise_")
    if name in _CASTS:
        return twin(args[0])
    if name in _MOVES:
        return func(twin(args[0]), *args[1:], **kwargs)
    if name in _LINEAR and "dtype" not in kwargs:
        return func(*twin(args), **kwargs)
    if name == "where" and args[0].dtype != torch.bool:  # As a method, its condition comes second.
        args = args[1], args[0], *args[2:]
    is_logic = name == "where" or all(getattr(each, "dtype", None) == torch.bool for each in args)
    return _LOGIC[name](*twin(args)) if name in _LOGIC and is_logic and not kwargs else None


def class_nearness(nearness: Tensor, classes: Tensor, neighbours: int) -> Tensor:
    """For each class, how near its nearest examples are: as many as would win the vote."""
    needed, columns = neighbours // 2 + 1, []
    for label in range(int(classes.max()) + 1):
        own = nearness[:, classes == label]
        best = own.topk(min(needed, own.shape[1])).values
        columns.append(best.mean(1) if own.shape[1] else nearness.amin(1).detach())
    return torch.stack(columns, 1)
