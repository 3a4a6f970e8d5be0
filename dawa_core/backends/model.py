"""The model protocol: all that an attack may ask, and how a torch function answers it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dawa_core.backends.replays import NEVER, Replays
from dawa_core.core.calling import Forward
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.layout import Layout, is_broken, margin_of
from dawa_core.support.batching import Batcher, is_out_of_memory
from dawa_core.support.errors import ModelError
from dawa_core.support.text import first_line

# As shares of the largest logit. The referee's own pass might not see a shallower break.
FLOAT32_ROUNDING, FLOAT16_ROUNDING, BFLOAT16_ROUNDING = 1e-5, 3e-3, 2e-2
TOLERATED_ROUNDING = 0.02
"""As a share of what an attack gains. At a tiny ε, half precision's rounding would drown that."""


class Answer(NamedTuple):
    """One row for each image."""

    logits: Tensor
    margin: Tensor
    """0 where the logits are not finite: better for an attack than holding, but no break."""
    broken: Tensor
    """Surely broken: beyond rounding, and beyond the luck of the draws."""
    gradient: Tensor | None


class Model(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def batcher(self) -> Batcher: ...

    @property
    def passes(self) -> int:
        """Passes through the network for each image of a question."""

    @property
    def replays(self) -> Replays:
        """For work that asks this model the same kind of question again and again."""

    def ask(self, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
        """The logits, and with a loss its gradient."""


def ask_again(model: Model, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
    """`model.ask`, in a loop."""
    return model.replays.run(type(model).ask, model, images, goal, loss)


@dataclass(frozen=True)
class TorchModel:
    forward: Forward
    layout: Layout
    batcher: Batcher
    rounding: float = FLOAT32_ROUNDING
    passes: int = 1
    replays: Replays = NEVER

    def ask(self, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
        count, all_logits, gradients = len(images), [], []
        for part in self.batcher.parts(self.batcher.padded(count)):
            rows: slice | Tensor = part
            if part.stop > count:  # The last image fills the batch up.
                rows = torch.arange(part.start, part.stop, device=images.device).clamp(
                    max=count - 1
                )
            with self.batcher.halving(part), torch.set_grad_enabled(loss is not None):
                x = images[rows].detach().requires_grad_(loss is not None)
                z = self.forward(x)
                if loss is not None:
                    own = goal if part == slice(0, count) else goal[rows]
                    gradients.append(gradient_of(loss(z, own), x).contiguous())
                all_logits.append(z.detach())
        logits, gradient = _joined(all_logits, count), _joined(gradients, count) if loss else None
        return Answer(logits, *self._assess(logits, goal), gradient)

    def _assess(self, logits: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        margin, size = margin_of(logits, goal.safe), logits.abs().amax(1)
        # Beyond rounding, the margin's sign says who wins. It is false for NaN and infinity.
        broken = margin < -self.rounding * size
        if self.rounding == FLOAT32_ROUNDING:  # Then an exact tie, as of votes, is no accident.
            broken = is_broken(logits, goal.safe).where(margin == 0, broken)
        return margin.where(size < torch.inf, 0), broken


def _joined(batches: list[Tensor], count: int) -> Tensor:
    return (torch.cat(batches) if batches[1:] else batches[0])[:count]


def gradient_of(values: Tensor, images: Tensor) -> Tensor:
    try:
        return torch.autograd.grad(values.sum(), images)[0]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"The model's backward pass fails: {first_line(error)}") from error
