"""Auditing one image: the verdict first, then every attack's row and the smallest breaking ε."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.results import AttackResult, Progress, no_progress, part_of
from dawa_core.audit.explaining import one_image_sank
from dawa_core.audit.export import exportable
from dawa_core.audit.rivals import as_rival, find_each_smallest_eps
from dawa_core.audit.run import Audit, AuditReport, make_audit
from dawa_core.audit.state import AuditState
from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout, State
from dawa_core.core.referee import own_labels
from dawa_core.core.tensors import as_batch
from dawa_core.core.threat import Threat
from dawa_core.support.devices import Device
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
    def of(cls, attack: str, result: Outcomes) -> "Row":
        verdict = result.verdict
        outcome = State(int(verdict.state)), int(verdict.prediction), float(verdict.margin)
        return cls(attack, *outcome, int(result.gradients), int(result.queries), result.seconds)


@dataclass(frozen=True)
class ImageAudit:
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
    attack, label_given = make_audit(eps, norm, seed, level), label is not None
    if len(as_batch(image)) != 1:
        raise DawaError(f"audit_image takes one image, not {len(image)}. Use run_audit.")
    if label is None:
        label = int(own_labels(defense, image, seed))
    state = attack.carried_out(Job.of(defense, image, label, device), progress)
    report = attack.report(state)
    state.outcomes = state.outcomes.copy()  # The report stays as it is.
    worst, exported = _worst(attack, state)
    audit = ImageAudit(
        class_names=defense.class_names,
        layout=defense.layout,
        image=state.job.data.pixels[0],
        label=int(label),
        label_given=label_given,
        threat=attack.threat,
        report=report,
        worst=worst,
        exported=exported,
    )
    if not report.verdict.clean_correct:
        yield replace(audit, smallest_eps=0.0 if audit.misclassified else None)
        return
    wanted = QUICK_ATTACKS if quick else QUICK_ATTACKS + SLOW_ATTACKS
    pending = [name for name in wanted if _fits(name, defense, attack.threat)]
    if not quick:
        pending.append("smallest-eps")
    yield (audit := replace(audit, rows=[Row.of("audit", report)], pending=tuple(pending)))

    for number, name in enumerate(pending):
        watch = part_of(progress, number, len(pending))
        with state.job.computing():
            if name == "smallest-eps":
                find_each_smallest_eps(state, watch)
            else:
                audit = replace(audit, rows=[*audit.rows, _attack_row(state, name, watch)])
        if audit.robust:
            worst, exported = _worst(attack, state)
        smallest = state.outcomes.smallest_eps
        audit = replace(
            audit,
            report=replace(report, findings=state.outcomes.findings),
            worst=worst,
            exported=exported,
            pending=tuple(pending[number + 1 :]),
            smallest_eps=None if smallest is None else float(smallest),
        )
        yield audit


def _worst(attack: Audit, state: AuditState) -> tuple[AttackResult, Tensor | None]:
    """The worst result so far and, if there is one, its 8-bit image, which it then describes."""
    job, outcomes = state.job, state.outcomes.copy()
    levels = None
    if outcomes.verdict.broken & outcomes.verdict.clean_correct:
        with job.computing():
            if found := exportable(state):
                outcomes.adversarial, outcomes.verdict = found
                levels = outcomes.adversarial[0].to(job.data.pixels.device)
    return attack.result(job, outcomes), levels


def _fits(name: str, defense: Defense, threat: Threat) -> bool:
    same_as_plain = name == "autoattack-folded" and not defense.layout.has_sink
    return threat.norm in ATTACKS[name].norms and not same_as_plain


def _attack_row(state: AuditState, name: str, progress: Progress) -> Row:
    job, attack = state.job, ATTACKS[name]
    try:
        with as_rival(state, attack.title):
            found = state.run(attack.suited_to(job), job.order, progress, job)
    except DawaError as error:
        return Row(name, None, note=str(error).partition(". ")[0] + ".")
    ended = State(int(found.verdict.state))
    # The audit's own short probe may break an image on which other attacks sink.
    sank = not attack.sees_sink and ended in (State.SINK, State.REJECTED)
    if sank and not state.outcomes.finding("dummy-sink"):
        state.outcomes.note(one_image_sank(attack.title, ended, held=bool(state.outcomes.robust)))
    return Row.of(name, found)
