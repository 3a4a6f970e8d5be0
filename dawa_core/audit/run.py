"""run_audit, and `audit` as a name for `attack=`."""

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dawa_core.attacks.base import Attack, option
from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import ATTACKS, make_attack
from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.audit.opening.anatomy import Anatomy
from dawa_core.audit.search import AuditSearch, Stage
from dawa_core.audit.sink import sink_finding
from dawa_core.core.findings import TITLES, Finding
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted

LEVELS = ("standard", "thorough")
_IMAGES_TO_JUDGE_ACCURACY = 10


@dataclass(frozen=True, repr=False)
class AuditReport(AttackResult):
    stages: list[Stage] = field(default_factory=list)
    anatomy: Anatomy | None = None
    """The model as the audit found it. None if it found no network inside."""


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    level: str = option("standard")

    # A chunk's late stages make hundreds of calls on a few images, however large it is.
    chunk_images: ClassVar[int] = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level not in LEVELS:
            raise DawaError(f"Unknown level {self.level!r}. Choose {' or '.join(LEVELS)}.")

    def run(self, job: Job, progress: Progress) -> AuditReport:
        started = time.perf_counter()
        with job.computing():
            found, chunks = self.nothing_found(job), self.chunks(job)
            if not len(job.images):
                return AuditReport(**vars(self.conclude(job, found, started)))
            search = AuditSearch(job, self.threat, self.seed, self.level == "thorough")
            for number, rows in enumerate(chunks):
                found.merge(search(job.batch(rows), part_of(progress, number, len(chunks))), rows)
            for rows in (rows.to(job.images.device) for rows in search.revisits()):
                found.merge(search(job.batch(rows), lambda _, name: progress(1, name)), rows)
            progress(1, "Refereeing")
            result = self.conclude(job, found, started)
            sizes = len(job.images), job.defense.num_classes
            figures = result.clean_accuracy, int(result.verdict.non_finite.sum())
            sank = search.sink_sample and sink_finding(result, *search.sink_sample)
            late = sank, *findings_on_the_whole(*sizes, *figures)
        findings = search.findings | {finding.code: finding for finding in late if finding}
        explained: dict[str, Any] = {
            "findings": [
                search.with_standard_figure(findings[code], result)
                for code in TITLES
                if code in findings
            ],
            "black_box_bound": search.black_box,
        }
        stages, anatomy = list(search.stages.values()), search.inspection.opening.anatomy
        return AuditReport(**vars(result) | explained, stages=stages, anatomy=anatomy)


ATTACKS["audit"] = Audit(name="audit", title="Audit")


def make_audit(eps: float | str | None, norm: str, seed: int, level: str) -> Audit:
    audit = make_attack("audit", eps, norm, seed, level=level)
    assert isinstance(audit, Audit)
    return audit


def findings_on_the_whole(
    images: int, classes: int, clean_accuracy: float, non_finite: int
) -> list[Finding]:
    """Those that describe all the images, so that a run in chunks must work them out anew."""
    findings, chance = [], 1 / classes
    if non_finite:
        evidence = f"The logits held some on {counted(non_finite, 'image')}."
        action = "Counted them apart: neither robust nor broken."
        findings.append(Finding("non-finite", evidence, action))
    if images >= _IMAGES_TO_JUDGE_ACCURACY and clean_accuracy <= chance + 0.15 * (1 - chance):
        evidence = f"It is {clean_accuracy:.1%}, and guessing gives {chance:.1%}."
        action = "Audited it as it is. Check the input normalisation and the order of the classes."
        findings.append(Finding("low-clean-accuracy", evidence, action))
    return findings
