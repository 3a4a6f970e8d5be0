"""What a checkpoint, or a config in timm's or Hugging Face's form, says about its model."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dawa_core.core.layout import Layout
from dawa_core.models.checkpoints.architecture import Architecture, Variant
from dawa_core.models.checkpoints.crops import crop_text
from dawa_core.models.checkpoints.options import (
    Overrides,
    Size,
    flag,
    normalization_text,
    parse_shape,
    size_text,
)
from dawa_core.support.errors import DawaError

Config = Path | bytes | Mapping[str, Any]

MAX_CONFIG_BYTES = 16 * 1024**2
_REMEDY = "Correct that, or take the config away."
_UNUSABLE = (DawaError, TypeError, ValueError, RuntimeError, KeyError, IndexError, AttributeError)
_MEANS, _DEVIATIONS = ("mean", "image_mean"), ("std", "image_std")
_SIZE_KEYS = ("test_input_size", "input_size", "image_size", "img_size")
_CLASS_KEYS = ("class_to_idx", "class_names", "classes", "label_names", "id2label")
_TIMM_CROP = 0.875
_RESNET_NAME = re.compile(r"resne.?t(aa|blur)?")


@dataclass(frozen=True)
class Statement:
    source: str
    """`The file`, or the config's name, for errors."""
    fields: Mapping[str, Any]
    is_config: bool = False

    def first(self, *keys: str) -> Any:
        return next((self.fields[key] for key in keys if self.fields.get(key) is not None), None)

    @property
    def author(self) -> str:
        return "The config" if self.is_config else "The file"

    @property
    def architecture(self) -> str | None:
        name = self.first("architecture", "arch")
        return name.lower().partition(".")[0] if isinstance(name, str) else None


@dataclass
class Stated:
    variant: Variant = field(default_factory=dict)
    class_names: list[str] | None = None
    layout: Layout | None = None
    has_config: bool = False
    """One that states the normalisation, as those of published models do."""
    sources: dict[str, str] = field(default_factory=dict)
    """Who stated each setting."""
    notes: list[str] = field(default_factory=list)

    def add(self, statement: Statement, architecture: Architecture, given: Overrides) -> None:
        """Take what is not known yet. A config's field that cannot be used is an error."""
        statement = _at_size(statement, given.size)
        width = None if given.outputs is not None else architecture.outputs
        self.has_config |= statement.is_config and statement.first(*_MEANS) is not None
        if statement.is_config and isinstance(count := statement.first("num_classes"), int):
            with self._reading(statement, "classes", ["num_classes"]):
                _check_count(count, width)
        for setting, (keys, read) in _READERS.items():
            present = [key for key in keys if statement.first(key) is not None]
            if not present or setting in self.sources or getattr(given, setting) is not None:
                continue
            with self._reading(statement, setting, present):
                if (value := read(statement, statement.first(*present))) is None:
                    continue
                if setting == "classes":
                    _check_count(len(value), width)
                    self.class_names = value
                else:
                    self.variant |= Overrides(**{setting: value}).variant(architecture.channels)
                self.sources[setting] = statement.author

    @contextmanager
    def _reading(self, statement: Statement, setting: str, keys: list[str]) -> Iterator[None]:
        try:
            yield
        except _UNUSABLE as error:
            problem = f"{statement.source}: cannot use {' and '.join(keys)}."
            if isinstance(error, DawaError):
                problem += f" {str(error).partition('. ')[0].rstrip('.')}."
            if statement.is_config:
                instead = "" if keys == ["num_classes"] else f" Or give {flag(setting)}."
                raise DawaError(f"{problem} {_REMEDY}{instead}") from error
            # A training script may mean anything by these names.
            self.notes.append(f"{problem} If it matters, give {flag(setting)}.")


def stated_class_count(statements: list[Statement]) -> int | None:
    """Ahead of the rest, since it tells which of a model's outputs are its logits."""
    keys, read = _READERS["classes"]
    for statement in statements:
        with suppress(*_UNUSABLE):  # `Stated.add` reports it.
            return len(read(statement, statement.first(*keys)))
    return None


def read_config(config: Config) -> Statement:
    name = config.name if isinstance(config, Path) else "The config"
    fields = config if isinstance(config, Mapping) else _read_json(config, name)
    if isinstance(timm := fields.get("pretrained_cfg"), Mapping):
        # Its number of classes is that of the weights from which fine-tuning started.
        fields = {**timm, "num_classes": None, **fields}
    return Statement(name, fields, is_config=True)


def stated_size(statements: list[Statement]) -> str | None:
    """Ahead of the rest, since some architectures are built for one size."""
    for statement in statements:
        with suppress(*_UNUSABLE):  # `Stated.add` reports it.
            return size_text(parse_shape(_size(statement, statement.first(*_SIZE_KEYS)), 3))
    return None


def config_beside(path: Path) -> Path | None:
    """The checkpoint's own .json file, else its folder's config.json."""
    candidates = (path.with_suffix(".json"), path.with_name("config.json"))
    return next((each for each in candidates if each.is_file()), None)


def _read_json(config: Path | bytes, name: str) -> Mapping[str, Any]:
    try:
        if (len(config) if isinstance(config, bytes) else config.stat().st_size) > MAX_CONFIG_BYTES:
            raise DawaError(f"{name} is over the limit of 16 MB. Take it away.")
        fields = json.loads(config if isinstance(config, bytes) else config.read_bytes())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DawaError(f"{name} is not valid JSON at {place}: {error.msg}. {_REMEDY}") from error
    except OSError as error:
        raise DawaError(f"Cannot read {name}: {error.strerror}. {_REMEDY}") from error
    except (ValueError, RecursionError) as error:
        raise DawaError(f"{name} is not JSON text in UTF-8. {_REMEDY}") from error
    if not isinstance(fields, dict):
        raise DawaError(f"{name} is not a JSON object. {_REMEDY}")
    return fields


def _check_count(classes: int, width: int | None) -> None:
    if width not in (None, classes, classes + 1, 2 * classes):
        raise DawaError(f"{classes} classes do not fit the model's {width} outputs.")


def _normalization(statement: Statement, _: Any) -> str:
    both = [statement.first(*keys) for keys in (_MEANS, _DEVIATIONS)]
    if any(each is None for each in both):
        raise DawaError("It needs both a mean and a std.")
    mean, std = (
        torch.as_tensor(each, dtype=torch.float64, device="cpu").reshape(-1) for each in both
    )
    if max(len(mean), len(std)) > 3:
        raise DawaError("Each needs one number, or one for each channel.")
    if mean.max() > 1 or std.max() > 4 or statement.first("input_range") in ([0, 255], (0, 255)):
        mean, std = mean / 255, std / 255
    return normalization_text(*(tuple(t.tolist()) for t in torch.broadcast_tensors(mean, std)))


def _size(_: Statement, size: Any) -> Any:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    if not isinstance(size, list | tuple):
        return str(size)
    sides = size[1:] if len(size) == 4 else size  # After the batch.
    is_channels_last = len(sides) == 3 and sides[2] in (1, 3)
    return (sides[2], *sides[:2]) if is_channels_last else sides


def _crop(statement: Statement, _: Any) -> str:
    mode = statement.first("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise DawaError(f"The mode {str(mode)[:20]!r} cannot be copied here.")
    share = statement.first("test_crop_pct", "crop_pct") or _TIMM_CROP
    return crop_text(share, statement.first("interpolation") or "bilinear", mode == "squash")


def _at_size(statement: Statement, size: Size | None) -> Statement:
    """timm's crop for testing belongs to its size for testing, and not to that of training."""
    with suppress(*_UNUSABLE):
        trained, tested = statement.fields["input_size"], statement.fields["test_input_size"]
        if size and size_text(parse_shape(size, 3)) == size_text(trained) != size_text(tested):
            return replace(statement, fields={**statement.fields, "test_crop_pct": None})
    return statement


def _downsampling(statement: Statement, value: Any) -> str | None:
    if statement.architecture is None:
        return value if value == "strided" else None
    # timm's resnetaa and resnetblur have a plain ResNet's keys.
    match = _RESNET_NAME.search(statement.architecture)
    return match and {"aa": "averaged", "blur": "blurred", None: "strided"}[match[1]]


def _class_names(_: Statement, names: Any) -> list[str] | None:
    if isinstance(names, int | str):
        return None  # A count, or a data set's name.
    if isinstance(names, Mapping):
        if all(isinstance(index, int) for index in names.values()):
            names = {index: name for name, index in names.items()}
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index[index] for index in range(len(by_index))]
    if not isinstance(names, list | tuple):
        raise DawaError("It must be a list of names, or a map between names and indices.")
    return [str(name) for name in names]


_Reader = Callable[[Statement, Any], Any]
_READERS: dict[str, tuple[tuple[str, ...], _Reader]] = {
    "normalize": (_MEANS + _DEVIATIONS, _normalization),
    "size": (_SIZE_KEYS, _size),
    "crop": (("test_crop_pct", "crop_pct", "crop_mode"), _crop),
    "classes": (_CLASS_KEYS, _class_names),
    "channel_order": (("channel_order", "input_space"), lambda _, order: order),
    "downsampling": (("architecture", "arch", "downsampling"), _downsampling),
}
"""For each setting, the keys that state it, and how the first that is present is read."""
