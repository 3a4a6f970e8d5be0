"""One training step: the attack and the update. Nothing in it waits for the device."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dawa_core.backends.batchnorm import LayerPair
from dawa_core.backends.half import HalfTwin, Twin
from dawa_core.core.layout import Layout
from dawa_core.support.devices import has_fast_bfloat16
from dawa_core.support.graphs import RecordedWork, graphs_are_on, record
from dawa_core.training.batches import Draws, start_noise
from dawa_core.training.objectives import MART_START_SPREAD, Method
from dawa_core.training.recipes import TRAINING_EPS, Phase, Recipe


class Batch(NamedTuple):
    """All that differs from step to step. Numbers are tensors, or a graph would fix them."""

    images: Tensor
    labels: Tensor
    noise: Tensor
    """Where the attack starts, from each image."""
    eps: Tensor
    step_size: Tensor
    rate: Tensor


class TrainingStep:
    def __init__(
        self,
        network: nn.Sequential,
        pairs: list[LayerPair],
        method: Method,
        recipe: Recipe,
        layout: Layout,
    ) -> None:
        self.network, self.method, self.layout = network, method, layout
        self.device = next(network.parameters()).device
        self.objective = method.objective
        self.optimizer = recipe.optimizer(network)
        self.is_published_mart = recipe.as_published and method.base == "mart"
        self.uses_bfloat16 = recipe.half_precision and has_fast_bfloat16(self.device)
        self.attacks_in_float16 = recipe.half_precision and self.device.type != "cpu"
        self.twin = (HalfTwin if self.attacks_in_float16 else Twin)(network, pairs)
        self._graphs: dict[tuple[Phase, int], tuple[Batch, RecordedWork[Tensor] | None]] = {}

    @property
    def precision(self) -> str:
        update = "bfloat16" if self.uses_bfloat16 else "float32"
        if self.attacks_in_float16 and self.objective.attacked:
            return f"The training attack ran in float16 and the update in {update}."
        return f"It was trained in {update}."

    def batch(
        self,
        images: Tensor,
        labels: Tensor,
        phase: Phase,
        in_phase: float,
        draws: Draws,
        attacked: bool = True,
    ) -> Batch:
        """`in_phase` is the share of the phase that is done."""
        strength = min(1, in_phase / phase.eps_ramp) if phase.eps_ramp else 1
        eps, spread = strength * TRAINING_EPS, MART_START_SPREAD if self.is_published_mart else None
        number = partial(torch.full, (), dtype=torch.float32, device=self.device)
        return Batch(
            images=images,
            labels=labels,
            noise=start_noise(images, eps, spread, draws) if attacked else number(0),
            eps=number(eps),
            step_size=number(strength * phase.attack_step_size),
            rate=number(phase.learning_rate * phase.rate_factor(in_phase)),
        )

    def __call__(self, batch: Batch, phase: Phase) -> Tensor:
        """Train on the batch. The loss lasts until the next step."""
        if not graphs_are_on(self.device):
            return self._train(batch, phase)
        kind = phase, len(batch.images)
        if kind not in self._graphs:
            own = Batch(*(tensor.clone() for tensor in batch))
            loss, graph = record(partial(self._train, own, phase), self.device, may_draw=True)
            self._graphs[kind] = own, graph
            return loss
        own, graph = self._graphs[kind]
        if graph is None:
            return self._train(batch, phase)
        for kept, new in zip(own, batch, strict=True):
            kept.copy_(new)
        return graph.replay()

    def attack(self, batch: Batch, phase: Phase) -> Tensor:
        """Fixed-step PGD on CE(z, y), with batch norm in eval mode."""
        self.twin.refresh(self.network)
        lower = (batch.images - batch.eps).clamp_(min=0)
        upper = (batch.images + batch.eps).clamp_(max=1)
        attacked = (batch.images + batch.noise).clamp_(lower, upper)
        for _ in range(phase.attack_steps):
            with self._mixed_precision():
                logits = self.twin(attacked.requires_grad_())
                loss = F.cross_entropy(logits, batch.labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, attacked)
            # Where float16 has overflowed, the pixel stays.
            move = batch.step_size * gradient.nan_to_num().sign()
            attacked = (attacked.detach() + move).clamp_(lower, upper)
        return attacked

    def _train(self, batch: Batch, phase: Phase) -> Tensor:
        attacked = self.attack(batch, phase) if self.objective.attacked else batch.images
        loss = self._loss(batch.images, attacked, batch.labels, phase)
        gradients = torch.autograd.grad(loss, self.optimizer.weights)
        with self._mixed_precision():  # Reaches only Muon's matrix products.
            self.optimizer.descend(gradients, batch.rate)
        return loss.detach()

    def _loss(self, images: Tensor, attacked: Tensor, labels: Tensor, phase: Phase) -> Tensor:
        # One batch holds both versions, so that batch norm sees what it will see at test time.
        shares_batch = phase.trains_sink or (
            self.objective.reads_clean and not self.is_published_mart
        )
        logits = self._logits(torch.cat([images, attacked]) if shares_batch else attacked)
        together = apart = logits[: -len(images)], logits[-len(images) :]
        if self.is_published_mart:
            apart = self._logits(images), self._logits(attacked) if shares_batch else logits
        return self.method.loss(together, apart, labels, self.layout, phase.trains_sink)

    def _logits(self, images: Tensor) -> Tensor:
        predictors = self.network[:-1] if self.objective.ensemble else self.network
        with self._mixed_precision():
            logits: Tensor = predictors.train()(images)
        return logits.float()

    def _mixed_precision(self) -> torch.autocast:
        if self.uses_bfloat16:  # A graph cannot hold autocast's cache.
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        return torch.autocast("cpu", enabled=False)
