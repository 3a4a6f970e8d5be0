"""The search for a model whose logits depend on their batch: it attacks the referee's, whole.

A break that was found in any other batch would not be one there. An image that is broken or
hopeless still shifts the batch's statistics, and so works against the others.
"""

from functools import partial

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.moves import PaperMove
from dawa_core.attacks.results import Progress, part_of
from dawa_core.audit.doubting import QUERIES
from dawa_core.audit.square import Square
from dawa_core.audit.state import AuditState
from dawa_core.core.findings import Finding
from dawa_core.core.goal import Goal
from dawa_core.core.layout import is_right, is_safe
from dawa_core.support.text import counted

_STEPS, _REACH = 60, 0.25
_TITLE = "Whole batches"


def attack_whole_batches(audit: AuditState, progress: Progress) -> None:
    job, inspection = audit.job, audit.inspection

    if inspection.has_gradient and audit.threat.eps > 0:
        audit.attack(_TITLE, partial(_search, audit), job.order, progress)
    else:
        audit.run(Square(title="Square", queries=QUERIES), job.order, progress)
    size = counted(min(len(job), job.whole_batch or 0), "image")
    audit.outcomes.note(
        Finding(
            "batch-dependent",
            "The same image got other logits beside another one.",
            f"Attacked and judged each batch of up to {size} as a whole. Other batches would give "
            "another figure.",
            # With no network to be seen, nothing vouches for its gradient.
            is_bound=inspection.opening.anatomy is None,
        )
    )


def _search(audit: AuditState, batch: Batch, progress: Progress) -> Candidates:
    """Of all the batches on the way, it keeps the one in which the fewest images stand."""
    job, inspection = audit.job, audit.inspection
    guide, real = inspection.job.model.guide(audit.seed), job.model.real_model(audit.seed)
    clean = job.clean.logits[batch.positions.cpu()].to(job.device)
    right = is_right(real.layout.state(clean, batch.labels))

    def margin(logits: Tensor, goal: Goal) -> Tensor:
        runner_up = logits.detach().masked_fill(goal.safe, -torch.inf).argmax(1)
        aimed = Goal.of(goal.layout, goal.labels, inspection.c, target_outputs=runner_up)
        return 2 / inspection.scale * losses.pair_margin(logits, aimed)

    def soft_count(logits: Tensor, goal: Goal) -> Tensor:
        """Of the breaks, so that the images near their boundary get the others' help."""
        return margin(logits, goal).sigmoid()

    found, fewest = Candidates.of(batch.originals), len(right) + 1
    runs = [(soft_count, False), (margin, False), (soft_count, True)]
    for number, (loss, from_the_best) in enumerate(runs):
        ascent = Ascent(
            guide,
            audit.threat,
            batch.originals,
            start=found.images if from_the_best else batch.originals,
            goal=Goal.of(guide.layout, batch.labels),
            loss=loss,
            steps=_STEPS,
            move=PaperMove(_REACH),
            early_stop=False,
        )
        for iteration, images, answer in ascent:
            part_of(progress, number, len(runs))(iteration / (_STEPS + 1), _TITLE)
            if inspection.job.model.smooth:
                answer = real.ask(images, Goal.of(real.layout, batch.labels))
            standing = int((right & is_safe(real.layout.state(answer.logits, batch.labels))).sum())
            if standing <= fewest:
                fewest, found.images = standing, images.clone()
        found.gradients += ascent.result().gradients
    found.success_at = found.gradients + 1
    return found
