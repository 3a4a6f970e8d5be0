"""Faster private copies of a model, used only where they behave the same."""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from dawa_core.backends.batchnorm import find_fusable_pairs, fuse_pairs
from dawa_core.backends.half import HalfTwin
from dawa_core.backends.placement import frozen_copy
from dawa_core.backends.probing import Behaviour, behaviour
from dawa_core.core.borrowing import evaluating
from dawa_core.core.calling import SafeCall
from dawa_core.support.devices import has_fast_bfloat16
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

# On the logits and on the gradient. Rounding flips the odd ReLU, which moves a gradient far more.
_SAME, _SAME_IN_FLOAT16, _SAME_IN_BFLOAT16 = (1e-4, 2e-2), (0.01, 0.2), (0.03, 0.3)
_ARRANGEMENTS = (torch.channels_last, torch.contiguous_format)


def sped_up(placed: SafeCall, probe: Tensor, expected: Behaviour) -> SafeCall:
    """With batch norm fused into the convolutions, and channels last, as far as each works."""
    # cuDNN's kernels for channels last are those of the tensor cores, which true float32 forgoes.
    arrangements = [torch.contiguous_format] if probe.is_cuda else _ARRANGEMENTS
    for fusing, arranged in product((True, False), arrangements):
        try:
            private = frozen_copy(placed.module)
            if fusing:
                with RandomStream("pairs").active(), evaluating(*placed.outsiders):
                    fuse_pairs(private, find_fusable_pairs(private, probe[:1]))
            private.to(memory_format=arranged)
            call = replace(placed, module=private, memory_format=arranged, private=True)
            found = behaviour(call, probe)
        except Exception:  # Anybody's module may refuse to be copied or converted, in any way.
            continue
        if found.agrees_with(expected, *_SAME):
            return call
    return placed


def in_float16(exact: SafeCall, probe: Tensor, expected: Behaviour) -> SafeCall | None:
    """For an accelerator. None if the answers or the gradient would differ."""
    for arranged in _ARRANGEMENTS:
        try:
            twin = HalfTwin(exact.module, memory_format=arranged)
            call = replace(exact, module=twin, memory_format=arranged, private=True)
            found = behaviour(call, probe)
        except Exception:  # As above.
            continue
        if found.agrees_with(expected, *_SAME_IN_FLOAT16):
            return call
    return None


class _InBfloat16(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.module(images)


def in_bfloat16(exact: SafeCall, probe: Tensor, expected: Behaviour) -> SafeCall | None:
    """For a CPU. None where it gains nothing, or the gradient would point elsewhere."""
    if not has_fast_bfloat16(probe.device):
        return None
    rough = replace(exact, module=_InBfloat16(exact.module))
    try:
        found = behaviour(rough, probe)
    except DawaError:
        return None
    return rough if found.agrees_with(expected, *_SAME_IN_BFLOAT16) else None
