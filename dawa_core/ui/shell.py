"""What surrounds every page: navigation, styles, the URL, and errors."""

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from dawa_core.support.errors import DawaError
from dawa_core.support.paths import APP_ROOT
from dawa_core.ui import components, tasks, view
from dawa_core.ui.components import mount, part
from dawa_core.ui.worker import UNEXPECTED
from dawa_core.views.templating import STYLE_SHEETS, WEB, web_file

PAGES = {
    "attack": "Attack",
    "lesson": "Lesson",
    "sink": "Sink",
    "audit": "Audit",
    "benchmark": "Benchmark",
    "hard_label": "Hard label",
    "budget": "Budget",
    "defenses": "Defenses",
}


def page(name: str) -> StreamlitPage:
    return st.Page(APP_ROOT / "pages" / f"{name}.py", title=PAGES[name], default=name == "attack")


def show() -> None:
    st.set_page_config(page_icon=str(WEB / "icon.svg"), layout="wide")
    current = st.navigation([page(name) for name in PAGES], position="top")
    st.set_page_config(page_title=f"{current.title} · DAWA Lab")
    st.logo(str(WEB / "logo.svg"), size="large")
    st.html(f"<style>{''.join(map(web_file, STYLE_SHEETS))}</style>")
    if st.session_state.get("page") != current.title:
        st.session_state.page = current.title
        tasks.drop()
    view.follow_url()
    backstage = st.container(key="backstage")
    with backstage:
        mount("history", "history", None)
        mount("door", "door", None)
    try:
        current.run()
    except DawaError as error:
        components.error(str(error))
    with backstage:  # Drawn last, so that it is stale for just as long as the page is at work.
        part("loading")


def show_error(error: Exception) -> bool:
    """For errors in callbacks and fragments, and for bugs. A page never shows a traceback."""
    components.error(str(error) if isinstance(error, DawaError) else UNEXPECTED)
    return True
