"""The controls that pages share."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import urlencode

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dawa_core.attacks.registry import ATTACKS
from dawa_core.core.threat import DEFAULT_EPS, NORM_SYMBOLS, Threat
from dawa_core.models.disguises import DISGUISES
from dawa_core.support.devices import choose_device, describe_device
from dawa_core.support.errors import DawaError
from dawa_core.ui import catalogue, view
from dawa_core.ui.components import note, part
from dawa_core.views.subjects import DefenseRef


def heading(question: str, for_newcomers: bool = False) -> None:
    """`for_newcomers` adds a link to the lesson."""
    lesson = f"lesson?{urlencode(view.choices())}" if for_newcomers else ""
    part("heading", question, describe_device(choose_device()), lesson)


def row() -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="bottom", gap="small")


def defense(default: str | None = None, along: Mapping[str, str] | None = None) -> DefenseRef:
    offered = catalogue.defenses()
    names = {name: name for name in offered}
    name = view.select("Defense", "defense", names, default, "defense", along=along, width=250)
    return offered[name]


def disguise(ref: DefenseRef, default: str = "none") -> DefenseRef:
    titles = {"none": "None"} | {name: each.title for name, each in DISGUISES.items()}
    why = "A published trick that misleads the standard attacks."
    name = view.select("Disguise", "disguise", titles, default, "disguise", width=175, help=why)
    return replace(ref, disguise=name if name in DISGUISES else "")


def see_through(ref: DefenseRef) -> DefenseRef:
    """A switch, where there may be anything to see through, beside what the disguise does."""
    if ref.is_bundled and not ref.disguise:
        return ref
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        why = "Follow the gradient of the network inside, as the audit does."
        opened = view.toggle("See through", "opened", help=why)
        explain_disguise(ref)
    return replace(ref, opened=opened)


def explain_disguise(ref: DefenseRef) -> None:
    if chosen := DISGUISES.get(ref.disguise):
        note(f"{chosen.title}: {chosen.summary[0].lower()}{chosen.summary[1:]}")


def attack(label: str, name: str, attacks: list[str], default: str, width: int = 130) -> str:
    titles = {attack: ATTACKS[attack].title for attack in attacks}
    return view.select(label, name, titles, default, "attack", width=width)


def chosen_norm(norms: tuple[str, ...] = ("Linf", "L2")) -> str:
    norm = view.get("norm")
    return norm if norm in norms else "Linf"


def norm(norms: tuple[str, ...] = ("Linf", "L2")) -> str:
    return view.select("Norm", "norm", {name: NORM_SYMBOLS[name] for name in norms}, noun="norm")


def threat(norm: str = "Linf") -> Threat | DawaError:
    """The ε box. Its error is returned, so that the page can draw its other controls first."""
    name, usual = view.eps_name(norm), Threat(norm, DEFAULT_EPS[norm])
    typed = view.get(name) or usual.format(usual.eps)
    label = f"Budget ε, {NORM_SYMBOLS[norm]}"
    chosen: Threat | DawaError
    try:
        chosen = Threat.of(typed, norm)
        other_unit = f"{chosen.eps:.4f}" if "/" in typed else chosen.format(chosen.eps)
        if norm == "Linf":
            label += f" = {other_unit}"
    except DawaError as error:
        chosen = error
    view.text(label, name, typed, max_chars=24, width=160)
    return chosen


def valid(threat: Threat | DawaError) -> Threat:
    if isinstance(threat, DawaError):
        raise threat
    return threat


def seed() -> int:
    return view.number("Seed", "seed", 0, 0, 2**31 - 1, width=90)
