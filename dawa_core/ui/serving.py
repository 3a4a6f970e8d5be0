"""What the server does around Streamlit: extra routes, the guard, start-up and shut-down."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route

from dawa_core.ui import runs, visitor, worker, workers
from dawa_core.ui.guard import Guard

_SECONDS_BETWEEN_SWEEPS = 60


def _plotly(_: Request) -> FileResponse:
    script = files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(script), headers={"cache-control": "max-age=3600"})


ROUTES = [Route("/dawa/plotly.min.js", _plotly)]
MIDDLEWARE = [Middleware(Guard)]


async def _sweep_uploads() -> None:
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
        await asyncio.to_thread(visitor.remove_expired)


@asynccontextmanager
async def lifespan(_: object) -> AsyncIterator[None]:
    worker.share_the_machine()
    workers.POOL.warm_up()
    sweeper = asyncio.create_task(_sweep_uploads())
    try:
        yield
    finally:
        sweeper.cancel()
        workers.POOL.close()
        runs.stop_shared_runs()
        visitor.remove_all()
