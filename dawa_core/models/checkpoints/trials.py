"""Running one variant of a checkpoint on labelled images, and comparing two such runs.

There are two kinds of evidence: how well the labels are predicted, and how well each batch
norm's inputs match the statistics that it recorded in training. The second needs few images.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dawa_core.data.datasets import Dataset
from dawa_core.models.outputs.table import WeighedReading
from dawa_core.support.batching import Batcher
from dawa_core.support.devices import reproducible

_DECISIVE_Z = 3.0
_TEMPERATURES = [2 ** (step / 2) for step in range(-8, 7)]
# The right variant drifts a little too, by sampling and by the augmentation in training.
_DRIFT_RATIO, _DRIFT_NOISE = 2.0, 0.03
MAX_DRIFT = 0.5


@dataclass(frozen=True)
class Trial:
    row: WeighedReading
    """Under the reading that suits this variant best."""
    drift: float
    """How far the batch norms' inputs are from their records; 0 if they recorded nothing."""

    @cached_property
    def losses(self) -> Tensor:
        """Cross-entropy at the best temperature: a wrong scale of input can look confident."""
        logits = self.row.layout.fold(self.row.responses.clean).double()
        logits = logits / logits.std(1).mean().clamp_min(1e-30)
        losses = (
            functional.cross_entropy(logits / temperature, self.row.labels, reduction="none")
            for temperature in _TEMPERATURES
        )
        return min(losses, key=lambda loss: float(loss.mean()))

    def lead_over(self, other: "Trial") -> float:
        """By how many standard errors this predicts the labels better."""
        gains = other.losses - self.losses
        if len(gains) < 8:
            return 0
        return float(gains.mean() / (gains.std() / math.sqrt(len(gains)) + 1e-6))

    def beats(self, other: "Trial", by_drift: bool) -> bool:
        """One kind of evidence is decisive, and the other does not contradict it."""
        lead = self.lead_over(other)
        if by_drift and fits_far_better(self.drift, other.drift):
            return lead > -_DECISIVE_Z
        return lead > _DECISIVE_Z and self.drift <= other.drift and not self.row.guesses


def fits_far_better(drift: float, other: float) -> bool:
    return drift < MAX_DRIFT and other > _DRIFT_RATIO * drift + _DRIFT_NOISE


def run_network(
    network: nn.Module, data: Dataset, device: torch.device, only_to_first_norm: bool = False
) -> tuple[list[Tensor], float]:
    """Each batch's logits, and the drift. That of the first batch norm costs one convolution."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    sums: dict[nn.Module, Tensor] = {}
    logits: list[Tensor] = []

    def record(norm: nn.Module, inputs: tuple[Tensor, ...], _: object) -> None:
        variance, mean = (
            each.cpu().double() for each in torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        )
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        sums[norm] = sums.get(norm, 0) + len(inputs[0]) * moments
        if only_to_first_norm:
            raise StopIteration

    if norms or not only_to_first_norm:
        with torch.no_grad(), reproducible(device), ExitStack() as hooks, suppress(StopIteration):
            for norm in norms:
                hooks.enter_context(norm.register_forward_hook(record))
            logits = Batcher(data.pixels, device).map(
                lambda part: network(data.images(part).to(device)).cpu(), len(data)
            )
    drifts = [drift for norm in sums if (drift := _drift(norm, sums[norm])) is not None]
    return logits, sum(drifts) / max(len(drifts), 1)


def _drift(norm: nn.Module, sums: Tensor) -> float | None:
    """The median channel's squared distance from its record, in mean and log deviation."""
    own_mean, own_variance = (norm.get_buffer(f"running_{each}").cpu() for each in ("mean", "var"))
    alive = own_variance > 1e-4 * own_variance.max()
    if (own_variance == 1).all() or not alive.any():
        return None
    _, mean, square = sums / sums[0]
    ratio = ((square - mean**2) / own_variance).clamp_min(1e-6)
    distance = (mean - own_mean) ** 2 / own_variance + (ratio.log() / 2) ** 2
    return float(distance.nan_to_num(1e6)[alive].median())


def count_multiply_adds(network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
    """For one image, or 0 if the network cannot take that shape."""
    counts = [1]

    def count(layer: Any, _: object, output: Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    with torch.no_grad(), ExitStack() as hooks, suppress(RuntimeError, ValueError, AssertionError):
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(count))
        network(torch.zeros(1, *shape, device=device))
        return sum(counts)
    return 0
