"""From per-image outcomes to figures with intervals."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dawa_core.attacks.registry import ATTACKS
from dawa_core.audit.run import findings_on_the_whole
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.outcomes import Arrays
from dawa_core.bench.plan import FOLDED_TWINS, Cell, PlannedDefense
from dawa_core.core.findings import Finding, audit_beaten
from dawa_core.core.layout import State
from dawa_core.core.referee import BEYOND_LUCK
from dawa_core.core.threat import Threat

_Z = 1.959963984540054  # The normal distribution's 97.5th percentile.


@dataclass(frozen=True)
class Share:
    """A share of the images, with its 95% Wilson interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, per_image: np.ndarray) -> "Share":
        total = float(per_image.sum(dtype=np.float64))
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
    outcomes: Arrays
    others_unfinished: bool = False
    """Its run has further attacks on this defense, at this ε, that have not finished."""
    beaten: Finding | None = None
    """For an audit, whether another attack of its run broke some of its survivors."""

    @property
    def title(self) -> str:
        title = ATTACKS[self.cell.attack].title if self.cell.attack in ATTACKS else self.cell.attack
        return title if self.cell.has_usual_c else f"{title}, c = {self.cell.c:g}"

    @cached_property
    def robust(self) -> Share:
        return Share.of(self.outcomes["accuracy"])

    @property
    def in_sink(self) -> float:
        """The part of the robust accuracy that ends in the dummy class or in rejection."""
        sunk = np.isin(self.outcomes["state"], (State.SINK, State.REJECTED))
        return float((self.outcomes["accuracy"] * sunk).mean())

    @property
    def seconds(self) -> float:
        return float(self.outcomes["seconds"].sum())

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self.outcomes["notes"].tolist()))

    @property
    def findings(self) -> list[Finding]:
        """One of each kind, with the evidence of the first chunk that raised it."""
        stored = self._every_finding()
        firsts = {finding.code: finding for finding in reversed(stored)}
        own = [firsts[code] for code in dict.fromkeys(finding.code for finding in stored)]
        return [*own, self.beaten] if self.beaten else own

    @property
    def black_box_bound(self) -> bool:
        return bool(self.outcomes["black_box_bound"].any())

    def _every_finding(self) -> list[Finding]:
        stored = [Finding(**json.loads(text)) for text in self.outcomes["findings"].tolist()]
        if self.cell.attack != "audit":
            return stored
        # One chunk's accuracy says nothing of a set that is sorted by class.
        stored = [finding for finding in stored if finding.code != "low-clean-accuracy"]
        return [*self.findings_on_the_whole, *stored]

    @property
    def findings_on_the_whole(self) -> list[Finding]:
        clean, states = self.outcomes["clean_accuracy"], self.outcomes["state"]
        sizes = len(clean), len(self.planned.class_names)
        figures = float(clean.mean()), int((states == State.NON_FINITE).sum())
        return findings_on_the_whole(*sizes, *figures)

    def curve(self) -> list[float]:
        """Robust accuracy had the attack stopped at each iteration."""
        success_at, accuracy = self.outcomes["success_at"], self.outcomes["accuracy"]
        falls_at = np.where(success_at < 0, self.steps, success_at)
        falling = self.outcomes["clean_accuracy"] - accuracy
        return [float((accuracy + falling * (falls_at > i)).mean()) for i in range(self.steps + 1)]

    def as_json(self) -> dict[str, Any]:
        robust, own = self.robust, self.outcomes.get("self_reported_robust")
        return {
            **vars(self.cell),
            "images": len(self.planned.images),
            "clean_accuracy": Share.of(self.outcomes["clean_accuracy"]).value,
            "clean_rejection_rate": Share.of(self.outcomes["clean_rejection"]).value,
            "robust_accuracy": robust.value,
            "interval": [robust.low, robust.high],
            "in_sink": round(self.in_sink, 6),
            "self_reported_accuracy": None if own is None else float(own.mean()),
            "non_finite": int((self.outcomes["state"] == State.NON_FINITE).sum()),
            "gradients": int(self.outcomes["gradients"].sum()),
            "queries": int(self.outcomes["queries"].sum()),
            "seconds": self.seconds,
            "notes": self.notes,
            "findings": [{**asdict(f), "title": f.title} for f in self.findings],
            "black_box_bound": self.black_box_bound,
        }


def read_scores(folders: Iterable[RunFolder]) -> list[Score]:
    """The finished cells of some runs. Where two runs hold the same cell, the first counts."""
    scores: dict[Cell, Score] = {}
    for folder in folders:
        plan = folder.plan()
        finished = folder.outcomes(plan)
        unfinished = {(c.defense, c.threat) for n, c in enumerate(plan.cells) if n not in finished}
        run = []
        for number, outcomes in sorted(finished.items()):
            cell = plan.cells[number]
            partial = (cell.defense, cell.threat) in unfinished
            run.append(Score(cell, plan.planned(cell), plan.steps, plan.seed, outcomes, partial))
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
        other.title: audit.outcomes["accuracy"] - other.outcomes["accuracy"] > BEYOND_LUCK
        for other in run
        if (other.cell.defense, other.cell.threat) == (audit.cell.defense, audit.cell.threat)
    }
    winners = [title for title, broken in breaks.items() if broken.any()]
    return audit_beaten(winners, int(np.any([*breaks.values()], 0).sum())) if winners else None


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
        return Share.of(self.scores[0].outcomes["clean_accuracy"])

    @property
    def clean_rejection_rate(self) -> float:
        return Share.of(self.scores[0].outcomes["clean_rejection"]).value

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
        return Share.of(np.min([score.outcomes["accuracy"] for score in self.scores], axis=0))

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
