"""A demonstration of a faulty attack, beside the right one.

The fault is to centre each restart on the last result, so the budget renews itself every round.
It lives here, out of the registry, so that no audit or benchmark can select it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.results import Progress
from dawa_core.core.defense import Defense
from dawa_core.core.goal import Goal
from dawa_core.core.layout import Layout
from dawa_core.core.referee import verify
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.views.subjects import DefenseRef, Sample, stacked

STEPS_PER_ROUND = 5
_EOT = 3


@dataclass(frozen=True)
class Restart:
    """Where one round left the images."""

    images: Tensor
    verdict: Verdict


@dataclass(frozen=True)
class Demonstration:
    layout: Layout
    drifting: list[Restart]
    """Each round centred on the one before: the fault."""
    bounded: list[Restart]
    """Each round centred on the original, keeping the best image so far."""


def restart_both_ways(
    defense: Defense,
    originals: Tensor,
    labels: Tensor,
    threat: Threat,
    rounds: int,
    seed: int,
    progress: Progress,
) -> Demonstration:
    """No round stops early, as in the published attack."""
    job = Job.of(defense, originals, labels)
    with job.computing():
        model, (clean, truth, everything) = job.model.guide(seed, _EOT), job.batch()
        goal = Goal.of(model.layout, truth)

        def one_round(centre: Tensor, number: int) -> Ascent:
            return Ascent(
                model,
                threat,
                originals=centre,
                start=threat.random_start(centre, seed, number),
                goal=goal,
                loss=_folded_pgd,
                steps=STEPS_PER_ROUND,
                early_stop=False,
                drops=False,
            )

        def refereed(images: Tensor) -> Restart:
            images = images.to(originals.device, copy=True).contiguous()
            return Restart(
                images, verify(defense, originals, labels, images, threat.eps, threat.norm, seed)
            )

        shown, drifted, best = Demonstration(model.layout, [], []), clean, Candidates.of(clean)
        for number in range(rounds):
            progress(number / rounds, f"Round {number + 1} of {rounds}")
            *_, last = one_round(drifted, number)
            drifted = last.images
            shown.drifting.append(refereed(drifted))
            *_, last = bounded = one_round(clean, number)
            best.merge(bounded.result(), everything)
            shown.bounded.append(refereed(best.images))
    return shown


def _folded_pgd(logits: Tensor, goal: Goal) -> Tensor:
    """PGD that no sink can fool, so that the budget is the only thing on trial."""
    return F.cross_entropy(goal.layout.fold(logits, goal.labels), goal.labels, reduction="none")


def demonstrate(
    ref: DefenseRef,
    samples: tuple[Sample, ...],
    threat: Threat,
    rounds: int,
    seed: int,
    progress: Progress,
) -> Iterator[Demonstration]:
    yield restart_both_ways(ref.open(), *stacked(samples), threat, rounds, seed, progress)
