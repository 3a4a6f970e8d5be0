"""The one data set reader. It finds what kind of source it was given."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from dawa_core.data.array_files import ARRAY_SUFFIXES
from dawa_core.data.arrays import list_arrays
from dawa_core.data.cifar import download_cifar, list_batch
from dawa_core.data.folders import list_folder, list_table
from dawa_core.data.gallery import GALLERIES, gallery_for, load_gallery
from dawa_core.data.labelled import Dataset, Listing, reading
from dawa_core.data.labels import is_numbered
from dawa_core.data.matching import relabelled, shifted
from dawa_core.data.robustbench import robustbench_images
from dawa_core.data.sampling import choose
from dawa_core.data.splits import one_split
from dawa_core.data.tables import TABLE_SUFFIXES
from dawa_core.data.tags import Tags, take_tags
from dawa_core.data.trees import open_tree
from dawa_core.data.unread import refuse_unread_formats
from dawa_core.support.errors import DawaError

__all__ = ["DataSource", "Dataset", "list_dataset", "load_dataset", "read_listing", "relabelled"]

DataSource = str | Path | Dataset

_KINDS = (
    "an .npz, .npy or Parquet file, a folder or zip of class folders, a CSV of labels "
    "or a CIFAR batch"
)


def load_dataset(
    source: DataSource,
    *,
    train: bool = False,
    class_names: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    limit: int | None = None,
) -> Dataset:
    """A labelled set: `images()` gives NCHW floats in [0, 1], and `labels` their classes.

    Files that are left out are counted in a DawaWarning.

    Args:
        source: A file of arrays (.npz, .npy, .pt), a folder or zip of class folders, a CSV of
            labels, Parquet files, a CIFAR batch file, `gallery`, or `cifar10` or `cifar100`,
            which download on first use. A path may end in a split such as `@val`, in a depth such
            as `@12bit`, in `@minus1` or `@plus1` for labels that are one off, or in
            `@robustbench` for that benchmark's 5,000 ImageNet images.
        train: Take the training split, where the source has both.
        class_names: The defense's `class_names`. The labels then are indices into them, and not
            into the set's own classes.
        shape: The defense's `input_shape`. Images are fitted to it as `read_image` fits one.
            Without it they must all have one size.
        limit: Read only this many: the first of a shuffled set, else some of every class.
    """
    listing = list_dataset(source, train, class_names)
    listing.tell_notes()
    return read_listing(listing, class_names, shape, limit)


def list_dataset(
    source: DataSource, train: bool = False, class_names: Sequence[str] | None = None
) -> Listing:
    """A set with its own classes. `class_names` only picks the images of `gallery`."""
    if isinstance(source, Dataset):
        return Listing.of(source)
    if source == "gallery":
        return Listing.of(_gallery(class_names))
    path, tags = take_tags(source)
    with reading(path.name):
        if source in ("cifar10", "cifar100"):
            return download_cifar(str(source), train)
        listing = _list_path(path, train, tags) if source else None
    if listing is None and str(path) in ("cifar10", "cifar100"):
        raise DawaError(f"{path} takes no tag. It is the whole test set, as RobustBench's is.")
    if listing is None:
        raise DawaError(f"No data set {str(source)!r}. Give cifar10, cifar100, gallery, {_KINDS}.")
    if tags.robustbench:
        listing = robustbench_images(listing)
    else:
        listing = one_split(listing, path.name, train, tags.split)
    return shifted(listing, tags.shift) if tags.shift else listing


def _list_path(path: Path, train: bool, tags: Tags) -> Listing | None:
    suffix = path.suffix.lower()
    if tree := open_tree(path):
        shards = [file for file in tree.files if file.lower().endswith(".parquet")]
        if shards and path.is_dir() and len(tree.images()) <= len(shards):
            from dawa_core.data.parquet import list_parquet_folder  # pyarrow is slow to import.

            return list_parquet_folder(path, shards, train, tags)
        return list_folder(tree, tags)
    if path.is_file():
        refuse_unread_formats([path.name])
    if suffix in TABLE_SUFFIXES and (tree := open_tree(path.parent)) and path.name in tree.files:
        return list_table(tree, path.name, tags)
    if not path.is_file():
        return None
    if suffix == ".parquet":
        from dawa_core.data.parquet import list_parquet

        return list_parquet(path.name, [path], tags)
    if suffix in ARRAY_SUFFIXES or zipfile.is_zipfile(path):
        return list_arrays(path, train, tags)
    if batch := list_batch(path):
        return batch
    raise DawaError(f"{path.name} is not a data set, or is cut off. Give {_KINDS}.")


def read_listing(
    listing: Listing,
    class_names: Sequence[str] | None,
    shape: Sequence[int] | None,
    limit: int | None,
) -> Dataset:
    labels = listing.labels if class_names is None else relabelled(listing, class_names)
    chosen = choose(listing.labels, limit)
    names = list(listing.class_names if class_names is None else class_names)
    return Dataset(listing.name, listing.read(chosen, shape), labels[chosen], names)


def _gallery(class_names: Sequence[str] | None) -> Dataset:
    if class_names is None:
        return load_gallery("cifar10")
    for gallery in map(load_gallery, GALLERIES):
        if is_numbered(class_names) and len(class_names) == len(gallery.class_names):
            return gallery
    if (matching := gallery_for(class_names, None)) is None:
        raise DawaError("The gallery has none of this defense's classes. Give your own images.")
    return matching
