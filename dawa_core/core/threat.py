"""The threat model: how far an attack may move an image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hashes, pixel_noise, seeded_generator

DEFAULT_EPS = {"Linf": 8 / 255, "L2": 0.5, "L1": 12.0}
NORM_SYMBOLS = {"Linf": "L∞", "L2": "L2", "L1": "L1"}
_ORDERS = {"L2": 2, "L1": 1}
ROUNDING = 1e-6
_LARGEST_EPS = 1e8


@dataclass(frozen=True)
class Threat:
    """The ball of radius `eps` around each original image, within [0, 1]."""

    norm: str = "Linf"
    eps: float = 8 / 255

    @classmethod
    def of(cls, eps: float | str | None = None, norm: str = "Linf") -> "Threat":
        """Check what a user gave. `eps` may be text such as `8/255`, `0.031` or `0,031`."""
        spellings = {name.lower(): name for name in DEFAULT_EPS} | {"l∞": "Linf", "inf": "Linf"}
        if str(norm).strip().lower() not in spellings:
            raise DawaError(f"Unknown norm {norm!r}. Choose Linf, L2 or L1.")
        norm = spellings[str(norm).strip().lower()]
        value = DEFAULT_EPS[norm] if eps is None else _read_number(eps)
        if not 0 <= value < math.inf:
            raise DawaError(f"ε must be a finite number, zero or above, not {value:g}.")
        if norm != "Linf" and value > _LARGEST_EPS:
            raise DawaError(
                f"ε = {value:g} is more than any two images are apart. Try {DEFAULT_EPS[norm]:g}."
            )
        # ε = 1 allows any image, so someone who types a bare 1 means one level.
        typed_one = value == 1 and isinstance(eps, str) and "/" not in eps
        if norm == "Linf" and (value > 1 or typed_one):
            hint = f"did you mean {value:g}/255?" if value <= 255 else "try 8/255."
            raise DawaError(f"ε = {value:g} spans all of [0, 1]: {hint}")
        return cls(norm, abs(value))

    def __str__(self) -> str:
        both = f" = {self.eps:.4f}" if self.norm == "Linf" else ""
        return f"{NORM_SYMBOLS[self.norm]} ε = {self.format(self.eps)}{both}"

    @property
    def scale(self) -> int:
        """Distances are shown times this: L∞ in 8-bit levels, the others as they are."""
        return 255 if self.norm == "Linf" else 1

    def format(self, distance: float) -> str:
        return f"{round(distance * 255, 2):g}/255" if self.norm == "Linf" else f"{distance:.4g}"

    @property
    def limit(self) -> float:
        """The largest distance that is in budget, with room for float rounding."""
        return self.eps + ROUNDING * max(1, self.eps)

    def widest(self, images: Tensor) -> float:
        """The distance from black to white, which allows any image of this size."""
        return 1.0 if self.norm == "Linf" else images.shape[1:].numel() ** (1 / _ORDERS[self.norm])

    def distance(self, images: Tensor, originals: Tensor) -> Tensor:
        return self._length(images - originals).flatten()

    def allows(self, images: Tensor, originals: Tensor) -> Tensor:
        """Whether each image is in budget: within ε of its original, and in [0, 1]."""
        in_range = ((images >= -ROUNDING) & (images <= 1 + ROUNDING)).flatten(1).all(1)
        return in_range & (self.distance(images, originals) <= self.limit)

    def projector(self, originals: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` for repeated use. It may overwrite its argument."""
        if self.norm != "Linf":
            return _IntoBall(self, originals)
        return _IntoBox((originals - self.eps).clamp_(min=0), (originals + self.eps).clamp_(max=1))

    def project(self, images: Tensor, originals: Tensor) -> Tensor:
        if self.norm == "Linf":
            return self.projector(originals)(images.clone())
        change = images - originals
        if self.norm == "L2":
            change *= (self.eps / self._length(change).clamp(min=1e-30)).clamp(max=1)
        else:
            change = _shrink_into_l1_ball(change, self.eps)
        return (originals + change).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along the gradient."""
        if self.norm == "Linf":
            return gradient.sign()  # 0 for NaN.
        gradient = gradient.nan_to_num(0, 0, 0)
        # Scaled first, since the squares of a saturated model's gradient underflow.
        gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
        return gradient / self._length(gradient).clamp(min=1e-6)

    def random_start(self, originals: Tensor, seed: int, restart: int) -> Tensor:
        """Uniform in the ball. An image's start depends on its pixels, and not on its batch."""
        draw = self._drawn_one_by_one if originals.is_cpu else self._drawn_all_at_once
        return self.project(originals + self.eps * draw(originals, seed, restart), originals)

    def _drawn_one_by_one(self, originals: Tensor, seed: int, restart: int) -> Tensor:
        """In the unit ball. The recorded runs rest on these very bits."""
        noise = torch.empty(originals.shape, dtype=torch.float32, device="cpu")
        for row, name in zip(noise, pixel_hashes(originals), strict=True):
            generator = seeded_generator("start", seed, name, restart)
            if self.norm == "Linf":
                row.uniform_(-1, 1, generator=generator)
            else:
                radius = row.new_empty(()).uniform_(generator=generator) ** (1 / row.numel())
                row.normal_(generator=generator).mul_(radius / row.norm())
        return noise

    def _drawn_all_at_once(self, originals: Tensor, seed: int, restart: int) -> Tensor:
        """The same distribution, for an accelerator, which would wait for a loop over images."""
        size = originals.shape[1:].numel()
        uniform = pixel_noise(originals, size + 1, "start", seed, restart)
        noise = uniform[:, :size]
        if self.norm != "Linf":
            normal, radius = noise.erfinv(), uniform[:, size:].abs() ** (1 / size)
            noise = normal * (radius / normal.norm(dim=1, keepdim=True))
        return noise.reshape(originals.shape)

    def _length(self, change: Tensor) -> Tensor:
        if self.norm == "Linf":
            return change.abs().amax((1, 2, 3), keepdim=True)
        # torch's sum adds in a cascade. Its norm does not, and drifts past the rounding allowance.
        order = _ORDERS[self.norm]
        return change.abs().pow(order).sum((1, 2, 3), keepdim=True).pow(1 / order)


@dataclass(frozen=True)
class _IntoBox:
    lower: Tensor
    upper: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return images.clamp_(self.lower, self.upper)


@dataclass(frozen=True)
class _IntoBall:
    threat: Threat
    originals: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return self.threat.project(images, self.originals)


# They are no closures, so that a replay finds their tensors.
register_dataclass(_IntoBox)
register_dataclass(_IntoBall)


def _read_number(value: object) -> float:
    try:
        if isinstance(value, Real | Tensor):
            return float(value)
        above, slash, below = str(value).replace(",", ".").partition("/")
        return float(above) / (float(below) if slash else 1)
    except (ValueError, RuntimeError, ZeroDivisionError):
        raise DawaError(f"Cannot read ε from {str(value)[:40]!r}. Write 8/255 or 0.031.") from None


def _shrink_into_l1_ball(change: Tensor, radius: float) -> Tensor:
    """The Euclidean projection: take the same amount off every value's size."""
    sizes = change.abs().flatten(1).sort(descending=True).values
    counts = torch.arange(1, sizes.shape[1] + 1, device=change.device)
    cut = ((sizes.cumsum(1) - radius) / counts).amax(1).clamp(min=0)
    return change.sign() * (change.abs() - cut.view(-1, 1, 1, 1)).clamp(min=0)
