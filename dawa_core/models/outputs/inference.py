"""infer_outputs: a proposal for `outputs=`, with its evidence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dawa_core.core.calling import Forward, SafeCall, as_module
from dawa_core.core.defense import Defense
from dawa_core.core.layout import REJECT, Layout
from dawa_core.core.tensors import as_batch, as_labels, check_range
from dawa_core.data.matching import SHIFT_REMEDIES
from dawa_core.models.outputs.readings import Reading, usual_readings
from dawa_core.models.outputs.responses import respond
from dawa_core.models.outputs.table import LEAST_IMAGES, WeighedReading, weigh
from dawa_core.support.batching import chunk_size
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import seeded_generator

_IMAGES_PER_CLASS = 20
_USUAL_IMAGES = 200

ImagesAt = Callable[[Tensor], Tensor]
"""From some rows of a set to their images, so that a large set is never held whole."""


@dataclass(frozen=True)
class OutputsProposal:
    outputs: list[int | None]
    """The class that each output seems to mean, or None for a reject, as `outputs=` takes it."""
    is_clear: bool
    """Whether the images bear it out. If not, it is only the likeliest reading."""
    evidence: str
    images: int
    clean_accuracy: float
    clean_rejection_rate: float
    clean: list[list[int]] = field(repr=False)
    """`clean[y][j]` counts the images of class y on which output j wins."""
    attacked: list[list[int]] = field(repr=False)
    """The same, after an attack that stops as soon as another output wins."""

    @property
    def layout(self) -> Layout:
        return Layout(tuple(self.outputs))


def infer_outputs(
    module: Forward | Defense,
    images: Tensor,
    labels: Any,
    num_classes: int | None = None,
) -> OutputsProposal:
    """Work out from labelled images which class each output means, and which ones reject.

    Without `num_classes`, outputs that show no sign of being a dummy or a reject are taken for
    classes that the images lack.
    """
    batch = as_batch(images).detach()
    check_range(batch)
    if not len(batch):
        raise DawaError("infer_outputs needs labelled images, and was given none.")
    module = module.module if isinstance(module, Defense) else as_module(module)
    width = _count_outputs(module, batch[:1])
    if num_classes is not None and not 2 <= num_classes <= width:
        raise DawaError(f"num_classes must be from 2 to the {width} outputs, not {num_classes}.")
    labels = as_labels(labels, len(batch), num_classes or width)
    responses = respond(Defense(module, width), *sample(batch.__getitem__, labels))
    best = weigh(responses, usual_readings(labels.cpu(), width, num_classes), num_classes).best
    if best.reading.shift:
        raise DawaError(shift_in_words(best))
    return propose(best)


def sample(images_at: ImagesAt, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Enough of each class where memory allows, and the same ones every time."""
    order = torch.randperm(len(labels), generator=seeded_generator("outputs"), device="cpu")
    wanted = min(_IMAGES_PER_CLASS * len(labels.unique()), 4 * chunk_size(images_at(order[:1])))
    rows = order[: max(_USUAL_IMAGES, wanted)]
    return images_at(rows), labels[rows]


def propose(row: WeighedReading) -> OutputsProposal:
    responses, images = row.responses, len(row.labels)

    def by_class(outputs: Tensor) -> list[list[int]]:
        # Classes with no images share one row, or 21,000 of them would fill the memory.
        counts, empty = responses.count(outputs).tolist(), [0] * responses.width
        rows = dict(zip(row.labels.unique().tolist(), counts, strict=True))
        return [rows.get(label, empty) for label in range(row.layout.num_classes)]

    return OutputsProposal(
        outputs=list(row.layout.outputs),
        is_clear=images >= LEAST_IMAGES and row.is_shown,
        evidence=evidence_for(row),
        images=images,
        clean_accuracy=row.accuracy,
        clean_rejection_rate=int((row.predictions == REJECT).sum()) / images,
        clean=by_class(responses.winner),
        attacked=by_class(responses.attacked.argmax(1)),
    )


def evidence_for(row: WeighedReading) -> str:
    sentence = f"Read this way, {row.score} images are right"
    if not row.layout.has_sink:
        return f"{sentence}, and no output acts as a dummy or a reject."
    kinds = {"another of the same class": row.layout.has_dummies, "a reject": row.layout.rejects}
    return (
        f"{sentence}, and on {int(row.is_caught.sum())} of those the output that is next to win "
        f"is {' or '.join(kind for kind in kinds if kinds[kind])}."
    )


def shift_in_words(row: WeighedReading) -> str:
    shift, as_given = row.reading.shift, WeighedReading(Reading(row.layout), row.responses)
    cause = "count from 1" if shift < 0 else "leave out a first class, such as a background"
    return (
        f"The labels seem to {cause}: {row.score} images are right that way, "
        f"and {as_given.right} as they are. To read them so, {SHIFT_REMEDIES[shift]}."
    )


def _count_outputs(module: nn.Module, image: Tensor) -> int:
    with torch.inference_mode(False), torch.no_grad():
        return SafeCall.of(module, image).seeded("outputs")(image).shape[1]
