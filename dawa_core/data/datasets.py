"""Labelled image sets: an .npz file, or CIFAR through torchvision."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from dawa_core.errors import DawaError

MAX_UNPACKED_BYTES = 8 * 1024**3
MAX_CLASSES = 100_000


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


def load_dataset(source: str | Path, *, train: bool = False) -> Dataset:
    """`train` picks the split of `cifar10` and `cifar100`, which download on first use."""
    if source in ("cifar10", "cifar100"):
        return _download_cifar(str(source), train)
    path = Path(source).expanduser()
    if not path.is_file():
        raise DawaError(f"No data set {str(source)!r}. Give an .npz file, cifar10 or cifar100.")
    return _read_npz(path)


def _download_cifar(name: str, train: bool) -> Dataset:
    from torchvision import datasets  # Slow to import, and needed only here.

    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    try:
        cifar = source(user_cache_path("dawa-lab"), train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise DawaError(f"Cannot download {name} ({error}). Give an .npz file instead.") from error
    return _from_arrays(name, cifar.data, np.array(cifar.targets), np.array(cifar.classes))


def _read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise DawaError(f"{path.name} unpacks to more than the limit of 8 GiB.")
        with np.load(path, allow_pickle=False) as arrays:
            if not {"images", "labels"} <= set(arrays):
                raise DawaError(
                    f"{path.name} needs arrays named images and labels; it has {list(arrays)}."
                )
            images, labels, classes = arrays["images"], arrays["labels"], arrays.get("classes")
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DawaError(f"{path.name} is not a whole .npz file. Save it with numpy.savez.") from error
    except ValueError as error:
        raise DawaError(
            f"{path.name} holds pickled or damaged arrays. Save plain number and string arrays."
        ) from error
    return _from_arrays(path.name, images, labels, classes)


def _from_arrays(
    name: str, images: np.ndarray, labels: np.ndarray, classes: np.ndarray | None
) -> Dataset:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "iuf" or (labels % 1 != 0).any():
        raise DawaError(f"{name}: labels must be one whole number per image.")
    pixels = _as_nchw(name, images)
    if len(pixels) != len(labels):
        raise DawaError(f"{name} has {len(pixels)} images but {len(labels)} labels.")
    if classes is None:
        classes = np.arange(min(int(labels.max()) + 1, MAX_CLASSES))
    class_names = classes.ravel().astype(str).tolist()
    if labels.min() < 0 or labels.max() >= len(class_names):
        raise DawaError(
            f"{name}: labels run from {labels.min()} to {labels.max()}, "
            f"but must lie in 0..{len(class_names) - 1}."
        )
    return Dataset(name, pixels, torch.from_numpy(labels.astype(np.int64)), class_names)


def _as_nchw(name: str, images: np.ndarray) -> Tensor:
    if images.ndim == 3:
        images = images[:, None]
    if images.ndim != 4 or not images.size or not {1, 3} & {images.shape[1], images.shape[3]}:
        raise DawaError(
            f"{name}: images have shape {images.shape}. Give NHWC or NCHW, with 1 or 3 channels."
        )
    if images.dtype != np.uint8:
        if images.dtype.kind != "f" or not 0 <= images.min() <= images.max() <= 1:
            raise DawaError(f"{name}: images must be uint8, or floats in [0, 1] with no normalising.")
        images = images.astype(np.float32, copy=False)
    pixels = torch.from_numpy(images)
    return pixels if images.shape[1] in (1, 3) else pixels.permute(0, 3, 1, 2)
