"""Sink: why does AutoAttack land in the dummy class?"""

import streamlit as st

from dawa_core.attacks.registry import ATTACKS, uses_the_loop
from dawa_core.core.layout import State
from dawa_core.ui import controls, samples, tasks, view
from dawa_core.ui.components import banner, note, panel, part, plot, show
from dawa_core.ui.recorded import show_record
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.sink import figures
from dawa_core.views.sink.opening import opening_sample
from dawa_core.views.sink.study import (
    Attempt,
    Duel,
    SideBySide,
    compare,
    gallery_outcomes,
    hand_over,
)
from dawa_core.views.sink.words import (
    RANDOMIZED,
    account,
    folding,
    hand_over_story,
    question,
    stage_boxes,
    story,
)

CHOICES = ["autoattack", "autoattack-folded", *filter(uses_the_loop, ATTACKS)]
OTHER_AUTOATTACK = {"autoattack": "autoattack-folded", "autoattack-folded": "autoattack"}
VERSIONS = {"standard": "standard", "plus": "plus", "rand": "rand, for randomized models"}

heading = st.container()
with controls.row():
    defense = controls.defense()
    left = controls.attack("Left attack", "left", CHOICES, "autoattack", width=185)
    right = controls.attack("Right attack", "right", CHOICES, "dawa", width=185)
    threat = controls.threat(controls.chosen_norm())
    seed = controls.seed()
    with st.popover("More", icon=":material/tune:"):
        version = view.select("AutoAttack's version", "version", VERSIONS, noun="version")
        controls.norm()
    samples.upload_button(defense)

words = Vocabulary.of(defense.open())
with heading:
    controls.heading(question(words))
duel = Duel(defense, (left, right), controls.valid(threat), seed, version)
gallery, status = st.container(), st.container()
with status:
    opening: int | None = 0
    if not samples.is_chosen(defense):
        opening = tasks.follow("opening", opening_sample, defense, patience=3)
    sample = samples.chosen(defense, default=opening or 0)
    seen = None if opening is None else tasks.follow("sink", compare, duel, sample, patience=2.5)


def show_attempt(attempt: Attempt, series: int, seen: SideBySide) -> None:
    facts, stages = account(attempt, seen), stage_boxes(attempt)
    show("attempt.html", attempt=attempt, series=series, facts=facts, stages=stages)
    scale = figures.logit_range([*seen.attempts, attempt])
    plot(figures.logit_trace(attempt, scale, words), f"side-{series}")


def offer_folding() -> None:
    side = "right" if right in OTHER_AUTOATTACK and left not in OTHER_AUTOATTACK else "left"
    other = OTHER_AUTOATTACK.get(right if side == "right" else left, "autoattack-folded")
    with st.container(horizontal=True, vertical_alignment="center"):
        label = f"Switch to {ATTACKS[other].title}"
        st.button(label, icon=":material/swap_horiz:", on_click=view.update, kwargs={side: other})
        note(folding(words))


if seen:
    banner(story(seen))
    *sides, plane = st.columns(3, border=True)
    for series, (column, attempt) in enumerate(zip(sides, seen.attempts, strict=True)):
        with column:
            show_attempt(attempt, series, seen)
    part("symbols", words)
    if seen.randomized:
        note(f"{RANDOMIZED} AutoAttack has a version for such models, under More.")
    if words.layout.has_sink:
        offer_folding()

    handed = None
    if seen.stuck and view.toggle(
        f"Hand over to DAWA: go on from where {seen.stuck.name} stopped", "handover"
    ):
        handed = tasks.follow("hand-over", hand_over, duel, sample, seen.stuck)
    if handed:
        banner(hand_over_story(handed.attempt, seen))
    with plane:
        panel(figures.margin_plane(seen, handed), "plane")
    *handed_column, map_column, alignment_column = st.columns(3 if handed else 2, border=True)
    if handed:
        with handed_column[0]:
            show_attempt(handed.attempt, figures.HAND_OVER_SERIES, seen)
    with map_column:
        panel(figures.decision_map(seen, handed), "map")
    with alignment_column:
        panel(figures.alignment(seen, handed), "alignment")
    for attempt in seen.attempts:
        for warning in attempt.result.warnings:
            note(warning)
        if log := "\n".join(attempt.result.log):
            st.expander(f"The log of {attempt.title}").code(log, language=None, wrap_lines=True)

# The whole gallery is worth the wait where AutoAttack soon stops. Elsewhere, only when asked for.
quick = defense.is_small and words.layout.has_sink
marks = None
if seen and view.toggle("Mark the whole gallery", "marks", default=quick):
    marks = tasks.follow("marks", gallery_outcomes, duel, patience=0)
else:
    tasks.drop("marks")
with gallery:
    samples.strip(defense, sample, marks, seed)
    lead = f"Under each image, {' and '.join(marks)}:" if marks else "Colours:"
    part("legend", lead, [*words.states, State.OUTSIDE])
    show_record("sink", defense, sample, duel.threat, left=left, version=version, seed=seed)
