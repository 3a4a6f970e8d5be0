"""load_defense: from a name, a file or a function to a Defense."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from dawa_core.core.defense import Defense
from dawa_core.core.preprocessing import InputShape
from dawa_core.data.datasets import DataSource
from dawa_core.data.labels import nearest_names
from dawa_core.models.bundled import BUNDLED, bundled_path
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.choosing import examine, open_chosen
from dawa_core.models.checkpoints.confirmed import CONFIRMED_KEY, open_confirmed, save_confirmed
from dawa_core.models.checkpoints.detection import Detection, Setting
from dawa_core.models.checkpoints.function import from_function, names_function
from dawa_core.models.checkpoints.inspection import detect
from dawa_core.models.checkpoints.options import (
    CLASS_LISTS,
    OverrideKeywords,
    Overrides,
    parse_architecture,
)
from dawa_core.models.checkpoints.reading import read_header
from dawa_core.models.checkpoints.stated import Config, config_beside
from dawa_core.models.checkpoints.trained import describe_trained, from_trained, save_trained
from dawa_core.models.frameworks.files import open_model_file
from dawa_core.models.frameworks.named import from_name, is_model_folder, names_model, suggest_name
from dawa_core.models.frameworks.program import format_of, model_file_in
from dawa_core.models.storage import HEADER_KEY
from dawa_core.models.supplied import AROUND_ANY_MODEL, Supplied, with_overrides
from dawa_core.models.zoo.entries import names_entry
from dawa_core.models.zoo.opening import from_entry
from dawa_core.support.devices import choose_device
from dawa_core.support.errors import DawaError, DawaWarning

__all__ = [
    "Detection",
    "Setting",
    "inspect_checkpoint",
    "load_defense",
    "open_defense",
    "save_defense",
]

Device = str | torch.device | None

_MAX_NAMES_BYTES = 16 * 1024**2


def load_defense(
    source: str | Path,
    *,
    device: Device = None,
    data: DataSource | None = None,
    **given: Unpack[OverrideKeywords],
) -> Defense:
    """A bundled name, a file, a model folder, a library's model, or `package.module:function`.

    The file is a checkpoint, ONNX, `.pt2`, TorchScript or Keras; the last three can hold code. A
    library's model is `timm:NAME`, `hf:ID`, `torchvision:NAME` or `robustbench:NAME`.

    What a checkpoint's keys cannot reveal is settled on `data`, else on the gallery. Where that
    leaves doubt, the error names the override that confirms the proposal. Each is a keyword
    here, such as `normalize`, `size`, `classes` or `outputs`.
    """
    defense, detection = open_defense(source, device=device, data=data, **given)
    # The commands print the whole detection, but a program sees only this.
    for remark in detection.remarks if detection else ():
        warnings.warn(f"{defense.name}: {remark}", DawaWarning, stacklevel=2)
    return defense


def open_defense(
    source: str | Path,
    *,
    device: Device = None,
    data: DataSource | None = None,
    **given: Unpack[OverrideKeywords],
) -> tuple[Defense, Detection | None]:
    """`load_defense`, with what was detected if the source is somebody's checkpoint."""
    text, path, target = str(source), Path(source).expanduser(), choose_device(device)
    path, overrides = model_file_in(path), _with_names_read(Overrides(**given))
    detection = None
    with _ordinary_tensors():
        if text in BUNDLED:
            model = replace(from_trained(bundled_path(text), Overrides()), name=text, takes=())
        elif not path.is_file():
            model = _without_a_file(text, path, overrides)
        elif HEADER_KEY in _header(path):
            model = from_trained(path, overrides)
        else:
            config = config_beside(path)
            checkpoint, detection = _detect(path, overrides, data, target, config, is_trusted=True)
            if detection.unconfirmed:
                raise DawaError(detection.question())
            if detection.warning:
                warnings.warn(detection.warning, DawaWarning, stacklevel=2)
            model = _as_detected(checkpoint, detection)
            overrides = Overrides()  # The detection has taken them in.
        return with_overrides(model, overrides, target), detection


def inspect_checkpoint(
    path: str | Path,
    *,
    device: Device = None,
    data: DataSource | None = None,
    config: Config | None = None,
    **given: Unpack[OverrideKeywords],
) -> Detection:
    """What a file is, however thin the evidence.

    Fit for uploads: it runs no code, looks at nothing beside the file, and reads no class file.
    """
    path, overrides, target = Path(path), Overrides(**given), choose_device(device)
    with _ordinary_tensors():
        if HEADER_KEY in _header(path):
            return describe_trained(path, overrides, data, target)
        return _detect(path, overrides, data, target, config, in_full=True)[1]


def save_defense(path: str | Path, detection: Detection, out: str | Path) -> None:
    """Confirm a detection: write one file that `load_defense` opens with no overrides."""
    path, out = Path(path), Path(out)
    with _ordinary_tensors():
        header, confirmed = _header(path), Overrides(**detection.overrides)
        if HEADER_KEY in header:
            save_trained(path, detection, out)
        elif CONFIRMED_KEY in header:
            checkpoint = open_confirmed(path, header[CONFIRMED_KEY], torch.device("cpu"))
            save_confirmed(out, checkpoint, detection)
        elif kind := format_of(path):
            checkpoint = open_model_file(path, kind, confirmed, None, torch.device("cpu"))
            save_confirmed(out, checkpoint, detection)
        else:
            save_confirmed(out, open_chosen(path, confirmed), detection)


def _detect(
    path: Path,
    given: Overrides,
    data: DataSource | None,
    device: torch.device,
    config: Config | None,
    in_full: bool = False,
    is_trusted: bool = False,
) -> tuple[Checkpoint, Detection]:
    if kind := format_of(path):
        checkpoint = open_model_file(path, kind, given, config, device, is_trusted)
    elif header := read_header(path).get(CONFIRMED_KEY):
        checkpoint = open_confirmed(path, header, device)
    else:
        return examine(path, given, data, device, config, in_full)
    taken = {*AROUND_ANY_MODEL, *checkpoint.architecture.choices}
    own = checkpoint.architecture.name
    if given.architecture and parse_architecture(given.architecture) != own:
        taken.discard("architecture")  # A confirmed file has its own for good.
    given.refuse_others(path.name, taken)
    return checkpoint, detect(checkpoint, given, data, in_full)


def _header(path: Path) -> dict[str, str]:
    return {} if format_of(path) else read_header(path)


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Weights made under the caller's inference mode could not be attacked."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _without_a_file(text: str, path: Path, overrides: Overrides) -> Supplied:
    if names_entry(text):
        return from_entry(text, overrides)
    if names_model(text) or is_model_folder(path):
        return from_name(text, overrides)
    if names_function(text):
        return from_function(text)
    raise _not_found(text, path)


def _as_detected(checkpoint: Checkpoint, detection: Detection) -> Supplied:
    return Supplied(
        checkpoint.name,
        checkpoint.network(detection.variant),
        class_names=detection.class_names,
        layout=detection.layout if detection.declares_layout else None,
        shape=InputShape(detection.input_shape),
        takes=(),
    )


def _with_names_read(overrides: Overrides) -> Overrides:
    """With the text of the file that `classes` names, if it names one."""
    classes = overrides.classes
    if not isinstance(classes, str | Path) or classes in CLASS_LISTS:
        return overrides
    if isinstance(classes, str) and (classes.isdigit() or "\n" in classes):
        return overrides
    path = Path(classes).expanduser()
    try:
        if path.stat().st_size > _MAX_NAMES_BYTES:
            raise DawaError(f"{path.name} is over the limit of 16 MB. Give one class name a line.")
        return replace(overrides, classes=path.read_text(encoding="utf-8-sig"))
    except UnicodeError as error:
        raise DawaError(f"{path.name} is not UTF-8 text. Save it as that.") from error
    except OSError as error:
        if path.suffix.lower() in (".txt", ".json", ".csv") or isinstance(classes, Path):
            raise DawaError(f"Cannot read {classes}: {error.strerror}.") from error
        return overrides


def _not_found(text: str, path: Path) -> DawaError:
    if text and path.is_dir():
        return DawaError(f"{text} is a folder. Give the file of weights inside it.")
    if meant := suggest_name(text):
        return DawaError(f"No file or bundled defense {text!r}. Did you mean {meant}?")
    if path.suffix:
        return DawaError(f"There is no file {text}. Check the path.")
    return DawaError(f"No defense {text!r}. The nearest are: {nearest_names(text, BUNDLED)}.")
