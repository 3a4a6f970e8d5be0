"""Whether a randomized model draws anew for each call of its core."""

import torch

from dawa_core.audit.opening.view import Merge, View
from dawa_core.backends.prepared import Network

_PASSES = 6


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
