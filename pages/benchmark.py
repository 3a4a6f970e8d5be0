"""Benchmark: how robust is this defense really?"""

from functools import partial

import streamlit as st

from dawa_core.bench.recorded import COLLECTIONS
from dawa_core.bench.scores import lines_of
from dawa_core.bench.tables import EXPORTS
from dawa_core.models.bundled import DEFAULT
from dawa_core.support.text import markdown_text
from dawa_core.ui import controls, run_controls, view
from dawa_core.ui.cell_images import show_cell
from dawa_core.ui.components import banner, clickable, note, panel, part
from dawa_core.ui.recorded import scores_of
from dawa_core.ui.runs import own_runs
from dawa_core.views.audit.report import eps_argument
from dawa_core.views.benchmark.figures import panels
from dawa_core.views.benchmark.table import find_cell, table_rows
from dawa_core.views.benchmark.words import (
    line_verdict,
    made_by_another_release,
    not_measured,
    table_notes,
)
from dawa_core.views.templating import render

controls.heading("How robust is this defense really?")

runs = own_runs()
bar = controls.row()
with bar:
    sources = {name: f"Recorded: {title}" for name, title in COLLECTIONS.items()}
    sources |= {name: run.title for name, run in runs.items()}
    source = view.select("Results", "run", sources, noun="run", width=320)
    run_controls.new_run_button(view.get("defense") or DEFAULT)
run_controls.run_list(runs)

if run := runs.get(source):
    run_controls.status(run)
scores = scores_of(source)
if not scores:
    st.stop()
if run and (outdated := made_by_another_release(run.folder.plan())):
    st.info(markdown_text(f"{outdated} New run measures them anew."))

every_line = lines_of(scores)
budgets = {eps_argument(t): t for t in sorted({s.cell.threat for s in scores}, key=lambda t: t.eps)}
with bar:
    names = {score.cell.defense: score.cell.defense for score in scores}
    covering = (x.defense for x in every_line if eps_argument(x.threat) == view.get("eps"))
    defense = view.select("Defense", "defense", names, next(covering, None), width=250)
    at = {
        text: str(t)
        for text, t in budgets.items()
        if any((x.defense, x.threat) == (defense, t) for x in every_line)
    }
    threat = budgets[
        view.select("Budget", "eps", at, "8/255" if "8/255" in at else None, width=215)
    ]
lines = [line for line in every_line if line.threat == threat]
line = next(line for line in lines if line.defense == defense)
with bar, st.popover("Export", icon=":material/download:"):
    for name, export in EXPORTS.items():
        st.download_button(name, partial(export, every_line), name, on_click="ignore")

norm = controls.chosen_norm()
wanted = view.get("defense") or defense, view.get(view.eps_name(norm)) or ""
if missing := not_measured(line, *wanted, norm):
    note(missing)
banner(line_verdict(line))


def choose_cell(value: str) -> None:
    row, _, name = value.partition(":")
    view.update(defense=lines[int(row)].defense, cell=name, page=None, recorded=None)


rows = table_rows(lines)
table = render("results.html", rows=rows, chosen=(defense, view.get("cell")))
clickable("results", table, choose_cell)
note(table_notes(lines, rows))
if cell := find_cell(line.scores, view.get("cell")):
    with st.container(border=True, key="opened-cell"):
        part("title", f"{cell.cell.defense} under {cell.title}", "")
        for remark in cell.notes:
            note(remark)
        show_cell(cell)

shown = list(panels(line, every_line).items())
columns = [column for _ in shown[::2] for column in st.columns(2)]
for column, (name, figure) in zip(columns, shown, strict=False):
    with column, st.container(border=True):
        panel(figure, name)
