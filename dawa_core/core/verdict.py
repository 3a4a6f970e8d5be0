"""What the referee says of each image, and the one rule for which of two verdicts counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dawa_core.core.layout import REJECT, State
from dawa_core.core.tensors import mean_of

_BEYOND_LUCK = 0.75
"""Two equal attacks' accuracies on an image differ by more in under one case in 2,000."""


@dataclass(frozen=True)
class Verdict:
    """One value for each image. On a randomized model, "right" means in over half the draws."""

    linf: Tensor
    distance: Tensor
    """In the threat's own norm."""
    in_budget: Tensor
    """Within ε of the original, and in [0, 1]."""
    claimed: Tensor
    """Misclassified as handed in, whatever its distance."""
    broken: Tensor
    """Misclassified, and in budget."""
    robust: Tensor
    """Right when clean, and right or rejected when projected back into budget."""
    accuracy: Tensor
    """The share of fresh draws in which it is robust: 0 or 1 on a deterministic model."""
    clean_accuracy: Tensor
    clean_rejection: Tensor
    """The share of draws in which the clean image is rejected."""
    clean_prediction: Tensor
    output: Tensor
    """This and the rest describe the image once it is projected into budget."""
    prediction: Tensor
    """A class, or -1 if it is rejected."""
    margin: Tensor
    margin_error: Tensor
    """The standard error of that mean over the draws."""
    state: Tensor

    @classmethod
    def pending(cls, count: int) -> "Verdict":
        """For images that the referee has yet to see."""
        values = {
            **dict.fromkeys(("in_budget", "claimed", "broken", "robust"), False),
            **dict.fromkeys(("clean_prediction", "output", "prediction", "state"), REJECT),
        }
        return cls(
            *(
                torch.full((count,), values.get(name, torch.nan), device="cpu")
                for name in cls.__dataclass_fields__
            )
        )

    def __repr__(self) -> str:
        counts = {
            name: int(getattr(self, name).sum()) for name in ("in_budget", "broken", "robust")
        }
        listed = ", ".join(f"{name} {count}" for name, count in counts.items())
        return f"<Verdict: images {len(self.state)}, {listed}>"

    def __getitem__(self, rows: Tensor | slice) -> "Verdict":
        return Verdict(*(column[rows] for column in vars(self).values()))

    def __setitem__(self, rows: Tensor | slice, part: "Verdict") -> None:
        for name, column in vars(self).items():
            column[rows] = getattr(part, name).to(column)

    def to(self, device: torch.device) -> "Verdict":
        return Verdict(*(column.to(device, copy=True) for column in vars(self).values()))

    @property
    def is_pending(self) -> Tensor:
        return self.accuracy.isnan()

    @property
    def clean_correct(self) -> Tensor:
        return self.clean_accuracy > 0.5

    @property
    def non_finite(self) -> Tensor:
        return self.state == State.NON_FINITE

    @property
    def robust_accuracy(self) -> float:
        return mean_of(self.accuracy)

    @property
    def claimed_accuracy(self) -> float:
        """What an evaluation that never checks the budget would report."""
        return mean_of(~self.claimed)

    def breaks(self, other: "Verdict") -> Tensor:
        """Where this one breaks an image that the other leaves standing, and not by luck."""
        return other.accuracy - self.accuracy > _BEYOND_LUCK

    def is_worse_than(self, other: "Verdict") -> Tensor:
        """Worse for the defense: broken, or surely nearer to it. Accuracy never rises by it.

        To take the lower of any two would count a randomized model's bad luck as a break.
        """
        luck = 2 * (self.margin_error.square() + other.margin_error.square()).sqrt()
        nearer = (self.margin < other.margin - luck) & (self.accuracy <= other.accuracy)
        return self.breaks(other) | (nearer & (other.accuracy > 0))
