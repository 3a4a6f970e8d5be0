"""What a set of weights was recognised as, and what its keys leave open."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

Variant = dict[str, str]
"""One value for each setting that keys cannot reveal, as the text of its option."""

Choices = dict[str, tuple[str, ...]]
"""For each setting, the values that occur, the usual one first."""

OTHER_ARCHITECTURE = (
    "Build it in Python, and start the command or the dashboard with "
    "--defense package.module:function."
)


@dataclass(frozen=True)
class Architecture:
    name: str
    channels: int
    outputs: int
    choices: Choices
    """Has every setting that applies to it."""
    build: Callable[[Variant], nn.Module]
    """Frozen, in eval mode and without its input normalisation. All variants share tensors."""
    has_strided_stem: bool = False
    """A library's that halves the image at once, which people undo for small images."""
    hidden_parameters: int = 0
    """How many it has, if it is a program whose layers torch cannot see."""


def count_parameters(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())
