"""Working through a plan, cell by cell, and deciding which stored results still count."""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from dawa_core.attacks.job import Job
from dawa_core.attacks.results import Progress, no_progress, span
from dawa_core.audit.run import Audit
from dawa_core.bench.folder import CellStore, RunFolder
from dawa_core.bench.plan import Plan
from dawa_core.support.errors import DawaError, StaleRunError
from dawa_core.support.process_group import ProcessGroup

Tell = Callable[[str], object]

_ONE_PROCESS = ProcessGroup()
_SECONDS_BETWEEN_LOOKS = 0.5


def run_plan(
    plan: Plan,
    jobs: Mapping[str, Job],
    folder: RunFolder,
    *,
    again: bool = False,
    progress: Progress = no_progress,
    tell: Tell = print,
    time_limit: float | None = None,
    group: ProcessGroup = _ONE_PROCESS,
) -> RunFolder:
    """Run whatever the folder lacks. A kill loses at most one chunk in each process.

    It gives the folder with the newest results: a draft, if the time ran out in one.
    """
    # A model may hold its process's rank, so only the leader's fingerprints count.
    unprinted = replace(plan, defenses=[replace(each, fingerprint=None) for each in plan.defenses])
    if not all(map(unprinted.is_same_run, group.gather(plan))):
        raise DawaError("The processes have different releases, models, data or settings.")
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(folder.locked())
        if work := group.leader(partial(_where_to_work, plan, folder, again, tell)):
            watch = _watching(folder, progress) if group.leads else progress
            _run_cells(plan, jobs, work, watch, time_limit, group)
        group.leader(folder.tidy)
    return work if work and work.exists else folder


def _where_to_work(plan: Plan, folder: RunFolder, again: bool, tell: Tell) -> RunFolder | None:
    """None if the folder holds the results already."""
    folder.tidy()
    if not folder.exists:
        folder.start(plan)
        return folder
    stored, path = folder.plan(), folder.path
    if what := stored.other_question(plan):
        raise DawaError(
            f"{path} holds a run with other {what}. "
            "Repeat its command to resume it, or choose another --out."
        )
    if (what := stored.other_model(plan)) and not again:
        raise StaleRunError(
            f"{path} holds a run with other {what}. Choose another --out, or add --again to "
            "replace it."
        )
    if not again and stored.build == plan.build:
        if folder.is_complete:
            tell(f"Reused the results that are stored in {path}. --again computes them anew.")
            return None
        tell(f"Resuming from what is stored in {path}.")
        return folder
    if not again and folder.is_complete:
        tell(f"Reused what {stored.maker} stored in {path}. --again computes them anew.")
        return None
    if not again:
        tell(f"The run in {path} was begun by {stored.maker}, so it is computed anew.")
    draft = folder.draft
    if draft.exists and plan.is_same_run(draft.plan()):
        tell(f"Resuming the new run from what is stored in {path}.")
    else:
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.start(plan)
    return draft


def _run_cells(
    plan: Plan,
    jobs: Mapping[str, Job],
    folder: RunFolder,
    progress: Progress,
    time_limit: float | None,
    group: ProcessGroup,
) -> None:
    finished = group.leader(lambda: set(folder.outcomes(plan)))
    efforts = [plan.attack(cell).effort for cell in plan.cells]
    for number, cell in enumerate(plan.cells):
        if number in finished:
            continue
        job, attack = jobs[cell.defense], plan.attack(cell)
        shares = (sum(efforts[:end]) / sum(efforts) for end in (number, number + 1))
        watch = partial(_titled, span(progress, *shares), f"{cell.defense}: {attack.title}")
        store = CellStore(plan.chunk, plan.save_images, group, folder=folder, cell=number)
        if isinstance(attack, Audit):
            attack = replace(attack, time_limit=time_limit)
        outcomes = attack.suited_to(job).outcomes(job, watch, store)
        if not outcomes.finding("time-limit"):  # Else the same command goes on with it.
            group.leader(partial(folder.finish, number, outcomes, job.data.labels, plan.chunk))
            finished.add(number)
    if len(finished) == len(plan.cells):
        group.leader(partial(folder.pack, plan))


def _titled(progress: Progress, title: str, done: float, _: str) -> None:
    progress(done, title)


def _watching(folder: RunFolder, progress: Progress) -> Progress:
    """A page follows the run through its folder, and may cancel it there."""
    looked = -_SECONDS_BETWEEN_LOOKS

    def watch(done: float, title: str) -> None:
        nonlocal looked
        if folder.should_cancel:
            raise DawaError("The run was cancelled. The same command resumes it.")
        if time.monotonic() - looked > _SECONDS_BETWEEN_LOOKS:
            looked = time.monotonic()
            folder.tell_progress(done)
        progress(done, title)

    return watch
