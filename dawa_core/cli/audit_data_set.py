"""dawa audit --data: one or two defenses over a data set, in a run folder."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dawa_core.attacks.job import Job
from dawa_core.audit.run import Audit
from dawa_core.bench.comparison import check_same_images
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, PlannedDefense, make_cells
from dawa_core.cli import common, runs
from dawa_core.core.defense import Defense
from dawa_core.data.datasets import Dataset
from dawa_core.support.errors import DawaError
from dawa_core.support.files import check_writable
from dawa_core.support.process_group import ProcessGroup
from dawa_core.views.audit.data_set import words
from dawa_core.views.audit.data_set.record import read_record
from dawa_core.views.audit.data_set.report import JSON, check_folder, command_for, write_report
from dawa_core.views.audit.data_set.words import Record


@dataclass(frozen=True)
class DataSetAudit:
    audit: Audit
    defenses: Sequence[Defense]
    data: str
    sources: list[tuple[str, str]]
    """The options that name the defenses and the data, for the report's command."""
    limit: int | None
    chunk: int | None
    device: str | None
    again: bool
    is_gate: bool
    """A build passes or fails by it, so its figures must be this program's."""

    def run(self, out: Path | None, group: ProcessGroup) -> Record | None:
        """Under torchrun, only the first process gets the record."""
        with tempfile.TemporaryDirectory(prefix="dawa-") as scratch:
            folder = RunFolder(out or Path(scratch))
            group.leader(lambda: check_writable(folder.path))
            stored = runs.stored_plan(folder, group)
            loaded = self._with_images(stored)
            plan = self._plan(loaded)
            group.leader(lambda: self._check_folder(folder, stored, plan))
            jobs = {name: Job.on(*pair, self.device) for name, pair in loaded.items()}
            plan = replace(plan, provenance=runs.provenance_of(jobs))
            newest = runs.fill(folder, plan, jobs, group, self.again, self.audit.time_limit)
            if not group.leads:
                return None
            record = read_record(newest, command_for(newest.plan(), self.sources))
        assert record is not None
        if out and newest.path == out:  # An unfinished draft replaces no report.
            page = write_report(out, record, [images for _, images in loaded.values()])
            common.say(f"Wrote {page} and {out / JSON}")
        return record

    def _with_images(self, stored: Plan | None) -> dict[str, tuple[Defense, Dataset]]:
        loaded: dict[str, tuple[Defense, Dataset]] = {}
        for defense in self.defenses:
            name = f"{defense.name} (2)" if defense.name in loaded else defense.name
            loaded[name] = defense, runs.images_for(name, defense, self.data, self.limit, stored)
        if len(loaded) > 1:
            check_same_images(*(images for _, images in loaded.values()))
        return loaded

    def _plan(self, loaded: dict[str, tuple[Defense, Dataset]]) -> Plan:
        audit, planned = self.audit, [PlannedDefense.of(n, *pair) for n, pair in loaded.items()]
        return Plan(
            planned,
            make_cells(planned, [audit.name], [audit.threat.eps], [], audit.threat.norm),
            seed=audit.seed,
            chunk=self.chunk,
            level=audit.level,
            full=audit.full,
        )

    def _check_folder(self, folder: RunFolder, stored: Plan | None, plan: Plan) -> None:
        # A stored run answers for the report beside it, and refuses another audit itself.
        check_folder(folder.path, stored or plan, self.again)
        is_foreign = stored and stored.build != plan.build and folder.is_complete
        if stored and is_foreign and self.is_gate and not self.again:
            raise DawaError(
                f"{folder.path} holds figures that {stored.maker} made, and --fail-under cannot "
                "rest on those. Add --again, or choose another --out."
            )


def print_record(record: Record) -> None:
    for number, audit in enumerate(words.audits_in(record)):
        if number:
            print()
        print(audit["summary"])
        if audit["stages"]:
            print()
            common.print_table(words.stage_rows(audit))
        for finding in audit["findings"]:
            print("\n{code}: {title}. {evidence} {action}".format_map(finding))
    if record["comparison"]:
        print(f"\n{words.comparison_of(record).plain}")


def read_threshold(text: str) -> float:
    """A share such as 0.3, 0,3 or 30%."""
    number, percent, rest = text.strip().replace(",", ".").partition("%")
    try:
        share = math.nan if rest else float(f"{number.strip()}e-2" if percent else number)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        meant = f"Did you mean {share / 100:g}?" if 1 < share <= 100 else "Write 0.3 or 30%."
        raise DawaError(f"--fail-under takes a share from 0 to 1, not {text[:40]!r}. {meant}")
    return share


def falls_short(record: Record, threshold: float, allow_bound: bool) -> bool:
    """Whether any defense is below it, or may be for all that the audit knows. Says which."""
    failures = []
    for audit in words.audits_in(record):
        name, figure = audit["defense"], audit["robust_accuracy"]
        if figure < threshold:
            failures.append(f"{name} keeps {figure:g}, which is under {threshold:g}.")
        elif audit["black_box_bound"] and not allow_bound:
            failures.append(
                f"{name}'s {figure:g} is only a bound, and the real figure may be under "
                f"{threshold:g}. Mend what the findings name, or add --allow-bound."
            )
    for failure in failures:
        common.say(f"Failed: {failure}")
    return bool(failures)
