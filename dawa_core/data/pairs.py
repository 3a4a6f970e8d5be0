"""Originals, and somebody's adversarial images of them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from dawa_core.core.tensors import describe_shape
from dawa_core.core.threat import Threat
from dawa_core.data.array_files import ARRAY_SUFFIXES, Array, open_arrays
from dawa_core.data.arrays import as_indices, check_layout, read_rows
from dawa_core.data.datasets import DataSource, list_dataset, read_listing
from dawa_core.data.fitting import with_channels
from dawa_core.data.images import decode_image
from dawa_core.data.labelled import Dataset, Listing, reading
from dawa_core.data.matching import relabelled
from dawa_core.data.sampling import choose
from dawa_core.data.tags import Tags, take_tags
from dawa_core.data.trees import FileTree, open_tree
from dawa_core.support.errors import DawaError


def load_pairs(
    data: DataSource,
    adversarial: str | Path,
    *,
    class_names: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    limit: int | None = None,
    threat: Threat | None = None,
) -> tuple[Dataset, Tensor]:
    """The originals, and for each its adversarial image as stored: not resized, rounded or clamped.

    With `limit`, an adversarial array may cover the whole set, or only the images taken.
    With `threat`, an original that had to be resized is refused if its pair is over budget.
    """
    listing = list_dataset(data, False, class_names)
    listing.tell_notes()
    originals = read_listing(listing, class_names, shape, limit)
    chosen, (path, tags) = choose(listing.labels, limit), take_tags(adversarial)
    with reading(path.name):
        if tree := open_tree(path):
            attacked = _paired_files(tree, listing, chosen, originals.pixels.shape[1:], tags)
        elif path.is_file():
            attacked = _paired_rows(path, listing, chosen, originals, class_names)
        else:
            raise DawaError(f"No adversarial set {str(adversarial)!r}. Check the path.")
    if threat:
        for row in (threat.distance(attacked, originals.images()) > threat.limit).nonzero():
            size = listing.read(chosen[row], None).shape[2:]
            refuse_if_resized(f"Image {int(chosen[row])} of {listing.name}", size, attacked)
    return originals, attacked


def refuse_if_resized(name: str, size: Sequence[int], attacked: Tensor) -> None:
    """For a pair that is over budget. Our resizing may not be the attacker's."""
    height, width = attacked.shape[2:]
    if tuple(size) != (height, width):
        raise DawaError(
            f"{name} had to be resized, which may be why its pair is over budget. "
            f"Give the originals as the attack saw them, {height} x {width}."
        )


def _paired_rows(
    path: Path,
    listing: Listing,
    chosen: Tensor,
    originals: Dataset,
    class_names: Sequence[str] | None,
) -> Tensor:
    if path.suffix.lower() not in ARRAY_SUFFIXES and not zipfile.is_zipfile(path):
        raise DawaError(
            f"{path.name} is not a set of adversarial images. "
            f"Give {', '.join(ARRAY_SUFFIXES)}, or a folder or zip of images."
        )
    arrays = open_arrays(path)
    images = _adversarial_array(path.name, arrays)
    check_layout(path.name, images)
    count, total = images.shape[0], len(listing.labels)
    if count not in (total, len(originals)):
        fewer = f", or --limit {count} if only the first were attacked" if count < total else ""
        raise DawaError(
            f"{path.name} has {count} images but {listing.name} has {total}. "
            f"Give one for each original{fewer}."
        )
    covered = slice(None) if count == total else chosen
    if "labels" in arrays:
        stored = arrays["labels"][...]
        labels = as_indices(path.name, stored.ravel() if stored.size == count else stored).tolist()
        # The file may number its classes as the data set does, or as the defense does.
        renumbered = listing.labels if class_names is None else relabelled(listing, class_names)
        if labels not in (listing.labels[covered].tolist(), renumbered[covered].tolist()):
            raise DawaError(
                f"{path.name} has other labels than {listing.name}. "
                "Give the same images in the same order, with their true labels or with none."
            )
    pixels = read_rows(images, chosen if count == total else torch.arange(count, device="cpu"))
    _check_size(path.name, pixels.shape[1:], originals.pixels.shape[1:])
    return _as_floats(pixels)


def _adversarial_array(name: str, arrays: dict[str, Array]) -> Array:
    """The originals may lie beside it, and taking those would call the defense robust."""
    images = [key for key, array in arrays.items() if array.ndim > 2]
    likely = images if len(images) == 1 else [key for key in images if "adv" in key]
    if len(likely) != 1:
        raise DawaError(
            f"{name} must hold one array of adversarial images; "
            f"it has {(images or list(arrays))[:5]}. Save it alone, with numpy.save."
        )
    return arrays[likely[0]]


def _paired_files(
    tree: FileTree, listing: Listing, chosen: Tensor, shape: Sequence[int], tags: Tags
) -> Tensor:
    if listing.files is None:
        raise DawaError(
            f"{tree.name} is a folder, but {listing.name} has no file names to pair it by. "
            "Give both as folders, or the adversarial images as .npz."
        )
    present, images = set(tree.files), []
    tags = Tags(bits=tags.bits or 16)  # A wrong depth shows, as a distance from the original.
    for original in (listing.files[row] for row in chosen.tolist()):
        # The adversarial image of a JPEG has to be saved without loss.
        file = original if original in present else str(PurePosixPath(original).with_suffix(".png"))
        if file not in present:
            raise DawaError(f"{tree.name} has no {original}. Give each image its original's name.")
        image = with_channels(
            _as_floats(decode_image(tree.source(file), file, tags))[None], shape[0]
        )
        _check_size(f"{tree.name}/{file}", image.shape[1:], shape)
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
