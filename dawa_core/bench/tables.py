"""A run's table as CSV, Markdown, LaTeX and JSON. Names stay text in each."""

from collections.abc import Callable, Sequence
from typing import Any

from dawa_core.bench.scores import Line, Share, columns_of
from dawa_core.support.text import csv_text, markdown_text

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "\n": " "}
_LATEX |= {"ε": r"$\varepsilon$", "Δ": r"$\Delta$", "∞": r"$_\infty$", "ᵐ": "$^{mt}$", "ᵗ": ""}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"} | {"–": "--"}
_LATEX |= {"†": r"\dag{}", "‡": r"\ddag{}", "α": r"$\alpha$", "×": r"$\times$", "−": "$-$"}
_BOUND, _PARTIAL = "†", "‡"
_CSV_COLUMNS = """defense attack norm eps c images clean_accuracy robust_accuracy low_95 high_95
    clean_rejection_rate black_box_bound unfinished findings"""


def _percent(share: Share) -> str:
    return f"{100 * share.value:.1f} ({100 * share.low:.1f}–{100 * share.high:.1f})"


def grid(lines: list[Line], show: Callable[[Share], str] = _percent) -> list[list[str]]:
    """The header, then a row for each line: accuracy in %, with its 95% interval."""
    columns = columns_of(lines)
    has_delta, rejects = any(x.delta is not None for x in lines), any(x.can_reject for x in lines)
    header = ["Defense", "ε", "Images", "Clean"]
    if rejects:
        header.append("Rejected when clean")
    header += columns
    if has_delta:
        header.append("Δ")
    rows = [[*header, "Worst case"]]
    for line in lines:
        row = [line.defense, _budget(line), str(line.images), show(line.clean)]
        if rejects:
            row.append(f"{100 * line.clean_rejection_rate:.1f}" if line.can_reject else "")
        shown = {s.title: show(s.robust) + _marks(s.black_box_bound) for s in line.scores}
        row += [shown.get(column, "") for column in columns]
        if has_delta:
            row.append("" if line.delta is None else f"{100 * line.delta:.1f}")
        rows.append([*row, show(line.worst_case) + _marks(line.black_box_bound, line.is_partial)])
    return rows


def _marks(is_bound: bool, is_partial: bool = False) -> str:
    return (_BOUND if is_bound else "") + (_PARTIAL if is_partial else "")


def footnotes(lines: list[Line]) -> list[str]:
    """What the grid's marks mean, and the findings behind its figures."""
    notes = []
    if any(line.black_box_bound for line in lines):
        notes.append(f"{_BOUND} A black-box upper bound, which may be loose: the findings say why.")
    if any(line.is_partial for line in lines):
        notes.append(f"{_PARTIAL} The run is unfinished: the worst case of its attacks so far.")
    return notes + [
        f"{line.defense} at {_budget(line)}, {s.title}: {f.code}: {f.title}. {f.evidence}".strip()
        for line in lines
        for s in line.scores
        for f in s.findings
    ]


def _budget(line: Line) -> str:
    threat = line.threat
    return threat.format(threat.eps) + ("" if threat.norm == "Linf" else f" ({threat.norm})")


def markdown_table(rows: list[list[str]]) -> str:
    header, *body = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([header, "| --- " + "| ---: " * (len(rows[0]) - 1) + "|", *body]) + "\n"


def to_markdown(lines: list[Line]) -> str:
    header, *body = grid(lines)
    rows = [[*map(markdown_text, header)], *([markdown_text(name), *rest] for name, *rest in body)]
    return markdown_table(rows) + "".join(f"\n{markdown_text(note)}\n" for note in footnotes(lines))


def to_latex(lines: list[Line]) -> str:
    rows = grid(lines)
    header, *body = [
        " & ".join(c.translate(str.maketrans(_LATEX)) for c in row) + r" \\" for row in rows
    ]
    begin = r"\begin{tabular}{l" + "r" * (len(rows[0]) - 1) + "}"
    table = [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    notes = (note.translate(str.maketrans(_LATEX)) for note in footnotes(lines))
    return "\n".join([*table, *(rf"\par{{\footnotesize {note}}}" for note in notes), ""])


def to_csv(lines: list[Line]) -> str:
    """A row for each cell, with shares from 0 to 1."""
    rows: list[Sequence[object]] = [_CSV_COLUMNS.split()]
    for line in lines:
        cells = [
            (s.cell.attack, s.cell.c, s.robust, s.black_box_bound, s.findings) for s in line.scores
        ]
        cells.append(("worst-case", None, line.worst_case, line.black_box_bound, []))
        for attack, c, share, bound, findings in cells:
            figures = [round(x, 6) for x in (line.clean.value, share.value, share.low, share.high)]
            names = line.defense, attack
            found = "; ".join(f"{f.code}: {f.evidence or f.title}" for f in findings)
            caveats = [line.clean_rejection_rate, bound, line.is_partial, found]
            rows.append([*names, *vars(line.threat).values(), c, line.images, *figures, *caveats])
    return csv_text(rows)


def to_json(lines: list[Line]) -> dict[str, Any]:
    def worst(line: Line) -> dict[str, Any]:
        share = line.worst_case
        figures = {"robust_accuracy": share.value, "interval": [share.low, share.high]}
        caveats = {"black_box_bound": line.black_box_bound, "unfinished": line.is_partial}
        return {
            "defense": line.defense,
            **vars(line.threat),
            "images": line.images,
            **figures,
            **caveats,
        }

    rows = [score.as_json() for line in lines for score in line.scores]
    return {"format_version": 1, "rows": rows, "worst_case": [worst(line) for line in lines]}


EXPORTS = {"table.csv": to_csv, "table.md": to_markdown, "table.tex": to_latex}
