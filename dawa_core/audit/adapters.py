"""Wrappers that take a disguise off a model, and a watch on what its forward pass does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dawa_core.audit.opening.bridges import Fit
from dawa_core.audit.opening.operations import BACKWARD_PASSES, Operation
from dawa_core.audit.opening.shadow import with_ramps

_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}


class _StepsAsIdentity(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation, kwargs = Operation.of(func), kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)
        result = with_ramps(func, operation, args, kwargs)
        is_cast = operation.name in _CASTS and isinstance(result, Tensor)
        if is_cast and not (result.is_floating_point() or result.dtype == torch.bool):
            return Fit(1, args[0]).bridge(result.to(args[0].dtype))
        return result


class StraightThrough(nn.Module):
    """BPDA for any module: rounding and its kin act as the identity on the way back."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        with _StepsAsIdentity():
            return self.module(images)


class Inset(nn.Module):
    """Keeps the input just inside [0, 1], at whose ends a root or logarithm has no gradient."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images * (1 - 2e-6) + 1e-6)


class LogOutputs(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images).float().clamp(min=1e-37).log()


class Columns(nn.Module):
    def __init__(self, module: nn.Module, kept: list[int]) -> None:
        super().__init__()
        self.module, self.kept = module, kept

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images)[:, self.kept]


class GradientWatch(TorchFunctionMode):
    """Counts the backward passes made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.count += func in BACKWARD_PASSES
        return func(*args, **(kwargs or {}))
