"""The visitor's choices. They follow from page to page and live in the URL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from dawa_core.support.text import markdown_text

N = TypeVar("N", int, float)
_PRIVATE = ("defense", "data set", "image", "run")


def choices() -> dict[str, str]:
    if "view" not in st.session_state:
        st.session_state.view = st.query_params.to_dict()
    return st.session_state.view


def get(name: str) -> str | None:
    return choices().get(name)


def update(**values: object) -> None:
    """None forgets a choice, so that each page's own default applies again."""
    for name, value in values.items():
        if value is None:
            choices().pop(name, None)
        else:
            choices()[name] = str(value)
    if "sample" in values:
        st.session_state.pop("gallery_of_sample", None)
    _write_url()


def eps_name(norm: str) -> str:
    """Each norm keeps its own ε: 8/255 means nothing in L2."""
    return "eps" if norm == "Linf" else f"eps_{norm}"


def follow_url() -> None:
    """After the browser's Back or Forward, the URL holds the choices. Else it is told them."""
    run = get_script_run_ctx()
    if run and run.is_history_navigation:
        st.session_state.view = st.query_params.to_dict()
        st.session_state.pop("gallery_of_sample", None)
    _write_url()
    # Always one element, so that the page below it keeps its place.
    st.session_state.link_notices = st.container(key="status-link")


def say_missing(noun: str, name: str, shown: str) -> None:
    """The link asks for something that is not here. This stays on the page until it is answered."""
    said = f"There is no {noun} {choices()[name][:80]} here, so this page shows {shown}."
    if noun in _PRIVATE:
        said += " What somebody else added is private, and it may have been deleted."
    with st.session_state.link_notices.container(horizontal=True, vertical_alignment="center"):
        st.warning(markdown_text(said))
        st.button("OK", key=f"missing-{name}", on_click=update, kwargs={name: None})


def keep_to_gallery(gallery: object) -> None:
    """An image's number and a target class mean nothing once the classes are other ones."""
    if st.session_state.get("gallery_of_sample", gallery) != gallery:
        sample = get("sample") or ""
        update(sample=None if sample.isdigit() else sample or None, target=None)
    st.session_state.gallery_of_sample = gallery


def _write_url() -> None:
    if st.query_params.to_dict() != choices():
        st.query_params.from_dict(choices())


@dataclass
class _Control:
    """What the browser's copy of a control holds."""

    edition: int
    value: Any
    options: Any


def _bound(
    widget: Callable[..., Any],
    label: str,
    name: str,
    shown: Any,
    /,
    along: Mapping[str, str] | None = None,
    **arguments: Any,
) -> Any:
    """Streamlit reports any difference between the browser's value and ours as the user's change.

    So a control whose value or options we change becomes a new one, with no old value to report.
    `along` are other choices that a change of this one also makes.
    """
    controls: dict[str, _Control] = st.session_state.setdefault("controls", {})
    control, options = controls.get(name), arguments.get("options")
    if control is None or (control.value, control.options) != (shown, options):
        control = controls[name] = _Control(control.edition + 1 if control else 0, shown, options)
    key = f"choice-{name}-{control.edition}"

    def choose() -> None:
        # After a rerun that was cut short, Streamlit also calls this for untouched controls.
        if st.session_state[key] != control.value:
            control.value = st.session_state[key]
            update(**{name: None if control.value == "" else control.value}, **(along or {}))

    if widget(label, key=key, on_change=choose, **arguments) != shown:
        choose()  # A rerun cut in before the callback.
        st.rerun()
    return shown


def select(
    label: str,
    name: str,
    options: Mapping[str, str],
    default: str | None = None,
    noun: str = "",
    **more: Any,
) -> str:
    """`options` maps each value, which goes in the URL, to what the visitor reads.

    With a `noun` for them, the page says so when a link asks for one that is not among them.
    """
    values, wanted = list(options), get(name)
    value = wanted if wanted in values else default or values[0]
    if noun and wanted and wanted != value:
        say_missing(noun, name, f"“{options[value]}”")
    more |= {"options": values, "index": values.index(value), "format_func": options.get}
    return _bound(st.selectbox, label, name, value, **more)


def switch(label: str, name: str, options: Mapping[str, str], **more: Any) -> str:
    """`select`, with every option in sight."""
    values, wanted = list(options), get(name)
    value = wanted if wanted in values else values[0]
    more |= {"options": values, "default": value, "format_func": options.get, "required": True}
    return _bound(st.segmented_control, label, name, value, **more)


def number(label: str, name: str, default: N, least: N, most: N, **more: Any) -> N:
    try:
        value = type(default)(get(name) or default)
    except ValueError:
        value = default
    value = min(max(value, least), most) if value == value else default
    more |= {"value": value, "min_value": least, "max_value": most}
    return _bound(st.number_input, label, name, value, **more)


def text(label: str, name: str, default: str, **more: Any) -> str:
    value = get(name) or default
    return _bound(st.text_input, label, name, value, value=value, **more)


def toggle(label: str, name: str, default: bool = False, **more: Any) -> bool:
    value = (get(name) or str(default)) == "True"
    return _bound(st.toggle, label, name, value, value=value, **more)
