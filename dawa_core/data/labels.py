"""Class names: reading a list of them, and finding the one that a label means."""

import ast
import csv
import difflib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from dawa_core.data.imagenet import WORDNET_ID, imagenet_classes, imagenet_indices, imagenet_names
from dawa_core.support.errors import DawaError

MAX_CLASSES = 100_000

_NUMBERED_LINES = (
    r'"?(?P<index>[0-9]{1,9})(?:\.0)?"?(?:\s*[,;:=|)]|\.(?![0-9])|\s+-\s|\s)\s*(?P<name>\S.*)',
    r'(?P<name>.*\S) ?[,;:=|\t]\s*"?(?P<index>[0-9]{1,9})"?',
)
_TITLES_OF_NAMES = ("classname", "labelname", "name", "label", "class", "category")
_KEYS_OF_NAMES = ("class_to_idx", "id2label", "class_names", "classes", "label_names", "names")


def numbered_classes(count: int, first: int = 0) -> list[str]:
    return [str(number) for number in range(first, first + count)]


def is_numbered(class_names: Sequence[str]) -> bool:
    """Whether the names are merely "0".."K-1", and so say nothing."""
    return list(class_names) == numbered_classes(len(class_names))


def string_ordered_classes(count: int) -> list[str]:
    """0, 1, 10, 11, 2...: the outputs of a model that ImageFolder fed with numbered folders."""
    return sorted(numbered_classes(count))


def is_index(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", text) is not None


def find_label(text: str | int, class_names: Sequence[str]) -> int:
    """The index of the class that a label means. An unknown label's error lists the nearest.

    Args:
        text: A name in any letter case or spacing, an ImageNet id such as n01440764, or an
            index. Where classes are named by numbers, a str is tried as a name first.
        class_names: The defense's `class_names`.
    """
    matches = classes_named(text, class_names) if isinstance(text, str) else []
    if len(matches) == 1:
        return matches[0]
    typed = str(text).strip()
    if matches:
        options = " or ".join(f"{index} ({class_names[index]})" for index in matches[:5])
        raise DawaError(f"The label {typed!r} fits several classes. Give its index: {options}.")
    if is_index(typed.removeprefix("-")):
        if not 0 <= int(typed) < len(class_names):
            raise DawaError(f"No class {typed}. Give a name, or 0..{len(class_names) - 1}.")
        return int(typed)
    if re.fullmatch(WORDNET_ID, typed):
        raise DawaError(
            f"No class {typed!r}. If the model has it, give --classes a file with the WordNet id "
            "of each output."
        )
    raise DawaError(f"No class {typed!r}. The nearest are: {nearest_names(typed, class_names)}.")


def classes_named(name: str, class_names: Sequence[str]) -> list[int]:
    """The classes with this very name; else with it in another case or spacing, or as a synonym."""
    if name in class_names:
        return [index for index, other in enumerate(class_names) if other == name]
    whole, synonyms = _spellings(tuple(class_names))
    if found := whole.get(_plain(name)) or synonyms.get(_plain(name)):
        return list(found)
    if not re.fullmatch(WORDNET_ID, name):
        return []
    if indices := _wordnet_indices(tuple(class_names)):
        return [indices[name]] if name in indices else []
    # Among more classes than ImageNet's 1,000, a word such as "cairn" has several meanings.
    if name in imagenet_indices() and len(class_names) <= len(imagenet_indices()):
        return classes_named(imagenet_names()[imagenet_indices()[name]], class_names)
    return []


def nearest_names(text: str, names: Sequence[str]) -> str:
    """The three likeliest meanings of a mistyped name, for a message."""
    typed = _plain(text)[:100]

    def likeness(name: str) -> tuple[bool, float]:
        plain = _plain(name)
        return typed in plain, difflib.SequenceMatcher(None, typed, plain).ratio()

    return ", ".join(sorted(names, key=likeness, reverse=True)[:3])


def parse_class_names(text: str) -> list[str]:
    """From JSON or a Python literal, from lines (numbered or not), or from one line with commas."""
    text = re.sub(r"^(# |// |```).*", "", text.removeprefix("\ufeff"), flags=re.MULTILINE).strip()
    if text.startswith(("[", "{")):
        return class_names_in(_literal(text))
    lines = [line for raw in text.splitlines() if (line := raw.strip(" \t\xa0,;"))]
    if len(lines) == 1:
        names = next(csv.reader(lines, skipinitialspace=True))
    else:
        names = _column_of_names(lines) or _without_numbers(lines) or lines
    # In a list so long that words repeat, the id stays as a synonym, for folders to be matched by.
    kept = r"\2, \1" if len(names) > len(imagenet_indices()) else r"\2"
    cleaned = (re.sub(rf"^({WORDNET_ID})[\s,;:]+(.+)", kept, _unquoted(name)) for name in names)
    return [name for name in cleaned if name]


def class_names_in(value: Any) -> list[str]:
    """From a list, a map from index to name or from name to index, or a config that has one."""
    if isinstance(value, Mapping):
        for key in _KEYS_OF_NAMES:
            if isinstance(value.get(key), Mapping | list):
                return class_names_in(value[key])
        if all(type(index) is int for index in value.values()):
            value = _in_order([(index, name) for name, index in value.items()])
        elif all(is_index(str(index)) for index in value):
            value = _in_order([(int(index), name) for index, name in value.items()])
    if isinstance(value, list | tuple):
        # Keras gives each ImageNet class as ["n01440764", "tench"].
        names = [name[-1] if isinstance(name, list) and name else name for name in value]
        if all(isinstance(name, str | int) for name in names):
            return [str(name) for name in names]
    raise DawaError('Cannot find class names there. Give ["cat", "dog"], or {"0": "cat", ...}.')


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text)  # What print(class_to_idx) gives.
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise DawaError(f"The class names are not valid JSON ({error}). Mend that.") from None


def _column_of_names(lines: list[str]) -> list[str] | None:
    """None unless the lines are a table of three or more columns, one of which holds indices."""
    for delimiter in ",;\t":
        header, rows = _wide_table(lines, delimiter)
        columns = dict(enumerate(zip_longest(*rows, fillvalue="")))
        orders = {order for cells in columns.values() if (order := _as_order(cells))}
        if not orders:
            continue
        texts = [
            place
            for place, cells in columns.items()
            if all(cells) and not all(re.fullmatch(rf"[0-9.]+|{WORDNET_ID}", c) for c in cells)
        ]
        titles = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
        titled = [p for title in _TITLES_OF_NAMES for p in texts if titles[p : p + 1] == [title]]
        if len(orders) > 1 or len(places := titled[:1] or texts) != 1:
            raise DawaError(
                "Cannot tell which columns hold the classes' numbers and names. "
                "Keep only those two, as in 0,cat."
            )
        return [columns[places[0]][row] for row in orders.pop()]
    return None


def _wide_table(lines: list[str], delimiter: str) -> tuple[list[str], list[list[str]]]:
    """Its header, if it has one, and its rows. No rows if the delimiter may be part of a name."""
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [], []
    header: list[str] = []
    while rows and not any(re.fullmatch(r"[0-9]+(\.0)?\s*", cell) for cell in rows[0]):
        header = rows.pop(0)  # Titles may stand above it.
    widths = set(map(len, rows))
    if len(header) > 2:
        return header, rows if max(widths, default=0) <= len(header) else []
    has_synonyms = delimiter == "," and any(", " in line for line in lines)
    return [], rows if len(widths) == 1 and min(widths) > 2 and not has_synonyms else []


def _as_order(cells: Sequence[str]) -> tuple[int, ...] | None:
    """The rows by their numbers, if these count from 0 or 1."""
    numbers = [cell.strip().removesuffix(".0") for cell in cells]
    for start in (0, 1):
        due = [str(number) for number in range(start, start + len(cells))]
        if len(cells) > 1 and set(numbers) == set(due):
            return tuple(sorted(range(len(cells)), key=lambda row: int(numbers[row])))
    return None


def _without_numbers(lines: list[str]) -> list[str] | None:
    """None unless the numbers are indices: "20 km/h" and "30 km/h" are names."""
    for pattern in _NUMBERED_LINES:
        matches = [re.fullmatch(pattern, line) for line in lines]
        rows = [(int(match["index"]), match["name"]) for match in matches if match]
        # Titles and a header may stand above the rows.
        if len({name for _, name in rows}) < 2 or not all(matches[-len(rows) :]):
            continue
        indices = sorted(index for index, _ in rows)
        if indices[0] == 0 or indices == list(range(1, len(rows) + 1)):
            return _in_order(rows)
    return None


def _in_order(rows: list[tuple[int, Any]]) -> list[Any]:
    rows = sorted(rows, key=lambda row: row[0])
    start = 1 if rows and rows[0][0] == 1 else 0
    for expected, (index, name) in enumerate(rows, start):
        if index != expected:
            raise DawaError(
                f"The class {str(name)[:60]!r} has the number {index} where {expected} is due. "
                "Number every class once, or give the names as a JSON list."
            )
    return [name for _, name in rows]


def _unquoted(name: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", name.strip()).strip()


@lru_cache(maxsize=8)
def _wordnet_indices(names: tuple[str, ...]) -> dict[str, int]:
    """The index of each WordNet id, if these are one of ImageNet's lists of classes."""
    # Some models put "background" first, or "other" last.
    for start, extra in ((0, 0), (1, 1), (0, 1)):
        known = imagenet_classes(len(names) - extra)
        # Every library words some of the names in its own way.
        alike = sum(
            _plain(name.partition(",")[0]) == _plain(own.partition(",")[0])
            for name, own in zip(names[start:], known.values(), strict=False)
        )
        if alike > len(names) / 2 or (known and not extra and is_numbered(names)):
            return {wordnet_id: index for index, wordnet_id in enumerate(known, start)}
    return {}


def _plain(name: str) -> str:
    return re.sub(r"(?:[\s_]|\b-)+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


@lru_cache(maxsize=8)
def _spellings(names: tuple[str, ...]) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    whole: dict[str, list[int]] = {}
    synonyms: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        whole.setdefault(_plain(name), []).append(index)
        # ImageNet's names are often lists: "pickup, pickup truck".
        for synonym in {_plain(part) for part in name.split(",")}:
            synonyms.setdefault(synonym, []).append(index)
    return whole, synonyms
