"""An audit in progress: the one state that every stage reads and adds to."""

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from dawa_core.attacks.base import Attack
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.outcomes import Outcomes, StageRecord
from dawa_core.attacks.results import Progress
from dawa_core.attacks.sweep import CUT_SHORT, Search, Store, Sweep
from dawa_core.audit.inspection import ONLY_A_BOUND, Inspection
from dawa_core.core.findings import Finding
from dawa_core.core.threat import Threat


class OutOfTimeError(Exception):
    """It ends a search, and then the audit."""


@dataclass
class AuditState:
    """It covers all the images, so what a stage decides depends on no chunk, order or process."""

    job: Job
    """With the model as it was given."""
    threat: Threat
    seed: int
    store: Store
    thorough: bool
    inspection: Inspection
    outcomes: Outcomes
    """Each image's worst verdict so far, with the findings and the stages' records."""
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    searched: Outcomes | None = None
    """The cascade's own outcomes, which say how close it came to each survivor."""
    decided: Outcomes | None = None
    """Those of the attack on every decision, if the model takes several."""
    checked: bool = False
    """The gradient has passed its checks."""
    slope_is_wrong: bool = False
    """It failed the one check that stays near the image."""
    jump: float = 0.0
    """The gap at which the label changes, on a model whose scores jump there."""
    rivals: dict[str, int] = field(default_factory=dict)
    """Each further attack that beat the audit, and on how many images."""
    broken_by_gradients: int = 0
    """Counted before the first black-box attack."""
    sweeps: int = 0
    _met: dict[str, Tensor] = field(default_factory=dict)
    """By a stage's name, the images that it has attacked. It may take several sweeps."""

    def among(self, wanted: Tensor) -> Tensor:
        """The places of those images, in an order that their pixels alone decide."""
        return self.job.order[wanted[self.job.order]]

    @property
    def standing(self) -> Tensor:
        """Whether an attack has anything left to take from each image."""
        return self.outcomes.accuracy > 0

    @property
    def broken(self) -> int:
        return int((self.outcomes.verdict.clean_correct & ~self.outcomes.robust).sum())

    def attack(
        self,
        name: str,
        search: Search,
        rows: Tensor,
        progress: Progress,
        size: int | None = None,
    ) -> Outcomes:
        """Search those images, and keep each worse verdict. Gives the search's own outcomes."""
        self.sweeps += 1
        label = f"{self.sweeps:02}-{'-'.join(re.findall('[a-z0-9]+', name.lower()))}"
        sweep = Sweep(label, self.job, self.threat, self.seed, self.store)
        size = size or self.store.chunk_size(self.job)
        own = Outcomes.pending(len(self.job))
        for chunk, part in sweep.run(partial(self._in_time, search), rows, size, progress):
            own.absorb(chunk, part)
            first = self.outcomes.verdict.is_pending[chunk] & part.verdict.clean_correct
            before = self.outcomes.robust[chunk] | first
            self.outcomes.absorb(chunk, replace(part, details={}, leads=None, warnings=[], log=[]))
            if not part.stages and (attacked := part.gradients + part.queries > 0).any():
                met = self._met.setdefault(name, torch.zeros_like(self.outcomes.robust))
                attacked, met[chunk] = attacked & ~met[chunk], attacked | met[chunk]
                record = StageRecord(
                    name,
                    attacked=int(attacked.sum()),
                    broken=int((before & ~self.outcomes.robust[chunk]).sum()),
                    gradients=int(part.gradients.sum()),
                    queries=int(part.queries.sum()),
                    seconds=part.seconds,
                )
                self.outcomes.add_stages([record])
            self.show()
            # The outcomes say so, and not the clock, since all processes must stop together.
            if CUT_SHORT in own.details and not self.outcomes.verdict.is_pending.any():
                raise OutOfTimeError
        return own

    def _in_time(self, search: Search, batch: Batch, progress: Progress) -> Candidates:
        def watch(done: float, stage: str) -> None:
            progress(done, stage)
            if time.monotonic() > self.deadline:
                raise OutOfTimeError

        if time.monotonic() <= self.deadline:
            with suppress(OutOfTimeError):
                return search(batch, watch)
        return cut_short(Candidates.of(batch.originals))

    def run(
        self,
        attack: Attack,
        rows: Tensor,
        progress: Progress,
        job: Job | None = None,
        size: int | None = None,
    ) -> Outcomes:
        """Another attack, under its title. By default it meets the model with its disguises off."""
        attack = replace(attack, threat=self.threat, seed=self.seed)
        search = partial(_in_passes, attack, self.inspection.job if job is None else job)
        return self.attack(attack.title, search, rows, progress, size)

    def distrust(self, code: str, evidence: str) -> None:
        """From here on, the figure is only a bound."""
        if opened := self.outcomes.finding(code):
            evidence = f"{opened.evidence} The gradient inside failed a check too. {evidence}"
        self.outcomes.note(Finding(code, evidence, ONLY_A_BOUND, is_bound=True))
        self.show()

    def show(self) -> None:
        if self.store.group.leads:
            self.store.show(self.outcomes)


def cut_short(found: Candidates) -> Candidates:
    found.details[CUT_SHORT] = found.unbroken
    return found


def _in_passes(attack: Attack, job: Job, batch: Batch, progress: Progress) -> Candidates:
    """An audit tells when an image broke by the passes spent on it, whatever the attack."""
    found = attack.search(job, batch, lambda done, _: progress(done, attack.title))
    found.success_at = found.gradients + found.queries + 1
    return found
