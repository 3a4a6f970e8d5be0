"""Models that remember their queries or adapt their own weights, and making them forget."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dawa_core.core.borrowing import is_learning
from dawa_core.core.calling import Forward, FunctionModule, SafeCall
from dawa_core.core.reach import PLAIN, parts_of
from dawa_core.support.hashes import seeded_generator

_LARGEST_COPY = 2**28
_NEAR_QUERIES, _NEAR = 12, 2 / 255


class Snapshot:
    """Everything that a module can reach and change, as it is now."""

    def __init__(self, module: Forward) -> None:
        self._saved: list[tuple[Any, Any]] = []
        waiting: list[Any] = [module]
        seen = {}
        while waiting:
            if isinstance(value := waiting.pop(), PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            with suppress(Exception):  # Anybody's object may refuse to be read, in any way.
                if (saved := _copy_of(value)) is not None:
                    self._saved.append((value, saved))
                waiting += parts_of(value)

    @property
    def weights(self) -> list[nn.Parameter]:
        return [value for value, _ in self._saved if isinstance(value, nn.Parameter)]

    def changed(self) -> list[Any]:
        return [value for value, saved in self._saved if not _is_as_saved(value, saved)]

    def restore(self) -> None:
        for value, saved in self._saved:
            if _is_as_saved(value, saved):
                continue
            if isinstance(value, Tensor):
                value.data = saved.clone()  # A graph that has used it stays valid.
            elif isinstance(value, np.ndarray):
                value[...] = saved
            elif isinstance(value, CellType):
                value.cell_contents = saved[0]
            else:
                value.clear()
                (value.update if isinstance(value, dict | set) else value.extend)(saved)


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        fits = is_plain and not value.is_meta and value.nbytes <= _LARGEST_COPY
        return value.detach().clone() if fits else None
    if isinstance(value, np.ndarray):
        fits = value.flags.writeable and value.dtype != object and value.nbytes <= _LARGEST_COPY
        return value.copy() if fits else None
    if isinstance(value, CellType):
        return parts_of(value) or None
    if isinstance(value, dict):
        return dict(dict.items(value))
    return copy.copy(value) if type(value) in (list, set, deque) else None


def _is_as_saved(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape == saved.shape and (value.equal(saved) or bool(saved.isnan().any()))
    if isinstance(value, np.ndarray):
        return value.tobytes() == saved.tobytes()
    if isinstance(value, set):
        return value == saved
    now, then = parts_of(value), parts_of(saved)
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))


class Forgetful(FunctionModule):
    """A model that meets every query as it was found. Like a function, it is never copied."""

    def __init__(
        self, module: nn.Module, reset: Callable[[], object] | None = None, learns: bool = False
    ) -> None:
        """Without the user's `reset`, whatever a call changes is put back after it."""
        super().__init__(module.__call__)  # Not the module, which would then be converted with it.
        self.reset, self._lock = reset, threading.RLock()
        weights = Snapshot(module).weights if learns else []
        self._learning = [weight for weight in weights if weight.requires_grad] or weights

    def forward(self, images: Tensor) -> Tensor:
        with self._lock:
            if self.reset:
                self.reset()
                return self.function(images)
            with self._put_back():
                return self.function(images)

    @contextmanager
    def _put_back(self) -> Iterator[None]:
        """It may train its own weights, so those that it was given trainable are so meanwhile."""
        snapshot = Snapshot(self.function)
        before = [(weight, weight.requires_grad, weight.grad) for weight in snapshot.weights]
        for weight in self._learning:
            weight.requires_grad_(True).grad = None
        token = is_learning.set(bool(self._learning))
        try:
            yield
        finally:
            is_learning.reset(token)
            snapshot.restore()
            for weight, is_trainable, gradient in before:
                weight.requires_grad_(is_trainable).grad = gradient


def remembers(module: nn.Module, call: SafeCall, image: Tensor) -> bool:
    """Whether queries change its weights, or its answer to a later one. If so, they are undone."""
    noise = torch.rand(_NEAR_QUERIES + 1, *image.shape[1:], generator=seeded_generator("memory"))
    last, *earlier = (image + _NEAR * (2 * noise.to(image) - 1)).clamp(0, 1).split(1)

    def after(queries: list[Tensor]) -> Tensor:
        ask: Forward = call.seeded("memory")
        for query in queries:
            ask(query)
        return call.seeded("memory")(last).nan_to_num()

    snapshot = Snapshot(module)
    first = after([])
    snapshot.restore()
    again = after([])
    snapshot.restore()
    later = after(earlier)
    learns = any(isinstance(each, nn.Parameter) for each in snapshot.changed())
    # One with a generator of its own differs from itself, and is only randomized.
    if learns or (first.equal(again) and not torch.allclose(first, later, rtol=1e-4, atol=1e-6)):
        snapshot.restore()
        return True
    return False
