"""What every attack is: typed options, a search, and the way from there to the referee."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.results import AttackResult, Progress, Provenance, part_of, versions
from dawa_core.attacks.steps import Step, Subject
from dawa_core.core.referee import verify
from dawa_core.core.threat import Threat
from dawa_core.support.batching import CHUNK_IMAGES, chunk_size
from dawa_core.support.devices import describe_device
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hash
from dawa_core.support.text import counted

Steps = Generator[Step, None, Candidates]


def option(default: Any, **limits: float) -> Any:
    """A field that users may set. `least` makes it a whole number, and `most` a real one."""
    return field(default=default, metadata={"limits": limits})


@dataclass(frozen=True, kw_only=True)
class Attack:
    name: str = ""
    title: str = ""
    threat: Threat = Threat()  # noqa: RUF009 - frozen
    seed: int = option(0, least=0)
    sees_sink: bool = True
    """False for an attack that takes leaving output y for a success."""

    norms: ClassVar[tuple[str, ...]] = ("Linf", "L2")
    effort: ClassVar[float] = 1
    """Against 100 steps of PGD, only so that the time left is not wildly off."""
    chunk_images: ClassVar[int] = CHUNK_IMAGES

    def __post_init__(self) -> None:
        for declared in fields(self):
            limits, value = declared.metadata.get("limits"), getattr(self, declared.name)
            if limits and (value is not None or declared.default is not None):
                object.__setattr__(self, declared.name, _checked(declared.name, value, **limits))

    @property
    def options(self) -> frozenset[str]:
        return frozenset(f.name for f in fields(self) if "limits" in f.metadata) - {"seed"}

    def suited_to(self, job: Job) -> Self:
        """With the options that its authors advise for such a model."""
        return self

    def search(self, job: Job, batch: Batch, progress: Progress) -> Candidates:
        raise NotImplementedError

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        raise DawaError(f"{self.name} is several attacks and has no one trace. Use run_attack.")

    def chunks(self, job: Job) -> list[Tensor]:
        """The places of the images that are searched together."""
        count = math.ceil(len(job.attackable) / chunk_size(job.images, self.chunk_images))
        return list(job.attackable.tensor_split(count)) if count else []

    def run(self, job: Job, progress: Progress) -> AttackResult:
        started = time.perf_counter()
        with job.computing():
            found, chunks = self.nothing_found(job), self.chunks(job)
            for number, rows in enumerate(chunks):
                watch = part_of(progress, number, len(chunks))
                found.merge(self.search(job, job.batch(rows), watch), rows)
            progress(1, "Refereeing")
            return self.conclude(job, found, started)

    def nothing_found(self, job: Job) -> Candidates:
        return Candidates.of(job.images.to(torch.promote_types(job.images.dtype, torch.float32)))

    def conclude(self, job: Job, found: Candidates, started: float) -> AttackResult:
        """Hand the candidates to the referee, whose verdict is final."""
        defense, threat = job.defense, self.threat
        verdict = verify(
            defense, job.images, job.labels, found.images, threat.eps, threat.norm, self.seed
        )
        warnings = list(found.warnings)
        if count := int(verdict.non_finite.sum()):
            warnings.append(
                f"non-finite: NaN or infinity on {counted(count, 'image')}, counted as not robust."
            )
        if job.device != job.tuner.requested:
            warnings.append(
                f"device: the model cannot run on {job.tuner.requested}, and ran on {job.device}."
            )
        wrong_when_clean = ~verdict.clean_correct & ~verdict.non_finite
        success_at = found.success_at.masked_fill(verdict.robust, -1)
        return AttackResult(
            adversarial=found.images[0] if job.one_image else found.images,
            verdict=verdict,
            success_at=success_at.masked_fill(wrong_when_clean, 0),
            gradients=found.gradients,
            queries=found.queries,
            details=found.details,
            log=found.log,
            warnings=warnings,
            seconds=time.perf_counter() - started,
            provenance=self._provenance(job),
        )

    def _provenance(self, job: Job) -> Provenance:
        chosen = {f.name: getattr(self, f.name) for f in fields(self) if f.name in self.options}
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in chosen.items()}
        return Provenance(
            defense=job.defense.name,
            weight_hash=job.defense.weight_hash,
            images=len(job.images),
            pixel_hash=pixel_hash(job.images),
            settings={"attack": self.name, **vars(self.threat), "seed": self.seed, **plain},
            device=describe_device(job.device),
            versions=versions(),
            outputs=str(job.defense.layout),
        )


def _checked(name: str, value: Any, least: float | None = None, most: float = math.inf) -> float:
    if least is not None:
        if not isinstance(value, Integral) or not least <= int(value) < 2**63:
            raise DawaError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        return int(value)  # NumPy's 0 must seed the same run as Python's.
    if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        bounds = "zero or above" if math.isinf(most) else f"from 0 to {most}"
        raise DawaError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)
