"""The one data set reader: an .npz file, class folders, CIFAR through torchvision, the gallery."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from dawa_core.data.arrays import as_nchw, from_arrays, read_arrays
from dawa_core.data.folders import image_files, list_folder, pick
from dawa_core.data.gallery import GALLERIES, gallery_for, load_gallery
from dawa_core.data.images import decode_image, with_channels
from dawa_core.data.labelled import Dataset, Listing
from dawa_core.data.labels import find_label, is_index, is_numbered
from dawa_core.data.sampling import choose
from dawa_core.errors import DawaError
from dawa_core.tensors import describe_shape

__all__ = ["DataSource", "Dataset", "list_dataset", "load_dataset", "load_pairs", "read_listing"]

DataSource = str | Path | Dataset


def load_dataset(
    source: DataSource,
    *,
    train: bool = False,
    class_names: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    limit: int | None = None,
) -> Dataset:
    """A labelled set, in the order of a defense's `class_names` and at its input `shape`.

    `train` picks the split of `cifar10` and `cifar100`, which download on first use.
    """
    return read_listing(list_dataset(source, train, class_names), class_names, shape, limit)


def load_pairs(
    data: DataSource,
    adversarial: str | Path,
    *,
    class_names: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    limit: int | None = None,
) -> tuple[Dataset, Tensor]:
    """The originals, and for each its adversarial image as stored: not resized, rounded or clamped.

    With `limit`, an adversarial array may cover the whole set, or only the images taken.
    """
    listing = list_dataset(data, False, class_names)
    originals = read_listing(listing, class_names, shape, limit)
    chosen, path = choose(listing.labels, limit), Path(adversarial).expanduser()
    if path.is_dir():
        return originals, _paired_files(path, listing, chosen, originals.pixels.shape[1:])
    if not path.is_file():
        raise DawaError(f"No adversarial set {str(adversarial)!r}. Give .npz, .npy or a folder.")
    arrays = read_arrays(path, ["images"])
    pixels = as_nchw(path.name, arrays["images"])
    if len(pixels) not in (len(listing.labels), len(originals)):
        raise DawaError(
            f"{path.name} has {len(pixels)} images but {listing.name} has {len(listing.labels)}. "
            "Give one for each original, or use --limit if only the first were attacked."
        )
    rows = chosen if len(pixels) == len(listing.labels) else slice(None)
    if "labels" in arrays:
        labels = arrays["labels"].ravel().tolist()
        own = listing.labels if rows is chosen else listing.labels[chosen]
        # The file may number its classes as the data set does, or as the defense does.
        renumbered = own if class_names is None else _relabelled(listing, class_names)
        if labels not in (own.tolist(), renumbered.tolist(), originals.labels.tolist()):
            raise DawaError(
                f"{path.name} has other labels than {listing.name}. "
                "Give the same images in the same order, with their true labels or with none."
            )
    _check_size(path.name, pixels.shape[1:], originals.pixels.shape[1:])
    return originals, _as_floats(pixels[rows])


def list_dataset(
    source: DataSource, train: bool = False, class_names: Sequence[str] | None = None
) -> Listing:
    """A set with its own classes. `class_names` only picks the images of `gallery`."""
    if isinstance(source, Dataset):
        return Listing.of(source)
    if source in ("cifar10", "cifar100"):
        return Listing.of(_download_cifar(str(source), train))
    if source == "gallery":
        return Listing.of(_gallery(class_names))
    path = Path(source).expanduser()
    if source and path.is_dir():
        return list_folder(path)
    if not path.is_file():
        raise DawaError(
            f"No data set {str(source)!r}. "
            "Give an .npz file, a folder of class folders, cifar10, cifar100 or gallery."
        )
    return Listing.of(from_arrays(path.name, **read_arrays(path, ["images", "labels"])))


def read_listing(
    listing: Listing,
    class_names: Sequence[str] | None,
    shape: Sequence[int] | None,
    limit: int | None,
) -> Dataset:
    labels = listing.labels if class_names is None else _relabelled(listing, class_names)
    chosen = choose(listing.labels, limit)
    names = list(listing.class_names if class_names is None else class_names)
    return Dataset(listing.name, listing.read(chosen, shape), labels[chosen], names)


def _relabelled(listing: Listing, class_names: Sequence[str]) -> Tensor:
    """The set's labels as indices into a defense's classes."""
    own, count = listing.class_names, len(class_names)
    is_folder = listing.files is not None
    by_name = not is_numbered(class_names) or (is_folder and all(map(is_index, own)))
    if own == list(class_names):
        return listing.labels
    if by_name and (is_folder or not is_numbered(own)):
        table = torch.zeros(len(own), dtype=torch.long, device="cpu")
        for label in listing.labels.unique().tolist():
            try:
                table[label] = find_label(own[label], class_names)
            except DawaError as error:
                raise DawaError(f"{listing.name} does not fit the defense. {error}") from None
        return table[listing.labels]
    if is_folder and len(own) != count:
        raise DawaError(
            f"{listing.name} has {len(own)} class folders, and the defense's {count} classes have "
            "no names to match them by. Name them with --classes, or number the folders."
        )
    if (highest := int(listing.labels.max())) >= count:
        raise DawaError(
            f"{listing.name} has labels up to {highest}, but the defense's lie in 0..{count - 1}. "
            "Give the data set that it was trained for."
        )
    return listing.labels


def _gallery(class_names: Sequence[str] | None) -> Dataset:
    if class_names is None:
        return load_gallery("cifar10")
    for gallery in map(load_gallery, GALLERIES):
        if is_numbered(class_names) and len(class_names) == len(gallery.class_names):
            return gallery
    if (matching := gallery_for(class_names, None)) is None:
        raise DawaError("The gallery has none of this defense's classes. Give your own images.")
    return matching


def _download_cifar(name: str, train: bool) -> Dataset:
    from torchvision import datasets  # Slow to import, and needed only here.

    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    try:
        cifar = source(user_cache_path("dawa-lab"), train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise DawaError(f"Cannot download {name} ({error}). Give an .npz file instead.") from error
    return from_arrays(name, cifar.data, np.array(cifar.targets), np.array(cifar.classes))


def _paired_files(
    folder: Path, listing: Listing, chosen: Tensor | slice, shape: Sequence[int]
) -> Tensor:
    name = folder.resolve().name
    if listing.files is None:
        raise DawaError(
            f"{name} is a folder, but {listing.name} has no file names to pair it by. "
            "Give both as folders, or the adversarial images as .npz."
        )
    present, images = set(image_files(folder)), []
    for original in pick(listing.files, chosen):
        # The adversarial image of a JPEG has to be saved without loss.
        file = original if original in present else Path(original).with_suffix(".png").as_posix()
        if file not in present:
            raise DawaError(f"{name} has no {original}. Give each image its original's name.")
        image = with_channels(_as_floats(decode_image(folder / file, file))[None], shape[0])
        _check_size(f"{name}/{file}", image.shape[1:], shape)
        images.append(image)
    return torch.cat(images)


def _as_floats(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def _check_size(name: str, found: Sequence[int], shape: Sequence[int]) -> None:
    if tuple(found) != tuple(shape):
        raise DawaError(
            f"{name} is {describe_shape(tuple(found))}, not {describe_shape(tuple(shape))}. "
            "Resizing would change the attack: give the images as the model sees them."
        )
