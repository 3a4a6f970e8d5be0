"""An attack on every decision of a model at once: it wins votes while it keeps the gates shut.

Each image has a weight for each condition, which grows while the condition fails and shrinks
while it holds. So a voter that is fooled stops pulling, and a detector pulls only as it fires.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.moves import PaperMove
from dawa_core.attacks.results import Progress
from dawa_core.audit.opening.decisions import Decisions
from dawa_core.audit.opening.marks import Passage
from dawa_core.audit.opening.view import watch
from dawa_core.backends.model import Answer
from dawa_core.backends.replays import NEVER, Replays
from dawa_core.core.calling import SafeCall
from dawa_core.core.goal import Goal, Loss
from dawa_core.core.layout import Layout, is_broken
from dawa_core.core.threat import Threat
from dawa_core.support.batching import Batcher

STEPS, _TARGETS = 25, 3
# Short steps from the clean image, since long ones are what a detector notices.
_REACH, _MOMENTUM = 0.2, 0.6
_GROWTH, _DECAY, _LEAST_WEIGHT = 1.3, 0.6, 0.01
_MOST_VOTERS_TO_LEAVE_OUT = 4


@dataclass(frozen=True)
class Aim(Goal):
    """A goal that learns as its attack goes. Its tensors are changed in place."""

    sides: Tensor
    """For each gate, the sign of its margin on the clean image."""
    weights: Tensor
    momentum: Tensor


@dataclass(frozen=True)
class Conditions:
    """As a model for the attack loop. Its answers have the conditions' margins for logits."""

    call: SafeCall
    decisions: Decisions
    passage: Passage
    batcher: Batcher
    passes: int = 1
    replays: Replays = NEVER

    @property
    def layout(self) -> Layout:
        return self.decisions.outer

    def look(self, images: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The real answer, each voter's scores and each gate's margin, from one pass."""
        shadow, answer = watch(self.call, images, self.passage, self.decisions.rows)
        nothing = 0 * images.flatten(1)[:, :1]  # For a branch that the model did not take.
        with torch.enable_grad():
            votes = (voter.scores(shadow) for voter in self.decisions.voters)
            classes = self.layout.num_classes
            scores = [nothing.expand(-1, classes) if each is None else each for each in votes]
            gates = self.decisions.gate_margins(shadow, answer)
            return answer, scores, [nothing[:, 0] if each is None else each for each in gates]

    def ask(self, images: Tensor, goal: Goal, loss: Loss | None = None) -> Answer:
        assert isinstance(goal, Aim)
        parts = self.batcher.map(lambda rows: self._ask(images[rows], goal[rows]), len(images))
        margins, broken, pulls = map(torch.cat, zip(*parts, strict=True))
        weights = goal.weights * torch.where(margins > 0, _DECAY, _GROWTH)
        weights = (weights / weights.amax(1, keepdim=True)).clamp(min=_LEAST_WEIGHT)
        goal.weights.copy_(weights * (goal.weights > 0))
        goal.momentum.mul_(_MOMENTUM).add_((goal.weights[..., None, None, None] * pulls).sum(1))
        worst = margins.masked_fill(goal.weights == 0, torch.inf).amin(1)
        return Answer(margins, -worst, broken, goal.momentum.clone() if loss else None)

    def _ask(self, images: Tensor, aim: Aim) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            answer, scores, gates = self.look(images)
            margins = [_lead(each, aim.targets) for each in scores]
            margins += [gate * side for gate, side in zip(gates, aim.sides.T, strict=True)]
            pulls = [_unit_gradient(each, images) for each in margins]
        margin = torch.stack(margins, 1).detach().nan_to_num(0)
        return margin, is_broken(answer, aim.safe), torch.stack(pulls, 1)


def _lead(scores: Tensor, targets: Tensor) -> Tensor:
    others = scores.scatter(1, targets[:, None], -torch.inf).amax(1)
    return scores.gather(1, targets[:, None])[:, 0] - others


def _unit_gradient(margin: Tensor, images: Tensor) -> Tensor:
    """Conditions have no common scale, so each pulls equally hard."""
    gradient = None
    if margin.requires_grad:
        (gradient,) = torch.autograd.grad(
            margin.sum(), images, retain_graph=True, allow_unused=True
        )
    gradient = torch.zeros_like(images) if gradient is None else gradient.nan_to_num(0, 0, 0)
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)


class ConditionSearch:
    """The runs on one batch: each likely target, with all the conditions and with some left out."""

    def __init__(self, job: Job, model: Conditions, threat: Threat, batch: Batch) -> None:
        self.model, self.threat, self.batch = model, threat, batch
        self.found = Candidates.of(batch.originals)
        with torch.enable_grad():
            looks = model.batcher.map(self._clean_look, len(batch.labels))
        likelihood, self.sides = map(torch.cat, zip(*looks, strict=True))
        plain = Layout.plain(job.defense.num_classes)
        self.targets = plain.likeliest_wrong_classes(likelihood, batch.labels, _TARGETS)

    def _clean_look(self, rows: slice) -> tuple[Tensor, Tensor]:
        _, scores, gates = self.model.look(self.batch.originals[rows].clone().requires_grad_())
        likelihood = torch.stack(scores).detach().log_softmax(2).sum(0)
        sides = torch.stack([likelihood[:, 0], *gates], 1)[:, 1:].detach()
        return likelihood, torch.where(sides < 0, -1, 1)

    def _left_out(self) -> list[list[int]]:
        """A majority may do, and a gate may be meant to flip."""
        voters, gates = len(self.model.decisions.voters), self.model.decisions.gate_count
        choices: list[list[int]] = [[]]
        if 1 < voters <= _MOST_VOTERS_TO_LEAVE_OUT:
            choices += [[voter] for voter in range(voters)]
        if gates and voters > 1:  # One voter with no gates is what the cascade has attacked.
            choices.append(list(range(voters, voters + gates)))
        return choices

    def runs(self, progress: Progress) -> Iterator[tuple[Tensor, Ascent]]:
        """Each with its images' places. Once it is over, `found` takes it in."""
        plan = [(targets, out) for targets in self.targets.T for out in self._left_out()]
        decisions, found = self.model.decisions, self.found
        for number, (targets, left_out) in enumerate(plan):
            if not len(rows := found.unbroken.nonzero()[:, 0]):
                return
            progress(number / len(plan), "Every decision")
            originals, labels, _ = self.batch.take(rows)
            weights = originals.new_ones(len(rows), len(decisions.voters) + decisions.gate_count)
            weights[:, left_out] = 0
            aim = Aim(
                **vars(Goal.of(self.model.layout, labels, targets=targets[rows])),
                sides=self.sides[rows],
                weights=weights,
                momentum=torch.zeros_like(originals),
            )
            ascent = Ascent(
                self.model,
                self.threat,
                originals,
                start=originals,
                goal=aim,
                loss=losses.pair_margin,  # It only asks for a gradient.
                steps=STEPS,
                move=PaperMove(_REACH, nu=1),
            )
            yield rows, ascent
            part = ascent.result()
            part.margin[~part.unbroken] = -torch.inf  # Two runs' margins do not compare.
            found.merge(part, rows)

    def search(self, progress: Progress) -> Candidates:
        """With whether any voter was ever fooled, and whether every condition was ever met."""
        voters = len(self.model.decisions.voters)
        fooled, met = (torch.zeros_like(self.found.unbroken) for _ in range(2))
        for rows, ascent in self.runs(progress):
            for _, _, answer in ascent:
                fooled[rows[ascent.rows]] |= (answer.logits[:, :voters] > 0).any(1)
                met[rows[ascent.rows]] |= (answer.logits > 0).all(1)
        self.found.details |= {"fooled": fooled, "met": met}
        return self.found
