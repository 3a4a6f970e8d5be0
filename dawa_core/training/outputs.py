"""Keeping a run's output files to that run, so that no model ever replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dawa_core.support.errors import DawaError
from dawa_core.support.files import holding


def check_unused(path: Path) -> None:
    if path.exists():
        raise DawaError(f"{path} exists already. Choose another --out, or delete it.")


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keeps every other training run away from `path`."""
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        with holding(lock_file, f"Another run is training {path}. Choose another --out."):
            yield
    finally:
        # Removing it could let two runs lock two files, but from now on the model keeps both out.
        if path.exists():
            with suppress(OSError):
                lock_file.unlink()
