"""Auditing one image: the verdict first, then every attack's row and the smallest breaking ε."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from dawa_core.attacks.base import Attack
from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import ATTACKS, make_attack
from dawa_core.attacks.results import AttackResult, Progress, no_progress, part_of
from dawa_core.audit.export import exportable
from dawa_core.audit.run import AuditReport, make_audit
from dawa_core.audit.sink import one_image_sank
from dawa_core.audit.smallest_eps import SmallestEps
from dawa_core.core.defense import Defense
from dawa_core.core.findings import audit_beaten
from dawa_core.core.layout import Layout, State
from dawa_core.core.referee import own_labels, verify
from dawa_core.core.tensors import as_batch
from dawa_core.core.threat import Threat
from dawa_core.support.devices import Device
from dawa_core.support.display import Displayed
from dawa_core.support.errors import DawaError

QUICK_ATTACKS = ("pgd", "cw", "mifpe", "dawa", "dawa-mt")
SLOW_ATTACKS = ("autoattack", "autoattack-folded", "rays")


@dataclass(frozen=True)
class Row:
    attack: str
    state: State | None
    """None where the attack cannot run on this model; `note` says why."""
    prediction: int = -1
    margin: float = math.nan
    gradients: int = 0
    queries: int = 0
    seconds: float = 0.0
    note: str = ""

    @classmethod
    def of(cls, attack: str, result: AttackResult) -> "Row":
        verdict = result.verdict
        outcome = State(int(verdict.state)), int(verdict.prediction), float(verdict.margin)
        return cls(attack, *outcome, int(result.gradients), int(result.queries), result.seconds)


@dataclass(frozen=True)
class ImageAudit(Displayed):
    class_names: list[str]
    layout: Layout
    image: Tensor
    label: int
    label_given: bool
    threat: Threat
    report: AuditReport
    worst: AttackResult
    """The audit's own result, unless another row broke an image that it left standing.

    Where there is an exported image, it holds that one: rounding may change the wrong class.
    """
    exported: Tensor | None
    """An 8-bit adversarial image, if there is one."""
    rows: list[Row] = field(default_factory=list)
    pending: tuple[str, ...] = ()
    smallest_eps: float | None = None
    """None until it is searched for, and infinite if no ε broke the image."""

    def __repr__(self) -> str:
        label, attacks = self.class_names[self.label], len(self.rows)
        return f"<ImageAudit of {label!r}, {self.threat}: robust={self.robust}, rows {attacks}>"

    @property
    def robust(self) -> bool:
        return bool(self.worst.robust)

    @property
    def misclassified(self) -> bool:
        verdict = self.report.verdict
        return not verdict.clean_correct and not verdict.non_finite


def audit_image(
    defense: Defense,
    image: Tensor,
    label: int | None = None,
    eps: float | str | None = None,
    seed: int = 0,
    *,
    norm: str = "Linf",
    level: str = "standard",
    quick: bool = False,
    device: Device = None,
    progress: Progress = no_progress,
) -> Iterator[ImageAudit]:
    """Yields the verdict on one image, and then a fuller audit after each further attack.

    Args:
        defense: The model to audit.
        image: One image in [0, 1].
        label: Its true class. The default is the model's own answer.
        eps: The budget. The default is 8/255 for L∞ and 0.5 for L2.
        seed: For the random starts, and for a randomized model's draws.
        norm: "Linf" or "L2".
        level: "standard" or "thorough", as for `run_audit`.
        quick: Leave out the slow rows: AutoAttack, RayS and the smallest ε.
        device: Where to compute. The default is the accelerator, if there is one.
        progress: Called with the share done and the stage's name. Raising from it cancels.
    """
    attack = make_audit(eps, norm, seed, level)
    threat, known = attack.threat, label is not None
    if len(as_batch(image)) != 1:
        raise DawaError(f"audit_image takes one image, not {len(image)}. Use run_audit.")
    if label is None:
        label = int(own_labels(defense, image, seed))
    job = Job.of(defense, image, label, device)
    report = attack.run(job, progress)

    def exported(result: AttackResult) -> tuple[AttackResult, Tensor | None]:
        if not result.verdict.broken & result.verdict.clean_correct:
            return result, None
        with job.computing():
            levels = exportable(job, threat, attack.seed, result.adversarial)
        if levels is None:
            return result, None
        verdict = verify(defense, job.images, job.labels, levels, threat.eps, threat.norm, seed)
        return replace(
            result, adversarial=levels.view_as(result.adversarial), verdict=verdict
        ), levels

    def beaten(audit: ImageAudit, title: str, result: AttackResult) -> ImageAudit:
        findings = [*audit.report.findings, audit_beaten([title], 1)]
        report, (worst, levels) = replace(audit.report, findings=findings), exported(result)
        return replace(audit, report=report, worst=worst, exported=levels)

    wanted = QUICK_ATTACKS + (() if quick else SLOW_ATTACKS)
    names = [name for name in wanted if _fits(name, defense, threat)]
    audit = ImageAudit(
        defense.class_names,
        defense.layout,
        job.images[0],
        int(label),
        known,
        threat,
        report,
        *exported(report),
    )
    if not report.verdict.clean_correct:
        yield replace(audit, smallest_eps=0.0 if audit.misclassified else None)
        return
    pending = (*names, *(() if quick else ("smallest-eps",)))
    yield (audit := replace(audit, rows=[Row.of("audit", report)], pending=pending))

    for number, name in enumerate(pending):
        watch = part_of(progress, number, len(pending))
        audit = replace(audit, pending=pending[number + 1 :])
        if name == "smallest-eps":
            curve = SmallestEps(threat=threat, seed=attack.seed).curve(job, watch, audit.worst)
            audit, worst = replace(audit, smallest_eps=float(curve.eps)), curve.beside(audit.worst)
            if audit.robust and not worst.robust:
                audit = beaten(audit, "The search for the smallest ε", worst)
        else:
            row, result = _attack_row(job, make_attack(name, threat.eps, threat.norm, seed), watch)
            audit = replace(audit, rows=[*audit.rows, row], report=_noting_sink(audit.report, row))
            if result and result.verdict.broken and audit.robust:
                audit = beaten(audit, ATTACKS[name].title, result)
        yield audit


def _noting_sink(report: AuditReport, row: Row) -> AuditReport:
    """The audit's own short probe may break an image on which other attacks sink."""
    sank = not ATTACKS[row.attack].sees_sink and row.state in (State.SINK, State.REJECTED)
    if (
        row.state is None
        or not sank
        or any(finding.code == "dummy-sink" for finding in report.findings)
    ):
        return report
    finding = one_image_sank(ATTACKS[row.attack].title, row.state, held=bool(report.robust))
    return replace(report, findings=[finding, *report.findings])


def _fits(name: str, defense: Defense, threat: Threat) -> bool:
    same_as_plain = name == "autoattack-folded" and not defense.layout.has_sink
    return threat.norm in ATTACKS[name].norms and not same_as_plain


def _attack_row(job: Job, attack: Attack, progress: Progress) -> tuple[Row, AttackResult | None]:
    try:
        result = attack.suited_to(job).run(job, lambda done, _: progress(done, attack.title))
    except DawaError as error:
        return Row(attack.name, None, note=str(error).partition(". ")[0] + "."), None
    return Row.of(attack.name, result), result
