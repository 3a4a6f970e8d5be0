"""The audit as an attack: inspect the model, then run the stages."""

import time
from dataclasses import dataclass

from torch import Tensor

from dawa_core.attacks.base import IN_MEMORY, Attack, option
from dawa_core.attacks.job import Job
from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.registry import ATTACKS, make_attack
from dawa_core.attacks.results import AttackResult, Progress
from dawa_core.attacks.sweep import Store
from dawa_core.audit.inspection import inspect
from dawa_core.audit.opening.anatomy import Anatomy
from dawa_core.audit.stages import FULL, STANDARD, THOROUGH, Stages, run_stages
from dawa_core.audit.state import AuditState
from dawa_core.core.findings import findings_on_the_whole
from dawa_core.support.errors import DawaError

LEVELS = ("standard", "thorough")


@dataclass(eq=False, repr=False, kw_only=True)
class AuditReport(AttackResult):
    anatomy: Anatomy | None = None
    """The model as the audit found it. None if it found no network inside."""


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    level: str = option("standard")
    full: bool = False
    """It also runs a standard attack, and searches for each image's smallest ε."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level not in LEVELS:
            raise DawaError(f"Unknown level {self.level!r}. Choose {' or '.join(LEVELS)}.")

    @property
    def stages(self) -> Stages:
        further = THOROUGH if self.level == "thorough" else {}
        return {**STANDARD, **further, **(FULL if self.full else {})}

    def begin(self, job: Job, store: Store = IN_MEMORY, rows: Tensor | None = None) -> AuditState:
        """The state before the first stage. `rows` are the images to inspect the model on."""
        started = time.perf_counter()
        with job.computing():
            audit = AuditState(
                job,
                self.threat,
                self.seed,
                store,
                thorough=self.level == "thorough",
                inspection=inspect(job, job.order if rows is None else rows),
                outcomes=store.pending(job),
            )
        audit.outcomes.note(*audit.inspection.findings)
        audit.outcomes.seconds = time.perf_counter() - started
        return audit

    def outcomes(self, job: Job, progress: Progress, store: Store = IN_MEMORY) -> Outcomes:
        audit = self.begin(job, store)
        run_stages(audit, self.stages, progress)
        self.conclude(job, audit.outcomes)
        return audit.outcomes

    def run(self, job: Job, progress: Progress) -> AuditReport:
        audit = self.begin(job)
        run_stages(audit, self.stages, progress)
        return self.report(audit)

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        super().conclude(job, outcomes)
        outcomes.note(*findings_on_the_whole(outcomes.verdict, job.defense.num_classes))

    def report(self, audit: AuditState) -> AuditReport:
        self.conclude(audit.job, audit.outcomes)
        result = self.result(audit.job, audit.outcomes)
        return AuditReport(**vars(result), anatomy=audit.inspection.opening.anatomy)


ATTACKS["audit"] = Audit(name="audit", title="Audit")


def make_audit(eps: float | str | None, norm: str, seed: int, level: str) -> Audit:
    audit = make_attack("audit", eps, norm, seed, level=level)
    assert isinstance(audit, Audit)
    return audit
