"""A run on disk. docs/formats.md describes it. Every file appears whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from dawa_core.attacks.outcomes import Outcomes
from dawa_core.attacks.sweep import Chunk, Store
from dawa_core.bench.arrays import Arrays, from_arrays, read_arrays, to_arrays, write_arrays
from dawa_core.bench.migration import upgraded_outcomes, upgraded_plan
from dawa_core.bench.plan import Plan
from dawa_core.support.batching import chunk_size
from dawa_core.support.errors import DawaError
from dawa_core.support.files import holding, write_atomically

FORMAT_VERSION = 3
TABLE_FILES = ("table.csv", "table.md", "table.tex")
REPORT_PAGE, REPORT_JSON = "report.html", "audit.json"
_PLAN, _WHOLE, _CHUNKS, _IMAGES = "run.json", "outcomes.npz", "chunks", "adversarial"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._cancel, self._progress = path / ".cancel", path / ".progress"

    @property
    def draft(self) -> "RunFolder":
        """Where the run is computed anew, while its old results stay."""
        return RunFolder(self.path / ".again")

    @property
    def _results(self) -> Path:
        """A finished draft counts from that moment, even if it is killed while it moves in."""
        return self.draft.path if (self.draft.path / _WHOLE).is_file() else self.path

    @property
    def exists(self) -> bool:
        return (self._results / _PLAN).is_file()

    @property
    def is_complete(self) -> bool:
        return (self._results / _WHOLE).is_file()

    def plan(self) -> Plan:
        try:
            stored = json.loads((self._results / _PLAN).read_text(encoding="utf-8"))
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise DawaError(f"{self.path} has format version {version}. Upgrade DAWA Lab.")
            return Plan.from_json(upgraded_plan(stored, version))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DawaError(
                f"{self.path} is not a run folder: it has no whole run.json."
            ) from error

    def outcomes(self, plan: Plan) -> dict[int, Outcomes]:
        """Each finished cell's. Safe while the run goes on."""
        cells = {}
        for number in () if self.is_complete else range(len(plan.cells)):
            found = self.finished(number) if plan.build else self._old_chunks(plan, number)
            if found is not None and not found.verdict.is_pending.any():
                cells[number] = found
        # Asked again: the run may have finished meanwhile, and removed its cells' files.
        if self.is_complete:
            stored: dict[int, Arrays] = {}
            for key, values in read_arrays(self._results / _WHOLE).items():
                cell, _, name = key.partition(".")
                stored.setdefault(int(cell), {})[name] = values
            for number, arrays in stored.items():
                if plan.build:
                    cells[number] = from_arrays(arrays)
                else:
                    cells[number] = upgraded_outcomes([arrays], plan, plan.cells[number])
        return cells

    def so_far(self, plan: Plan, cell: int) -> Outcomes | None:
        """Of an unfinished audit. Images that it has not reached are pending."""
        return self.read(f"{cell:03}-so-far") if plan.build else self._old_chunks(plan, cell)

    def finished(self, cell: int) -> Outcomes | None:
        return self.read(f"{cell:03}")

    def read(self, name: str, rows: torch.Tensor | None = None) -> Outcomes | None:
        """None if it is missing or damaged, or is of other rows."""
        with suppress(DawaError, KeyError, ValueError, TypeError):
            arrays = read_arrays(self.path / _CHUNKS / f"{name}.npz")
            if rows is None or arrays.pop("rows").tolist() == rows.tolist():
                return from_arrays(arrays)
        return None

    def _old_chunks(self, plan: Plan, cell: int) -> Outcomes | None:
        chunks: list[Arrays] = []
        with suppress(DawaError):  # The first one that is missing ends them.
            while True:
                chunks.append(read_arrays(self.path / _CHUNKS / f"{cell:03}-{len(chunks):04}.npz"))
        return upgraded_outcomes(chunks, plan, plan.cells[cell]) if chunks else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep any other process out."""
        taken = f"Another run is using {self.path}. Wait, or choose another."
        with holding(self.path / ".lock", taken):
            try:
                yield
            finally:
                self.ask_to_cancel(False)

    @property
    def is_running(self) -> bool:
        if not (self.path / ".lock").exists():
            return False
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True

    def ask_to_cancel(self, wanted: bool = True) -> None:
        if wanted:
            self._cancel.touch()
        else:
            self._cancel.unlink(missing_ok=True)

    @property
    def should_cancel(self) -> bool:
        return self._cancel.exists()

    def tell_progress(self, share: float) -> None:
        with suppress(OSError):  # It only moves a page's bar.
            self._progress.write_text(f"{share:.3f}")

    @property
    def share_done(self) -> float:
        with suppress(OSError, ValueError):
            return float(self._progress.read_text())
        return float(self.is_complete)

    @property
    def stored_so_far(self) -> int:
        """A number that changes whenever there is more to show."""
        return len(list(self.path.glob(f"{_CHUNKS}/*.npz")))

    def start(self, plan: Plan) -> None:
        ours = [*TABLE_FILES, _WHOLE, _CHUNKS, _IMAGES]
        if taken := [name for name in ours if (self.path / name).exists()]:
            raise DawaError(f"{self.path} has a {taken[0]} that is no run's. Choose another --out.")
        stored = {"format_version": FORMAT_VERSION, **plan.as_json()}
        write_atomically(self.path / _PLAN, json.dumps(stored).encode())

    def finish(
        self, cell: int, outcomes: Outcomes, labels: torch.Tensor, chunk: int | None
    ) -> None:
        """Replace a cell's chunks with one file."""
        if (images := outcomes.adversarial).numel():  # First, since that file marks it as done.
            size = chunk or chunk_size(images)
            parts = zip(images.split(size), labels.split(size), strict=True)
            for number, (part, truth) in enumerate(parts):
                arrays = {"images": part.numpy(), "labels": truth.numpy()}
                file = self.path / _IMAGES / f"{cell:03}-{number:04}.npz"
                write_arrays(file, arrays, compress=True)
        write_arrays(self.path / _CHUNKS / f"{cell:03}.npz", to_arrays(outcomes))
        for file in (self.path / _CHUNKS).glob(f"{cell:03}-*.npz"):
            file.unlink()

    def pack(self, plan: Plan) -> None:
        """Replace the cells of a finished run with one file."""
        cells = self.outcomes(plan)
        if len(cells) < len(plan.cells):
            raise DawaError(f"A chunk in {self.path} was damaged meanwhile. Resume the run.")
        arrays = {f"{n}.{k}": v for n, cell in cells.items() for k, v in to_arrays(cell).items()}
        write_arrays(self.path / _WHOLE, arrays, compress=True)

    def tidy(self) -> None:
        """Let a finished draft move in, and remove what a finished run no longer needs."""
        if (draft := self.draft.path) == self._results:
            for name in (*TABLE_FILES, *self._old_report()):
                (self.path / name).unlink(missing_ok=True)
            for name in (_WHOLE, _PLAN):
                write_atomically(self.path / name, (draft / name).read_bytes())
            if (draft / _IMAGES).exists():
                for file in (self.path / _IMAGES).glob("[0-9][0-9][0-9]-[0-9][0-9][0-9][0-9].npz"):
                    file.unlink()
                shutil.copytree(draft / _IMAGES, self.path / _IMAGES, dirs_exist_ok=True)
            (draft / _WHOLE).unlink()
            shutil.rmtree(draft)
        if self.exists and self.is_complete:
            shutil.rmtree(self.path / _CHUNKS, ignore_errors=True)
            self._progress.unlink(missing_ok=True)

    def _old_report(self) -> tuple[str, ...]:
        """Its files, if the folder holds a report on this run's first defense and images."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record, first = (
                json.loads((self.path / REPORT_JSON).read_bytes()),
                self.plan().defenses[0],
            )
            if (record["defense"], record["provenance"]["images_hash"]) == (
                first.name,
                first.images_hash,
            ):
                return REPORT_PAGE, REPORT_JSON
        return ()


@dataclass(frozen=True, kw_only=True)
class CellStore(Store):
    """One cell's chunks in a run folder."""

    folder: RunFolder
    cell: int

    def recall(self, chunk: Chunk) -> Outcomes | None:
        return self.folder.read(f"{self.cell:03}-{chunk.name}", chunk.rows)

    def keep(self, chunk: Chunk, outcomes: Outcomes) -> None:
        arrays = to_arrays(outcomes, self.keeps_images) | {"rows": chunk.rows.numpy()}
        write_arrays(self.folder.path / _CHUNKS / f"{self.cell:03}-{chunk.name}.npz", arrays)

    def show(self, so_far: Outcomes) -> None:
        write_arrays(self.folder.path / _CHUNKS / f"{self.cell:03}-so-far.npz", to_arrays(so_far))
