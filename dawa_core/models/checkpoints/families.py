"""The ResNet families: known by their key names, and as deep and wide as their tensors."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn
from torch.nn import functional

from dawa_core.models.checkpoints.architecture import Architecture, Choices, Variant
from dawa_core.models.checkpoints.catalogue import libraries_with
from dawa_core.models.checkpoints.layers import (
    DOWNSAMPLINGS,
    HEADS,
    PADDED_SHORTCUTS,
    SHORTCUTS,
    BlurAndHalve,
    MismatchError,
    PaddedShortcut,
    Parts,
    PostActivationBlock,
    PreActivationBlock,
)
from dawa_core.models.checkpoints.weights import Weights

_Layers = Callable[[Parts, Variant], list[nn.Module]]
_Family = tuple[str, _Layers, Choices]

_RAW_FIRST = ("none", "cifar100", "cifar10", "cifar10-narrow", "half", "imagenet")
_CIFAR_FIRST = ("cifar100", "cifar10", "none", "cifar10-narrow", "half", "imagenet")
_NARROW_FIRST = ("none", "cifar100", "cifar10-narrow", "cifar10", "half", "imagenet")
_IMAGENET_FIRST = ("imagenet", *_NARROW_FIRST[:-1])
_USUAL: Choices = {
    "size": ("32",),
    "activation": ("relu", "swish", "gelu"),
    "stem": ("plain",),
    "head": ("linear",),
}


def find_family(weights: Weights) -> _Family | None:
    """Its name, its layers, and the values that occur in it where they are not the usual ones."""
    has = Parts(weights, "relu").has
    deepmind: Choices = {"normalize": _CIFAR_FIRST, "activation": ("swish", "relu", "gelu")}
    # DUCAT's Tiny ImageNet models halve the image in their first convolution.
    either_stride: Choices = {"stem": ("plain", "strided")}
    if has("layer.0.block.0.conv_0"):
        return "DeepMind WideResNet", _deepmind_wide, deepmind
    if has("layer_0.0.conv_2d_1"):
        return "DeepMind PreActResNet", _deepmind_pre_activation, deepmind
    if has("block1.layer.0.conv1"):
        return "TRADES WideResNet", _trades_wide, {"normalize": _RAW_FIRST, **either_stride}
    if has("stem_conv") and has("blocks.0.layer.0.conv1"):
        return "robust WideResNet", _robust_wide, {"normalize": _RAW_FIRST}
    if not has("layer1.0.conv1") or not (has("conv1") or has("conv1.0")):
        return None
    if any(".downsample." in key for key in weights):
        return _torchvision_family(weights)
    if not has("bn1") or (has("layer2.0.shortcut.0") and not has("layer2.0.shortcut.1")):
        shortcuts = SHORTCUTS if has("bn1") else SHORTCUTS[:2]
        choices: Choices = {"normalize": _CIFAR_FIRST, "shortcut": shortcuts}
        return "pre-activation ResNet", _pre_activation, choices
    if has("layer2.0.conv1") and not has("layer2.0.shortcut.0"):
        choices = {"normalize": _IMAGENET_FIRST, "shortcut": PADDED_SHORTCUTS}
        return "original CIFAR ResNet", _resnet, choices
    return "CIFAR ResNet", _resnet, {"normalize": _NARROW_FIRST, **either_stride}


def from_family(weights: Weights, family: _Family) -> Architecture:
    """After one trial run. Raises MismatchError unless every tensor finds its place."""
    name, layers, choices = family
    choices = _USUAL | choices | _heads(weights)
    build = partial(_assemble, layers, weights)
    try:
        network = build({setting: values[0] for setting, values in choices.items()})
        first = next(layer for layer in network if isinstance(layer, nn.Conv2d))
        logits = network(first.weight.new_zeros(1, first.in_channels, 16, 16))
    except (MismatchError, RuntimeError, ValueError) as error:
        is_named = isinstance(error, MismatchError)
        cause = error if is_named else "the shapes of its layers do not fit together"
        raise MismatchError(f"has the keys of the {name} family, but {cause}") from None
    blocks = [b for b in network if isinstance(b, PostActivationBlock | PreActivationBlock)]
    convolutions = [layer for layer in blocks[0].body if isinstance(layer, nn.Conv2d)]
    if "Wide" in name:
        size = f"-{2 * len(blocks) + 4}-{convolutions[0].out_channels / 16:g}"
    else:
        kind = "basic" if len(convolutions) == 2 else "bottleneck"
        size = f"-{len(convolutions) * len(blocks) + 2} ({len(blocks)} {kind} blocks)"
    return Architecture(name + size, first.in_channels, logits.shape[1], choices, build)


def _torchvision_family(weights: Weights) -> _Family:
    choices: Choices = {"activation": ("relu",), "downsampling": ("strided",)}
    if "conv1.0.weight" not in weights and weights["conv1.weight"].shape[-1:] <= (3,):
        choices |= {"normalize": _NARROW_FIRST, "stem": ("plain", "pooled", "strided+pooled")}
        return "torchvision-style ResNet", _resnet, choices
    if any("resnetaa" in name or "resnetblur" in name for name in libraries_with(weights)):
        choices["downsampling"] = DOWNSAMPLINGS
    choices |= {"normalize": _IMAGENET_FIRST, "stem": ("strided+pooled",), "size": ("224",)}
    return "ImageNet ResNet", _resnet, choices | {"crop": ("0.875",)}


def _heads(weights: Weights) -> Choices:
    """A head with no bias may be a normalized one, whose rows are often saved at unit length."""
    name = Parts(weights, "relu").head_name
    weight = weights.get(f"{name}.weight")
    if weight is None or weight.ndim != 2 or f"{name}.bias" in weights:
        return {}
    is_unit = weight.allclose(functional.normalize(weight, dim=1), rtol=0.05)
    return {"head": HEADS[::-1] if is_unit else HEADS}


def _assemble(layers: _Layers, weights: Weights, variant: Variant) -> nn.Sequential:
    parts = Parts(weights, variant["activation"])
    network = nn.Sequential(*layers(parts, variant), *parts.head(variant["head"])).eval()
    if parts.unused:
        raise MismatchError(f"it also holds {min(parts.unused)[:60]!r}")
    return network


def _blocks(parts: Parts, stages: str, layer: str, start: int) -> Iterator[tuple[str, int]]:
    """Each block's name and stride. Every stage but the first begins by halving the image."""
    for stage_number, stage in enumerate(parts.numbered(stages, f"0.{layer}", start)):
        for number, block in enumerate(parts.numbered(stage + ".{}", layer)):
            yield block, 2 if stage_number and not number else 1


def _stem(parts: Parts, variant: Variant, first: str, norm: str | None = None) -> list[nn.Module]:
    stride = 2 if "strided" in variant["stem"] else 1
    if parts.has(f"{first}.0"):  # timm's deep stem
        layers = parts.convolution(f"{first}.0", stride)
        for index in (1, 4):
            layers += parts.activated_norm(f"{first}.{index}")
            layers += parts.convolution(f"{first}.{index + 2}")
    else:
        layers = parts.convolution(first, stride)
    if norm:
        layers += parts.activated_norm(norm)
    if "pooled" not in variant["stem"]:
        return layers
    halve = _smooth_halving(variant)
    if not halve:
        return [*layers, nn.MaxPool2d(3, 2, 1)]
    if isinstance(halve[0], BlurAndHalve):
        return [*layers, nn.MaxPool2d(3, 1, 1), *halve]
    return layers + halve


def _smooth_halving(variant: Variant) -> list[nn.Module]:
    """The layer that halves the image in place of a stride, if there is one."""
    kind = variant.get("downsampling", "strided")
    return [] if kind == "strided" else [BlurAndHalve() if kind == "blurred" else nn.AvgPool2d(2)]


def _convolutions(parts: Parts, block: str, stride: int) -> list[list[nn.Module]]:
    """A basic block's two, or a bottleneck's three. The first 3 x 3 one takes the stride."""
    if not parts.has(f"{block}.conv3"):
        return [parts.convolution(f"{block}.conv1", stride), parts.convolution(f"{block}.conv2")]
    first = parts.convolution(f"{block}.conv1")
    narrow = len(parts.weights[f"{block}.conv1.weight"])
    second = parts.convolution(f"{block}.conv2", stride, inputs=narrow)
    return [first, second, parts.convolution(f"{block}.conv3")]


def _projection(parts: Parts, name: str, stride: int, pad_after: bool = False) -> list[nn.Module]:
    return parts.convolution(name, stride, pad_after=pad_after) if parts.has(name) else []


def _resnet(parts: Parts, variant: Variant) -> list[nn.Module]:
    layers = _stem(parts, variant, "conv1", "bn1")
    for block, stride in _blocks(parts, "layer{}", "conv1", start=1):
        body: list[nn.Module] = []
        halve = _smooth_halving(variant) if stride == 2 else []
        convolutions = _convolutions(parts, block, 1 if halve else stride)
        for number, convolution in enumerate(convolutions, start=1):
            body += [*convolution, *parts.activated_norm(f"{block}.bn{number}")]
            body += halve if number == len(convolutions) - 1 else []
        name = f"{block}.shortcut" if parts.has(f"{block}.shortcut.0") else f"{block}.downsample"
        shortcut: list[nn.Module] = []
        if parts.has(f"{name}.0"):
            shortcut = [*parts.convolution(f"{name}.0", stride), parts.norm(f"{name}.1")]
        elif parts.has(f"{name}.1"):  # timm's ResNet-D averages where the others stride.
            pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
            shortcut = [pool, *parts.convolution(f"{name}.1"), parts.norm(f"{name}.2")]
        elif stride == 2 and variant.get("shortcut") in PADDED_SHORTCUTS:
            width = len(parts.weights[f"{block}.bn{len(convolutions)}.weight"])
            shortcut = [PaddedShortcut(stride, width, variant["shortcut"])]
        layers.append(PostActivationBlock(body[:-1], shortcut, body[-1]))
    return layers


def _pre_activation_block(
    parts: Parts, block: str, stride: int, projection: str, variant: str
) -> nn.Module:
    layers: list[nn.Module] = []
    for number, convolution in enumerate(_convolutions(parts, block, stride), start=1):
        layers += [*parts.activated_norm(f"{block}.bn{number}"), *convolution]
    shortcut = _projection(parts, f"{block}.{projection}", stride)
    return PreActivationBlock(layers[:2], layers[2:], shortcut, variant)


def _pre_activation(parts: Parts, variant: Variant) -> list[nn.Module]:
    # Some versions have a norm after the first convolution, and some have one before the head.
    norm_first = parts.has("bn1") and (
        parts.norm("bn1").num_features == parts.norm("layer1.0.bn1").num_features
    )
    layers = _stem(parts, variant, "conv1", "bn1" if norm_first else None)
    for block, stride in _blocks(parts, "layer{}", "conv1", start=1):
        layers.append(
            _pre_activation_block(parts, block, stride, "shortcut.0", variant["shortcut"])
        )
    last = "bn" if norm_first or parts.has("bn") else "bn1"
    return [*layers, *parts.activated_norm(last)] if parts.has(last) else layers


def _trades_wide(parts: Parts, variant: Variant) -> list[nn.Module]:
    layers = _stem(parts, variant, "conv1")
    for block, stride in _blocks(parts, "block{}.layer", "conv1", start=1):
        layers.append(_pre_activation_block(parts, block, stride, "convShortcut", "activated"))
    return [*layers, *parts.activated_norm("bn1")]


def _robust_wide(parts: Parts, variant: Variant) -> list[nn.Module]:
    layers = _stem(parts, variant, "stem_conv")
    projection, last = ("convShortcut", "bn1") if parts.has("bn1") else ("shortcut.0", "norm1")
    for block, stride in _blocks(parts, "blocks.{}.layer", "conv1", start=0):
        layers.append(_pre_activation_block(parts, block, stride, projection, "activated"))
    return [*layers, *parts.activated_norm(last)]


def _deepmind_block(
    parts: Parts, block: str, stride: int, convolutions: tuple[str, str], variant: str
) -> nn.Module:
    body = [
        *parts.convolution(f"{block}.{convolutions[0]}", stride, pad_after=True),
        *parts.activated_norm(f"{block}.batchnorm_1"),
        *parts.convolution(f"{block}.{convolutions[1]}"),
    ]
    shortcut = _projection(parts, f"{block}.shortcut", stride, pad_after=True)
    return PreActivationBlock(parts.activated_norm(f"{block}.batchnorm_0"), body, shortcut, variant)


def _deepmind_wide(parts: Parts, variant: Variant) -> list[nn.Module]:
    layers = _stem(parts, variant, "init_conv")
    for block, stride in _blocks(parts, "layer.{}.block", "conv_0", start=0):
        layers.append(_deepmind_block(parts, block, stride, ("conv_0", "conv_1"), "activated"))
    return [*layers, *parts.activated_norm("batchnorm")]


def _deepmind_pre_activation(parts: Parts, variant: Variant) -> list[nn.Module]:
    layers = _stem(parts, variant, "conv_2d")
    for block, stride in _blocks(parts, "layer_{}", "conv_2d_1", start=0):
        layers.append(_deepmind_block(parts, block, stride, ("conv_2d_1", "conv_2d_2"), "raw"))
    return [*layers, *parts.activated_norm("batchnorm")]
