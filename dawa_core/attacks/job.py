"""A job: a defense, some checked images, and the device that attacks them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dawa_core.backends.model import BFLOAT16_ROUNDING, Model, TorchModel
from dawa_core.backends.tuning import Tuner
from dawa_core.backends.wrappers import EOT_DRAWS, Averaged, Confirmed, with_surrogate
from dawa_core.core.calling import Forward
from dawa_core.core.defense import Defense, require_defense
from dawa_core.core.goal import Goal
from dawa_core.core.layout import Layout, is_right
from dawa_core.core.tensors import working_copy
from dawa_core.support.devices import Device, choose_device, computing
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream


class Batch(NamedTuple):
    """Images to attack: float32 copies on the job's device."""

    originals: Tensor
    labels: Tensor
    positions: Tensor
    """Their places among the job's images."""

    def take(self, rows: Tensor) -> "Batch":
        return Batch(*(part[rows] for part in self))


@dataclass(frozen=True)
class Job:
    defense: Defense
    images: Tensor
    labels: Tensor
    tuner: Tuner
    randomized: bool
    attackable: Tensor
    """The places of the images that are right when clean. On a randomized model, any might be."""
    clean: tuple[nn.Module, Tensor]
    """The module that was asked about the images, and its logits."""
    one_image: bool = False
    """The caller gave one CHW image, and gets one back."""
    draws_by_row: bool = False
    """A randomized model was seen to share no draw among the rows of a batch."""

    @classmethod
    def of(
        cls,
        defense: Defense,
        images: Tensor,
        labels: Any,
        device: Device = None,
        tuner: Tuner | None = None,
    ) -> "Job":
        """Jobs on one defense may share a `tuner`, which then sets the device."""
        require_defense(defense)
        with torch.inference_mode(False), torch.no_grad():
            batch, labels = defense.checked(images, labels)
            tuner = tuner or Tuner(defense, batch, choose_device(device))
            clean = defense.logits(batch, RandomStream("clean"))
            randomized = len(batch) > 0 and defense.is_randomized(batch)
            attackable = (is_right(defense.layout.state(clean, labels)) | randomized).nonzero()
        seen = randomized, attackable[:, 0], (defense.module, clean)
        return cls(defense, batch, labels, tuner, *seen, images.ndim == 3)

    @property
    def device(self) -> torch.device:
        return self.tuner.device

    def computing(self) -> AbstractContextManager[None]:
        return computing(self.tuner.requested)

    def batch(self, rows: Tensor | None = None) -> Batch:
        rows = torch.arange(len(self.images), device=self.images.device) if rows is None else rows
        originals = working_copy(self.images[rows], self.device)
        return Batch(originals, self.labels[rows].to(self.device), rows.to(self.device))

    @cached_property
    def no_gradient(self) -> str | None:
        """Why the module itself has no gradient, if it has none."""
        return self.tuner.tuned(self.defense.module).behaviour.no_gradient

    def real_model(self, seed: int, eot: int | None = None) -> Model:
        """What the defense really answers. `eot` is the draws to average, if it is randomized."""
        return self._averaged(self.one_draw(seed), eot)

    def one_draw(self, seed: int) -> Model:
        """What the defense really answers to one query."""
        forward = self._forward(self.defense.module, "attack", seed)
        return TorchModel(forward, self.defense.layout, self.tuner.batcher)

    def guide(
        self, seed: int, eot: int | None = None, smooth: bool = True, rough: bool = False
    ) -> Model:
        """The model whose gradient an attack follows. `rough` allows bfloat16."""
        defense, tuner = self.defense, self.tuner
        aimed_at = defense.smooth if smooth and defense.smooth is not None else defense.module
        followed = aimed_at if defense.surrogate is None else defense.surrogate
        if cause := tuner.tuned(followed).behaviour.no_gradient:
            raise DawaError(
                f"The model has no gradient. {cause} Use run_audit, see_through or attack='rays', "
                "or give the Defense a surrogate."
            )
        forward, layout = self._forward(aimed_at, "attack", seed), self.layout_of(aimed_at)
        if followed is not aimed_at:
            forward = with_surrogate(forward, self._forward(followed, "surrogate", seed))
        model = TorchModel(forward, layout, tuner.batcher)
        if rough and followed is aimed_at and (fast := tuner.in_bfloat16(aimed_at)):
            model = TorchModel(fast.seeded("rough", seed), layout, tuner.batcher, BFLOAT16_ROUNDING)
        if aimed_at is defense.module:
            return self._averaged(model, eot)
        return Confirmed(self._averaged(model, eot), self.real_model(seed, eot))

    def clean_logits(self, guide: Model, batch: Batch) -> Tensor:
        """The guide's, which need no further pass if it is the model as it was given."""
        module, logits = self.clean
        if self.randomized or self.defense.smooth is not None or self.defense.module is not module:
            return guide.ask(batch.originals, Goal.of(guide.layout, batch.labels)).logits
        return logits[batch.positions.to(logits.device)].to(self.device)

    def _averaged(self, model: Model, eot: int | None) -> Model:
        return Averaged(model, eot or EOT_DRAWS, self.draws_by_row) if self.randomized else model

    def _forward(self, module: nn.Module, *seed_parts: object) -> Forward:
        return self.tuner.tuned(module).call.seeded(*seed_parts)

    def layout_of(self, module: nn.Module) -> Layout:
        """A smooth output may show a block of dummies that the defense itself folds away."""
        width, layout = self.tuner.tuned(module).behaviour.logits.shape[1], self.defense.layout
        stated = (getattr(part, "layout", None) for part in module.modules())
        known = [*(each for each in stated if module is self.defense.smooth), layout]
        fitting = (each for each in known if isinstance(each, Layout) and each.width == width)
        return next(fitting, None) or Layout.default(layout.num_classes, width)
