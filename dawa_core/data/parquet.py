"""A data set in Parquet files, as the Hugging Face hub keeps one: a row holds an image file."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from dawa_core.data.arrays import with_labels
from dawa_core.data.image_files import ImageFiles
from dawa_core.data.imagenet import imagenet_indices, imagenet_names
from dawa_core.data.labelled import MAX_UNPACKED_BYTES, Listing
from dawa_core.data.splits import choose_split, split_in, splits_in_column
from dawa_core.data.tables import plain_title, titled_label_column
from dawa_core.data.tags import Tags
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted, first_line

_SHARD = re.compile(r"-[0-9]{5}-of-([0-9]{5})")


@dataclass(frozen=True)
class _Group:
    """Rows that are packed together, so that one image cannot be read without the others."""

    path: Path
    number: int
    rows: int


def list_parquet_folder(folder: Path, files: list[str], train: bool, tags: Tags) -> Listing:
    """The files of one split, such as data/test-00000-of-00002.parquet and the next."""
    name, notes, chosen = folder.resolve().name, [], None
    splits = [split_in(file) or "none" for file in files]
    if tags.split != "all" and (len(set(splits)) > 1 or (tags.split and "none" not in splits)):
        chosen = choose_split(name, splits, train, tags.split)
        files = [file for file, split in zip(files, splits, strict=True) if split == chosen]
        if tags.split is None:
            others = counted(len(splits) - len(files), "Parquet file")
            notes.append(f"{name}: the {chosen} split is taken, which leaves out {others}.")
    versions = sorted({Path(file).parent for file in files})
    if len(versions) > 1 and not all(split_in(version.name) for version in versions):
        raise DawaError(f"{name} holds several sets. Give one, such as {folder / versions[0]}.")
    listing = list_parquet(name, [folder / file for file in files], tags)
    if chosen or (set(splits) == {"train"} and not listing.splits):
        listing = replace(listing, splits=[chosen or "train"] * len(listing.labels))
    return replace(listing, notes=[*notes, *listing.notes])


def list_parquet(name: str, paths: list[Path], tags: Tags) -> Listing:
    with _opened(paths[0]) as file:
        schema = file.schema_arrow
    images, labels = _image_column(name, schema), _label_column(name, schema)
    groups = [group for path in paths for group in _groups(path)]
    starts = [0, *accumulate(group.rows for group in groups)]
    if not starts[-1]:
        raise DawaError(f"{name} has no rows. Download it again.")

    @lru_cache(maxsize=1)
    def unpacked(group: _Group) -> Any:
        with _opened(group.path) as file:
            return file.read_row_group(group.number, [images])[images]

    def image_file(row: int) -> bytes:
        place = bisect_right(starts, row) - 1
        cell = unpacked(groups[place])[row - starts[place]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise DawaError(
                f"Row {row} of {name} holds no image, at most the path of one. "
                "Give the image files, with a CSV of their labels."
            )
        return content

    rows = [f"Row {row} of {name}" for row in range(starts[-1])]
    listing = with_labels(
        name,
        _labels(name, _cells(paths, labels)),
        _class_names(schema, labels),
        ImageFiles(name, rows, image_file, tags),
        tags.shift,
    )
    return replace(
        listing,
        files=_file_names(paths, schema.field(images)),
        splits=_splits(paths, schema, labels),
        notes=_missing_shards(name, paths),
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream)
    except (MemoryError, PermissionError):
        raise
    except (pyarrow.ArrowException, OSError) as error:
        with path.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise DawaError(f"{path.name} is a Git LFS pointer. Run: git lfs pull") from None
        raise DawaError(
            f"{path.name} is not a whole Parquet file ({first_line(error)[:100].rstrip('.')}). "
            "Copy or download it again."
        ) from error


def _groups(path: Path) -> list[_Group]:
    with _opened(path) as file:
        stored = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    if any(group.total_byte_size > MAX_UNPACKED_BYTES for group in stored):
        raise DawaError(f"{path.name} unpacks to more than the limit of 8 GiB at once. Split it.")
    return [_Group(path, number, group.num_rows) for number, group in enumerate(stored)]


def _cells(paths: list[Path], column: str) -> list[Any]:
    cells = []
    for path in paths:
        with _opened(path) as file:
            table = file.read([column])
        if not table.num_columns:
            raise DawaError(f"{path.name} has no column {column!r}. Give the files of one set.")
        cells += table.flatten()[0].to_pylist()
    return cells


def _image_column(name: str, schema: Any) -> str:
    def holds_files(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return any(part.name == "bytes" for part in kind)
        return kind in (pyarrow.binary(), pyarrow.large_binary())

    columns = [field.name for field in schema if holds_files(field.type)]
    titled = [column for column in columns if plain_title(column) in ("image", "img")]
    if len(titled or columns) != 1:
        raise DawaError(
            f"{name} needs one column of image files; it has {schema.names[:6]}. "
            'Call that column "image".'
        )
    return (titled or columns)[0]


def _label_column(name: str, schema: Any) -> str:
    if (place := titled_label_column(schema.names)) is not None:
        return schema.names[place]
    declared = [column for column in schema.names if _declared_names(schema, column)]
    if len(declared) != 1:
        raise DawaError(
            f"{name} does not say which column holds the labels; it has {schema.names[:6]}. "
            'Call that column "label".'
        )
    return declared[0]


def _labels(name: str, cells: list[Any]) -> np.ndarray:
    if all(cell == -1 for cell in cells):
        raise DawaError(f"{name} has no labels: every one is -1. Give the validation split.")
    if None in cells:
        raise DawaError(f"Row {cells.index(None)} of {name} has no label. Add one, or drop it.")
    try:
        return np.array(cells)
    except ValueError:
        raise DawaError(f"{name} has several labels for an image. Give one each.") from None


def _declared_names(schema: Any, column: str) -> list[str] | None:
    """What the datasets library writes for a ClassLabel."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return [str(name) for name in names]
    except (TypeError, KeyError, ValueError):
        return None


def _class_names(schema: Any, column: str) -> np.ndarray | None:
    names = _declared_names(schema, column)
    if names and len(names) == len(imagenet_indices()):
        alike = sum(known in name for known, name in zip(imagenet_names(), names, strict=True))
        if alike > len(names) / 2:  # Every library words them in its own way, but ids are sure.
            names = list(imagenet_indices())
    return np.array(names) if names else None


def _file_names(paths: list[Path], images: Any) -> list[str] | None:
    if not pyarrow.types.is_struct(images.type) or images.type.get_field_index("path") < 0:
        return None
    names = _cells(paths, f"{images.name}.path")
    return names if all(isinstance(name, str) for name in names) else None


def _splits(paths: list[Path], schema: Any, labels: str) -> list[str] | None:
    for field in schema:
        is_text = field.type in (pyarrow.string(), pyarrow.large_string())
        is_plain = pyarrow.types.is_primitive(field.type) or pyarrow.types.is_dictionary(field.type)
        if field.name != labels and (is_text or is_plain):
            cells = [str(cell) for cell in _cells(paths, field.name)]
            if splits := splits_in_column(plain_title(field.name), cells):
                return splits
    return None


def _missing_shards(name: str, paths: list[Path]) -> list[str]:
    match = _SHARD.search(paths[0].name)
    if not match or len(paths) >= int(match[1]):
        return []
    return [
        f"{name}: only {len(paths)} of the split's {int(match[1])} files are read. "
        "For the whole split, give a folder that has them all."
    ]
