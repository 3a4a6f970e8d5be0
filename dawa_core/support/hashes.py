"""Names for weights and images that depend on their content alone."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

_VALUES_AT_A_TIME = 2**20
_LOW_32_BITS = 2**32 - 1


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
    for levels in _as_levels(images):
        digest.update(levels.data)
    return digest.hexdigest()


def pixel_hashes(images: Tensor) -> list[str]:
    """One for each image of a batch."""
    return [hashlib.sha256(row.data).hexdigest() for part in _as_levels(images) for row in part]


def in_hash_order(images: Tensor, labels: Tensor) -> Tensor:
    """The images' places, in an order that depends on nothing but the images and their labels."""
    keys = list(zip(pixel_hashes(images), labels.tolist(), strict=True))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return torch.tensor(order, dtype=torch.long, device="cpu")


def _as_levels(images: Tensor) -> Iterator[np.ndarray]:
    for part in images.detach().split(max(1, _VALUES_AT_A_TIME // images.shape[1:].numel())):
        yield _levels(part).cpu().contiguous().numpy()


def _levels(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images.float() * 255).round().byte()


def pixel_noise(images: Tensor, count: int, *parts: object) -> Tensor:
    """A row of values for each image, uniform in (-1, 1), from its levels and the parts alone.

    It hashes whole numbers on the images' own device, so every device gives the same values.
    """
    levels, salt = _levels(images).flatten(1), seeded_generator(*parts).initial_seed()
    places = torch.arange(max(count, levels.shape[1]), device=images.device)
    places = _scrambled(_scrambled(places) ^ (salt & _LOW_32_BITS))
    names = (levels * places[: levels.shape[1]]).sum(1, keepdim=True) + (salt >> 32)
    bits = _scrambled(_scrambled(names & _LOW_32_BITS) ^ places[:count]) >> 9
    return (bits.float() + 0.5) / 2**22 - 1


def _scrambled(values: Tensor) -> Tensor:
    """One 32-bit number for another, each of whose bits depends on all of the first's."""
    for _ in range(2):
        values = (values ^ (values >> 16)) * 0x45D9F3B & _LOW_32_BITS
    return values ^ (values >> 16)


def seeded_generator(*parts: object) -> torch.Generator:
    """A CPU generator of its own, whose stream depends on the parts and on nothing else."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest[:8], "little"))
