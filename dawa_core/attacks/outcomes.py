"""What became of each image: the one result, from a chunk to a whole run."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dawa_core.core.findings import TITLES, Finding
from dawa_core.core.tensors import mean_of
from dawa_core.core.verdict import Verdict
from dawa_core.support.devices import CPU

MOST_LEADS = 8
HOLDERS = ("network", "decision", "unexplained")
"""What keeps a survivor standing. A decision is a detector or a vote that was attacked too."""


@dataclass(frozen=True)
class StageRecord:
    """What one stage of an audit did."""

    name: str
    attacked: int = 0
    broken: int = 0
    gradients: int = 0
    queries: int = 0
    seconds: float = 0.0

    def __add__(self, other: "StageRecord") -> "StageRecord":
        counts = list(zip(vars(self).values(), vars(other).values(), strict=True))[1:]
        return StageRecord(self.name, *(mine + theirs for mine, theirs in counts))


class Leads(NamedTuple):
    """The few survivors that an audit's search came closest to breaking, and where it stopped."""

    positions: Tensor
    closeness: Tensor
    targets: Tensor
    gaps: Tensor
    points: Tensor

    def joined(self, other: "Leads") -> "Leads":
        both = Leads(*map(torch.cat, zip(self, other, strict=True)))
        closest = both.closeness.argsort(stable=True)[:MOST_LEADS]
        return Leads(*(column[closest] for column in both))


@dataclass(eq=False, repr=False, kw_only=True)
class Outcomes:
    """Every tensor has one row for each image."""

    adversarial: Tensor
    """The images that the verdict is about. They have no pixels where a run does not keep them."""
    verdict: Verdict
    success_at: Tensor
    """The iteration (for RayS, the query) of the first break. 0 if wrong when clean, else -1."""
    gradients: Tensor
    queries: Tensor
    """Forward passes without a gradient."""
    moved: Tensor
    """Whether any of its gradients pointed anywhere."""
    nan_gradient: Tensor
    details: dict[str, Tensor] = field(default_factory=dict)
    """What only this kind of attack measures. They are 0 for images that are wrong when clean."""
    standard_accuracy: Tensor | None = None
    """This and the next three are a full audit's. These two are under its standard attack."""
    standard_state: Tensor | None = None
    smallest_eps: Tensor | None = None
    smallest_prediction: Tensor | None = None
    held_by: Tensor | None = None
    """An audit's: for each survivor, its place in HOLDERS."""
    leads: Leads | None = None
    findings: list[Finding] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @staticmethod
    def pending(count: int, adversarial: Tensor | None = None) -> "Outcomes":
        """For images that no attack has met yet. It keeps theirs if it is given room for them."""
        zeros = torch.zeros(count, dtype=torch.long, device=CPU)
        return Outcomes(
            adversarial=no_pixels(count) if adversarial is None else adversarial,
            verdict=Verdict.pending(count),
            success_at=zeros - 1,
            gradients=zeros.clone(),
            queries=zeros.clone(),
            moved=zeros > 0,
            nan_gradient=zeros > 0,
        )

    def __len__(self) -> int:
        return len(self.success_at)

    @property
    def robust(self) -> Tensor:
        return self.verdict.robust

    @property
    def accuracy(self) -> Tensor:
        return self.verdict.accuracy

    @property
    def robust_accuracy(self) -> float:
        """The refereed figure. NaN with no images."""
        return self.verdict.robust_accuracy

    @property
    def clean_accuracy(self) -> float:
        return mean_of(self.verdict.clean_accuracy)

    @property
    def clean_rejection_rate(self) -> float:
        """The share of clean images that the defense rejects: the price of its figure."""
        return mean_of(self.verdict.clean_rejection)

    @property
    def self_reported_accuracy(self) -> float | None:
        """What AutoAttack itself prints, which no referee has seen. None for other attacks."""
        claims = self.details.get("self_reported_robust")
        return None if claims is None else mean_of(claims)

    @property
    def black_box_bound(self) -> bool:
        """The figure is only a bound, and the real one may be far lower."""
        return any(finding.is_bound for finding in self.findings)

    @property
    def survivors(self) -> dict[str, int] | None:
        """How many each of the HOLDERS holds. None for other attacks than the audit."""
        if self.held_by is None:
            return None
        held_by = self.held_by[self.robust]
        return {name: int((held_by == place).sum()) for place, name in enumerate(HOLDERS)}

    def finding(self, code: str) -> Finding | None:
        return next((each for each in self.findings if each.code == code), None)

    def note(self, *findings: Finding) -> None:
        """Each takes the place of any earlier one of its kind."""
        by_code = {each.code: each for each in [*self.findings, *findings]}
        self.findings = [by_code[code] for code in TITLES if code in by_code]

    def absorb(self, rows: Tensor, part: "Outcomes") -> None:
        """Take in another attack on some of the images: its costs, and each worse verdict."""
        before, found = self.verdict[rows], part.verdict
        is_first = before.is_pending
        worse = is_first | found.is_worse_than(before)
        if len(self) == 1:  # Every attack on it gets the same draws, and no average is at stake.
            worse |= before.robust & ~found.robust
        clean = {
            name: getattr(found, name).where(is_first, getattr(before, name))
            for name in ("clean_accuracy", "clean_rejection", "clean_prediction")
        }
        self.verdict[rows[worse]] = replace(found, **clean)[worse]
        spent = (self.gradients + self.queries)[rows] * (part.success_at > 0)
        self.success_at[rows[worse]] = (spent + part.success_at)[worse]
        if self.adversarial.numel():
            self.adversarial[rows[worse]] = part.adversarial[worse].to(self.adversarial)

        self.gradients[rows] += part.gradients
        self.queries[rows] += part.queries
        self.moved[rows] |= part.moved
        self.nan_gradient[rows] |= part.nan_gradient
        for name, values in part.details.items():
            self.details.setdefault(name, values.new_zeros(len(self)))[rows] = values
        if part.leads:
            self.leads = self.leads.joined(part.leads) if self.leads else part.leads
        self.add_stages(part.stages)
        self.log += part.log
        self.warnings += [each for each in part.warnings if each not in self.warnings]
        self.seconds += part.seconds

    def add_stages(self, records: list[StageRecord]) -> None:
        """Summed by name. One that only a later chunk needed still comes in its place."""
        place = len(self.stages)
        for record in records:
            names = [each.name for each in self.stages]
            if record.name in names:
                place = names.index(record.name)
                self.stages[place] += record
            else:
                self.stages.insert(place, record)
            place += 1

    def take(self, rows: Tensor) -> "Outcomes":
        """A copy of some images' rows."""
        return self._with_each_column(lambda column: column[rows])

    def copy(self) -> "Outcomes":
        with torch.inference_mode(False):  # It may be added to in any mode.
            return self.take(torch.arange(len(self), device=CPU))

    def to(self, device: torch.device) -> "Outcomes":
        return self._with_each_column(lambda column: column.to(device))

    def _with_each_column(self, change: Callable[[Any], Any]) -> "Outcomes":
        own = {each.name: getattr(self, each.name) for each in fields(Outcomes)}
        for name, value in own.items():
            if isinstance(value, Tensor | Verdict):
                own[name] = change(value)
            elif isinstance(value, list):
                own[name] = list(value)
        own["details"] = {name: change(column) for name, column in self.details.items()}
        return Outcomes(**own)


def no_pixels(count: int) -> Tensor:
    return torch.empty(count, 0, device=CPU)
