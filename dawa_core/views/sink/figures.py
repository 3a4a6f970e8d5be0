"""The Sink page's figures."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import plotly.graph_objects as go

from dawa_core.attacks.steps import Step
from dawa_core.core.layout import State
from dawa_core.views import style
from dawa_core.views.sentence import Vocabulary, capitalized
from dawa_core.views.sink.study import Attempt, HandOver, SideBySide, is_within_budget
from dawa_core.views.style import Panel

HAND_OVER_SERIES = 2
_RING = {"color": "white", "width": 1.5}


def _z(subscript: str) -> str:
    return f"<i>z<sub>{subscript}</sub></i>"


def _up_to_its_end(attempt: Attempt) -> list[Step]:
    """DAWA is traced past its result, but that part is no part of the attack."""
    stops = not attempt.is_autoattack and attempt.first_claim
    return [s for s in attempt.steps if not stops or s.iteration <= attempt.end.iteration]


def logit_trace(attempt: Attempt, logit_range: tuple[float, float], words: Vocabulary) -> go.Figure:
    """Recorded iterates stand evenly spaced, so that a long stage does not crowd out the rest."""
    steps, places = attempt.steps, list(range(len(attempt.steps)))
    hover = {
        "customdata": [s.iteration for s in steps],
        "hovertemplate": "%{y:.2f} at %{customdata}",
    }
    curves = [("z_true", _z("y"), style.TRUE), ("z_dummy", _z(words.sink_subscript), style.SINK)]
    curves = [
        *curves[: 1 + (attempt.end.z_dummy is not None)],
        ("runner_up", "runner-up", style.BROKEN),
    ]
    traces = [
        style.line(
            places, [getattr(s, field) for s in steps], name, colour, line={"width": 2}, **hover
        )
        for field, name, colour in curves
    ]
    band = [[int(step.state) for step in steps]]
    traces.append(style.state_cells(z=band, yaxis="y2", customdata=hover["customdata"]))
    place_of = {step.iteration: place for place, step in enumerate(steps)}
    claim = attempt.first_claim
    moments = {
        "returned": attempt.end,
        ("counts a win" if attempt.is_autoattack else "breaks"): claim,
    }
    if claim and claim.iteration == attempt.end.iteration:
        moments = {"breaks, returned" if claim.broken else "counts a win, returned": claim}
    shapes, notes = [], []
    for height, (text, step) in zip((0.9, 1), reversed(moments.items()), strict=False):
        if step and step.iteration in place_of:
            x = place_of[step.iteration]
            shapes.append(_upright(x, style.COLOURS[step.state], "dot"))
            side = "right" if x > len(steps) / 2 else "left"
            notes.append(
                style.label(x, height, f"<b>{text}</b>", yref="paper", xanchor=side, yanchor="top")
            )
    stages = [
        (name, place_of[next(run).iteration]) for name, run in groupby(steps, lambda s: s.stage)
    ]
    ticks = [(x, str(steps[x].iteration)) for x in places[:: max(1, len(steps) // 5)]]
    if len(stages) > 1:
        ticks = [(x, name) for name, x in stages]
        shapes += [_upright(x, style.GREY, "solid") for _, x in stages[1:]]
    if not steps:
        notes.append(style.label(0.5, 0.5, "It made no move.", xref="paper", yref="paper"))
    low, high = logit_range
    return style.new_figure(
        traces,
        height=275,
        xaxis={
            "anchor": "y2",
            "range": [-0.5 - len(steps) / 100, len(steps) * 1.01],
            "tickvals": [x for x, _ in ticks],
            "ticktext": [text for _, text in ticks],
            "title": {"text": "iteration"},
            "zeroline": False,
        },
        yaxis={
            "domain": [0.13, 1],
            "range": [low, high + 0.28 * (high - low)],
            "title": {"text": "logit"},
        },
        yaxis2={"domain": [0, 0.08], "visible": False},
        shapes=shapes,
        annotations=notes,
    )


def logit_range(attempts: list[Attempt]) -> tuple[float, float]:
    """One scale for both sides, which FAB's far excursions do not get to set."""
    steps = [
        s for attempt in attempts for s in (*attempt.steps, attempt.end) if is_within_budget(s)
    ]
    values = [z for s in steps for z in (s.z_true, s.z_dummy, s.runner_up) if z is not None] or [0]
    room = 0.05 * (max(values) - min(values)) or 1
    return min(values) - room, max(values) + room


def _upright(x: float, colour: str, dash: str) -> dict[str, Any]:
    line = {"color": colour, "width": 1.5, "dash": dash}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _journeys(
    attempts: dict[int, Attempt],
    locate: Callable[[Step], tuple[float, float]],
    start: tuple[float, float],
    middle: float,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Each attack's way from the clean image, and a flag on where it ended, by its series."""
    traces, flags = [], []
    for number, attempt in attempts.items():
        colour, end = style.SERIES[number], locate(attempt.end)
        way = [locate(step) for step in _up_to_its_end(attempt) if is_within_budget(step)]
        handed_over = number == HAND_OVER_SERIES
        xs, ys = zip(*(way if handed_over and way else [start, *way]), strict=True)
        width, dots = (1, 3) if len(way) > 30 else (2.5, 6)
        look = {"mode": "lines+markers", "marker": {"size": dots}, "line": {"width": width}}
        traces.append(style.line(xs, ys, attempt.title, colour, hoverinfo="name", **look))
        marker = {"size": 15, "symbol": "diamond", "color": colour, "line": _RING}
        traces.append(
            style.line(
                [end[0]], [end[1]], f"{attempt.title} ends", colour, mode="markers", marker=marker
            )
        )
        name = "handed over" if handed_over else attempt.title
        flag = style.label(*end, f"<b>{name}</b>", "white", bgcolor=colour)
        placing = {"ax": 42 if end[0] < middle else -30, "ay": (-30, 30, 30)[number]}
        if HAND_OVER_SERIES in attempts and number:  # Two breaks often lie side by side.
            placing["ax"] = -46 if handed_over else 34
        flags.append(
            flag
            | placing
            | {"showarrow": True, "arrowcolor": colour, "standoff": 7, "borderpad": 2}
        )
    marker = {"size": 13, "color": "#1d2130", "line": _RING}
    traces.append(
        style.line([start[0]], [start[1]], "clean", style.GREY, mode="markers", marker=marker)
    )
    return traces, [*flags, style.label(*start, "clean", yshift=-16)]


def _with(comparison: SideBySide, handed: HandOver | None) -> list[Attempt]:
    return [*comparison.attempts, *([handed.attempt] if handed else [])]


def margin_plane(comparison: SideBySide, handed: HandOver | None = None) -> Panel:
    attempts, words = _with(comparison, handed), comparison.words
    if comparison.clean.z_dummy is None:
        return Panel("No margin plane", "Its second axis is the sink, and there is none.", None)
    if not is_within_budget(comparison.clean):
        return Panel("No margin plane", "The clean image's logits are not finite.", None)

    def locate(step: Step) -> tuple[float, float]:
        assert step.z_dummy is not None
        return step.z_true - step.runner_up, step.z_dummy - step.runner_up

    inside = [
        s
        for attempt in attempts
        for s in (*_up_to_its_end(attempt), attempt.end)
        if is_within_budget(s)
    ]
    xs, ys = zip((0.0, 0.0), *map(locate, [comparison.clean, *inside]), strict=True)
    room = 0.3 * max(max(xs) - min(xs), max(ys) - min(ys)) or 1
    left, right, bottom, top = min(xs) - room, max(xs) + 0.6 * room, min(ys) - room, max(ys) + room
    far = 20 * max(map(abs, (left, right, bottom, top)))
    regions = {
        State.TRUE: f"M0,0 L{far},{far} L{far},{-far} L0,{-far} Z",
        State.SINK: f"M0,0 L{far},{far} L{-far},{far} L{-far},0 Z",
        State.BROKEN: f"M0,0 L{-far},0 L{-far},{-far} L0,{-far} Z",
    }
    fill = {"type": "path", "layer": "below", "line": {"width": 0}}
    shapes = [
        fill | {"path": p, "fillcolor": style.tint(style.COLOURS[s], 0.24)}
        for s, p in regions.items()
    ]
    corners = [
        (0, 1, "left", f"<b>{capitalized(words.sink)}</b><br>looks broken, is still safe"),
        (1, 0, "right", "<b>True class</b>"),
        (0, 0, "left", "<b>Really broken</b>"),
    ]
    on_paper: dict[str, Any] = {"xref": "paper", "yref": "paper", "borderpad": 5}
    names = [
        style.label(x, y, text, xanchor=side, align=side, **on_paper)
        for x, y, side, text in corners
    ]
    start, middle = locate(comparison.clean), (left + right) / 2
    traces, flags = _journeys(dict(enumerate(attempts)), locate, start, middle)
    figure = style.new_figure(
        traces,
        height=400,
        showlegend=False,
        xaxis={
            "range": [left, right],
            "showgrid": False,
            "title": {"text": f"{_z('y')} − runner-up"},
        },
        yaxis={
            "range": [bottom, top],
            "showgrid": False,
            "title": {"text": f"{_z(words.sink_subscript)} − runner-up"},
        },
        shapes=shapes,
        annotations=names + flags,
    )
    return Panel("The margin plane", "It is broken only when both margins are negative.", figure)


def decision_map(comparison: SideBySide, handed: HandOver | None = None) -> Panel:
    """It shows only the attacks whose end points lie in its plane."""
    found, attempts = comparison.decision_map, dict(enumerate(comparison.attempts))
    if handed:
        number = next(n for n, attempt in attempts.items() if attempt is comparison.stuck_attempt)
        found = handed.decision_map
        attempts = {number: attempts[number], HAND_OVER_SERIES: handed.attempt}
    first, second = (attempt.title for attempt in attempts.values())
    said = [[style.plain(comparison.words.output(o)) for o in row] for row in found.outputs]
    cells = style.state_cells(
        0.5, x=found.xs, y=found.ys, z=found.states, text=said, hoverinfo="text"
    )
    xs, ys = zip(*found.budget, strict=True)
    outline = style.line(xs, ys, "within ε", "white", line={"dash": "dash"}, hoverinfo="skip")
    traces, flags = _journeys(attempts, found.locate, (0, 0), 0)
    budget = style.label(
        *min(found.budget, key=lambda point: point[1]), "<b>within ε</b>", yshift=-11
    )
    axis = {
        "range": [found.xs[0], found.xs[-1]],
        "constrain": "domain",
        "showgrid": False,
        "zeroline": False,
    }
    figure = style.new_figure(
        [cells, outline, *traces],
        height=420,
        showlegend=False,
        xaxis=axis | {"title": {"text": f"towards {first}'s end, L2"}},
        yaxis=axis | {"scaleanchor": "x", "title": {"text": "at right angles to that"}},
        annotations=[budget, *flags],
    )
    explanation = (
        f"The model's real output, on the plane through the clean image and the end points of "
        f"{first} and {second}. The ways to them are projected onto it."
    )
    return Panel("The decision map", explanation, figure)


def alignment(comparison: SideBySide, handed: HandOver | None = None) -> Panel:
    traces = []
    for attempt, colour in zip(_with(comparison, handed), style.SERIES, strict=False):
        # A thinned recording has few single steps, so each attack shows its first stage.
        count = sum(step.stage == attempt.steps[0].stage for step in attempt.steps)
        iterations = [step.iteration for step in attempt.steps[:count]]
        traces.append(style.line(iterations, attempt.alignment[:count], attempt.title, colour))
    figure = style.new_figure(
        traces,
        height=420,
        showlegend=True,
        hovermode="x",
        xaxis={"title": {"text": "iteration"}, "zeroline": False},
        yaxis={"title": {"text": "cosine"}, "zerolinewidth": 2, "hoverformat": ".2f"},
    )
    explanation = (
        "The cosine between the step and the direction that lowers the margin. Below zero, the "
        "step helps the defense."
    )
    return Panel("Does each step aim at a real break?", explanation, figure)
