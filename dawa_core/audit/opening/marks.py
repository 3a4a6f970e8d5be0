"""What a shadow knows of a model's tensors and layers."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

Layer = tuple[tuple[int, ...], int]
"""A weight's shape, and its place among those of that shape. Both survive copying the model."""


class Passage(Enum):
    """How the gradient gets from the core back to the input."""

    FOLLOW = "follow"
    """Through the model's own operations, with bridges only where they have no gradient."""
    SKIP = "skip"
    """The same, but past any step that changes its input only a little."""
    STRAIGHT = "straight"
    """Over one bridge."""
    SOFT = "soft"
    """Through the model's own operations, with a slope for its comparisons too."""


@dataclass(frozen=True)
class Mark:
    """What we know of a tensor that descends from the input."""

    twin: Tensor
    layers: frozenset[Layer] = frozenset()
    """Those that it went through since it last was a picture."""
    entry: tuple[int, tuple[int, ...]] | None = None
    """The step at which it entered the first of them, and its shape there."""
    last: Layer | None = None
    """The layer that it came from, until that has given a row of scores."""
    readout: "Readout | None" = None


@dataclass
class Readout:
    """Rows of scores that a layer gave: logits, unless further layers follow."""

    layer: Layer
    mark: Mark
    step: int

    @property
    def scores(self) -> Tensor:
        return self.mark.twin.flatten(1)


@dataclass(frozen=True)
class Rows:
    """How the rows that a core sees, over all its calls in one pass, belong to the images."""

    each: int = 1
    interleaved: bool = False

    def images(self, start: int, count: int, total: int, device: torch.device) -> Tensor:
        places = torch.arange(start, start + count, device=device)
        return (places // self.each if self.interleaved else places) % total
