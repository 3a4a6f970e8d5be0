"""What the server does around Streamlit: extra routes, the guard, start-up and shut-down."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files

from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from dawa_core.support.errors import DawaError
from dawa_core.ui import invitation, keeping, owner, runs, shell, uploads, warm_up, worker
from dawa_core.ui.door import Door
from dawa_core.ui.guard import Guard, Prefix
from dawa_core.ui.pool import POOL

_SECONDS_BETWEEN_SWEEPS = 60
_ready = asyncio.Event()


def _plotly(_: Request) -> FileResponse:
    script = files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(script), headers={"cache-control": "max-age=3600"})


def _readiness(_: Request) -> Response:
    return Response(status_code=200 if _ready.is_set() else 503)


ROUTES = [
    Route("/dawa/plotly.min.js", _plotly),
    Route("/dawa/ready", _readiness),
    Route(invitation.PATH, invitation.show),
]
MIDDLEWARE = [
    Middleware(Guard),
    Middleware(Prefix, own_paths={route.path for route in ROUTES}),
    Middleware(Door),
]


async def _sweep_uploads() -> None:
    while True:
        # A visitor has just deleted a folder, or the data folder cannot be written.
        with suppress(FileNotFoundError, DawaError):
            await asyncio.to_thread(keeping.sweep)
        await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)


async def _get_ready() -> None:
    if os.environ.get("DAWA_WARM_UP") != "off":
        POOL.open()
        await warm_up.open_each(shell.PAGES)
        print("DAWA Lab is ready: it has computed the pages' opening views.", file=sys.stderr)
    _ready.set()


@asynccontextmanager
async def lifespan(_: object) -> AsyncIterator[None]:
    worker.share_the_machine()
    uploads.keep_answers_across_reruns()
    invitation.announce()
    work = (_sweep_uploads, _get_ready, invitation.open_for_owner)
    chores = [asyncio.create_task(chore()) for chore in work]
    try:
        with owner.holding_both_names():
            yield
    finally:
        for chore in chores:
            chore.cancel()
        POOL.close()
        runs.stop_shared_runs()
