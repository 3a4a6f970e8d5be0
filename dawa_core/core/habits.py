"""What a few first calls show about somebody's module."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dawa_core.core.calling import SafeCall, device_of, named_by, needs_float32_copy
from dawa_core.core.conforming import conformed
from dawa_core.core.memory import REPEATS, Forgetful, Snapshot, remembers
from dawa_core.support.errors import ModelError
from dawa_core.support.hashes import seeded_generator

# As a share of the logits' spread. A scale that dynamic quantization shares does less.
_BATCH_EFFECT = 0.15


@dataclass(frozen=True)
class Habits:
    network: nn.Module
    """The module, inside whatever makes it give one row of logits for each image, and forget."""
    call: SafeCall
    named: tuple[nn.Module, ...]
    width: int

    def still_hold_for(self, module: nn.Module) -> bool:
        """Its owner may have moved it, or given its function another network.

        A float32 copy would miss any change to the weights, so it is made anew each time.
        """
        is_in_place = device_of(module, *self.call.outsiders) in (None, self.call.device)
        is_own = self.call.module is self.network and not needs_float32_copy(module)
        return is_in_place and is_own and self.named == named_by(module)


def find_habits(
    module: nn.Module, images: Tensor, widths: Collection[int], reset: Callable[[], object] | None
) -> Habits:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ModelError(
            "The model has lazy layers with no weights yet. Load them, or call it once."
        )
    as_found, learns = Snapshot(module), False
    try:
        network, call = conformed(Forgetful(module, reset) if reset else module, images, widths)
        forgets = not reset and bool(as_found.changed()) and remembers(module, call, images[:1])
    except ModelError as error:
        # It may train itself, which it cannot do while we keep its weights frozen.
        if reset or "grad" not in str(error.__cause__):
            raise
        forgets = learns = True
    if forgets:
        as_found.restore()
        network, call = conformed(Forgetful(module, learns=learns), images, widths)

    depends, width = _beside_two_companions(call, images)
    return Habits(network, replace(call, depends_on_batch=depends), named_by(module), width)


def _beside_two_companions(call: SafeCall, images: Tensor) -> tuple[bool, int]:
    """Whether an image's logits differ beside a bright one and a dark one, and their number."""
    noise = torch.rand(2, *images.shape[1:], generator=seeded_generator("habits"), device="cpu")
    image, companion = noise.to(images.device)
    pairs = [torch.stack([image, other]) for other in (1 - companion / 4, companion / 4)]

    def answers() -> Tensor:
        return torch.stack([call.seeded("habits")(pair) for pair in pairs]).nan_to_num(0, 0, 0)

    first = answers()
    differ = (first[0, 0] - first[1, 0]).abs().max() > _BATCH_EFFECT * first.std(2).max()
    # One with a generator of its own differs from itself, and is only randomized.
    return bool(differ) and all(answers().equal(first) for _ in range(REPEATS)), first.shape[2]
