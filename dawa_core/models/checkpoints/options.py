"""The overrides as a user types them, and back into that text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import TypedDict

from dawa_core.core.layout import Layout
from dawa_core.data.gallery import GALLERIES, load_gallery
from dawa_core.data.imagenet import imagenet_names
from dawa_core.data.labels import (
    MAX_CLASSES,
    is_index,
    is_numbered,
    numbered_classes,
    parse_class_names,
)
from dawa_core.models.checkpoints.architecture import Variant
from dawa_core.models.checkpoints.crops import standard_crop
from dawa_core.models.checkpoints.layers import (
    ACTIVATIONS,
    DOWNSAMPLINGS,
    HEADS,
    PADDED_SHORTCUTS,
    SHORTCUTS,
    STEMS,
)
from dawa_core.support.errors import DawaError

Size = str | int | Sequence[int]
Classes = str | int | Sequence[str]
Outputs = str | Layout | Sequence[int | None]
Numbers = tuple[float, ...]

MAX_SIDE = 1024
CLASS_LISTS = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
NORMALIZATIONS: dict[str, tuple[Numbers, Numbers]] = {
    "none": ((0.0,), (1.0,)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar10-narrow": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "half": ((0.5,), (0.5,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "mnist": ((0.1307,), (0.3081,)),
    "0-255": ((0.0,), (1 / 255,)),
    "caffe": ((103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,) * 3),
}
PER_IMAGE = "per-image"
NAMED_VALUES: dict[str, tuple[str, ...]] = {
    "channel_order": ("rgb", "bgr"),
    "activation": tuple(ACTIVATIONS),
    "shortcut": SHORTCUTS + PADDED_SHORTCUTS,
    "stem": STEMS,
    "downsampling": DOWNSAMPLINGS,
    "head": HEADS,
}
_ALIASES = {
    "cifar": "cifar10",
    "cifar-10": "cifar10",
    "cifar-100": "cifar100",
    "0.5": "half",
    "silu": "swish",
    "0..255": "0-255",
    "255": "0-255",
    "normalised": "normalized",
}
_NUMBER = r"-?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_THREE = rf"{_NUMBER}(?:(?: ?, ?| ){_NUMBER}){{2}}"
_LISTED = rf"[(\[] ?(?:{_THREE}|{_NUMBER}) ?,? ?[)\]]"
_HALF = rf"({_LISTED}|{_THREE}|{_NUMBER})"
# Something must show where the means end: "0.225,0.225" may be two thirds of a deviation.
_MEAN_AND_STD = (
    rf"(?:mean ?[=:]? ?)?{_HALF} ?(?:[/;]|[,/;]? ?std ?[=:]?) ?{_HALF}",
    rf"({_LISTED}) ?,? ?({_LISTED})",
    rf"({_THREE})(?: ?, ?| )({_THREE})",
)


class UnusedOptionError(DawaError):
    def __init__(self, name: str, settings: list[str]) -> None:
        super().__init__(name, settings)
        self.settings = settings

    def __str__(self) -> str:
        flags = " or ".join(map(flag, self.settings))
        pronoun = "it" if len(self.settings) == 1 else "them"
        return f"{self.args[0]} does not take {flags}. Leave {pronoun} out."


def _about(text: str) -> dict[str, str]:
    return {"is": text}


@dataclass(frozen=True)
class Overrides:
    """What the user gave; None where they gave nothing. Each field is a command-line option."""

    weights: str | None = field(default=None, metadata=_about("which of its sets of weights"))
    architecture: str | None = field(default=None, metadata=_about("timm:NAME or torchvision:NAME"))
    normalize: str | None = field(
        default=None,
        metadata=_about(f"mean/std, as in 0.5/0.25, or {', '.join(NORMALIZATIONS)} or {PER_IMAGE}"),
    )
    size: Size | None = field(default=None, metadata=_about("its input size, as 224 or 28x20"))
    crop: str | float | None = field(
        default=None,
        metadata=_about(
            "middle (a photo's largest middle part), none (all of it, squashed), unscaled (the "
            "middle, not resized), or the share of the shorter side that is kept, as in 0.875 or "
            "0.875,squash. The filter may follow, as in 0.95,bicubic or none,bilinear"
        ),
    )
    classes: Classes | None = field(
        default=None,
        metadata=_about(
            "its classes without their dummies: cifar10, cifar100, imagenet, a count, 1-10 if they "
            "count from 1, names as in cat,dog, or a file of names"
        ),
    )
    outputs: Outputs | None = field(default=None, metadata=_about("as 0-9,0-9 or 0-9,reject"))
    channel_order: str | None = field(
        default=None, metadata=_about("rgb or bgr. Its mean and std are in that order too")
    )
    activation: str | None = field(default=None, metadata=_about("relu, swish or gelu"))
    shortcut: str | None = field(
        default=None,
        metadata=_about(
            "what a pre-activation block's projection reads: the activated or the raw input, or "
            "always-activated if identity shortcuts read that too. In the original ResNet, padded "
            "(zeros around the old channels) or padded-after"
        ),
    )
    stem: str | None = field(
        default=None,
        metadata=_about(
            "its first convolution: plain, strided (by 2), pooled (max pooling follows) or "
            "strided+pooled"
        ),
    )
    downsampling: str | None = field(
        default=None,
        metadata=_about("strided, averaged (as in timm's resnetaa) or blurred (resnetblur)"),
    )
    head: str | None = field(
        default=None,
        metadata=_about("linear, or normalized if its features and weights have unit length"),
    )

    @property
    def layout(self) -> Layout | None:
        return None if self.outputs is None else Layout.of(self.outputs)

    def refuse_others(self, name: str, taken: Collection[str]) -> None:
        """An option with no effect would leave the user believing in another model."""
        given = [setting for setting in SETTINGS if getattr(self, setting) is not None]
        if unused := [setting for setting in given if setting not in taken]:
            raise UnusedOptionError(name, unused)

    def variant(self, channels: int) -> Variant:
        """The settings that shape the network and its input, checked and in standard spelling."""
        given = {}
        if self.normalize is not None:
            given["normalize"] = _word(self.normalize)
            if given["normalize"] != PER_IMAGE:
                numbers = parse_normalization(self.normalize, channels)
                given["normalize"] = normalization_text(*numbers)
        if self.size is not None:
            shape = parse_shape(self.size, channels)
            if shape[0] != channels:
                raise DawaError(f"The model takes {channels} channels. Give --size as 32 or 28x20.")
            given["size"] = size_text(shape)
        if self.crop is not None:
            given["crop"] = standard_crop(self.crop)
        for setting, offered in NAMED_VALUES.items():
            if (text := getattr(self, setting)) is not None:
                given[setting] = _one_of(setting, text, offered)
        return given


class OverrideKeywords(TypedDict, total=False):
    """The fields of `Overrides` as keyword arguments, for type checkers."""

    weights: str | None
    architecture: str | None
    normalize: str | None
    size: Size | None
    crop: str | float | None
    classes: Classes | None
    outputs: Outputs | None
    channel_order: str | None
    activation: str | None
    shortcut: str | None
    stem: str | None
    downsampling: str | None
    head: str | None


SETTINGS = tuple(option.name for option in fields(Overrides))


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def parse_architecture(text: str) -> str:
    """As `library:name`, without the tag of any published weights."""
    if not (match := re.fullmatch(r"((?:timm|torchvision):\w+)(\.\S*)?", text.strip().lower())):
        raise DawaError(f"Unknown architecture {text[:60]!r}. Give timm:NAME or torchvision:NAME.")
    return match[1]


def parse_normalization(text: str, channels: int) -> tuple[Numbers, Numbers]:
    """Mean and deviation, from a name, or from `mean/std` with one or three numbers each."""
    word = "none" if _word(text) == "raw" else _word(text)
    mean, std = NORMALIZATIONS.get(word) or _read_mean_and_std(text)
    if not all(abs(value) <= 1 for value in mean) or not all(1e-4 < value <= 4 for value in std):
        raise DawaError(
            f"The normalisation {text!r} does not suit [0, 1] pixels. "
            "Give a positive std, and divide numbers for 0..255 by 255."
        )
    if len(set(mean)) == len(set(std)) == 1:
        return mean[:1], std[:1]
    if channels != 3:
        raise DawaError(
            f"The normalisation {text!r} is for 3 channels, but the model takes {channels}. "
            "Give one mean and one std, as in 0.5/0.25."
        )
    return mean * (3 // len(mean)), std * (3 // len(std))


def _read_mean_and_std(text: str) -> tuple[Numbers, Numbers]:
    words = " ".join(text.lower().split())
    for pattern in _MEAN_AND_STD:
        if match := re.fullmatch(pattern, words):
            mean, std = (tuple(map(float, re.findall(_NUMBER, half))) for half in match.groups())
            return mean, std
    raise DawaError(
        f"Unknown normalisation {text[:100]!r}. Choose from {', '.join(NORMALIZATIONS)}, "
        f"{PER_IMAGE}, or give mean/std with one or three numbers each, as in 0.5/0.25 or "
        "0.49,0.48,0.45/0.25,0.24,0.26."
    )


def normalization_text(mean: Numbers, std: Numbers) -> str:
    for name, known in NORMALIZATIONS.items():
        if len(known[0]) == len(mean) and math.dist(known[0] + known[1], mean + std) < 1e-7:
            return name
    # Nine digits bring a float32 back exactly.
    return "/".join(",".join(f"{value:.9g}" for value in values) for values in (mean, std))


def as_read(setting: str, value: str) -> str:
    """What typed numbers were taken for, as the end of a sentence. Other values are plain."""
    if setting != "normalize" or "/" not in value:
        return ""
    mean, std = value.replace(",", ", ").split("/")
    return f": mean {mean} and deviation {std}"


def parse_shape(size: Size, channels: int) -> tuple[int, int, int]:
    """From `224`, height x width as `28x20`, or with the channels first as `1x28x20`."""
    text = str(size) if isinstance(size, str | int) else "x".join(map(str, size))
    parts = re.split(r"\s*[x×,*]\s*|\s+", text.strip().lower())
    sides = [int(float(part)) if re.fullmatch(r"[0-9]{1,9}(\.0*)?", part) else 0 for part in parts]
    if len(sides) == 3:
        channels = sides.pop(0)
    if len(sides) > 2 or not channels or not all(4 <= side <= MAX_SIDE for side in sides):
        raise DawaError(
            f"Cannot use the size {text!r}. Give 224, or height x width as in 28x20, "
            f"with sides from 4 to {MAX_SIDE}."
        )
    return channels, sides[0], sides[-1]


def size_text(shape: Sequence[int]) -> str:
    height, width = shape[-2:]
    return str(height) if height == width else f"{height}x{width}"


def parse_classes(classes: Classes) -> list[str]:
    """From a known list's name, a count, `1-10`, or names: one a line, or with commas."""
    if not isinstance(classes, str | int):
        return [str(name) for name in classes]
    text, word = str(classes).strip(), _word(str(classes))
    if word in CLASS_LISTS:
        return known_classes(word)
    if is_index(text) and 2 <= int(text) <= MAX_CLASSES:
        return numbered_classes(int(text))
    if (span := re.fullmatch(r"1 ?[-–] ?([0-9]{1,5})", text)) and int(span[1]) >= 2:
        return numbered_classes(int(span[1]), first=1)
    if len(names := parse_class_names(text)) < 2:
        raise DawaError(
            f"Cannot use the classes {text[:60]!r}. Give {', '.join(CLASS_LISTS)}, "
            "a count of 2 or more, or names as in cat,dog."
        )
    return names


def check_layout(
    name: str, width: int, class_names: Sequence[str] | None, layout: Layout | None
) -> None:
    """Refuse classes and outputs that do not fit each other, or a model with `width` outputs."""
    count = None if class_names is None else len(class_names)
    if layout is None:
        if count is not None and width not in (count, 2 * count):
            copies, rejects = divmod(width, count)
            example = Layout((*range(count),) * copies + (None,) * rejects)
            remedy = f", or say what each output means, as in --outputs {example}"
            raise DawaError(
                f"{name} gives {width} outputs, but {count} classes need {count}, or {2 * count} "
                f"with dummy classes. Check --classes{remedy * (0 < copies < 9 and rejects < 2)}."
            )
    elif layout.width != width:
        raise DawaError(f"{name} gives {width} outputs, but --outputs lists {layout.width}.")
    elif count not in (None, layout.num_classes):
        raise DawaError(
            f"--outputs has {layout.num_classes} classes, but {name} has {count} class names. "
            "Give --classes with one name for each class, and none for a dummy or a reject."
        )


def classes_text(names: Sequence[str]) -> str:
    if is_numbered(names):
        return str(len(names))
    if list(names) == numbered_classes(len(names), first=1):
        return f"1-{len(names)}"
    for known, count in CLASS_LISTS.items():
        if count == len(names) and known_classes(known) == list(names):
            return known
    return ("\n" if any("," in name for name in names) else ",").join(names)


def known_classes(name: str) -> list[str]:
    if name in GALLERIES:
        return list(load_gallery(name).class_names)
    return imagenet_names()


def _word(text: str) -> str:
    word = str(text).strip().lower()
    return _ALIASES.get(word, word)


def _one_of(setting: str, text: str, offered: Iterable[str]) -> str:
    if _word(text) not in offered:
        raise DawaError(
            f"Unknown {setting.replace('_', ' ')} {text!r}. Choose from {', '.join(offered)}."
        )
    return _word(text)
