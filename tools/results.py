"""Rewrite the docs' tables from the recorded runs."""

import re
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
    line, rows = measured(LARGE), [["The paper's claim", "On its own network"]]
    for claim, (attacks, check) in CLAIMS.items():
        if all(map(line.score, attacks)):
            holds, evidence = check(line)
            rows.append([claim, f"{'Holds' if holds else 'Does not hold'}: {evidence}"])
        else:
            rows.append([claim, "Not recorded"])
    return rows


def left_by(line: Line, attack: str) -> float:
    return line.score(attack).robust.value


def ends_in_sink(line: Line) -> tuple[bool, str]:
    share = line.score("pgd").in_sink / left_by(line, "pgd")
    return share > 0.5, f"{share:.0%} of PGD's survivors are there"


def dawa_is_lower(line: Line) -> tuple[bool, str]:
    dawa, best = left_by(line, "dawa"), min(left_by(line, attack) for attack in CONVENTIONAL)
    return dawa < best, f"it leaves {dawa:.1%}, and the best of them {best:.1%}"


def autoattack_overstates(line: Line) -> tuple[bool, str]:
    against = "dawa-mt" if line.score("dawa-mt") else "dawa"
    gap = left_by(line, "autoattack") - left_by(line, against)
    return gap >= 0.1, f"it leaves {percent(gap)} points more than {PAPER[against]}"


def dawa_passes_early(line: Line) -> tuple[bool, str]:
    at = crossing(line)
    return (False, "it never does") if at is None else (at <= 3, f"it does at iteration {at}")


def dawa_mt_is_strongest(line: Line) -> tuple[bool, str]:
    own, audit = left_by(line, "dawa-mt"), left_by(line, "audit")
    holds = own == min(left_by(line, attack) for attack in PAPER)
    return holds, f"it leaves {own:.1%}. The audit, which is ours, leaves {audit:.1%}"


CONVENTIONAL = ["pgd", "cw", "mifpe"]
CLAIMS = {
    "Conventional attacks end in the sink": (["pgd"], ends_in_sink),
    "DAWA is below PGD, C&W and MIFPE": (["dawa", *CONVENTIONAL], dawa_is_lower),
    "AutoAttack overstates by 10 points or more": (["autoattack", "dawa"], autoattack_overstates),
    "DAWA passes AutoAttack within three iterations": (["dawa", "autoattack"], dawa_passes_early),
    "DAWA^mt is the strongest of its attacks": ([*PAPER, "audit"], dawa_mt_is_strongest),
}


def sink() -> list[list[str]]:
    rows = [["Defense", "PGD's survivors in the sink", "AA's own report", "DAWA passes AA at"]]
    for name in (LARGE, *TABLE_1):
        line = measured(name)
        if not all(map(line.score, ("pgd", "dawa", "autoattack"))):
            continue
        pgd, own = line.score("pgd"), line.score("autoattack").outcomes.self_reported_accuracy
        at = "never" if crossing(line) is None else f"iteration {crossing(line)}"
        rows.append([f"`{name}`", f"{pgd.in_sink / pgd.robust.value:.0%}", f"{own:.1%}", at])
    return rows


def c_sweep() -> list[list[str]]:
    sweeps = c_sweeps([line for line in lines_of(recorded_scores()) if line.threat == Threat()])
    rows = [[f"`{name}`", *(percent(s.robust.value) for s in row)] for name, row in sweeps.items()]
    return [["Defense", *(f"c = {score.cell.c:g}" for score in sweeps[DEFAULT])], *rows]


def rejection() -> list[list[str]]:
    attacks = {"pgd": "PGD", "autoattack": "AA", "dawa": "DAWA", "audit": "Audit"}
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
    table.__name__: table
    for table in (headline, large, claims, table_1, sink, c_sweep, rejection, audit_speed)
}


def filled(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        return f"<!-- table {found[1]} -->\n{markdown_table(TABLES[found[1]]())}<!-- end -->"

    return re.sub(r"<!-- table (\w+) -->.*?<!-- end -->", table, text, flags=re.S)


if __name__ == "__main__":
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
