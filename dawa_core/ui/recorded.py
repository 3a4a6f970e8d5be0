"""From an image of a benchmark cell to the page that runs its attack, and back to its record."""

import re
from dataclasses import replace
from functools import lru_cache

import streamlit as st
from torch import Tensor

from dawa_core.attacks.autoattack import AutoAttack
from dawa_core.attacks.dawa import DEFAULT_NU
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.rays import Rays
from dawa_core.attacks.registry import ATTACKS
from dawa_core.bench.plan import Plan, PlannedDefense
from dawa_core.bench.recorded import COLLECTIONS, recorded_folders, recorded_scores
from dawa_core.bench.scores import Score, read_scores
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.threat import Threat
from dawa_core.models.disguises import DISGUISES
from dawa_core.ui import catalogue, samples, shell, view
from dawa_core.ui.components import part
from dawa_core.ui.runs import own_runs
from dawa_core.views.audit.report import eps_argument
from dawa_core.views.benchmark.table import find_cell
from dawa_core.views.benchmark.words import recorded_outcome
from dawa_core.views.subjects import DefenseRef, Sample

# Each setting's name in the URL, with what the visitor calls it and the pages' default.
_SETTINGS = {
    "attack": ("attack", "dawa"),
    "left": ("attack", "autoattack"),
    "version": ("version", "standard"),
    "steps": ("iterations", 100),
    "c": ("c", DEFAULT_C),
    "nu": ("ν", DEFAULT_NU),
    "target": ("target", None),
    "queries": ("queries", 1000),
    "search": ("search", "hierarchical"),
    "level": ("level", "standard"),
    "seed": ("seed", 0),
    "disguise": ("disguise", ""),
    "opened": ("See through", False),
}
# A run keeps a disguise and --see-through in the defense's name, and nowhere else.
_PLANNED_NAME = re.compile(
    rf"(?P<bare>.*?)( behind (?P<disguise>{'|'.join(DISGUISES)}))?( \(\d+\))?(?P<opened>, opened)?",
    re.DOTALL,
)


def scores_of(source: str) -> list[Score]:
    """Of one of the visitor's runs, or of a recorded collection. Nothing if it is neither."""
    if run := own_runs().get(source):
        return read_scores([run.folder]) if run.folder.exists else []
    return recorded_scores(source) if source in COLLECTIONS else []


def _source() -> str:
    return view.get("run") or next(iter(COLLECTIONS))


def _plan_of(score: Score) -> Plan:
    run = own_runs().get(_source())
    folders = [run.folder] if run else recorded_folders(_source())
    return next(plan for folder in folders if score.cell in (plan := folder.plan()).cells)


@lru_cache(maxsize=32)
def weights_of(ref: DefenseRef) -> str:
    return ref.open().weight_hash


def _as_planned(ref: DefenseRef, planned: PlannedDefense) -> DefenseRef | None:
    """This defense as the run had it, if it is the run's. Two uploads may share a name."""
    name = _PLANNED_NAME.fullmatch(planned.name)
    if not name or (ref.is_bundled and ref.source != name["bare"]):
        return None
    dressed = replace(ref, disguise=name["disguise"] or "", opened=bool(name["opened"]))
    return dressed if weights_of(dressed) == planned.weight_hash else None


def find_defense(planned: PlannedDefense) -> tuple[str, DefenseRef] | None:
    """A run's defense in this visitor's list: its name there, and itself as the run had it."""
    for name, ref in catalogue.defenses().items():
        if dressed := _as_planned(ref, planned):
            return name, dressed
    return None


def page_for(score: Score) -> str:
    """The one that can run this cell's attack."""
    attack = ATTACKS.get(score.cell.attack)
    if isinstance(attack, AutoAttack):
        return "sink"
    if isinstance(attack, Rays):
        return "hard_label"
    return "attack" if isinstance(attack, GradientAttack) else "audit"


def _settings_of(score: Score, ref: DefenseRef, image: Tensor) -> dict[str, object]:
    """All that makes its page repeat the cell's attack, but for the threat."""
    cell, page = score.cell, page_for(score)
    settings: dict[str, object] = {"seed": score.seed, "disguise": ref.disguise}
    if ref.opened or page == "attack":
        settings["opened"] = ref.opened
    if page == "sink":
        is_randomized = ref.open().is_randomized(image[None])
        settings |= {"left": cell.attack, "version": "rand" if is_randomized else "standard"}
    elif page == "hard_label":
        settings |= {"queries": _plan_of(score).queries, "search": "hierarchical"}
    elif page == "audit":
        settings["level"] = _plan_of(score).level
    else:
        settings |= {"attack": cell.attack, "steps": score.steps, "nu": DEFAULT_NU, "target": None}
        if cell.c is not None:
            settings["c"] = cell.c
    return settings


def open_image(score: Score, name: str, ref: DefenseRef, row: int, image: Tensor) -> None:
    """`name` and `ref` are those of `find_defense`."""
    threat = score.cell.threat
    if _source() not in {*own_runs(), *COLLECTIONS}:  # The cell is of what stands in for it.
        view.update(run=None)
    samples.open_labelled(ref.bare, row, image, score.planned.labels[row])
    # A default is no choice, and stays out of the URL.
    choices: dict[str, object] = dict.fromkeys(["right", "subject", "opened"])
    for setting, value in _settings_of(score, ref, image).items():
        choices[setting] = None if value == _SETTINGS[setting][1] else value
    is_usual = threat == Threat.of(None, threat.norm)
    choices[view.eps_name(threat.norm)] = None if is_usual else eps_argument(threat)
    choices["norm"] = None if threat.norm == "Linf" else threat.norm
    view.update(defense=name, recorded=row, **choices)
    st.switch_page(shell.page(page_for(score)), query_params=view.choices())


def show_record(
    page: str, ref: DefenseRef, sample: Sample, threat: Threat, **settings: object
) -> None:
    """How the run that the visitor came from left this image, while the page is about it.

    `settings` are those of the page's own run, under their names in the URL.
    """
    row = view.get("recorded") or ""
    if not row.isdecimal() or len(row) > 9:
        return
    same = [
        score
        for score in scores_of(_source())
        if score.cell.threat == threat
        and int(row) < len(score.planned.images)
        and sample.pixels.startswith(score.planned.images[int(row)])
        and sample.label == score.planned.labels[int(row)]
        and _as_planned(ref, score.planned)
    ]
    score = find_cell(same, view.get("cell"))
    if not score or not (theirs := _as_planned(ref, score.planned)):
        return
    changed = ["attack"]
    if page == page_for(score):
        settings |= {"disguise": ref.disguise, "opened": ref.opened}
        recorded = _settings_of(score, theirs, sample.image).items()
        changed = [_SETTINGS[name][0] for name, value in recorded if settings[name] != value]
    part("record", recorded_outcome(score, int(row), changed))
