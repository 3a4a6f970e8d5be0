"""The files of a data set's audit: its record as JSON, and one offline HTML page."""

import json
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup
from torch import Tensor

from dawa_core.bench.folder import REPORT_JSON, REPORT_PAGE
from dawa_core.bench.plan import Plan, PlannedDefense
from dawa_core.data.datasets import Dataset
from dawa_core.models.checkpoints.options import flag
from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.views.audit.data_set import words
from dawa_core.views.audit.data_set.figures import curve_svg
from dawa_core.views.audit.data_set.record import KIND
from dawa_core.views.audit.data_set.words import Record, audits_in
from dawa_core.views.audit.report import eps_argument
from dawa_core.views.templating import png_url, render

PAGE, JSON = REPORT_PAGE, REPORT_JSON
_DIFFERING = 12


def command_for(plan: Plan, sources: Iterable[tuple[str, object]]) -> str:
    """`sources` are the options that name the defenses and the data, and say how to open them."""
    threat = plan.cells[0].threat
    settings = {
        "limit": len(plan.defenses[0].images),
        "eps": eps_argument(threat),
        "norm": threat.norm,
        "seed": plan.seed,
        "level": plan.level,
    }
    if plan.chunk:
        settings["chunk"] = plan.chunk
    options = [f"{flag(name)}={value}" for name, value in [*sources, *settings.items()]]
    if not plan.full:
        options.append("--quick")
    return shlex.join(["dawa", "audit", *options])


def call_for(plan: Plan) -> str:
    """What `command_for` is to the command line, for the library."""
    threat = plan.cells[0].threat
    call = (
        f"dawa.run_audit(defense, images, labels, eps={eps_argument(threat)!r}, seed={plan.seed}, "
        f"norm={threat.norm!r}, level={plan.level!r})"
    )
    return f"{call}.save('audit')" if plan.full else call


def report_values(record: Record, images: Sequence[Dataset]) -> dict[str, Any]:
    """What the template shows. `images` has each defense's, in the order of its audit."""
    audits = audits_in(record)
    return {
        "record": record,
        "audits": audits,
        "words": words,
        "curve": Markup(curve_svg(record)) if record["curve"] else None,
        "most_differing": _DIFFERING,
        "picture": lambda which, row: _picture(images[which].pixels[row]),
    }


def _picture(image: Tensor) -> str:
    """Of an input that is neither grey nor RGB, its first channel."""
    return png_url(image if len(image) == 3 else image[:1])


def report_files(record: Record, images: Sequence[Dataset]) -> dict[str, bytes]:
    page = render("data_set_report.html", linked=False, **report_values(record, images))
    return {JSON: json.dumps(record, indent=2).encode(), PAGE: page.encode()}


def write_report(folder: Path, record: Record, images: Sequence[Dataset]) -> Path:
    """The JSON comes first, since it says whose the page is."""
    for name, content in report_files(record, images).items():
        write_atomically(folder / name, content)
    return folder / PAGE


def check_folder(folder: Path, plan: Plan, again: bool = False) -> None:
    """Only this very audit's own files may be replaced. `again` allows for a changed model."""
    taken = [path for path in (folder / PAGE, folder / JSON) if path.exists()]
    if taken and (any(map(Path.is_dir, taken)) or not _is_record_of(folder / JSON, plan, again)):
        raise DawaError(f"{taken[0]} is of another audit. Choose another folder, or delete it.")


def _is_record_of(file: Path, plan: Plan, again: bool) -> bool:
    def is_of(audit: Record, planned: PlannedDefense) -> bool:
        wanted = {"images_hash": planned.images_hash, "seed": plan.seed, "level": plan.level}
        if not again:
            wanted |= {"weight_hash": planned.weight_hash, "fingerprint": planned.fingerprint}
            wanted |= {"outputs": planned.outputs, "build": plan.build}
        return (
            (audit["defense"], words.threat_of(audit)) == (planned.name, plan.cells[0].threat)
            and all(audit["provenance"].get(key) == value for key, value in wanted.items())
            and (plan.full or audit["standard_attack"] is None)
        )

    try:
        record = json.loads(file.read_bytes())
        pairs = zip(audits_in(record), plan.defenses, strict=True)
        return record["kind"] == KIND and all(is_of(*pair) for pair in pairs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
