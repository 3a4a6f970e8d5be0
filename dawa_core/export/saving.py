"""The static site as a folder, or as a zip."""

import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from dawa_core.attacks.results import Progress
from dawa_core.export.site import INDEX, RECORDINGS, File, site_files
from dawa_core.support.errors import DawaError
from dawa_core.views.lesson.study import Course

_INDEX_MARK = b'<meta name="dawa-export-version"'
_RECORDING_NAME = re.compile(r"(plotly|\d+-lesson|\d+-\d+-(sink|pgd|autoattack|dawa))\.js")
_RECORDING_TEXT = re.compile(rb'document\.currentScript\.packed = "[\w+/=]*";\s*')


def write_site(folder: Path, files: Iterable[File]) -> int:
    """Gives the size in bytes. It replaces an earlier export's files, and touches no others.

    What the folder held stays whole until every file is made.
    """
    try:
        _check_free(folder / INDEX)  # It is made last, which is a long wait for a refusal.
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as temporary:
            draft, sizes = Path(temporary), {}
            (draft / RECORDINGS).mkdir()
            for name, content in files:
                _check_free(folder / name)
                sizes[name] = (draft / name).write_bytes(content)
            (folder / RECORDINGS).mkdir(exist_ok=True)
            for earlier in filter(_is_exported, list((folder / RECORDINGS).glob("*.js"))):
                earlier.unlink()
            for name in sizes:
                shutil.move(draft / name, folder / name)
    except OSError as error:
        raise DawaError(f"Cannot write to {folder}: {error.strerror}.") from error
    return sum(sizes.values())


def _is_exported(file: Path) -> bool:
    """By its name and its content, since a copy or an edit of a recording is the user's own."""
    if not file.is_file():
        return False
    if file.name == INDEX:
        return _INDEX_MARK in file.read_bytes()
    return bool(
        _RECORDING_NAME.fullmatch(file.name) and _RECORDING_TEXT.fullmatch(file.read_bytes())
    )


def _check_free(path: Path) -> None:
    if path.exists() and not _is_exported(path):
        raise DawaError(f"{path} is not from dawa export. Choose another --out, or move it.")


def zipped_site(course: Course, progress: Progress) -> Iterator[bytes]:
    """The Lesson page's study for its download."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in site_files([course], progress):
            archive.writestr(name, content)
    yield file.getvalue()
