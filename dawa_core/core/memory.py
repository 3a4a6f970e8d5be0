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

REPEATS = 8
"""That many equal answers show that a model draws from no generator of its own."""
# More than this is data that the model holds, and not what it has learned.
_LARGEST_COPY, _MOST_BYTES, _MOST_PARTS = 2**28, 2**30, 4096
_NEAR_QUERIES, _NEAR = 12, 1e-4


class Snapshot:
    """Everything that a module can reach and change, as it is now."""

    def __init__(self, module: Forward) -> None:
        self._saved: list[tuple[Any, Any]] = []
        waiting: list[Any] = [module]
        seen, room = {}, _MOST_BYTES
        while waiting:
            if isinstance(value := waiting.pop(), PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            with suppress(Exception):  # Anybody's object may refuse to be read, in any way.
                size = value.nbytes if isinstance(value, Tensor | np.ndarray) else 0
                if size <= min(room, _LARGEST_COPY) and (saved := _copy_of(value)) is not None:
                    self._saved.append((value, saved))
                    room -= size
                if len(parts := parts_of(value)) <= _MOST_PARTS:
                    waiting += parts

    @property
    def weights(self) -> list[nn.Parameter]:
        return [value for value, _ in self._saved if isinstance(value, nn.Parameter)]

    def changed(self) -> list[Any]:
        return [value for value, saved in self._saved if not _is_as_saved(value, saved)]

    def has_learned(self) -> bool:
        """Whether a weight has changed by more than rounding, as normalising it again does."""
        weights = ((now, then) for now, then in self._saved if isinstance(now, nn.Parameter))
        return not all(now.allclose(then, 1e-5, 1e-7, equal_nan=True) for now, then in weights)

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
        return value.detach().clone() if is_plain and not value.is_meta else None
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable and value.dtype != object else None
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
    queries = (image + _NEAR * (2 * noise.to(image) - 1)).clamp(0, 1).split(1)

    def answers(*images: Tensor) -> Tensor:
        return torch.cat([call.seeded("memory")(each) for each in images]).nan_to_num()

    # Most only count their calls, and nothing of theirs is to be put back.
    snapshot = Snapshot(module)
    first, *_, near, again = answers(*queries, queries[0])
    learns, is_near = snapshot.has_learned(), (near - first).abs().max() <= first.std() / 10
    if not learns and is_near and torch.allclose(first, again, rtol=1e-4, atol=1e-6):
        return False

    def starts_alike() -> bool:
        snapshot.restore()
        return answers(queries[0])[0].equal(first)

    # One with a generator of its own differs from itself, and is only randomized.
    if not learns and not all(starts_alike() for _ in range(REPEATS)):
        return False
    snapshot.restore()
    alone = answers(queries[-1])[0]  # A model with steps in it may differ that near, too.
    snapshot.restore()
    return learns or not (alone.allclose(near, 1e-4, 1e-6) and first.allclose(again, 1e-4, 1e-6))
