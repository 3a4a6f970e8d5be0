"""The one gradient loop. A page that draws one image and a run over 10,000 both go through it.

Between drops, an iteration has fixed shapes, reads nothing back from the device, and takes no
Python number that changes, so a GPU can replay it. Finished images stay in the batch, masked, until
a smaller size fits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.moves import Move, PaperMove, Point, Project, Tensors
from dawa_core.backends.model import Answer, Model
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.threat import Threat
from dawa_core.support.batching import drop_interval


class Iterate(NamedTuple):
    iteration: int
    images: Tensor
    answer: Answer


class _Task(NamedTuple):
    """What stays the same from one drop to the next."""

    threat: Threat
    move: Move
    project: Project
    goal: Goal
    loss: Loss
    rank_by: Loss | None
    early_stop: bool
    teams: Tensor | None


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
    move: Move = PaperMove()  # noqa: RUF009 - frozen
    early_stop: bool = True
    rank_by: Loss | None = None
    """What the best iterate has least of, if not the margin."""
    drops: bool = True
    """Finished images leave the batch. Without it, they go on to the last iterate."""
    teams: Tensor | None = None
    """A number for each image. Those that share one all stop at the first break among them."""

    def __post_init__(self) -> None:
        self.rows = torch.arange(len(self.start), device=self.start.device)
        """Which images are in the batch."""
        self.active = torch.ones_like(self.rows, dtype=torch.bool)
        """Which of those are still being attacked."""
        self.best = Candidates.of(self.start)
        """Of the images in the batch."""
        self._dropped: list[tuple[Candidates, Tensor]] = []

    def __iter__(self) -> Iterator[Iterate]:
        model, task = self.model, self._task()
        x, memory = self.start, self.move.memory(self.start)
        counter = torch.arange(self.steps + 1, device=x.device)
        schedule = zip(*self.move.rates(counter, self.steps, self.threat.eps), strict=True)
        for iteration, (i, rates) in enumerate(zip(counter[:-1], schedule, strict=False)):
            x_next, memory, answer, self.best, self.active = model.replays.run(
                _iterate, model, x, memory, i, rates, task, self.best, self.active
            )
            yield Iterate(iteration, x, answer)
            x = x_next
            looks = self.drops and iteration % drop_interval(x.device) == 0
            if looks and (kept := self._drop()) is not None:
                if not len(kept):
                    return
                x, memory, task = x[kept], tuple(each[kept] for each in memory), self._task()
        answer = model.ask(x, task.goal)
        best = replace(self.best, queries=self.best.queries + self.active)
        self.best, self.active = _note(counter[-1], x, answer, task, best, self.active)
        yield Iterate(self.steps, x, answer)

    def result(self) -> Candidates:
        whole = Candidates.of(self.start)
        for part, rows in [*self._dropped, (self.best, self.rows)]:
            whole.merge(part, rows)
        whole.gradients *= self.model.passes
        whole.queries *= self.model.passes
        return whole

    def _task(self) -> _Task:
        rows = self.rows if self._dropped else slice(None)
        project, teams = self.threat.projector(self.originals[rows]), None
        if self.teams is not None:  # Numbered anew, so that each is a place in the batch.
            teams = self.teams[rows].unique(return_inverse=True)[1]
        aim = self.goal[rows], self.loss, self.rank_by
        return _Task(self.threat, self.move, project, *aim, self.early_stop, teams)

    def _drop(self) -> Tensor | None:
        """The places of the images that stay, if the active ones fit a smaller batch."""
        size = self.model.batcher.room_for(int(self.active.sum()))
        if size >= len(self.rows):
            return None
        order = self.active.byte().argsort(descending=True, stable=True)
        kept, gone = order[:size], order[size:]
        self._dropped.append((self.best[gone], self.rows[gone]))
        self.best, self.rows, self.active = self.best[kept], self.rows[kept], self.active[kept]
        return kept


def _iterate(
    model: Model,
    x: Tensor,
    memory: Tensors,
    i: Tensor,
    rates: Tensors,
    task: _Task,
    best: Candidates,
    active: Tensor,
) -> tuple[Tensor, Tensors, Answer, Candidates, Tensor]:
    """Gives the next iterate and memory, the answer at this one, the best, and who goes on."""
    answer = model.ask(x, task.goal, task.loss)
    assert answer.gradient is not None
    direction = task.threat.steepest(answer.gradient)
    best = replace(
        best,
        gradients=best.gradients + active,
        moved=best.moved.logical_or(direction.abs().amax((1, 2, 3))),
        nan_gradient=best.nan_gradient | (active & answer.gradient.sum((1, 2, 3)).isnan()),
    )
    best, active = _note(i, x, answer, task, best, active)
    x, memory = task.move.step(Point(x, answer.gradient, direction, task.project), memory, rates)
    return x, memory, answer, best, active


def _note(
    i: Tensor, x: Tensor, answer: Answer, task: _Task, best: Candidates, active: Tensor
) -> tuple[Candidates, Tensor]:
    """Keep each image's first break or lowest margin. Gives those, and who is still active."""
    margin = task.rank_by(answer.logits, task.goal) if task.rank_by else answer.margin
    first_break = active & answer.broken
    if not task.early_stop:  # Otherwise, no active image has been broken.
        first_break &= best.unbroken
    better = first_break | (active & (margin < best.margin))
    best = replace(
        best,
        images=x.where(better.view(-1, 1, 1, 1), best.images),
        margin=margin.where(better, best.margin),
        success_at=i.where(first_break, best.success_at),
    )
    if task.teams is not None:
        breaks = torch.zeros_like(task.teams).index_add_(0, task.teams, first_break.long())
        active = active & (breaks[task.teams] == 0)
    elif task.early_stop:
        active = active ^ first_break
    return best, active
