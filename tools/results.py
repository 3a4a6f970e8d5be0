"""Rewrite the docs' tables from the recorded runs."""

import re
from pathlib import Path

from dawa_core.bench.published import TABLE_1
from dawa_core.bench.recorded import measured, recorded_scores
from dawa_core.bench.scores import lines_of
from dawa_core.bench.tables import markdown_table
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import BUNDLED, DEFAULT
from dawa_core.views.benchmark.figures import c_sweeps, crossing

ROOT = Path(__file__).parents[1]
PAPER = {"pgd": "PGD", "cw": "C&W", "mifpe": "MIFPE", "dawa": "DAWA", "autoattack": "AA"}
PAPER["dawa-mt"] = "DAWA^mt"
OURS = {"autoattack-folded": "Folded AA", "audit": "Audit"}
REJECTING = "cifar10/pgd-at+reject"


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def figures(name: str, attacks) -> list[str]:
    line = measured(name)
    shares = [score.robust.value if score else None for score in map(line.score, attacks)]
    return [percent(share) for share in (line.clean.value, *shares)]


def headline() -> list[list[str]]:
    attacks = {"pgd": "PGD", "autoattack": "AutoAttack", "dawa": "DAWA"} | OURS
    names = DEFAULT, "cifar10/pgd-at"
    return [
        ["Defense", "Clean", *attacks.values()],
        *([f"`{n}`", *figures(n, attacks)] for n in names),
    ]


def table_1() -> list[list[str]]:
    rows = [["Defense", "Clean", *PAPER.values(), "Δ", *OURS.values()]]
    for name in (name for name in BUNDLED if name != REJECTING):
        delta = percent(measured(name).delta)
        rows.append([f"`{name}`", *figures(name, PAPER), delta, *figures(name, OURS)[1:]])
        if paper := TABLE_1.get(name):
            values = [*paper.values(), paper["autoattack"] - paper["dawa-mt"]]
            rows.append(["*published*", *(f"*{value:.2f}*" for value in values), "", ""])
    return rows


def sink() -> list[list[str]]:
    rows = [["Defense", "PGD's survivors in the sink", "AA's own report", "DAWA passes AA at"]]
    for name in TABLE_1:
        line = measured(name)
        pgd, own = line.score("pgd"), line.score("autoattack").outcomes.self_reported_accuracy
        at = "never" if crossing(line) is None else f"iteration {crossing(line)}"
        rows.append([f"`{name}`", f"{pgd.in_sink / pgd.robust.value:.0%}", f"{own:.1%}", at])
    return rows


def c_sweep() -> list[list[str]]:
    sweeps = c_sweeps([line for line in lines_of(recorded_scores()) if line.threat == Threat()])
    rows = [[f"`{name}`", *(percent(s.robust.value) for s in row)] for name, row in sweeps.items()]
    return [["Defense", *(f"c = {score.cell.c:g}" for score in sweeps[DEFAULT])], *rows]


def rejection() -> list[list[str]]:
    attacks = {"pgd": "PGD", "dawa": "DAWA", "audit": "Audit"}
    rows = [["Defense", "Rejected when clean", "Clean", *attacks.values()]]
    for name in (REJECTING, "cifar10/pgd-at"):
        rate = percent(measured(name).clean_rejection_rate)
        rows.append([f"`{name}`", rate, *figures(name, attacks)])
    return rows


def audit_speed() -> list[list[str]]:
    rows = [["Defense", "Folded AutoAttack", "Audit", "Its time", "The audit's", "Ratio"]]
    for name in (DEFAULT, "cifar10/pgd-at", "cifar100/pgd-at+ducat"):
        theirs, ours = map(measured(name).score, OURS)
        times = (
            f"{theirs.seconds:.0f} s",
            f"{ours.seconds:.1f} s",
            f"1/{theirs.seconds / ours.seconds:.0f}",
        )
        rows.append([f"`{name}`", *figures(name, OURS)[1:], *times])
    return rows


TABLES = {
    table.__name__: table for table in (headline, table_1, sink, c_sweep, rejection, audit_speed)
}


def filled(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        return f"<!-- table {found[1]} -->\n{markdown_table(TABLES[found[1]]())}<!-- end -->"

    return re.sub(r"<!-- table (\w+) -->.*?<!-- end -->", table, text, flags=re.S)


if __name__ == "__main__":
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
