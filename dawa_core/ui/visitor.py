"""The files of the visitor for whom a page is drawn."""

import re
import shutil
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.ui import keeping
from dawa_core.ui.guard import is_shared, upload_cap_mb

_FILES_IN_QUOTA = 4
_SHARED_TOTAL_BYTES = 16 * 1024**3


def folder() -> Path:
    """Asking for it counts as a visit, and puts off its expiry."""
    if "visitor" not in st.session_state:
        cookie = st.context.cookies.get(keeping.VISITOR_COOKIE)
        st.session_state.visitor = keeping.folder_of(keeping.visitor_id(cookie)).name
    path = keeping.root() / st.session_state.visitor
    if path.is_dir():
        path.touch()
    return path


def folders() -> list[Path]:
    """All that this visitor sees. For the owner, those of all the owner's browsers."""
    return keeping.seen_from(folder())


def place_for(kind: str) -> Path:
    """A folder to write to, which this machine's other users cannot read."""
    keeping.make(folder())
    return folder() / kind


def lifetime() -> str:
    """Whose this visitor's uploads and runs are, and for how long."""
    if keeping.expires(folder()):
        day = date.today() + timedelta(days=keeping.DAYS_KEPT)
        return (
            f"Your uploads and runs belong to this browser. They are deleted {keeping.DAYS_KEPT} "
            f"days after its last visit: on {day.day} {day:%B %Y}, unless you come back."
        )
    if keeping.is_owners(folder()):
        return "You own this server. Your uploads and runs stay until you delete them."
    kept = "Your uploads and runs belong to this browser, and stay until you delete them."
    if is_shared():
        return kept
    return f"{kept} To see those of your other browsers, open the link that DAWA Lab printed."


def safe_name(name: str) -> str:
    """A file name that stays in its folder, and that no command takes for a flag."""
    path = Path(re.sub(r"[^\w.+() -]", "_", name).strip(" .-") or "upload")
    return path.stem[:50] + path.suffix[:16]


def receive(uploads: Sequence[UploadedFile]) -> list[Path]:
    """The uploads as files, each in a folder of its own that is named for its content."""
    known: dict[str, Path] = st.session_state.setdefault("received", {})
    if new := [u for u in uploads if u.file_id not in known or not known[u.file_id].exists()]:
        _check_room(sum(upload.size for upload in new))
        place = place_for(keeping.INCOMING)
        for upload in new:
            known[upload.file_id] = _write(place, upload.name, upload.getvalue())
    return [known[upload.file_id] for upload in uploads]


def store_bytes(name: str, content: bytes, kind: str) -> Path:
    _check_room(len(content))
    same = _same_content(kind, keeping.digest(content))
    return _write(same.parents[1] if same else place_for(kind), name, content)


def _same_content(kind: str, digest: str) -> Path | None:
    return next((file for file in reversed(stored(kind)) if file.parent.name == digest), None)


def _write(place: Path, name: str, content: bytes) -> Path:
    path = place / keeping.digest(content) / safe_name(name)
    write_atomically(path, content)
    return path


def keep(file: Path, kind: str, taken: Iterable[str]) -> Path:
    """Move an incoming file among those that stay, under a name that will not change."""
    if same := _same_content(kind, file.parent.name):
        return same
    home = place_for(kind) / file.parent.name
    home.mkdir(parents=True, exist_ok=True)
    return file.replace(home / unused_name(file.name, taken))


def unused_name(name: str, taken: Iterable[str]) -> str:
    taken, stem = set(taken), name.removesuffix(Path(name).suffix)
    numbered = (f"{stem} ({number}){Path(name).suffix}" for number in range(2, len(taken) + 2))
    return next(candidate for candidate in (name, *numbered) if candidate not in taken)


def stored(kind: str) -> list[Path]:
    """The newest last."""
    files = (file for each in folders() for file in each.glob(f"{kind}/*/[!.]*"))
    return sorted(files, key=lambda path: path.stat().st_mtime)


def remove(file: Path) -> None:
    shutil.rmtree(file.parent, ignore_errors=True)


def has_files() -> bool:
    return any(any(each.glob("*/*")) for each in folders())


def remove_all() -> None:
    """The folders' marks stay, and with them the owner."""
    for each in folders():
        for kind in each.glob("*/"):
            shutil.rmtree(kind, ignore_errors=True)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def _check_room(size: int) -> None:
    quota_mb = _FILES_IN_QUOTA * upload_cap_mb()
    if is_shared() and _size(folder()) + size > quota_mb * 1024**2:
        raise DawaError(f"Your uploads would pass {quota_mb} MB. Delete them on the Defenses page.")
    if is_shared() and _size(keeping.root()) + size > _SHARED_TOTAL_BYTES:
        raise DawaError("The server has no room for more uploads now. Try again later.")
