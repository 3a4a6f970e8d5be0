"""Audit: is this image safe on this defense?"""

import streamlit as st

from dawa_core.audit.opening.anatomy import Anatomy
from dawa_core.core.threat import Threat
from dawa_core.data.images import encode_png
from dawa_core.ui import controls, data_set_audit, samples, tasks, view
from dawa_core.ui.components import panel, show
from dawa_core.ui.recorded import show_record
from dawa_core.views.audit import conditions, inside
from dawa_core.views.audit.inflation import inflation, inflation_panel
from dawa_core.views.audit.report import audit_files, audit_values
from dawa_core.views.audit.study import audit_sample, command_options
from dawa_core.views.style import Panel
from dawa_core.views.subjects import telling_samples

LEVELS = {"standard": "Standard", "thorough": "Thorough"}
QUESTIONS = {
    "image": "Is this image safe on this defense?",
    "data": "How robust is this model, and can I trust that figure?",
}
DOWNLOADS = {
    "adversarial.png": "Adversarial PNG",
    "audit.json": "JSON",
    "report.html": "HTML report",
}

on_data = view.get("subject") == "data"
controls.heading(QUESTIONS["data" if on_data else "image"])

with controls.row():
    view.switch("Audit of", "subject", {"image": "One image", "data": "A data set"})
    defense = controls.defense()
    subject = controls.disguise(defense)
    threat = controls.threat(controls.chosen_norm())
    level = view.select("Level", "level", LEVELS, noun="level", width=135)
    seed = controls.seed()
    with st.popover("More", icon=":material/tune:"):
        controls.norm()
    if not on_data:
        samples.upload_button(defense)

if on_data:
    data_set_audit.show(subject, threat, level, seed)
    st.stop()

sample = samples.chosen(defense, default=telling_samples(defense)[0])
with st.container():
    samples.strip(defense, sample, seed=seed)
    show_record("audit", subject, sample, controls.valid(threat), level=level, seed=seed)
    controls.explain_disguise(subject)


def show_the_lesson(threat: Threat, anatomy: Anatomy | None) -> None:
    panels: dict[str, Panel] = {}
    if anatomy and (subject.disguise or not subject.is_bundled):
        profiles = tasks.follow("inside", inside.look_inside, subject, sample, threat, seed)
        panels |= inside.profile_panels(profiles) if profiles else {}
    if anatomy and anatomy.voters + anatomy.gates > 1:
        follow = conditions.follow_the_conditions
        run = tasks.follow("conditions", follow, subject, sample, threat, seed)
        panels |= {"conditions": conditions.conditions_panel(run)} if run else {}
    if subject.disguise:
        found = tasks.follow("inflation", inflation, subject, threat, seed, patience=0)
        panels |= {"inflation": inflation_panel(found)} if found else {}
    across = 2 if len(panels) == 4 else len(panels)  # Four in a row would be too narrow.
    rows = range(len(panels) // across) if panels else []
    columns = [column for _ in rows for column in st.columns(across, border=True)]
    for column, (name, shown) in zip(columns, panels.items(), strict=True):
        with column:
            panel(shown, name)


def offer(title: str, name: str, content: bytes | None) -> None:
    st.download_button(
        title,
        content or b"",
        name,
        key=f"download-{title}",
        icon=":material/download:",
        on_click="ignore",
        disabled=content is None,
    )


audit = tasks.follow("audit", audit_sample, subject, sample, controls.valid(threat), seed, level)
if audit:
    with st.container():
        show("audit.html", **audit_values(audit))
        show_the_lesson(controls.valid(threat), audit.report.anatomy)
        files = audit_files(audit, sample.name, command_options(subject, sample, seed))
        with st.container(horizontal=True):
            for name, title in DOWNLOADS.items():
                offer(title, name, files.get(name))
            # The report's command names it, and a gallery's or a run's image is in no file.
            if sample.name.lower().endswith(".png"):
                offer("Original PNG", sample.name, encode_png(sample.image))
