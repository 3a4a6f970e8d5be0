"""The Audit page on a data set. Its audit is a run in the background, like the Benchmark page's."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import streamlit as st

from dawa_core.bench.comparison import check_same_images
from dawa_core.bench.plan import PlannedDefense
from dawa_core.core.threat import Threat
from dawa_core.data.datasets import Dataset, load_dataset
from dawa_core.support.errors import DawaError
from dawa_core.support.text import markdown_text
from dawa_core.ui import catalogue, controls, run_controls, runs, samples, view
from dawa_core.ui.components import clickable, note
from dawa_core.ui.guard import is_shared
from dawa_core.ui.page_run import PageRun
from dawa_core.ui.run_settings import RunSettings, shared_overrides
from dawa_core.views.audit.data_set import report
from dawa_core.views.audit.data_set.figures import curve_figure
from dawa_core.views.audit.data_set.record import read_record
from dawa_core.views.audit.data_set.words import Record
from dawa_core.views.benchmark.words import made_by_another_release
from dawa_core.views.subjects import DefenseRef
from dawa_core.views.templating import render

_DOWNLOADS = {report.PAGE: "HTML report", report.JSON: "JSON"}


@dataclass(frozen=True)
class _Request:
    defenses: dict[str, DefenseRef]
    """Under the names of this visitor's list."""
    data: str
    limit: int
    threat: Threat
    level: str
    seed: int

    @property
    def settings(self) -> RunSettings:
        refs = list(self.defenses.values())
        return RunSettings(
            defenses=[ref.source for ref in refs],
            data=self.data,
            attacks=["audit"],
            eps=[self.threat.eps],
            limit=self.limit,
            seed=self.seed,
            norm=self.threat.norm,
            overrides=shared_overrides(refs),
            disguise=refs[0].disguise or None,
            level=self.level,
            full=True,
        )

    @property
    def sources(self) -> list[tuple[str, str]]:
        """For the report's command."""
        named = [option for ref in self.defenses.values() for option in ref.options.items()]
        return [*dict.fromkeys(named), ("data", Path(self.data).name)]

    def images(self) -> list[Dataset]:
        return [_images(ref, self.data, self.limit) for ref in self.defenses.values()]

    def find_run(self) -> PageRun | None:
        wanted = self.settings
        alike = (run for run in runs.own_runs().values() if run.settings == wanted)
        return next(filter(self._is_current, alike), None)

    def _is_current(self, run: PageRun) -> bool:
        """A model or a data set from the command line may have changed since the run."""
        if not run.folder.exists:
            return True
        stored = run.folder.plan().defenses
        now = [_planned(ref, self.data, self.limit) for ref in self.defenses.values()]
        if not run.is_from_an_earlier_server:  # Use here may have left traces in the model.
            now = [replace(each, fingerprint=None) for each in now]
        return all(
            then.images_hash == each.images_hash and not then.change_in(each)
            for then, each in zip(stored, now, strict=True)
        )


@lru_cache(maxsize=4)
def _planned(ref: DefenseRef, source: str, limit: int) -> PlannedDefense:
    return PlannedDefense.of(ref.name, ref.open(), _images(ref, source, limit))


@lru_cache(maxsize=4)
def _images(ref: DefenseRef, source: str, limit: int) -> Dataset:
    return load_dataset(source, class_names=ref.open().class_names, shape=ref.shape, limit=limit)


def show(defense: DefenseRef, threat: Threat | DawaError, level: str, seed: int) -> None:
    bar = controls.row()
    with bar:
        data, limit, defenses = _choose_data(), _choose_limit(), _choose_rival(defense)
    request = _Request(defenses, data, limit, controls.valid(threat), level, seed)
    run = request.find_run()
    outdated = run and run.folder.is_complete and made_by_another_release(run.folder.plan())
    with st.container(key="status-start"):  # Always one element, so the audit keeps its place.
        controls.explain_disguise(defense)
        if outdated:
            st.info(markdown_text(f"{outdated} Press Audit again for new ones."))
        if outdated or not run:
            may_start = run_controls.may_start(list(defenses.values()), data)
            label = "Audit again" if outdated else "Start the audit"
            if bar.button(label, type="primary", disabled=not may_start):
                _start(request)
    if not run:
        note(
            "You get the robust accuracy, the evidence for it, accuracy at every ε, and a report "
            "to download. The audit goes on in the background, even if you close this tab."
        )
        return
    run_controls.status(run)
    if not run.folder.exists:
        return
    if record := read_record(run.folder, report.command_for(run.folder.plan(), request.sources)):
        _show_record(record, request)


def _choose_data() -> str:
    offered = catalogue.datasets()
    if added := st.session_state.pop("added_data", None):
        view.update(data=next((name for name, src in offered.items() if src == added), None))
    if not is_shared():
        offered |= run_controls.DOWNLOADS
    names = {name: name for name in offered}
    name = view.select("Data set", "data", names, noun="data set", width=250)
    with st.popover("Your data set", icon=":material/upload:"):
        run_controls.data_uploader("audit-data")
    return offered[name]


def _choose_limit() -> int:
    most = runs.SHARED_MAX_IMAGES if is_shared() else 10**6
    return view.number("Images, at most", "limit", 100, 1, most, step=50, width=150)


def _choose_rival(defense: DefenseRef) -> dict[str, DefenseRef]:
    """Both wear the same disguise, as on the command line."""
    offered = {
        name: replace(ref, disguise=defense.disguise) for name, ref in catalogue.defenses().items()
    }
    own = {name: ref for name, ref in offered.items() if ref == defense}
    others = {"": "No other defense"} | {name: name for name in offered if name not in own}
    rival = view.select("Compare with", "rival", others, width=250)
    if (wanted := view.get("rival")) and wanted not in offered:
        view.say_missing("defense", "rival", "no comparison")
    return own | ({rival: offered[rival]} if rival else {})


def _start(request: _Request) -> None:
    with st.spinner("Reading the images…"):
        images = request.images()
    if len(images) > 1:
        check_same_images(*images)
    runs.start(request.settings)
    st.rerun()


def _show_record(record: Record, request: _Request) -> None:
    images = request.images()
    with st.container(horizontal=True):
        for name, title in _DOWNLOADS.items():
            st.download_button(
                title,
                partial(lambda file: report.report_files(record, images)[file], name),
                name,
                key=f"download-{name}",
                icon=":material/download:",
                on_click="ignore",
                disabled=not record["finished"],
            )
    html = render("data_set_audit.html", linked=True, **report.report_values(record, images))
    saved = {"curve": curve_figure(record)} if record["curve"] else {}
    clickable("data-set-audit", html, lambda pick: st.session_state.update(followed=pick), **saved)
    if followed := st.session_state.pop("followed", None):
        _open_image(request, *map(int, followed.split(":")))


def _open_image(request: _Request, which: int, row: int) -> None:
    (name, ref), data = list(request.defenses.items())[which], request.images()[which]
    samples.open_labelled(ref.bare, row, data.images(slice(row, row + 1))[0], int(data.labels[row]))
    # Last and at once, so that the browser's Back returns to this audit.
    rival = next((other for other in request.defenses if other != name), None)
    view.update(subject=None, defense=name, rival=rival, sample=view.get("sample"))
    st.rerun()
