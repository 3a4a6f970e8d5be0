"""What lets another framework's model pass for a torch module."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dawa_core.support.errors import DawaError

Array = NDArray[np.float32]
Pullback = Callable[[Array], Any]
"""From the gradient at the logits to the gradient at the images."""

_OUT_OF_MEMORY = re.compile("OOM when|Out of memory|Failed to allocate")


_converting: ContextVar[bool] = ContextVar("converting", default=False)


@contextmanager
def converted_to_torch() -> Iterator[None]:
    """In this thread, a model that converts to torch runs as torch, where it can be watched."""
    token = _converting.set(True)
    try:
        yield
    finally:
        _converting.reset(token)


def is_converting() -> bool:
    return _converting.get()


class ForeignModule(nn.Module):
    """A back end says how to get logits and their gradient, and gives itself a `weight_hash`."""

    no_gradient: str | None = None
    """If there is no gradient, the sentence that says why."""

    def answer(self, images: Array) -> Any:
        raise NotImplementedError

    def answer_with_pullback(self, images: Array) -> tuple[Any, Pullback]:
        raise NotImplementedError

    def in_full_precision(self) -> AbstractContextManager[object]:
        """On a GPU, a framework may round float32 products to 10 bits unless it is told not to."""
        return nullcontext()

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled() and not self.no_gradient:
            return _Bridge.apply(images, self)
        with _torch_errors(), self.in_full_precision():
            return _to_torch(self.answer(_to_numpy(images)), images)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Torch can change nothing in it.


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, model: ForeignModule) -> Tensor:
        with _torch_errors(), model.in_full_precision():
            logits, ctx.pullback = model.answer_with_pullback(_to_numpy(images))
            return _to_torch(logits, images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with _torch_errors():
            return _to_torch(ctx.pullback(_to_numpy(gradient)), gradient), None


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().float().contiguous().cpu().numpy()


def _to_torch(array: Any, beside: Tensor) -> Tensor:
    # A copy, since the framework's own buffer is read-only.
    return torch.from_numpy(np.asarray(array).astype(np.float32)).to(beside.device)


@contextmanager
def _torch_errors() -> Iterator[None]:
    """Each framework has error types of its own. These two are what callers of a module expect."""
    try:
        yield
    except (DawaError, MemoryError):
        raise
    except Exception as error:
        kind = MemoryError if _OUT_OF_MEMORY.search(str(error)) else RuntimeError
        # Keras colours its messages, and gives the cause after the first line.
        raise kind(" ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:400]) from error
