"""The back end for torch's own programs: torch.export's and TorchScript."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from dawa_core.core.conforming import logits_in


class ExportedModule(nn.Module):
    """A program that takes at most `largest_batch` images, in `precision`."""

    def __init__(
        self,
        program: nn.Module,
        precision: torch.dtype,
        largest_batch: int | None,
        file_hash: str,
        widths: Collection[int],
    ) -> None:
        super().__init__()
        self.program, self.precision, self.largest_batch = program, precision, largest_batch
        self.weight_hash = file_hash  # A frozen program keeps its weights as constants.
        self.widths = widths
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        batches = images.to(self.precision).split(self.largest_batch or len(images))
        return torch.cat([logits_in(self.program(batch), self.widths) for batch in batches])

    def train(self, mode: bool = True) -> "ExportedModule":
        return self  # Its mode was fixed when it was exported, and torch refuses to change it.
