"""Making a model give one row of logits for each of any number of images, as attacks expect."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dawa_core.core.calling import Forward, SafeCall
from dawa_core.core.layout import Layout
from dawa_core.support.errors import DawaError

_USUAL_BATCHES = (1, 2, 4, 8, 10, 16, 32, 50, 64, 100, 128)


def conformed(
    module: nn.Module, images: Tensor, widths: Collection[int] = ()
) -> tuple[nn.Module, SafeCall]:
    """The module itself if it conforms, else inside the wrappers that it needs. And its call."""
    sizes = dict.fromkeys((1, len(images), *_USUAL_BATCHES))
    two, errors = images[[0, -1]].detach(), []
    unpacked = _Unpacked(module, widths)
    for form in (module, unpacked, *(FixedBatch(module, size, widths) for size in sizes)):
        try:
            call = SafeCall.of(form, two)
            trial = call.seeded("conforming")
            if trial(two[:1]).shape[1] > 1:
                return form, call
            both = TwoClasses(form, two, trial)
            return both, SafeCall.of(both, two)
        except DawaError as error:
            errors.append(error)
    raise errors[0]


def fitting_widths(num_classes: int | None, layout: Layout | None) -> tuple[int, ...]:
    """How many logits a model may have. Empty where nothing is known."""
    widths: tuple[int, ...] = ()
    if layout is not None:
        widths = (layout.width,)
    elif num_classes:
        widths = (num_classes, 2 * num_classes)
    return (*widths, 1) if widths[:1] == (2,) else widths


def logits_in(result: Any, widths: Collection[int] = ()) -> Any:
    """Of several outputs, the one named for logits, else the first of those that fit best."""
    result = getattr(result, "logits", result)
    if isinstance(result, Mapping):
        named = [result[name] for name in result if "logit" in str(name).lower()]
        result = named or list(result.values())
    if isinstance(result, tuple | list):
        return max(result, key=lambda output: _fit(output, widths))
    return result


def _fit(output: Any, widths: Collection[int]) -> int:
    """From 0, for a loss, a class number or a feature map, to 3, for rows of a fitting width."""
    lengths = tuple(getattr(output, "shape", None) or ())
    if not lengths or "float" not in str(output.dtype):
        return 0
    row = [length or 1 for length in lengths[1:]]
    if sum(length > 1 for length in row) > 1:
        return 0
    if math.prod(row) in widths:
        return 3
    is_squeezed = not row and lengths[0] in widths
    return 2 if is_squeezed else 1


def rows_in(result: Any, count: int, widths: Collection[int] = ()) -> Any:
    """The logits, with the row back that a model may squeeze out of a batch of one."""
    logits = logits_in(result, widths)
    is_squeezed = isinstance(logits, Tensor) and count == 1 and logits.shape[:1] != (1,)
    return logits[None] if is_squeezed else logits


class _Unpacked(nn.Module):
    def __init__(self, model: nn.Module, widths: Collection[int]) -> None:
        super().__init__()
        self.model, self.widths = model, widths

    def forward(self, images: Tensor) -> Any:
        logits = rows_in(self.model(images), len(images), self.widths)
        return logits[:, None] if isinstance(logits, Tensor) and logits.ndim == 1 else logits


class FixedBatch(nn.Module):
    """Any number of images, through a model that takes exactly `size`."""

    def __init__(self, model: nn.Module, size: int, widths: Collection[int] = ()) -> None:
        super().__init__()
        self.model, self.size, self.widths = model, size, widths
        self.at_once = False

    def vectorized(self, example: Tensor) -> "FixedBatch":
        """Run all the batches at once, which is many times faster, if two show no change."""
        expected, self.at_once = self(example), True
        with suppress(RuntimeError):  # Some operations, such as random ones, cannot.
            if agree(self(example), expected, 1e-4):
                return self
        self.at_once = False
        return self

    def forward(self, images: Tensor) -> Tensor:
        filler = images[-1:].detach().expand(-len(images) % self.size, *images.shape[1:])
        batches = torch.cat([images, filler]).unflatten(0, (-1, self.size))
        if self.at_once:
            logits = torch.vmap(self._one_batch)(batches)
        else:
            logits = torch.stack([self._one_batch(batch) for batch in batches])
        return logits.flatten(0, 1)[: len(images)]

    def _one_batch(self, images: Tensor) -> Tensor:
        return rows_in(self.model(images), self.size, self.widths)


class TwoClasses(nn.Module):
    """Two outputs, for a model that gives one logit or one probability for the second class."""

    def __init__(self, model: nn.Module, example: Tensor, call: Forward | None = None) -> None:
        super().__init__()
        self.model = model
        # Input this far out drives a logit out of [0, 1], and only saturates a probability.
        extremes = torch.cat([(call or model)(scale * example) for scale in (1, -1, 255, -255)])
        self.is_probability = not ((extremes < 0) | (extremes > 1)).any()

    def forward(self, images: Tensor) -> Tensor:
        score = self.model(images)
        return torch.cat([1 - score if self.is_probability else torch.zeros_like(score), score], 1)


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = (
        each.detach().cpu().double().nan_to_num(0, 0, 0) for each in (found, expected)
    )
    return bool((found - expected).norm() <= tolerance * expected.norm())
