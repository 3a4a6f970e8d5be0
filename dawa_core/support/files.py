"""Writing files so that a kill or a full disk never damages what was there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dawa_core.support.errors import DawaError


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise DawaError(f"Cannot write {path}: {error.strerror}.") from error


def check_writable(folder: Path) -> None:
    """Try it before long work, and leave nothing behind."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        why = "It is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise DawaError(f"Cannot write to {folder}: {why}. Choose another folder.") from error
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def holding(lock_file: Path, when_taken: str) -> Iterator[None]:
    """Keeps every other process out. A killed one's hold lapses."""
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        # A second is enough for somebody who only tries whether it is taken.
        lock = FileLock(lock_file, timeout=1, thread_local=False)
        lock.acquire()
    except Timeout:
        raise DawaError(when_taken) from None
    except OSError as error:
        raise DawaError(f"Cannot write to {lock_file.parent}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
