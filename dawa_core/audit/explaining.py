"""The stages that measure what a usual evaluation would have missed, for the findings."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.results import Progress
from dawa_core.audit.state import AuditState
from dawa_core.core.findings import Finding
from dawa_core.core.layout import State, is_safe

_IMAGES, _STEPS = 64, 10
_SINK_ACTION = "Attacked the folded margin, which pushes down every safe output together."


def _sample(audit: AuditState) -> Tensor:
    return audit.among(audit.outcomes.verdict.clean_correct)[:_IMAGES]


def measure_the_opening(audit: AuditState, progress: Progress) -> None:
    """What an evaluation that did not open the model would have found."""
    outcomes, rows = audit.outcomes, _sample(audit)
    if not audit.inspection.opening.view or audit.searched is None or not len(rows):
        return
    if audit.job.model.no_gradient:
        gain = "A gradient attack cannot move, and would call the image safe."
        if len(outcomes) > 1:
            gain = (
                "A gradient attack cannot move, and would report the clean accuracy, "
                f"{outcomes.clean_accuracy:.1%}."
            )
    else:
        pgd = GradientAttack(
            title="Standard attack", loss=losses.pgd, steps=_STEPS, smooth=False, eot=1
        )
        found = audit.run(pgd, rows, progress, audit.job, size=_IMAGES)
        standing, left = (int(each.robust[rows].sum()) for each in (found, outcomes))
        gain = (
            f"Of {len(rows)} images, a short PGD on the model as it is left {standing} standing, "
            f"and the audit {left}."
        )
        if len(rows) == 1:
            theirs, ours = ("left it standing" if n else "broke it" for n in (standing, left))
            gain = f"A short PGD on the model as it is {theirs}, and the audit {ours}."
    if finding := audit.outcomes.finding(audit.inspection.findings[0].code):
        audit.outcomes.note(replace(finding, evidence=f"{finding.evidence} {gain}"))


def look_for_the_sink(audit: AuditState, progress: Progress) -> None:
    job, rows = audit.inspection.job, _sample(audit)
    if not job.defense.layout.has_sink or audit.searched is None or not len(rows):
        return
    # MIFPE is blind to the sink like PGD, and unlike it is not misled by the logits' scale.
    blind = GradientAttack(threat=audit.threat, seed=audit.seed, loss=losses.mifpe, steps=_STEPS)
    # With float16, the attack chooses its precision itself.
    guide = None if job.model.has_float16() else job.model.guide(audit.seed, rough=True)
    search = partial(blind.search, job, model=guide)
    found = audit.attack("Conventional attack", search, rows, progress, size=_IMAGES)
    states = found.verdict.state[rows]
    standing, left = int(is_safe(states).sum()), int(audit.outcomes.robust[rows].sum())
    if not (sunk := standing - int((states == State.TRUE).sum())):
        return
    if len(rows) == 1:
        audit.outcomes.note(
            one_image_sank("A short conventional attack", State(int(states)), bool(left))
        )
        return
    points = 100 * audit.outcomes.clean_accuracy * (standing - left) / len(rows)
    evidence = (
        f"Of {len(rows)} images that are right when clean, a short conventional attack left "
        f"{standing} standing, {sunk} of them in the sink. The audit left {left}, so the "
        f"conventional figure is about {points:.0f} points too high."
    )
    audit.outcomes.note(Finding("dummy-sink", evidence, _SINK_ACTION))


def one_image_sank(attack: str, state: State, held: bool) -> Finding:
    outcome = "found no break either" if held else "broke the image"
    sink = "the reject output" if state == State.REJECTED else "the dummy of the true class"
    return Finding("dummy-sink", f"{attack} settled for {sink}. The audit {outcome}.", _SINK_ACTION)
