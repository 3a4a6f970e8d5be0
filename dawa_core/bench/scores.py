"""From per-image outcomes to figures with intervals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.registry import ATTACKS
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import FOLDED_TWINS, Cell, Plan, PlannedDefense
from dawa_core.core.findings import Finding, audit_beaten
from dawa_core.core.layout import State
from dawa_core.core.threat import Threat

_Z = 1.959963984540054  # The normal distribution's 97.5th percentile.


@dataclass(frozen=True)
class Share:
    """A share of the images, with its 95% Wilson interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, per_image: Tensor | np.ndarray) -> "Share":
        total = float(torch.as_tensor(per_image, device="cpu").double().sum())
        return cls(round(total / len(per_image), 6), *_wilson(round(total), len(per_image)))


def _wilson(successes: int, trials: int) -> tuple[float, float]:
    """In Newcombe's form. SciPy has it too, but takes half a second to import."""
    n, p, z = trials, successes / trials, _Z
    scale = 2 * (n + z**2)
    middle, half = (2 * n * p + z**2) / scale, z / scale * math.sqrt(4 * n * p * (1 - p) + z**2)
    return middle - half if p > 0 else 0.0, middle + half if p < 1 else 1.0


@dataclass(frozen=True)
class Score:
    """One finished cell."""

    cell: Cell
    planned: PlannedDefense
    steps: int
    seed: int
    outcomes: Outcomes
    others_unfinished: bool = False
    """Its run has further attacks on this defense, at this ε, that have not finished."""
    beaten: Finding | None = None
    """For an audit, whether another attack of its run broke some of its survivors."""

    @classmethod
    def of(cls, plan: Plan, number: int, outcomes: Outcomes) -> "Score":
        cell = plan.cells[number]
        return cls(cell, plan.planned(cell), plan.steps, plan.seed, outcomes)

    @property
    def title(self) -> str:
        title = ATTACKS[self.cell.attack].title if self.cell.attack in ATTACKS else self.cell.attack
        return title if self.cell.has_usual_c else f"{title}, c = {self.cell.c:g}"

    @cached_property
    def robust(self) -> Share:
        return Share.of(self.outcomes.accuracy)

    @property
    def in_sink(self) -> float:
        return part_in_sink(self.outcomes.accuracy, self.outcomes.verdict.state)

    @property
    def seconds(self) -> float:
        return self.outcomes.seconds

    @property
    def notes(self) -> list[str]:
        titles = [f"{finding.code}: {finding.title}" for finding in self.outcomes.findings]
        return [*self.outcomes.warnings, *titles]

    @property
    def findings(self) -> list[Finding]:
        return [*self.outcomes.findings, self.beaten] if self.beaten else self.outcomes.findings

    @property
    def black_box_bound(self) -> bool:
        return self.outcomes.black_box_bound

    def curve(self) -> list[float]:
        """Robust accuracy had the attack stopped at each iteration."""
        success_at, accuracy = self.outcomes.success_at, self.outcomes.accuracy.double()
        falls_at = success_at.where(success_at >= 0, self.steps)
        falling = self.outcomes.verdict.clean_accuracy - accuracy
        return [float((accuracy + falling * (falls_at > i)).mean()) for i in range(self.steps + 1)]

    def as_json(self) -> dict[str, Any]:
        outcomes, verdict = self.outcomes, self.outcomes.verdict
        return {
            **vars(self.cell),
            "images": len(self.planned.images),
            "clean_accuracy": Share.of(verdict.clean_accuracy).value,
            "clean_rejection_rate": Share.of(verdict.clean_rejection).value,
            "robust_accuracy": self.robust.value,
            "interval": [self.robust.low, self.robust.high],
            "in_sink": self.in_sink,
            "self_reported_accuracy": outcomes.self_reported_accuracy,
            "non_finite": int(verdict.non_finite.sum()),
            "gradients": int(outcomes.gradients.sum()),
            "queries": int(outcomes.queries.sum()),
            "seconds": self.seconds,
            "notes": self.notes,
            "findings": [finding.as_json() for finding in self.findings],
            "black_box_bound": self.black_box_bound,
        }


def part_in_sink(accuracy: Tensor, state: Tensor) -> float:
    """The part of a robust accuracy that ends in a dummy class or in rejection."""
    return Share.of(accuracy * ((state == State.SINK) | (state == State.REJECTED))).value


def read_scores(folders: Iterable[RunFolder]) -> list[Score]:
    """The finished cells of some runs. Where two runs hold the same cell, the first counts."""
    scores: dict[Cell, Score] = {}
    for folder in folders:
        plan = folder.plan()
        finished = folder.outcomes(plan)
        unfinished = {(c.defense, c.threat) for n, c in enumerate(plan.cells) if n not in finished}
        run = []
        for number, outcomes in sorted(finished.items()):
            score = Score.of(plan, number, outcomes)
            is_partial = (score.cell.defense, score.cell.threat) in unfinished
            run.append(replace(score, others_unfinished=is_partial))
        for score in run:
            cell = score.cell
            if cell.attack == "audit":
                score = replace(score, beaten=_beaten(score, run))
            scores.setdefault(cell, score)
            if cell.attack in FOLDED_TWINS and not score.planned.layout.has_sink:
                twin = replace(cell, attack=FOLDED_TWINS[cell.attack])
                scores.setdefault(twin, replace(score, cell=twin))
    return list(scores.values())


def _beaten(audit: Score, run: list[Score]) -> Finding | None:
    breaks = {
        other.title: other.outcomes.verdict.breaks(audit.outcomes.verdict)
        for other in run
        if (other.cell.defense, other.cell.threat) == (audit.cell.defense, audit.cell.threat)
    }
    winners = [title for title, broken in breaks.items() if broken.any()]
    count = int(torch.stack([*breaks.values()]).any(0).sum())
    return audit_beaten(winners, count) if winners else None


@dataclass(frozen=True)
class Line:
    """One defense at one ε: a row of the table."""

    defense: str
    threat: Threat
    scores: list[Score]

    @property
    def images(self) -> int:
        return len(self.scores[0].planned.images)

    @property
    def clean(self) -> Share:
        return Share.of(self.scores[0].outcomes.verdict.clean_accuracy)

    @property
    def clean_rejection_rate(self) -> float:
        return Share.of(self.scores[0].outcomes.verdict.clean_rejection).value

    @property
    def can_reject(self) -> bool:
        return bool(self.scores[0].planned.layout.rejects)

    @property
    def is_partial(self) -> bool:
        """Some of its run's attacks have not finished, so its worst case may still fall."""
        return any(score.others_unfinished for score in self.scores)

    @property
    def black_box_bound(self) -> bool:
        return any(score.black_box_bound for score in self.scores)

    @property
    def worst_case(self) -> Share:
        """An image counts only if it holds against every attack."""
        return Share.of(torch.stack([score.outcomes.accuracy for score in self.scores]).amin(0))

    @property
    def delta(self) -> float | None:
        """The paper's Δ: how far AutoAttack overstates, against DAWA^mt."""
        high, low = self.score("autoattack"), self.score("dawa-mt")
        return high.robust.value - low.robust.value if high and low else None

    def score(self, attack: str) -> Score | None:
        return next(
            (s for s in self.scores if s.cell.attack == attack and s.cell.has_usual_c), None
        )


def lines_of(scores: Iterable[Score]) -> list[Line]:
    lines: dict[tuple[str, Threat], Line] = {}
    for score in scores:
        key = score.cell.defense, score.cell.threat
        lines.setdefault(key, Line(*key, [])).scores.append(score)
    return list(lines.values())


def columns_of(lines: Iterable[Line]) -> list[str]:
    """The titles of the attacks in these lines, the paper's first and in its order."""
    paper = ["pgd", "cw", "mifpe", "dawa", "autoattack", "dawa-mt"]
    order = {attack: place for place, attack in enumerate(dict.fromkeys([*paper, *ATTACKS]))}
    scores = [score for line in lines for score in line.scores]
    scores.sort(key=lambda score: (order.get(score.cell.attack, len(order)), score.cell.c or 0))
    return list(dict.fromkeys(score.title for score in scores))
