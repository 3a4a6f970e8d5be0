"""RayS (Chen and Gu, 2020): the nearest wrong label along sign directions, from labels alone."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

from dawa_core.attacks.base import Attack, Steps, option
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.results import Progress, no_progress
from dawa_core.attacks.steps import Subject
from dawa_core.backends.replays import NEVER, Replays
from dawa_core.backends.wrappers import EOT_DRAWS
from dawa_core.core.goal import Goal
from dawa_core.core.layout import REJECT
from dawa_core.core.tensors import as_batch, as_labels, check_range, working_copy
from dawa_core.core.threat import Threat
from dawa_core.support.batching import Batcher, chunk_size, drop_interval
from dawa_core.support.errors import DawaError

_PRECISION = 1e-3
"""Where bisection stops, as an L2 radius."""
_UNFLIPPED = 2
"""The first tries flip nothing: the clean image, and then all signs up."""


class Oracle(NamedTuple):
    is_wrong: Callable[[Tensor, Tensor], Tensor]
    """From images and their true labels to which of them are misclassified."""
    draws: int = 1
    """How often in a row a label must be wrong to count."""
    replays: Replays = NEVER


class _Rules(NamedTuple):
    blocks: Tensor
    places: Tensor
    """The number of each of an image's values."""
    eps: float
    good_enough: float
    """The radius at which an image's search ends."""


def _blocks(size: int, naive: bool, device: torch.device) -> Tensor:
    """Where each try's flip starts and ends: the whole, then halves, and so on to single values."""
    lengths = [1] if naive else [-(-size // 2**s) for s in range((size - 1).bit_length() + 1)]
    ends = torch.tensor([0, 1], device="cpu")
    stages = [torch.arange(0, size, n, device="cpu")[:, None] + n * ends for n in lengths]
    return torch.cat([ends.new_zeros(_UNFLIPPED, 2), *stages]).to(device)


@dataclass
class _Rays:
    """Each image's search, with a row for each. Radii are L∞ distances."""

    rows: Tensor
    originals: Tensor
    labels: Tensor
    best_signs: Tensor
    radius: Tensor
    """Of the nearest wrong label, which lies along `best_signs`."""
    signs: Tensor
    """The direction on trial: the best, with one block flipped."""
    block: Tensor
    low: Tensor
    high: Tensor
    asking: Tensor
    wrong_draws: Tensor
    queries: Tensor
    success_at: Tensor

    @classmethod
    def of(cls, originals: Tensor, labels: Tensor) -> "_Rays":
        rows, up = torch.arange(len(labels), device=labels.device), torch.ones_like(originals)
        zero, count = originals.new_zeros(len(rows)), torch.zeros_like(rows)
        start = up, zero + math.inf, up, count, zero, zero, zero, count, count, count - 1
        return cls(rows, originals, labels, *(tensor.clone() for tensor in start))

    def __getitem__(self, rows: Tensor) -> "_Rays":
        return _Rays(*(tensor[rows] for tensor in vars(self).values()))

    def at(self, signs: Tensor, radius: Tensor) -> Tensor:
        return self.originals.addcmul(signs, radius.view(-1, 1, 1, 1)).clamp_(0, 1)

    def candidates(self, eps: float) -> Candidates:
        found = Candidates.of(self.at(self.best_signs, self.radius.clamp(max=eps)))
        found.success_at, found.queries = self.success_at, self.queries
        found.details["boundary_distance"] = self.radius
        return found


register_dataclass(_Rays)  # So that a replay finds its tensors.


def _query(oracle: Oracle, images: Tensor, before: _Rays, rules: _Rules) -> _Rays:
    """One query for every unfinished image, whatever step of its search it is at."""
    rays, blocks, places = replace(before), rules.blocks, rules.places
    precision = _PRECISION / math.sqrt(len(places))
    active = rays.radius > rules.good_enough
    wrong = oracle.is_wrong(images, rays.labels) & active
    rays.queries = rays.queries + active
    # One unlucky draw would end the search at radius 0, so a wrong label must repeat.
    rays.wrong_draws = (rays.wrong_draws + 1) % oracle.draws * wrong
    right, wrong = ~wrong, wrong & (rays.wrong_draws == 0)

    nearer = wrong & (rays.asking < rays.radius)
    rays.radius = rays.asking.where(nearer, rays.radius)
    rays.best_signs = rays.signs.where(nearer.view(-1, 1, 1, 1), rays.best_signs)
    first_break = (rays.radius <= rules.eps) & (rays.success_at < 0)
    rays.success_at = rays.queries.where(first_break, rays.success_at)

    # A direction is first asked at the best radius: if that is right, low meets high.
    rays.low, rays.high = (
        rays.asking.where(right, rays.low),
        rays.asking.where(wrong, rays.high),
    )
    finished = (rays.high - rays.low <= precision) & (right | wrong)
    rays.block = (rays.block + finished).where(rays.block + finished < len(blocks), _UNFLIPPED)
    rays.low, rays.high = (
        rays.low * ~finished,
        rays.radius.clamp(max=1).where(finished, rays.high),
    )
    bisected = ((rays.low + rays.high) / 2).where(right | wrong, rays.asking)
    rays.asking = rays.high.where(finished, bisected)
    start, end = blocks[rays.block, :, None].unbind(1)
    flip = ((places >= start) & (places < end)).view_as(images)
    flipped = (-rays.best_signs).where(flip, rays.best_signs)
    rays.signs = flipped.where(finished.view(-1, 1, 1, 1), rays.signs)
    return rays


@dataclass(frozen=True, kw_only=True)
class Rays(Attack):
    queries: int = option(10_000, least=0)
    early_stop: bool = option(True)
    naive: bool = option(False)

    norms: ClassVar[tuple[str, ...]] = ("Linf",)
    effort: ClassVar[float] = 20

    def search(self, job: Job, batch: Batch, progress: Progress) -> Candidates:
        return self.search_with(self._oracle(job), batch, progress)

    def search_with(self, oracle: Oracle, batch: Batch, progress: Progress) -> Candidates:
        found = Candidates.of(batch.originals)
        deque(self._queries(oracle, batch, found, progress), maxlen=0)
        return found

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        """A step for each query that brought the wrong label nearer; `iteration` is that query."""
        batch, model = job.batch(), job.model.real_model(self.seed)
        found, shown = Candidates.of(batch.originals), math.inf
        for query, rays in self._queries(self._oracle(job), batch, found, progress):
            if (radius := rays.radius.item()) < shown:
                shown, image = radius, rays.at(rays.best_signs, rays.radius)
                logits = model.ask(image, Goal.of(model.layout, batch.labels)).logits
                yield subject.describe(query, "RayS", image, logits, model.layout)
        return found

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        super().conclude(job, outcomes)
        radii, verdict = outcomes.details.get("boundary_distance"), outcomes.verdict
        if job.model.randomized and radii is not None:
            # RayS waits for a label that is wrong every time. The referee needs only a majority.
            radii = radii.clamp(max=self.threat.eps).where(verdict.broken, radii)
            outcomes.details["boundary_distance"] = radii.where(verdict.clean_correct, 0)

    def _oracle(self, job: Job) -> Oracle:
        model = job.model.one_draw(self.seed)

        def is_wrong(images: Tensor, labels: Tensor) -> Tensor:
            return model.ask(images, Goal.of(model.layout, labels)).broken

        return Oracle(is_wrong, EOT_DRAWS if job.model.randomized else 1, model.replays)

    def _queries(
        self, oracle: Oracle, batch: Batch, found: Candidates, progress: Progress
    ) -> Iterator[tuple[int, _Rays]]:
        """The searches after each query. Once they are over, `found` has taken them in."""
        rays, eps = _Rays.of(batch.originals, batch.labels), self.threat.eps
        size, device = batch.originals.shape[1:].numel(), batch.originals.device
        batcher = Batcher(batch.originals, device)
        rules = _Rules(
            blocks=_blocks(size, self.naive, device),
            places=torch.arange(size, device=device),
            eps=eps,
            good_enough=eps if self.early_stop else 0,
        )
        for query in range(1, self.queries + 1):
            if query % 20 == 1:
                progress(query / self.queries, "RayS")
            rays = oracle.replays.run(_query, oracle, rays.at(rays.signs, rays.asking), rays, rules)
            yield query, rays
            if query % drop_interval(device):
                continue
            done = rays.radius <= rules.good_enough
            left = len(done) - int(done.sum())
            room = left if device.type == "cpu" else batcher.room_for(left)
            if room < len(done):
                order = done.byte().argsort(stable=True)
                rays, gone = rays[order[:room]], rays[order[room:]]
                found.merge(gone.candidates(eps), gone.rows)
                if not room:
                    return
        found.merge(rays.candidates(eps), rays.rows)


@dataclass(frozen=True)
class RaysResult:
    adversarial: Tensor
    """Within ε. Misclassified where `success_at` is not -1."""
    distance: Tensor
    """L∞ distance to the nearest wrong label found: 0 if wrong when clean, infinite if none."""
    queries: Tensor
    success_at: Tensor


def run_rays(
    classify: Callable[[Tensor], Any],
    images: Tensor,
    labels: Any,
    eps: float | str | None = None,
    queries: int = 10_000,
    *,
    early_stop: bool = True,
    naive: bool = False,
    progress: Progress = no_progress,
) -> RaysResult:
    """RayS on a plain function. With no model to run again, nothing here is refereed.

    Args:
        classify: From a batch of images to a label for each, or -1 for one that it rejects.
        images: In [0, 1], NCHW or one CHW image.
        labels: Their true classes.
        eps: The L∞ budget. The default is 8/255.
        queries: How often the function may see each image, the clean one included.
        early_stop: Whether an image's search ends once a wrong label is within `eps`.
        naive: Flip one value at a time, instead of ever smaller blocks.
        progress: Called with the share done and the stage's name.
    """
    attack = Rays(threat=Threat.of(eps), queries=queries, early_stop=early_stop, naive=naive)
    originals = working_copy(as_batch(images), torch.as_tensor(images).device)
    check_range(originals)
    truth = as_labels(labels, len(originals), 2**31).to(originals.device)

    def is_wrong(batch: Tensor, true_labels: Tensor) -> Tensor:
        answers = torch.as_tensor(classify(batch), device=true_labels.device)
        if answers.shape != true_labels.shape:
            raise DawaError(f"classify must give one label per image, not {tuple(answers.shape)}.")
        return (answers != true_labels) & (answers != REJECT)

    found = Candidates.of(originals)
    found.details["boundary_distance"] = originals.new_zeros(len(originals))
    with torch.no_grad():
        everything = torch.arange(len(originals), device=originals.device)
        for rows in filter(len, everything.split(chunk_size(originals, originals.device))):
            batch = Batch(originals[rows], truth[rows], rows)
            found.merge(attack.search_with(Oracle(is_wrong), batch, progress), rows)
    adversarial, distance = found.images.view(images.shape), found.details["boundary_distance"]
    return RaysResult(adversarial, distance, found.queries, found.success_at)
