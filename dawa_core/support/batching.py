"""How many images go through a model at once.

A batch's size is a power of two, or a multiple of 8 on a CPU and of 256 on a GPU. Kernels and CUDA
graphs are kept for each size, and an attack would otherwise meet hundreds as its images drop out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from dawa_core.support.devices import CPU, own_memory
from dawa_core.support.errors import DawaError

T = TypeVar("T")

_CIFAR_VALUES = 3 * 32 * 32
# A CPU is fastest while a batch's activations stay in its cache; a GPU wants all it can get.
_BATCH_IMAGES = {"cpu": 128, "mps": 256}
_GPU_BATCH_IMAGES = 1024
# An accelerator takes no longer for this many than for one: it is waiting for Python.
_FEW_IMAGES = 32
# A chunk's late stages make hundreds of calls on a few images, however large it is.
_CHUNK_IMAGES, _GPU_CHUNK_IMAGES = 1024, 16_384
# The audit keeps a point for each of an image's 18 targets, which takes about a ninth of this.
_GPU_BYTES_FOR_AN_IMAGE = 2 * 2**20
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def _power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _scaled(count: int, images: Tensor, least: int) -> int:
    values = max(images.shape[1:].numel(), _CIFAR_VALUES)
    return _power_of_two_within(max(least, count * _CIFAR_VALUES // values))


def chunk_size(images: Tensor, device: torch.device = CPU, share: int | None = None) -> int:
    """Images that are attacked, refereed and stored together. It bounds a run's memory.

    A GPU takes more than a CPU, as its memory allows, but not beyond this process's `share`.
    """
    least = _scaled(_CHUNK_IMAGES, images, least=32)
    fitting = min(_GPU_CHUNK_IMAGES, own_memory(device) // _GPU_BYTES_FOR_AN_IMAGE)
    most = _scaled(fitting, images, least)
    return max(least, min(most, share or most))


def drop_interval(device: torch.device) -> int:
    """Iterations between looks at which images are done. Each look waits for an accelerator."""
    return 1 if device.type == "cpu" else 10


def is_out_of_memory(error: BaseException) -> bool:
    told = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return told or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Batcher:
    """Cuts work into batches, and halves them for good when memory runs out."""

    def __init__(self, images: Tensor, device: torch.device) -> None:
        self.size = _scaled(_BATCH_IMAGES.get(device.type, _GPU_BATCH_IMAGES), images, least=4)
        # A spare row costs a CPU a whole image's work, and a GPU far less than one more batch.
        self._grain = max(1, self.size // (16 if device.type == "cpu" else 4))
        self.few = 0 if device.type == "cpu" else _scaled(_FEW_IMAGES, images, least=1)
        """A batch of this size is no slower than a smaller one."""

    @classmethod
    def whole(cls, images: Tensor) -> "Batcher":
        """One that neither pads nor cuts a batch that fits, and is alike on every device."""
        batcher = cls(images, CPU)
        batcher._grain = 1
        return batcher

    def padded(self, count: int) -> int:
        """The count, raised to where spare rows cost less than the small batches they save."""
        rest = count % self.size
        grain = min(self._grain, self.size, 1 << (rest - 1).bit_length())
        return count + -rest % grain

    def room_for(self, active: int) -> int:
        """The rows that are worth keeping, when only this many are still at work."""
        return max(self.padded(active), min(self.few, self.size)) if active else 0

    def parts(self, count: int) -> Iterator[slice]:
        """Work on each under `halving`. One that ran out of memory comes again, smaller."""
        start = 0
        while start < count:
            rest = count - start
            size = min(self.size, rest - rest % self._grain or _power_of_two_within(rest))
            yield slice(start, start + size)
            if size <= self.size:
                start += size

    @contextmanager
    def halving(self, part: slice) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if part.stop - part.start == 1:
                raise DawaError("Out of memory on one image. Try another device.") from error
            self.size = (part.stop - part.start) // 2

    def map(self, work: Callable[[slice], T], count: int) -> list[T]:
        results = []
        for part in self.parts(count):
            with self.halving(part):
                results.append(work(part))
        return results
