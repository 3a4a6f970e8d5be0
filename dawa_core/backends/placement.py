"""Running a model on another device than its own, without moving it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from dawa_core.backends.probing import behaviour
from dawa_core.core.calling import SafeCall
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.errors import DawaError

# Devices add in different orders, and a deep network amplifies that.
_LOGIT_TOLERANCE = 1e-3
_WRITES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def place(call: SafeCall, probe: Tensor, device: torch.device) -> SafeCall:
    """The same model on the device if it works there, else the call as it is."""
    if call.device == device:
        return call
    expected = behaviour(call, probe)
    for private in (True, False):
        try:
            module = frozen_copy(call.module).to(device) if private else call.module
            carried = _Carried(module, device)
            moved = replace(call, module=carried, device=device, private=private)
            found = behaviour(moved, probe)
        except Exception as error:  # Anybody's module may refuse to be copied or moved, in any way.
            if is_out_of_memory(error):
                raise DawaError(f"The model does not fit on {device}. Choose the CPU.") from error
            continue
        # Each device has its own random numbers, so a randomized model cannot be compared.
        same = call.draws or found.agrees_with(expected, _LOGIT_TOLERANCE, torch.finfo().max)
        if same and carried.computed_there:
            return moved if carried.was_needed else replace(moved, module=module)
    return call


def frozen_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).eval().requires_grad_(False)


class _Carried(nn.Module):
    """Brings along what `Module.to` cannot reach: a closure's weights, and plain attributes."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device, self.training = module, device, False
        self.was_needed = self.used_weights = self.left_torch = False
        self._copies = WeakIdKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Carried":
        return _Carried(copy.deepcopy(self.module, memo), self.device)

    @property
    def computed_there(self) -> bool:
        """False for a network of another framework, which only hands its answer back."""
        return self.used_weights or not self.left_torch

    def forward(self, images: Tensor) -> Tensor:
        with _Carrying(self):
            return self.module(images)

    def carry(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        self.was_needed = True
        if tensor.requires_grad:
            return tensor.to(self.device)
        version = 0 if tensor.is_inference() else tensor._version
        with suppress(KeyError):
            if self._copies[tensor][0] == version:
                return self._copies[tensor][1]
        self._copies[tensor] = version, tensor.to(self.device)
        return self._copies[tensor][1]


class _Carrying(TorchFunctionMode):
    def __init__(self, owner: _Carried) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        owner, kwargs, name = self.owner, kwargs or {}, getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_weight = any(isinstance(tensor, nn.Parameter) for tensor in tensors)
        owner.used_weights |= has_weight
        owner.left_torch |= name in ("numpy", "__array__")
        if has_weight or any(tensor.device == owner.device for tensor in tensors):
            # What is written to must stay the model's own tensor.
            kept = int(name in _WRITES or (name.endswith("_") and not name.endswith("__")))
            rest, kwargs = tree_map_only(Tensor, owner.carry, (args[kept:], kwargs))
            args = (*args[:kept], *rest)
        return func(*args, **kwargs)
