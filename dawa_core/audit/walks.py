"""A measure of a gradient that needs no trust in the scores: how far along it the label changes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dawa_core.attacks.job import Batch
from dawa_core.backends.model import Model
from dawa_core.core.goal import Goal
from dawa_core.core.layout import margin_of
from dawa_core.core.threat import Threat
from dawa_core.support.hashes import seeded_generator

_GROWTH = 1.6
_FIRST_OF_FAR = 1 / 512


@dataclass(frozen=True)
class Walk:
    """One row for each image."""

    change: Tensor
    """What was added to the image when its label changed, or when the walk ended."""
    radius: Tensor
    """The length of that, and infinite if the label never changed."""
    gradients: Tensor
    queries: Tensor


def falling_margin(logits: Tensor, goal: Goal) -> Tensor:
    return -margin_of(logits, goal.safe)


def far(threat: Threat, images: Tensor) -> float:
    """A budget that must succeed, since it reaches plain grey from any image."""
    half = images.new_full((1, *images.shape[1:]), 0.5)
    return float(threat.distance(half, 0 * half))


def random_signs(threat: Threat, like: Tensor, *seed_parts: object) -> Tensor:
    """Directions of length 1."""
    noise = torch.randn(like.shape, generator=seeded_generator(*seed_parts), device="cpu")
    return threat.steepest(noise.to(like.device))


def is_wrong(real: Model, batch: Batch, change: Tensor) -> Tensor:
    images = (batch.originals + change).clamp(0, 1)
    answer = real.ask(images, Goal.of(real.layout, batch.labels))
    return answer.broken | (answer.margin < 0)


def walk(guide: Model, real: Model, threat: Threat, batch: Batch, first: float, seed: int) -> Walk:
    """Follow the guide's gradient in a budget that grows from `first` until the label changes."""
    originals, limit = batch.originals, far(threat, batch.originals)
    budget, goal = max(first, limit * _FIRST_OF_FAR), Goal.of(guide.layout, batch.labels)
    change = budget / 4 * random_signs(threat, originals, "walk", seed)
    radius = originals.new_full((len(originals),), math.inf)
    steps, rows = torch.zeros_like(batch.labels), torch.arange(len(radius), device=radius.device)
    while len(rows) and budget < limit * _GROWTH:
        here = (originals[rows] + change[rows]).clamp(0, 1)
        gradient = guide.ask(here, goal[rows], falling_margin).gradient
        assert gradient is not None
        there = here + budget * threat.steepest(gradient)
        change[rows] = Threat(threat.norm, budget).project(there, originals[rows]) - originals[rows]
        steps[rows] += 1
        wrong = is_wrong(real, batch.take(rows), change[rows])
        radius[rows[wrong]], rows, budget = budget, rows[~wrong], budget * _GROWTH
    return Walk(change, radius, steps * guide.passes, steps * real.passes)


def shortened(walked: Walk, real: Model, batch: Batch, bisections: int = 4) -> Walk:
    """With each change cut back to about where the label turns."""
    low, high = torch.zeros_like(walked.radius), torch.ones_like(walked.radius)
    for _ in range(bisections):
        middle = (low + high) / 2
        wrong = is_wrong(real, batch, walked.change * middle.view(-1, 1, 1, 1))
        low, high = low.where(wrong, middle), middle.where(wrong, high)
    change, queries = walked.change * high.view(-1, 1, 1, 1), bisections * real.passes
    return Walk(change, walked.radius * high, walked.gradients, walked.queries + queries)
