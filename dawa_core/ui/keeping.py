"""Which folder is a browser's, which folders are the owner's, and how long each is kept.

An empty file in a folder marks it, so that two servers on one data folder need no lock.
"""

import hashlib
import re
import secrets
import shutil
import time
from pathlib import Path

from platformdirs import user_data_path

from dawa_core.support.errors import DawaError
from dawa_core.ui.guard import is_shared

VISITOR_COOKIE = "dawa_visitor"
DAYS_KEPT = 30
"""How long a shared server keeps a browser's uploads and runs after its last visit."""
INCOMING = "incoming"
"""Copies of what is in an upload box, for a worker to read. They are made again when needed."""
_HOURS_INCOMING = 2
_OWNER, _PRIVATE, _SHARED = ".owner", ".private", ".shared"


def root() -> Path:
    return user_data_path("dawa-lab") / "visitors"


def visitor_id(cookie: object) -> str:
    """The cookie's, or a new one."""
    is_valid = isinstance(cookie, str) and re.fullmatch("[0-9a-f]{32}", cookie)
    return str(cookie) if is_valid else secrets.token_hex(16)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def folder_of(visitor_id: str) -> Path:
    # Paths show up in logs and messages, and must not give the cookie away.
    return root() / digest(visitor_id.encode())


def _mark(folder: Path, mark: str) -> None:
    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)  # Other users cannot read it.
        folder.mkdir(exist_ok=True)
        (folder / mark).touch()
    except OSError as error:
        raise DawaError(f"Cannot write to {root()}: {error.strerror}.") from error


def make(folder: Path) -> None:
    _mark(folder, _SHARED if is_shared() else _PRIVATE)


def give_to_owner(folder: Path) -> None:
    _mark(folder, _PRIVATE)
    _mark(folder, _OWNER)


def is_owners(folder: Path) -> bool:
    return not is_shared() and (folder / _OWNER).exists()


def seen_from(folder: Path) -> list[Path]:
    """The folders that a browser sees. The owner's are never merged: runs name files in them."""
    if is_owners(folder):
        return sorted(mark.parent for mark in root().glob(f"*/{_OWNER}"))
    return [folder]


def expires(folder: Path) -> bool:
    """What a private server has kept is safe from a shared one on the same data folder, too."""
    return is_shared() and not (folder / _PRIVATE).exists()


def sweep() -> None:
    for folder in root().glob("*/"):
        hours_away = (time.time() - folder.stat().st_mtime) / 3600
        if hours_away > DAYS_KEPT * 24 and expires(folder):
            shutil.rmtree(folder, ignore_errors=True)
        elif hours_away > _HOURS_INCOMING:
            # Only its content: removing the folder itself would count as a visit.
            for copy in (folder / INCOMING).glob("*"):
                shutil.rmtree(copy, ignore_errors=True)
        # Release 0.1 left no marks, so its folders may well be the owner's.
        if not is_shared() and not any((folder / mark).exists() for mark in (_SHARED, _PRIVATE)):
            make(folder)
