"""PGD, C&W, MIFPE, DAWA and DAWA^mt: one or more runs of the loop, each on the survivors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks import dawa
from dawa_core.attacks.base import Attack, Steps, option
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.moves import PaperMove
from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.results import Progress
from dawa_core.attacks.steps import Subject
from dawa_core.backends.model import TOLERATED_ROUNDING, Model
from dawa_core.core.goal import DEFAULT_C, Goal, Loss
from dawa_core.core.layout import margin_of
from dawa_core.core.tensors import as_labels
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted


class Run(NamedTuple):
    name: str
    loss: Loss
    targets: Tensor


def _margin(logits: Tensor, goal: Goal) -> Tensor:
    return margin_of(logits, goal.safe)


@dataclass(frozen=True, kw_only=True)
class GradientAttack(Attack):
    loss: Loss
    steps: int = option(100, least=0)
    c: float = option(DEFAULT_C, most=math.inf)
    nu: float = option(dawa.DEFAULT_NU, most=1)
    restarts: int | None = option(None, least=1)
    eot: int | None = option(None, least=1)
    smooth: bool = option(True)
    early_stop: bool = option(True)

    uses_alpha: ClassVar[bool] = False
    most_runs: ClassVar[int] = 1
    """For each restart."""

    def plan(self, job: Job, model: Model, batch: Batch) -> list[Run]:
        return [Run("untargeted", self.loss, batch.labels)]

    def guide(self, job: Job, rough: bool = False) -> Model:
        return job.model.guide(self.seed, self.eot, self.smooth, rough)

    def search(
        self, job: Job, batch: Batch, progress: Progress, model: Model | None = None
    ) -> Candidates:
        """On an accelerator, in float16 first, and again in float32 where that was too rough."""
        if model or len(job) == 1 or not job.model.has_float16(self.smooth):
            return self.follow(job, model or self.guide(job), batch, progress)
        exact, half = self.guide(job), self.guide(job, rough=True)
        found = self.follow(job, half, batch, progress)
        if len(rows := self._settle_in_float32(job, half, exact, batch, found).nonzero()[:, 0]):
            again = self.follow(job, exact, batch.take(rows), lambda *_: progress(1, "In float32"))
            found.merge(again, rows)
        return found

    def follow(self, job: Job, model: Model, batch: Batch, progress: Progress) -> Candidates:
        """Every run of the plan, along that model's gradient."""
        found = Candidates.of(batch.originals)
        runs = self.plan(job, model, batch) * (self.restarts or 1)
        for number, ascent in self._ascents(model, batch, runs, found):
            stage = f"Run {number + 1} of {len(runs)}" if runs[1:] else "Following the gradient"
            for iteration, _, _ in ascent:
                progress((number + iteration / (self.steps + 1)) / len(runs), stage)
        return found

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        """Every iterate of one image. A run goes on past a break, but no further run starts."""
        model, batch = self.guide(job), job.batch()
        found, runs = Candidates.of(batch.originals), self.plan(job, model, batch)
        runs *= self.restarts or 1
        for number, ascent in self._ascents(model, batch, runs, found):
            ascent.drops = False
            if subject.start is not None and not number:
                ascent.start = self.threat.project(subject.start, batch.originals)
            for iteration, image, answer in ascent:
                stops_here = found.unbroken & (ascent.best.success_at == iteration)
                at = number * (self.steps + 1) + iteration
                name = runs[number].name
                yield subject.describe(at, name, image, answer.logits, model.layout, stops_here)
        return found

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        super().conclude(job, outcomes)
        held = outcomes.robust & (outcomes.gradients > 0)
        for code, stuck, cause in [
            ("non-finite", outcomes.nan_gradient, "NaN in the gradient"),
            ("zero-gradient", ~outcomes.moved & ~outcomes.nan_gradient, "no gradient"),
        ]:
            if count := int((held & stuck).sum()):
                images = counted(count, "image")
                outcomes.warnings.append(f"{code}: {images} held with {cause}. Run the audit.")

    def _settle_in_float32(
        self, job: Job, half: Model, exact: Model, batch: Batch, found: Candidates
    ) -> Tensor:
        """Correct what float16 found, and say which images it may have failed."""
        in_doubt = found.nan_gradient | ~found.moved  # Their gradient was beyond its range.
        found.nan_gradient = torch.zeros_like(in_doubt)
        if not job.model.randomized:  # The luck of its draws would hide any rounding.
            goal = Goal.of(exact.layout, batch.labels)
            rough, fine = half.ask(found.images, goal, _margin), exact.ask(found.images, goal)
            assert rough.gradient is not None
            slope = (rough.gradient * self.threat.steepest(rough.gradient)).sum((1, 2, 3))
            error = (rough.logits - fine.logits).abs().amax(1)
            is_fine_enough = error <= TOLERATED_ROUNDING * self.threat.eps * slope
            in_doubt |= ~is_fine_enough | (fine.margin <= 2 * error) | ~found.unbroken
            # A break within float16's rounding did not stop the search, so it dates from its end.
            when = found.gradients.where(found.unbroken, found.success_at)
            found.margin, found.success_at = fine.margin, when.where(fine.broken, -1)
            found.gradients += 1
            found.queries += 1
        return in_doubt & found.unbroken

    def _ascents(
        self, model: Model, batch: Batch, runs: list[Run], found: Candidates
    ) -> Iterator[tuple[int, Ascent]]:
        """Each run from a fresh start around the original. Once it is over, `found` takes it in."""
        for number, run in enumerate(runs):
            rows = (found.unbroken | (not self.early_stop)).nonzero()[:, 0]
            if not len(rows):
                return
            ascent = Ascent(
                model,
                self.threat,
                originals=batch.originals[rows],
                start=self.threat.random_start(batch.originals[rows], self.seed, number),
                goal=Goal.of(model.layout, batch.labels[rows], self.c, targets=run.targets[rows]),
                loss=run.loss,
                steps=self.steps,
                move=PaperMove(nu=self.nu),
                early_stop=self.early_stop,
            )
            yield number, ascent
            part = ascent.result()
            part.success_at += number * (self.steps + 1) * ~part.unbroken
            found.merge(part, rows)


@dataclass(frozen=True, kw_only=True)
class Dawa(GradientAttack):
    loss: Loss = dawa.untargeted_loss
    target: Any = option(None)  # noqa: RUF009 - a field

    uses_alpha: ClassVar[bool] = True

    def plan(self, job: Job, model: Model, batch: Batch) -> list[Run]:
        if self.target is None:
            return super().plan(job, model, batch)
        targets = self.targets(job).to(batch.labels.device)[batch.positions]
        return [Run("targeted", dawa.targeted_loss, targets)]

    def targets(self, job: Job) -> Tensor:
        count = len(job)
        wanted = [self.target] * count if isinstance(self.target, Integral) else self.target
        targets = as_labels(wanted, count, job.defense.num_classes, "targets")
        if torch.any(targets == job.data.labels.cpu()):
            raise DawaError("A target is its image's true class. Give each image a wrong class.")
        return targets

    def check(self, job: Job) -> None:
        if self.target is not None:
            self.targets(job)

    def follow(self, job: Job, model: Model, batch: Batch, progress: Progress) -> Candidates:
        """A targeted run that breaks an image on the way to its target goes on from there."""
        found = super().follow(job, model, batch, progress)
        if self.target is None or not len(rows := (~found.unbroken).nonzero()[:, 0]):
            return found
        targets = self.targets(job).to(rows.device)[batch.positions[rows]]
        goal = Goal.of(model.layout, batch.labels[rows], self.c, targets=targets)
        # Here only the target counts as a break. The loss still weighs the truly safe outputs.
        goal = replace(goal, safe=goal.safe | ~model.layout.safe(targets))

        def loss(logits: Tensor, goal: Goal) -> Tensor:
            return dawa.targeted_loss(logits, replace(goal, safe=goal.layout.safe(goal.labels)))

        ascent = Ascent(
            model,
            self.threat,
            originals=batch.originals[rows],
            start=found.images[rows],
            goal=goal,
            loss=loss,
            steps=self.steps,
            move=PaperMove(nu=self.nu),
        )
        for _ in ascent:
            progress(1, "Going on to the target")
        further = ascent.result()
        found.add_costs(further, rows)
        found.images[rows[~further.unbroken]] = further.images[~further.unbroken]
        return found

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        super().conclude(job, outcomes)
        if self.target is not None:
            verdict = outcomes.verdict
            at_target = verdict.prediction == self.targets(job)
            outcomes.details["reached_target"] = at_target & verdict.broken & verdict.clean_correct


@dataclass(frozen=True, kw_only=True)
class MultiTargetDawa(GradientAttack):
    """DAWA, then a targeted run for each of the nine likeliest wrong classes."""

    loss: Loss = dawa.untargeted_loss

    uses_alpha: ClassVar[bool] = True
    most_runs: ClassVar[int] = 10
    effort: ClassVar[float] = 5

    def plan(self, job: Job, model: Model, batch: Batch) -> list[Run]:
        clean = model.ask(batch.originals, Goal.of(model.layout, batch.labels)).logits
        ranked = model.layout.likeliest_wrong_classes(clean, batch.labels, self.most_runs - 1).T
        targeted = [Run(f"target {n}", dawa.targeted_loss, t) for n, t in enumerate(ranked, 1)]
        return [*super().plan(job, model, batch), *targeted]
