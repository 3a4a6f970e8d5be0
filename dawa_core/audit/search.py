"""The audit's plan for each batch: which stages run, on whom, and what they bring to light."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dawa_core.attacks import losses
from dawa_core.attacks.autoattack import AutoAttack
from dawa_core.attacks.base import Attack
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.gradient import GradientAttack, MultiTargetDawa
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.audit.black_box import black_box_attacks, transfer
from dawa_core.audit.cascade import ROUNDS, Cascade, Round, offer
from dawa_core.audit.checks import Checks
from dawa_core.audit.inspection import ONLY_A_BOUND, inspect
from dawa_core.audit.opening.words import what_opening_gained
from dawa_core.audit.square import Square
from dawa_core.core.defense import Defense
from dawa_core.core.findings import Finding
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.layout import is_safe
from dawa_core.core.threat import Threat
from dawa_core.support.text import counted

_SINK_IMAGES, _SINK_STEPS = 64, 10
_CHECKED_SURVIVORS = 8
# The fewer are for a bare network whose gradient has just passed the other checks.
_CHECK_QUERIES, _FEWER_CHECK_QUERIES = 100, 20
_FEWEST_TRIES = 5
# Long runs on a model with honest gradients gain about 1% of the drop.
_STILL_FALLING = 0.05
_LONGER = [Round("Longer runs", *each) for each in ((100, 1), (200, 0.3), (400, 0.1))]

BatchSearch = Callable[[Batch, Progress], Candidates]


@dataclass
class Stage:
    name: str
    attacked: int = 0
    broken: int = 0
    gradients: int = 0
    queries: int = 0
    seconds: float = 0.0


class AuditSearch:
    """Inspects the model once. What one batch reveals about its gradients applies to all."""

    def __init__(self, job: Job, threat: Threat, seed: int, thorough: bool) -> None:
        self.threat, self.seed, self.thorough = threat, seed, thorough
        self.inspection = inspect(job)
        self.as_given, self.job = job, self.inspection.adapt(job)
        self.real = self.job.real_model(seed)
        self.c = self.inspection.c
        self.findings = {finding.code: finding for finding in self.inspection.findings}
        self.stages: dict[str, Stage] = {}
        self.black_box = self.inspection.needs_black_box
        self._spared: list[Tensor] = []
        """The places of each batch's survivors, while the gradients seemed sound."""
        self.sink_sample: tuple[Tensor, Tensor] | None = None
        """Some images' places, and the states in which a conventional attack left them."""
        self.standard_sample: tuple[Tensor, int] | None = None
        """Some images' places, and how many PGD left standing along the model's own gradient."""
        self._checked, self._jump = False, 0.0

    def __call__(self, batch: Batch, progress: Progress) -> Candidates:
        self.batch, self.found = batch, Candidates.of(batch.originals)
        if self.threat.eps == 0:
            return self.found
        plan: list[Callable[[Progress], None]] = []
        if self.inspection.has_gradient:
            self.cascade = Cascade(self.job, self.threat, batch, self.c, self.seed)
            self.found, self.cascade.jump = self.cascade.found, self._jump
            plan += [self._attack_as_usual, self._look_for_sink]
            plan += [partial(self._round, r, None) for r in ROUNDS]
            plan += [self._run_on, self._check_gradients]
            plan += [partial(self._try_again, *x) for x in self.inspection.second_tries.items()]
            plan += [self._check_with_black_box]
        plan += [self._without_gradients]
        if self.thorough and self.inspection.has_gradient:
            plan += [self._thorough]
        for number, stage in enumerate(plan):
            if self.found.unbroken.any():
                stage(part_of(progress, number, len(plan)))
        if not self.black_box:
            self._spared.append(batch.positions[self.found.unbroken])
        return self.found

    def revisits(self) -> list[Tensor]:
        """Earlier batches' survivors, if a later batch showed that the gradients mislead."""
        return [rows for rows in self._spared if len(rows)] if self.black_box else []

    def _standing(self) -> Tensor:
        return self.found.unbroken.nonzero()[:, 0]

    def _round(self, plan: Round, pairs: Tensor | None, progress: Progress) -> None:
        pairs = self.cascade.choose(plan) if pairs is None else pairs
        with self._stage(plan.name, self.cascade.image[pairs].unique()):
            for done in self.cascade.run(plan, pairs):
                progress(done, plan.name)

    def _attack_as_usual(self, progress: Progress) -> None:
        """What an evaluation that did not open the model would have found."""
        if self.standard_sample or not self.inspection.opening.view or self.as_given.no_gradient:
            return
        rows, name = self._standing()[:_SINK_IMAGES], "Standard attack"
        pgd = GradientAttack(threat=self.threat, seed=self.seed, loss=losses.pgd, steps=_SINK_STEPS)
        search = partial(replace(pgd, smooth=False, eot=1).search, self.as_given)
        logits = self._offer(name, search, rows, progress)
        standing = is_safe(self.real.layout.state(logits, self.batch.labels[rows]))
        self.standard_sample = self.batch.positions[rows].cpu(), int(standing.sum())

    def _look_for_sink(self, progress: Progress) -> None:
        if self.sink_sample is not None or not self.real.layout.has_sink:
            return
        rows = torch.arange(len(self.batch.labels), device=self.job.device)[:_SINK_IMAGES]
        # MIFPE is blind to the sink like PGD, and unlike it is not misled by the logits' scale.
        blind = GradientAttack(
            threat=self.threat, seed=self.seed, loss=losses.mifpe, steps=_SINK_STEPS
        )
        search = partial(blind.search, self.job, model=self.cascade.fast)
        logits = self._offer("Conventional attack", search, rows, progress)
        states = self.real.layout.state(logits, self.batch.labels[rows])
        self.sink_sample = self.batch.positions[rows].cpu(), states.cpu()

    def _run_on(self, progress: Progress) -> None:
        """A long run on the closest few shows whether the short ones had converged."""
        cascade = self.cascade
        pairs = cascade.closest_pairs()[:_CHECKED_SURVIVORS]
        self._round(Round("Convergence check", 20, 0, reach=0.5), pairs, progress)
        gain = first_gain = cascade.gain[pairs].cpu().median().item()
        if self.job.randomized:  # Its margins move by chance, and longer runs only pick luck.
            return
        standing = len(self._standing())
        for longer in _LONGER:
            if gain <= _STILL_FALLING or not self.found.unbroken.any():
                return
            pairs = torch.cat([cascade.closest_pairs(), cascade.choose(longer)]).unique()
            self._round(longer, pairs, progress)
            gain = cascade.gain[pairs].cpu().median().item()
            settled_at_once = gain <= _STILL_FALLING and longer is _LONGER[0]
            if settled_at_once and len(self._standing()) == standing:
                return  # It changed nothing that a reader could act on.
            self.findings["not-converged"] = Finding(
                "not-converged",
                f"Twenty more steps took a further {first_gain:.0%} off the closest margins.",
                f"Ran every survivor for up to {longer.steps} more steps at a time"
                + (", until it settled." if gain <= _STILL_FALLING else ". It is still falling."),
            )

    def _try_again(self, name: str, guided: Defense, progress: Progress) -> None:
        """The gradient that the rounds followed may be a poorer guide than this one."""

        def search(batch: Batch, progress: Progress) -> Candidates:
            job = replace(self.job, defense=guided)
            again = Cascade(job, self.threat, batch, self.c, self.seed)
            again.jump = self._jump
            for number, plan in enumerate(ROUNDS):
                for done in again.run(plan, again.choose(plan)):
                    progress((number + done) / len(ROUNDS), plan.name)
            return again.found

        self._offer(name, search, self._standing(), progress)

    def _check_gradients(self, progress: Progress) -> None:
        rows = (self.found.unbroken & (self.found.margin > 0) & self.found.moved).nonzero()[:, 0]
        if self.black_box or self._checked or not len(rows):
            return
        self._checked, rows = True, rows[:_CHECKED_SURVIVORS]
        progress(0, "Gradient checks")
        with self._stage("Gradient checks", rows):
            rows = rows.repeat(-(-_FEWEST_TRIES // len(rows)))
            opening = self.inspection.opening
            bridged = bool(opening.view and opening.anatomy and opening.anatomy.before)
            checks = Checks(self.job, self.threat, self.batch.take(rows), self.seed, bridged)
            evidence = checks.failure()
            self._jump = 0 if evidence else checks.jump()
            self.found.gradients.index_add_(0, rows, checks.gradients)
            self.found.queries.index_add_(0, rows, checks.queries)
        if evidence:
            self._distrust("misleading-gradient", evidence)
        elif self._jump:
            self._allow_for_jump(progress)

    def _allow_for_jump(self, progress: Progress) -> None:
        """The rounds took close pairs for far ones, and passed over them."""
        self.cascade.jump = self._jump
        later = [plan for plan in ROUNDS if plan.closeness < torch.inf]
        for number, plan in enumerate(later):
            self._round(plan, None, part_of(progress, number, len(later)))
        if self.inspection.adapted.smooth is None:  # Another output need not be 0 there.
            self.findings["score-jump"] = Finding(
                "score-jump",
                f"Just short of where the label changes, the margin is still up to {self._jump:.3g}"
                ", so images that are nearly broken look safe.",
                "Measured from there how close each image is, and gave the close ones long runs.",
            )

    def _check_with_black_box(self, progress: Progress) -> None:
        """An attack that knows less should never win."""
        opening = self.inspection.opening
        vouched_for = opening.is_bare and self._checked and not self.real.layout.rejects
        queries = _FEWER_CHECK_QUERIES if vouched_for else _CHECK_QUERIES
        attacks: list[Attack] = [Square(title="Black-box check", queries=queries)]
        if not opening.anatomy and not self.black_box:
            attacks += transfer(self.job, "Transfer check")
        for attack in attacks:
            if self.black_box:
                return
            checked = torch.zeros_like(self.found.unbroken)
            checked[self.cascade.image[self.cascade.closest_pairs()[:_CHECKED_SURVIVORS]]] = True
            # On a randomized model, an image that is mostly wrong may only now be surely so.
            checked &= (self.found.margin > 0) | (not self.job.randomized)
            self._offer_each([attack], checked, progress)
            if broken := int((checked & ~self.found.unbroken).sum()):
                square = isinstance(attack, Square)
                how = f"{queries} queries of Square" if square else "Transfer"
                share = f"{broken} of {counted(int(checked.sum()), 'image')}"
                evidence = f"{how} broke {share} that the gradient stages had left standing."
                self._distrust("black-box-stronger", evidence)

    def _distrust(self, code: str, evidence: str) -> None:
        if opened := self.findings.get(code):
            evidence = f"{opened.evidence} The gradient inside failed a check too. {evidence}"
        self.black_box, self.findings[code] = True, Finding(code, evidence, ONLY_A_BOUND)

    def _without_gradients(self, progress: Progress) -> None:
        found = self.found
        flat, poisoned = found.unbroken & ~found.moved, found.unbroken & found.nan_gradient
        for code, stuck, evidence in [
            ("zero-gradient", flat & ~poisoned, "It was exactly zero at every step"),
            ("non-finite", poisoned, "The gradient held NaN"),
        ]:
            if (count := int(stuck.sum())) and code not in self.findings:
                evidence += f" on {counted(count, 'image')}."
                self.findings[code] = Finding(code, evidence, "Ran black-box attacks on those.")
        if (wanted := flat | poisoned | self.black_box).any():
            reversible = self.black_box and self.inspection.has_gradient
            attacks = black_box_attacks(self.job, self.threat.norm, reversible, self.thorough)
            self._offer_each(attacks, wanted, progress)

    def _thorough(self, progress: Progress) -> None:
        c = DEFAULT_C / self.inspection.scale
        attacks: list[Attack] = [MultiTargetDawa(title="DAWAᵐᵗ", c=c)]
        if not self.job.no_gradient:
            attacks.append(AutoAttack(title="Folded AutoAttack").suited_to(self.job))
        self._offer_each(attacks, self.found.unbroken, progress)

    def _offer_each(self, attacks: list[Attack], wanted: Tensor, progress: Progress) -> None:
        for number, attack in enumerate(attacks):
            search = partial(replace(attack, threat=self.threat, seed=self.seed).search, self.job)
            if len(rows := (self.found.unbroken & wanted).nonzero()[:, 0]):
                self._offer(attack.title, search, rows, part_of(progress, number, len(attacks)))

    def _offer(self, name: str, search: BatchSearch, rows: Tensor, progress: Progress) -> Tensor:
        """Run another attack on some images, and keep what it finds. Gives the real logits."""
        with self._stage(name, rows):
            part = search(self.batch.take(rows), lambda done, _: progress(done, name))
            self.found.add_costs(part, rows)
            return offer(self.found, self.real, self.batch, rows, part.images)

    @contextmanager
    def _stage(self, name: str, rows: Tensor) -> Iterator[None]:
        def totals() -> list[int]:
            counts = ~self.found.unbroken, self.found.gradients, self.found.queries
            return torch.stack([count.sum() for count in counts]).tolist()

        started, before = time.perf_counter(), totals()
        yield
        if len(rows):
            stage = self.stages.setdefault(name, Stage(name))
            broken, gradients, queries = (b - a for a, b in zip(before, totals(), strict=True))
            stage.attacked += len(rows)
            stage.broken += broken
            stage.gradients += gradients
            stage.queries += queries
            stage.seconds += time.perf_counter() - started

    def with_standard_figure(self, finding: Finding, result: AttackResult) -> Finding:
        """The finding on an opened model, with what the opening gained."""
        opened = self.inspection.opening.view and finding is self.inspection.findings[0]
        if not (opened and self.stages):
            return finding
        gain = what_opening_gained(result, self.standard_sample)
        return replace(finding, evidence=f"{finding.evidence} {gain}")
