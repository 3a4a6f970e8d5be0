"""The Audit page's lesson on disguises: each attack's figure, with the disguise and without."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.attacks.run import run_attack
from dawa_core.core.threat import Threat
from dawa_core.support.errors import DawaError, DawaWarning
from dawa_core.views import style
from dawa_core.views.style import Panel
from dawa_core.views.subjects import DefenseRef, gallery_samples, stacked

_STAGES = {"apgd-ce": "stage 1", "apgd-t": "stages 1–2"}


@dataclass(frozen=True)
class Figures:
    left: dict[str, float | None]
    """Robust accuracy, by the attack's label. None where it cannot start."""
    is_bound: bool
    """The audit's figure is only a black-box bound."""


@dataclass(frozen=True)
class Inflation:
    plain: Figures
    disguised: Figures
    images: int
    has_sink: bool


def inflation(
    ref: DefenseRef, threat: Threat, seed: int, progress: Progress
) -> Iterator[Inflation]:
    has_sink = ref.open().layout.has_sink  # A disguise may add one, and both get the same rows.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DawaWarning)  # A disguise is there to cause them.
        plain = _figures(ref.bare, threat, seed, has_sink, part_of(progress, 0, 2))
        disguised = _figures(ref, threat, seed, has_sink, part_of(progress, 1, 2))
    yield Inflation(plain, disguised, len(gallery_samples(ref.bare)), has_sink)


def _figures(
    ref: DefenseRef, threat: Threat, seed: int, folded: bool, progress: Progress
) -> Figures:
    defense, (images, labels) = ref.open(), stacked(gallery_samples(ref.bare))
    versions = {"autoattack": "AutoAttack"}
    if folded:
        versions["autoattack-folded"] = "Folded"

    def attack(name: str, turn: int, **options: Any) -> AttackResult:
        options |= {"seed": seed, "norm": threat.norm}
        watch = part_of(progress, turn, len(versions) + 1)
        return run_attack(defense, images, labels, name, threat.eps, progress=watch, **options)

    audit, left = attack("audit", 0), dict[str, float | None]()
    for turn, (name, title) in enumerate(versions.items(), 1):
        try:
            after = attack(name, turn, version="custom", stages=list(_STAGES)).stage_accuracy
        except DawaError:  # The audit has run, so only the gradient can be missing.
            left |= {f"{title}, {label}": None for label in _STAGES.values()}
        else:
            # With no image to attack, no stage runs.
            for stage, label in _STAGES.items():
                left[f"{title}, {label}"] = after.get(stage, audit.clean_accuracy)
    return Figures(left | {"Audit": audit.robust_accuracy}, audit.black_box_bound)


def inflation_panel(found: Inflation) -> Panel:
    said = [f"Robust accuracy on {found.images} images. Two of AutoAttack's four stages run here."]
    if found.has_sink:
        said.append("Folded is AutoAttack on logits in which the sink no longer looks like a win.")
    if None in found.disguised.left.values():
        said.append("With no gradient, those stages cannot start.")
    if found.plain.is_bound or found.disguised.is_bound:
        said.append("≤ marks a black-box bound, which may be loose.")
    figure = style.new_figure(
        [
            _bars("As it is", found.plain, style.GREY),
            _bars("Disguised", found.disguised, style.SERIES[0]),
        ],
        height=260,
        margin={"r": 68},  # For the longest bar's label.
        annotations=[
            style.label(0, row + 0.2, "cannot start", style.SERIES[0], xanchor="left")
            for row, share in enumerate(found.disguised.left.values())
            if share is None
        ],
        xaxis={"range": [0, 100], "visible": False, "title": {"text": "robust accuracy, in %"}},
        yaxis={"autorange": "reversed", "ticksuffix": " "},
    )
    return Panel("The gallery: whose figure rises?", " ".join(said), figure)


def _bars(name: str, figures: Figures, colour: str) -> dict[str, Any]:
    shares = [None if share is None else 100 * share for share in figures.left.values()]
    texts = ["" if share is None else f"<b>{share:.0f}%</b>" for share in shares]
    if figures.is_bound:
        texts[-1] = f"<b>≤</b> {texts[-1]}"
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": shares,
        "y": list(figures.left),
        "marker": {"color": colour},
        "text": texts,
        "textposition": "outside",
        "cliponaxis": False,
        "constraintext": "none",
        "hoverinfo": "skip",
    }
