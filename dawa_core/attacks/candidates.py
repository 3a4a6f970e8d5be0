"""What an attack has found so far. Nothing here has been refereed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

from dawa_core.attacks.outcomes import Leads, StageRecord

_COSTS = ("gradients", "queries")
_FLAGS = ("moved", "nan_gradient")


@dataclass
class Candidates:
    """For each image, its first break or else its lowest margin, and what the search cost."""

    images: Tensor
    margin: Tensor
    success_at: Tensor
    """The iteration or query of the first break, -1 with none."""
    gradients: Tensor
    queries: Tensor
    moved: Tensor
    """Whether any of its gradients pointed anywhere."""
    nan_gradient: Tensor
    details: dict[str, Tensor] = field(default_factory=dict)
    leads: Leads | None = None
    stages: list[StageRecord] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, images: Tensor) -> "Candidates":
        """With no margin, no break and no cost yet."""
        zeros = torch.zeros(len(images), dtype=torch.long, device=images.device)
        margin = torch.full_like(zeros, torch.inf, dtype=torch.float32)
        precision = torch.promote_types(images.dtype, torch.float32)
        own = images.to(precision, copy=True, memory_format=torch.contiguous_format)
        return cls(own, margin, zeros - 1, zeros.clone(), zeros.clone(), zeros > 0, zeros > 0)

    @property
    def unbroken(self) -> Tensor:
        return self.success_at < 0

    def __getitem__(self, rows: Tensor) -> "Candidates":
        tensors: list[Any] = [v[rows] for v in vars(self).values() if isinstance(v, Tensor)]
        return Candidates(*tensors)

    def merge(self, part: "Candidates", rows: Tensor) -> None:
        """Take in another search of some of the images: its better finds, and its costs."""
        here = self.images.device
        rows = rows.to(here)
        success_at, margin = part.success_at.to(here), part.margin.to(here)
        first_break = self.unbroken[rows] & (success_at >= 0)
        better = first_break | (margin <= self.margin[rows])
        found = part.images.to(self.images)
        self.images[rows] = found.where(better.view(-1, 1, 1, 1), self.images[rows])
        self.margin[rows] = margin.where(better, self.margin[rows])
        self.success_at[rows] = success_at.where(first_break, self.success_at[rows])
        self.add_costs(part, rows)
        for name, values in part.details.items():
            self.details.setdefault(name, values.new_zeros(len(self.images), device=here))
            self.details[name][rows] = values.to(here)
        self.leads = part.leads or self.leads
        self.stages += part.stages
        self.log += part.log
        self.warnings = list(dict.fromkeys(self.warnings + part.warnings))

    def add_costs(self, part: "Candidates", rows: Tensor) -> None:
        """And what its gradients were like. A row may be named more than once."""
        for name in (*_COSTS, *_FLAGS):
            whole = getattr(self, name)
            added = getattr(part, name).to(whole.device, torch.long)
            whole.copy_(whole.long().index_add(0, rows, added))


register_dataclass(Candidates)  # So that a replay finds its tensors.
