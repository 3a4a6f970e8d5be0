"""A data set from arrays: which hold the images and the labels, and in what form."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dawa_core.data.array_files import Array, open_arrays
from dawa_core.data.labelled import Dataset, Listing, Reader, check_memory
from dawa_core.data.labels import MAX_CLASSES, numbered_classes
from dawa_core.data.matching import SHIFT_REMEDIES
from dawa_core.data.splits import split_in, splits_in_column
from dawa_core.data.tags import Tags
from dawa_core.support.errors import DawaError

_IMAGE_WORDS = ("images", "image", "imgs", "data", "x")
_LABEL_WORDS = ("labels", "label", "targets", "y")
_SPLIT_WORDS = ("test", "val", "valid", "train")
# Never one for the other: a figure on training images would pass for a test result.
_TEST_SPLITS, _TRAINING_SPLITS = ("test", "", "val", "valid"), ("train", "")


def list_arrays(path: Path, train: bool, tags: Tags) -> Listing:
    arrays, named = open_arrays(path), tags.split
    if list(arrays) == ["arr_0"] and path.suffix.lower() == ".npy":
        return from_arrays(path.name, arrays["arr_0"], _labels_beside(path))
    classes = next((arrays[key][...] for key in ("classes", "class_names") if key in arrays), None)
    apart = [word for word in _SPLIT_WORDS if _find(arrays, _IMAGE_WORDS, word) is not None]
    if named == "all" and len(apart) > 1:
        raise DawaError(f"{path.name} keeps its splits apart. Name one, as in @{apart[0]}.")
    wanted: tuple[str, ...] = _TRAINING_SPLITS if train else _TEST_SPLITS
    if named and split_in(named):
        wanted = (*(word for word in _SPLIT_WORDS if split_in(word) == split_in(named)), "")
    elif "images" in arrays:
        wanted = ("", *wanted)
    for split in wanted:
        images, labels = (_find(arrays, words, split) for words in (_IMAGE_WORDS, _LABEL_WORDS))
        if images is not None and labels is not None:
            listing = from_arrays(path.name, images, labels[...], classes, tags.shift)
            count, word = len(listing.labels), split_in(split)
            return replace(listing, splits=[word] * count if word else _splits(arrays, labels))
    if held := next((split for split in apart if split not in wanted), None):
        fault = f"has no {named} split" if named else f"holds only a {held} split"
        raise DawaError(f"{path.name} {fault}. To use its {held} split, give {path.name}@{held}.")
    if list(arrays) == ["arr_0", "arr_1"]:
        return from_arrays(path.name, arrays["arr_0"], arrays["arr_1"][...])
    raise DawaError(
        f"{path.name} needs arrays named images and labels; it has {list(arrays)[:5]}. "
        "Save it with numpy.savez(file, images=..., labels=...)."
    )


def _splits(arrays: dict[str, Array], labels: Array) -> list[str] | None:
    for title, array in arrays.items():
        is_column = array.shape == labels.shape[:1] and not array.dtype.hasobject
        if is_column and array is not labels:
            cells = _texts(array[...])
            if splits := splits_in_column(title.replace("_", "").removesuffix("s"), cells):
                return splits
    return None


def _find(arrays: dict[str, Array], words: Sequence[str], split: str) -> Array | None:
    """Such as x_test, test_x or testX."""
    plain = {key.replace("_", ""): array for key, array in arrays.items()}
    keys = (key for word in words for key in (word + split, split + word))
    return next((plain[key] for key in keys if key in plain), None)


def _labels_beside(path: Path) -> np.ndarray:
    """y_test.npy for x_test.npy, or fog_labels.npy or labels.npy for fog.npy."""
    image_word = rf"(?<![a-z])({'|'.join(_IMAGE_WORDS)})(?![a-z])"
    stems = [re.sub(image_word, word, path.stem.lower()) for word in _LABEL_WORDS]
    beside = {file.stem.lower(): file for file in path.parent.glob("*.npy") if file != path}
    for stem in (*stems, f"{path.stem.lower()}_labels", "labels"):
        if stem in beside:
            return next(iter(open_arrays(beside[stem]).values()))[...]
    raise DawaError(
        f"{path.name} has no labels.npy beside it. Put one there, "
        "or save both with numpy.savez(file, images=..., labels=...)."
    )


def from_arrays(
    name: str, images: Array, labels: np.ndarray, classes: np.ndarray | None = None, shift: int = 0
) -> Listing:
    check_layout(name, images)
    if labels.ndim == 2 and labels.size == images.shape[0]:
        labels = labels.ravel()
    if labels.ndim and len(labels) != images.shape[0]:
        raise DawaError(f"{name} has {images.shape[0]} images but {len(labels)} labels.")

    def read(rows: Tensor, shape: Sequence[int] | None) -> Tensor:
        check_memory(name, len(rows), images.shape[1:])
        pixels = read_rows(images, rows)
        if pixels.is_floating_point() and not 0 <= pixels.min() <= pixels.max() <= 1:
            raise DawaError(
                f"{name}: images run from {pixels.min():.4g} to {pixels.max():.4g}. "
                "Give uint8, or floats in [0, 1] with no normalising."
            )
        return Dataset(name, pixels, rows, []).fitted(shape).pixels

    return with_labels(name, labels, classes, read, shift)


def with_labels(
    name: str, labels: np.ndarray, classes: np.ndarray | None, read: Reader, shift: int
) -> Listing:
    """From each image's index, name or one-hot row. `shift` is what will be added to an index."""
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return Listing.by_names(name, _texts(labels), read)
    indices = as_indices(name, labels)
    if classes is not None:
        class_names = _texts(classes.ravel()[:MAX_CLASSES])
    else:
        count = labels.shape[1] if labels.ndim == 2 else max(float(indices.max()), 0) + 1
        class_names = numbered_classes(int(min(count, MAX_CLASSES)))
    low, high = indices.min(), indices.max()
    if low < 0 or high + min(shift, 0) >= len(class_names):
        fault = (
            f"{name}: labels run from {low} to {high}, but must lie in 0..{len(class_names) - 1}."
        )
        if low > 0 and high == len(class_names):
            fault += f" If they count from 1, {SHIFT_REMEDIES[-1]}."
        raise DawaError(fault)
    return Listing(name, torch.from_numpy(indices.astype(np.int64)), class_names, read)


def as_indices(name: str, labels: np.ndarray) -> np.ndarray:
    """From whole numbers or from one-hot rows."""
    if labels.dtype.kind in "biuf":
        if labels.ndim == 1 and (labels == labels.astype(float).round()).all():
            return labels
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
    raise DawaError(f"{name}: labels must be one whole number, name or one-hot row per image.")


def check_layout(name: str, images: Array) -> None:
    shape = images.shape
    has_channels = len(shape) == 4 and {1, 3} & {shape[1], shape[3]}
    if not (len(shape) == 3 or has_channels) or min(shape) < 1:
        raise DawaError(
            f"{name}: images have shape {shape}. Give NHWC or NCHW, with 1 or 3 channels."
        )
    if images.dtype != np.uint8 and images.dtype.kind != "f":
        raise DawaError(f"{name}: images are {images.dtype}. Give uint8, or floats in [0, 1].")


def read_rows(images: Array, rows: Tensor) -> Tensor:
    """NCHW, uint8 or float32. Values are not looked at."""
    is_whole = rows.equal(torch.arange(images.shape[0], device="cpu"))
    taken = images[... if is_whole else rows.numpy()]
    pixels = torch.from_numpy(
        taken if taken.dtype == np.uint8 else taken.astype(np.float32, copy=False)
    )
    if pixels.ndim == 3:
        return pixels[:, None]
    return pixels if pixels.shape[1] in (1, 3) else pixels.permute(0, 3, 1, 2)


def _texts(values: np.ndarray) -> list[str]:
    return [
        text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        for text in values.tolist()
    ]
