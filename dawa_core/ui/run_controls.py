"""The Benchmark page's controls: starting a run, following it, and finding it again."""

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from dawa_core.attacks.registry import ATTACKS
from dawa_core.core.threat import Threat
from dawa_core.support.errors import DawaError
from dawa_core.support.text import markdown_text
from dawa_core.ui import catalogue, components, runs, shell, uploads, view, visitor
from dawa_core.ui.components import note
from dawa_core.ui.guard import is_shared
from dawa_core.ui.page_run import PageRun
from dawa_core.ui.run_settings import RunSettings, shared_overrides
from dawa_core.views.defenses.advice import away_from_the_form
from dawa_core.views.subjects import DefenseRef

DATA_FORMATS = ".npz, .pt, Parquet, a zip of class folders or a CIFAR batch"
_C_SWEEP = [0.1, 0.3, 1.0, 2.0, 10.0, 30.0, 100.0]
DOWNLOADS = {f"{name} (downloads once)": name for name in ("cifar10", "cifar100")}


def data_uploader(key: str) -> None:
    """A data set that then is on offer to this visitor."""

    def take(upload: UploadedFile) -> None:
        with st.spinner("Reading every image…"):
            st.session_state.added_data = catalogue.add_dataset(upload)

    uploads.intake(f"Add a data set: {DATA_FORMATS}", key, take)


def new_run_button(current: str) -> None:
    """The dialog stays until the visitor closes it, however often a run redraws the page."""
    if st.button("New run", icon=":material/play_arrow:"):
        st.session_state.planning_run = True
    if st.session_state.get("planning_run"):
        _new_run(current)


def _close_dialog() -> None:
    st.session_state.planning_run = False


@st.dialog("New run", width="medium", on_dismiss=_close_dialog)
def _new_run(current: str) -> None:
    defenses, datasets = catalogue.defenses(), catalogue.datasets()
    if not is_shared():
        datasets |= DOWNLOADS
    chosen = st.multiselect("Defenses", list(defenses), [current] if current in defenses else [])
    attacks = st.multiselect(
        "Attacks",
        list(ATTACKS),
        ["pgd", "dawa", "audit"],
        format_func=lambda name: ATTACKS[name].title,
    )
    budgets = st.multiselect(
        "Budgets ε, L∞",
        [f"{n}/255" for n in (1, 2, 4, 8, 12, 16)],
        ["8/255"],
        accept_new_options=True,
    )
    with st.container(horizontal=True):
        sources, added = list(datasets.values()), st.session_state.get("added_data")
        data = st.selectbox("Data set", datasets, sources.index(added) if added in sources else 0)
        most = runs.SHARED_MAX_IMAGES if is_shared() else None
        limit = st.number_input("Images, at most", 1, most, 100, step=50, width=150)
        seed = st.number_input("Seed", 0, 2**31 - 1, 0, width=90)
    sweep = _C_SWEEP if st.toggle("Sweep DAWA's c, for Figure 3") else []
    data_uploader("run-data")
    note(f"The run goes on in the background, even if you close this tab. {visitor.lifetime()}")
    refs = [defenses[name] for name in chosen]
    with st.container():
        is_possible = may_start(refs, datasets[data])
    if st.button("Start", type="primary", disabled=not is_possible):
        try:
            settings = RunSettings(
                defenses=[ref.source for ref in refs],
                data=datasets[data],
                attacks=attacks,
                eps=[Threat.of(budget).eps for budget in budgets],
                limit=limit,
                seed=seed,
                c=sweep,
                overrides=shared_overrides(refs),
            )
            run = runs.start(settings)
        except DawaError as error:
            components.error(str(error))
            return
        _close_dialog()
        _open(run)
        st.rerun()


def may_start(refs: list[DefenseRef], data: str) -> bool:
    """If not, the page says why, before anybody presses Start."""
    for ref in refs if data not in DOWNLOADS.values() else ():
        try:
            catalogue.check_fit(ref, data)
        except DawaError as error:
            components.error(f"{ref.name}: {error}")
            return False
    return _is_free("start")


def _is_free(place: str) -> bool:
    """Whether the visitor has no run going. If they have, the page offers to open or cancel it."""
    if going := runs.going_run():
        _wait_for(going, place)
    return going is None


@st.fragment(run_every=1)
def _wait_for(going: PageRun, place: str) -> None:
    if not going.is_running:
        st.rerun()
    st.info(markdown_text(f"One run goes at a time, and this one is still going: {going.title}"))
    with st.container(horizontal=True):
        if st.button("Open that run", key=f"open-going-{place}"):
            _close_dialog()
            _open(going)
            st.switch_page(shell.page("benchmark"), query_params=view.choices())
        st.button("Cancel that run", key=f"cancel-going-{place}", on_click=going.cancel)


def _open(run: PageRun) -> None:
    view.update(run=run.path.name, cell=None)


def _delete(run: PageRun) -> None:
    run.delete()
    if view.get("run") == run.path.name:
        view.update(run=None, cell=None)


def run_list(own: dict[str, PageRun]) -> None:
    if not own:
        return
    with st.expander(f"Your runs: {len(own)}"):
        for name, run in own.items():
            with st.container(horizontal=True, vertical_alignment="center", key=f"run-{name}"):
                st.markdown(
                    f"**{markdown_text(run.title)}**, {_state(run)}  \n"
                    f":small[{markdown_text(run.description)}]",
                    width="stretch",
                )
                st.button("Open", key=f"open-{name}", on_click=_open, args=(run,))
                st.download_button(
                    "Download", run.archive, f"{name}.zip", key=f"zip-{name}", on_click="ignore"
                )
                with st.popover("Delete", key=f"delete-{name}"):
                    st.button("Delete this run", key=f"sure-{name}", on_click=_delete, args=(run,))
        note(visitor.lifetime())


def _state(run: PageRun) -> str:
    if run.is_running:
        return "running"
    if run.folder.is_complete:
        return "finished"
    return "unfinished" if run.other_maker else f"stopped at {run.share_done():.0%}"


def status(run: PageRun) -> None:
    # Always one element, so that what follows keeps its place.
    with st.container(key="status-run"):
        if run.is_running:
            _watch(run, run.folder.stored_so_far)
        elif not run.folder.is_complete:
            _stopped(run)


def _stopped(run: PageRun) -> None:
    is_anew = run.must_start_anew
    outlook = f"It is {run.share_done():.0%} done."
    if is_anew:
        outlook = "It can only be computed anew. Its results stay until the new ones are whole."
    with st.container(horizontal=True, vertical_alignment="center"):
        st.warning(markdown_text(f"{_why_stopped(run)} {outlook}"))
        buttons = st.container(width="content")
    if not run.settings or run.lost_files:
        return
    if run.stop.is_refused and not run.folder.exists:
        buttons.button("Remove this run", on_click=_delete, args=(run,))
    elif buttons.button(
        "Run again" if is_anew else "Resume", type="primary", disabled=not _is_free("resume")
    ):
        try:
            runs.resume(run)
        except DawaError as error:
            components.error(str(error))
        else:
            st.rerun()


def _why_stopped(run: PageRun) -> str:
    if run.lost_files:
        return f"The run cannot go on without {' and '.join(run.lost_files)}, which was removed."
    if (maker := run.other_maker) and not run.stop.error:
        return f"The run was begun by {maker}."
    if run.stop.cancelled:
        return "The run was cancelled."
    return away_from_the_form(run.stop.error or "The run was cut off.")


@st.fragment(run_every=1)
def _watch(run: PageRun, drawn_with: int) -> None:
    if not run.is_running or run.folder.stored_so_far != drawn_with:
        st.rerun()
    with st.container(horizontal=True, vertical_alignment="center"):
        stopping, done = run.stop.cancelled, run.share_done()
        st.progress(done, "Stopping…" if stopping else f"Running: {done:.0%} done")
        st.button("Cancel", on_click=run.cancel, disabled=stopping)
