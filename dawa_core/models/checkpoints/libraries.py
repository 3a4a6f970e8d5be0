"""A bare state dict of a torchvision or timm architecture, built by that library."""

import importlib.util
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dawa_core.models.checkpoints.architecture import Architecture, Variant
from dawa_core.models.checkpoints.crops import MIDDLE, crop_text
from dawa_core.models.checkpoints.layers import MismatchError
from dawa_core.models.checkpoints.options import (
    Size,
    normalization_text,
    parse_normalization,
    parse_shape,
    size_text,
)
from dawa_core.models.checkpoints.weights import Weights, is_unused
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra
from dawa_core.support.hashes import seeded_generator
from dawa_core.support.random_streams import RandomStream

_NORMALIZATIONS = ("imagenet", "half", "none", "cifar100", "cifar10", "cifar10-narrow")
# Their published weights come with a layer that turns ImageNet's normalisation into 0.5/0.5.
_INCEPTIONS = ("googlenet", "inception_v3")
# RobustBench's XCiT for CIFAR, which timm lacks, is timm's with two strides taken out.
_XCIT, _SMALL_XCIT = "_p16_224", "_p4_32"


@dataclass(frozen=True)
class _Built:
    name: str
    network: nn.Module
    channels: int
    usual: Variant
    logits: Tensor
    """For one fixed image, to tell functions apart."""


def from_libraries(weights: Weights, names: Sequence[str], size: Size | None) -> Architecture:
    """Of the named architectures, those that the weights fit: one for each distinct function."""
    if importlib.util.find_spec("timm") is None:
        names = [name for name in names if not name.startswith("timm:")] or names
    distinct: dict[str, _Built] = {}
    mismatches = []
    for name in names:
        try:
            built = _build(name, weights, size)
        except MismatchError as error:
            mismatches.append(f"does not load as {name}: {error}")
        else:
            size = size or built.usual["size"]
            if not any(_is_same(built.logits, other.logits) for other in distinct.values()):
                distinct[name] = built
    if not distinct:
        raise MismatchError(mismatches[0])
    first = next(iter(distinct.values()))
    choices = {setting: (value,) for setting, value in first.usual.items()} | {
        "architecture": tuple(distinct),
        "normalize": tuple(dict.fromkeys([first.usual["normalize"], *_NORMALIZATIONS])),
    }
    stem = next((each for each in first.network.modules() if isinstance(each, nn.Conv2d)), None)
    return Architecture(
        first.name,
        first.channels,
        first.logits.shape[1],
        choices,
        lambda variant: distinct[variant["architecture"]].network,
        has_strided_stem=stem is not None and 1 < stem.stride[0] < stem.kernel_size[0],
    )


def version_for_small_images(name: str) -> str | None:
    """The architecture that has this one's keys and smaller strides, where one is known."""
    match = re.fullmatch(rf"(timm:xcit_\w+){_XCIT}", name)
    return match[1] + _SMALL_XCIT if match else None


def create(name: str, most_weights: float = math.inf, **options: Any) -> nn.Module:
    """The library's architecture, with weights that are yet to be filled in."""
    library, _, model = name.partition(":")
    with (
        warnings.catch_warnings(action="ignore"),
        RandomStream("build").active(),
        Unfilled(most_weights),
    ):
        if library == "timm":
            return _timm(model).create_model(model, **options)
        if model in _INCEPTIONS:
            options |= {"aux_logits": False, "init_weights": False}
        return _torchvision(model).get_model(model, **options)


def _build(name: str, weights: Weights, size: Size | None) -> _Built:
    original = name.replace(_SMALL_XCIT, _XCIT)
    is_adapted = version_for_small_images(original) == name
    original = original if is_adapted else name
    describe = _describe_timm if name.startswith("timm:") else _describe_torchvision
    usual, options = describe(original.partition(":")[2], weights, size)
    if is_adapted:
        usual |= {"size": "32", "crop": MIDDLE, "normalize": "cifar10"}
    shape = parse_shape(size or usual["size"], options.get("in_chans", 3))
    device = next(iter(weights.values())).device
    try:
        with torch.device("cpu"):
            network = create(original, 2 * sum(map(torch.numel, weights.values())), **options)
        if is_adapted:
            for layer in [each for each in network.modules() if isinstance(each, nn.Conv2d)][:2]:
                layer.stride = (1, 1)
        _fill(network, weights)
        network.to(device).eval().requires_grad_(False)
        image = torch.rand(1, *shape, generator=seeded_generator("image"), device="cpu")
        return _Built(name, network, shape[0], usual, network(image.to(device)))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise MismatchError(f"it cannot run on images of --size {size_text(shape)}") from error


def _fill(network: nn.Module, weights: Weights) -> None:
    own = {key: tensor for key, tensor in network.state_dict().items() if not is_unused(key)}
    if extra := weights.keys() - own.keys():
        raise MismatchError(f"it also holds {min(extra)[:60]!r}")
    for key, tensor in own.items():
        if key not in weights:
            raise MismatchError(f"{key} is missing")
        if weights[key].shape != tensor.shape:
            hint = ". If it was trained at another size, give --size" if "pos" in key else ""
            raise MismatchError(f"{key} has shape {tuple(weights[key].shape)}{hint}")
    # On top of its own state dict, which carries the versions of its layers.
    state = network.state_dict()
    state.update({key: weights[key].to(tensor.dtype) for key, tensor in own.items()})
    network.load_state_dict(state, assign=True)


def _describe_timm(model: str, weights: Weights, size: Size | None) -> tuple[Variant, Any]:
    """The settings of its published weights, and the options that build it for these."""
    config = _timm(model).models.get_pretrained_cfg(model)
    first, head = (
        f"{each if isinstance(each, str) else (each or [''])[0]}.weight"
        for each in (config.first_conv, config.classifier)
    )
    channels = weights[first].shape[1] if first in weights and weights[first].ndim == 4 else 3
    # Some stems fold pixels into channels, so only a few of them are the image's own.
    options = {"num_classes": _outputs(weights, head), "in_chans": channels if channels < 5 else 3}
    if size and config.fixed_input_size:
        _, height, width = parse_shape(size, 3)
        options["img_size"] = height if height == width else (height, width)  # type: ignore[assignment]
    numbers = ",".join(map(str, config.mean)) + "/" + ",".join(map(str, config.std))
    usual = {
        "size": size_text(config.input_size),
        "crop": crop_text(
            min(config.crop_pct, 1), config.interpolation, config.crop_mode == "squash"
        ),
        "normalize": normalization_text(*parse_normalization(numbers, 3)),
    }
    return usual, options


def _describe_torchvision(model: str, weights: Weights, _: Size | None) -> tuple[Variant, Any]:
    transform = next(iter(_torchvision(model).get_model_weights(model))).transforms()
    side, resized = transform.crop_size[0], transform.resize_size[0]
    with torch.device("cpu"):
        keys = [key for key in create(f"torchvision:{model}").state_dict() if "weight" in key]
    usual = {
        "size": str(side),
        "crop": crop_text(side / resized, transform.interpolation.value),
        "normalize": "half" if model in _INCEPTIONS else "imagenet",
    }
    return usual, {"num_classes": _outputs(weights, keys[-1])}


def _outputs(weights: Weights, head: str) -> int:
    if head not in weights or not weights[head].ndim:
        raise MismatchError(f"its classifier, {head}, is missing")
    return len(weights[head])


def _timm(model: str) -> Any:
    timm = import_extra("timm", "timm")
    # By the list, since timm would fetch a name such as hf-hub:ID.
    if model not in timm.list_models():
        raise DawaError(f"timm {timm.__version__} has no {model!r}. Check the name, or upgrade it.")
    return timm


def _torchvision(model: str) -> Any:
    from torchvision import models  # Slow to import, and needed only here.

    if model not in models.list_models(models):
        raise DawaError(f"torchvision has no classifier {model!r}. Check the name.")
    return models


def _is_same(logits: Tensor, other: Tensor) -> bool:
    """Within the rounding of two ways to compute one function."""
    return bool((logits - other).abs().max() <= 1e-5 * logits.abs().max())


class Unfilled(TorchFunctionMode):
    """Leaves initial weights at 0, since drawing them takes most of the time to build."""

    def __init__(self, most_weights: float = math.inf) -> None:
        super().__init__()
        self._room = most_weights

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_", "erfinv_")):
            # Zeros, since a truncated normal is drawn again until it is within its bounds.
            return (arguments[0] if arguments else options["tensor"]).detach().zero_()
        made = function(*arguments, **options or {})
        if function is torch.empty and not made.is_meta:
            self._room -= made.numel()
            if self._room < 0:  # Before any of that memory is touched.
                raise MismatchError("it has far more weights than the file")
        return made
