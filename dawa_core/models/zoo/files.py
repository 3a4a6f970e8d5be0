"""An entry's file: where RobustBench has put it already, or else downloaded as it would be."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock
from platformdirs import user_cache_path

from dawa_core.models.checkpoints.reading import read_contents
from dawa_core.models.frameworks.program import cause_of
from dawa_core.models.zoo.entries import Entry
from dawa_core.support.errors import DawaError

FOLDER_VARIABLE = "DAWA_ROBUSTBENCH_MODELS"

_DRIVE = "https://drive.google.com/uc?id={}"
_SECONDS_OF_SILENCE = 60


def read_entry_file(entry: Entry) -> Any:
    """Whatever the file holds. Nothing in it is run."""
    places = _places(entry)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        path = places[-1]
        _download(entry, path)
    try:
        return read_contents(path)
    except DawaError as error:
        raise DawaError(f"In {path.parent}, {error}") from error


def url_of(entry: Entry) -> str:
    return entry.file if "://" in entry.file else _DRIVE.format(entry.file)


def _places(entry: Entry) -> list[Path]:
    """A download goes to the last."""
    if "://" in entry.file:  # RobustBench leaves these to timm and torchvision.
        return [Path(torch.hub.get_dir(), "checkpoints", entry.file.rpartition("/")[2])]
    folders = [Path("models"), user_cache_path("dawa-lab") / "robustbench"]
    if chosen := os.environ.get(FOLDER_VARIABLE):
        folders = [Path(chosen).expanduser()]
    return [folder / entry.data / entry.norm / f"{entry.name}.pt" for folder in folders]


def _download(entry: Entry, path: Path) -> None:
    """The file gets its name only once it is known to be whole, and not a page about a quota."""
    import gdown  # Slow to import, and needed only here.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The processes of one run all come here at once.
        with FileLock(f"{path}.lock"), TemporaryDirectory(dir=path.parent) as scratch:
            if not path.is_file():
                draft = Path(scratch, path.name)
                print(f"Downloading {entry.source} to {path}", file=sys.stderr)
                is_quiet = not sys.stderr.isatty()
                gdown.download(url_of(entry), str(draft), is_quiet, timeout=_SECONDS_OF_SILENCE)
                read_contents(draft)
                draft.replace(path)
    except (OSError, DawaError, gdown.exceptions.DownloadError) as error:
        raise DawaError(
            f"Cannot download {entry.source}: {cause_of(error)}. Try again later, or fetch "
            f"{url_of(entry)} in a browser and save it as {path}."
        ) from error
