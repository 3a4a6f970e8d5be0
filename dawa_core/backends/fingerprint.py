"""A name for what a model or a loss computes, so that no stored result outlives a change to it.

Weights are not enough, and nor are clean outputs: a detector's threshold may show only under
attack. So this covers the code, and every value that the code can reach.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dawa_core.backends.foreign import ForeignModule
from dawa_core.core.defense import Defense
from dawa_core.core.reach import PLAIN, parts_of
from dawa_core.support.devices import computing
from dawa_core.support.hashes import seeded_generator

_DEEPEST = 100
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def model_fingerprint(defense: Defense, shape: tuple[int, ...]) -> str:
    """`shape` is an image's. What a call itself changes, such as a counter, is left out."""
    looks = []
    for number in range(2):
        image = torch.rand(1, *shape, generator=seeded_generator("print", number), device="cpu")
        call = defense.call(image).seeded("print")
        with computing(call.device), _Numbers() as used:
            call(image)
        parts = defense.module, defense.smooth, defense.surrogate
        looks.append((tuple(used.numbers), _Description().of(parts)))
    return _digest(_common(*looks))


def code_fingerprint(function: Callable[..., Any]) -> str:
    return _digest(_Description().of(function))


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _common(first: object, second: object) -> object:
    if first == second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(_common, first, second))
    return "varies"


class _Numbers(TorchFunctionMode):
    """Those that a pass hands to torch, which may come from a file or from the environment."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[float] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.numbers += [each for each in tree_leaves((args, kwargs)) if isinstance(each, float)]
        return func(*args, **(kwargs or {}))


class _Description:
    """Anything as nested tuples of text, alike in every process and on every device."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def of(self, value: Any, depth: int = 0) -> object:
        if isinstance(value, PLAIN):
            return "device" if isinstance(value, str) and _DEVICE.fullmatch(value) else repr(value)
        if id(value) in self._seen or depth > _DEEPEST:
            return "again"
        self._seen[id(value)] = value  # Kept, so that nothing else takes its address.
        try:
            own = _telling_parts(value)
        except Exception:  # Anybody's object may refuse to be read, in any way.
            own = []
        parts = [self.of(part, depth + 1) for part in own]
        if isinstance(value, set | frozenset):
            parts.sort(key=repr)
        return type(value).__name__, *parts


def _telling_parts(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        flat = dense.new_empty(dense.numel(), device="cpu").copy_(dense.flatten())
        return _telling_parts(flat.view(torch.uint8).numpy())
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return value.flatten().tolist()
        return [hashlib.sha256(np.ascontiguousarray(value).view(np.uint8).data).hexdigest()]
    if isinstance(value, ForeignModule):
        return [value.weight_hash]
    if isinstance(value, torch.jit.ScriptModule):
        return [_script_code(value), *_script_attributes(value), *value.children()]
    if isinstance(value, nn.Module):
        # Its mode is ours to set, and a hook's key only counts how many there have been.
        return [type(value)] + [
            (name, list(each.values()) if "_hooks" in name and isinstance(each, dict) else each)
            for name, each in vars(value).items()
            if name != "training" and not (isinstance(each, dict | set) and not each)
        ]
    return parts_of(value)


def _script_code(module: Any) -> Any:
    if not hasattr(module._c, "forward"):  # A container.
        return None
    code, constants = module.code_with_constants
    return re.sub(r"___torch_mangle_\d+", "", code), constants.const_mapping


def _script_attributes(module: Any) -> list[Any]:
    names = re.findall(r"^\s+(\w+) = ", module._c.dump_to_str(False, True, False), re.MULTILINE)
    own = (name for name in dict.fromkeys(names) if name != "training" and module._c.hasattr(name))
    return [module._c.getattr(name) for name in own]
