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

# A prime that no layer's size is likely to hold.
_ROWS = 23


class _DrawWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.state, self.by_row, self.shared = generators_now(), False, False

    def has_drawn(self) -> bool:
        before, self.state = self.state, generators_now()
        return before != self.state

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.shared |= self.has_drawn()  # Outside torch, where its size cannot be seen.
        result = func(*args, **(kwargs or {}))
        if self.has_drawn():
            self.by_row = True
            self.shared |= not isinstance(result, Tensor) or result.numel() % _ROWS > 0
        return result


def draws_by_row(call: SafeCall, image: Tensor) -> bool:
    """False in any doubt, which only costs time."""
    # The test's batch may not fit, and few draws could share a call.
    if Batcher(image[None], call.device).size < _ROWS:
        return False
    model, copies = replace(call, stream=None), image.expand(_ROWS, -1, -1, -1)
    with RandomStream("rows").active():
        with _DrawWatch() as watch:
            logits = model(copies)
        if watch.has_drawn() or watch.shared or not watch.by_row:
            return False
    with RandomStream("rows").active():  # They differ if it has a generator of its own too.
        return torch.equal(model(copies), logits)
