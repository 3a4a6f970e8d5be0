"""ImageNet's classes, whose folders are named by WordNet ids such as n01440764."""

import importlib.util
from functools import cache

from dawa_core.support.extras import import_extra
from dawa_core.support.paths import ASSETS

WORDNET_ID = r"n[0-9]{8}"
_LEAST_OF_A_LONG_LIST = 10_000


@cache
def imagenet_indices() -> dict[str, int]:
    ids = (ASSETS / "imagenet-ids.txt").read_text(encoding="utf-8").split()
    return {wordnet_id: index for index, wordnet_id in enumerate(ids)}


def imagenet_names() -> list[str]:
    from torchvision.models import ResNet18_Weights  # Slow to import, and needed only here.

    return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


def imagenet_classes(count: int) -> dict[str, str]:
    """The names by id of the list with this many: the 1,000, or timm's of 12,000 and more."""
    if count == len(imagenet_indices()):
        return dict(zip(imagenet_indices(), imagenet_names(), strict=True))
    if count < _LEAST_OF_A_LONG_LIST or importlib.util.find_spec("timm") is None:
        return {}
    data = import_extra("timm", "timm").data
    subset = data.infer_imagenet_subset({"num_classes": count})
    return data.ImageNetInfo(subset).label_descriptions(as_dict=True) if subset else {}
