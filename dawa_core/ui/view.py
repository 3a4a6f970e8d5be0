"""The visitor's choices. They follow from page to page and live in the URL."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import streamlit as st

N = TypeVar("N", int, float)


def _choices() -> dict[str, str]:
    if "view" not in st.session_state:
        st.session_state.view = st.query_params.to_dict()
    return st.session_state.view


def get(name: str) -> str | None:
    return _choices().get(name)


def update(**values: object) -> None:
    """None forgets a choice, so that each page's own default applies again."""
    for name, value in values.items():
        if value is None:
            _choices().pop(name, None)
        else:
            _choices()[name] = str(value)


def eps_name(norm: str) -> str:
    """Each norm keeps its own ε: 8/255 means nothing in L2."""
    return "eps" if norm == "Linf" else f"eps_{norm}"


def write_url() -> None:
    if st.query_params.to_dict() != _choices():
        st.query_params.from_dict(_choices())


def _bound(widget: Callable[..., Any], label: str, name: str, value: Any, **options: Any) -> Any:
    key = f"choice-{name}"
    st.session_state[key] = value
    return widget(
        label, key=key, on_change=lambda: update(**{name: st.session_state[key]}), **options
    )


def select(
    label: str, name: str, options: Mapping[str, str], default: str | None = None, **more: Any
) -> str:
    """`options` maps each value, which goes in the URL, to what the visitor reads."""
    value = get(name)
    value = value if value in options else default or next(iter(options))
    shown = {"options": list(options), "format_func": options.get}
    return _bound(st.selectbox, label, name, value, **shown, **more)


def number(label: str, name: str, default: N, least: N, most: N, **more: Any) -> N:
    try:
        value = type(default)(get(name) or default)
    except ValueError:
        value = default
    value = min(max(value, least), most) if value == value else default
    return _bound(st.number_input, label, name, value, min_value=least, max_value=most, **more)


def text(label: str, name: str, default: str, **more: Any) -> str:
    return _bound(st.text_input, label, name, get(name) or default, **more)


def toggle(label: str, name: str, default: bool = False, **more: Any) -> bool:
    return _bound(st.toggle, label, name, (get(name) or str(default)) == "True", **more)
