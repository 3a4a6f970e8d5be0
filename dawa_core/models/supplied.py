"""The one way from a model, as its source supplies it, and the user's overrides to a Defense."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape
from dawa_core.core.published import Published
from dawa_core.data.labels import numbered_classes
from dawa_core.models.checkpoints.crops import resized, with_crop
from dawa_core.models.checkpoints.layers import Normalize, ReverseChannels, StandardizeEach
from dawa_core.models.checkpoints.options import (
    PER_IMAGE,
    Overrides,
    check_layout,
    parse_classes,
    parse_normalization,
    parse_shape,
)
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

AROUND_ANY_MODEL = ("normalize", "size", "crop", "classes", "outputs", "channel_order")
"""The overrides that need no knowledge of a model's layers."""


@dataclass(frozen=True)
class Supplied:
    """A model with all that its source says of it. None stands for what it does not say."""

    name: str
    module: nn.Module
    """Takes images that are already in `channel_order` and through `normalization`."""
    class_names: Sequence[str] | None = None
    layout: Layout | None = None
    shape: InputShape | None = None
    normalization: nn.Module | None = None
    channel_order: str = "rgb"
    surrogate: nn.Module | None = None
    smooth: nn.Module | None = None
    reset: Callable[[], object] | None = None
    inner: Defense | None = None
    """A defense that it was built around, whose layout is still to be checked."""
    published: Published | None = None
    takes: Collection[str] = AROUND_ANY_MODEL
    """Any other override is refused."""


def with_overrides(model: Supplied, overrides: Overrides, device: torch.device) -> Defense:
    """Each override takes the place of the model's own setting, and changes no other."""
    overrides.refuse_others(model.name, model.takes)
    names, layout = classes_with(overrides, model.class_names, model.layout)
    if known := model.layout or layout:
        check_layout(model.name, known.width, names, layout)
    if layout is not None and names is None:
        names = numbered_classes(layout.num_classes)
    shape = _shape(model, overrides)
    if names is None or shape is None:
        flags = [flag for flag, known in (("--classes", names), ("--size", shape)) if known is None]
        raise DawaError(
            f"{model.name} needs {' and '.join(flags)}. Or have it return "
            "Defense(module, class_names=..., input_shape=...)."
        )
    given, normalization = overrides.variant(shape[0]), model.normalization
    if "normalize" in given:
        normalization = normalization_layer(given["normalize"], shape[0])
    if "crop" in given:
        shape = with_crop(shape, given["crop"])

    def prepared(part: nn.Module) -> nn.Module:
        part = for_raw_images(part, normalization, given.get("channel_order", model.channel_order))
        for weight in part.parameters():  # TorchScript refuses to have it done at once.
            weight.requires_grad_(False)
        return part.to(device).eval()

    defense = Defense(
        prepared(model.module),
        class_names=names,
        input_shape=shape,
        outputs=layout,
        surrogate=None if model.surrogate is None else prepared(model.surrogate),
        smooth=None if model.smooth is None else prepared(model.smooth),
        name=model.name,
        reset=model.reset,
        published=model.published,
    )
    if model.inner and overrides.layout is None:
        inner = model.inner.innermost
        defense.inner = Defense(
            prepared(inner.module),
            class_names=inner.class_names,
            input_shape=shape,
            outputs=inner.layout if inner.outputs_given else None,
            name=inner.name,
        )
    # Fails here, and not in the middle of a run, if size or classes do not fit.
    defense.logits(torch.full(shape, 0.5, device=device), RandomStream("first call"))
    return defense


def normalization_layer(normalize: str, channels: int) -> nn.Module | None:
    if normalize == PER_IMAGE:
        return StandardizeEach()
    mean, std = parse_normalization(normalize, channels)
    return None if (mean, std) == ((0,), (1,)) else Normalize(mean, std)


def for_raw_images(
    network: nn.Module, normalization: nn.Module | None, channel_order: str
) -> nn.Module:
    """The channels are reordered first, so a mean and deviation are in the model's own order."""
    layers: list[nn.Module] = [ReverseChannels()] if channel_order == "bgr" else []
    if normalization is not None:
        layers.append(normalization)
    return nn.Sequential(*layers, network) if layers else network


def classes_with(
    overrides: Overrides, own_names: Sequence[str] | None, own_layout: Layout | None
) -> tuple[Sequence[str] | None, Layout | None]:
    names = own_names if overrides.classes is None else parse_classes(overrides.classes)
    # Another number of classes brings the default layout, which nobody has confirmed.
    still_fits = own_layout is not None and len(names or ()) == own_layout.num_classes
    return names, overrides.layout or (own_layout if still_fits else None)


def _shape(model: Supplied, overrides: Overrides) -> InputShape | None:
    if overrides.size is None:
        return model.shape
    if model.shape is not None:
        overrides.variant(model.shape[0])  # Refuses another number of channels.
        return resized(model.shape, parse_shape(overrides.size, model.shape[0]))
    first = next((layer for layer in model.module.modules() if isinstance(layer, nn.Conv2d)), None)
    is_grey = first is not None and first.in_channels == 1
    return InputShape(parse_shape(overrides.size, 1 if is_grey else 3))
