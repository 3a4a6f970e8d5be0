"""How a randomized model draws: anew for each row of a batch, and for each call of its core?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dawa_core.audit.opening.view import Merge, View
from dawa_core.backends.prepared import Network
from dawa_core.core.calling import Forward
from dawa_core.support.random_streams import RandomStream, generators_now

# A prime that no layer's size is likely to hold.
_ROWS = 23
_PASSES = 6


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


def draws_by_row(model: Forward, image: Tensor, batch_size: int) -> bool:
    """False in any doubt, which only costs time."""
    if batch_size < _ROWS:  # The test's batch may not fit, and few draws could share a call.
        return False
    copies = image.expand(_ROWS, -1, -1, -1)
    with RandomStream("rows").active():
        with _DrawWatch() as watch:
            logits = model(copies)
        if watch.has_drawn() or watch.shared or not watch.by_row:
            return False
    with RandomStream("rows").active():  # They differ if it has a generator of its own too.
        return torch.equal(model(copies), logits)


def own_draws(real: Network, view: View) -> int:
    """The independent draws that one pass of the view averages. Its calls may share one."""
    calls = view.core.rows.each
    if calls == 1 or view.merge is Merge.LAST:
        return 1

    def variance(merge: Merge) -> float:
        core = View(real.plain.module, view.outer, view.core, merge, view.passage)
        call = real.inside(core.of).plain.seeded("own draws")
        with torch.no_grad():
            passes = torch.stack([call.in_batches(real.probe) for _ in range(_PASSES)])
        return float(passes.var(0).mean())

    # The mean of n independent draws has 1/n of the variance of one.
    of_the_mean = variance(Merge.MEAN)
    return calls if 0 < of_the_mean * (1 + calls) / 2 < variance(Merge.LAST) else 1
