"""Names for weights and images that depend on their content alone."""

import hashlib

import torch
from torch import Tensor, nn

_VALUES_AT_A_TIME = 2**20


def weight_hash(module: nn.Module) -> str:
    """SHA-256 over the name, shape and bytes of every parameter and buffer.

    A part whose weights torch cannot see, such as an ONNX graph, adds its own `weight_hash`.
    """
    digest = hashlib.sha256()
    for part in module.modules():
        if isinstance(own := getattr(part, "weight_hash", None), str):
            digest.update(own.encode())
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def pixel_hash(images: Tensor) -> str:
    """SHA-256 over 8-bit levels, so that `x / 255` and `x * (1 / 255)` are one image."""
    digest = hashlib.sha256()
    for part in images.detach().split(max(1, _VALUES_AT_A_TIME // images.shape[1:].numel())):
        levels = part if part.dtype == torch.uint8 else (part.float() * 255).round().byte()
        digest.update(levels.cpu().contiguous().flatten().numpy().data)
    return digest.hexdigest()


def seeded_generator(*parts: object) -> torch.Generator:
    """A CPU generator of its own, whose stream depends on the parts and on nothing else."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest[:8], "little"))
