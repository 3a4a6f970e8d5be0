"""Borrowing somebody's modules in eval mode, and giving them back as they were."""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

_borrowers: Counter[int] = Counter()
"""For the id of each layer in training mode and each trainable weight that is on loan."""
_lock = threading.Lock()
is_learning: ContextVar[bool] = ContextVar("is_learning", default=False)
"""A model that trains its own weights is being called, so a module that it reaches keeps them."""


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Eval mode and frozen weights, until the last thread that needs them is done."""
    layers = [layer for module in modules for layer in module.modules()]
    frozen = () if is_learning.get() else modules
    weights = [weight for module in frozen for weight in module.parameters()]
    with _lock:
        loan: list[nn.Module | nn.Parameter] = [
            *(layer for layer in layers if layer.training or id(layer) in _borrowers),
            *(weight for weight in weights if weight.requires_grad or id(weight) in _borrowers),
        ]
        for part in loan:
            _borrowers[id(part)] += 1
            _set_learning(part, False)
    try:
        yield
    finally:
        with _lock:
            for part in loan:
                _borrowers[id(part)] -= 1
                if not _borrowers[id(part)]:
                    del _borrowers[id(part)]
                    _set_learning(part, True)


def _set_learning(part: nn.Module | nn.Parameter, value: bool) -> None:
    if isinstance(part, nn.Module):
        part.training = value
    else:
        with torch.inference_mode(part.is_inference()):
            part.requires_grad_(value)


def find_outsiders(call: Callable[[], object], *known: nn.Module) -> list[nn.Module]:
    """The modules that the call reaches beyond the known ones and their parts."""
    thread, called = threading.get_ident(), []
    seen = {id(layer) for root in known for layer in root.modules()}

    def watch(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread and id(module) not in seen:
            seen.add(id(module))
            called.append(weakref.ref(module))
            loans.enter_context(evaluating(module))

    with ExitStack() as loans, register_module_forward_pre_hook(watch):
        call()
    # Those that were made for the one call, such as a slice of a Sequential, are gone by now.
    lasting = [module for reference in called if (module := reference()) is not None]
    parts = {part for module in lasting for part in module.modules() if part is not module}
    return [module for module in lasting if module not in parts]


def modules_named_by(function: Callable[..., object]) -> list[nn.Module]:
    """A method's owner and a closure's modules. No hook sees a call such as `net.forward(x)`."""
    values = [getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        values += [*variables.nonlocals.values(), *variables.globals.values()]
    return [value for value in values if isinstance(value, nn.Module)]
