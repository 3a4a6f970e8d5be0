"""Two unlike approaches to the survivors. Each goes as far as its own breaks show that it pays.

No one step is best on every model. Long steps from a random start find a better corner of the ball.
Short steps from the clean image find breaks that look like no attack, even to a network that was
trained to notice one.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch
from dawa_core.attacks.moves import DampedMove, PaperMove
from dawa_core.attacks.results import Progress, part_of, span
from dawa_core.audit.cascade import Cascade
from dawa_core.audit.rounds import Round
from dawa_core.audit.state import AuditState, OutOfTimeError, cut_short


class Approach(NamedTuple):
    first: int
    """How many of the closest survivors get it in any case."""
    sure: float
    """So does every survivor with at most this closeness."""
    furthest: float
    """None with more does."""


_LONG, _SHORT = Approach(1, sure=0.035, furthest=0.2), Approach(12, sure=0, furthest=0.6)
_BEYOND_ITS_BREAKS = 4
# Any deeper in, the network is fooled already and something else holds the image.
_FOOLED = -0.05
# At the very boundary, which corner a run ends in is luck.
_BORDERLINE, _RESTARTS = 0.008, 3
_LIKELIEST_CLASSES = 2

_TITLE = "Other approaches"
_round = partial(Round, _TITLE, at_once=True)
_SCOUT = _round(8, move=PaperMove(0.12), start="clean")
_BOTH = _round(50, 0.22, PaperMove(0.1), start="clean", restarts=_RESTARTS)
_FINISH = _round(30, 0.015, DampedMove(0.25), exact=True)


def try_other_approaches(audit: AuditState, progress: Progress) -> None:
    """In waves, from the boundary outwards."""
    # A randomized model's margins move by chance, and further runs would only pick luck.
    if audit.searched is None or audit.inspection.job.model.randomized:
        return
    if (closeness := audit.searched.details.get("closeness")) is None:
        return
    hopeful = audit.standing & (closeness > _FOOLED)
    if not hopeful.any():
        return
    ascending = closeness[hopeful].sort().values.tolist()
    frontier = {each: max(each.sure, *ascending[: each.first]) for each in (_LONG, _SHORT)}
    # The convergence check's steps are long ones too.
    frontier[_LONG] = _beyond(frontier[_LONG], closeness[audit.searched.robust & ~audit.standing])
    untried = {each: hopeful & (closeness <= each.furthest) for each in frontier}
    # An image has several pairs at work, so fewer images go at a time.
    done, size = 0.0, max(1, audit.store.chunk_size(audit.job) // 2)
    while True:
        due = {
            each: untried[each] & audit.standing & (closeness <= frontier[each])
            for each in frontier
        }
        if not len(rows := audit.among(due[_LONG] | due[_SHORT])):
            return
        watch = span(progress, done, done := (1 + done) / 2)
        found = audit.attack(_TITLE, partial(_search, audit, due), rows, watch, size)
        by_long_steps = found.details["by_long_steps"]
        for each, won in {_LONG: by_long_steps, _SHORT: ~by_long_steps}.items():
            frontier[each] = _beyond(frontier[each], closeness[due[each] & won & ~audit.standing])
            untried[each] &= ~due[each]


def _beyond(frontier: float, breaks: Tensor) -> float:
    """How far an approach goes, once it has broken images of this closeness."""
    return max([frontier, *(_BEYOND_ITS_BREAKS * breaks).tolist()])


def _search(
    audit: AuditState, due: dict[Approach, Tensor], batch: Batch, progress: Progress
) -> Candidates:
    assert audit.searched is not None
    job, device, places = audit.inspection.job, batch.labels.device, batch.positions.cpu()
    best, closeness = (audit.searched.details[name][places] for name in ("target", "closeness"))
    guide, best = job.model.guide(audit.seed), best.to(device)
    clean = job.clean_logits(guide, batch)
    likeliest = guide.layout.likeliest_wrong_outputs(clean, batch.labels, _LIKELIEST_CLASSES)
    # The long steps aim at the cascade's best target, and the short ones at the other likely ones.
    targets = torch.cat([best[:, None].expand(-1, _RESTARTS), likeliest], 1)
    cascade = Cascade(job, audit.threat, batch, audit.inspection.c, audit.seed, targets=targets)
    long, short = due[_LONG][places], due[_SHORT][places].to(device)
    again = (long & (closeness < _BORDERLINE)).repeat(_RESTARTS - 1)
    long_pairs = torch.cat([long, again]).nonzero()[:, 0].to(device)
    is_other = (best != likeliest.T) | (likeliest.shape[1] == 1)
    short_pairs = _RESTARTS * len(best) + (short & is_other).flatten().nonzero()[:, 0]
    try:
        cascade.run(_SCOUT, part_of(progress, 0, 3), short_pairs)
        both = torch.cat([long_pairs, cascade.choose(_BOTH)])
        cascade.run(_BOTH, part_of(progress, 1, 3), both)
        cascade.run(_FINISH, part_of(progress, 2, 3))
    except OutOfTimeError:
        cut_short(cascade.found)
    cascade.found.details["by_long_steps"] = cascade.by_rank(cascade.gap).argmin(0) < _RESTARTS
    return replace(cascade.found, stages=[])
