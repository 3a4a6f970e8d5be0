"""The stage for a randomized model whose draws are very unlike, as when it picks one of two nets.

The mean over draws then goes on fooling those that it has fooled already, and leaves the others.
"""

from functools import partial

from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.moves import PaperMove
from dawa_core.attacks.results import Progress
from dawa_core.audit.state import AuditState
from dawa_core.core.goal import Goal
from dawa_core.core.layout import margin_of
from dawa_core.core.verdict import Verdict

_TITLE, _STEPS, _REACH = "Draws that hold", 30, 0.2


def attack_the_draws_that_hold(audit: AuditState, progress: Progress) -> None:
    """On images that are far past the boundary on average, and yet right in some draws."""
    if audit.searched is None or not audit.inspection.job.model.randomized:
        return
    far_past = audit.outcomes.verdict.margin < -2 * audit.inspection.scale
    if not len(rows := audit.among(audit.standing & far_past)):
        return
    # On one image, a few draws more or less are luck. So the two searches compete on all of them.
    outcomes, before = audit.outcomes, audit.outcomes.take(rows)
    outcomes.verdict[rows] = Verdict.pending(len(rows))
    try:
        audit.attack(_TITLE, partial(_search, audit), rows, progress)
    finally:
        if not outcomes.accuracy[rows].sum() < before.accuracy.sum():
            outcomes.verdict[rows], outcomes.success_at[rows] = before.verdict, before.success_at
            outcomes.adversarial[rows] = before.adversarial


def _search(audit: AuditState, batch: Batch, progress: Progress) -> Candidates:
    def until_fooled(logits: Tensor, goal: Goal) -> Tensor:
        """A draw stops pulling once it is clearly fooled."""
        return -margin_of(logits, goal.safe).clamp(min=-audit.inspection.scale)

    guide = audit.inspection.job.model.guide(audit.seed)
    ascent = Ascent(
        guide,
        audit.threat,
        batch.originals,
        start=batch.originals,
        goal=Goal.of(guide.layout, batch.labels),
        loss=until_fooled,
        steps=_STEPS,
        move=PaperMove(_REACH),
        early_stop=False,
    )
    for iterate in ascent:
        progress(iterate.iteration / (_STEPS + 1), _TITLE)
    found = ascent.result()
    found.images = iterate.images  # The lowest mean margin is just what misled the cascade.
    found.success_at = found.gradients + 1
    return found
