"""A model's logits on labelled images, clean and after a short attack that needs no layout."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from dawa_core.core.defense import Defense
from dawa_core.support.batching import Batcher, is_out_of_memory
from dawa_core.support.devices import reproducible
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

STEPS = 6
_LONGEST_STEP = 4 / 255
# A step aims a little past the boundary, which is curved.
_OVERSHOOT = 1.2


@dataclass(frozen=True)
class Responses:
    """One row for each image, on the CPU."""

    labels: Tensor
    clean: Tensor
    """The logits."""
    attacked: Tensor
    """The logits where another output first won, or where the attack ended."""

    @classmethod
    def of(cls, labels: Tensor, clean: Tensor, attacked: Tensor | None = None) -> "Responses":
        both = clean, clean if attacked is None else attacked
        clean, attacked = (each.cpu().float().nan_to_num(0, 0) for each in both)
        # Masked outputs are often -inf, which would drown every correlation.
        lowest = clean.masked_fill(clean == torch.finfo(clean.dtype).min, 0).min()
        return cls(labels.cpu(), clean.clamp(min=lowest), attacked)

    @property
    def width(self) -> int:
        return self.clean.shape[1]

    @cached_property
    def winner(self) -> Tensor:
        return self.clean.argmax(1)

    @cached_property
    def challengers(self) -> Tensor:
        """Two rows: the strongest output beside the clean winner, when clean and when attacked.

        Where all the others tie, as in a one-hot answer, there is none, and this is the winner.
        """
        rows = []
        for logits in (self.clean, self.attacked):
            strength, output = logits.scatter(1, self.winner[:, None], -torch.inf).max(1)
            rows.append(output.where(strength > logits.amin(1), self.winner))
        return torch.stack(rows)

    @cached_property
    def profiles(self) -> Tensor:
        """A column for each output. The product of two is their correlation within classes.

        Across classes, look-alikes correlate as a class and its dummy do.
        """
        centred = self.clean.double() - self.clean.double().mean(1, keepdim=True)
        centred = centred - centred.mean(0)
        _, rows, counts = self.labels.unique(return_inverse=True, return_counts=True)
        sums = centred.new_zeros(len(counts), self.width).index_add(0, rows, centred)
        # With the 1, the only image of a class still counts.
        return F.normalize(centred - (sums / (counts[:, None] + 1))[rows], dim=0).float()

    def count(self, outputs: Tensor) -> Tensor:
        """How many images of each class (a row) have each output (a column) in `outputs`.

        Only classes with images have a row, so that it is never larger than the logits.
        """
        present, rows = self.labels.unique(return_inverse=True)
        cells = (rows * self.width + outputs).bincount(minlength=len(present) * self.width)
        return cells.view(len(present), self.width)

    @cached_property
    def takeover_shares(self) -> Tensor:
        """As `count`, how often each output wins or is next to: when clean, and when attacked."""
        wins = self.count(self.winner)
        both = [(wins + self.count(row)).float() for row in self.challengers]
        return torch.stack(both) / wins.sum(1, keepdim=True)


def respond(defense: Defense, images: Tensor, labels: Tensor, steps: int = STEPS) -> Responses:
    """The attack pushes each image until another output wins."""
    draws = RandomStream("outputs")
    with torch.inference_mode(False), torch.enable_grad(), reproducible(defense.device):
        parts = Batcher(images, defense.device).map(
            lambda rows: _push(defense, images[rows].float().clone(), steps, draws), len(images)
        )
        clean, attacked = torch.cat(parts, 1)
    return Responses.of(labels, clean, attacked)


def _push(defense: Defense, images: Tensor, steps: int, draws: RandomStream) -> Tensor:
    """The clean logits, stacked on the attacked ones."""
    clean = defense.logits(images, draws)
    attacked, winner = clean.clone(), clean.argmax(1)
    rows = torch.arange(len(images), device=images.device)
    for _ in range(steps):
        try:
            images = _step_away(defense, images, winner[rows, None], draws)
        except (DawaError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            break  # The model has no gradient, so the clean logits are all the evidence.
        attacked[rows] = defense.logits(images, draws)
        standing = attacked[rows].argmax(1) == winner[rows]
        rows, images = rows[standing], images[standing]
        if not len(rows):
            break
    return torch.stack([clean, attacked])


def _step_away(defense: Defense, images: Tensor, winner: Tensor, draws: RandomStream) -> Tensor:
    """A sign step just long enough, on a linear model, to lose the winner its lead."""
    logits = defense.logits(images.requires_grad_(), draws)
    own, others = logits.gather(1, winner)[:, 0], logits.scatter(1, winner, -torch.inf)
    # It has the direction of the cross-entropy's gradient, and cannot saturate.
    loss = (others.logsumexp(1) - own).sum()
    gradient = torch.autograd.grad(loss, images)[0].nan_to_num(0, 0, 0)
    length = _OVERSHOOT * (own - others.amax(1)).detach() / gradient.abs().sum((1, 2, 3))
    length = length.nan_to_num(0).clamp(0, _LONGEST_STEP).view(-1, 1, 1, 1)
    return (images.detach() + length * gradient.sign()).clamp(0, 1)
