"""The paper's table as plain data, for results.html."""

from collections.abc import Iterable
from dataclasses import dataclass

from dawa_core.bench.plan import Cell
from dawa_core.bench.published import published_beside
from dawa_core.bench.scores import Line, Score, Share, columns_of
from dawa_core.core.threat import Threat


@dataclass(frozen=True)
class TableCell:
    """One place in the table. `text` stands under `share`, or in its place."""

    column: str
    share: Share | None = None
    text: str = ""
    cell: str | None = None
    """What a click on it opens."""
    lowest: bool = False
    is_bound: bool = False
    """Only black-box attacks could run."""


@dataclass(frozen=True)
class TableRow:
    defense: str
    measured: list[TableCell]
    published: list[TableCell]
    swept: list[TableCell]
    """Its cells that have no column. They count in its worst case like the others."""


def cell_name(cell: Cell) -> str:
    """Within its row, as the URL holds it."""
    return cell.attack if cell.has_usual_c else f"{cell.attack}-c{cell.c:g}"


def find_cell(scores: Iterable[Score], name: str | None) -> Score | None:
    return next((score for score in scores if cell_name(score.cell) == name), None)


def shown_columns(lines: list[Line]) -> list[Score]:
    """A score to stand for each column. Figure 3 has a sweep of c, unless there is nothing else."""
    scores = [score for line in lines for score in line.scores]
    usual = [score for score in scores if score.cell.has_usual_c] or scores
    order = columns_of(lines)
    one_each = {cell_name(score.cell): score for score in usual}
    return sorted(one_each.values(), key=lambda score: order.index(score.title))


def table_rows(lines: list[Line]) -> list[TableRow]:
    columns = shown_columns(lines)
    return [_row(line, columns, lines) for line in lines]


def _row(line: Line, columns: list[Score], table: list[Line]) -> TableRow:
    names = [other.defense for other in table]
    paper = published_beside(line.defense, names) if line.threat == Threat() else {}
    scores = [find_cell(line.scores, cell_name(column.cell)) for column in columns]
    lowest = min(score.robust.value for score in line.scores)

    def entry_of(score: Score) -> TableCell:
        return TableCell(
            column=score.title,
            share=score.robust,
            cell=cell_name(score.cell),
            lowest=score.robust.value == lowest,
            is_bound=score.black_box_bound,
        )

    # Each entry, with the paper's figure for it.
    pairs: list[tuple[TableCell, float | None]] = [
        (TableCell("Clean", line.clean), paper.get("clean"))
    ]
    if any(other.can_reject for other in table):
        rate = f"{100 * line.clean_rejection_rate:.1f}" if line.can_reject else ""
        pairs.append((TableCell("Rejected when clean", text=rate), None))
    has_delta = any(other.delta is not None for other in table)
    for column, score in zip(columns, scores, strict=True):
        entry = entry_of(score) if score else TableCell(column.title)
        pairs.append((entry, paper.get(cell_name(column.cell))))
        if has_delta and cell_name(column.cell) == "dawa-mt":
            delta = "" if line.delta is None else f"{100 * line.delta:.1f}"
            theirs = paper["autoattack"] - paper["dawa-mt"] if paper else None
            pairs.append((TableCell("Δ", text=delta), theirs))
    bound = "black-box bound" if line.black_box_bound else ""
    remark = "so far" if line.is_partial else bound
    pairs.append((TableCell("Worst case", line.worst_case, remark, lowest=True), None))
    published = [
        TableCell(e.column, text="" if value is None else f"{value:.2f}") for e, value in pairs
    ]
    shown = {cell_name(column.cell) for column in columns}
    swept = [score for score in line.scores if cell_name(score.cell) not in shown]
    swept.sort(key=lambda score: (score.cell.attack, score.cell.c or 0))
    return TableRow(
        defense=line.defense,
        measured=[entry for entry, _ in pairs],
        published=published if paper else [],
        swept=[entry_of(score) for score in swept],
    )
