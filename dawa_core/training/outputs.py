"""Keeping a run's output files to that run, so that no model ever replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dawa_core.support.errors import DawaError


def check_unused(path: Path) -> None:
    if path.exists():
        raise DawaError(f"{path} exists already. Choose another --out, or delete it.")


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keeps every other training run away from `path`. A killed run's reservation lapses."""
    lock_file = path.with_name(f".{path.name}.lock")
    lock = FileLock(lock_file, timeout=0, thread_local=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise DawaError(f"Another run is training {path}. Choose another --out.") from None
    except OSError as error:
        raise DawaError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
        # Removing it could let two runs lock two files, but from now on the model keeps both out.
        if path.exists():
            with suppress(OSError):
                lock_file.unlink()
