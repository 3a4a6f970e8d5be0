"""Telling training images from test images, where one source holds both."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dawa_core.data.labelled import Listing
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted

_WORD = (
    r"(train(?:ing|val)?|test(?:ing)?|h[eo]ld[ _-]?out|val(?:id(?:ation)?)?|dev|eval)(?:set|data)?"
)
_IN_A_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])", re.IGNORECASE)
# FER2013 has PublicTest and PrivateTest.
_A_CELL = re.compile(rf"(?:public|private)?[ _-]?{_WORD}(?:[ _-]?(?:set|data|[0-9]+))?")
_TITLE = re.compile(r".*(split|partition|fold)|set|subset")
_FLAG_TITLE = re.compile(rf"(?:is)?{_WORD}(?:img|image)?")
_YES, _NO = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "false", "f", "no", "n"}


def split_in(name: str) -> str | None:
    """`train`, `val` or `test`, if the name of a file or folder has a word for one."""
    match = _IN_A_NAME.search(name)
    return _usual_word(match[1]) if match else None


def splits_in_column(title: str, cells: Sequence[str]) -> list[str] | None:
    """Each row's split, if that is what the column holds. `title` is in lower case, unspaced."""
    values = {cell.lower() for cell in cells}
    if (flag := _FLAG_TITLE.fullmatch(title)) and values <= _YES | _NO:
        marked = _usual_word(flag[1])
        unmarked = "test" if marked == "train" else "train"
        return [marked if cell.lower() in _YES else unmarked for cell in cells]
    known = {value: _usual_word(m[1]) for value in values if (m := _A_CELL.fullmatch(value))}
    kinds = set(known.values())
    # "train" alone may be a class.
    is_evident = len(kinds) > 1 or (len(known) == len(values) and kinds != {"train"})
    if not is_evident and not _TITLE.fullmatch(title):
        return splits_in_folders(cells)  # Such as train_images and test_images.
    return [known.get(cell.lower()) or cell.lower() or "none" for cell in cells]


def splits_in_paths(files: Sequence[str]) -> list[str] | None:
    """Each file's split, if their folders at some depth are all named after several splits."""
    for folders in zip(*(file.split("/")[:-1] for file in files), strict=False):
        if splits := splits_in_folders(folders):
            return splits
    return None


def splits_in_folders(folders: Sequence[str]) -> list[str] | None:
    known = {folder: split for folder in set(folders) if (split := split_in(folder))}
    if len(known) < len(set(folders)) or len(set(known.values())) < 2:
        return None
    return [known[folder] for folder in folders]


def one_split(listing: Listing, name: str, train: bool, named: str | None) -> Listing:
    """The split that is named; else the one for training, or else the one for testing."""
    held = set(listing.splits or ())
    if named is None and held == {"train"} and not train:
        return replace(listing, notes=[*listing.notes, f"{name} holds only training images."])
    if named == "all" or (named is None and len(held) < 2):
        return listing
    if listing.splits is None:
        raise DawaError(f"{name} marks no images as splits. Leave out @{named}.")
    chosen = choose_split(name, listing.splits, train, named)
    rows = [row for row, split in enumerate(listing.splits) if split == chosen]
    notes = list(listing.notes)
    if named is None:
        others = counted(len(listing.splits) - len(rows), "image")
        notes.append(
            f"{name}: the {chosen} split is taken, which leaves out {others}. "
            f"To take another, or all, end the path with its name, as in {name}@all."
        )
    return replace(listing.only(rows), notes=notes)


def choose_split(name: str, splits: Sequence[str], train: bool, named: str | None) -> str:
    held = sorted(set(splits))
    if named is not None:
        match = _A_CELL.fullmatch(named)
        wanted = [_usual_word(match[1]) if match else named]
    else:
        wanted = ["train"] if train else ["test", "val"]
    for split in wanted:
        if split in held:
            return split
    raise DawaError(
        f"{name} has no {wanted[0]} split, only {', '.join(split[:20] for split in held[:6])}. "
        f"Name one after the path, as in {name}@{held[-1][:20]}, or take them all with @all."
    )


def _usual_word(word: str) -> str:
    starts = {"train": "train", "test": "test", "hold": "test", "held": "test"}
    return next((usual for start, usual in starts.items() if word.lower().startswith(start)), "val")
