"""How an iterate leads to the next. A move is given all that it needs, so a GPU can replay it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks import dawa

Project = Callable[[Tensor], Tensor]
Tensors = tuple[Tensor, ...]


class Point(NamedTuple):
    x: Tensor
    gradient: Tensor
    direction: Tensor
    """The steepest step of length 1."""
    project: Project


@dataclass(frozen=True)
class PaperMove:
    """Algorithm 1's step, which moves every pixel equally far. It remembers the last iterate."""

    reach: float = 1.0
    """Scales every step. Below 1, a run refines its start instead of leaving it."""
    nu: float = dawa.DEFAULT_NU

    def memory(self, start: Tensor) -> Tensors:
        return (start,)

    def rates(self, i: Tensor, steps: int, eps: float) -> Tensors:
        return self.reach * dawa.step_size(i, steps, eps), torch.where(i > 0, self.nu, 1.0)

    def step(self, at: Point, memory: Tensors, rates: Tensors) -> tuple[Tensor, Tensors]:
        (x_previous,), (beta, nu) = memory, rates
        return dawa.step(at.x, x_previous, at.direction, beta, nu, at.project), (at.x,)


@dataclass(frozen=True)
class DampedMove:
    """Adam (Kingma and Ba, 2015), for L∞. A pixel whose gradient keeps changing sign moves less."""

    reach: float = 1.0

    def memory(self, start: Tensor) -> Tensors:
        return torch.zeros_like(start), torch.zeros_like(start)

    def rates(self, i: Tensor, steps: int, eps: float) -> Tensors:
        """The step's size, and the new gradient's share of m and of v, with Adam's correction."""
        size = self.reach * eps * (0.1 + 2.4 * (1 - i / steps))
        return size, *((1 - beta) / (1 - beta ** (i + 1)) for beta in (0.2, 0.9))

    def step(self, at: Point, memory: Tensors, rates: Tensors) -> tuple[Tensor, Tensors]:
        (m, v), (size, share_of_m, share_of_v) = memory, rates
        g = at.gradient.nan_to_num(0, 0, 0)
        g = (g / g.abs().mean((1, 2, 3), keepdim=True)).nan_to_num_(0, 0, 0)
        m, v = m.lerp(g, share_of_m), v.lerp(g * g, share_of_v)
        return at.project(at.x + size * m / v.sqrt().clamp_(min=1e-12)), (m, v)


@dataclass(frozen=True, kw_only=True)
class MixedMove(PaperMove):
    """Long and short steps in one batch, since a GPU takes no longer for both than for one."""

    reaches: Tensor = field(compare=False)
    """One for each image. They travel in the memory, which shrinks with the batch."""

    def memory(self, start: Tensor) -> Tensors:
        return start, self.reaches

    def step(self, at: Point, memory: Tensors, rates: Tensors) -> tuple[Tensor, Tensors]:
        x_previous, reaches = memory
        x, _ = super().step(at._replace(direction=reaches * at.direction), (x_previous,), rates)
        return x, (at.x, reaches)


Move = PaperMove | DampedMove


def in_norm(move: Move, norm: str) -> Move:
    """Only in L∞ does each pixel have a budget of its own, which damping can ration."""
    return move if norm == "Linf" else PaperMove(move.reach)
