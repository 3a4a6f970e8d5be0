"""The optional stages: further attacks, whose breaks count in the figure like any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from dawa_core.attacks import losses
from dawa_core.attacks.autoattack import AutoAttack
from dawa_core.attacks.base import Attack
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.gradient import GradientAttack, MultiTargetDawa
from dawa_core.attacks.job import Batch
from dawa_core.attacks.results import Progress, part_of
from dawa_core.audit.searching import judge_as_they_are
from dawa_core.audit.smallest_eps import BRIEF_SEARCH, FULL_SEARCH, SmallestEps
from dawa_core.audit.state import AuditState
from dawa_core.core.findings import audit_beaten
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.layout import REJECT, State

STANDARD_STEPS = 20
STANDARD_TITLE = f"PGD-{STANDARD_STEPS}"


def add_the_slow_attacks(audit: AuditState, progress: Progress) -> None:
    if audit.searched is None:
        return
    job = audit.inspection.job
    attacks: list[Attack] = [MultiTargetDawa(title="DAWAᵐᵗ", c=DEFAULT_C / audit.inspection.scale)]
    if not job.model.no_gradient:
        attacks.append(AutoAttack(title="Folded AutoAttack").suited_to(job))
    for number, attack in enumerate(attacks):
        audit.run(attack, audit.among(audit.standing), part_of(progress, number, len(attacks)))


@contextmanager
def as_rival(audit: AuditState, title: str) -> Iterator[None]:
    """Around an attack that the audit should have left nothing to break."""
    before = audit.outcomes.verdict[audit.job.everything]
    yield
    after = audit.outcomes.verdict
    broken = before.robust & ~after.robust if len(audit.job) == 1 else after.breaks(before)
    if broken.any():
        audit.rivals[title] = int(broken.sum())
        audit.outcomes.note(audit_beaten(list(audit.rivals), sum(audit.rivals.values())))


def run_the_standard_attack(audit: AuditState, progress: Progress) -> None:
    """PGD on the model as it is. With no gradient to follow, it leaves the images as they are."""
    job, title = audit.job, STANDARD_TITLE
    pgd = GradientAttack(title=title, loss=losses.pgd, steps=STANDARD_STEPS, eot=1, smooth=False)
    with as_rival(audit, title):
        if job.model.no_gradient and job.model.surrogate is None:
            found = judge_as_they_are(audit, progress)
        else:
            found = audit.run(pgd, job.order, progress, job)
    audit.outcomes.standard_accuracy = found.accuracy
    audit.outcomes.standard_state = found.verdict.state


def find_each_smallest_eps(audit: AuditState, progress: Progress) -> None:
    threat, job = audit.threat, audit.job
    if job.whole_batch and len(job) > 1:  # An image of a batch has no distance of its own.
        return
    smallest = SmallestEps(threat=threat, seed=audit.seed, inspection=audit.inspection)
    heats = FULL_SEARCH if audit.thorough or len(job) == 1 else BRIEF_SEARCH
    smallest = replace(smallest, heats=heats, misled=audit.outcomes.black_box_bound)

    def search(batch: Batch, progress: Progress) -> Candidates:
        found = smallest.search(job, batch, progress)
        within = (found.details["smallest_eps"] <= threat.limit).view(-1, 1, 1, 1)
        return replace(found, images=found.images.where(within, batch.originals))

    with as_rival(audit, "The search for the smallest ε"):
        size = smallest.chunk_size(job, audit.store)
        found = audit.attack("Smallest ε", search, job.order, progress, size)
    verdict, right = audit.outcomes.verdict, job.clean.attackable
    eps = found.details.get("smallest_eps", torch.zeros_like(verdict.margin))
    prediction = found.details.get("smallest_prediction", verdict.prediction).where(right, REJECT)
    # One of the audit's own breaks may be nearer.
    own = ~verdict.robust & (verdict.distance < eps)
    eps = verdict.distance.where(own, eps).double()
    wrong_class = verdict.prediction.where(verdict.state == State.BROKEN, REJECT)
    # What the referee takes for within ε must not be a rounding error above it.
    audit.outcomes.smallest_eps = eps.where(eps > threat.limit, eps.clamp(max=threat.eps))
    audit.outcomes.smallest_prediction = wrong_class.where(own, prediction)
