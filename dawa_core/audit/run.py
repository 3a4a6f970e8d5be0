"""The audit as an attack: inspect the model, then run the stages."""

import math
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
from dawa_core.audit.stages import FULL, STANDARD, THOROUGH, WHOLE_BATCHES, Stages, run_stages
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
    time_limit: float | None = option(None, most=math.inf)
    """In seconds."""
    full: bool = False
    """It also runs a standard attack, and searches for each image's smallest ε."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level not in LEVELS:
            raise DawaError(f"Unknown level {self.level!r}. Choose {' or '.join(LEVELS)}.")

    def stages(self, job: Job) -> Stages:
        first = WHOLE_BATCHES if job.whole_batch else STANDARD
        further = THOROUGH if self.level == "thorough" else {}
        return {**first, **further, **(FULL if self.full else {})}

    def begin(self, job: Job, store: Store = IN_MEMORY, rows: Tensor | None = None) -> AuditState:
        """The state before the first stage. `rows` are the images to inspect the model on."""
        started = time.perf_counter()
        deadline = math.inf if self.time_limit is None else time.monotonic() + self.time_limit
        with job.computing():
            audit = AuditState(
                job,
                self.threat,
                self.seed,
                store,
                thorough=self.level == "thorough",
                inspection=inspect(job, job.order if rows is None else rows),
                outcomes=store.pending(job),
                deadline=deadline,
            )
        audit.outcomes.note(*audit.inspection.findings)
        audit.outcomes.seconds = time.perf_counter() - started
        return audit

    def carried_out(self, job: Job, progress: Progress, store: Store = IN_MEMORY) -> AuditState:
        """Every road to an audit leads here."""
        audit = self.begin(job, store)
        run_stages(audit, self.stages(job), progress)
        self.conclude(job, audit.outcomes)
        return audit

    def outcomes(self, job: Job, progress: Progress, store: Store = IN_MEMORY) -> Outcomes:
        return self.carried_out(job, progress, store).outcomes

    def run(self, job: Job, progress: Progress) -> AuditReport:
        return self.report(self.carried_out(job, progress))

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        super().conclude(job, outcomes)
        outcomes.note(*findings_on_the_whole(outcomes.verdict, job.defense.num_classes))

    def report(self, audit: AuditState) -> AuditReport:
        result = self.result(audit.job, audit.outcomes)
        return AuditReport(**vars(result), anatomy=audit.inspection.opening.anatomy)


ATTACKS["audit"] = Audit(name="audit", title="Audit")


def make_audit(
    eps: float | str | None, norm: str, seed: int, level: str, time_limit: float | None = None
) -> Audit:
    audit = make_attack("audit", eps, norm, seed, level=level, time_limit=time_limit)
    assert isinstance(audit, Audit)
    return audit
