"""A network's float16 twin, for searching on an accelerator. It never decides a verdict.

float16 is eight times finer than bfloat16, and older cards have nothing else. What it lacks is
range, so each image's pull on the logits goes back through the twin at one size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dawa_core.backends.batchnorm import LayerPair, fuse_pairs, fused_weights
from dawa_core.backends.placement import frozen_copy

# It leaves a factor of a thousand up to float16's largest number, and a million down to its least.
_PULL = 64


class Twin(nn.Module):
    """A frozen copy in eval mode, with those batch norms folded in."""

    dtype = torch.float32

    def __init__(
        self,
        network: nn.Module,
        pairs: Sequence[LayerPair] = (),
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        super().__init__()
        self.pairs, self.training = list(pairs), False
        self.module = fuse_pairs(frozen_copy(network), self.pairs).requires_grad_(False)
        self.module.to(memory_format=memory_format)
        for layer in self.module.modules():
            if type(layer) in (nn.Conv2d, nn.Linear):  # Autocast would convert them at every call.
                layer.to(self.dtype)

    @torch.no_grad()
    def refresh(self, network: nn.Module) -> None:
        """Take over the network's present weights. It writes in place, as a CUDA graph needs."""
        present = network.state_dict()
        for pair in self.pairs:
            present[f"{pair[0]}.weight"], present[f"{pair[0]}.bias"] = fused_weights(network, pair)
        for name, own in self.module.state_dict().items():
            own.copy_(present[name])

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images)


class HalfTwin(Twin):
    """It takes and gives float32."""

    dtype = torch.float16

    def forward(self, images: Tensor) -> Tensor:
        entering = images.clone()  # The hook must go on a tensor of our own.
        if not entering.requires_grad:
            return self._logits(entering)
        sizes: list[Tensor] = []

        def to_one_size(pull: Tensor) -> Tensor:
            sizes.append(pull.abs().amax(1, keepdim=True).clamp(min=1e-30) / _PULL)
            return pull / sizes[-1]

        entering.register_hook(lambda gradient: gradient * sizes.pop()[..., None, None])
        logits = self._logits(entering)
        if logits.requires_grad:
            logits.register_hook(to_one_size)
        return logits

    def _logits(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.float16, cache_enabled=False):
            logits: Tensor = self.module(images)
        return logits.float()
