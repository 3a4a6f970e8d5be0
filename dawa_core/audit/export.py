"""An adversarial image in whole 8-bit levels, so that it still works once saved as a PNG."""

from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.loop import Ascent
from dawa_core.audit.state import AuditState
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict

_STEPS = 100
_TARGETS = 3


def allowed_levels(eps: float) -> int:
    return int(eps * 255 + 1e-4)


def to_levels(images: Tensor, originals: Tensor, threat: Threat) -> Tensor:
    """The nearest 8-bit image that is no further from the 8-bit original than ε allows."""
    base = (originals * 255).round()
    change = images * 255 - base
    if threat.norm == "Linf":
        change = change.round().clamp(-allowed_levels(threat.eps), allowed_levels(threat.eps))
    else:
        change = change.trunc()
    return (base + change).clamp(0, 255) / 255


def exportable(audit: AuditState) -> tuple[Tensor, Verdict] | None:
    """An 8-bit image with the verdict that it is broken, or None if only the float image is."""
    job, threat, seed, inspection = audit.job, audit.threat, audit.seed, audit.inspection
    originals, labels, _ = job.batch()
    start = audit.outcomes.adversarial.to(originals)

    def if_broken(images: Tensor) -> tuple[Tensor, Verdict] | None:
        verdict = job.referee.judge(threat, originals, labels, images, seed=(seed, 0))
        return (images, verdict) if verdict.broken else None

    exported = if_broken(to_levels(start, originals, threat))
    if exported is not None or not inspection.has_gradient:
        return exported
    # Rounding undid the break, so attack on, within the levels that a file can hold.
    inner = Threat("Linf", allowed_levels(threat.eps) / 255) if threat.norm == "Linf" else threat
    model, real = inspection.job.model.guide(seed), job.model.one_draw(seed)
    reached = model.ask(start, Goal.of(model.layout, labels)).logits
    for outputs in model.layout.likeliest_wrong_outputs(reached, labels, _TARGETS).T:
        goal = Goal.of(model.layout, labels, inspection.c, target_outputs=outputs)
        ascent = Ascent(
            model,
            inner,
            originals,
            start=inner.project(start, originals),
            goal=goal,
            loss=losses.pair_margin,
            steps=_STEPS,
            drops=False,
        )
        for iterate in ascent:
            rounded = to_levels(iterate.images, originals, threat)
            promising = real.ask(rounded, Goal.of(real.layout, labels)).broken
            if promising and (exported := if_broken(rounded)) is not None:
                return exported
    return None
