"""Attack: what does DAWA do, step by step?"""

import streamlit as st

from dawa_core.attacks.dawa import DEFAULT_NU
from dawa_core.attacks.registry import ATTACKS, uses_the_loop
from dawa_core.core.goal import DEFAULT_C
from dawa_core.support.errors import DawaError
from dawa_core.ui import controls, samples, view
from dawa_core.ui.components import banner, note
from dawa_core.ui.player import show_player
from dawa_core.ui.recorded import show_record
from dawa_core.views.attack.frames import MAX_STEPS, Scene
from dawa_core.views.attack.words import QUESTION, how_to_read
from dawa_core.views.sentence import Sentence, Vocabulary
from dawa_core.views.subjects import telling_samples

controls.heading(QUESTION, for_newcomers=True)

with controls.row():
    defense = controls.defense()
    disguised = controls.disguise(defense)
    attack = controls.attack("Attack", "attack", list(filter(uses_the_loop, ATTACKS)), "dawa")
    threat = controls.threat(controls.chosen_norm())
    steps = view.number("Iterations", "steps", 100, 0, MAX_STEPS, step=10, width=130)
    seed = controls.seed()
    sample = samples.chosen(defense, default=telling_samples(defense)[0])
    names = defense.open().class_names
    with st.popover("More", icon=":material/tune:"):
        c = view.number("c, how sharply α switches", "c", DEFAULT_C, 0.0, 1000.0, step=0.5)
        nu = view.number("ν, the new step against momentum", "nu", DEFAULT_NU, 0.0, 1.0, step=0.05)
        wrong_classes = {str(k): name for k, name in enumerate(names) if k != sample.label}
        target = view.select(
            "Target class, for DAWA",
            "target",
            {"": "None"} | wrong_classes,
            disabled=attack != "dawa",
        )
        controls.norm()
    samples.upload_button(defense)

# One container, so that the player keeps its place on the page whatever notes come and go.
above_player = st.container()
with above_player:
    samples.strip(defense, sample, seed=seed)
    if attack == "dawa" and view.get("target") == str(sample.label):
        note(f"The target, “{names[sample.label]}”, is this image's true class, so none is used.")
    subject = controls.see_through(disguised)

target_class = int(target) if target and attack == "dawa" else None
scene = Scene(subject, sample, attack, controls.valid(threat), steps, seed, c, nu, target_class)
with above_player:
    settings = {"attack": attack, "steps": steps, "seed": seed, "c": c, "nu": nu}
    show_record("attack", subject, sample, scene.threat, target=target_class, **settings)
try:
    show_player(scene)
except DawaError:
    if subject.opened or not subject.disguise:
        raise
    banner(Sentence(None, "The attack cannot start.", "It has no gradient. Switch on See through."))

st.expander("How to read this").markdown(how_to_read(Vocabulary.of(disguised.open())))
