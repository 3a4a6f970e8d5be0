"""What an attack can put around a model: averaging, a second opinion, and a surrogate."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dawa_core.backends.model import Answer, Model
from dawa_core.backends.replays import NEVER, Replays
from dawa_core.core.calling import Forward
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.layout import Layout
from dawa_core.support.batching import Batcher
from dawa_core.support.errors import DawaError

EOT_DRAWS = 10


@dataclass(frozen=True)
class _Wrapper:
    inner: Model

    @property
    def layout(self) -> Layout:
        return self.inner.layout

    @property
    def batcher(self) -> Batcher:
        return self.inner.batcher

    @property
    def passes(self) -> int:
        return self.inner.passes

    @property
    def replays(self) -> Replays:
        return NEVER


@dataclass(frozen=True)
class Averaged(_Wrapper):
    """Expectation over transformation (EOT): a randomized model's mean over several draws."""

    draws: int
    draws_by_row: bool = False
    """Each row of a batch gets a draw of its own, so a few images' draws can share one call."""

    @property
    def passes(self) -> int:
        return self.draws * self.inner.passes

    def ask(self, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
        answers = self._each_draw(images, goal, loss)
        logits, margin, _, gradient = next(answers)
        margins = [margin]
        for more in answers:
            logits = logits + more.logits
            margins.append(more.margin)
            if gradient is not None and more.gradient is not None:
                gradient += more.gradient
        margin = torch.stack(margins).mean(0)
        # Fewer than three draws say too little about their spread to stop on.
        luck = 2 * torch.stack(margins).std(0) if self.draws > 2 else torch.inf
        return Answer(logits / self.draws, margin, margin + luck < 0, gradient)

    def _each_draw(self, images: Tensor, goal: Goal, loss: Loss | None) -> Iterator[Answer]:
        count = len(images)
        if not (self.draws_by_row and 0 < count * self.draws <= self.batcher.size):
            yield from (self.inner.ask(images, goal, loss) for _ in range(self.draws))
            return
        rows = torch.arange(count, device=images.device).repeat(self.draws)
        logits, margin, broken, gradient = self.inner.ask(images[rows], goal[rows], loss)
        for start in range(0, len(rows), count):
            own = slice(start, start + count)
            own_gradient = None if gradient is None else gradient[own]
            yield Answer(logits[own], margin[own], broken[own], own_gradient)


@dataclass(frozen=True)
class Confirmed(_Wrapper):
    """An easier output to aim at, whose breaks count only if the real output is broken too."""

    real: Model

    @property
    def replays(self) -> Replays:
        return NEVER if self.real.replays is NEVER else self.inner.replays

    def ask(self, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
        answer = self.inner.ask(images, goal, loss)
        # An accelerator asks about every image, since picking out the few would make it wait.
        rows = answer.broken.nonzero()[:, 0] if images.is_cpu else slice(None)
        if len(labels := goal.labels[rows]):
            real = self.real.ask(images[rows], Goal.of(self.real.layout, labels))
            answer.broken[rows] &= real.broken
        return answer


def with_surrogate(real: Forward, surrogate: Forward) -> Forward:
    """Backward pass differentiable approximation (BPDA): real logits, the surrogate's gradient."""

    def forward(images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = real(images.detach())
        if not images.requires_grad:
            return logits
        followed = surrogate(images)
        if logits.shape != followed.shape:
            raise DawaError("The surrogate must give as many outputs as the model.")
        return logits + (followed - followed.detach())

    return forward
