"""A job: a prepared defense, and the images to attack it on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dawa_core.backends.model import Model
from dawa_core.backends.prepared import PROBE_IMAGES, Network, Prepared, prepare
from dawa_core.core.defense import Defense, require_defense
from dawa_core.core.goal import Goal
from dawa_core.core.layout import is_right
from dawa_core.core.referee import Referee
from dawa_core.core.tensors import working_copy
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.data.datasets import Dataset
from dawa_core.models.outputs.check import check_default_layout
from dawa_core.support.batching import Batcher, chunk_size
from dawa_core.support.devices import CPU, Device, choose_device, computing
from dawa_core.support.hashes import in_hash_order


class Batch(NamedTuple):
    """Images to attack: float32 copies on the job's device."""

    originals: Tensor
    labels: Tensor
    positions: Tensor
    """Their places among the job's images."""

    @property
    def start(self) -> int:
        """Its first image's place, which gives each batch draws of its own."""
        return int(self.positions[0])

    def take(self, rows: Tensor) -> "Batch":
        return Batch(*(part[rows] for part in self))


class CleanPass(NamedTuple):
    """What the referee was answered on every image. On the CPU."""

    network: Network
    logits: Tensor
    attackable: Tensor
    """Whether each image is right. All count on a randomized model, or if they share a batch."""


@dataclass(frozen=True, eq=False)
class Job:
    defense: Defense
    data: Dataset
    order: Tensor
    """The images' places by pixel hash. A sample taken from it depends on no order of the set."""
    model: Prepared
    referee: Referee
    clean: CleanPass
    requested: torch.device
    one_image: bool = False
    """The caller gave one CHW image, and gets one back."""

    @classmethod
    def of(cls, defense: Defense, images: Tensor, labels: Any, device: Device = None) -> "Job":
        require_defense(defense)
        with torch.inference_mode(False):
            data = Dataset("", *defense.checked(images, labels), defense.class_names)
        return replace(cls.on(defense, data, device), one_image=images.ndim == 3)

    @classmethod
    def on(cls, defense: Defense, data: Dataset, device: Device = None) -> "Job":
        """Every attack starts here, so this is where the layout is checked."""
        requested, order = choose_device(device), in_hash_order(data.pixels, data.labels)
        with computing(requested):
            probe = working_copy(data.images(order[:PROBE_IMAGES]), data.pixels.device)
            if not len(probe):
                probe = probe.new_zeros(1, *probe.shape[1:])
            call, layout = defense.call(probe).seeded("clean"), defense.layout
            defense.innermost.call(probe)  # Which tells it its own width.
            model = prepare(defense, probe, requested, randomized=call.varies(probe))
            referee = Referee(call, layout, model.randomized, copy=model.copy_for_referee(call))
            if call.depends_on_batch:
                model = replace(model, batcher=Batcher.whole(probe))
                referee = replace(referee, copy=None)
            check_default_layout(
                _to_question(defense, referee, probe),
                lambda rows: data.images(order[rows]),
                data.labels[order],
            )
            chunks = [rows for rows in order.split(chunk_size(probe, model.device)) if len(rows)]
            logits = torch.empty(len(data), layout.width, device=CPU)
            for rows in chunks:
                logits[rows] = referee.logits(call, data.images(rows)).cpu()
            if call.has_drawn:
                # It may draw only for some images, and then all of them count as randomized.
                randomized = model.randomized or any(call.varies(data.images(x)) for x in chunks)
                model = replace(model, randomized=randomized)
                referee = replace(referee, draws=True, copy=None)
            attackable = is_right(layout.state(logits, data.labels.cpu())) | model.randomized
            attackable |= call.depends_on_batch
        clean = CleanPass(model.real, logits, attackable)
        return cls(defense, data, order, model, referee, clean, requested)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def whole_batch(self) -> int | None:
        """How many images are judged together, if that changes their logits."""
        return Batcher.whole(self.data.pixels).size if self.referee.call.depends_on_batch else None

    @property
    def everything(self) -> Tensor:
        """The images' places, in the set's own order."""
        return torch.arange(len(self), device=CPU)

    def computing(self) -> AbstractContextManager[None]:
        return computing(self.requested)

    def batch(self, rows: Tensor | None = None) -> Batch:
        rows = self.everything if rows is None else rows
        originals = working_copy(self.data.images(rows), self.device)
        return Batch(originals, self.data.labels[rows].to(self.device), rows.to(self.device))

    def judge(
        self, threat: Threat, batch: Batch, attacked: Tensor, seed: tuple[int, int]
    ) -> Verdict:
        """The referee's verdict, with no second pass over the clean images."""
        clean = self.clean.logits[batch.positions.cpu()].to(self.device)
        return self.referee.judge(threat, batch.originals, batch.labels, attacked, seed, clean)

    def clean_logits(self, guide: Model, batch: Batch) -> Tensor:
        """The guide's, which need no further pass if it is the model as it was given."""
        model = self.model
        if model.randomized or model.smooth or model.real is not self.clean.network:
            return guide.ask(batch.originals, Goal.of(guide.layout, batch.labels)).logits
        return self.clean.logits[batch.positions.cpu()].to(self.device)


def _to_question(defense: Defense, referee: Referee, probe: Tensor) -> Defense:
    """Whose layout is checked: the innermost defense, on the faster device if it runs there."""
    if referee.copy is None or defense.inner:
        return defense.innermost
    outputs = defense.layout if defense.outputs_given else None
    there = Defense(referee.copy.module, defense.num_classes, outputs=outputs, name=defense.name)
    there.call(probe)  # Which tells it its own width.
    return there
