"""Each image's smallest breaking distance, in one search.

An attacked image is x + ε·u, with u in the unit ball. For each (image, target output) pair, u takes
the usual step while ε takes a Newton step towards the boundary: gap / ‖gradient‖, in the dual norm.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.base import Attack
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.moves import DampedMove, Move, PaperMove, Point, in_norm
from dawa_core.attacks.rays import Rays
from dawa_core.attacks.results import Progress, no_progress
from dawa_core.attacks.sweep import Store
from dawa_core.audit.cascade import TARGETS, gap
from dawa_core.audit.inspection import Inspection, inspect
from dawa_core.backends.model import Model, ask_again
from dawa_core.core.defense import Defense
from dawa_core.core.goal import Goal
from dawa_core.core.layout import REJECT, State
from dawa_core.core.tensors import as_batch, mean_of
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.support.batching import chunk_size
from dawa_core.support.devices import Device
from dawa_core.support.errors import DawaError


class Heat(NamedTuple):
    """The most promising `pairs` of each image go on for some steps."""

    pairs: int
    steps: int
    move: Move
    rough: bool
    sharpness: float = 1
    """Scales α's c. The nearest break often lies just where a class and its dummy tie."""


FULL_SEARCH = (
    Heat(2 * TARGETS, 3, PaperMove(), rough=True),
    Heat(6, 10, PaperMove(0.5), rough=True),
    Heat(3, 15, PaperMove(0.5), rough=True, sharpness=2),
    Heat(1, 80, PaperMove(0.5), rough=False, sharpness=16),
)
# For a whole data set. benchmarks/smallest_eps.py measures how much further its distances are.
BRIEF_SEARCH = (
    Heat(8, 2, DampedMove(), rough=True),
    Heat(3, 4, DampedMove(0.5), rough=True),
    Heat(1, 12, DampedMove(0.4), rough=True),
    Heat(1, 4, DampedMove(0.08), rough=False, sharpness=2),
)
_OVERSHOOT = 1.0002
# What the referee does not find broken is stretched by these, in turn.
_STRETCHES = (1.002, 1.01, 1.03, 1.1, 1.3, 2, 8)
_RAYS_QUERIES = 1000


@dataclass(frozen=True)
class Curve:
    """Tensors hold one value for each image, on the device of the input."""

    eps: Tensor
    """The distance of the nearest break: 0 if wrong when clean, infinite if none was found."""
    adversarial: Tensor
    """The image at that distance, which the referee found broken. Else the original."""
    norm: str
    gradients: Tensor
    queries: Tensor
    seconds: float

    def __repr__(self) -> str:
        usual = Threat.of(None, self.norm)
        return (
            f"<Curve: images {len(self.eps)}, accuracy {self.accuracy_at(0):.1%} when clean and "
            f"{self.accuracy_at(usual.eps):.1%} at {usual}>"
        )

    def accuracy_at(self, eps: float | str) -> float:
        """The share of images that no break within `eps` was found for."""
        return mean_of(self.eps > Threat.of(eps, self.norm).limit)


@dataclass(frozen=True, kw_only=True)
class SmallestEps(Attack):
    """Of its threat, only the norm counts."""

    inspection: Inspection
    heats: tuple[Heat, ...] = FULL_SEARCH
    misled: bool = False
    """No gradient can be trusted, so every image gets a search by labels too."""

    def chunk_size(self, job: Job, store: Store) -> int:
        """An image has many pairs, so fewer images go at a time."""
        return min(super().chunk_size(job, store), chunk_size(job.data.pixels, job.device) // 32)

    def search(self, job: Job, batch: Batch, progress: Progress) -> Candidates:
        """Refereed breaks, with their distances and the classes that they get."""
        found = Candidates.of(batch.originals)
        found.details["smallest_prediction"] = torch.full_like(batch.labels, REJECT)
        if job.model.randomized:
            found.margin.masked_fill_(~self._verdict(job, batch, batch.originals).clean_correct, 0)
        if self.inspection.has_gradient:
            rows = torch.arange(len(batch.labels), device=batch.labels.device)
            self._keep_broken(job, batch, found, self._along_gradients(batch, progress), rows)
            if self.heats != FULL_SEARCH and len(rows := found.margin.isinf().nonzero()[:, 0]):
                whole, again = replace(self, heats=FULL_SEARCH), Candidates.of(batch.originals)
                again.merge(whole._along_gradients(batch.take(rows), no_progress), rows)
                self._keep_broken(job, batch, found, again, rows)
        if len(rows := (found.margin.isinf() | self.misled).nonzero()[:, 0]):
            # Its ε of 1 only keeps it from cutting its rays short.
            rays = Rays(
                threat=Threat(eps=1), seed=self.seed, queries=_RAYS_QUERIES, early_stop=False
            )
            by_labels = Candidates.of(batch.originals)
            by_labels.merge(rays.search(job, batch.take(rows), no_progress), rows)
            self._keep_broken(job, batch, found, by_labels, rows)
        found.details["smallest_eps"] = found.margin
        return found

    def _along_gradients(self, batch: Batch, progress: Progress) -> Candidates:
        model = self.inspection.job.model
        exact, count = model.guide(self.seed), len(batch.labels)
        clean = exact.ask(batch.originals, Goal.of(exact.layout, batch.labels)).logits
        ranked = exact.layout.likeliest_wrong_outputs(clean, batch.labels, TARGETS)
        image = torch.arange(count, device=clean.device).repeat(ranked.shape[1])
        c, outputs = self.inspection.c, ranked.T.flatten()
        goal = Goal.of(exact.layout, batch.labels[image], c, target_outputs=outputs)
        pairs = _Pairs(self.threat.norm, batch.originals[image], goal)
        found = Candidates.of(batch.originals)
        for number, heat in enumerate(self.heats):
            progress(number / len(self.heats), "Smallest ε")
            pairs.keep_best(heat.pairs, count)
            pairs.advance(model.guide(self.seed, rough=heat.rough), heat)
            found.gradients += len(pairs.eps) // count * heat.steps * exact.passes
        # A break beats any estimate.
        pairs.score = pairs.nearest.minimum(pairs.score + self.threat.widest(batch.originals))
        pairs.keep_best(1, count)
        found.images, found.queries = pairs.best, found.queries + exact.passes
        return found

    def _keep_broken(
        self, job: Job, batch: Batch, found: Candidates, tried: Candidates, rows: Tensor
    ) -> None:
        """Take in each tried image, or the nearest beyond it, that the referee finds broken."""
        found.add_costs(tried[rows], rows)
        change = tried.images - batch.originals
        for stretch in (1, *_STRETCHES):
            images = (batch.originals[rows] + stretch * change[rows]).clamp_(0, 1)
            verdict = self._verdict(job, batch.take(rows), images)
            nearer = ~verdict.robust & (verdict.distance <= found.margin[rows])
            wrong_class = verdict.prediction.where(verdict.state == State.BROKEN, REJECT)
            found.images[rows[nearer]] = images[nearer]
            found.margin[rows[nearer]] = verdict.distance[nearer]
            found.details["smallest_prediction"][rows[nearer]] = wrong_class[nearer]
            if not len(rows := rows[verdict.robust]):
                return

    def _verdict(self, job: Job, batch: Batch, images: Tensor) -> Verdict:
        anything = Threat(self.threat.norm, self.threat.widest(images))
        return job.judge(anything, batch, images, (self.seed, batch.start))


class _Pairs:
    """The search of each (image, target output) pair. Pairs lie rank by rank."""

    def __init__(self, norm: str, originals: Tensor, goal: Goal) -> None:
        self.unit, self.originals, self.goal = Threat(norm, 1), originals, goal
        self.u, self.eps = torch.zeros_like(originals), originals.new_zeros(len(originals))
        self.score = torch.full_like(self.eps, math.inf)
        """The smallest estimate so far of the distance to the pair's boundary."""
        self.nearest = self.score.clone()
        """The distance of its nearest break in float32."""
        self.best = originals
        """That break or, while there is none, its latest image."""

    def keep_best(self, pairs: int, images: int) -> None:
        ranks = self.score.view(-1, images).argsort(dim=0, stable=True)[:pairs]
        kept = (ranks * images + torch.arange(images, device=ranks.device)).flatten()
        for name in ("originals", "goal", "u", "eps", "score", "nearest", "best"):
            setattr(self, name, getattr(self, name)[kept])

    def advance(self, model: Model, heat: Heat) -> None:
        counter = torch.arange(heat.steps, device=self.eps.device)
        move = in_norm(heat.move, self.unit.norm)
        memory = move.memory(self.u)
        goal = replace(self.goal, c=heat.sharpness * self.goal.c)
        for rates in zip(*move.rates(counter, heat.steps, eps=1), strict=True):
            x = self.originals.addcmul(_each(self.eps), self.u).clamp_(0, 1)
            answer = ask_again(model, x, goal, losses.pair_margin)
            assert answer.gradient is not None
            if not heat.rough:
                self._note(x, answer.broken)
            # A value at the end of [0, 1] gains nothing from a larger ε.
            gradient = answer.gradient.nan_to_num(0, 0, 0) / model.passes
            free = gradient * torch.where(gradient > 0, x < 1, x > 0)
            slope = (free * self.unit.steepest(free)).sum((1, 2, 3))
            estimate = self.eps + (gap(answer.logits, self.goal) / slope).nan_to_num(0, 0, 0)
            started = self.eps > 0
            self.score = self.score.minimum(estimate.where(started & (slope > 0), math.inf))
            # The boundary is not flat, so a Newton step is trusted only so far.
            bounded = estimate.clamp(self.eps / 2, 2 * self.eps).where(started, estimate)
            self.eps = (_OVERSHOOT * bounded).clamp(1e-7, self.unit.widest(x))
            direction = self.unit.steepest(gradient if self.unit.norm == "Linf" else free)
            at = Point(self.u, gradient, direction, self._project)
            self.u, memory = move.step(at, memory, rates)

    def _note(self, x: Tensor, broken: Tensor) -> None:
        distance = self.unit.distance(x, self.originals)
        nearer = broken & (distance < self.nearest)
        self.best = x.where(_each(nearer | self.nearest.isinf()), self.best)
        self.nearest = distance.where(nearer, self.nearest)

    def _project(self, u: Tensor) -> Tensor:
        """Onto the unit ball. In L2, what [0, 1] would cut off must not use up its length."""
        if self.unit.norm == "Linf":
            return u.clamp_(-1, 1)
        eps = _each(self.eps)
        return self.unit.steepest(u.clamp_(-self.originals / eps, (1 - self.originals) / eps))


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def find_smallest_eps(
    defense: Defense,
    images: Tensor,
    labels: Any,
    seed: int = 0,
    *,
    norm: str = "Linf",
    device: Device = None,
    progress: Progress = no_progress,
) -> Curve:
    """Each image's smallest breaking distance, and so the accuracy at every ε.

    Every distance is that of an image which the referee found broken, so it is an upper bound.

    Args:
        defense: The model to attack.
        images: In [0, 1], NCHW or one CHW image.
        labels: Their true classes.
        seed: For a randomized model's draws.
        norm: "Linf" or "L2".
        device: Where to compute. The default is the accelerator, if there is one.
        progress: Called with the share done and the stage's name. Raising from it cancels.
    """
    threat = Threat.of(None, norm)
    if threat.norm not in SmallestEps.norms:
        raise DawaError(f"The smallest ε takes norm Linf or L2, not {threat.norm}.")
    job, anything = Job.of(defense, images, labels, device), threat.widest(as_batch(images))
    with job.computing():
        inspection = inspect(job, job.order)
    search = SmallestEps(
        threat=Threat(threat.norm, anything),
        seed=seed,
        inspection=inspection,
        misled=any(finding.is_bound for finding in inspection.findings),
    )
    found = search.run(job, progress)
    eps = found.details.get("smallest_eps", torch.zeros_like(found.accuracy))
    return Curve(eps, found.adversarial, threat.norm, found.gradients, found.queries, found.seconds)
