"""A data set of image files: one sub-folder for each class, or a table of labels."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from dawa_core.data.array_files import ARRAY_SUFFIXES
from dawa_core.data.image_files import ImageFiles
from dawa_core.data.imagenet import WORDNET_ID
from dawa_core.data.labelled import Listing
from dawa_core.data.splits import split_in, splits_in_paths
from dawa_core.data.tables import TABLE_SUFFIXES, labels_images, read_label_table
from dawa_core.data.tags import Tags
from dawa_core.data.trees import FileTree, open_tree
from dawa_core.data.unread import refuse_unread_formats
from dawa_core.support.errors import DawaError

_DOCUMENTS = ("", ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".py")


def list_folder(tree: FileTree, tags: Tags) -> Listing:
    """Classes are in alphabetical order, as in torchvision's ImageFolder."""
    images = tree.images()
    filed = [file for file in images if "/" in file]
    classes = [file.partition("/")[0] for file in filed]
    inner = _inner_folders(filed)
    tables = [file for file in tree.files if "/" not in file and _suffix(file) == ".csv"]
    _refuse_splits(tree, inner, tables)
    if images and len(inner) < 2:
        tables = tables or _tables_in_text(tree, images)
        if len(tables) > 1:
            example = tree.path / min(tables, key=_test_first)
            raise DawaError(f"{tree.name} has several tables. Give one, such as {example}.")
        if tables:
            return list_table(tree, tables[0], tags)
    if not filed:
        raise _no_classes(tree, has_images=bool(images))
    known = set(images)
    unreadable = [
        file
        for file in tree.files
        if "/" in file and file not in known and _suffix(file) not in _DOCUMENTS
    ]
    notes = [
        *_left_out(tree, [file for file in images if "/" not in file], "in no class folder"),
        *_left_out(tree, unreadable, "in no image format that can be read"),
    ]
    splits = splits_in_paths([file.partition("/")[2] for file in filed])
    if not splits and len(shared := sorted(set.intersection(*inner.values()))) > 1:
        _refuse_versions(tree, list(inner), shared)
        notes += [
            f"{tree.name}: {classes[0]} is taken for a class, with its folders {shared[0]} and "
            f"{shared[1]} mixed. If those are the classes, give {tree.path / classes[0]}."
        ]
    if tables:
        notes += [
            f"{tree.name}: the folders give the classes. "
            f"To take them from {tables[0]}, give {tree.path / tables[0]}."
        ]
    return replace(_listing(tree, filed, classes, tags), notes=notes, splits=splits)


def list_table(tree: FileTree, table: str, tags: Tags) -> Listing:
    """The images that a table in the tree names."""
    content, images = tree.content(table), tree.images()
    if not images and (beside := _images_beside(tree.path)):
        tree, images = beside, beside.images()
    read = read_label_table(table, content, images)
    listed = set(read.files)
    notes = _left_out(tree, [file for file in images if file not in listed], f"not in {table}")
    listing = _listing(tree, read.files, read.labels, tags)
    return replace(listing, notes=notes, splits=read.splits)


def _listing(tree: FileTree, files: list[str], classes: list[str], tags: Tags) -> Listing:
    read = ImageFiles(tree.name, files, lambda row: tree.source(files[row]), tags)
    return replace(Listing.by_names(tree.name, classes, read), files=files)


def _tables_in_text(tree: FileTree, images: list[str]) -> list[str]:
    """Such as Tiny ImageNet's val_annotations.txt."""
    texts = [file for file in tree.files if "/" not in file and _suffix(file) in TABLE_SUFFIXES]
    return [file for file in texts if labels_images(tree.content(file), images)]


def _images_beside(folder: Path) -> FileTree | None:
    """Food-101 keeps its lists in meta/, beside images/."""
    trees = (open_tree(folder.resolve().parent / name) for name in ("images", "Images"))
    return next(filter(None, trees), None)


def _inner_folders(files: list[str]) -> dict[str, set[str]]:
    """For each top folder, the folders right inside it that hold images."""
    inner: dict[str, set[str]] = {}
    for top, *within, _ in (file.split("/") for file in files):
        inner.setdefault(top, set()).update(within[:1])
    return inner


def _refuse_splits(tree: FileTree, inner: dict[str, set[str]], tables: list[str]) -> None:
    """One word is not enough: CIFAR-100 has a class "train", and ImageNet has "test tube"."""
    splits = [top for top in inner if split_in(top)]
    if nested := [top for top in splits if len(inner[top]) > 1]:
        # Tiny ImageNet has class folders only for training, and a table in val.
        labelled = [
            top for top in splits if _tables_in_text(part := tree.inside(top), part.images())
        ]
        example = f"such as {tree.path / min(nested + labelled, key=_test_first)}"
    elif len(splits) < 2 or len(splits) <= len(inner) / 2:
        return
    elif tables:
        example = f"by its table of labels, such as {tree.path / min(tables, key=_test_first)}"
    else:
        example = f"such as {tree.path / min(splits, key=_test_first)}, sorted into class folders"
    raise DawaError(
        f"{tree.name} holds splits ({', '.join(splits[:4])}), not classes. Give one, {example}."
    )


def _refuse_versions(tree: FileTree, tops: list[str], shared: list[str]) -> None:
    """ImageNet-C has a folder for each severity, 1 to 5, and the classes inside each."""
    are_severities = tops == ["1", "2", "3", "4", "5"] and len(shared) > len(tops)
    if are_severities or all(re.fullmatch(WORDNET_ID, folder) for folder in shared):
        raise DawaError(
            f"{tree.name} holds versions of a set ({', '.join(tops[:5])}), not classes. "
            f"Give one, such as {tree.path / tops[-1]}."
        )


def _test_first(name: str) -> tuple[bool, bool]:
    return "test" not in name.lower(), "val" not in name.lower()


def _no_classes(tree: FileTree, has_images: bool) -> DawaError:
    sets = [
        file
        for file in tree.files
        if _suffix(file) in ARRAY_SUFFIXES or re.fullmatch(r"test(_batch)?(\.bin)?", file)
    ]
    if sets and tree.path.is_dir():
        remedy = f"Give one of its files, such as {tree.path / min(sets, key=_test_first)}"
    elif sets:
        remedy = f"Unpack it, and give {min(sets, key=_test_first)}"
    elif not tree.path.is_dir() and any(_suffix(file) == ".parquet" for file in tree.files):
        remedy = "Unpack it, and give the folder of its Parquet files"
    else:
        refuse_unread_formats(tree.files, has_images)
        remedy = "Make one sub-folder for each class, as in cat/1.png, or add a labels.csv"
    return DawaError(f"{tree.name} has no images in sub-folders. {remedy}.")


def _left_out(tree: FileTree, files: list[str], reason: str) -> list[str]:
    if not files:
        return []
    count = "1 file is" if len(files) == 1 else f"{len(files):,} files are"
    examples = files[0] if len(files) == 1 else f"{files[0]} and others"
    return [f"{tree.name}: {count} left out, being {reason} ({examples})."]


def _suffix(file: str) -> str:
    return PurePosixPath(file).suffix.lower()
