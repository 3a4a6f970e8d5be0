"""The audit's gradient stages: short runs on many (image, target) pairs, long runs on the close.

A target is one output: a class and its dummy are reached by different perturbations, so each gets
its own runs. A pair's *gap* is how far the true class leads its target, and its *drop* is how much
of the clean gap the attack has closed. Their ratio ignores the logits' scale, and says whether more
effort can pay. rounds.py says which pairs get which runs.
"""

import time
from dataclasses import replace

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.moves import MixedMove, in_norm
from dawa_core.attacks.outcomes import MOST_LEADS, Leads, StageRecord
from dawa_core.attacks.results import Progress, part_of
from dawa_core.audit.rounds import Round
from dawa_core.backends.model import TOLERATED_ROUNDING, Model
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat

TARGETS = 9
_LEAST_GROUP, _BATCHES_IN_A_GROUP = 64, 2
_SHARPER = 6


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
        self._met: dict[str, Tensor] = {}
        """By a round's name, the images that it has attacked. Rounds may share a name."""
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
        # A CPU commits only the memory that is written, and most pairs never get a point.
        self._points = batch.originals.new_empty(len(self.image), *batch.originals.shape[1:])
        self._has_point = torch.zeros_like(self.gap, dtype=torch.bool)
        self._in_float16, self._is_aided = job.model.has_float16(), job.model.smooth is not None
        self._needs_float32 = torch.zeros_like(self.found.moved)
        """The images for which float16 has proved too rough."""

    def go_on_from(self, pairs: Tensor | slice, points: Tensor) -> None:
        """Where those pairs' next round starts. Until they are told, it is the clean image."""
        self._points[pairs] = points
        self._has_point[pairs] = torch.ones_like(self._has_point[pairs])

    def by_rank(self, of_pairs: Tensor) -> Tensor:
        """A view with a row for each rank of target, and a column for each image."""
        return of_pairs.view(-1, len(self.batch.labels))

    @property
    def closeness(self) -> Tensor:
        gap, drop = self.by_rank(self.gap), self.by_rank(self.clean_gap - self.gap)
        # A few steps can miss by bad luck, so a pair is credited with its image's best pair's drop.
        drop = drop.maximum(drop.gather(0, gap.argmin(0, keepdim=True)))
        return ((gap - self.jump) / drop.clamp(min=1e-30)).nan_to_num(0).flatten()

    def closest_pairs(self) -> Tensor:
        """The best pair of each standing image, the closest first."""
        closeness, rank = self.by_rank(self.closeness).min(0)
        rows = self.found.unbroken.nonzero()[:, 0]
        rows = rows[closeness[rows].argsort()]
        return rank[rows] * len(self.batch.labels) + rows

    def candidates(self) -> Candidates:
        """What was found, with what the later stages need to know of each survivor."""
        found, pairs = self.found, self.closest_pairs()
        drop = (self.clean_gap - self.gap) / self.clean_gap.clamp(min=1e-30)
        # A target may lead from the start, as before a model adds a bias. That measures nothing.
        drop = drop.masked_fill(self.clean_gap < 0, torch.nan)
        known = {"closeness": self.closeness, "gain": self.gain}
        for name, of_pairs in (known | {"target": self.goal.target_outputs}).items():
            found.details[name] = of_pairs.new_zeros(len(found.margin))
            found.details[name][self.image[pairs]] = of_pairs[pairs]
        found.details["progress"] = self.by_rank(drop).amax(0)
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
        places = self.by_rank(self.closeness).argsort(dim=0, stable=True)
        hopeful &= places.argsort(0).flatten() < plan.best
        if plan.newcomers:
            hopeful = self._newcomers(plan)
        hopeful &= bool(self.goal.layout.rejects) or not plan.needs_reject
        ranked = torch.zeros_like(hopeful)
        self.by_rank(ranked)[plan.ranks] = True
        return (hopeful & ranked & self.found.unbroken[self.image]).nonzero()[:, 0]

    def _newcomers(self, plan: Round) -> Tensor:
        clean_gap, gap, promise = map(self.by_rank, (self.clean_gap, self.gap, self.promise))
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
        if plan.exact or not self._in_float16:
            self._run_in_groups(plan, pairs, progress, plan.exact)
        else:
            gaps, rows = self.gap.clone(), self.image[pairs]
            self._run_in_groups(plan, pairs[~self._needs_float32[rows]], progress, exact=False)
            again = pairs[self._needs_float32[rows]]  # With any that this very round has shown.
            self.gap[again] = gaps[again]
            self._run_in_groups(plan, again, lambda _, name: progress(1, name), exact=True)
        broken, gradients, queries = (self._totals() - before).tolist()
        met = self._met.setdefault(plan.name, torch.zeros_like(self.found.moved))
        attacked = len(self.image[pairs][~met[self.image[pairs]]].unique())
        met.index_fill_(0, self.image[pairs], True)
        seconds = time.perf_counter() - started
        self.found.stages.append(
            StageRecord(plan.name, attacked, broken, gradients, queries, seconds)
        )

    def _run_in_groups(self, plan: Round, pairs: Tensor, progress: Progress, exact: bool) -> None:
        size = _BATCHES_IN_A_GROUP * self.fast.batcher.size
        if pairs.is_cpu:  # Each pair costs it time, and one group's breaks spare the next.
            size = min(size, max(len(self.batch.labels), _LEAST_GROUP))
        groups = pairs.split(len(pairs) if plan.at_once else size) if len(pairs) else ()
        for number, group in enumerate(groups):
            progress(number / len(groups), plan.name)
            group = group[self.found.unbroken[self.image[group]]]
            model = self.exact if exact else self.fast
            if len(group) and not plan.steps:
                self._screen(model, group)
            elif len(group):
                self._ascend(model, plan, group, part_of(progress, number, len(groups)))

    def _totals(self) -> Tensor:
        counts = ~self.found.unbroken, self.found.gradients, self.found.queries
        return torch.stack([count.sum() for count in counts])

    def _points_of(self, pairs: Tensor) -> Tensor:
        originals = self.batch.originals[self.image[pairs]]
        return self._points[pairs].where(self._has_point[pairs].view(-1, 1, 1, 1), originals)

    def _screen(self, model: Model, pairs: Tensor) -> None:
        """The steepest step from the clean image is where each pair's next round starts."""
        rows, goal = self.image[pairs], self.goal[pairs]
        originals = self.batch.originals[rows]
        gradient = model.ask(originals, goal, losses.pair_margin).gradient
        assert gradient is not None
        step = self.threat.eps * self.threat.steepest(gradient)
        points = self.threat.project(originals + step, originals)
        self.go_on_from(pairs, points)
        promise = (gradient * (points - originals)).sum((1, 2, 3)) / model.passes
        self.promise[pairs] = promise.nan_to_num(0, 0, 0)
        self.found.gradients.index_add_(0, rows, torch.full_like(rows, model.passes))

    def _start(self, plan: Round, pairs: Tensor) -> Tensor:
        if plan.start == "best":
            return self._points_of(pairs)
        originals = self.batch.originals[self.image[pairs]]
        if plan.start == "clean":
            return originals
        return self.threat.random_start(originals, self.seed, self._rounds_run)

    def _ascend(self, model: Model, plan: Round, pairs: Tensor, progress: Progress) -> None:
        rows = self.image[pairs]
        originals = self.batch.originals[rows]
        start, move = self._start(plan, pairs), in_norm(plan.move, self.threat.norm)
        rank = (pairs // len(self.batch.labels)).view(-1, 1, 1, 1)
        for number in range(plan.restarts):
            start = self.threat.random_start(originals, self.seed, -number).where(
                rank == number, start
            )
        if plan.restarts:
            move = MixedMove(reaches=torch.where(rank < plan.restarts, 1.0, move.reach))
        goal = replace(self.goal[pairs], c=self.goal.c * (_SHARPER if plan.exact else 1))
        ascent = Ascent(
            model,
            self.threat,
            originals,
            start,
            goal,
            loss=losses.pair_margin,
            steps=plan.steps,
            move=move,
            rank_by=gap,
            teams=rows,  # One pair's break ends its image's other pairs.
        )
        for iteration, _, _ in ascent:
            progress(iteration / (plan.steps + 1), plan.name)
        best, is_float16 = ascent.result(), self._in_float16 and model is self.fast
        if is_float16:  # A gradient beyond its range says nothing about the model.
            self._doubt_float16(rows, best.nan_gradient | ~best.moved)
            best.nan_gradient.zero_()
        chosen, logits = self._settle(pairs, best)
        if is_float16 and not self.randomized:
            self._check_float16(pairs[chosen], best[chosen], logits)
        elif pairs.is_cpu and not self.randomized and self.real.layout == self.fast.layout:
            self._check_bfloat16(pairs[chosen], best.margin[chosen], logits)

    def _settle(self, pairs: Tensor, best: Candidates) -> tuple[Tensor, Tensor]:
        """Take in a run. Gives the place of each image's candidate, and its real logits."""
        rows, before = self.image[pairs], self.gap[pairs]
        self.found.add_costs(best, rows)
        better = best.margin < before
        self.gap[pairs] = best.margin.where(better, before)
        going_on = (better & best.unbroken).nonzero()[:, 0]
        self.go_on_from(pairs[going_on], best.images[going_on])
        drop = (self.clean_gap - self.gap)[pairs].clamp(min=1e-30)
        self.gain[pairs] = ((before - self.gap[pairs]) / drop).nan_to_num(0, 0, 0)
        # One candidate for each image: a break if a pair met one, else its smallest gap.
        order = best.margin.masked_fill(~best.unbroken, -torch.inf).argsort()
        order = order[rows[order].argsort(stable=True)]
        first = torch.ones_like(order, dtype=torch.bool)
        first[1:] = rows[order][1:] != rows[order][:-1]
        chosen = order[first]
        return chosen, self._offer(rows[chosen], best.images[chosen])

    def _check_float16(self, pairs: Tensor, best: Candidates, logits: Tensor) -> None:
        """Image by image, so that a hard one sends no other back to float32."""
        rows, goal = self.image[pairs], self.goal[pairs]
        if self._is_aided:  # The real output is not the one that was followed.
            logits = self.exact.ask(best.images, goal).logits
        drop = self.by_rank(self.clean_gap - self.gap).amax(0)[rows]
        error = (gap(logits, goal) - best.margin).abs()
        self._doubt_float16(rows, error > TOLERATED_ROUNDING * drop)

    def _doubt_float16(self, rows: Tensor, failed: Tensor) -> None:
        count = torch.zeros_like(self.batch.labels).index_add_(0, rows, failed.long())
        self._needs_float32 |= count > 0

    def _check_bfloat16(self, pairs: Tensor, gaps: Tensor, logits: Tensor) -> None:
        """It is too coarse to be judged by one image, so the median decides for the chunk."""
        drop = (self.clean_gap - self.gap)[pairs].clamp(min=1e-30)
        if ((gap(logits, self.goal[pairs]) - gaps).abs() / drop).nanmedian() > TOLERATED_ROUNDING:
            self.fast = self.exact

    def _offer(self, rows: Tensor, images: Tensor) -> Tensor:
        """Keep each image that the real model finds better than its row's. Gives its logits."""
        answer = self.real.ask(images, Goal.of(self.real.layout, self.batch.labels[rows]))
        found, offered = self.found, Candidates.of(images)
        offered.margin, offered.queries = answer.margin, offered.queries + self.real.passes
        offered.success_at = (found.gradients + found.queries + 1)[rows].where(answer.broken, -1)
        found.merge(offered, rows)
        return answer.logits
