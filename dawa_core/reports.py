"""run_audit, and the report that it returns: the library's front end over the audit's views."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.attacks.outcomes import Outcomes, no_pixels
from dawa_core.attacks.results import Progress, no_progress
from dawa_core.attacks.sweep import Store
from dawa_core.audit.run import Audit, AuditReport, make_audit
from dawa_core.audit.stages import FULL, run_stages
from dawa_core.bench.plan import Cell, Plan, PlannedDefense
from dawa_core.bench.scores import Score
from dawa_core.core.defense import Defense
from dawa_core.data.datasets import Dataset
from dawa_core.support.devices import CPU, Device
from dawa_core.support.errors import DawaError
from dawa_core.support.files import check_writable


@dataclass(frozen=True)
class _Audited:
    """The caller's own objects, not copies, and what they were when they were audited."""

    audit: Audit
    defense: Defense
    data: Dataset
    device: Device
    planned: PlannedDefense
    inspected_on: Tensor


class SavableReport(AuditReport):
    """An AuditReport that still knows its model and images."""

    _audited: _Audited | None = None
    _in_full: Outcomes | None = None

    def save(self, folder: str | Path, *, progress: Progress = no_progress) -> Path:
        """Write report.html and audit.json, and give the path of the first.

        The first call also runs a standard attack and searches for each image's smallest ε, which
        takes several times as long as the audit. Any further image that they break counts in the
        saved figure.

        Args:
            folder: It is made if need be. Another audit's files are never overwritten.
            progress: Called with the share done and the stage's name. Raising from it cancels.
        """
        # Here, since templates and figures are slow to import.
        from dawa_core.views.audit.data_set.report import check_folder, write_report

        folder, audited = Path(folder).expanduser(), self._unchanged()
        check_writable(folder)
        check_folder(folder, self._plan(audited, full=True))
        if self._in_full is None:
            self._in_full = self._completed(audited, progress)
        return write_report(folder, self._record(audited), [audited.data])

    def so_far(self) -> tuple[dict[str, Any], Dataset]:
        """Its record and its images, with no further attack: in full only once it is saved."""
        audited = self._unchanged()
        return self._record(audited), audited.data

    def __getstate__(self) -> dict[str, Any]:
        """A pickled report holds the results alone: many models cannot be pickled."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _unchanged(self) -> _Audited:
        if not len(self):
            raise DawaError("The audit had no images, so there is nothing to report.")
        if (audited := self._audited) is None:
            raise DawaError("This copy of the report has no model. Save the one from run_audit.")
        then = audited.planned
        now = PlannedDefense.of(then.name, audited.defense, audited.data)
        if then.hashes != now.hashes:
            raise DawaError("The model or the images have changed since the audit. Run it again.")
        return audited

    def _plan(self, audited: _Audited, full: bool) -> Plan:
        audit, name = audited.audit, audited.planned.name
        return Plan(
            [audited.planned],
            [Cell(name, audit.name, audit.threat.norm, audit.threat.eps)],
            seed=audit.seed,
            provenance={"device": self.provenance.device, "versions": self.provenance.versions},
            level=audit.level,
            full=full,
        )

    def _record(self, audited: _Audited) -> dict[str, Any]:
        from dawa_core.views.audit.data_set.record import make_record
        from dawa_core.views.audit.data_set.report import call_for

        plan = self._plan(audited, full=self._in_full is not None)
        outcomes = self._own_outcomes() if self._in_full is None else self._in_full
        return make_record(plan, [Score.of(plan, 0, outcomes)], call_for(plan))

    def _own_outcomes(self) -> Outcomes:
        return replace(self, adversarial=no_pixels(len(self))).to(CPU).copy()

    def _completed(self, audited: _Audited, progress: Progress) -> Outcomes:
        """The audit goes on from where it stopped, with the stages that only a report needs."""
        job = Job.on(audited.defense, audited.data, audited.device)
        state = audited.audit.begin(job, Store(keeps_images=False), audited.inspected_on)
        state.outcomes = self._own_outcomes()
        run_stages(state, FULL, progress)
        audited.audit.conclude(job, state.outcomes)
        return state.outcomes


def run_audit(
    defense: Defense,
    images: Tensor,
    labels: Any,
    eps: float | str | None = None,
    seed: int = 0,
    *,
    norm: str = "Linf",
    level: str = "standard",
    time_limit: float | None = None,
    device: Device = None,
    progress: Progress = no_progress,
) -> SavableReport:
    """The strongest evaluation here, with no settings to choose, and the reasons for its figure.

    Args:
        defense: The model to audit.
        images: In [0, 1], NCHW or one CHW image.
        labels: Their true classes.
        eps: The budget, as a number or as text such as "8/255". The default is 8/255 for L∞ and
            0.5 for L2.
        seed: For the random starts, and for a randomized model's draws.
        norm: "Linf" or "L2".
        level: "thorough" adds DAWA^mt and folded AutoAttack on the survivors of "standard".
        time_limit: In seconds. When it is over, the best figure so far is given, as a bound.
        device: Where to compute. The default is the accelerator, if there is one.
        progress: Called with the share done and the stage's name. Raising from it cancels.
    """
    audit = make_audit(eps, norm, seed, level, time_limit)
    job = Job.of(defense, images, labels, device)
    state = audit.carried_out(job, progress)
    report = SavableReport(**vars(audit.report(state)))
    if len(job):
        planned = PlannedDefense.of(defense.name, defense, job.data)
        report._audited = _Audited(audit, defense, job.data, device, planned, state.inspection.rows)
    return report
