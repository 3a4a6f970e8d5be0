"""What Streamlit lacks: pixel-exact images, plots that update in place, and the gallery strip."""

from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from dawa_core.support.text import markdown_text
from dawa_core.views.defenses.advice import away_from_the_form
from dawa_core.views.sentence import Sentence
from dawa_core.views.style import Panel, as_json
from dawa_core.views.templating import render, render_part, web_file


def mount(
    name: str,
    key: str,
    data: Any,
    html: str | None = None,
    needs: tuple[str, ...] = (),
    **callbacks: Any,
) -> Any:
    """The browser component in assets/web/<name>.js, after the scripts that it needs."""
    script = "".join(web_file(f"{part}.js") for part in ("shared", *needs, name))
    component = st.components.v2.component(
        f"dawa_{name}", js=script, html=html, isolate_styles=False
    )
    return component(key=key, data=data, **callbacks)


def plot(figure: go.Figure, key: str) -> None:
    mount("plot", f"plot-{key}", {"figure": as_json(figure), "name": key}, needs=("figure",))


def panel(shown: Panel, key: str) -> None:
    part("title", shown.title, shown.explanation)
    if shown.figure:
        plot(shown.figure, key)


def pick_from(
    key: str, choices: list[dict[str, Any]], on_pick: Callable[[str], None], wrap: bool = False
) -> None:
    """A strip of thumbnails. Each choice has a value, image, caption, selected flag and marks."""
    data = {"choices": choices, "wrap": wrap}
    mount(
        *("strip", key, data),
        needs=("thumbnails",),
        on_picked_change=lambda: on_pick(st.session_state[key].picked),
    )


def clickable(key: str, html: str, on_pick: Callable[[str], None], **figures: go.Figure) -> None:
    """Markup from a template, in which each button with a value reports it when clicked.

    Each of `figures` is what the markup offers to save at `data-save=NAME`.
    """
    data = {"html": html, "figures": {name: as_json(each) for name, each in figures.items()}}
    mount(
        *("clickable", key, data),
        needs=("figure",),
        on_picked_change=lambda: on_pick(st.session_state[key].picked),
    )


def show(template: str, **values: Any) -> None:
    st.html(render(template, **values))


def part(macro: str, *values: Any, **named: Any) -> None:
    st.html(render_part(macro, *values, **named))


def banner(sentence: Sentence) -> None:
    part("banner", sentence)


def error(message: str) -> None:
    st.error(markdown_text(away_from_the_form(message)))


def note(text: str) -> None:
    st.caption(markdown_text(text))
