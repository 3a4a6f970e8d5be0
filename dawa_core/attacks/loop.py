"""The one gradient loop. A page that draws one image and a run over 10,000 both go through it.

Between drops, an iteration has fixed shapes, reads nothing back from the device, and takes no
Python number that changes. Finished images stay in the batch, masked, until a smaller size fits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.dawa import DEFAULT_NU, step, step_size
from dawa_core.backends.model import Answer, Model
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.threat import Threat
from dawa_core.support.batching import drop_interval


class Iterate(NamedTuple):
    iteration: int
    images: Tensor
    answer: Answer


@dataclass
class Ascent:
    """Yields `steps + 1` iterates, the first being `start`, and keeps each image's best."""

    model: Model
    threat: Threat
    originals: Tensor
    start: Tensor
    goal: Goal
    loss: Loss
    steps: int
    nu: float = DEFAULT_NU
    reach: float = 1.0
    """Scales every step. Below 1, the loop refines its start instead of leaving it."""
    early_stop: bool = True
    rank_by: Loss | None = None
    """What the best iterate has least of, if not the margin."""
    drops: bool = True
    """Finished images leave the batch. Without it, they go on to the last iterate."""

    def __post_init__(self) -> None:
        self.rows = torch.arange(len(self.start), device=self.start.device)
        """Which images are in the batch."""
        self.active = torch.ones_like(self.rows, dtype=torch.bool)
        """Which of those are still being attacked."""
        self.best = Candidates.of(self.start)
        """Of the images in the batch."""
        self._dropped: list[tuple[Candidates, Tensor]] = []

    def __iter__(self) -> Iterator[Iterate]:
        originals, goal, x = self.originals, self.goal, self.start
        x_previous, project = x, self.threat.projector(originals)
        counter = torch.arange(self.steps + 1, device=x.device)
        betas = self.reach * step_size(counter, self.steps, self.threat.eps)
        nus = torch.where(counter > 0, self.nu, 1.0)
        for iteration, (i, beta, nu) in enumerate(zip(counter, betas, nus, strict=True)):
            answer = self.model.ask(x, goal, self.loss if iteration < self.steps else None)
            direction = None if answer.gradient is None else self.threat.steepest(answer.gradient)
            self._note(i, x, goal, answer, direction)
            yield Iterate(iteration, x, answer)
            if direction is None:
                return
            x, x_previous = step(x, x_previous, direction, beta, nu, project), x
            looks = self.drops and iteration % drop_interval(x.device) == 0
            if looks and (kept := self._drop()) is not None:
                if not len(kept):
                    return
                originals, goal = originals[kept], goal[kept]
                x, x_previous = x[kept], x_previous[kept]
                project = self.threat.projector(originals)

    def result(self) -> Candidates:
        whole = Candidates.of(self.start)
        for part, rows in [*self._dropped, (self.best, self.rows)]:
            whole.merge(part, rows)
        whole.gradients *= self.model.passes
        whole.queries *= self.model.passes
        return whole

    def _note(
        self, i: Tensor, x: Tensor, goal: Goal, answer: Answer, direction: Tensor | None
    ) -> None:
        best, active = self.best, self.active
        margin = self.rank_by(answer.logits, goal) if self.rank_by else answer.margin
        first_break = active & answer.broken & best.unbroken
        better = first_break | (active & (margin < best.margin))
        best.images = x.where(better.view(-1, 1, 1, 1), best.images)
        best.margin = margin.where(better, best.margin)
        best.success_at = i.where(first_break, best.success_at)
        if answer.gradient is None or direction is None:
            best.queries += active
        else:
            best.gradients += active
            best.moved |= direction.abs().amax((1, 2, 3)) > 0
            best.nan_gradient |= active & answer.gradient.sum((1, 2, 3)).isnan()
        if self.early_stop:
            self.active = active & ~first_break

    def _drop(self) -> Tensor | None:
        """The places of the images that stay, if the active ones fit a smaller batch."""
        size = self.model.batcher.padded(int(self.active.sum()))
        if size >= len(self.rows):
            return None
        order = self.active.byte().argsort(descending=True, stable=True)
        kept, gone = order[:size], order[size:]
        self._dropped.append((self.best[gone], self.rows[gone]))
        self.best, self.rows, self.active = self.best[kept], self.rows[kept], self.active[kept]
        return kept
