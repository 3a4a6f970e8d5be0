"""The real AutoAttack, from the pyautoattack package, made safe to call from a library."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyautoattack
import torch
from pyautoattack import checks
from torch import Tensor, nn

from dawa_core.attacks.base import IN_MEMORY, Attack, Steps, option
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.recorder import Recorder
from dawa_core.attacks.results import Progress, no_progress, part_of
from dawa_core.attacks.steps import Subject
from dawa_core.attacks.sweep import Store
from dawa_core.core.calling import SafeCall
from dawa_core.core.layout import Layout
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.devices import cpu_by_default
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

VERSIONS = ("standard", "plus", "rand", "custom")
STAGES = {
    "apgd-ce": "APGD-CE",
    "apgd-dlr": "APGD-DLR",
    "apgd-t": "APGD-T",
    "fab": "FAB",
    "fab-t": "FAB-T",
    "square": "Square",
}
_BATCH_SIZE = 250
_DLR_OUTPUTS = {"apgd-dlr": 3, "apgd-t": 4}
# Only to move a progress bar within a stage.
_EXPECTED_CALLS = {"apgd-t": 920, "fab-t": 1820, "fab": 1000, "square": 5000}


def square_fits(images: Tensor, norm: str) -> bool:
    """For L2 and L1, Square tiles the image, and fails on one too small to tile."""
    return norm == "Linf" or min(images.shape[2:]) >= 8


@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    """With `sees_sink`, it is given the folded logits; without, the model's own."""

    version: str = option("standard")
    stages: tuple[str, ...] | None = option(None)
    restarts: int | None = option(None, least=1)
    alone: bool = option(False)

    norms: ClassVar[tuple[str, ...]] = ("Linf", "L2", "L1")
    effort: ClassVar[float] = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.version not in VERSIONS:
            raise DawaError(f"Unknown version {self.version!r}. Choose {', '.join(VERSIONS)}.")
        if isinstance(self.stages, str):
            object.__setattr__(self, "stages", (self.stages,))
        if self.version == "custom" and not (self.stages and set(self.stages) <= set(STAGES)):
            raise DawaError(f"version='custom' needs stages= from {', '.join(STAGES)}.")
        if self.version != "custom" and (self.stages or self.restarts):
            raise DawaError("AutoAttack takes stages= and restarts= only with version='custom'.")

    def suited_to(self, job: Job) -> "AutoAttack":
        return replace(self, version="rand") if job.model.randomized else self

    def chunk_size(self, job: Job, store: Store) -> int:
        """Its result depends on its batches, so the library gives it all the images at once.

        A run folder takes a batch at a time, since that can take hours.
        """
        return max(len(job), 1) if store is IN_MEMORY else store.chunk or _BATCH_SIZE

    def search(
        self, job: Job, batch: Batch, progress: Progress, recorder: Recorder | None = None
    ) -> Candidates:
        defense, found = job.defense, Candidates.of(batch.originals)
        # The untuned model, so that the images are exactly those of a direct call.
        watched = _Watched(job.model.real.plain, defense.layout, self.sees_sink, recorder)
        if job.referee.draws:
            clean = job.referee.call.seeded(self.seed).in_batches(batch.originals)
        else:
            clean = job.clean.logits[batch.positions.cpu()].to(job.device)
        clean = watched.as_seen(clean, batch.labels)
        package = build_autoattack(watched, self, job.device, clean.shape[1])
        stages = list(package.attacks_to_run)
        if "square" in stages and not square_fits(batch.originals, self.threat.norm):
            stages.remove("square")
            found.warnings.append("AutoAttack: the images are too small for Square in this norm.")
        if set(stages) != {"square"} and (cause := job.model.no_gradient):
            raise DawaError(
                f"AutoAttack needs a gradient, and the model has none. {cause} Use the audit."
            )

        eligible = clean.argmax(1) == watched.true_outputs(batch.labels)
        standing = found.details["self_reported_robust"] = eligible.clone()
        found.details["stages_run"] = torch.zeros_like(found.queries)
        own_figures = {"clean": standing.float().mean().item()}
        with _contained(package, found, self.seed):
            # The package reseeds for each stage, so one stage at a time equals its own cascade.
            for number, stage in enumerate(stages):
                rows = (eligible if self.alone else standing).nonzero()[:, 0]
                returned = batch.originals.clone() if self.alone else found.images
                watched.begin(stage, part_of(progress, number, len(stages)), len(rows))
                if len(rows) and self.threat.eps > 0:
                    images, won = watched.attack_with(package, batch.take(rows))
                    returned[rows[won]] = images[won]
                    retired = won & standing[rows]
                    found.images[rows[retired]] = images[retired]
                    standing[rows[retired]] = False
                    # The package does not say which image a call is for: they share the cost.
                    found.gradients[rows] += watched.gradients // len(rows)
                    found.queries[rows] += watched.queries // len(rows)
                    found.details["stages_run"][rows] += 1
                verdict = job.judge(self.threat, batch, returned, (self.seed, batch.start))
                found.details[f"accuracy:{stage}"] = verdict.accuracy
                own_figures[stage] = standing.float().mean().item()
            checks.check_square_sr(own_figures, logger=package.logger)
        return found

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        recorder = Recorder(subject, job.defense.layout)
        found = self.search(job, job.batch(), progress, recorder)
        yield from recorder.steps()
        return found


def build_autoattack(model: Any, settings: AutoAttack, device: torch.device, width: int) -> Any:
    package = pyautoattack.AutoAttack(
        model,
        attacks=list(settings.stages) if settings.stages else None,
        device=device,
        eps=settings.threat.eps,
        norm=settings.threat.norm,
        seed=settings.seed,
        version=settings.version,
    )
    if restarts := settings.restarts:
        for part in (package.apgd, package.apgd_targeted, package.square):
            part.n_restarts = restarts
        fab, perturb = package.fab, package.fab.perturb

        def restarted(images: Tensor, labels: Tensor) -> Tensor:
            fab.n_restarts = restarts  # Only now, since the package resets it to 1 for FAB-T.
            return perturb(images, labels)

        fab.perturb = restarted
    for part in (package.apgd_targeted, package.fab):
        part.n_target_classes = min(part.n_target_classes, width - 1)
    return package


class _Listener(logging.Handler):
    def __init__(self, found: Candidates) -> None:
        super().__init__()
        self.found = found

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().partition(" See flags_doc.md")[0]
        self.found.log.append(message)
        # The class count is checked before the outputs are padded for DLR.
        if record.levelno >= logging.WARNING and "classes" not in message:
            self.found.warnings = list(
                dict.fromkeys([*self.found.warnings, f"AutoAttack: {message}"])
            )


@contextmanager
def _contained(attack: Any, found: Candidates, seed: int) -> Iterator[None]:
    """Undo what the package does to the process: generators, trace function and a module flag."""
    logger = logging.Logger("auto-attack")
    logger.addHandler(_Listener(found))
    attack.logger = attack.apgd.logger = attack.apgd_targeted.logger = logger
    # The draws' lock also keeps two runs from sharing the flag.
    with RandomStream("autoattack", seed).active(), cpu_by_default():
        tracing, flags = sys.gettrace(), dict(checks.funcs)
        checks.funcs.update(dict.fromkeys(flags, 0))
        try:
            yield
        finally:
            sys.settrace(tracing)
            checks.funcs.update(flags)


class _Watched(nn.Module):
    """The model as the package sees it. It counts and records every call."""

    def __init__(
        self, model: SafeCall, layout: Layout, folded: bool, recorder: Recorder | None
    ) -> None:
        super().__init__()
        self.model, self.layout, self.folded, self.recorder = model, layout, folded, recorder
        self.begin("", no_progress, 0)

    def begin(self, stage: str, progress: Progress, images: int) -> None:
        self.stage, self.progress = stage, progress
        self.expected_calls = _EXPECTED_CALLS.get(stage, 110) * (images // _BATCH_SIZE + 1)
        self.calls = self.gradients = self.queries = 0
        if self.recorder and stage:
            self.recorder.begin(STAGES[stage])

    def attack_with(self, package: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the stage returns, and which of those it counts as successes."""
        returned, won = batch.originals.clone(), torch.zeros_like(batch.labels, dtype=torch.bool)
        everything = [torch.arange(len(won), device=won.device)]
        for rows in self.layout.foldable_groups(batch.labels) if self.folded else everything:
            self.label, labels = batch.labels[rows[:1]], self.true_outputs(batch.labels[rows])
            returned[rows], won[rows] = _run_stage(
                package, self.stage, batch.originals[rows], labels
            )
        return returned, won

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        if self.calls % 20 == 0:
            self.progress(min(self.calls / self.expected_calls, 1), STAGES[self.stage])
        self.calls += 1
        self.gradients += len(images) * images.requires_grad
        self.queries += len(images) * (not images.requires_grad)
        if self.recorder:
            self.recorder.note(images, logits)
        return self.as_seen(logits, self.label.expand(len(images)))

    def true_outputs(self, labels: Tensor) -> Tensor:
        return labels if self.folded else self.layout.first_output(labels)

    def as_seen(self, logits: Tensor, labels: Tensor) -> Tensor:
        seen = self.layout.fold(logits, labels) if self.folded else logits
        # DLR reads the third and fourth largest outputs. Filler below the lowest never wins.
        missing = _DLR_OUTPUTS.get(self.stage, 0) - seen.shape[1]
        if missing > 0:
            filler = seen.detach().amin(1, keepdim=True) - 1
            seen = torch.cat([seen, filler.expand(-1, missing)], 1)
        return seen


def _run_stage(attack: Any, stage: str, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    attack.attacks_to_run, batch_size = [stage], _BATCH_SIZE
    while True:
        try:
            returned, outputs = attack.run_standard_evaluation(
                images, labels, batch_size=batch_size
            )
            return returned, outputs != labels
        except (RuntimeError, MemoryError) as error:
            batch_size = min(batch_size, len(images)) // 2
            if not is_out_of_memory(error) or not batch_size:
                raise
