"""What a notebook shows for a trace, a result, a curve or a report. None of it needs a server."""

from functools import singledispatch

import numpy as np
import torch
from markupsafe import Markup

from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.results import AttackResult
from dawa_core.attacks.trace import Trace
from dawa_core.audit.single import ImageAudit
from dawa_core.audit.smallest_eps import Curve
from dawa_core.bench.scores import Share
from dawa_core.core.findings import why_a_bound
from dawa_core.core.layout import State
from dawa_core.core.tensors import as_batch
from dawa_core.core.threat import Threat
from dawa_core.export.packing import pack_recording, packed_plotly
from dawa_core.reports import SavableReport
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted
from dawa_core.views.attack.replay import Replay
from dawa_core.views.audit.data_set.figures import curves_svg
from dawa_core.views.audit.data_set.report import report_values
from dawa_core.views.audit.report import audit_values
from dawa_core.views.sentence import NOT_A_PROOF, STATE_WORDS, Sentence
from dawa_core.views.templating import STYLE_SHEETS, render, tone

_PICTURES, _CURVE_POINTS = 12, 200


@singledispatch
def html_of(shown: object) -> str | None:
    return None


def _cell(template: str, **values: object) -> str:
    return render("notebook.html", content=Markup(render(template, **values)))


@html_of.register
def _trace(trace: Trace) -> str:
    """From a trace of its own, so that looking neither needs nor uses up the caller's steps."""
    own = trace.again()
    recording = Replay(own, list(own), own.result).recording()
    packed = {"recording": pack_recording(recording), "plotly": packed_plotly()}
    page = render("notebook_player.html", packed=packed, style_sheets=STYLE_SHEETS)
    frame = (
        '<iframe title="Attack player" style="width: 100%; height: 620px; border: 0" srcdoc="{}">'
    )
    return str(Markup(f"{frame}</iframe>").format(page))


@html_of.register
def _result(result: AttackResult) -> str | None:
    verdict, settings = result.verdict, result.provenance.settings
    if not (count := len(verdict.state)):
        return None
    attack = ATTACKS.get(settings["attack"])
    title, share = attack.title if attack else "The attack", Share.of(result.accuracy.cpu().numpy())
    detail = (
        f"{result.provenance.defense}, {counted(count, 'image')}, "
        f"{Threat(settings['norm'], settings['eps'])}. The 95% interval is {share.low:.1%} to "
        f"{share.high:.1%}, and the clean accuracy {result.clean_accuracy:.1%}."
    )
    if result.clean_rejection_rate:
        detail += f" The defense rejects {result.clean_rejection_rate:.1%} of the clean images."
    if result.black_box_bound:
        detail += f" {why_a_bound([each.code for each in result.findings])}, so it is a bound."
    ends = [
        (tone(state), _end(State(state), robust)) if right else (tone(None), "wrong when clean")
        for state, robust, right in zip(
            *(each.tolist() for each in (verdict.state, verdict.robust, verdict.clean_correct)),
            strict=True,
        )
    ]
    return _cell(
        "notebook_result.html",
        sentence=Sentence(None, f"{title} leaves a robust accuracy of {share.value:.1%}.", detail),
        shares={end: ends.count(end) for end in sorted(set(ends), reverse=True)},
        pictures=list(zip(as_batch(result.adversarial)[:_PICTURES].cpu(), ends, strict=False)),
        notes=[
            *result.warnings,
            *(f"{finding.title}. {finding.evidence}" for finding in result.findings),
        ],
    )


def _end(state: State, robust: bool) -> str:
    return f"held: {STATE_WORDS[state]}" if robust else STATE_WORDS[state]


@html_of.register
def _report(report: SavableReport) -> str | None:
    try:
        record, data = report.so_far()
    except DawaError:  # It has lost its model or its images.
        return _result(report)
    return _cell("data_set_audit.html", linked=False, **report_values(record, [data]))


@html_of.register
def _image_audit(audit: ImageAudit) -> str:
    return _cell("audit.html", **audit_values(audit))


@html_of.register
def _curve(curve: Curve) -> str | None:
    if not len(curve.eps):
        return None
    threat, distances = Threat.of(None, curve.norm), curve.eps.cpu()
    found = distances[distances.isfinite() & (distances > 0)]
    last = max(1.25 * threat.eps, 1.05 * float(found.quantile(0.95)) if len(found) else 0)
    budgets = np.linspace(0, min(last, 1) if curve.norm == "Linf" else last, _CURVE_POINTS).tolist()
    share = Share.of((distances > threat.limit).numpy())
    line = {
        "curve": {"eps": budgets, "accuracy": [curve.accuracy_at(eps) for eps in budgets]},
        "robust_accuracy": share.value,
        "interval": [share.low, share.high],
    }
    never = int(torch.isinf(distances).sum())
    detail = (
        f"Of {counted(len(distances), 'image')}, the search broke {len(found)}, and found no break "
        f"for {never}. The rest are wrong when clean. {NOT_A_PROOF * bool(never)}"
    )
    return _cell(
        "notebook_curve.html",
        sentence=Sentence(None, f"The accuracy is {share.value:.1%} at {threat}.", detail),
        curve=Markup(curves_svg(threat, [line])),
    )
