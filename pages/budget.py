"""Budget: did the attack stay within ε?"""

import streamlit as st

from dawa_core.ui import controls, own_pairs, samples, tasks, view
from dawa_core.ui.components import banner, panel, show
from dawa_core.views.budget import figures
from dawa_core.views.budget.study import demonstrate
from dawa_core.views.budget.words import drift_verdict
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.subjects import gallery_samples, telling_samples

controls.heading("Did the attack stay within ε?")

with controls.row():
    defense = controls.defense()
    chosen_threat = controls.threat()
    rounds = view.number("Rounds", "rounds", 20, 1, 40, width=125)
    seed = controls.seed()
    samples.upload_button(defense)

sample = samples.chosen(defense, default=telling_samples(defense)[0])
with st.container():
    samples.strip(defense, sample, seed=seed)

demonstration, checking = st.tabs(["Demonstration of a faulty attack", "Check your own images"])

# Before anything that can fail: an uploader that is not drawn forgets its files.
with checking:
    form = own_pairs.ask()

threat = controls.valid(chosen_threat)

with demonstration:
    # A large model attacks only the chosen image.
    batch = tuple(dict.fromkeys([*gallery_samples(defense) * defense.is_small, sample]))
    if shown := tasks.follow("drift", demonstrate, defense, batch, threat, rounds, seed):
        place = batch.index(sample)
        banner(drift_verdict(shown, threat))
        plots = figures.panels(shown, place, threat).items()
        for column, (name, plot) in zip(st.columns(2, border=True), plots, strict=True):
            with column:
                panel(plot, name)
        words = Vocabulary.of(defense.open())
        show("restarts.html", shown=shown, batch=batch, place=place, words=words, threat=threat)

with checking:
    own_pairs.answer(form, defense, threat)
