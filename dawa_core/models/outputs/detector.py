"""A detector that is a score with a threshold, as one more output that rejects."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor, nn

from dawa_core.core.defense import Defense, require_defense
from dawa_core.support.errors import DawaError

Suspicion = Callable[[Tensor, Tensor], Tensor]
"""From a batch's images and logits to one number for each image."""


class WithDetector(nn.Module):
    """The classifier's logits, then one that is the largest just when the score is too high."""

    def __init__(self, classifier: nn.Module, score: Suspicion, threshold: float) -> None:
        super().__init__()
        self.classifier, self.score = classifier, score
        self.threshold = threshold

    @property
    def weight_hash(self) -> str:
        """Joins the weights' hash, so that a run with another detector is another run."""
        return f"{getattr(self.score, '__name__', type(self.score).__name__)} > {self.threshold!r}"

    def forward(self, images: Tensor) -> Tensor:
        # A copy, since the classifier may normalise its input in place.
        logits = self.classifier(images.clone())
        scores = self.score(images, logits)
        if not isinstance(scores, Tensor) or scores.numel() != len(images):
            raise DawaError("The detector's score must be a tensor with one number for each image.")
        excess, top = (
            scores.reshape(-1, 1).to(logits) - self.threshold,
            logits.amax(1, keepdim=True),
        )
        reject = top + excess
        # Rounding can swallow a small excess, and the tie would accept the image.
        swallowed = (excess > 0) & (reject <= top)
        nudge = (top.abs().detach() + 1) * torch.finfo(top.dtype).eps
        return torch.cat([logits, reject + swallowed * nudge], 1)


def add_detector(defense: Defense, score: Suspicion, threshold: float) -> Defense:
    """The defense, rejecting each image whose `score(images, logits)` is above `threshold`.

    Attacks follow the score's gradient, so write it in torch operations or as a module.
    """
    require_defense(defense)
    if not callable(score):
        raise DawaError("score must be a function or a module, of the images and the logits.")
    if not isinstance(threshold, Real | Tensor) or not math.isfinite(threshold):
        raise DawaError(f"The threshold must be a finite number, not {threshold!r}.")

    def guarded(module: nn.Module) -> nn.Module:
        return WithDetector(module, score, float(threshold))

    return Defense.around(
        defense,
        guarded(defense.network),
        f"{defense.name} with a detector",
        outputs=[*defense.layout.outputs, None],
        surrogate=None if defense.surrogate is None else guarded(defense.surrogate),
        smooth=None if defense.smooth is None else guarded(defense.smooth),
    )
