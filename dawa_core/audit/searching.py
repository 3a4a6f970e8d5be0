"""The stages that follow a gradient: the cascade, and the cascade again where it fell short."""

from dataclasses import dataclass, replace

import torch

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.outcomes import Leads, Outcomes
from dawa_core.attacks.results import Progress, part_of
from dawa_core.attacks.sweep import Search
from dawa_core.audit.cascade import Cascade
from dawa_core.audit.deciding import conditions_of
from dawa_core.audit.inspection import inspect
from dawa_core.audit.rounds import CONVERGENCE, LONGER, ROUNDS
from dawa_core.audit.state import AuditState, OutOfTimeError, cut_short
from dawa_core.audit.walks import far
from dawa_core.core.findings import Finding

# Long runs on a model with honest gradients gain about 1% of the drop.
_STILL_FALLING = 0.05
# As a share of the drop: how far beyond its boundary the mean of several heads is clearly fooled.
_WELL_PAST = 0.15
_SUSPECTS = 8


@dataclass(frozen=True)
class _Search:
    """The cascade on one chunk."""

    audit: AuditState
    job: Job
    is_first: bool = False
    """Only the first search lists its rounds. A later one counts as one stage."""
    runs_on: bool = False

    def __call__(self, batch: Batch, progress: Progress) -> Candidates:
        audit = self.audit
        cascade = Cascade(self.job, audit.threat, batch, audit.inspection.c, audit.seed, audit.jump)
        try:
            steps = self._run(cascade, progress)
            found = cascade.candidates()
            found.details |= {"longest_run": steps, "looked_broken": ~found.unbroken}
        except OutOfTimeError:
            found = cut_short(cascade.found)
        return found if self.is_first else replace(found, stages=[])

    def _run(self, cascade: Cascade, progress: Progress) -> torch.Tensor:
        """Gives the steps of each image's longest run beyond the usual rounds."""
        count = len(ROUNDS) + len(LONGER) if self.runs_on else len(ROUNDS)
        leaves_decisions = conditions_of(self.audit.inspection, 0) is not None
        for number, plan in enumerate(ROUNDS):
            pairs = cascade.choose(plan)
            if leaves_decisions:  # Deeper in, it would only fool what it has fooled already.
                closest = cascade.by_rank(cascade.closeness).amin(0)
                pairs = pairs[closest[cascade.image[pairs]] > -_WELL_PAST]
            cascade.run(plan, part_of(progress, number, count), pairs)
        steps = torch.zeros_like(cascade.batch.labels)
        falling = cascade.found.unbroken
        for number, plan in enumerate(LONGER if self.runs_on else (), len(ROUNDS)):
            pairs = torch.cat([cascade.closest_pairs(), cascade.choose(plan)]).unique()
            pairs = pairs[falling[cascade.image[pairs]]]
            cascade.run(plan, part_of(progress, number, count), pairs)
            steps[falling] = plan.steps
            falling = cascade.candidates().details["gain"] > _STILL_FALLING
        return steps


def judge_as_they_are(audit: AuditState, progress: Progress) -> Outcomes:
    """The clean images' verdicts, for when no gradient can move them."""
    return audit.attack(
        "Clean", lambda batch, _: Candidates.of(batch[0]), audit.job.order, progress
    )


def search_every_image(audit: AuditState, progress: Progress) -> None:
    if not audit.inspection.has_gradient or audit.threat.eps == 0:
        judge_as_they_are(audit, progress)
        return
    search = _Search(audit, audit.inspection.job, is_first=True)
    audit.searched = audit.attack("Cascade", search, audit.job.order, progress)


def suspects(audit: AuditState) -> torch.Tensor:
    """The places of the survivors on which the search made the least progress, the worst first.

    A bare network has nowhere to hide a trick, and an opened model's has been found. There, only
    those count that, at the search's rate, not even a grey picture would break.
    """
    if audit.searched is None or "progress" not in audit.searched.details:
        return audit.job.order[:0]
    progress, wanted = audit.searched.details["progress"], audit.outcomes.robust
    opening = audit.inspection.opening
    if opening.view or (opening.anatomy and not (opening.anatomy.before or opening.anatomy.after)):
        least = audit.threat.eps / far(audit.threat, audit.job.model.real.probe)
        wanted = wanted & (progress < least)
    rows = audit.among(wanted)
    return rows[progress[rows].argsort(stable=True)[:_SUSPECTS]]


def look_again_at_the_suspects(audit: AuditState, progress: Progress) -> None:
    """A model may hide its gradient only on some images. What those show applies to all."""
    if len(audit.job) == 1 or not len(rows := suspects(audit)):
        return
    progress(0, "A second look")
    before, again = audit.inspection, inspect(audit.job, rows)
    view, was = again.opening.view, before.opening.view
    if view is None or (was and was.way == view.way):
        audit.inspection = replace(before, second_tries=again.second_tries | before.second_tries)
        return
    findings = audit.outcomes.findings
    audit.outcomes.findings = [each for each in findings if each not in before.findings]
    audit.inspection = again
    audit.outcomes.note(*again.findings)
    search = _Search(audit, again.job)
    audit.searched = audit.attack("A second look", search, audit.among(audit.standing), progress)


def run_on_until_it_settles(audit: AuditState, progress: Progress) -> None:
    """A long run on the closest few shows whether the short ones had converged."""
    job, leads = audit.inspection.job, audit.searched and audit.searched.leads
    # A randomized model's margins move by chance, and longer runs would only pick luck.
    if not leads or not len(leads.positions) or job.model.randomized:
        return
    rows, search = leads.positions, _going_on_from(leads, audit)
    checked = audit.attack(CONVERGENCE.name, search, rows, part_of(progress, 0, 2), len(rows))
    first_gain = float(checked.details["gain"][rows].median())
    if first_gain <= _STILL_FALLING or not len(rows := audit.among(audit.standing)):
        return
    search = _Search(audit, job, runs_on=True)
    longer = audit.attack(LONGER[0].name, search, rows, part_of(progress, 1, 2))
    steps, gain = (longer.details[name][rows].median() for name in ("longest_run", "gain"))
    if steps == LONGER[0].steps and audit.standing[rows].all():
        return  # It changed nothing that a reader could act on.
    evidence = f"Twenty more steps took a further {first_gain:.0%} off the closest margins."
    action = f"Ran every survivor for up to {int(steps)} more steps at a time"
    action += ", until it settled." if gain <= _STILL_FALLING else ". It is still falling."
    audit.outcomes.note(Finding("not-converged", evidence, action))


def _going_on_from(leads: Leads, audit: AuditState) -> Search:
    def search(batch: Batch, progress: Progress) -> Candidates:
        device, inspection = batch.labels.device, audit.inspection
        targets = leads.targets[:, None].to(device)
        cascade = Cascade(inspection.job, audit.threat, batch, inspection.c, audit.seed, 0, targets)
        cascade.gap = leads.gaps.to(device, copy=True)
        cascade.go_on_from(slice(None), leads.points.to(device))
        cascade.run(CONVERGENCE, progress, cascade.closest_pairs())
        cascade.found.details["gain"] = cascade.gain
        return replace(cascade.found, stages=[])

    return search


def allow_for_a_jump(audit: AuditState, progress: Progress) -> None:
    """If the scores jump at the boundary, the rounds took close pairs for far ones."""
    if not audit.jump:
        return
    job = audit.inspection.job
    audit.attack("Past the jump", _Search(audit, job), audit.among(audit.standing), progress)
    if job.model.smooth is None:  # Another output need not be 0 there.
        evidence = (
            f"Just short of where the label changes, the margin is still up to {audit.jump:.3g}, "
            "so images that are nearly broken look safe."
        )
        action = "Measured from there how close each image is, and gave the close ones long runs."
        audit.outcomes.note(Finding("score-jump", evidence, action))


def try_the_other_gradients(audit: AuditState, progress: Progress) -> None:
    """The gradient that the rounds followed may be a poorer guide than one of these."""
    tries = {} if audit.searched is None else audit.inspection.second_tries
    for number, (name, job) in enumerate(tries.items()):
        watch = part_of(progress, number, len(tries))
        audit.attack(name, _Search(audit, job), audit.among(audit.standing), watch)
