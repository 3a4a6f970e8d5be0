"""A name for what a model or a loss computes, so that no stored result outlives a change to it.

Weights are not enough, and nor are clean outputs: a detector's threshold may show only under
attack. So this covers the code, and every value that the code can reach.
"""

import hashlib
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dawa_core.backends.foreign import ForeignModule
from dawa_core.core.defense import Defense
from dawa_core.support.devices import computing
from dawa_core.support.hashes import seeded_generator

# Their names say what their code does. Our own code is covered by the release.
_KNOWN = {"torch", "torchvision", "numpy", "scipy", "PIL", "dawa_core", *sys.stdlib_module_names}
# Their objects are vast, and full of numbers that differ from one process to the next.
_CLOSED = {"tensorflow", "keras", "tf_keras", "jax", "jaxlib", "onnx", "onnxruntime", "google"}
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_PLAIN = str | bytes | Number | Enum | range | slice | torch.dtype | None
_DEEPEST = 100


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
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._seen or depth > _DEEPEST:
            return "again"
        self._seen[id(value)] = value  # Kept, so that nothing else takes its address.
        parts = [self.of(part, depth + 1) for part in _parts_of(value)]
        if isinstance(value, set | frozenset):
            parts.sort(key=repr)
        return type(value).__name__, *parts


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        return _parts_of(dense.cpu().contiguous().flatten().view(torch.uint8).numpy())
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return value.flatten().tolist()
        return [hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, Mapping):  # A hook's key only counts how many there have been.
        return [(key if isinstance(key, str) else None, each) for key, each in value.items()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        return list(_parts_of_function(value))
    if isinstance(value, type):
        return list(_parts_of_class(value))
    if isinstance(value, ForeignModule):
        return [value.weight_hash]
    if isinstance(value, torch.jit.ScriptModule):
        return str(getattr(value, "code", "")), value.state_dict(), list(value.children())
    return _parts_of_object(value)


def _parts_of_function(function: FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    # Even a known one may be a decorator, with the user's function in its closure.
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    if _package_of(function) in _KNOWN | _CLOSED:
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = list(_names_in(function.__code__))
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if is_installed:  # A library's globals lead to all the rest of it.
            yield value if isinstance(value, _PLAIN) else None
        elif isinstance(value, ModuleType) and _is_users(value):
            yield [vars(value).get(name) for name in names]
        else:
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _parts_of_class(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    for base in kind.__mro__:
        if _package_of(base) not in _KNOWN | _CLOSED:
            for name, member in vars(base).items():
                member = getattr(member, "__func__", getattr(member, "fget", member))
                if isinstance(member, FunctionType) or not name.startswith("__"):
                    yield member


def _parts_of_object(value: Any) -> list[Any]:
    holds_settings = isinstance(value, nn.Module | Namespace | SimpleNamespace)
    is_closed = _package_of(type(value)) in _CLOSED or isinstance(value, ModuleType)
    is_plumbing = _package_of(type(value)) in sys.stdlib_module_names and not holds_settings
    if is_closed or is_plumbing:
        return []
    state = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):  # Its mode is ours to set, and its empty tables are torch's.
        state = {k: v for k, v in state.items() if k != "training" and not _is_empty(v)}
    return [type(value), state]


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict | set) and not value)


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_users(module: ModuleType) -> bool:
    is_known = module.__name__.partition(".")[0] in _KNOWN
    return not is_known and not str(getattr(module, "__file__", "")).startswith(_INSTALLED)
