"""What a run is: which attacks meet which defenses on which images. Fixed before it starts."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dawa_core.attacks.base import Attack
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.registry import ATTACKS, make_attack
from dawa_core.audit.run import Audit
from dawa_core.backends.fingerprint import code_fingerprint, model_fingerprint
from dawa_core.core.defense import Defense
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.layout import Layout
from dawa_core.core.published import Published
from dawa_core.core.threat import Threat
from dawa_core.data.datasets import Dataset
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hashes, weight_hash
from dawa_core.support.random_streams import RandomStream
from dawa_core.support.release import build
from dawa_core.version import __version__

FOLDED_TWINS = {"autoattack-folded": "autoattack"}


def image_names(data: Dataset) -> list[str]:
    return [name[:16] for name in pixel_hashes(data.pixels)]


@dataclass(frozen=True)
class PlannedDefense:
    """A defense, and the images that it is attacked on."""

    name: str
    weight_hash: str
    first_logits: list[float]
    """Some outputs on the first image, for a change that neither hash can see."""
    class_names: list[str]
    outputs: str
    """Its output layout, as text."""
    data: str
    images: list[str]
    labels: list[int]
    aids: list[str | None] | None = None
    """The weight hashes of its surrogate and its smooth output. Version 1 did not record them."""
    fingerprint: str | None = None
    """Of its code and its settings. Versions 1 and 2 did not record it."""
    published: Published | None = None

    @classmethod
    def of(cls, name: str, defense: Defense, data: Dataset) -> "PlannedDefense":
        logits = defense.logits(data.images(slice(1)), RandomStream("entrant"))
        aids = defense.surrogate, defense.smooth
        return cls(
            name=name,
            weight_hash=defense.weight_hash,
            first_logits=logits[0, :10].nan_to_num(0, 0, 0).tolist(),
            class_names=defense.class_names,
            outputs=str(defense.layout),
            data=data.name,
            images=image_names(data),
            labels=data.labels.tolist(),
            aids=[None if aid is None else weight_hash(aid) for aid in aids],
            fingerprint=model_fingerprint(defense, data.pixels.shape[1:]),
            published=defense.published,
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.outputs)

    @property
    def hashes(self) -> tuple[str, str | None, str]:
        return self.weight_hash, self.fingerprint, self.images_hash

    @property
    def images_hash(self) -> str:
        """SHA-256 over a line for each image, in order: its pixel hash, a space and its label."""
        lines = (
            f"{image} {label}\n" for image, label in zip(self.images, self.labels, strict=True)
        )
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def find_in(self, data: Dataset) -> Dataset:
        """These very images, in this order, from any copy of the data set."""
        places = defaultdict(list)
        for place, key in enumerate(zip(image_names(data), data.labels.tolist(), strict=True)):
            places[key].append(place)
        keys = list(zip(self.images, self.labels, strict=True))
        if missing := sum(key not in places for key in keys):
            raise DawaError(
                f"{data.name} lacks {missing} of the run's {len(keys)} images, or labels them "
                f"otherwise. Give a copy of {self.data}."
            )
        return data.take(torch.tensor([places[key][0] for key in keys], device="cpu"))

    def change_in(self, other: "PlannedDefense") -> str | None:
        """In what the other is another model, in a few words."""
        if self.weight_hash != other.weight_hash:
            return "weights"
        if self.outputs != other.outputs:
            return "output layouts"
        mine, theirs = np.array(self.first_logits), np.array(other.first_logits)
        if mine.shape != theirs.shape or np.abs(mine - theirs).max() > 1e-3 * np.abs(mine).max():
            return "outputs from the same weights"
        if self.aids and other.aids and self.aids != other.aids:
            return "surrogates or smooth outputs"
        if self.fingerprint and other.fingerprint and self.fingerprint != other.fingerprint:
            return "code or settings in the model"
        return None


@dataclass(frozen=True)
class Cell:
    defense: str
    attack: str
    norm: str
    eps: float
    c: float | None = None

    @property
    def threat(self) -> Threat:
        return Threat(self.norm, self.eps)

    @property
    def has_usual_c(self) -> bool:
        return self.c in (None, DEFAULT_C)


@dataclass(frozen=True)
class Plan:
    defenses: list[PlannedDefense]
    cells: list[Cell]
    steps: int = 100
    queries: int = 10_000
    seed: int = 0
    chunk: int | None = None
    """The user's own chunk size, if there is one."""
    save_images: bool = False
    provenance: dict[str, Any] = field(default_factory=dict, compare=False)
    level: str = "standard"
    full: bool = False
    """Its audits also run a standard attack, and search for each image's smallest ε."""
    build: str | None = field(default_factory=build)
    """Of the program that made it. Versions 1 and 2 did not record it."""
    losses: dict[str, str] | None = None
    """The fingerprint of each gradient attack's loss, which a user may have written."""

    def __post_init__(self) -> None:
        if self.losses is None:
            attacks = {cell.attack: self.attack(cell) for cell in self.cells}
            losses = {
                name: code_fingerprint(attack.loss)
                for name, attack in attacks.items()
                if isinstance(attack, GradientAttack)
            }
            object.__setattr__(self, "losses", losses)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        defenses = []
        for defense in stored.pop("entrants"):
            del defense["dummy_classes"]
            if defense.get("published"):
                defense["published"] = Published(**defense["published"])
            defenses.append(PlannedDefense(**defense))
        return cls(defenses, [Cell(**cell) for cell in stored.pop("cells")], **stored)

    def as_json(self) -> dict[str, Any]:
        stored = asdict(replace(self, defenses=[]))
        del stored["defenses"]
        listed = [asdict(d) | {"dummy_classes": d.layout.has_dummies} for d in self.defenses]
        return {"entrants": listed, **stored}

    @property
    def maker(self) -> str:
        """In words, for a run that another program made."""
        release = self.provenance.get("versions", {}).get("dawa-lab", __version__)
        return f"{'another build of ' if release == __version__ else ''}DAWA Lab {release}"

    def attack(self, cell: Cell) -> Attack:
        shared = {"queries": self.queries, "level": self.level}
        options = {k: v for k, v in shared.items() if k in ATTACKS[cell.attack].options}
        attack = make_attack(
            cell.attack, cell.eps, cell.norm, self.seed, self.steps, c=cell.c, **options
        )
        return replace(attack, full=self.full) if isinstance(attack, Audit) else attack

    def planned(self, cell: Cell) -> PlannedDefense:
        return next(planned for planned in self.defenses if planned.name == cell.defense)

    def other_question(self, other: "Plan") -> str | None:
        """In what the other plan asks for something else, in a few words."""
        for what, name in [("defenses", "name"), ("data", "images"), ("labels", "labels")]:
            mine, theirs = ([getattr(e, name) for e in plan.defenses] for plan in (self, other))
            if mine != theirs:
                return what
        if self.cells != other.cells:
            return "attacks, ε or c"
        settings = ["steps", "queries", "seed", "save_images", "level", "full"]
        if self.build == other.build:  # Another release may have had another default.
            settings.append("chunk")
        changed = [name for name in settings if getattr(self, name) != getattr(other, name)]
        return f"settings ({', '.join(changed)})" if changed else None

    def other_model(self, other: "Plan") -> str | None:
        """For the same question: what has changed in a model or in a loss, in a few words."""
        changes = map(PlannedDefense.change_in, self.defenses, other.defenses)
        if change := next(filter(None, changes), None):
            return change
        return "losses" if self.losses and other.losses and self.losses != other.losses else None

    def is_same_run(self, other: "Plan") -> bool:
        differs = self.other_question(other) or self.other_model(other)
        return not differs and self.build == other.build


def make_cells(
    planned_defenses: Sequence[PlannedDefense],
    attacks: Sequence[str],
    budgets: Sequence[float | str | None],
    c_values: Sequence[float],
    norm: str,
) -> list[Cell]:
    if not attacks:
        raise DawaError("Choose at least one attack.")
    cells = []
    for planned in planned_defenses:
        for eps in budgets:
            chosen = [make_attack(name, eps, norm, 0) for name in attacks]
            for attack in chosen:
                # With nothing to fold the two are one attack, and tables show it under both names.
                has_twin = any(FOLDED_TWINS.get(other.name) == attack.name for other in chosen)
                if has_twin and not planned.layout.has_sink:
                    continue
                uses_c = isinstance(attack, GradientAttack) and attack.uses_alpha
                for c in c_values if uses_c else [None]:
                    threat = make_attack(attack.name, eps, norm, 0, c=c).threat
                    cells.append(Cell(planned.name, attack.name, threat.norm, threat.eps, c))
    return list(dict.fromkeys(cells))
