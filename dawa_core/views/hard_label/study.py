"""RayS beside the white-box attacks: on one image in detail, then on the gallery."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import make_attack
from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.attacks.steps import Step
from dawa_core.attacks.trace import trace_attack
from dawa_core.core.threat import Threat
from dawa_core.support.errors import DawaError
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples, stacked

_SNAPSHOTS = 6


@dataclass(frozen=True)
class Probe:
    defense: DefenseRef
    threat: Threat
    queries: int
    naive: bool
    seed: int = 0


@dataclass(frozen=True)
class Descent:
    """One image's search."""

    queries: list[int]
    radii: list[float]
    snapshots: list[tuple[Step, Tensor]]
    """A few of the steps, each with its sign pattern as an image."""
    result: AttackResult


def descend(probe: Probe, sample: Sample, progress: Progress) -> Iterator[Descent]:
    trace = trace_attack(
        *(probe.defense.open(), sample.image, sample.label, "rays", probe.threat.eps),
        seed=probe.seed,
        queries=probe.queries,
        naive=probe.naive,
        early_stop=False,
        progress=progress,
    )
    queries, radii, kept = [], [], {}
    for step in trace:
        queries.append(step.iteration)
        radii.append(step.linf)
        # The last step of each of a few spans that grow as the search slows down.
        span = next(n for n in range(_SNAPSHOTS) if step.iteration <= _span_end(n, probe.queries))
        kept[span] = step
    snapshots = [(step, _signs(step.image, sample.image)) for step in kept.values()]
    yield Descent(queries, radii, snapshots, trace.result)


def _span_end(span: int, queries: int) -> float:
    return queries * (20 / max(queries, 20)) ** (1 - span / (_SNAPSHOTS - 1))


def _signs(image: Tensor, original: Tensor) -> Tensor:
    """A value that did not move was already at the bound that its sign points to."""
    up = torch.where(image == original, original.round(), (image > original).float())
    return 0.25 + 0.55 * up


@dataclass(frozen=True)
class Contest:
    """The gallery under each attack. A white-box attack is absent if there is no gradient."""

    white_box: dict[str, AttackResult]
    rays: AttackResult
    audit: AttackResult
    """RayS may be too weak to show that a gradient is masked. The audit looks at the gradient."""


def contest(probe: Probe, progress: Progress) -> Iterator[Contest]:
    defense, (images, labels) = probe.defense.open(), stacked(gallery_samples(probe.defense))

    job = Job.of(defense, images, labels)

    def attack(name: str, watch: Progress, **options: Any) -> AttackResult:
        return make_attack(name, probe.threat.eps, "Linf", probe.seed, **options).run(job, watch)

    white_box = {}
    try:
        for number, name in enumerate(("pgd", "dawa")):
            white_box[name] = attack(name, part_of(progress, number, 20))
    except DawaError:
        pass  # RayS below raises it again, unless it is only the gradient that is missing.
    options = {"queries": probe.queries, "naive": probe.naive, "early_stop": False}
    rays = attack("rays", lambda done, stage: progress(0.1 + 0.8 * done, stage), **options)
    yield Contest(white_box, rays, attack("audit", part_of(progress, 9, 10)))
