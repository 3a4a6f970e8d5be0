"""The process behind a run on the Benchmark page. It leaves its error as data, for the page."""

import sys
from pathlib import Path

from dawa_core.cli import commands_with
from dawa_core.support.allocator import tune_memory
from dawa_core.support.errors import DawaError
from dawa_core.ui.page_run import PageRun
from dawa_core.ui.startup import run_users_code

if __name__ == "__main__":
    run = PageRun(Path(sys.argv[1]))
    tune_memory()
    assert run.settings, "Only a run that a page started is launched."
    again = sys.argv[2:]
    sys.argv = ["dawa", "bench", *run.settings.arguments(run.path)]  # The run records these.
    try:
        run_users_code()
        commands_with("bench")([*sys.argv[1:], *again], standalone_mode=False)
    except DawaError as error:
        run.fail(error)
