"""What a study is about, in a form that can be compared, cached and sent to another process."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dawa_core.attacks.run import run_attack
from dawa_core.audit.see_through import see_through
from dawa_core.core.defense import Defense
from dawa_core.core.layout import State
from dawa_core.core.referee import own_labels, verify
from dawa_core.core.threat import Threat
from dawa_core.data.gallery import gallery_for, load_gallery
from dawa_core.models.bundled import BUNDLED, LARGE, bundled_path
from dawa_core.models.disguises import disguise
from dawa_core.models.frameworks.named import names_model
from dawa_core.models.loading import load_defense
from dawa_core.models.storage import read_card
from dawa_core.models.zoo.entries import names_entry
from dawa_core.support.hashes import pixel_hash

_GALLERY_SIZE = 20


@dataclass(frozen=True)
class DefenseRef:
    name: str
    source: str
    overrides: tuple[tuple[str, Any], ...] = ()
    disguise: str = ""
    opened: bool = False
    """Attacks follow the network inside."""

    @property
    def bare(self) -> "DefenseRef":
        return replace(self, disguise="", opened=False)

    @property
    def is_bundled(self) -> bool:
        return self.source in BUNDLED

    @property
    def is_small(self) -> bool:
        """Known to be so cheap that a page may attack the whole gallery unasked."""
        return self.is_bundled and self.source != LARGE

    @property
    def class_names(self) -> list[str]:
        """A bundled defense's card has them, so its weights stay unread."""
        if self.is_bundled:
            return read_card(bundled_path(self.source)).class_names
        return self.open().class_names

    @property
    def shape(self) -> tuple[int, ...]:
        return self.open().input_shape or (3, 32, 32)

    @property
    def options(self) -> dict[str, str]:
        """How a command names it, with no folder of this machine."""
        is_name = self.is_bundled or names_model(self.source) or names_entry(self.source)
        source = self.source if is_name else Path(self.source).name
        trick = {"disguise": self.disguise} if self.disguise else {}
        return {"defense": source, **dict(self.overrides), **trick}

    def open(self) -> Defense:
        """Frozen, and shared by everybody in this process."""
        if self != self.bare:
            return _open_dressed(self)
        return _open_bundled(self.source) if self.is_bundled else _open_other(self)


_open_bundled = cache(load_defense)


@lru_cache(maxsize=3)  # They may be large.
def _open_other(ref: DefenseRef) -> Defense:
    return load_defense(ref.source, **dict(ref.overrides))


@lru_cache(maxsize=3)
def _open_dressed(ref: DefenseRef) -> Defense:
    defense = disguise(ref.bare.open(), ref.disguise) if ref.disguise else ref.bare.open()
    return (
        see_through(defense, stacked(gallery_samples(ref.bare))[0][:4]) if ref.opened else defense
    )


@dataclass(frozen=True)
class Sample:
    name: str
    image: Tensor = field(compare=False)
    pixels: str
    label: int
    label_given: bool

    @classmethod
    def of(cls, ref: DefenseRef, name: str, image: Tensor, label: int | None) -> "Sample":
        """With no label, the model's own answer stands in."""
        answer = int(own_labels(ref.open(), image)) if label is None else label
        return cls(name, image.clone(), pixel_hash(image), answer, label is not None)


@lru_cache(maxsize=16)
def gallery_samples(ref: DefenseRef) -> tuple[Sample, ...]:
    """The gallery images of the defense's classes or, if it has none of them, unlabelled ones."""
    matching = gallery_for(ref.open().class_names, ref.shape)
    data = matching or load_gallery("cifar10").fitted(ref.shape)
    return tuple(
        Sample.of(ref, f"gallery-{n}.png", image, int(data.labels[n]) if matching else None)
        for n, image in enumerate(data.images(slice(_GALLERY_SIZE)))
    )


def images_to_record(ref: DefenseRef) -> int:
    """For an export, whose time and size grow with the pixels."""
    return max(2, min(_GALLERY_SIZE, _GALLERY_SIZE * 64 * 64 // (ref.shape[1] * ref.shape[2])))


def stacked(samples: tuple[Sample, ...]) -> tuple[Tensor, Tensor]:
    labels = torch.tensor([sample.label for sample in samples], device="cpu")
    return torch.stack([sample.image for sample in samples]), labels


@lru_cache(maxsize=64)
def wrong_samples(ref: DefenseRef, seed: int = 0) -> frozenset[int]:
    """The gallery places that the defense does not get right when clean."""
    defense, samples = ref.open(), gallery_samples(ref)
    images, labels = stacked(samples)
    # A randomized model draws otherwise for a batch than for the one image that a page shows.
    size = 1 if defense.is_randomized(images[:1]) else len(samples)
    right = torch.cat(
        [
            verify(defense, part, truth, part, seed=seed).clean_correct
            for part, truth in zip(images.split(size), labels.split(size), strict=True)
        ]
    )
    return frozenset((~right).nonzero()[:, 0].tolist())


@cache
def telling_samples(ref: DefenseRef) -> list[int]:
    """Gallery places, best lesson first: PGD ends in the sink, and DAWA breaks after a while."""
    places, wrong = range(len(gallery_samples(ref))), wrong_samples(ref)
    if not ref.is_small:  # Attacking a large model would hold up the page.
        return sorted(places, key=lambda place: place in wrong)
    trials = quick_trials(ref, gallery_samples(ref), Threat(), seed=0)

    def merit(place: int) -> tuple[int, ...]:
        trial = trials[place]
        return place not in wrong, trial.is_broken, trial.sinks, trial.starts_true, trial.success_at

    return sorted(places, key=merit, reverse=True)


@dataclass(frozen=True)
class Preview:
    """What a few steps of PGD and of DAWA do to one image."""

    is_right: bool
    starts_true: bool
    """The clean image is on its class's own output, and not in the sink."""
    sinks: bool
    """PGD ends in the sink."""
    is_broken: bool
    success_at: int


@lru_cache(maxsize=16)
def quick_trials(
    ref: DefenseRef, samples: tuple[Sample, ...], threat: Threat, seed: int
) -> list[Preview]:
    defense, (images, labels) = ref.open(), stacked(samples)
    options: dict[str, Any] = {"eps": threat.eps, "norm": threat.norm, "seed": seed, "eot": 3}
    blind = run_attack(defense, images, labels, "pgd", steps=10, **options)
    aware = run_attack(defense, images, labels, "dawa", steps=10, **options)
    clean = verify(defense, images, labels, images)
    return [
        Preview(
            is_right=bool(clean.clean_correct[n]),
            starts_true=int(clean.state[n]) == State.TRUE,
            sinks=bool(blind.robust[n]) and int(blind.verdict.state[n]) != State.TRUE,
            is_broken=bool(aware.verdict.clean_correct[n] and not aware.robust[n]),
            success_at=int(aware.success_at[n]),
        )
        for n in range(len(samples))
    ]
