"""What an attack is after, for each image of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from dawa_core.core.layout import Layout

DEFAULT_C = 2.0


@dataclass(frozen=True)
class Goal:
    """Every tensor has one row for each image."""

    layout: Layout
    labels: Tensor
    true_outputs: Tensor
    """The output that a conventional attack takes for the label: y."""
    safe: Tensor
    """For each output, whether the image is safe there: y, its dummies and the rejects."""
    targets: Tensor
    """The class to reach, for a targeted loss."""
    target_outputs: Tensor
    """The output to reach, for a loss that aims at one."""
    c: float
    """How sharply α follows the largest safe logit."""

    @classmethod
    def of(
        cls,
        layout: Layout,
        labels: Tensor,
        c: float = DEFAULT_C,
        *,
        targets: Tensor | None = None,
        target_outputs: Tensor | None = None,
    ) -> "Goal":
        targets = labels if targets is None else targets
        outputs = layout.first_output(targets) if target_outputs is None else target_outputs
        true_outputs, safe = layout.first_output(labels), layout.safe(labels)
        return cls(layout, labels, true_outputs, safe, targets, outputs, c)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        tensors = {k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


Loss = Callable[[Tensor, Goal], Tensor]
"""From a batch's logits and its goal to the value to maximise for each image."""
