"""Whose runs are whose, and how many may go at once."""

import secrets
import time

from platformdirs import user_data_path

from dawa_core.support.errors import DawaError
from dawa_core.ui import keeping, visitor
from dawa_core.ui.guard import is_shared
from dawa_core.ui.page_run import NAME_FORMAT, PageRun
from dawa_core.ui.run_settings import RunSettings

SHARED_MAX_IMAGES, SHARED_MAX_CELLS, _SHARED_MAX_RUNNING = 200, 24, 2


def visitors_runs() -> list[PageRun]:
    return [run for folder in visitor.folders() for run in PageRun.all_in(folder / "runs")]


def _everybodys_runs() -> list[PageRun]:
    return PageRun.all_in(keeping.root(), "*/runs/*")


def own_runs() -> dict[str, PageRun]:
    """The newest first. On a private server, also those in the machine's own folder of runs."""
    machines = [] if is_shared() else PageRun.all_in(user_data_path("dawa-lab") / "runs")
    runs = {run.path.name: run for run in [*machines, *visitors_runs()]}
    return {name: runs[name] for name in sorted(runs, reverse=True)}


def going_run() -> PageRun | None:
    """A visitor has one run going at a time."""
    return next((run for run in visitors_runs() if run.is_running), None)


def _check_room() -> None:
    if going_run():
        raise DawaError("One of your runs is still going. Wait for it, or cancel it.")
    if is_shared() and sum(run.is_running for run in _everybodys_runs()) >= _SHARED_MAX_RUNNING:
        raise DawaError("The server is busy with other people's runs. Try again soon.")


def resume(run: PageRun) -> None:
    if not run.is_running:
        _check_room()
        run.launch()


def start(settings: RunSettings) -> PageRun:
    if not settings.cells:
        raise DawaError("Choose at least one defense, one attack and one ε.")
    if is_shared() and (settings.cells > SHARED_MAX_CELLS or settings.limit > SHARED_MAX_IMAGES):
        raise DawaError(
            f"A run on this server has at most {SHARED_MAX_CELLS} cells and {SHARED_MAX_IMAGES} "
            "images."
        )
    _check_room()
    name = f"{time.strftime(NAME_FORMAT)} {secrets.token_hex(2)}"
    run = PageRun.create(visitor.place_for("runs") / name, settings)
    run.launch()
    return run


def stop_shared_runs() -> None:
    """Other people's work must not outlive the server. They can resume it on the next one."""
    for folder in filter(keeping.expires, keeping.root().glob("*/")):
        for run in PageRun.all_in(folder / "runs"):
            run.kill()
