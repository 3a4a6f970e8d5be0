"""The lesson's figures. Their labels are words, where the other pages use symbols."""

from typing import Any

import plotly.graph_objects as go

from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.steps import Step
from dawa_core.views import style
from dawa_core.views.lesson.tally import Tally
from dawa_core.views.sentence import Vocabulary

_FIXED = {"fixedrange": True}  # So that a finger on the figure scrolls the page.
_ACCURACY = _FIXED | {"tickformat": ".0%", "hoverformat": ".1%", "range": [0, 1.08]}


def race(
    steps: list[Step],
    shown: int,
    label: int,
    words: Vocabulary,
    with_alpha: bool = False,
    returned: Step | None = None,
) -> go.Figure:
    """The three scores that matter, for the first `shown` steps, on axes that fit them all."""
    curves = [
        ("z_true", style.plain(words.quoted(label)), style.TRUE, "y"),
        ("z_dummy", words.sink_outputs(label), style.SINK, "y"),
        ("runner_up", "best wrong class", style.BROKEN, "y"),
        *([("alpha", "α", style.SERIES[0], "y2")] if with_alpha else []),
    ]
    drawn, last = steps[:shown], max(1, steps[-1].iteration)
    mode = "lines+markers" if len(drawn) <= 30 else "lines"
    traces = [
        style.line(
            *([step.iteration for step in drawn], [getattr(step, field) for step in drawn]),
            *(name, colour),
            mode=mode,
            yaxis=axis,
            showlegend=axis == "y",
        )
        for field, name, colour, axis in curves
    ]
    scores = [getattr(step, field) for step in steps for field, *_ in curves[:3]]
    room = 0.08 * (max(scores) - min(scores)) or 1
    notes = [_flag(step, "broken here", last) for step in drawn if step.first_success]
    if returned and returned.iteration >= 0:
        notes.append(_flag(returned, "it returns this", last))
    return style.new_figure(
        traces,
        height=380 if with_alpha else 300,
        showlegend=True,
        hovermode="x unified",
        hoverlabel={"bgcolor": "white", "font": {"color": "black"}},
        annotations=notes,
        xaxis=_FIXED
        | {"title": {"text": "iteration"}, "range": [-0.02 * last, 1.02 * last], "zeroline": False}
        | {"anchor": "y2" if with_alpha else "y"},
        yaxis=_FIXED
        | {"title": {"text": "score"}, "range": [min(scores) - room, max(scores) + 2 * room]}
        | {"domain": [0.3 * with_alpha, 1], "hoverformat": ".2f", "zeroline": False},
        yaxis2=_FIXED
        | {"title": {"text": "α"}, "range": [-0.1, 1.1], "tickvals": [0, 0.5, 1]}
        | {"domain": [0, 0.22], "hoverformat": ".2f", "zeroline": False},
    )


def _flag(step: Step, text: str, last: int) -> dict[str, Any]:
    """It points at the step's top score."""
    colour, is_early = style.COLOURS[step.state], step.iteration < last / 2
    ink = "black" if colour == style.SINK else "white"
    return (
        style.label(step.iteration, float(step.logits.max()), f"<b>{text}</b>", ink)
        | {"showarrow": True, "ax": 56 if is_early else -56, "ay": -36}
        | {"bgcolor": colour, "arrowcolor": colour, "borderpad": 3}
    )


def survivors(tally: Tally, words: Vocabulary, secret: tuple[str, ...] = ()) -> go.Figure:
    """A bar for each attack, split by where its survivors end. `secret` ones stay hidden."""
    names = ["no attack", *(ATTACKS[attack].title for attack in tally.robust)]
    totals = [tally.clean, *(None if a in secret else s.value for a, s in tally.robust.items())]
    sunk = [None, *(None if a in secret else share for a, share in tally.in_sink.items())]
    own = [None, *(t and t - (s or 0) for t, s in zip(totals[1:], sunk[1:], strict=True))]
    traces = [
        _bars(names[:1], totals[:1], "right when clean", style.GREY) | {"showlegend": False},
        _bars(names, own, "ends on its own output", style.TRUE),
        _bars(names, sunk, f"ends in the {words.sink}", style.SINK),
    ]
    return style.new_figure(
        traces,
        height=360,
        barmode="stack",
        legend={"traceorder": "normal"},
        xaxis=_FIXED,
        yaxis=_ACCURACY | {"title": {"text": "images that are not broken"}},
        annotations=[_total(place, total) for place, total in enumerate(totals)],
    )


def side_by_side(ours: Tally, plain: Tally, trick: str, secret: bool = False) -> go.Figure:
    names, traces, notes = [f"with {trick}", f"without {trick}"], [], []
    for attack, colour, shift in (("autoattack", 0, -0.2), ("audit", 1, 0.2)):
        is_secret = secret and attack == "audit"
        values = [None if is_secret else each.robust[attack].value for each in (ours, plain)]
        traces.append(_bars(names, values, ATTACKS[attack].title, style.SERIES[colour]))
        notes += [_total(place + shift, value) for place, value in enumerate(values)]
    accuracy = _ACCURACY | {"title": {"text": "robust accuracy"}}
    return style.new_figure(traces, height=360, xaxis=_FIXED, yaxis=accuracy, annotations=notes)


def _bars(names: list[str], values: Any, name: str, colour: str) -> dict[str, Any]:
    return {"type": "bar", "x": names, "y": values, "name": name, "marker": {"color": colour}}


def _total(x: float, share: float | None) -> dict[str, Any]:
    text = "?" if share is None else f"{share:.1%}"
    return style.label(x, share or 0, text, yshift=11, font={"size": 13, "color": style.INK})
