"""The one chunk loop: search some images, referee what was found, and store it.

The library, the commands and the pages all go through it, with one image as with 50,000.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.outcomes import Outcomes, no_pixels
from dawa_core.attacks.results import Progress, span
from dawa_core.core.threat import Threat
from dawa_core.support.batching import chunk_size
from dawa_core.support.devices import CPU
from dawa_core.support.errors import DawaError
from dawa_core.support.process_group import ProcessGroup

Search = Callable[[Batch, Progress], Candidates]
CUT_SHORT = "cut short"
"""The detail by which a search says that it ran out of time, and must not be stored."""


class Chunk(NamedTuple):
    name: str
    rows: Tensor
    """Its images' places in the job."""
    start: int
    """How many images of its sweep come before it."""


@dataclass(frozen=True)
class Store:
    """Where a run's chunks go. This one is the library's, and keeps none. A run folder's does."""

    chunk: int | None = None
    """The user's own chunk size."""
    keeps_images: bool = True
    group: ProcessGroup = field(default_factory=ProcessGroup)

    def chunk_size(self, job: Job) -> int:
        share = math.ceil(len(job) / self.group.size)
        return job.whole_batch or self.chunk or chunk_size(job.data.pixels, job.device, share)

    def recall(self, chunk: Chunk) -> Outcomes | None:
        """What an earlier command stored of it, if that is whole."""
        return None

    def keep(self, chunk: Chunk, outcomes: Outcomes) -> None:
        """Store a chunk."""

    def show(self, so_far: Outcomes) -> None:
        """Let others see how the run stands."""

    def pending(self, job: Job) -> Outcomes:
        """The outcomes that a run starts from."""
        if not self.keeps_images:
            return Outcomes.pending(len(job))
        pixels = job.data.pixels
        room = pixels.new_empty(
            pixels.shape, dtype=torch.promote_types(pixels.dtype, torch.float32)
        )
        return Outcomes.pending(len(job), room)


@dataclass(frozen=True)
class Sweep:
    """One search over some of a job's images."""

    name: str
    job: Job
    threat: Threat
    seed: int
    store: Store

    def run(
        self, search: Search, rows: Tensor, size: int, progress: Progress
    ) -> Iterator[tuple[Tensor, Outcomes]]:
        """Each chunk's rows and outcomes. Processes take a chunk each, and share what they get."""
        job, store, group = self.job, self.store, self.store.group
        chunks = [
            Chunk(f"{self.name}-{number:04}", rows[start : start + size], start)
            for number, start in enumerate(range(0, len(rows), size))
        ]
        if len(set(group.gather((self.name, len(rows), size)))) > 1:
            raise DawaError("The processes see the model differently. Give them like hardware.")
        for first in range(0, len(chunks), group.size):
            turn = chunks[first : first + group.size]
            stored = [group.leader(partial(store.recall, chunk)) for chunk in turn]
            mine = None
            if group.rank < len(turn) and stored[group.rank] is None:
                chunk, started = turn[group.rank], time.perf_counter()
                watch = span(progress, first / len(chunks), (first + len(turn)) / len(chunks))
                found = Candidates.of(job.data.images(chunk.rows))
                if len(attackable := job.clean.attackable[chunk.rows].nonzero()[:, 0]):
                    found.merge(search(job.batch(chunk.rows[attackable]), watch), attackable)
                watch(1, "Refereeing")
                mine = self.judge(chunk.rows, found, chunk.start)
                mine.seconds = time.perf_counter() - started
            for chunk, old, new in zip(turn, stored, group.gather(mine), strict=False):
                if new is not None and group.leads and CUT_SHORT not in new.details:
                    store.keep(chunk, new)
                part = old if new is None else new
                assert part is not None
                yield chunk.rows, part

    def judge(self, rows: Tensor, found: Candidates, start: int = 0) -> Outcomes:
        """Hand the candidates to the referee, whose verdict is final."""
        batch = self.job.batch(rows)
        verdict = self.job.judge(self.threat, batch, found.images, (self.seed, start)).to(CPU)
        wrong_when_clean = ~verdict.clean_correct & ~verdict.non_finite
        success_at = found.success_at.cpu().masked_fill(verdict.robust, -1)
        return Outcomes(
            adversarial=found.images.cpu() if self.store.keeps_images else no_pixels(len(rows)),
            verdict=verdict,
            success_at=success_at.masked_fill(wrong_when_clean, 0),
            gradients=found.gradients.cpu(),
            queries=found.queries.cpu(),
            moved=found.moved.cpu(),
            nan_gradient=found.nan_gradient.cpu(),
            details={name: values.cpu() for name, values in found.details.items()},
            leads=found.leads,
            stages=found.stages,
            log=found.log,
            warnings=found.warnings,
        )
