"""dawa bench"""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import ATTACKS
from dawa_core.audit.see_through import see_through
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, PlannedDefense, make_cells
from dawa_core.bench.scores import lines_of, read_scores
from dawa_core.bench.tables import EXPORTS, footnotes, grid, to_json
from dawa_core.cli import common, runs
from dawa_core.core.defense import Defense
from dawa_core.core.goal import DEFAULT_C
from dawa_core.data.datasets import Dataset
from dawa_core.support.devices import Device
from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.support.hashes import in_hash_order
from dawa_core.support.process_group import joined_group, own_device

_IMAGES_TO_OPEN_ON = 8


@common.with_model_options
def bench(
    defenses: Annotated[
        list[str],
        Option("--defense", help="Bundled names, checkpoints or package.module:function."),
    ],
    data: common.Data,
    out: Annotated[Path, Option(help="The run folder. The same command resumes it.")],
    more_defenses: Annotated[list[str] | None, Argument(hidden=True)] = None,
    attacks: Annotated[str, Option(help=f"Some of {','.join(ATTACKS)}.")] = "pgd,dawa,audit",
    eps: Annotated[list[str] | None, Option(help="ε, or a sweep such as 4/255,8/255.")] = None,
    c: Annotated[list[str] | None, Option(help="DAWA's c, or a sweep such as 0.1,2,100.")] = None,
    norm: runs.Norm = None,
    steps: Annotated[int, Option(min=0, help="Iterations of each gradient run.")] = 100,
    queries: Annotated[int, Option(min=0, help="RayS's budget for each image.")] = 10_000,
    level: Annotated[str, Option(help="The audit's: standard or thorough.")] = "standard",
    full: Annotated[
        bool, Option("--full", help="The audit also runs PGD and finds each image's smallest ε.")
    ] = False,
    seed: Annotated[int, Option(min=0)] = 0,
    limit: common.Limit = None,
    same_images_as: Annotated[
        Path | None, Option(help="A run folder whose images to pick out of --data.")
    ] = None,
    chunk: runs.Chunk = None,
    again: runs.Again = False,
    save_images: Annotated[bool, Option("--save-images", help="Keep attack images.")] = False,
    as_json: common.AsJson = False,
    disguise: common.Disguise = None,
    opened: Annotated[
        bool, Option("--see-through", help="Let every attack follow the network inside.")
    ] = False,
    device: common.Device = None,
    *,
    given: common.Given,
) -> None:
    """Attack defenses over a data set, into a run folder. Under torchrun, processes share it."""
    folder, sources = RunFolder(out), list(dict.fromkeys([*defenses, *(more_defenses or ())]))
    names = [name for name in re.split(r"[,\s]+", attacks.lower()) if name]
    with joined_group() as group:
        device, stored = own_device(device), runs.stored_plan(folder, group)
        jobs: dict[str, Job] = {}
        loaded = [each for each, _ in common.open_all(sources, device, data, given, disguise)]
        default = runs.threat_for(loaded, None, norm)
        budgets = _sweep(eps, "--eps", below_one=default.norm == "Linf")
        for defense in loaded:
            name = defense.name if defense.name not in jobs else f"{defense.name} ({len(jobs) + 1})"
            if same_images_as:
                images = runs.images_of_run(same_images_as, name, defense, data, limit)
            else:
                images = runs.images_for(name, defense, data, limit, like=stored)
            if opened and (inside := _opened(defense, images, device)) is not defense:
                name, defense = f"{name}, opened", inside
            jobs[name] = Job.on(defense, images, device)
        planned = [PlannedDefense.of(name, job.defense, job.data) for name, job in jobs.items()]
        plan = Plan(
            planned,
            make_cells(planned, names, budgets or [default.eps], _c_values(c), default.norm),
            steps=steps,
            queries=queries,
            seed=seed,
            chunk=chunk,
            save_images=save_images,
            provenance=runs.provenance_of(jobs),
            level=level,
            full=full,
        )
        runs.fill(folder, plan, jobs, group, again)
    if not group.leads:
        return
    lines = lines_of(read_scores([folder]))
    for file, export in EXPORTS.items():
        write_atomically(out / file, export(lines).encode())
    for score in (score for line in lines for score in line.scores):
        for note in score.notes:
            common.say(f"{score.cell.defense}, {score.title}: {note}")
    if as_json:
        common.print_json(to_json(lines))
    else:
        common.print_table(grid(lines))
        for note in footnotes(lines):
            print(note)


def _opened(defense: Defense, data: Dataset, device: Device) -> Defense:
    rows = in_hash_order(data.pixels, data.labels)[:_IMAGES_TO_OPEN_ON]
    return see_through(defense, data.images(rows), device=device)


def _sweep(values: list[str] | None, flag: str, below_one: bool = False) -> list[str]:
    """Split at commas, unless the comma can only be a decimal one, as in 0,031."""
    pieces = []
    for value in values or ():
        if re.fullmatch(r"\s*0,\d+\s*" if below_one else r"\s*0,0\d+\s*", value):
            pieces.append(value)
        elif re.fullmatch(r"\s*(0,\d+|\d+,\d|0,0\d+,.*)\s*", value) and "." not in value:
            raise DawaError(
                f"{flag} {value} could be one number or several. "
                f"Write a decimal point, or repeat {flag} for each."
            )
        else:
            pieces += filter(str.strip, value.split(","))
    return pieces


def _c_values(values: list[str] | None) -> list[float]:
    try:
        return [float(piece.replace(",", ".")) for piece in _sweep(values, "--c")] or [DEFAULT_C]
    except ValueError:
        raise DawaError(
            f"Cannot read --c {' '.join(values or ())}. Write 2 or 0.1,2,100."
        ) from None
