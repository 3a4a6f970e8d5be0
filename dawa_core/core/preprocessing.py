"""How a model wants a photo brought to its input size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dawa_core.support.errors import DawaError

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


@dataclass(frozen=True)
class Preprocessing:
    """A model's evaluation transform: resize, then cut out the middle at the input size.

    Args:
        resize: The length of the shorter side, or (height, width) to ignore the proportions.
            For timm it is floor(size / crop_pct). None cuts the photo as it is, and pads a
            smaller one with black.
        interpolation: One of Pillow's filters, by name.
        crop_rounds_down: Where the middle falls between two pixels, transformers takes the
            first, and torchvision and timm take the even one.
    """

    resize: int | tuple[int, int] | None
    interpolation: str = "bilinear"
    crop_rounds_down: bool = False

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise DawaError(
                f"Unknown interpolation {self.interpolation!r}. "
                f"Choose from {', '.join(INTERPOLATIONS)}."
            )


class InputShape(tuple[int, ...]):
    """(channels, height, width), with the model's own preprocessing if it has one.

    The two travel together, so that `read_image(photo, defense.input_shape)` cannot forget it.
    """

    preprocessing: Preprocessing | None

    def __new__(cls, shape: Sequence[int], preprocessing: Preprocessing | None = None) -> Self:
        self = super().__new__(cls, map(int, shape))
        self.preprocessing = preprocessing or getattr(shape, "preprocessing", None)
        return self
