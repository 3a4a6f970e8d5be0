"""The files in a folder or in a zip of one."""

import lzma
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from dawa_core.data.images import MAX_IMAGE_BYTES, is_image
from dawa_core.data.labelled import MAX_UNPACKED_BYTES
from dawa_core.support.errors import DawaError

ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)

_HIDDEN = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class FileTree:
    path: Path
    files: list[str]
    """Paths within it, at any depth, without hidden ones, in the same order on every system."""
    source: Callable[[str], Path | bytes]
    """One of the files, as the image reader takes it."""

    @property
    def name(self) -> str:
        return self.path.resolve().name

    def images(self) -> list[str]:
        return [file for file in self.files if is_image(file, self.source)]

    def content(self, file: str) -> bytes:
        source = self.source(file)
        return source if isinstance(source, bytes) else source.read_bytes()

    def inside(self, folder: str) -> "FileTree":
        start = f"{folder}/"
        files = [file.removeprefix(start) for file in self.files if file.startswith(start)]
        return FileTree(self.path / folder, files, lambda file: self.source(start + file))


def open_tree(path: Path) -> FileTree | None:
    """A folder, a zip, or a folder in a zip such as set.zip/test. None if it is none of these."""
    if path.is_dir():
        return FileTree(path, _in_order(_walk(path)), path.joinpath)
    for archive in (path, *path.parents):
        if archive.suffix.lower() == ".zip" and archive.is_file():
            tree = _zipped(archive)
            if archive != path:
                tree = tree.inside(path.relative_to(archive).as_posix())
                return tree if tree.files else None
            return _unwrapped(tree)
    return None


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except (*ZIP_DAMAGE, ValueError) as error:
        raise DawaError(
            f"{path.name} is not a whole {path.suffix} file. Copy or save it again."
        ) from error
    if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise DawaError(f"{path.name} unpacks to more than the limit of 8 GiB. Split it.")
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise DawaError(f"{path.name} has a password. Unpack it, and give the folder.")
    return archive


def _zipped(path: Path) -> FileTree:
    archive = open_zip(path)
    entries = {
        PurePosixPath(name).as_posix().lstrip("/"): entry
        for entry in archive.infolist()
        if not (name := entry.filename.replace("\\", "/")).endswith("/")
    }

    def read(file: str) -> bytes:
        try:
            with archive.open(entries[file]) as packed:
                return packed.read(MAX_IMAGE_BYTES + 1)  # Enough to be refused as too large.
        except (*ZIP_DAMAGE, OSError) as error:
            raise DawaError(
                f"Cannot unpack {file} from {path.name} ({error}). Zip the folder again."
            ) from error

    visible = [file for file in entries if all(map(_is_visible, file.split("/")))]
    return FileTree(path, _in_order(visible), read)


def _unwrapped(tree: FileTree) -> FileTree:
    """Zipping a folder puts that folder around the classes."""
    files = [file for file in tree.files if not file.endswith((".txt", ".md"))]
    tops = {file.partition("/")[0] for file in files}
    is_nested = any(file.count("/") > 1 or fnmatch(file, "*/*.csv") for file in files)
    if len(tops) == 1 and is_nested:
        return _unwrapped(tree.inside(tops.pop()))
    return tree


def _walk(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise DawaError(f"Cannot read {error.filename}: {error.strerror}.") from error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link to a folder above would list every image again and again.
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if _is_visible(name) and not here.is_relative_to((here / name).resolve())
        ]
        within = Path(parent).relative_to(folder)
        found += [(within / name).as_posix() for name in names if _is_visible(name)]
    return found


def _in_order(files: list[str]) -> list[str]:
    return sorted(files, key=lambda file: file.split("/"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _HIDDEN
