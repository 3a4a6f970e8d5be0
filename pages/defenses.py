"""Defenses: the model cards, and loading your own checkpoint."""

import streamlit as st

from dawa_core.bench.recorded import measured
from dawa_core.models.bundled import BUNDLED, DEFAULT, bundled_path
from dawa_core.models.storage import read_card
from dawa_core.ui import catalogue, checkpoints, controls, own_files, view
from dawa_core.ui.components import clickable, note, part, show
from dawa_core.views.defenses.words import about, card_facts, caveat
from dawa_core.views.templating import render

controls.heading("Which defenses are here?")

chosen = view.get("defense") or DEFAULT
if chosen not in catalogue.defenses():
    view.say_missing("defense", "defense", DEFAULT)
name = chosen if chosen in BUNDLED else DEFAULT
overview, detail = st.columns([6, 5], gap="medium")

with overview:
    lines = {bundled: measured(bundled) for bundled in BUNDLED}
    table = render("defenses.html", lines=lines, chosen=chosen)
    clickable("defenses", table, lambda picked: view.update(defense=picked))
    note(
        "Accuracy in % on 1,000 random test images, at L∞ 8/255. Click a name to use it on "
        "every page."
    )

with detail:
    card = read_card(bundled_path(name))
    parameters = sum(
        weight.numel() for weight in catalogue.defenses()[name].open().module.parameters()
    )
    facts = card_facts(name, card, parameters)
    show(
        "card.html",
        name=name,
        card=card,
        facts=facts,
        about=about(card),
        caveat=caveat(name),
        line=lines[name],
    )

part(
    "section",
    "Audit your own model",
    "Drop an ONNX model, or a checkpoint of a CIFAR ResNet, a WideResNet or a torchvision or timm "
    "architecture, which is read from the weights. No code in the file is run.",
)
# The list is made first, so that a visitor who is over quota can still delete something.
form = st.container()
own_files.listing()
with form:
    checkpoints.upload_form()
