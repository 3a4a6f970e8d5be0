"""A model from a file that holds all of it, and not only its weights."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from torch import nn

from dawa_core.backends.intake import Intake
from dawa_core.support.errors import DawaError


class Format(Enum):
    """All but ONNX can hold code."""

    ONNX = "ONNX"
    EXPORTED = "torch.export"
    TORCHSCRIPT = "TorchScript"
    KERAS = "Keras"
    SAVED_MODEL = "SavedModel"


@dataclass(frozen=True)
class Program:
    format: Format
    module: nn.Module
    """Takes images as `intake` says, in whatever range and normalisation it was made for."""
    intake: Intake
    parameters: int
    notes: tuple[str, ...] = ()


_SAVED_GRAPH = "saved_model.pb"
_KNOWN_BY_ENTRY = {
    "constants.pkl": Format.TORCHSCRIPT,
    "archive_format": Format.EXPORTED,
    "serialized_exported_program.json": Format.EXPORTED,
    "model.weights.h5": Format.KERAS,
}
# After its version, an ONNX file goes on with one of its first fields, such as the producer's name.
_ONNX_FIELDS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def model_file_in(path: Path) -> Path:
    """A SavedModel is a folder, for which its graph stands. Any other path stays as it is."""
    return path / _SAVED_GRAPH if (path / _SAVED_GRAPH).is_file() else path


def format_of(path: Path) -> Format | None:
    """By its content. None for any other file, whose own reader says what is wrong with it."""
    if path.name == _SAVED_GRAPH:
        return Format.SAVED_MODEL
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        start = file.read(9)
        # First, since its header's length can spell any signature, and uploads are kept as this.
        if start[5:] == b"\0\0\0{":
            return None
        if start.startswith(b"PK\x03\x04"):
            entries = {name.rpartition("/")[2] for name in zipfile.ZipFile(file).namelist()}
            return next((kind for entry, kind in _KNOWN_BY_ENTRY.items() if entry in entries), None)
        if start.startswith(b"\x89HDF"):
            return Format.KERAS
        if len(start) == 9 and start[0] == 8 and start[2] in _ONNX_FIELDS:
            return Format.ONNX
    return None


def in_training_mode(name: str) -> DawaError:
    return DawaError(
        f"{name} was exported in training mode, so its batch norms ignore what they learnt. "
        "Call model.eval(), and export it again."
    )


def one_input_only(name: str, count: int) -> DawaError:
    return DawaError(f"{name} takes {count} inputs. Export it with the images as its only one.")


def cause_of(error: Exception) -> str:
    """The start of a library's message, on one line."""
    return " ".join(str(error).split()).partition(". ")[0][:200].rstrip(".")
