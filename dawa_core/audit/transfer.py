"""Transfer: images made on a bundled model with the same classes, and tried on the real one."""

from dataclasses import dataclass

import torch

from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.job import Batch, Job
from dawa_core.attacks.results import Progress, part_of
from dawa_core.audit.walks import falling_margin
from dawa_core.backends.model import TorchModel
from dawa_core.backends.wrappers import Confirmed
from dawa_core.core.defense import Defense
from dawa_core.core.goal import Loss
from dawa_core.models.loading import load_defense

# Robust models fool robust models, and plain ones plain ones.
_SOURCES = {
    10: ("cifar10/pgd-at", "cifar10/undefended", "cifar10/pgd-at+ducat"),
    100: ("cifar100/pgd-at", "cifar100/pgd-at+ducat"),
}


def sources_for(job: Job) -> list[Defense]:
    """Where the classes have no names, their number and the images' size must do."""
    count = job.defense.num_classes
    names = _SOURCES.get(count, ()) if job.data.pixels.shape[1:] == (3, 32, 32) else ()
    unnamed = job.defense.class_names == list(map(str, range(count)))
    sources = (load_defense(name, device=job.device) for name in names)
    return [each for each in sources if unnamed or each.class_names == job.defense.class_names]


@dataclass(frozen=True, kw_only=True)
class Transfer(GradientAttack):
    sources: list[Defense]
    loss: Loss = falling_margin

    def search(
        self, job: Job, batch: Batch, progress: Progress, model: object = None
    ) -> Candidates:
        found, real = Candidates.of(batch.originals), job.model.real_model(self.seed)
        for number, source in enumerate(self.sources):
            if len(rows := found.unbroken.nonzero()[:, 0]):
                guide = TorchModel(source.call(batch.originals), source.layout, job.model.batcher)
                watch = part_of(progress, number, len(self.sources))
                part = super().search(job, batch.take(rows), watch, Confirmed(guide, real))
                part.margin[~part.unbroken] = -torch.inf  # Two sources' margins do not compare.
                found.merge(part, rows)
        return found
