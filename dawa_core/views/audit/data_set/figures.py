"""Accuracy against ε: as SVG, so that a report needs no script, and as a figure to save."""

import math

import plotly.graph_objects as go

from dawa_core.core.threat import NORM_SYMBOLS, Threat
from dawa_core.views import style
from dawa_core.views.audit.data_set.words import Record, audits_in, threat_of
from dawa_core.views.templating import render

_MOST_TICKS = 8


def curve_svg(record: Record) -> str:
    return curves_svg(threat_of(record), audits_in(record))


def curves_svg(threat: Threat, audits: list[Record]) -> str:
    """It fills its box, and its labels lie just outside. Positions are in % of the box."""
    last = audits[0]["curve"]["eps"][-1]

    def place(eps: float, accuracy: float) -> tuple[float, float]:
        return round(100 * eps / last, 2), round(100 - 100 * accuracy, 2)

    lines = [
        {
            "colour": colour,
            "points": list(map(place, audit["curve"]["eps"], audit["curve"]["accuracy"])),
            "figure": audit["robust_accuracy"],
            "mark": place(threat.eps, audit["robust_accuracy"]),
            "interval": [place(threat.eps, bound)[1] for bound in audit["interval"]],
        }
        for audit, colour in zip(audits, style.SERIES, strict=False)
    ]
    return render(
        "curve.svg",
        lines=lines,
        budget=threat.format(threat.eps),
        ticks={f"{t:g}": place(t / threat.scale, 0)[0] for t in _ticks(last * threat.scale)},
        axis=_axis_title(threat),
    )


def curve_figure(record: Record) -> go.Figure:
    threat = threat_of(record)
    lines = [
        style.line(
            [eps * threat.scale for eps in audit["curve"]["eps"]],
            [100 * share for share in audit["curve"]["accuracy"]],
            style.plain(audit["defense"]),
            colour,
        )
        for audit, colour in zip(audits_in(record), style.SERIES, strict=False)
    ]
    return style.new_figure(
        lines,
        height=300,
        showlegend=True,
        xaxis={"title": {"text": _axis_title(threat)}},
        yaxis={"title": {"text": "accuracy, %"}, "range": [0, 100]},
    )


def _axis_title(threat: Threat) -> str:
    return f"ε, {NORM_SYMBOLS[threat.norm]}" + (", in 1/255" if threat.norm == "Linf" else "")


def _ticks(last: float) -> list[float]:
    power = 10 ** math.floor(math.log10(last / _MOST_TICKS))
    step = next(n * power for n in (1, 2, 5, 10) if last / (n * power) <= _MOST_TICKS)
    return [n * step for n in range(int(last / step + 1e-9) + 1)]
