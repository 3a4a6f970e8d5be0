"""The dashboard. Start it with `streamlit run app.py` or `dawa app`."""

import streamlit as st

from dawa_core.ui import serving, shell


def main() -> None:
    shell.show()


app = st.App(
    main,
    routes=serving.ROUTES,
    middleware=serving.MIDDLEWARE,
    lifespan=serving.lifespan,
    on_script_error=shell.show_error,
)
