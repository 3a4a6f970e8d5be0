"""The text of `--crop`: how a photo is brought to a model's input size."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from dawa_core.core.preprocessing import INTERPOLATIONS, InputShape, Preprocessing
from dawa_core.support.errors import DawaError

MIDDLE = "middle"
"""The largest middle part with the model's proportions, for a model that states nothing."""
WHOLE = "none"
UNSCALED = "unscaled"
"""The middle at the input size, with no resize."""


def crop_text(share: float, interpolation: str = "bilinear", squash: bool = False) -> str:
    if (share, interpolation, squash) == (1, "bicubic", True):
        return WHOLE
    words = [f"{share:.6g}"]
    if squash:
        words.append("squash")
    if interpolation != "bilinear":
        words.append(interpolation)
    return ",".join(words)


def standard_crop(crop: str | float) -> str:
    text = str(crop).strip().lower()
    return text if text in (MIDDLE, UNSCALED) else crop_text(*_parse(text))


def with_crop(shape: Sequence[int], crop: str) -> InputShape:
    """The shape with this crop, which is in standard spelling, in place of its own."""
    if crop == MIDDLE:
        return InputShape(tuple(shape))
    if crop == UNSCALED:
        return InputShape(shape, Preprocessing(None))
    share, interpolation, squash = _parse(crop)
    # Rounded down as in timm, once the error of the share's six digits is gone.
    height, width = (math.floor(round(side / share, 2)) for side in shape[1:])
    resize = (height, width) if squash else max(height, width)
    return InputShape(shape, Preprocessing(resize, interpolation))


def resized(own: InputShape, shape: Sequence[int]) -> InputShape:
    """Another input size, which keeps the share of a photo that is cropped away."""
    preprocessing = own.preprocessing
    if preprocessing is None or preprocessing.resize is None:
        return InputShape(shape, preprocessing)
    resize: int | tuple[int, int]
    if isinstance(preprocessing.resize, int):
        resize = preprocessing.resize * max(shape[1:]) // max(own[1:])
    else:
        height, width = preprocessing.resize
        resize = height * shape[1] // own[1], width * shape[2] // own[2]
    return InputShape(shape, replace(preprocessing, resize=resize))


def _parse(text: str) -> tuple[float, str, bool]:
    """The share that is kept, the filter, and whether the photo's proportions are ignored."""
    share, *words = (word.strip() for word in text.split(","))
    filters = [word for word in words if word != "squash"]
    if share in (WHOLE, "squash"):
        share, words, filters = "1", ["squash"], filters or ["bicubic"]
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", share) or not 0.25 <= float(share) <= 1 or filters[1:]:
        raise DawaError(
            f"Cannot use the crop {text[:60]!r}. Give {WHOLE}, {MIDDLE}, {UNSCALED}, or the share "
            "of a photo's shorter side that is kept, from 0.25 to 1, as in 0.875 or 0.95,bicubic."
        )
    interpolation = filters[0] if filters else "bilinear"
    if interpolation not in INTERPOLATIONS:
        raise DawaError(
            f"Unknown interpolation {interpolation!r}. Choose from {', '.join(INTERPOLATIONS)}."
        )
    return float(share), interpolation, "squash" in words
