"""Labelled images in memory, and a set of which only the labels have been read."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dawa_core.core.tensors import describe_shape
from dawa_core.data.fitting import fit_levels
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.errors import DawaError, DawaWarning

MAX_UNPACKED_BYTES = 8 * 1024**3
_FEWER = "Give a smaller set, or take fewer images with --limit."

Reader = Callable[[Tensor, Sequence[int] | None], Tensor]
"""The pixels of the images with these numbers, at a shape or else as they are."""


@dataclass(frozen=True)
class Dataset:
    name: str
    pixels: Tensor
    """NCHW. 8-bit sets stay uint8, a quarter of the memory; `images` gives floats."""
    labels: Tensor
    class_names: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, selection: Tensor | slice = slice(None)) -> Tensor:
        pixels = self.pixels[selection]
        return pixels / 255 if pixels.dtype == torch.uint8 else pixels

    def take(self, indices: Tensor | Sequence[int] | slice) -> "Dataset":
        chosen = indices if isinstance(indices, Tensor | slice) else list(indices)
        return replace(self, pixels=self.pixels[chosen], labels=self.labels[chosen])

    def fitted(self, shape: Sequence[int] | None) -> "Dataset":
        """At a model's input shape, as `read_image` would give each image."""
        if shape is None or self.pixels.shape[1:] == tuple(shape):
            return self
        check_memory(self.name, len(self), shape)
        return replace(self, pixels=fit_levels(self.pixels, shape))


@dataclass(frozen=True)
class Listing:
    """A set's labels, so that images can be chosen before any is decoded or resized."""

    name: str
    labels: Tensor
    class_names: list[str]
    reader: Reader
    has_indices: bool = True
    """False where labels were only names, as with folders, so that their order says nothing."""
    files: list[str] | None = None
    """For a folder, each image's path within it."""
    notes: Sequence[str] = ()
    """What was left out, for the user to be told."""
    splits: list[str] | None = None
    """Each image's split, where the source says."""

    @staticmethod
    def of(data: Dataset) -> "Listing":
        def read(rows: Tensor, shape: Sequence[int] | None) -> Tensor:
            is_whole = rows.equal(torch.arange(len(data), device="cpu"))
            return (data if is_whole else data.take(rows)).fitted(shape).pixels

        return Listing(data.name, data.labels, data.class_names, read)

    @staticmethod
    def by_names(name: str, classes: list[str], read: Reader) -> "Listing":
        """From each image's class name. Classes are numbered in alphabetical order."""
        indices = {class_name: index for index, class_name in enumerate(sorted(set(classes)))}
        labels = torch.tensor([indices[class_name] for class_name in classes], device="cpu")
        return Listing(name, labels, list(indices), read, has_indices=False)

    def only(self, rows: list[int]) -> "Listing":
        """Some of the images, with all the classes, so that their numbers stay."""
        kept = torch.tensor(rows, device="cpu")

        def read(chosen: Tensor, shape: Sequence[int] | None) -> Tensor:
            return self.reader(kept[chosen], shape)

        files = [self.files[row] for row in rows] if self.files else None
        return replace(self, labels=self.labels[kept], reader=read, files=files, splits=None)

    def read(self, chosen: Tensor | slice, shape: Sequence[int] | None) -> Tensor:
        with reading(self.name):
            return self.reader(torch.arange(len(self.labels), device="cpu")[chosen], shape)

    def tell_notes(self) -> None:
        for note in self.notes:
            warnings.warn(note, DawaWarning, stacklevel=3)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the faults that are the machine's and not the data's."""
    try:
        yield
    except OSError as error:
        raise DawaError(f"Cannot read {error.filename or name}: {error.strerror}.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise DawaError(f"{name} does not fit in the free memory. {_FEWER}") from error


def check_memory(name: str, count: int, shape: Sequence[int]) -> None:
    if count * math.prod(shape) > MAX_UNPACKED_BYTES:
        raise DawaError(
            f"{name}: {count:,} images of {describe_shape(tuple(shape))} are over the limit of "
            f"8 GiB. {_FEWER}"
        )
