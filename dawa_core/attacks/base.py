"""What every attack is: typed options, a search, and the way from there to a result."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.results import AttackResult, Progress, Provenance
from dawa_core.attacks.steps import Step, Subject
from dawa_core.attacks.sweep import Store, Sweep
from dawa_core.core.threat import Threat
from dawa_core.support.devices import describe_device
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hash
from dawa_core.support.release import versions
from dawa_core.support.text import counted

Steps = Generator[Step, None, Candidates]
IN_MEMORY = Store()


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

    def check(self, job: Job) -> None:
        """Refuse options that do not fit the images, before any work."""

    def search(self, job: Job, batch: Batch, progress: Progress) -> Candidates:
        raise NotImplementedError

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        raise DawaError(f"{self.name} is several attacks and has no one trace. Use run_attack.")

    def chunk_size(self, job: Job, store: Store) -> int:
        return store.chunk_size(job)

    def outcomes(self, job: Job, progress: Progress, store: Store = IN_MEMORY) -> Outcomes:
        self.check(job)
        sweep = Sweep(self.name, job, self.threat, self.seed, store)
        with job.computing():
            outcomes, size = store.pending(job), job.whole_batch or self.chunk_size(job, store)
            order = job.order if job.whole_batch else job.everything
            for rows, part in sweep.run(partial(self.search, job), order, size, progress):
                outcomes.absorb(rows, part)
        self.conclude(job, outcomes)
        return outcomes

    def run(self, job: Job, progress: Progress) -> AttackResult:
        return self.result(job, self.outcomes(job, progress))

    def conclude(self, job: Job, outcomes: Outcomes) -> None:
        """Add what can be said once the referee has seen every image."""
        if count := int(outcomes.verdict.non_finite.sum()):
            outcomes.warnings.append(
                f"non-finite: NaN or infinity on {counted(count, 'image')}, counted as not robust."
            )
        if job.whole_batch and len(job) > 1 and not outcomes.finding("batch-dependent"):
            outcomes.warnings.append(
                "batch-dependent: the logits change with the batch, which this attack does not "
                "allow for. Run the audit."
            )
        if job.device != job.requested:
            outcomes.warnings.append(
                f"device: the model cannot run on {job.requested}, and ran on {job.device}."
            )

    def result(self, job: Job, outcomes: Outcomes) -> AttackResult:
        """As the library gives it: with its provenance, and where the caller's images are."""
        chosen = {name: getattr(self, name) for name in vars(self) if name in self.options}
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in chosen.items()}
        provenance = Provenance(
            defense=job.defense.name,
            weight_hash=job.defense.weight_hash,
            images=len(job),
            pixel_hash=pixel_hash(job.data.pixels),
            settings={"attack": self.name, **vars(self.threat), "seed": self.seed, **plain},
            device=describe_device(job.device),
            versions=versions(),
            outputs=str(job.defense.layout),
        )
        result = AttackResult(**vars(outcomes.to(job.data.pixels.device)), provenance=provenance)
        if job.one_image:
            result.adversarial = result.adversarial[0]
        return result


def _checked(name: str, value: Any, least: float | None = None, most: float = math.inf) -> float:
    if least is not None:
        if not isinstance(value, Integral) or not least <= int(value) < 2**63:
            raise DawaError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        return int(value)  # NumPy's 0 must seed the same run as Python's.
    if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        bounds = "zero or above" if math.isinf(most) else f"from 0 to {most}"
        raise DawaError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)
