"""The stages for models that take several decisions, and what holds each survivor in the end."""

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch
from dawa_core.attacks.outcomes import HOLDERS
from dawa_core.attacks.results import Progress
from dawa_core.audit.conditions import Conditions, ConditionSearch
from dawa_core.audit.inspection import Inspection
from dawa_core.audit.opening.marks import Passage
from dawa_core.audit.state import AuditState
from dawa_core.core.findings import Finding
from dawa_core.core.layout import State
from dawa_core.core.tensors import mean_of
from dawa_core.support.text import counted

# Of the clean gap. Less than this past the boundary may be rounding.
_CLEARLY_FOOLED = 1.05
# Of all the images. A model with steps in it may overturn that many shallow breaks by rounding.
_BORDERLINE = 0.005


def conditions_of(inspection: Inspection, seed: int) -> Conditions | None:
    """None unless there are several decisions to attack."""
    opening, model = inspection.opening, inspection.job.model
    # Votes that differ only by chance are what EOT's mean is for.
    if not opening.decisions or (model.randomized and not opening.decisions.gate_count):
        return None
    passage = opening.view.passage if opening.view else Passage.FOLLOW
    call = inspection.job.clean.network.plain.seeded("conditions", seed)
    return Conditions(call, opening.decisions, passage, model.batcher)


def attack_every_decision(audit: AuditState, progress: Progress) -> None:
    if audit.searched is None or not (model := conditions_of(audit.inspection, audit.seed)):
        return

    def search(batch: Batch, progress: Progress) -> Candidates:
        own = conditions_of(audit.inspection, audit.seed)  # Each chunk's draws start afresh.
        assert own is not None
        return ConditionSearch(audit.job, own, audit.threat, batch).search(progress)

    before = int(audit.outcomes.robust.sum())
    audit.decided = audit.attack("Every decision", search, audit.among(audit.standing), progress)
    voters, gates = len(model.decisions.voters), model.decisions.gate_count
    evidence = f"The answer rests on {counted(voters, 'head')}"
    evidence += f" and {counted(gates, 'threshold')}." if gates else "."
    action = (
        "Attacked them together, each with a weight that grows while it resists. That broke "
        f"{counted(before - int(audit.outcomes.robust.sum()), 'more image')}."
    )
    if not before:
        action = "Nothing more, since no image was left for an attack on them together."
    audit.outcomes.note(Finding("several-decisions", evidence, action))


def _measured(audit: AuditState, name: str, of_decisions: bool = False) -> Tensor:
    outcomes = audit.decided if of_decisions else audit.searched
    nothing = torch.zeros_like(audit.outcomes.robust)
    return nothing if outcomes is None else outcomes.details.get(name, nothing)


def unexplained(audit: AuditState) -> dict[str, Tensor]:
    """The survivors that stand for no reason that the audit can see, by the trace they left."""
    view, robust = audit.inspection.opening.view, audit.outcomes.robust
    if audit.inspection.job.model.randomized:  # There, any of these can be chance.
        return {}
    traces = {
        "the search saw a break that the referee then did not": _measured(audit, "looked_broken"),
    }
    if audit.decided is not None:
        met = _measured(audit, "met", of_decisions=True)
        traces["every head was fooled and every threshold kept, and the model was not"] = met
    elif view and view.core.heads:
        fooled = _measured(audit, "progress") > _CLEARLY_FOOLED
        traces["the network inside was fooled, and the model was not"] = fooled
    return {how: robust & where for how, where in traces.items() if (robust & where).any()}


def is_unexplained(audit: AuditState) -> Tensor:
    return torch.stack([torch.zeros_like(audit.standing), *unexplained(audit).values()]).any(0)


def say_what_holds_the_survivors(audit: AuditState, progress: Progress) -> None:
    outcomes, unseen = audit.outcomes, is_unexplained(audit)
    gradient_failed = outcomes.black_box_bound
    borderline = max(1, _BORDERLINE * len(outcomes)) if len(outcomes) > 1 else 0
    if unseen.sum() > borderline and not gradient_failed:
        traces = unexplained(audit).items()
        said = (f"On {counted(int(where.sum()), 'image')}, {how}." for how, where in traces)
        action = (
            "Ran attacks that need no gradient on those. The figure is a bound: without them it "
            f"would be {mean_of(outcomes.accuracy * ~unseen):.1%}."
        )
        outcomes.note(Finding("unexplained", " ".join(said), action, is_bound=True))
    by_decision = _measured(audit, "fooled", of_decisions=True)
    by_decision = by_decision | (outcomes.verdict.state == State.REJECTED)
    outcomes.held_by = by_decision * HOLDERS.index("decision")
    outcomes.held_by[unseen | gradient_failed] = HOLDERS.index("unexplained")
