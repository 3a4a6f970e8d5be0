"""Choosing what to attack: the model as it is, or one of the views of its core."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from dawa_core.attacks.job import Job
from dawa_core.audit.opening.anatomy import Anatomy, describe
from dawa_core.audit.opening.decisions import Decisions, find_decisions
from dawa_core.audit.opening.marks import Passage
from dawa_core.audit.opening.survey import Survey
from dawa_core.audit.opening.view import Core, Merge, View
from dawa_core.audit.walks import Walk, falling_margin, far, shortened, walk
from dawa_core.backends.model import Answer, Model, TorchModel
from dawa_core.backends.prepared import Network, Prepared
from dawa_core.backends.wrappers import with_surrogate
from dawa_core.core.calling import Forward
from dawa_core.core.goal import Goal
from dawa_core.core.layout import Layout
from dawa_core.core.threat import Threat
from dawa_core.support.errors import ModelError

_FEWEST_ROWS, _MOST_ROWS, _IMAGES_FOR_A_ROW = 4, 16, 12
_FIRST_BUDGET = 2 / 255
_MOST_SIDE_BY_SIDE = 3
_SAME_DIRECTION, _SAME_SCORES = 0.97, 1e-4
# Ratios of the distances at which the label changes. Two honest gradients differ by a few percent.
_NEARER, _CLEARLY_NEARER = 1.07, 1.25
_STILL_WORTH_A_TRY = 1.15


@dataclass(frozen=True)
class Opening:
    anatomy: Anatomy | None = None
    """None if no core was found."""
    view: View | None = None
    """What to attack, if not the model as it is."""
    second_best: list[View | None] = field(default_factory=list)
    """What else to try on the survivors. None is the model as it is."""
    changes_scores: bool = False
    detour: float = 1.0
    """How many times further the label holds along the model's own gradient than the view's."""
    decisions: Decisions | None = None
    """None if one network decides alone."""

    @property
    def is_bare(self) -> bool:
        """A network was found, and nothing around it alters its gradient or its scores."""
        return bool(
            self.anatomy
            and not (self.view or self.second_best or self.changes_scores or self.decisions)
        )

    @property
    def misleads(self) -> bool:
        return self.detour > _NEARER


@dataclass(eq=False)
class _Runner:
    """One way to a gradient. Every question gets the same random draws."""

    race: "Race"
    view: View | None
    network: Network
    surrogate: Network | None = None

    @property
    def layout(self) -> Layout:
        return self.network.layout

    def model(self) -> Model:
        forward: Forward = self.network.plain.seeded("race")
        if self.surrogate:
            forward = with_surrogate(forward, self.surrogate.plain.seeded("race"))
        return TorchModel(forward, self.layout, self.race.model.batcher)

    def ask(self, images: Tensor, labels: Tensor) -> Answer:
        return self.model().ask(images, Goal.of(self.layout, labels), falling_margin)

    @cached_property
    def first_look(self) -> Answer:
        return self.ask(self.race.batch.originals[:2], self.race.batch.labels[:2])

    @cached_property
    def walked(self) -> Walk:
        real, batch = self.race.model.one_draw(0), self.race.batch
        return shortened(walk(self.model(), real, Threat(), batch, _FIRST_BUDGET, 0), real, batch)

    @cached_property
    def distance(self) -> float:
        """To the change of label, as a geometric mean."""
        most = 2 * far(Threat(), self.race.batch.originals)
        return float(self.walked.radius.clamp(max=most).log().mean().exp())

    def works(self) -> bool:
        try:
            gradient = self.first_look.gradient
        except ModelError:  # As when the model overwrites what an earlier call's gradient needs.
            return False
        return gradient is not None and bool(gradient.nan_to_num(0).any())

    def runs_like(self, other: "_Runner") -> bool:
        mine, theirs = self.first_look, other.first_look
        assert mine.gradient is not None and theirs.gradient is not None
        a, b = (x.nan_to_num(0).flatten(1).cpu().double() for x in (mine.gradient, theirs.gradient))
        aligned = torch.cosine_similarity(a, b, eps=1e-300) > _SAME_DIRECTION
        return bool(aligned.all()) and _same_scores(mine.logits, theirs.logits)


class Race:
    """`own` is the model as attacks would take it, or None if it has no gradient."""

    def __init__(self, job: Job, rows: Tensor, own: Prepared | None) -> None:
        """It is run on the first few of those images."""
        self.model, count = job.model, len(rows)
        size = min(_MOST_ROWS, max(_FEWEST_ROWS, count // _IMAGES_FOR_A_ROW, min(count, 8)))
        batch = job.batch(rows[torch.arange(size, device=rows.device) % count])
        # Its own answers stand in for the labels, so that every image has a boundary to reach.
        layout = job.defense.layout
        logits = self.model.one_draw(0).ask(batch.originals, Goal.of(layout, batch.labels)).logits
        self.batch = batch._replace(labels=layout.fold(logits.nan_to_num()).argmax(1))
        self.own = None
        if own is not None:
            self.own = _Runner(self, None, own.smooth or own.real, own.surrogate)

    def run(self) -> Opening:
        image, layout = self.batch.originals[:1], self.model.real.layout
        # The survey must tell its images apart, even if the job has only one.
        probe = torch.cat([image, 1 - image.flip(2), image.roll(image.shape[3] // 2, 3) / 2])
        views: list[_Runner] = []
        with suppress(ModelError):  # Anybody's model may do what cannot be watched.
            survey = self._survey(layout, probe)
            views = list(self._views(survey))
        if not views:
            return Opening()
        untouched = survey.gives_logits_untouched()
        faithful = untouched or self._scores_are_a_views(views)
        best, second = self._rank(views, faithful)
        core = (best.view or views[0].view).core  # type: ignore[union-attr]
        detour = self.own.distance / best.distance if self.own and best.view else 1
        decisions = None
        if not untouched:
            with suppress(ModelError):
                decisions = find_decisions(survey, self.batch.originals, self.model.randomized)
        if decisions and decisions.gates and not decisions.scores_rejection and best.view:
            second = [each for each in second if each.view]  # Its own gradient sees no gate either.
        if decisions and faithful and not decisions.gate_count:  # Its heads are only averaged.
            decisions = None
        return Opening(
            anatomy=describe(survey.shadow, core, layout.width, decisions),
            view=best.view,
            second_best=[each.view for each in second],
            changes_scores=not faithful,
            detour=detour,
            decisions=decisions,
        )

    def _survey(self, layout: Layout, probe: Tensor) -> Survey:
        """On as many of the images as fit into memory. With none, that is an error."""
        with self.model.batcher.halving(slice(0, len(probe))):
            return Survey(self.model.real.plain, layout, probe)
        return self._survey(layout, probe[:-1])

    def _rank(self, views: list[_Runner], faithful: bool) -> tuple[_Runner, list[_Runner]]:
        """The best, and any that may be better. The simplest wins unless it is beaten."""
        own = self.own
        if own and faithful:
            views = [view for view in views if not view.runs_like(own)]
            nearest = min(views, key=lambda view: view.distance, default=None)
            if not nearest or own.distance < _NEARER * nearest.distance:
                return own, []
            if own.distance < _CLEARLY_NEARER * nearest.distance:
                return own, [nearest]
        if len(views) == 1 and not own:
            return views[0], []
        nearest = min(views, key=lambda view: view.distance)
        best = nearest if views[0].distance > _NEARER * nearest.distance else views[0]
        if own and best.distance > _CLEARLY_NEARER * own.distance:
            best = own
        second = [] if nearest is best else [nearest]
        # A detector beside the core shows only in the model's own gradient.
        unseen = own and own.layout.rejects and not best.layout.rejects
        if (
            own
            and own is not best
            and (unseen or own.distance < _STILL_WORTH_A_TRY * best.distance)
        ):
            second.append(own)
        return best, second

    def _scores_are_a_views(self, views: list[_Runner]) -> bool:
        """Also at the boundary, since a trick may act only where the model is in doubt."""
        if not (own := self.own):
            return False
        for view in views:
            if _same_scores(view.first_look.logits, own.first_look.logits):
                there = (self.batch.originals + view.walked.change).clamp(0, 1), self.batch.labels
                return _same_scores(view.ask(*there).logits, own.ask(*there).logits)
        return False

    def _views(self, survey: Survey) -> Iterator[_Runner]:
        has_steps = survey.shadow.comparisons.has_steps
        passages = [each for each in Passage if has_steps or each is not Passage.SOFT]
        for core in survey.cores:
            for merge in _merges(core, survey):
                distinct: dict[Passage, _Runner] = {}
                for passage in passages:
                    runner = self._runner(core, merge, passage)
                    if runner.works() and not any(runner.runs_like(x) for x in distinct.values()):
                        distinct[passage] = runner
                passages = list(distinct) or passages
                yield from distinct.values()

    def _runner(self, core: Core, merge: Merge, passage: Passage) -> _Runner:
        real = self.model.real
        view = View(real.plain.module, real.layout, core, merge, passage)
        return _Runner(self, view, real.inside(view.of, view.layout))


def _merges(core: Core, survey: Survey) -> Iterator[Merge]:
    yield Merge.MEAN
    if not core.heads:
        return
    calls = sum(readout.layer == core.heads[0].layer for readout in survey.shadow.readouts)
    if calls > 1 and core.heads[0].rows.each > 1:
        yield Merge.LAST
    if 1 < len(core.heads) <= _MOST_SIDE_BY_SIDE:
        yield Merge.SIDE_BY_SIDE


def _same_scores(first: Tensor, second: Tensor) -> bool:
    """Up to a scale and a shift, neither of which changes a margin's gradient."""
    if first.shape != second.shape:
        return False
    centred = (x.cpu().double().nan_to_num(0, 0, 0) for x in (first, second))
    a, b = (nn.functional.normalize(x - x.mean(1, keepdim=True), eps=1e-300) for x in centred)
    return bool((a - b).norm(dim=1).max() < _SAME_SCORES)
