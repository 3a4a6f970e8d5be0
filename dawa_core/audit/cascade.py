"""The audit's gradient stages: short runs on many (image, target) pairs, long runs on the close.

A target is one output: a class and its dummy are reached by different perturbations, so each gets
its own runs. A pair's *gap* is how far the true class leads its target, and its *drop* is how much
of the clean gap the attack has closed. Their ratio ignores the logits' scale, and says whether more
effort can pay. benchmarks/cascade_study.py measures that, and the thresholds come from it.
"""

import time
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.outcomes import MOST_LEADS, Leads, StageRecord
from dawa_core.attacks.results import Progress, part_of
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat

TARGETS = 9
_LEAST_GROUP, _BATCHES_IN_A_GROUP = 64, 2
_ALL = 2**31
_SHARPER = 6
# As a share of the drop. At a tiny ε, bfloat16's rounding would drown what the attack gains.
_TOLERATED_ROUNDING = 0.02


@dataclass(frozen=True)
class Round:
    name: str
    steps: int
    """With none, it takes one gradient for each pair, to see what that promises."""
    closeness: float
    """A pair takes part while its gap is under this share of its drop."""
    reach: float = 1.0
    fresh_start: bool = False
    exact: bool = False
    """In float32 and with a sharper α, for margins within rounding of the boundary."""
    newcomers: int = 0
    """If set, it takes only this many of each image's untried pairs, those that promise most."""
    ranks: slice = field(default_factory=lambda: slice(None))
    """Which of each image's targets, the likeliest being 0."""
    from_clean: bool = False
    needs_reject: bool = False
    """It runs only on a model that can reject."""


ROUNDS = [
    Round("Likeliest targets", 4, torch.inf, fresh_start=True, newcomers=2),
    Round("Other targets", 0, torch.inf, newcomers=_ALL),
    Round("Other targets", 3, torch.inf, reach=0.6, newcomers=2),
    Round("Other targets", 3, 0.7, reach=0.6, newcomers=4),
    Round("Promising targets", 10, 0.3, reach=0.5),
    Round("Close margins", 30, 0.1, fresh_start=True),
    Round("Closest margins", 80, 0.03, exact=True),
]
# Long steps and random starts are what a detector notices, so above they can all end in rejection,
# with a gap that says nothing. Short steps from the clean image stay under its threshold.
_past_detector = partial(Round, "Past the detector", reach=0.25, needs_reject=True)
ROUNDS += [
    _past_detector(30, torch.inf, from_clean=True, ranks=slice(1)),
    _past_detector(10, torch.inf, from_clean=True, ranks=slice(1, None)),
    _past_detector(30, 0.5),
    _past_detector(80, 0.1, exact=True),
]


def gap(logits: Tensor, goal: Goal) -> Tensor:
    """How far the best safe logit leads the target output. 0 where the logits are not finite."""
    best_safe = logits.where(goal.safe, -torch.inf).amax(1)
    return (best_safe - logits.gather(1, goal.target_outputs[:, None])[:, 0]).nan_to_num(0, 0, 0)


class Cascade:
    """The state of one batch. `found` holds each image's answer, checked on the real output."""

    def __init__(
        self,
        job: Job,
        threat: Threat,
        batch: Batch,
        c: float,
        seed: int,
        jump: float = 0.0,
        targets: Tensor | None = None,
    ) -> None:
        """`targets` has a row of outputs for each image. The default is its likeliest ones."""
        self.exact, self.fast = job.model.guide(seed), job.model.guide(seed, rough=True)
        self.real, self.randomized = job.model.real_model(seed), job.model.randomized
        self.threat, self.batch, self.seed = threat, batch, seed
        self.jump = jump
        """The gap at which the label changes, on a model whose scores jump there."""
        self.found = Candidates.of(batch.originals)
        self._rounds_run, layout = 0, self.exact.layout
        clean = job.clean_logits(self.exact, batch).nan_to_num()
        ranked = targets
        if ranked is None:
            ranked = layout.likeliest_wrong_outputs(clean, batch.labels, TARGETS)
        # Pairs lie rank by rank, so that an image's likelier targets are tried first.
        self.image = torch.arange(len(clean), device=clean.device).repeat(ranked.shape[1])
        self.goal = Goal.of(layout, batch.labels[self.image], c, target_outputs=ranked.T.flatten())
        self.clean_gap = gap(clean[self.image], self.goal)
        self.gap = torch.full_like(self.clean_gap, torch.inf)
        self.gain = torch.zeros_like(self.gap)
        """What each pair's last round took off its gap, as a share of its drop."""
        self.promise = torch.zeros_like(self.gap)
        """The drop that each pair's first gradient promises."""
        self.points: dict[int, Tensor] = {}
        """Where a pair goes on from. Most never have one, since their image breaks first."""

    @property
    def closeness(self) -> Tensor:
        gap, drop = (
            x.view(-1, len(self.batch.labels)) for x in (self.gap, self.clean_gap - self.gap)
        )
        # A few steps can miss by bad luck, so a pair is credited with its image's best pair's drop.
        drop = drop.maximum(drop.gather(0, gap.argmin(0, keepdim=True)))
        return ((gap - self.jump) / drop.clamp(min=1e-30)).nan_to_num(0).flatten()

    def closest_pairs(self) -> Tensor:
        """The best pair of each standing image, the closest first."""
        closeness, rank = self.closeness.view(-1, len(self.batch.labels)).min(0)
        rows = self.found.unbroken.nonzero()[:, 0]
        rows = rows[closeness[rows].argsort()]
        return rank[rows] * len(self.batch.labels) + rows

    def candidates(self) -> Candidates:
        """What was found, with what the later stages need to know of each survivor."""
        found, pairs = self.found, self.closest_pairs()
        drop = (self.clean_gap - self.gap) / self.clean_gap.clamp(min=1e-30)
        for name, of_pairs in {"closeness": self.closeness, "gain": self.gain}.items():
            found.details[name] = torch.zeros_like(found.margin)
            found.details[name][self.image[pairs]] = of_pairs[pairs]
        found.details["progress"] = drop.view(-1, len(found.margin)).amax(0)
        pairs = pairs[self.gap[pairs] > 0][:MOST_LEADS]
        found.leads = Leads(
            positions=self.batch.positions[self.image[pairs]].cpu(),
            closeness=self.closeness[pairs].cpu(),
            targets=self.goal.target_outputs[pairs].cpu(),
            gaps=self.gap[pairs].cpu(),
            points=self._points_of(pairs).cpu(),
        )
        return found

    def choose(self, plan: Round) -> Tensor:
        # A pair that gained much last time may gain as much again.
        hopeful = self.closeness <= plan.closeness + self.gain / 2
        if plan.newcomers:
            hopeful = self._newcomers(plan)
        hopeful &= bool(self.goal.layout.rejects) or not plan.needs_reject
        ranked = torch.zeros_like(hopeful)
        ranked.view(-1, len(self.batch.labels))[plan.ranks] = True
        return (hopeful & ranked & self.found.unbroken[self.image]).nonzero()[:, 0]

    def _newcomers(self, plan: Round) -> Tensor:
        by_rank = (
            x.view(-1, len(self.batch.labels)) for x in (self.clean_gap, self.gap, self.promise)
        )
        clean_gap, gap, promise = by_rank
        untried = gap.isinf()
        # With no promise yet, or none to be had, the likeliest come first.
        share = (promise / clean_gap).nan_to_num(0).masked_fill(~untried, -torch.inf)
        first = share.argsort(dim=0, descending=True, stable=True)[: plan.newcomers]
        # A gradient may promise too little, so a pair is credited with its image's best drop.
        drop = promise.maximum((clean_gap - gap).amax(0)).clamp(min=1e-30)
        near = (clean_gap - self.jump) / drop - 1 <= plan.closeness
        return (torch.zeros_like(untried).scatter(0, first, True) & untried & near).flatten()

    def run(self, plan: Round, progress: Progress, pairs: Tensor | None = None) -> None:
        """One round, on the pairs that it chooses or else on those given."""
        pairs = self.choose(plan) if pairs is None else pairs
        self._rounds_run += 1
        if not len(pairs):
            return
        started, before = time.perf_counter(), self._totals()
        size = min(
            _BATCHES_IN_A_GROUP * self.fast.batcher.size, max(len(self.batch.labels), _LEAST_GROUP)
        )
        groups = pairs.split(size)
        for number, group in enumerate(groups):
            progress(number / len(groups), plan.name)
            group = group[self.found.unbroken[self.image[group]]]
            if len(group) and not plan.steps:
                self._screen(group)
            elif len(group):
                self._ascend(plan, group, part_of(progress, number, len(groups)))
        broken, gradients, queries = (self._totals() - before).tolist()
        attacked, seconds = len(self.image[pairs].unique()), time.perf_counter() - started
        self.found.stages.append(
            StageRecord(plan.name, attacked, broken, gradients, queries, seconds)
        )

    def _totals(self) -> Tensor:
        counts = ~self.found.unbroken, self.found.gradients, self.found.queries
        return torch.stack([count.sum() for count in counts])

    def _points_of(self, pairs: Tensor) -> Tensor:
        points = self.batch.originals[self.image[pairs]]
        for row, pair in enumerate(pairs.tolist()):
            if pair in self.points:
                points[row] = self.points[pair]
        return points

    def _screen(self, pairs: Tensor) -> None:
        """The steepest step from the clean image is where each pair's next round starts."""
        rows, goal = self.image[pairs], self.goal[pairs]
        originals = self.batch.originals[rows]
        gradient = self.fast.ask(originals, goal, losses.pair_margin).gradient
        assert gradient is not None
        step = self.threat.eps * self.threat.steepest(gradient)
        points = self.threat.project(originals + step, originals)
        self.points.update(zip(pairs.tolist(), points, strict=True))
        promise = (gradient * (points - originals)).sum((1, 2, 3)) / self.fast.passes
        self.promise[pairs] = promise.nan_to_num(0, 0, 0)
        self.found.gradients.index_add_(0, rows, torch.full_like(rows, self.fast.passes))

    def _ascend(self, plan: Round, pairs: Tensor, progress: Progress) -> None:
        model, rows = self.exact if plan.exact else self.fast, self.image[pairs]
        originals = self.batch.originals[rows]
        if plan.fresh_start:
            start = self.threat.random_start(originals, self.seed, self._rounds_run)
        elif plan.from_clean:
            start = originals
        else:
            start = self._points_of(pairs)
        goal = replace(self.goal[pairs], c=self.goal.c * (_SHARPER if plan.exact else 1))
        ascent = Ascent(
            model,
            self.threat,
            originals,
            start,
            goal,
            loss=losses.pair_margin,
            steps=plan.steps,
            reach=plan.reach,
            rank_by=gap,
        )
        breaks = torch.zeros_like(self.batch.labels)
        for iteration, _, _ in ascent:
            # One pair's break ends its image's other pairs.
            breaks.index_add_(0, rows[ascent.rows], (~ascent.best.unbroken).long())
            ascent.active &= breaks[rows[ascent.rows]] == 0
            progress(iteration / (plan.steps + 1), plan.name)
        self._settle(pairs, ascent.result())

    def _settle(self, pairs: Tensor, best: Candidates) -> None:
        rows, before = self.image[pairs], self.gap[pairs]
        self.found.add_costs(best, rows)
        better = best.margin < before
        self.gap[pairs[better]] = best.margin[better]
        going_on = better & best.unbroken
        self.points.update(zip(pairs[going_on].tolist(), best.images[going_on], strict=True))
        drop = (self.clean_gap - self.gap)[pairs].clamp(min=1e-30)
        self.gain[pairs] = ((before - self.gap[pairs]) / drop).nan_to_num(0, 0, 0)
        # One candidate for each image: a break if a pair met one, else its smallest gap.
        order = best.margin.masked_fill(~best.unbroken, -torch.inf).argsort()
        order = order[rows[order].argsort(stable=True)]
        first = torch.ones_like(order, dtype=torch.bool)
        first[1:] = rows[order][1:] != rows[order][:-1]
        chosen = order[first]
        logits = self._offer(rows[chosen], best.images[chosen])
        if self.real.layout == self.fast.layout and not self.randomized:
            error = gap(logits, self.goal[pairs[chosen]]) - best.margin[chosen]
            if (error.abs() / drop[chosen]).cpu().nanmedian() > _TOLERATED_ROUNDING:
                self.fast = self.exact

    def _offer(self, rows: Tensor, images: Tensor) -> Tensor:
        """Keep each image that the real model finds better than its row's. Gives its logits."""
        answer = self.real.ask(images, Goal.of(self.real.layout, self.batch.labels[rows]))
        found, offered = self.found, Candidates.of(images)
        offered.margin, offered.queries = answer.margin, offered.queries + self.real.passes
        offered.success_at = (found.gradients + found.queries + 1)[rows].where(answer.broken, -1)
        found.merge(offered, rows)
        return answer.logits
