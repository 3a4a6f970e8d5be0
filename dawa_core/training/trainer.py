"""The training loop."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dawa_core.backends.batchnorm import find_fusable_pairs, fuse_pairs
from dawa_core.core.layout import State, is_right, is_safe
from dawa_core.data.datasets import Dataset
from dawa_core.models.storage import Card, save_network
from dawa_core.support.devices import (
    choose_device,
    describe_hardware,
    has_fast_bfloat16,
    reproducible,
)
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hash, seeded_generator, weight_hash
from dawa_core.support.random_streams import RandomStream
from dawa_core.training.batches import crop_and_flip, training_attack
from dawa_core.training.networks import continue_with_sink, new_network
from dawa_core.training.objectives import MART_START_SPREAD, find_method
from dawa_core.training.outputs import check_unused, reserved
from dawa_core.training.recipes import RECIPES, TRAINING_EPS, Phase, TrainingSettings
from dawa_core.training.resume import TrainingState

MIN_IMAGES = 10
MAX_VALIDATION_IMAGES = 1000


@dataclass(frozen=True)
class TrainingProgress:
    done: float
    """Share of the whole run, counted in passes through the network."""
    epoch_report: dict[str, float] | None = None


class Trainer:
    """One run. Iterate over `run()` to train; a second Trainer like it resumes after a kill.

    With `validation` images, it trains on all of `data`, and keeps its best epoch beside the last.
    """

    def __init__(
        self,
        settings: TrainingSettings,
        data: Dataset,
        out: Path,
        device: str | None = None,
        validation: Dataset | None = None,
    ) -> None:
        if len(data) < MIN_IMAGES or len(data.class_names) < 2:
            raise DawaError(f"Training needs at least {MIN_IMAGES} images and 2 classes.")
        check_unused(out)
        self.settings, self.data, self.out = settings, data, out
        self.device = choose_device(device)
        self.recipe = RECIPES[settings.recipe]
        self.method = find_method(settings.method)
        self.objective = self.method.objective
        self.is_published_mart = self.recipe.as_published and self.method.base == "mart"
        self.layout = self.method.layout(len(data.class_names))
        self.epochs = [(phase, n) for phase in settings.phases() for n in range(phase.epochs)]

        self.parent: Card | None = None
        if settings.start_from:
            self.network, self.parent = continue_with_sink(settings.start_from, self.method, data)
            self.architecture = self.parent.architecture
        else:
            usual = self.method.base if self.objective.ensemble else self.recipe.architecture
            self.architecture = settings.architecture or usual
            self.network = new_network(
                self.architecture, data.pixels.shape[1], self.layout.width, settings.seed
            )
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        # The split ignores the seed, so that a continued model never validates on what it saw.
        order = torch.randperm(len(data), generator=seeded_generator("split"))
        checked = order[: min(MAX_VALIDATION_IMAGES, len(data) // MIN_IMAGES)]
        holds_out = validation is None and not self.recipe.as_published
        self.training = order[len(checked) :] if holds_out else order
        self.validates_on_unseen = holds_out or validation is not None
        self.validation = (
            (data.images(checked), data.labels[checked])
            if validation is None
            else (validation.images(), validation.labels)
        )
        self.best_out = None if validation is None else out.with_suffix(f".best{out.suffix}")
        with RandomStream("pairs").active():
            probe = self._place(data.images(order[:1]))
            self.fusable = find_fusable_pairs(self.network.eval(), probe)

        self.data_hash = pixel_hash(data.pixels)
        self.command = settings.command(data.name, validation.name if validation else None, out)
        labels_hash = pixel_hash(data.labels.view(torch.uint8))
        parent_hash = self.parent.weight_hash if self.parent else ""
        self.state = TrainingState(
            out.with_name(out.name + ".resume"),
            settings,
            " ".join([self.command, self.data_hash, labels_hash, parent_hash]),
            self.network,
            self.recipe.optimizer(self.network),
        )
        self._reservations = self._take_outputs()

    def _take_outputs(self) -> ExitStack:
        """Reserve the output files until `run` ends, and resume from what is stored for them."""
        with ExitStack() as reservations:
            reservations.enter_context(reserved(self.out))
            check_unused(self.out)  # Its last holder may have finished just now.
            if self.state.path.exists():
                self.state.restore()
            if self.best_out:
                reservations.enter_context(reserved(self.best_out))
                if not self.state.history:
                    check_unused(self.best_out)
            # Fails now, not after the first epoch, if the folder cannot be written.
            self.state.save()
            return reservations.pop_all()

    def run(self) -> Iterator[TrainingProgress]:
        with self._reservations:
            yield from self._train_epochs()
            if self.out.exists():
                raise DawaError(
                    f"Something else has written {self.out} meanwhile. Move that file away and "
                    "repeat the command, which then saves the trained model at once."
                )
            save_network(self.out, self.network, self._card())
            self.state.path.unlink()

    def _train_epochs(self) -> Iterator[TrainingProgress]:
        # A small data set gets small batches: batch norm's statistics need steps to settle.
        batch_size = min(self.recipe.batch_size, max(8, len(self.training) // 16))
        costs = [self._passes_per_image(phase) for phase, _ in self.epochs]
        for epoch in range(len(self.state.history), len(self.epochs)):
            started = time.monotonic()
            phase, epoch_in_phase = self.epochs[epoch]
            generator = seeded_generator("epoch", self.settings.seed, phase.trains_sink, epoch)
            order = self.training[torch.randperm(len(self.training), generator=generator)]
            batches = order.tensor_split(math.ceil(len(order) / batch_size))
            draws = RandomStream("epoch", self.settings.seed, epoch)
            loss = torch.zeros((), device=self.device)
            for number, batch in enumerate(batches):
                in_epoch = (number + 0.5) / len(batches)
                in_phase = (epoch_in_phase + in_epoch) / phase.epochs
                with draws.active(), reproducible(self.device):
                    loss += self._step(batch, phase, in_phase, generator) / len(batches)
                yield TrainingProgress((sum(costs[:epoch]) + in_epoch * costs[epoch]) / sum(costs))
            if not loss.isfinite():
                raise DawaError(
                    f"Training diverged in epoch {epoch + 1}. Try another seed or rate."
                )
            with draws.active(), reproducible(self.device):
                report = {"epoch": epoch + 1, "loss": loss.item(), **self._validate(phase)}
            self.state.history.append(report)
            self.state.seconds += time.monotonic() - started
            if self.best_out and self._is_best_so_far():
                save_network(self.best_out, self.network, self._card())
            self.state.save()
            yield TrainingProgress(sum(costs[: epoch + 1]) / sum(costs), report)

    def _step(
        self, batch: Tensor, phase: Phase, in_phase: float, generator: torch.Generator
    ) -> Tensor:
        views = self.objective.views
        images = self._place(crop_and_flip(self.data.images(batch.repeat(views)), generator))
        labels = self.data.labels[batch.repeat(views)].to(self.device)
        attacked = images
        if self.objective.attacked:
            strength = min(1, in_phase / phase.eps_ramp) if phase.eps_ramp else 1
            attacked = self._attack(images, labels, phase, strength, generator)
        loss = self._loss(images, attacked, labels, phase)
        optimizer = self.state.optimizer
        for group in optimizer.param_groups:
            group["lr"] = phase.learning_rate * phase.rate_factor(in_phase)
        optimizer.zero_grad()
        loss.backward()
        with self._mixed_precision():  # Reaches only Muon's matrix products.
            optimizer.step()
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

    def _attack(
        self,
        images: Tensor,
        labels: Tensor,
        phase: Phase,
        strength: float,
        generator: torch.Generator,
    ) -> Tensor:
        frozen = copy.deepcopy(self.network).eval().requires_grad_(False)
        fuse_pairs(frozen, self.fusable)
        eps, step_size = strength * TRAINING_EPS, strength * phase.attack_step_size
        spread = MART_START_SPREAD if self.is_published_mart else None
        with self._mixed_precision():
            return training_attack(
                frozen, images, labels, eps, phase.attack_steps, step_size, generator, spread
            )

    def _validate(self, phase: Phase) -> dict[str, float]:
        """Accuracy when clean and under the training attack, and the sink's part in each."""
        generator = seeded_generator("validation")
        states = []
        batches = (part.split(self.recipe.batch_size) for part in self.validation)
        for images, labels in zip(*batches, strict=True):
            images, labels = self._place(images), labels.to(self.device)
            both = images, self._attack(images, labels, phase, 1, generator)
            with torch.no_grad():
                logits = [self.network.eval()(version) for version in both]
            states.append(torch.stack([self.layout.state(z, labels) for z in logits]))
        clean, attacked = torch.cat(states, 1)
        hits = {
            "clean": is_right(clean),
            "attacked": is_safe(attacked),
            "in_sink": is_safe(attacked) & (attacked != State.TRUE),
        }
        if self.layout.rejects:
            hits["clean_rejected"] = clean == State.REJECTED
        return {name: int(hit.sum()) / len(hit) for name, hit in hits.items()}

    def _is_best_so_far(self) -> bool:
        """By accuracy under attack. A model whose sink is still untrained does not compete."""
        done = zip(self.epochs, self.state.history, strict=False)
        has_sink = self.method.sink is not None
        scores = [
            report["attacked"] for (phase, _), report in done if phase.trains_sink == has_sink
        ]
        return bool(scores) and scores[-1] > max(scores[:-1], default=-1)

    def _passes_per_image(self, phase: Phase) -> float:
        attack = phase.attack_steps if self.objective.attacked else 0
        return attack + 1.5 * (2 if phase.trains_sink or self.objective.reads_clean else 1)

    def _place(self, images: Tensor) -> Tensor:
        return images.to(self.device).contiguous(memory_format=torch.channels_last)

    def _mixed_precision(self) -> torch.autocast:
        if has_fast_bfloat16(self.device) and not self.recipe.as_published:
            return torch.autocast(self.device.type, torch.bfloat16)
        return torch.autocast("cpu", enabled=False)

    def _card(self) -> Card:
        parent = self.parent
        return Card(
            method=self.settings.method,
            architecture=self.architecture,
            class_names=self.data.class_names,
            input_shape=list(self.data.pixels.shape[1:]),
            outputs=list(self.layout.outputs),
            data=self.data.name,
            data_hash=self.data_hash,
            training_images=len(self.training),
            commands=[*(parent.commands if parent else []), self.command],
            seed=self.settings.seed,
            training_seconds=round(self.state.seconds + (parent.training_seconds if parent else 0)),
            trained_on=describe_hardware(self.device),
            history=[*(parent.history if parent else []), *self.state.history],
            weight_hash=weight_hash(self.network),
        )
