"""Reading a set's image files, whether they lie in a folder, a zip or a table's cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dawa_core.data.depth import UnknownDepthError
from dawa_core.data.fitting import fit_levels
from dawa_core.data.images import ImageSource, decode_image, has_deep_pixels, image_size
from dawa_core.data.labelled import check_memory
from dawa_core.data.tags import Tags
from dawa_core.support.errors import DawaError

_FILES_ASKED_FOR_DEPTH = 200


class ImageFiles:
    """A `Reader`. `source` gives the file of each row, and `files` what messages call it."""

    def __init__(
        self, name: str, files: Sequence[str], source: Callable[[int], ImageSource], tags: Tags
    ) -> None:
        self._name, self._files, self._source, self._tags = name, files, source, tags

    def __call__(self, rows: Tensor, shape: Sequence[int] | None) -> Tensor:
        shape = shape or self._common_shape(sorted(rows.tolist()))
        check_memory(self._name, len(rows), shape)
        pixels = torch.empty(len(rows), *shape, dtype=torch.uint8, device="cpu")
        for place in rows.argsort().tolist():  # A Parquet file is unpacked a part at a time.
            image = self._decode(int(rows[place]))
            pixels[place] = fit_levels(image[None], shape, are_originals=self._tags.robustbench)[0]
        return pixels

    def _decode(self, row: int) -> Tensor:
        try:
            return decode_image(self._source(row), self._files[row], self._tags)
        except UnknownDepthError as doubt:
            self._require_sixteen_bits(doubt)
        self._tags = replace(self._tags, bits=16)
        return self._decode(row)

    def _require_sixteen_bits(self, doubt: UnknownDepthError) -> None:
        """Among bright 16-bit images, a dark one is only dark. Else ask about the brightest."""
        step = max(1, len(self._files) // _FILES_ASKED_FOR_DEPTH)
        for row in range(0, len(self._files), step):
            source, name = self._source(row), self._files[row]
            try:
                if has_deep_pixels(source, name) and decode_image(source, name).any():
                    return
            except UnknownDepthError as other:
                doubt = max(doubt, other, key=lambda each: each.brightest)
        raise doubt

    def _common_shape(self, rows: list[int]) -> tuple[int, int, int]:
        first = self._files[rows[0]]
        size = image_size(self._source(rows[0]), first)
        for row in rows[1:]:
            if image_size(self._source(row), self._files[row]) != size:
                raise DawaError(
                    f"{first} and {self._files[row]} differ in size. Give all images one size."
                )
        return (3, *size)
