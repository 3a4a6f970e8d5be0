"""Hard label: is the robustness real without gradients?"""

import streamlit as st

from dawa_core.ui import controls, samples, tasks, view
from dawa_core.ui.components import banner, panel, part
from dawa_core.ui.recorded import show_record
from dawa_core.views.hard_label import figures
from dawa_core.views.hard_label.study import Probe, contest, descend
from dawa_core.views.hard_label.words import SIGN_PATTERN, contest_verdict
from dawa_core.views.subjects import telling_samples

EXAMPLE = {"defense": "cifar10/undefended", "disguise": "rounding"}
MAX_QUERIES = 40_000
SEARCHES = {"hierarchical": "Hierarchical", "naive": "Naive"}

controls.heading("Is the robustness real without gradients?")

with controls.row():
    # The example's disguise is no choice, and is not in the URL, until another defense gets it.
    on_example = not view.get("defense") and not view.get("disguise")
    worn = {"disguise": EXAMPLE["disguise"]} if on_example else {}
    defense = controls.defense(EXAMPLE["defense"], along=worn)
    subject = controls.disguise(defense, worn.get("disguise", "none"))
    threat = controls.threat()
    queries = view.number("Queries", "queries", 1000, 1, MAX_QUERIES, step=500, width=140)
    search_kind = view.select("Search", "search", SEARCHES, noun="search", width=145)
    seed = controls.seed()
    samples.upload_button(defense)
    if {"defense": subject.name, "disguise": subject.disguise} != EXAMPLE:
        st.button("Show a falsely robust model", on_click=view.update, kwargs=EXAMPLE)

sample = samples.chosen(defense, default=telling_samples(defense)[0])
with st.container():
    samples.strip(defense, sample, seed=seed)
    settings = {"queries": queries, "search": search_kind, "seed": seed}
    show_record("hard_label", subject, sample, controls.valid(threat), **settings)
    controls.explain_disguise(subject)
probe = Probe(subject, controls.valid(threat), queries, search_kind == "naive", seed)

whole_gallery = st.container()
tasks.start("contest", contest, probe)
descent = tasks.follow("descent", descend, probe, sample)

with whole_gallery:
    if outcome := tasks.follow("contest", contest, probe, patience=0):
        banner(contest_verdict(outcome, probe))

search, *gallery = st.columns([5, 3, 4], border=True)
if descent:
    with search:
        panel(figures.descent_panel(descent, probe), "radius")
if outcome:
    for column, (name, shown) in zip(
        gallery, figures.contest_panels(outcome, probe).items(), strict=True
    ):
        with column:
            panel(shown, name)

if descent and descent.snapshots and descent.radii[-1]:
    part("section", *SIGN_PATTERN)
    steps = [step for step, _ in descent.snapshots]
    part("pictures", [(signs, f"query {step.iteration:,}") for step, signs in descent.snapshots])
    part("pictures", [(step.image, probe.threat.format(step.linf), step.state) for step in steps])
