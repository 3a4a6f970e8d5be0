"""Rewrite the docs' tables from the recorded runs, and from the benchmarks' recorded tables."""

import re
from functools import partial
from pathlib import Path

from dawa_core.bench.published import TABLE_1, published_beside
from dawa_core.bench.recorded import measured, recorded_scores
from dawa_core.bench.scores import Line, lines_of
from dawa_core.bench.tables import markdown_table
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import BUNDLED, DEFAULT, LARGE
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


def published(paper: dict[str, float], columns) -> list[str]:
    paper = paper | {"delta": paper["autoattack"] - paper["dawa-mt"]}
    return ["*published*", *(f"*{paper[c]:.2f}*" if c in paper else "" for c in columns)]


def headline() -> list[list[str]]:
    attacks = {"pgd": "PGD", "autoattack": "AutoAttack", "dawa": "DAWA", "audit": "Audit"}
    first, *small = ([f"`{n}`", *figures(n, attacks)] for n in (LARGE, DEFAULT, "cifar10/pgd-at"))
    paper = published(TABLE_1[DEFAULT], ["clean", *attacks])
    return [["Defense", "Clean", *attacks.values()], first, paper, *small]


def beside_the_paper(names: list[str]) -> list[list[str]]:
    rows = [["Defense", "Clean", *PAPER.values(), "Δ", *OURS.values()]]
    for name in names:
        delta = percent(measured(name).delta)
        rows.append([f"`{name}`", *figures(name, PAPER), delta, *figures(name, OURS)[1:]])
        if paper := published_beside(name, names):
            rows.append(published(paper, ["clean", *PAPER, "delta", *OURS]))
    return rows


def large() -> list[list[str]]:
    return beside_the_paper([LARGE])


def table_1() -> list[list[str]]:
    return beside_the_paper([name for name in BUNDLED if name not in (LARGE, REJECTING)])


def claims() -> list[list[str]]:
    rows = [["The paper's claim", "On its own network", "On the six small ones"]]
    for claim, check in CLAIMS.items():
        holds, evidence = check(measured(LARGE))
        small = sum(check(measured(name))[0] for name in TABLE_1)
        verdict = f"{'Holds' if holds else 'Does not hold'}: {evidence}"
        rows.append([claim, verdict, f"Holds on {small} of {len(TABLE_1)}"])
    sweeps = c_sweeps([line for line in lines_of(recorded_scores()) if line.threat == Threat()])
    best = {name: min(row, key=lambda s: s.robust.value).cell.c for name, row in sweeps.items()}
    found = ", ".join(f"{c:g} on `{name}`" for name, c in best.items())
    return [*rows, ["c near 2 is best", "", f"The best is {found}"]]


def left_by(line: Line, attack: str) -> float:
    return line.score(attack).robust.value


def ends_in_sink(line: Line) -> tuple[bool, str]:
    share = line.score("pgd").in_sink / left_by(line, "pgd")
    return share > 0.5, f"{share:.0%} of PGD's survivors are there"


def dawa_is_lower(line: Line) -> tuple[bool, str]:
    dawa, best = left_by(line, "dawa"), min(left_by(line, attack) for attack in CONVENTIONAL)
    return dawa < best, f"it leaves {dawa:.1%}, and the best of them {best:.1%}"


def autoattack_overstates(line: Line) -> tuple[bool, str]:
    return line.delta >= 0.1, f"it leaves {percent(line.delta)} points more than DAWA^mt"


def dawa_passes_early(line: Line) -> tuple[bool, str]:
    at = crossing(line)
    return (False, "it never does") if at is None else (at <= 3, f"it does at iteration {at}")


def dawa_mt_is_strongest(line: Line) -> tuple[bool, str]:
    own, audit = left_by(line, "dawa-mt"), left_by(line, "audit")
    holds = own == min(left_by(line, attack) for attack in PAPER)
    return holds, f"it leaves {own:.1%}. The audit, which is ours, leaves {audit:.1%}"


CONVENTIONAL = ["pgd", "cw", "mifpe"]
CLAIMS = {
    "Conventional attacks end in the sink": ends_in_sink,
    "DAWA is below PGD, C&W and MIFPE": dawa_is_lower,
    "AutoAttack overstates by 10 points or more": autoattack_overstates,
    "DAWA passes AutoAttack within three iterations": dawa_passes_early,
    "DAWA^mt is the strongest of its attacks": dawa_mt_is_strongest,
}


def sink() -> list[list[str]]:
    rows = [["Defense", "PGD's survivors in the sink", "AA's own report", "DAWA passes AA at"]]
    for name in (LARGE, *TABLE_1):
        line = measured(name)
        pgd, own = line.score("pgd"), line.score("autoattack").outcomes.self_reported_accuracy
        at = "never" if crossing(line) is None else f"iteration {crossing(line)}"
        rows.append([f"`{name}`", f"{pgd.in_sink / pgd.robust.value:.0%}", f"{own:.1%}", at])
    return rows


def rejection() -> list[list[str]]:
    attacks = {"pgd": "PGD", "autoattack": "AA", "dawa": "DAWA", "audit": "Audit"}
    rows = [["Defense", "Rejected when clean", "Clean", *attacks.values()]]
    for name in (REJECTING, "cifar10/pgd-at"):
        rate = percent(measured(name).clean_rejection_rate)
        rows.append([f"`{name}`", rate, *figures(name, attacks)])
    return rows


def benchmarked(script: str) -> list[list[str]]:
    """The first table that the script wrote with --record."""
    text = (ROOT / "benchmarks" / "recorded" / f"{script}.md").read_text(encoding="utf-8")
    head, _rule, *rows = re.search(r"^(\|.*\n)+", text, re.M)[0].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in (head, *rows)]


def speed_sentence() -> str:
    _, *rows = benchmarked("audit_vs_autoattack")

    def spread(column: int) -> str:
        times = [int(row[column].removeprefix("1/")) for row in rows]
        return f"{min(times)} to {max(times)} times"

    return (
        f"On {len(rows)} small models and two CPU cores, `run_audit` is {spread(-2)} as fast as "
        "an AutoAttack that knows about\nthe dummies. The `dawa audit` command, which also starts "
        f"Python and writes a full report, is {spread(-1)} as fast.\n"
    )


TABLES = {each.__name__: each for each in (headline, large, claims, table_1, sink, rejection)}
TABLES |= {
    script: partial(benchmarked, script)
    for script in ("longer_search", "audit_vs_autoattack", "speed")
}


def filled(text: str) -> str:
    def block(found: re.Match[str]) -> str:
        kind, name = found[1], found[2]
        body = markdown_table(TABLES[name]()) if kind == "table" else speed_sentence()
        return f"<!-- {kind} {name} -->\n{body}<!-- end -->"

    return re.sub(r"<!-- (table|sentence) (\w+) -->.*?<!-- end -->", block, text, flags=re.S)


if __name__ == "__main__":
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
