"""The zoo's networks that are torchvision's or timm's, some of them with a change."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from dawa_core.models.checkpoints.layers import MismatchError
from dawa_core.models.checkpoints.libraries import create
from dawa_core.models.checkpoints.weights import Weights, is_unused
from dawa_core.support.extras import import_extra


def unchanged(weights: Weights, name: str) -> nn.Module:
    return _filled(create(name), weights)


def swin(weights: Weights, size: str, **options: Any) -> nn.Module:
    network = create(f"timm:swin_{size}_patch4_window7_224", **options)
    # The files have the keys of Swin's first code, which timm has renamed since.
    renamed = import_extra("timm.models.swin_transformer", "timm").checkpoint_filter_fn
    try:
        return _filled(network, renamed(weights, network))
    except AttributeError as error:
        raise MismatchError("it has other blocks") from error


def mimir_swin(weights: Weights, size: str, window: int) -> nn.Module:
    return swin(weights, size, window_size=window, norm_layer=partial(nn.LayerNorm, eps=1e-6))


def xcit(weights: Weights, size: str, for_cifar: bool = False) -> nn.Module:
    """Twelve blocks at any width. For CIFAR, a patch is 4 pixels wide and not 16."""
    if "head.weight" not in weights:
        raise MismatchError("head.weight is missing")
    classes = len(weights["head.weight"])
    network = create(f"timm:xcit_{size}_24_p16_224", depth=12, num_classes=classes)
    if for_cifar:
        for layer in [each for each in network.modules() if isinstance(each, nn.Conv2d)][:2]:
            layer.stride = (1, 1)
    renamed = import_extra("timm.models.xcit", "timm").checkpoint_filter_fn
    return _filled(network, renamed(weights, network))


def convnext_with_stem(weights: Weights, size: str, widths: Sequence[int]) -> nn.Module:
    """Singh et al. (2023) put convolutions in the place of the patches."""
    network = create(f"timm:convnext_{size}")
    network.stem = _named_stem(_stem(widths, halvings=2))
    return _filled(network, weights)


def vit_with_stem(weights: Weights, name: str, width: int) -> nn.Module:
    network = create(name)
    layers = [*_stem((48, 96, 192, 384), halvings=4), nn.Conv2d(384, width, 1)]
    network.set_submodule("patch_embed.proj", _named_stem(layers))
    return _filled(network, weights)


def _stem(widths: Sequence[int], halvings: int) -> list[nn.Module]:
    norm, inputs = import_extra("timm.layers", "timm").LayerNorm2d, [3, *widths]
    layers: list[nn.Module] = []
    for place, width in enumerate(widths):
        convolution = nn.Conv2d(inputs[place], width, 3, 2 if place < halvings else 1, padding=1)
        layers += [convolution, norm(width, eps=1e-6), nn.GELU()]
    return layers


def _named_stem(layers: list[nn.Module]) -> nn.Module:
    return nn.Sequential(OrderedDict(stem=nn.Sequential(*layers)))


def _filled(network: nn.Module, weights: Weights) -> nn.Module:
    """Every tensor of the network must be there. As in RobustBench, others may be too."""
    own = {key: tensor for key, tensor in network.state_dict().items() if not is_unused(key)}
    for key, tensor in own.items():
        if key not in weights or weights[key].shape != tensor.shape:
            raise MismatchError(f"it has no {key} of shape {tuple(tensor.shape)}")
    network.load_state_dict({key: weights[key] for key in own}, strict=False, assign=True)
    return network
