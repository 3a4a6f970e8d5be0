"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dawa_core.backends.batchnorm import find_fusable_pairs
from dawa_core.core.layout import State, is_right, is_safe
from dawa_core.data.datasets import Dataset
from dawa_core.models.storage import Card, save_network
from dawa_core.support.devices import choose_device, describe_hardware, reproducible
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hash, seeded_generator, weight_hash
from dawa_core.support.random_streams import RandomStream
from dawa_core.training.batches import crop_and_flip, draws_on, kept_on
from dawa_core.training.networks import continue_with_sink, new_network
from dawa_core.training.objectives import find_method
from dawa_core.training.outputs import check_unused, reserved
from dawa_core.training.recipes import RECIPES, Phase, TrainingSettings
from dawa_core.training.resume import TrainingState
from dawa_core.training.step import Batch, TrainingStep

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
            pairs = find_fusable_pairs(self.network.eval(), probe)
        self.step = TrainingStep(self.network, pairs, self.method, self.recipe, self.layout)
        self.at_hand = kept_on(self.device, data)

        self.data_hash = pixel_hash(data.pixels)
        self.command = settings.command(data.name, validation.name if validation else None, out)
        labels_hash = pixel_hash(data.labels.view(torch.uint8))
        parent_hash = self.parent.weight_hash if self.parent else ""
        self.state = TrainingState(
            out.with_name(out.name + ".resume"),
            settings,
            " ".join([self.command, self.data_hash, labels_hash, parent_hash]),
            self.network,
            self.step.optimizer,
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
            order = order.to(self.at_hand.labels.device)
            batches = order.tensor_split(math.ceil(len(order) / batch_size))
            stream = RandomStream("epoch", self.settings.seed, epoch)
            loss = torch.zeros((), device=self.device)
            for number, rows in enumerate(batches):
                in_epoch = (number + 0.5) / len(batches)
                in_phase = (epoch_in_phase + in_epoch) / phase.epochs
                with stream.active(), reproducible(self.device):
                    batch = self._batch(rows, phase, in_phase, generator)
                    loss += self.step(batch, phase) / len(batches)
                yield TrainingProgress((sum(costs[:epoch]) + in_epoch * costs[epoch]) / sum(costs))
            if not loss.isfinite():
                raise DawaError(
                    f"Training diverged in epoch {epoch + 1}. Try another seed or rate."
                )
            with stream.active(), reproducible(self.device):
                report = {"epoch": epoch + 1, "loss": loss.item(), **self._validate(phase)}
            self.state.history.append(report)
            self.state.seconds += time.monotonic() - started
            if self.best_out and self._is_best_so_far():
                save_network(self.best_out, self.network, self._card())
            self.state.save()
            yield TrainingProgress(sum(costs[: epoch + 1]) / sum(costs), report)

    def _batch(
        self, rows: Tensor, phase: Phase, in_phase: float, generator: torch.Generator
    ) -> Batch:
        rows, draws = rows.repeat(self.objective.views), draws_on(self.device, generator)
        images = self._place(crop_and_flip(self.at_hand.images(rows).to(self.device), draws))
        labels = self.at_hand.labels[rows].to(self.device)
        return self.step.batch(images, labels, phase, in_phase, draws, self.objective.attacked)

    def _validate(self, phase: Phase) -> dict[str, float]:
        """Accuracy when clean and under the training attack, and the sink's part in each."""
        draws = draws_on(self.device, seeded_generator("validation"))
        states = []
        batches = (part.split(self.recipe.batch_size) for part in self.validation)
        for images, labels in zip(*batches, strict=True):
            images, labels = self._place(images), labels.to(self.device)
            batch = self.step.batch(images, labels, phase, in_phase=1, draws=draws)
            both = images, self.step.attack(batch, phase)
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

    def _card(self) -> Card:
        parent = self.parent
        notes = {"Precision": self.step.precision}
        if parent:
            notes = parent.notes | {"Precision of the sink phase": self.step.precision}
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
            notes=notes,
        )
