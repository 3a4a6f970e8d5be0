"""Checks on the gradient that the audit followed, made on images that it left standing.

They set the gradient against what the model then does, and none trusts the size of a score.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dawa_core.attacks.job import Batch, Job
from dawa_core.audit.cascade import gap
from dawa_core.audit.walks import Walk, far, is_wrong, random_signs, shortened, walk
from dawa_core.backends.model import Answer
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.threat import Threat

# On the bundled defenses, the slope is over 0.5 and the overestimate at most 2.
_LEAST_SLOPE, _MOST_OVERESTIMATE = 0.25, 10
# A bridge promises more than JPEG or a coarse code lets through, and is a sound guide all the same.
_LEAST_BRIDGED_SLOPE = 0.1
# As shares of the whole range. A step must outweigh float32's rounding or, over a bridge, that of
# 8-bit levels. It is no longer than need be, since an ImageNet model curves within half a level.
_SHORTEST_STEP, _SHORTEST_BRIDGED_STEP, _LONGEST_STEP = 2**-14, 2**-7, 2**-6
_RIVAL_REACH, _RANDOM_RIVALS = 1.25, 3
# In fewer dimensions, a random direction is often as good as the gradient.
_MANY_VALUES = 256
_DRAWS = 3
_BISECTIONS = 8
# Shares of the way to the boundary. With one left, an honest margin has about that share left too.
_WAYS_LEFT, _MOST_TIMES_THAT = (2**-6, 2**-4), 4


@dataclass
class Checks:
    job: Job
    threat: Threat
    batch: Batch
    seed: int
    bridged: bool = False
    rejects: bool = False
    """A network that was trained to notice a step of an attack's size curves within one."""

    def __post_init__(self) -> None:
        self.gradients = torch.zeros_like(self.batch.labels)
        self.queries = torch.zeros_like(self.batch.labels)
        self._real = self.job.model.real_model(self.seed, _DRAWS)
        self._far = far(self.threat, self.batch.originals)
        least = self._far * (_SHORTEST_BRIDGED_STEP if self.bridged else _SHORTEST_STEP)
        step = self.threat.eps / (16 if self.rejects else 4)
        self._step = min(max(step, least), self._far * _LONGEST_STEP)
        noise = random_signs(self.threat, self.batch.originals, "checks", self.seed)
        self._here = (self.batch.originals + self._step / 2 * noise).clamp(0, 1)
        layout, labels = self.job.model.guide(self.seed).layout, self.batch.labels
        self._goal = Goal.of(layout, labels)
        logits = self._ask(self._here).logits.nan_to_num()
        runner_up = logits.masked_fill(self._goal.safe, -torch.inf).argmax(1)
        # Two fixed outputs, since a step may cross from a class to its dummy.
        best_safe = logits.masked_fill(~self._goal.safe, -torch.inf).argmax(1, keepdim=True)
        only = torch.zeros_like(self._goal.safe).scatter(1, best_safe, True)
        self._goal = replace(self._goal, safe=only, target_outputs=runner_up)
        self._gap = gap(logits, self._goal)

    def wrong_slope(self) -> str | None:
        """The evidence, if the check near the image fails. Any fails if it does in most tries."""
        share = _median(self.slopes())
        if share < (_LEAST_BRIDGED_SLOPE if self.bridged else _LEAST_SLOPE):
            moved = "went the other way" if share < -0.01 else f"moved {abs(share):.0%} of that"
            step = self.threat.format(2 * self._step)
            return f"The gradient promised a change over a step of {step}, and the margin {moved}."
        return None

    def poor_guide(self) -> str | None:
        """The evidence of the first check on the way to the boundary that fails."""
        count = len(self.batch.labels)
        if 2 * (held := int(self._walked.radius.isinf().sum())) > count:
            return (
                f"With a budget of {self.threat.format(self._far)}, enough to erase the picture, "
                f"the gradient still changed no label in {held} of {count} tries."
            )
        if (times := _median(self.overestimates())) > _MOST_OVERESTIMATE:
            return (
                f"The gradient puts the boundary {times:,.0f} times as far away as where the label "
                "really changed."
            )
        if 2 * (matched := int(self.rivalled().sum())) > count:
            return (
                f"In {matched} of {count} tries, the reversed gradient or random noise changed the "
                "label about as soon as the gradient did."
            )
        return None

    def slopes(self) -> Tensor:
        """How far the margin moves over a step of an attack's size, against the promise."""
        step = self._step * self.threat.steepest(self._gradient)
        up, down = (self._here + step).clamp(0, 1), (self._here - step).clamp(0, 1)
        promised = (self._gradient * (up - down)).sum((1, 2, 3))
        moved = gap(self._ask(up).logits, self._goal) - gap(self._ask(down).logits, self._goal)
        return (moved / promised)[promised > 0]  # A zero gradient has a finding of its own.

    def overestimates(self) -> Tensor:
        """Where the gradient puts the boundary, against where a walk along it met it."""
        steepness = (self._gradient * self.threat.steepest(self._gradient)).sum((1, 2, 3))
        radius = self._walked.radius
        return (self._gap / steepness / radius)[(steepness > 0) & radius.isfinite()]

    def rivalled(self) -> Tensor:
        """Whether a direction that knows nothing changes the label about as soon."""
        change, radius = self._walked.change, self._walked.radius
        rivals = [-change]
        for number in range(_RANDOM_RIVALS if change[0].numel() >= _MANY_VALUES else 0):
            noise = random_signs(self.threat, change, "rival", self.seed, number)
            rivals.append(radius.clamp(max=self._far).view(-1, 1, 1, 1) * noise)
        self.queries += len(rivals) * self._real.passes
        wrong = [is_wrong(self._real, self.batch, _RIVAL_REACH * each) for each in rivals]
        return torch.stack(wrong).any(0) | radius.isinf()

    def jump(self) -> float:
        """The margin just short of where the label changes, if it is far from 0 there. Else 0."""
        if self.job.model.randomized:
            return 0
        clean, *near = (self._margin_along(1 - left) for left in (1, *_WAYS_LEFT))
        for left, margin in zip(_WAYS_LEFT, near, strict=True):
            if _median(margin / clean) > _MOST_TIMES_THAT * left:
                return float(margin.max())
        return 0

    def _margin_along(self, share: float) -> Tensor:
        """On the walks that changed the label."""
        images = self.batch.originals + share * self._walked.change
        guide = self.job.model.guide(self.seed)
        self.queries += guide.passes
        margin = guide.ask(images.clamp(0, 1), Goal.of(guide.layout, self.batch.labels)).margin
        return margin[self._walked.radius.isfinite()]

    @cached_property
    def _gradient(self) -> Tensor:
        total = self._ask(self._here, gap).gradient
        assert total is not None
        return total.nan_to_num(0, 0, 0) / self.job.model.guide(self.seed, _DRAWS).passes

    @cached_property
    def _walked(self) -> Walk:
        guide, first = self.job.model.guide(self.seed, _DRAWS), min(2 * self.threat.eps, self._far)
        walked = walk(guide, self._real, self.threat, self.batch, first, self.seed)
        walked = shortened(walked, self._real, self.batch, _BISECTIONS)
        self.gradients += walked.gradients
        self.queries += walked.queries
        return walked

    def _ask(self, images: Tensor, loss: Loss | None = None) -> Answer:
        # A new one repeats a randomized model's draws.
        guide = self.job.model.guide(self.seed, _DRAWS)
        (self.queries if loss is None else self.gradients).add_(guide.passes)
        return guide.ask(images, self._goal, loss)


def _median(values: Tensor) -> float:
    """NaN with no values, which fails no check."""
    return float(values.cpu().nanmedian())
