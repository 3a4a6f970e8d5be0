"""The paper's three figures, and accuracy against ε."""

import math
from textwrap import wrap
from typing import Any

import plotly.graph_objects as go

from dawa_core.bench import curves
from dawa_core.bench.scores import Line, Score
from dawa_core.core.threat import NORM_SYMBOLS
from dawa_core.views import style
from dawa_core.views.benchmark.table import shown_columns
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.style import Panel

LOOP_ATTACKS = ("pgd", "cw", "mifpe", "dawa")
_COLOURS = dict(
    zip(
        ("autoattack", "dawa", "pgd", "cw", "mifpe", "dawa-mt", "audit"), style.SERIES, strict=False
    )
)
_ACCURACY = {
    "title": {"text": "robust accuracy"},
    "tickformat": ".0%",
    "hoverformat": ".1%",
    "rangemode": "tozero",
}
_HEIGHT = 340


def _colour(attack: str) -> str:
    return _COLOURS.get(attack, style.SERIES[-1])


def panels(line: Line, every_line: list[Line]) -> dict[str, Panel]:
    """The figures that these results allow, for the defense and the ε of `line`."""
    over_eps = [other for other in every_line if other.defense == line.defense]
    about = line.defense
    if line.can_reject:
        about += f", which rejects {line.clean_rejection_rate:.1%} of the clean images"
    shown = {"bars": Panel("Figure 1: where the survivors end", about, bars(line))}
    if any(map(line.score, LOOP_ATTACKS)):
        shown["steps"] = Panel("Figure 2: accuracy by iteration", about, convergence(line))
    if sweeps := c_sweeps([other for other in every_line if other.threat == line.threat]):
        explanation = "c is how sharply α switches"
        shown["c"] = Panel("Figure 3: DAWA against c", explanation, against_c(sweeps))
    searched = next(filter(curves.has_curve, line.scores), None)
    if len(over_eps) > 1 or searched:
        shown["eps"] = Panel("Accuracy against ε", about, against_eps(over_eps, searched))
    return shown


def bars(line: Line) -> go.Figure:
    """Figure 1, with each bar split by where the survivors end."""
    scores = shown_columns([line])
    titles = ["<br>".join(map(style.plain, wrap(score.title, 12))) for score in scores]
    shares = [score.robust for score in scores]
    parts = [
        (
            "ends in the true class",
            style.TRUE,
            [t.value - s.in_sink for t, s in zip(shares, scores, strict=True)],
        )
    ]
    if scores[0].planned.layout.has_sink:
        sink = Vocabulary(scores[0].planned.class_names, scores[0].planned.layout).sink
        parts.append((f"ends in the {sink}", style.SINK, [score.in_sink for score in scores]))
    traces: list[dict[str, Any]] = [
        {"type": "bar", "x": titles, "y": y, "name": name, "marker": {"color": colour}}
        for name, colour, y in parts
    ]
    traces[-1]["error_y"] = {
        "array": [share.high - share.value for share in shares],
        "arrayminus": [share.value - share.low for share in shares],
        "color": style.GREY,
        "thickness": 1.5,
    }
    signs = ["≤ " if score.black_box_bound else "" for score in scores]
    totals = [
        style.label(n, s.high, f"<b>{signs[n]}{100 * s.value:.1f}</b>", yshift=11)
        for n, s in enumerate(shares)
    ]
    legend = {"showlegend": True, "legend": {"traceorder": "normal"}}
    return style.new_figure(
        traces, height=_HEIGHT, barmode="stack", yaxis=_ACCURACY, annotations=totals, **legend
    )


def crossing(line: Line) -> int | None:
    """The first iteration at which DAWA is below AutoAttack's final figure."""
    dawa, autoattack = line.score("dawa"), line.score("autoattack")
    if not (dawa and autoattack):
        return None
    mark = autoattack.robust.value - 1e-6
    return next((i for i, accuracy in enumerate(dawa.curve()) if accuracy < mark), None)


def convergence(line: Line) -> go.Figure:
    """Figure 2. The axis is logarithmic after 0, since the first few iterations decide it."""
    scores = [score for attack in LOOP_ATTACKS if (score := line.score(attack))]
    steps = scores[0].steps
    xs = [math.log1p(i) for i in range(steps + 1)]
    hover = {"customdata": list(range(steps + 1)), "hovertemplate": "%{y:.1%} at %{customdata}"}
    traces = [style.line(xs, s.curve(), s.title, _colour(s.cell.attack), **hover) for s in scores]
    notes = []
    if autoattack := line.score("autoattack"):
        level = [autoattack.robust.value] * 2
        traces.append(
            style.line(
                *([0, xs[-1]], level, "AutoAttack", _colour("autoattack")),
                line={"dash": "dash"},
                customdata=[0, steps],
            )
        )
    if (at := crossing(line)) is not None and (dawa := line.score("dawa")):
        point, colour = (xs[at], dawa.curve()[at]), _colour("dawa")
        traces.append(
            style.line(
                [point[0]],
                [point[1]],
                "crossing",
                colour,
                mode="markers",
                marker={"size": 12},
                customdata=[at],
                showlegend=False,
            )
        )
        text = f"<b>below AutoAttack<br>at iteration {at}</b>"
        notes.append(style.label(*point, text, showarrow=True, ax=-10, ay=62, arrowcolor=colour))
    ticks = [i for i in (0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000) if i <= steps]
    axis = {
        "tickvals": [xs[i] for i in ticks],
        "ticktext": ticks,
        "title": {"text": "iteration"},
        "zeroline": False,
    }
    return style.new_figure(
        traces, height=_HEIGHT, showlegend=True, xaxis=axis, yaxis=_ACCURACY, annotations=notes
    )


def c_sweeps(lines: list[Line]) -> dict[str, list[Score]]:
    """For each defense that was run with several values of c above zero, DAWA's scores."""
    sweeps = {
        line.defense: [s for s in line.scores if s.cell.attack == "dawa" and s.cell.c]
        for line in lines
    }
    return {
        name: sorted(s, key=lambda one: one.cell.c or 0) for name, s in sweeps.items() if len(s) > 1
    }


def against_c(sweeps: dict[str, list[Score]]) -> go.Figure:
    """Figure 3."""
    traces = []
    for (name, scores), colour in zip(sweeps.items(), style.SERIES * len(sweeps), strict=False):
        xs, ys = [math.log10(s.cell.c or 1) for s in scores], [s.robust.value for s in scores]
        traces.append(style.line(xs, ys, style.plain(name), colour, mode="lines+markers"))
    axis = {"title": {"text": "log<sub>10</sub> <i>c</i>"}, "zeroline": False, "hoverformat": ".2f"}
    return style.new_figure(traces, height=_HEIGHT, showlegend=True, xaxis=axis, yaxis=_ACCURACY)


def against_eps(lines: list[Line], searched: Score | None = None) -> go.Figure:
    """For one defense's lines. Every attack starts from the clean accuracy at ε = 0.

    `searched` is an audit that also found each image's smallest ε, and so has every ε.
    """
    lines, traces = sorted(lines, key=lambda line: line.threat.eps), []
    for attack in dict.fromkeys(score.cell.attack for line in lines for score in line.scores):
        scores = [score for line in lines if (score := line.score(attack))]
        if len(scores) > 1:
            xs = [0, *(score.cell.eps * score.cell.threat.scale for score in scores)]
            ys = [lines[0].clean.value, *(score.robust.value for score in scores)]
            traces.append(
                style.line(xs, ys, scores[0].title, _colour(attack), mode="lines+markers")
            )
    if searched:
        budgets, scale = curves.budgets_to_show([searched]), searched.cell.threat.scale
        xs, ys = [e * scale for e in budgets], [curves.accuracy_at(searched, e) for e in budgets]
        marker = {"size": [11 * (eps == searched.cell.eps) for eps in budgets], "opacity": 1}
        marked = {"mode": "lines+markers", "marker": marker | {"line": {"width": 0}}}
        traces.append(style.line(xs, ys, "each image's smallest ε", style.TRUE, **marked))
    norm = lines[0].threat.norm
    title = f"ε, {NORM_SYMBOLS[norm]}" + (", in 1/255" if norm == "Linf" else "")
    axis = {"title": {"text": title}, "zeroline": False}
    return style.new_figure(traces, height=_HEIGHT, showlegend=True, xaxis=axis, yaxis=_ACCURACY)
