"""The Attack page's plots and bars."""

from typing import Any

import plotly.graph_objects as go

from dawa_core.attacks.steps import Step
from dawa_core.core.layout import State
from dawa_core.core.threat import NORM_SYMBOLS, Threat
from dawa_core.views import style
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.templating import tone

_ALPHA, _SHARE = style.SERIES[0], style.SERIES[1]
_MOST_CLASSES, _CLASSES_OF_MANY, _BARS_IN_A_ROW = 10, 8, 3
_TOP = 0.935
"""Of the plots, as a share of the height. The readouts stand above."""


def attack_figure(threat: Threat, steps: int, has_sink: bool) -> go.Figure:
    """Empty. The browser fills each trace from the frames' field that its `meta` names."""
    curves = [
        ("z_true", style.TRUE, "y"),
        *([("z_dummy", style.SINK, "y")] if has_sink else []),
        ("runner_up", style.BROKEN, "y"),
        *([("alpha", _ALPHA, "y2")] if has_sink else []),
        ("distance", style.GREY, "y3"),
        *([("at_bound", _SHARE, "y4")] if threat.norm == "Linf" else []),
    ]
    traces: list[dict[str, Any]] = [style.state_cells(yaxis="y5", name="state", meta="state")]
    for name, colour, axis in curves:
        marker = {"size": 6, "color": colour}
        traces.append(style.line([], [], name, colour, yaxis=axis, meta=name, marker=marker))
        # The clean image, as a hollow point that leads to the random start.
        hollow = {"size": [9, 0], "symbol": "circle-open", "line": {"width": 2}, "opacity": 1}
        clean = style.line([], [], f"clean {name}", colour, line={"dash": "dot", "width": 1.5})
        traces.append(
            clean | {"mode": "lines+markers", "marker": hollow, "yaxis": axis, "meta": name}
        )
    eps = threat.eps * threat.scale
    top = 1.3 * eps or 1
    return style.new_figure(
        traces,
        showlegend=False,
        margin={"l": 44, "r": 46, "t": 0, "b": 26},
        xaxis={"anchor": "y5", "range": [-1, steps], "zeroline": False, "automargin": False},
        yaxis={"domain": [0.555 if has_sink else 0.42, _TOP], "automargin": False, "nticks": 6},
        yaxis2={
            "domain": [0.33, 0.47 if has_sink else 0.335],
            "range": [-0.12, 1.12],
            "tickvals": [0, 1],
            "visible": has_sink,
            "zeroline": False,
        },
        yaxis3={
            "domain": [0.09, 0.245],
            "range": [-0.08 * top, top],
            "tickvals": [0, eps],
            "tickformat": ".3~g",
        },
        yaxis4={
            "overlaying": "y3",
            "side": "right",
            "range": [-0.104, 1.3],
            "tickvals": [0, 1],
            "tickformat": ".0%",
            "tickfont": {"color": _SHARE},
            "showgrid": False,
            "zeroline": False,
            "automargin": False,
        },
        yaxis5={"domain": [0.01, 0.05], "visible": False},
        shapes=[style.level(eps, "ε", "y3", "top")],
    )


def print_labels(threat: Threat, words: Vocabulary) -> dict[str, Any]:
    """What a saved `attack_figure` needs in place of the player's readouts."""
    is_linf, sink = threat.norm == "Linf", f"<i>z<sub>{words.sink_subscript}</sub></i>"
    names = {"z_true": "<i>z<sub>y</sub></i>", "z_dummy": sink, "runner_up": "runner-up"}
    distance = NORM_SYMBOLS[threat.norm] + (" · 255" if is_linf else "")
    return {
        "names": names | {"at_bound": "pixels at ε"},
        "axes": {"xaxis": "iteration", "yaxis": "logit", "yaxis2": "α", "yaxis3": distance},
        "success": {
            "line": {"type": "line", "yref": "paper", "y0": 0, "y1": _TOP}
            | {"line": {"color": style.BROKEN, "width": 2, "dash": "dot"}},
            "tag": style.label(0, _TOP, "first success", "white", bgcolor=style.BROKEN)
            | {"yref": "paper", "yanchor": "top"},
        },
        "frame": {
            "height": 460,
            "showlegend": True,
            "legend": {"y": 0.945},
            "margin": {"l": 54, "r": 46, "t": 8, "b": 48},
        },
    }


def logit_bars(
    step: Step, label: int, target: int | None, words: Vocabulary
) -> list[dict[str, Any]]:
    """A row for each class, or for the likeliest of many, and one for the reject outputs."""
    layout, logits = words.layout, step.logits.cpu()
    classes = list(range(layout.num_classes))
    if len(classes) > _MOST_CLASSES:
        ranked = layout.fold(logits).topk(_CLASSES_OF_MANY).indices.tolist()
        always = [label] if target is None else [label, target]
        classes = list(dict.fromkeys([*always, *ranked]))[:_CLASSES_OF_MANY]

    def row(name: str, outputs: list[int], own: str, others: str, named: bool) -> dict[str, Any]:
        first, *rest = outputs
        rest.sort(key=lambda output: -float(logits[output]))
        shown = [(first, own), *((output, others) for output in rest[: _BARS_IN_A_ROW - 1])]
        bars = [(output, float(logits[output]), look) for output, look in shown]
        return {"name": name, "named": named, "bars": bars}

    rows, sink = [], tone(State.SINK)
    for index in classes:
        own = tone(State.BROKEN if index == step.runner_up_class else None)
        looks = (tone(State.TRUE), sink) if index == label else (own, f"{own} twin")
        name = ("◎ " if index == target else "") + words.name(index)
        named = index in (label, target, step.runner_up_class)
        rows.append(row(name, layout.outputs_by_class[index], *looks, named))
    if layout.rejects:
        rows.append(row("reject", layout.rejects, sink, sink, named=True))
    return rows
