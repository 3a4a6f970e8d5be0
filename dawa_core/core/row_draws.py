"""Whether a randomized model draws anew for each row of a batch, or once for them all."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dawa_core.core.calling import SafeCall
from dawa_core.support.batching import Batcher
from dawa_core.support.random_streams import RandomStream, generators_now

_FEW_ROWS, _ROWS = 2, 23


class _DrawWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.state, self.unseen = generators_now(), False
        self.sizes: list[int] = []

    def has_drawn(self) -> bool:
        before, self.state = self.state, generators_now()
        return before != self.state

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.unseen |= self.has_drawn()  # Outside torch, where its size cannot be seen.
        result = func(*args, **(kwargs or {}))
        if self.has_drawn():
            self.unseen |= not isinstance(result, Tensor)
            self.sizes += [result.numel()] if isinstance(result, Tensor) else []
        return result


def _drawn_for_each_row(model: SafeCall, images: Tensor) -> tuple[list[float], Tensor]:
    """The size of each draw, divided among the rows, and the logits. No sizes if one is unseen."""
    with RandomStream("rows").active():
        with _DrawWatch() as watch:
            logits = model(images)
        is_unseen = watch.unseen or watch.has_drawn()
    return [] if is_unseen else [size / len(images) for size in watch.sizes], logits


def draws_by_row(call: SafeCall, image: Tensor) -> bool:
    """False in any doubt, which only costs time."""
    # The test's batch may not fit, and few draws could share a call.
    if Batcher(image[None], call.device).size < _ROWS:
        return False
    model, copies = replace(call, stream=None), image.expand(_ROWS, -1, -1, -1)
    sizes, logits = _drawn_for_each_row(model, copies)
    # A shared draw does not grow with the batch.
    if not sizes or sizes != _drawn_for_each_row(model, copies[:_FEW_ROWS])[0]:
        return False
    with RandomStream("rows").active():  # They differ if it has a generator of its own too.
        return torch.equal(model(copies), logits)
