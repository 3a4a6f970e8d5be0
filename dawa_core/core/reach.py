"""What a model's Python code can reach: its attributes, closures, globals and helpers."""

import dis
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

PLAIN = str | bytes | Number | Enum | range | slice | torch.dtype | None
# Their names say what their code does. Our own code is covered by the release.
_KNOWN = {"torch", "torchvision", "timm", "transformers", "numpy", "scipy", "PIL", "dawa_core"}
_KNOWN |= sys.stdlib_module_names
# Their objects are vast, and full of numbers that differ from one process to the next.
_CLOSED = {"tensorflow", "keras", "tf_keras", "jax", "jaxlib", "onnx", "onnxruntime", "google"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_HOLDERS = nn.Module | Namespace | SimpleNamespace


def parts_of(value: Any) -> list[Any]:
    """The objects that it holds or names. Tensors and arrays have none."""
    if isinstance(value, Tensor | np.ndarray):
        return []
    if isinstance(value, dict):
        return [part for pair in dict.items(value) for part in pair]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            return [value.cell_contents]
        return []
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return list(_parts_of_function(value))
    if isinstance(value, type):
        return list(_parts_of_class(value))
    return list(_parts_of_object(value))


def _parts_of_function(function: FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    # Even a known one may be a decorator, with the user's function in its closure.
    yield from function.__closure__ or ()
    if _package_of(function) in _KNOWN | _CLOSED:
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    instructions = list(_instructions_in(function.__code__))
    words = list(dict.fromkeys(each.argval for each in instructions if each.opcode in dis.hasname))
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME":
            yield from _members(sys.modules.get(instruction.argval), words)
        elif instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(instruction.argval)
            if isinstance(value, ModuleType):
                yield from _members(value, words)
            # A library's other globals are registries and the like, which lead to all of it.
            elif not is_installed or isinstance(value, PLAIN | FunctionType):
                yield value


def _instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions_in(inner)


def _members(module: ModuleType | None, words: list[str]) -> Iterator[Any]:
    """Those of the user's own module, and of its submodules, that some code mentions."""
    if module is None or module.__name__.partition(".")[0] in _KNOWN:
        return
    if str(vars(module).get("__file__")).startswith(_INSTALLED):
        return
    for member in map(vars(module).get, words):
        if not isinstance(member, ModuleType):
            yield member
        elif member.__name__.startswith(f"{module.__name__}."):
            yield from _members(member, words)


def _parts_of_class(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    for base in kind.__mro__:
        if _package_of(base) not in _KNOWN | _CLOSED:
            for name, member in vars(base).items():
                if isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                elif isinstance(member, property):
                    member = member.fget
                if isinstance(member, FunctionType) or not name.startswith("__"):
                    yield member


def _parts_of_object(value: Any) -> Iterator[Any]:
    kind = type(value)
    if _package_of(kind) in _CLOSED or isinstance(value, ModuleType):
        return
    if _package_of(kind) in sys.stdlib_module_names and not isinstance(value, _HOLDERS):
        # Of plumbing, only what makes it one function and not another: torch.amax, or a cache.
        if callable(value):
            yield from (getattr(value, name, None) for name in ("__name__", "__wrapped__"))
        return
    yield kind
    with suppress(TypeError):
        yield vars(value)
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    yield from (getattr(value, name, None) for name in slots if not name.startswith("__"))


def _package_of(value: Any) -> str:
    return str(value.__module__).partition(".")[0]
