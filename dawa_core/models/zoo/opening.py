"""The model of `robustbench:NAME`. The table says everything, so nothing is guessed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape, Preprocessing
from dawa_core.data.gallery import GALLERY_SHAPE, load_gallery
from dawa_core.data.imagenet import imagenet_names
from dawa_core.models.checkpoints.layers import MismatchError, Normalize, StandardizeEach
from dawa_core.models.checkpoints.options import Overrides
from dawa_core.models.checkpoints.weights import Weights, checked_weights, is_unused
from dawa_core.models.supplied import Supplied
from dawa_core.models.zoo import from_libraries, resnets
from dawa_core.models.zoo.entries import Entry, find_entry
from dawa_core.models.zoo.files import read_entry_file
from dawa_core.support.devices import CPU, cpu_by_default
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra
from dawa_core.support.random_streams import RandomStream

Build = Callable[[Weights], nn.Module]

_PREACT = partial(resnets.of_family, family="pre-activation ResNet")
_ROBUST_WIDE = partial(
    resnets.of_family, family="robust WideResNet", keys=r"(stem_conv|blocks|bn1|norm1|fc)\."
)
_WITHOUT_TIMM: dict[str, Build] = {
    "wide-resnet": resnets.wide_resnet,
    "wide-resnet-normalized": partial(resnets.wide_resnet, head="normalized"),
    "wide-resnet-pssilu": resnets.pssilu_wide_resnet,
    "deepmind-wide-resnet": resnets.deepmind_wide_resnet,
    "deepmind-preact-resnet": partial(
        resnets.of_family,
        family="DeepMind PreActResNet",
        keys=r"(conv_2d|layer_\d|batchnorm|logits)\.",
        activation="swish",
    ),
    "cifar-resnet": partial(
        resnets.of_family, family="CIFAR ResNet", keys=r"(conv1|bn1|layer\d|linear)\."
    ),
    "preact-resnet-raw": partial(_PREACT, keys=r"(conv1|layer\d|linear)\.", shortcut="raw"),
    "preact-resnet-activated": partial(_PREACT, keys=r"(conv1|layer\d|bn|linear)\."),
    "robust-wide-resnet": _ROBUST_WIDE,
    "robust-wide-resnet-swish": partial(_ROBUST_WIDE, activation="swish"),
    "ra-wide-resnet": resnets.ra_wide_resnet,
    "ra-resnet": resnets.ra_resnet,
    "resnet-18": partial(from_libraries.unchanged, name="torchvision:resnet18"),
    "resnet-50": partial(from_libraries.unchanged, name="torchvision:resnet50"),
    "wide-resnet-50-2": partial(from_libraries.unchanged, name="torchvision:wide_resnet50_2"),
}
_CONVSTEM, _VIT_CONVSTEM = from_libraries.convnext_with_stem, from_libraries.vit_with_stem
NETWORKS: dict[str, Build] = {
    **_WITHOUT_TIMM,
    "convnext-b": partial(from_libraries.unchanged, name="timm:convnext_base"),
    "convnext-l": partial(from_libraries.unchanged, name="timm:convnext_large"),
    "vit-b": partial(from_libraries.unchanged, name="timm:vit_base_patch16_224"),
    "swin-b": partial(from_libraries.swin, size="base"),
    "swin-l": partial(from_libraries.swin, size="large"),
    "mimir-swin-b": partial(from_libraries.mimir_swin, size="base", window=7),
    "mimir-swin-l": partial(from_libraries.mimir_swin, size="large", window=14),
    "convnext-t-convstem": partial(_CONVSTEM, size="tiny", widths=(48, 96)),
    "convnext-s-convstem": partial(_CONVSTEM, size="small", widths=(48, 96)),
    "convnext-b-convstem": partial(_CONVSTEM, size="base", widths=(64, 96, 128)),
    "convnext-l-convstem": partial(_CONVSTEM, size="large", widths=(96, 144, 192)),
    "vit-s-convstem": partial(_VIT_CONVSTEM, name="timm:deit_small_patch16_224", width=384),
    "vit-b-convstem": partial(_VIT_CONVSTEM, name="timm:vit_base_patch16_224", width=768),
    "xcit-s12": partial(from_libraries.xcit, size="small"),
    "xcit-m12": partial(from_libraries.xcit, size="medium"),
    "xcit-l12": partial(from_libraries.xcit, size="large"),
    "xcit-s12-for-cifar": partial(from_libraries.xcit, size="small", for_cifar=True),
    "xcit-m12-for-cifar": partial(from_libraries.xcit, size="medium", for_cifar=True),
    "xcit-l12-for-cifar": partial(from_libraries.xcit, size="large", for_cifar=True),
}
INPUT_SHAPES = {
    "": InputShape(GALLERY_SHAPE),
    "bilinear-256-224": InputShape((3, 224, 224), Preprocessing(256, "bilinear")),
    "bicubic-256-224": InputShape((3, 224, 224), Preprocessing(256, "bicubic")),
    "bicubic-224-224": InputShape((3, 224, 224), Preprocessing(224, "bicubic")),
    "squash-224": InputShape((3, 224, 224), Preprocessing((224, 224), "bilinear")),
    "crop-288": InputShape((3, 288, 288), Preprocessing(None)),
}
# RobustBench's code reads these from the file, where it has them.
_STORED_NORMALIZATIONS = (("mu", "sigma"), ("normalization.mean", "normalization.std"))


def from_entry(text: str, overrides: Overrides) -> Supplied:
    """Whatever can refuse it does so before its file is downloaded."""
    entry = find_entry(text)
    overrides.refuse_others(entry.source, ())
    if not entry.network:
        raise DawaError(
            f"{entry.source} cannot be built here, since its architecture is "
            f"{entry.architecture}. Load it with RobustBench in a function, and give "
            "package.module:function."
        )
    if entry.network not in _WITHOUT_TIMM:
        import_extra("timm", "timm")
    names = imagenet_names() if entry.data == "imagenet" else load_gallery(entry.data).class_names
    weights = checked_weights(_tensors(entry, read_entry_file(entry)), entry.source, CPU)
    return Supplied(
        name=entry.source,
        module=_network(entry, weights),
        class_names=names,
        layout=Layout.of(range(len(names))),
        shape=INPUT_SHAPES[entry.crop],
        normalization=_normalization(entry, weights),
        published=entry.published,
        takes=(),
    )


def _network(entry: Entry, weights: Weights) -> nn.Module:
    try:
        # A stream of its own, since building a module draws its initial weights.
        with RandomStream("build").active(), cpu_by_default():
            return NETWORKS[entry.network](weights)
    except MismatchError as error:
        raise DawaError(
            f"The file of {entry.source} is not a {entry.architecture}: {error}. "
            "Delete it, so that it is downloaded again."
        ) from None


def _tensors(entry: Entry, contents: Any) -> Weights:
    for key in (entry.key, "state_dict", "model"):
        if isinstance(contents, Mapping) and isinstance(contents.get(key), Mapping):
            contents = contents[key]
    return {
        str(key).removeprefix("module.").removeprefix("model."): tensor
        for key, tensor in (contents.items() if isinstance(contents, Mapping) else ())
        if isinstance(tensor, Tensor) and not is_unused(str(key))
    }


def _normalization(entry: Entry, weights: Weights) -> nn.Module | None:
    if not entry.mean:
        return None
    if entry.mean == "image":
        return StandardizeEach()
    for mean, std in _STORED_NORMALIZATIONS:
        if mean in weights and std in weights:
            return Normalize(weights[mean].flatten().tolist(), weights[std].flatten().tolist())
    return Normalize([*map(float, entry.mean.split())], [*map(float, entry.std.split())])
