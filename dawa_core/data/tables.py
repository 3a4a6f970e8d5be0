"""A table with a row for each image: its file name, its label, and perhaps its split."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from dawa_core.data.splits import split_in, splits_in_column, splits_in_folders, splits_in_paths
from dawa_core.support.errors import DawaError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

# The surest first: beside a true label, "target" is the class that an attack aims at.
_LABEL_TITLES = (
    *("truelabel", "trueclass", "groundtruth"),
    *("label", "labels", "finelabel", "class", "classid", "classname", "category", "target", "y"),
)
# Labels go by any noun, such as "breed", so only what is known to be something else is refused.
_OTHER_TITLE = re.compile(
    r"(y|is|model)?(pred|guess|output|score|conf|prob|loss|correct|adv|attack).*"
    r"|.*(split|fold|subset|usage|width|height|size|count|weight|eps|epsilon|seed)"
    r"|set|index|idx|row|target(class|label)"
)
# Kaggle's ImageNet labels: a class and the corners of its box, for each object in the image.
_BOX = r"(\S+)(?: [0-9]+){4}"
_NOT_CLASSES = ("images", "image", "img", "imgs", "jpegimages", "data")

Rows = dict[int, list[str]]
"""The cells of each row that is not blank, by its line number."""


@dataclass(frozen=True)
class LabelTable:
    """The images that a table names, in its order."""

    files: list[str]
    labels: list[str]
    splits: list[str] | None


def read_label_table(name: str, content: bytes, images: list[str]) -> LabelTable:
    finder = _ImageFinder(images)
    rows, file_column = _split(name, content, finder)
    header, rows = _take_header(rows, file_column, finder)
    files = [_image_in(name, line, rows[line], file_column, finder) for line in rows]
    columns = _other_columns(name, header, rows, file_column)
    label_column = titled_label_column(header, file_column)
    splits = None
    for place in [place for place in columns if place != label_column]:
        if found := splits_in_column(plain_title(_cell(header, place)), columns[place]):
            del columns[place]
            splits = splits or found
    if label_column is None:
        labels = _untitled_labels(name, header, columns) if columns else _class_folders(files)
        if labels is None:
            raise _no_labels(name, [title for p, title in enumerate(header) if p != file_column])
    else:
        labels = [_cell(cells, label_column) for cells in rows.values()]
    table = LabelTable(files, [_bare(label) for label in labels], splits or splits_in_paths(files))
    return _once_each(name, list(rows), table)


def labels_images(content: bytes, images: list[str]) -> bool:
    """Whether a text file is a table with labels, and not a README or a list of names."""
    try:
        rows, _ = _split("", content, _ImageFinder(images))
    except DawaError:
        return False
    return sum(len(cells) > 1 for cells in rows.values()) >= len(images) / 2


def titled_label_column(header: Sequence[str], skipped: int | None = None) -> int | None:
    titles = [plain_title(cell) for cell in header]
    for title in _LABEL_TITLES:
        if title in titles and titles.index(title) != skipped:
            return titles.index(title)
    return None


def plain_title(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


class _ImageFinder:
    """Tables name an image by any end of its path, with or without the extension."""

    def __init__(self, images: list[str]) -> None:
        self._images = set(images)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for image in images:
            path = PurePosixPath(_plain(image))
            for key in {path.name, path.stem}:
                self._by_name[key].append(image)

    def find(self, typed: str) -> list[str]:
        if typed in self._images:
            return [typed]
        *folders, name = _plain(typed).split("/")
        return [
            image
            for image in self._by_name.get(name, [])
            # Either path may be the longer: the table may have been written on another machine.
            if all(map(str.__eq__, folders[::-1], _plain(image).split("/")[-2::-1]))
        ]


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").casefold()


def _split(name: str, content: bytes, finder: _ImageFinder) -> tuple[Rows, int]:
    """The rows and the column of file names, under the delimiter that names the most images."""
    try:
        text = content.decode("utf-8-sig")
        readings = [_rows(text, delimiter) for delimiter in ",;\t| "]
    except (UnicodeError, csv.Error) as error:
        raise DawaError(f"{name} is not a table in UTF-8. Save it as CSV UTF-8.") from error
    counts = [_images_by_column(rows, finder) for rows in readings]
    # A whole line can end as a path does, so a delimiter that finds as many images comes first.
    scores = [
        (max(count.values(), default=0), sum(len(cells) > 1 for cells in rows.values()))
        for count, rows in zip(counts, readings, strict=True)
    ]
    best = scores.index(max(scores))
    count = counts[best]
    if not count:
        raise DawaError(
            f"{name} names no image in its folder. Give rows such as 1.png,cat, "
            "and keep the table beside the images or above them."
        )
    (column, most), *others = count.most_common(2)
    if others and others[0][1] == most:
        raise DawaError(f"Two columns of {name} could name the images. Keep one of them.")
    return readings[best], column


def _rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("#"):
            rows[reader.line_num] = cells
    return rows


def _images_by_column(rows: Rows, finder: _ImageFinder) -> Counter[int]:
    """A bare number counts for less, since a label or a row's index can look like 3.png."""
    naming = (row for row in rows.values() if len(row) > 1 or not row[0].isdigit())
    cells = {place for row in naming for place in enumerate(row)}
    count: Counter[int] = Counter()
    for column, cell in cells:
        if finder.find(cell):
            count[column] += 1 if cell.isdigit() else 2
    return count


def _take_header(rows: Rows, file_column: int, finder: _ImageFinder) -> tuple[list[str], Rows]:
    """Titles may stand above it. A first row whose image is missing must not pass for one."""
    header: list[str] = []
    remaining = dict(rows)
    for line, cells in rows.items():
        typed = _cell(cells, file_column)
        looks_like_file = r"[0-9]|\.\w+$" if len(cells) > 1 else r"^\S*(/\S+|\.[a-zA-Z]{3,4})$"
        if finder.find(typed) or re.search(looks_like_file, typed):
            break
        del remaining[line]
        header = cells if len(cells) > 1 else []
        if any(plain_title(cell) in _LABEL_TITLES for cell in header):
            break
    return header, remaining


def _image_in(name: str, line: int, cells: list[str], column: int, finder: _ImageFinder) -> str:
    where, typed = f"{name}, line {line}", _cell(cells, column)
    found = finder.find(typed)
    if not found:
        raise DawaError(f"{where}: there is no image {typed[:80]!r}. Add it, or drop the row.")
    if len(found) > 1:
        raise DawaError(f"{where}: {typed} may be {found[0]} or {found[1]}. Give its path.")
    return found[0]


def _other_columns(
    name: str, header: list[str], rows: Rows, file_column: int
) -> dict[int, list[str]]:
    """Those that hold anything. Under a header, a column with no title is pandas's index."""
    for line, cells in rows.items():
        if header and len(cells) > len(header):
            raise DawaError(
                f"{name}, line {line} has more cells than the header. Put its label in quotes."
            )
    places = {place for cells in rows.values() for place, cell in enumerate(cells) if cell}
    return {
        place: [_cell(cells, place) for cells in rows.values()]
        for place in sorted(places - {file_column})
        if not header or header[place]
    }


def _untitled_labels(
    name: str, header: list[str], columns: dict[int, list[str]]
) -> list[str] | None:
    """The only column that can hold them, if there is one."""
    numbers = [place for place, cells in columns.items() if all(map(str.isdigit, cells))]
    if not header and len(columns) == 5 and len(numbers) == 4:  # Tiny ImageNet adds a box.
        columns = {place: cells for place, cells in columns.items() if place not in numbers}
    titles = {place: plain_title(_cell(header, place)) for place in columns}
    # Kaggle's file of answers has the title of the predictions that are held against it.
    is_answers = "solution" in name.lower() and list(titles.values()) == ["predictionstring"]
    possible = [
        place for place in columns if is_answers or not _OTHER_TITLE.fullmatch(titles[place])
    ]
    if len(possible) == len(columns) == 1:
        return columns[possible[0]]
    if possible:
        raise DawaError(
            f"{name} does not say which column holds the labels. Give it a header row, "
            'with "label" above that column.'
        )
    return None


def _no_labels(name: str, titles: list[str]) -> DawaError:
    if title := next(filter(None, titles), None):
        return DawaError(
            f"{name} has no column of true labels, only {title[:60]!r}. Add one, "
            'or put "label" above that column if it holds them.'
        )
    return DawaError(
        f"{name} lists images without labels, and they do not lie in one folder for each class. "
        "Add each one's label, as in 1.png,cat."
    )


def _class_folders(files: list[str]) -> list[str] | None:
    """Each file's class, if its folders leave no doubt."""
    paths = [file.split("/")[:-1] for file in files]
    if len(set(map(len, paths))) > 1:
        return None
    levels = [list(folders) for folders in zip(*paths, strict=True)]
    varying = [level for level in levels if len(set(level)) > 1 and not splits_in_folders(level)]
    if varying:
        return varying[0] if len(varying) == 1 else None
    named = [
        level for level in levels if level[0].lower() not in _NOT_CLASSES and not split_in(level[0])
    ]
    return named[-1] if named else None


def _bare(label: str) -> str:
    """Without boxes, and without the .0 that pandas writes once a column has had a gap."""
    spaced = " ".join(label.split())
    if re.fullmatch(rf"{_BOX}( {_BOX})*", spaced):
        return " and ".join(dict.fromkeys(re.findall(_BOX, spaced)))
    return re.sub(r"^([0-9]+)[.,]0+$", r"\1", label)


def _once_each(name: str, lines: list[int], table: LabelTable) -> LabelTable:
    first: dict[str, int] = {}
    for row, file in enumerate(table.files):
        where, earlier = (
            f"{name}, line {lines[row]}: {PurePosixPath(file).name}",
            first.setdefault(file, row),
        )
        if not table.labels[row]:
            raise DawaError(f"{where} has no label. Add one, or drop the row.")
        if table.labels[row] != table.labels[earlier]:
            raise DawaError(f"{where} has another label further up. Keep one row.")
        if table.splits and table.splits[row] != table.splits[earlier]:
            raise DawaError(f"{where} is in another split further up. Keep one row.")
    splits = [table.splits[row] for row in first.values()] if table.splits else None
    return LabelTable(list(first), [table.labels[row] for row in first.values()], splits)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
