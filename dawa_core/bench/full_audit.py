"""What a report needs beyond the audit's figure: a standard attack, and each image's smallest ε.

Either may break an image that the audit left standing. That break then counts in the figure.
"""

import time
from dataclasses import replace

from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import make_attack
from dawa_core.attacks.results import AttackResult, Progress
from dawa_core.audit.run import Audit, AuditReport
from dawa_core.audit.search import Stage
from dawa_core.audit.smallest_eps import Curve, SmallestEps
from dawa_core.bench.outcomes import Arrays, as_arrays
from dawa_core.core.findings import audit_beaten
from dawa_core.core.layout import State
from dawa_core.core.referee import BEYOND_LUCK, verify

STANDARD_STEPS = 20
STANDARD_TITLE = f"PGD-{STANDARD_STEPS}"
# Rough shares of the time, only for the progress bar.
_AUDIT_SHARE, _STANDARD_SHARE = 0.25, 0.1


def run_in_full(audit: Audit, job: Job, progress: Progress) -> tuple[AuditReport, Arrays]:
    report = audit.run(job, _span(progress, 0, _AUDIT_SHARE))
    return complete(audit, job, report, _span(progress, _AUDIT_SHARE, 1))


def complete(
    audit: Audit, job: Job, report: AuditReport, progress: Progress
) -> tuple[AuditReport, Arrays]:
    """The report with any further breaks in it, and the outcomes that only a full audit has."""
    standard = _standard_attack(audit, job, _span(progress, 0, _STANDARD_SHARE))
    report = _after(STANDARD_TITLE, standard, report, _with_breaks(audit, job, report, standard))
    search = SmallestEps(threat=audit.threat, seed=audit.seed)
    curve = search.curve(job, _span(progress, _STANDARD_SHARE, 1), known=report)
    report = _after("Smallest ε", curve, report, curve.beside(report))
    return report, _nearest_breaks(audit, job, curve) | as_arrays(
        standard_accuracy=standard.accuracy, standard_state=standard.verdict.state.byte()
    )


def _standard_attack(audit: Audit, job: Job, progress: Progress) -> AttackResult:
    """PGD on the model as it is. With no gradient to follow, it leaves the images as they are."""
    settings = audit.threat.eps, audit.threat.norm, audit.seed, STANDARD_STEPS
    pgd = make_attack("pgd", *settings, eot=1, smooth=False)
    with job.computing():
        if job.no_gradient and job.defense.surrogate is None:
            return pgd.conclude(job, pgd.nothing_found(job), time.perf_counter())
    return pgd.run(job, lambda done, _: progress(done, STANDARD_TITLE))


def _with_breaks(audit: Audit, job: Job, report: AuditReport, other: AttackResult) -> AttackResult:
    further = report.accuracy - other.accuracy > BEYOND_LUCK
    if not further.any():
        return report
    adversarial = other.adversarial.where(further.view(-1, 1, 1, 1), report.adversarial)
    judged = job.defense, job.images, job.labels, adversarial
    verdict = verify(*judged, audit.threat.eps, audit.threat.norm, audit.seed)
    return replace(report, adversarial=adversarial, verdict=verdict)


def _after(
    name: str, work: AttackResult | Curve, before: AuditReport, after: AttackResult
) -> AuditReport:
    """The report once a further stage has run."""
    counted = before.verdict.clean_correct, before.robust & ~after.robust
    attacked, broken, gradients, queries = (
        int(values.sum()) for values in (*counted, work.gradients, work.queries)
    )
    stages = [*before.stages, Stage(name, attacked, broken, gradients, queries, work.seconds)]
    findings = [*before.findings, *[audit_beaten([name], broken)] * bool(broken)]
    judged = replace(before, adversarial=after.adversarial, verdict=after.verdict)
    return replace(judged, stages=stages, findings=findings)


def _nearest_breaks(audit: Audit, job: Job, curve: Curve) -> Arrays:
    threat, distances = audit.threat, curve.eps.cpu().double()
    judged = job.defense, job.images, job.labels, curve.adversarial
    verdict = verify(*judged, threat.widest(job.images), threat.norm, audit.seed)
    return as_arrays(
        # What the referee takes for within ε must not be a rounding error above it.
        smallest_eps=distances.where(distances > threat.limit, distances.clamp(max=threat.eps)),
        smallest_prediction=verdict.prediction.where(verdict.state == State.BROKEN, -1).int(),
    )


def _span(progress: Progress, start: float, end: float) -> Progress:
    return lambda done, stage: progress(start + done * (end - start), stage)
