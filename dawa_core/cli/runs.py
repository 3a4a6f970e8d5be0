"""What the commands that fill a run folder share."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

from dawa_core.attacks.job import Job
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, image_names
from dawa_core.bench.runner import run_plan
from dawa_core.cli import common
from dawa_core.core.defense import Defense
from dawa_core.core.threat import Threat
from dawa_core.data.datasets import Dataset, load_dataset
from dawa_core.support.devices import describe_hardware
from dawa_core.support.errors import DawaError
from dawa_core.support.process_group import ProcessGroup
from dawa_core.support.release import versions

Again = Annotated[
    bool, Option("--again", help="Compute what --out holds anew. It stays until that is done.")
]
Chunk = Annotated[
    int | None, Option(min=1, help="Images attacked and stored together. The default suits them.")
]
Norm = Annotated[str | None, Option(help="Linf (the default) or L2; L1 for AutoAttack.")]


def threat_for(defenses: list[Defense], eps: str | None, norm: str | None) -> Threat:
    """What is left out is as in the defenses' published figures, if those agree."""
    published = {
        Threat(d.published.norm, d.published.eps) if d.published else None for d in defenses
    }
    own = published.pop() if len(published) == 1 else None
    if own is None or (norm and Threat.of(None, norm).norm != own.norm):
        return Threat.of(eps, norm or "Linf")
    return own if eps is None else Threat.of(eps, own.norm)


def provenance_of(jobs: Mapping[str, Job]) -> dict[str, Any]:
    words = [common.without_folders(word) for word in sys.argv[1:] if word != "--again"]
    return {
        "command": shlex.join(["dawa", *words]),
        "device": " and ".join(sorted({describe_hardware(job.device) for job in jobs.values()})),
        "versions": versions(),
    }


def fill(
    folder: RunFolder,
    plan: Plan,
    jobs: Mapping[str, Job],
    group: ProcessGroup,
    again: bool,
    time_limit: float | None = None,
) -> RunFolder:
    with common.progress_bar(quiet=not group.leads) as progress:
        return run_plan(
            plan,
            jobs,
            folder,
            again=again,
            progress=progress,
            tell=common.say,
            time_limit=time_limit,
            group=group,
        )


def images_for(
    name: str, defense: Defense, source: str, limit: int | None, like: Plan | None
) -> Dataset:
    """`like` is the run that is being resumed, whose order a copy of its data is brought into."""
    data = _load(defense, source, limit)
    for planned in like.defenses if like else ():
        same_size = planned.name == name and len(planned.images) == len(data)
        if same_size and planned.images != image_names(data):
            return planned.find_in(_load(defense, source, None))
    return data


def images_of_run(
    run: Path, name: str, defense: Defense, source: str, limit: int | None
) -> Dataset:
    """Another run's images, out of any copy of their data set."""
    planned = RunFolder(run).plan().defenses
    if not (alike := [each for each in planned if each.class_names == defense.class_names]):
        raise DawaError(f"No defense in {run} has the classes of {name}.")
    data = alike[0].find_in(_load(defense, source, None))
    return data.take(torch.arange(len(data))[:limit])


def stored_plan(folder: RunFolder, group: ProcessGroup) -> Plan | None:
    return group.leader(lambda: folder.plan() if folder.exists else None)


def _load(defense: Defense, source: str, limit: int | None) -> Dataset:
    classes, shape = defense.class_names, defense.input_shape
    return load_dataset(source, class_names=classes, shape=shape, limit=limit)
