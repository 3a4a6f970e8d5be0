"""The several decisions behind one answer: heads that vote, and gates that compare a score.

Each is a *condition* on an attack, with a margin that is positive while the attack has its way:
a voter names the target, and a gate falls as it does on the clean image.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dawa_core.audit.opening.marks import Passage, Rows
from dawa_core.audit.opening.shadow import Shadow
from dawa_core.audit.opening.survey import Survey
from dawa_core.audit.opening.view import Core, by_image, watch
from dawa_core.core.layout import Layout
from dawa_core.support.errors import ModelError
from dawa_core.support.random_streams import RandomStream

_MOST_VOTERS, _MOST_GATES = 8, 8


@dataclass(frozen=True)
class Voter:
    core: Core
    """Of one head."""
    call: int | None
    """Which of its calls in a pass. None for their mean."""

    def scores(self, shadow: Shadow) -> Tensor | None:
        """One for each class. None if the model took another branch on this batch."""
        (head,), count = self.core.heads, len(shadow.images)
        calls = [each.scores for each in shadow.readouts if each.layer == head.layer]
        if sum(map(len, calls)) != count * head.rows.each:
            return None
        scores = by_image(torch.cat(calls).float(), count, head.rows)
        scores = scores.mean(1) if self.call is None else scores[:, self.call]
        return self.core.layout.fold(self.core.sign * scores[:, self.core.columns])


@dataclass(frozen=True)
class Decisions:
    voters: tuple[Voter, ...]
    gates: tuple[int, ...]
    """Their places among the comparisons of a pass."""
    scores_rejection: bool
    """The model's reject output has a slope, which makes it one more gate."""
    outer: Layout

    @property
    def gate_count(self) -> int:
        return len(self.gates) + self.scores_rejection

    @property
    def rows(self) -> Rows:
        return self.voters[0].core.rows

    def gate_margins(self, shadow: Shadow, answer: Tensor) -> list[Tensor | None]:
        margins: list[Tensor | None] = [
            shadow.gates[place] if place < len(shadow.gates) else None for place in self.gates
        ]
        if self.scores_rejection:
            margins.append(_lead_over_rejection(shadow, answer, self.outer))
        return margins


def find_decisions(survey: Survey, images: Tensor, randomized: bool) -> Decisions | None:
    """None if one network decides alone. `images` are a few of the real ones."""
    with RandomStream("survey").active():
        shadow, answer = watch(survey.model, images)
    outer, voters = survey.layout, []
    for core in survey.voters():
        calls = core.rows.each
        # Calls on random copies of an image differ only by chance, and count as one voter.
        own = [Voter(core, None)] if randomized else [Voter(core, n) for n in range(calls)]
        if (scores := own[0].scores(shadow)) is not None:
            agrees = (scores.argmax(1) == outer.fold(answer).argmax(1)).float().mean() > 0.5
            voters += own if agrees or survey.has_a_say(core.heads[0]) else []
    places = range(min(len(survey.shadow.gates), _MOST_GATES))
    gates = tuple(place for place in places if _matters(survey, place))
    inside = any(voter.core.layout.rejects for voter in voters)
    scores_rejection = bool(outer.rejects) and not inside and _has_slope(shadow, answer, outer)
    if not voters or len(voters) + len(gates) + scores_rejection < 2:
        return None
    return Decisions(tuple(voters[:_MOST_VOTERS]), gates, scores_rejection, outer)


def _matters(survey: Survey, place: int) -> bool:
    """Whether any answer changes when that comparison falls the other way."""
    with suppress(ModelError), RandomStream("survey").active():
        _, answer = watch(survey.model, survey.probe, Passage.FOLLOW, flipped=place)
        return not torch.equal(*(survey.layout.predict(x) for x in (answer, survey.answer)))
    return True


def _lead_over_rejection(shadow: Shadow, answer: Tensor, outer: Layout) -> Tensor | None:
    if (mark := shadow.mark_of(answer)) is None:
        return None
    return outer.fold(mark.twin).amax(1) - mark.twin[:, outer.rejects].amax(1)


def _has_slope(shadow: Shadow, answer: Tensor, outer: Layout) -> bool:
    """A yes or no that is only added to the best score has none."""
    with torch.enable_grad():
        if (lead := _lead_over_rejection(shadow, answer, outer)) is None:
            return False
        (gradient,) = torch.autograd.grad(lead.sum(), shadow.images, allow_unused=True)
    return gradient is not None and bool(gradient.nan_to_num(0).any())
