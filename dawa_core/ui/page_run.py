"""A benchmark run that a page started: a `dawa bench` process that outlives its tab."""

import io
import json
import shutil
import subprocess
import time
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from dawa_core.attacks.registry import ATTACKS
from dawa_core.bench.folder import RunFolder
from dawa_core.data.tags import take_tags
from dawa_core.support.errors import DawaError, StaleRunError
from dawa_core.support.files import write_atomically
from dawa_core.support.release import build
from dawa_core.support.text import counted
from dawa_core.ui.run_settings import RunSettings, from_version_1
from dawa_core.ui.worker import may_pass
from dawa_core.ui.workers import python_process

FORMAT_VERSION = 2
NAME_FORMAT = "%Y-%m-%d %H.%M.%S"
_LAUNCH, _STOPPED, _LOG = "launch.json", "stopped.json", "log.txt"
_SECONDS_TO_STOP = 20

_SERVER_STARTED = time.time()
_processes: dict[Path, subprocess.Popen[bytes]] = {}


@dataclass(frozen=True)
class Stop:
    """Why a run is unfinished. With neither, it was cut off."""

    cancelled: bool = False
    error: str | None = None
    is_refused: bool = False
    """Whether the error lies in what was asked, and so would come again."""
    is_stale: bool = False
    """Whether its model or loss has changed, so that only computing it anew can finish it."""


@dataclass(frozen=True)
class PageRun:
    path: Path

    @classmethod
    def create(cls, path: Path, settings: RunSettings) -> "PageRun":
        _write(path / _LAUNCH, settings=asdict(settings))
        return cls(path)

    @classmethod
    def all_in(cls, folder: Path, pattern: str = "*") -> list["PageRun"]:
        files = (
            file for name in (_LAUNCH, "run.json") for file in folder.glob(f"{pattern}/{name}")
        )
        return [cls(path) for path in {file.parent for file in files}]

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def is_running(self) -> bool:
        process = _processes.get(self.path)
        return (process is not None and process.poll() is None) or self.folder.is_running

    @property
    def settings(self) -> RunSettings | None:
        """None if no page started it, or if its launch.json is damaged or of a newer release."""
        stored = _read(self.path / _LAUNCH)
        with suppress(KeyError, TypeError, ValueError):
            if stored["format_version"] == 1:
                return from_version_1(stored["arguments"])
            if stored["format_version"] == FORMAT_VERSION:
                return RunSettings(**stored["settings"])
        return None

    @property
    def is_from_an_earlier_server(self) -> bool:
        return (self.path / _LAUNCH).stat().st_mtime < _SERVER_STARTED

    @property
    def lost_files(self) -> list[str]:
        """The names of the models and data sets that it needs, and that have been removed."""
        settings = self.settings
        if not settings:
            return []
        paths = [*map(Path, settings.defenses), take_tags(settings.data)[0]]
        return [path.name for path in paths if path.is_absolute() and not path.exists()]

    @property
    def stop(self) -> Stop:
        stored = _read(self.path / _STOPPED)
        return Stop(
            cancelled=stored.get("cancelled", False),
            error=stored.get("error"),
            is_refused=stored.get("refused", False),
            is_stale=stored.get("stale", False),
        )

    @property
    def other_maker(self) -> str | None:
        """The other release that began it, if one did."""
        latest = self.folder.draft if self.folder.draft.exists else self.folder
        with suppress(DawaError):  # It has no plan yet.
            if (plan := latest.plan()).build != build():
                return plan.maker
        return None

    @property
    def must_start_anew(self) -> bool:
        return self.stop.is_stale or self.other_maker is not None

    @property
    def title(self) -> str:
        """When it was started, and on which defenses."""
        try:
            started = datetime.strptime(self.path.name.rpartition(" ")[0], NAME_FORMAT)
        except ValueError:
            return self.path.name
        first, *others = map(_short, self.settings.defenses) if self.settings else ["a run"]
        more = f" and {len(others)} more" if others else ""
        return f"{started.day} {started:%b, %H:%M:%S}: {first}{more}"

    @property
    def description(self) -> str:
        """What sets it apart from other runs on the same defenses."""
        if not (self.path / _LAUNCH).exists():
            return "Started from the command line"
        if not (settings := self.settings):
            return "Its settings are damaged, or need a newer DAWA Lab"
        titles = [ATTACKS[name].title if name in ATTACKS else name for name in settings.attacks]
        return (
            f"{', '.join(titles)} at ε {', '.join(settings.budgets)}, on up to "
            f"{counted(settings.limit, 'image')} of {_short(settings.data)}, seed {settings.seed}"
        )

    def share_done(self) -> float:
        return self.folder.share_done

    def launch(self) -> None:
        # With a draft, the visitor has chosen to compute it anew already.
        again = ["--again"] if self.must_start_anew or self.folder.draft.exists else []
        (self.path / _STOPPED).unlink(missing_ok=True)
        self.folder.ask_to_cancel(False)
        with (self.path / _LOG).open("wb") as log:
            _processes[self.path] = python_process(
                *("-m", "dawa_core.cli.page_bench", str(self.path), *again),
                env={"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONUTF8": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )

    def fail(self, error: DawaError) -> None:
        if not self.stop.cancelled:
            refused, stale = not may_pass(error), isinstance(error, StaleRunError)
            _write(self.path / _STOPPED, error=str(error), refused=refused, stale=stale)

    def cancel(self) -> None:
        if self.is_running:
            _write(self.path / _STOPPED, cancelled=True)
            # Asking is the only way with a process that an earlier server started.
            self.folder.ask_to_cancel()
            self.kill()

    def kill(self) -> None:
        """Safe at any moment, since every file of a run appears whole or not at all."""
        if process := _processes.pop(self.path, None):
            process.kill()
            process.wait()

    def delete(self) -> None:
        self.cancel()
        # A process that is still at work would write the folder anew.
        limit = time.monotonic() + _SECONDS_TO_STOP
        while self.is_running and time.monotonic() < limit:
            time.sleep(0.1)
        shutil.rmtree(self.path, ignore_errors=True)

    def archive(self) -> bytes:
        """Its folder as a zip file, without the files that name this machine's paths."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for file in sorted(self.path.rglob("[!.]*")):
                if file.name not in (_LAUNCH, _STOPPED, _LOG):
                    archive.write(file, file.relative_to(self.path))
        return buffer.getvalue()


def _short(source: str) -> str:
    return Path(source).name if Path(source).is_absolute() else source


def _write(file: Path, **content: object) -> None:
    write_atomically(file, json.dumps({"format_version": FORMAT_VERSION, **content}).encode())


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
