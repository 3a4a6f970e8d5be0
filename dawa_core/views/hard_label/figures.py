"""The Hard label page's figures."""

import math

import plotly.graph_objects as go

from dawa_core.attacks.registry import ATTACKS
from dawa_core.views import style
from dawa_core.views.hard_label.study import Contest, Descent, Probe
from dawa_core.views.hard_label.words import adbd_remark, descent_remark
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.style import Panel

_RAYS, _WHITE_BOX = style.SERIES[:2]


def descent_panel(descent: Descent, probe: Probe) -> Panel:
    remark = descent_remark(descent, probe, Vocabulary.of(probe.defense.open()))
    return Panel("This image: the search closes in", remark, radius_by_query(descent, probe))


def contest_panels(contest: Contest, probe: Probe) -> dict[str, Panel]:
    white_box = "use gradients" if contest.white_box else "have no gradient to start with"
    who = f"PGD and DAWA {white_box}. RayS sees labels. The audit looks inside."
    how_far = adbd_remark(contest, probe)
    return {
        "survivors": Panel("The gallery: who is left?", who, survivors(contest)),
        "distances": Panel("How far is a wrong label?", how_far, distances(contest, probe)),
    }


def radius_by_query(descent: Descent, probe: Probe) -> go.Figure:
    radii = [255 * radius for radius in descent.radii]
    queries, eps = [*descent.queries, probe.queries], 255 * probe.threat.eps
    curve = style.line(queries, radii + radii[-1:], "RayS", _RAYS, line={"shape": "hv"})
    sizes = [size for size in (*radii, eps) if size > 0] or [1]
    span = [math.log10(min(sizes) / 1.5), math.log10(max(sizes) * 1.3)]
    ticks = [2.0**power for power in range(-6, 9)]
    return style.new_figure(
        [curve | {"hovertemplate": "%{y:.2f}/255 at query %{x}<extra></extra>"}],
        height=290,
        xaxis={
            "type": "log",
            "tickvals": [m * 10**e for e in range(5) for m in (1, 3)],
            "title": {"text": "queries"},
        },
        yaxis={
            "type": "log",
            "range": span,
            "tickvals": ticks,
            "title": {"text": "L∞ radius, in 1/255"},
        },
        shapes=[style.level(eps, "ε")] if eps else [],
    )


def survivors(contest: Contest) -> go.Figure:
    results = {ATTACKS[name].title: result for name, result in contest.white_box.items()}
    counts = {title: int(result.robust.sum()) for title, result in results.items()}
    counts = {"Clean": int(contest.rays.verdict.clean_correct.sum()), **counts}
    counts["RayS"] = int(contest.rays.robust.sum())
    counts["Audit"] = int(contest.audit.robust.sum())
    colours = [style.GREY, *[_WHITE_BOX] * len(results), _RAYS, style.SERIES[2]]
    bars = {
        "type": "bar",
        "x": list(counts),
        "y": list(counts.values()),
        "marker": {"color": colours},
    }
    texts = [f"<b>{count}</b>" for count in counts.values()]
    if contest.audit.black_box_bound:
        texts[-1] = f"<b>≤ {counts['Audit']}</b>"
    labels = {"text": texts, "textposition": "outside", "hoverinfo": "skip"}
    top = 1.12 * len(contest.rays.robust)
    return style.new_figure(
        [bars | labels], height=290, yaxis={"range": [0, top], "title": {"text": "images standing"}}
    )


def distances(contest: Contest, probe: Probe) -> go.Figure:
    found = contest.rays.details.get("boundary_distance", 0 * contest.rays.accuracy).tolist()
    ranked = sorted((d, n) for n, d in enumerate(found) if math.isfinite(d))
    bars = {
        "type": "bar",
        "y": [255 * distance for distance, _ in ranked],
        "customdata": [number for _, number in ranked],
        "hovertemplate": "image %{customdata}: %{y:.2f}/255<extra></extra>",
        "marker": {
            "color": [style.BROKEN if d <= probe.threat.eps else style.TRUE for d, _ in ranked]
        },
    }
    return style.new_figure(
        [bars],
        height=290,
        xaxis={"showticklabels": False, "title": {"text": "gallery images, nearest first"}},
        yaxis={"title": {"text": "distance to a wrong label, in 1/255"}, "rangemode": "tozero"},
        shapes=[style.level(255 * probe.threat.eps, "ε")],
    )
