"""Refereeing uploaded pairs: two arrays, or two sets of image files."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dawa_core.attacks.results import Progress
from dawa_core.core.referee import own_labels, verify
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.data.array_files import ARRAY_SUFFIXES
from dawa_core.data.datasets import list_dataset
from dawa_core.data.images import image_size, read_image
from dawa_core.data.labels import find_label
from dawa_core.data.pairs import load_pairs, refuse_if_resized
from dawa_core.support.errors import DawaError
from dawa_core.views.subjects import DefenseRef

MAX_PAIRS = 1000
_SET_SUFFIXES = (*ARRAY_SUFFIXES, ".zip")


@dataclass(frozen=True)
class NamedFile:
    name: str
    """As the user has it. The path's may be cut short."""
    path: Path

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name


@dataclass(frozen=True)
class CheckedPairs:
    verdict: Verdict
    labels: Tensor
    names: list[str]
    faulty: list[int]
    """The pairs that are not within the budget, the furthest first."""
    faulty_npz: bytes

    def faulty_first(self) -> list[int]:
        return list(dict.fromkeys([*self.faulty, *range(len(self.names))]))


def check_pairs(
    ref: DefenseRef,
    originals: tuple[NamedFile, ...],
    adversarial: tuple[NamedFile, ...],
    typed_labels: str,
    threat: Threat,
    progress: Progress,
) -> Iterator[CheckedPairs]:
    progress(0, "Refereeing")
    defense = ref.open()
    sets = [file.path.suffix.lower() in _SET_SUFFIXES for file in (*originals, *adversarial)]
    if any(sets):
        if sets != [True, True]:
            raise DawaError("Give one array file or zip on each side, or image files on both.")
        data, attacked = load_pairs(
            originals[0].path,
            adversarial[0].path,
            class_names=defense.class_names,
            shape=ref.shape,
            limit=MAX_PAIRS + 1,
            threat=threat,
        )
        files = list_dataset(originals[0].path).files
        images, labels, names = data.images(), data.labels, [*map(str, files or range(len(data)))]
    else:
        pairs = _paired(originals, adversarial)
        for _, file in pairs:
            if image_size(file.path) != ref.shape[1:]:
                raise DawaError(
                    f"{file.name} is not {ref.shape[1]} x {ref.shape[2]}. Resizing would change "
                    "the attack: give the images as the model sees them."
                )
        images, attacked = (
            torch.stack([read_image(p[side].path, ref.shape) for p in pairs]) for side in (0, 1)
        )
        for (file, _), distance in zip(pairs, threat.distance(attacked, images), strict=True):
            if distance > threat.limit:
                refuse_if_resized(file.name, image_size(file.path), attacked)
        labels, names = _labels(ref, images, typed_labels), [original.name for original, _ in pairs]
    if len(images) > MAX_PAIRS:
        raise DawaError(f"The page checks at most {MAX_PAIRS:,} pairs. Use dawa verify for more.")
    verdict = verify(defense, images, labels, attacked, threat.eps, threat.norm)
    furthest_first = verdict.distance.argsort(descending=True, stable=True)
    faulty, archive = furthest_first[~verdict.in_budget[furthest_first]], io.BytesIO()
    np.savez_compressed(
        archive,
        images=images[faulty].numpy(),
        adversarial=attacked[faulty].numpy(),
        labels=labels[faulty].numpy(),
        pairs=np.array(names)[faulty.numpy()],
    )
    yield CheckedPairs(verdict, labels, names, faulty.tolist(), archive.getvalue())


def _paired(
    originals: tuple[NamedFile, ...], adversarial: tuple[NamedFile, ...]
) -> list[tuple[NamedFile, NamedFile]]:
    if len(originals) == len(adversarial) == 1:
        return [(originals[0], adversarial[0])]
    by_name = {file.stem: file for file in adversarial}
    each_once = len(by_name) == len(adversarial)
    if not each_once or sorted(file.stem for file in originals) != sorted(by_name):
        raise DawaError("Give each adversarial image its original's file name, one for each.")
    return [(file, by_name[file.stem]) for file in sorted(originals, key=_natural_order)]


def _natural_order(file: NamedFile) -> list[str]:
    """2.png before 10.png, as a file manager lists them."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", file.name.lower())]


def _labels(ref: DefenseRef, images: Tensor, typed: str) -> Tensor:
    if not typed.strip():
        return own_labels(ref.open(), images)
    labels = [find_label(word, ref.open().class_names) for word in typed.split(",") if word.strip()]
    if len(labels) not in (1, len(images)):
        raise DawaError(f"There are {len(images)} pairs but {len(labels)} labels.")
    return torch.tensor(labels).expand(len(images))
