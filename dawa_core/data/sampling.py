"""Which images `--limit` takes."""

import math

import torch
from torch import Tensor

from dawa_core.support.errors import DawaError

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# Shuffling leaves a class out where this many of it are due about once in 500 million tries.
_OVERDUE = 20


def choose(labels: Tensor, limit: int | None) -> Tensor:
    """The first images of a shuffled set; of any other, the first of each class in turn.

    Of a set that repeats its pictures in several versions, some of every version.
    """
    if limit is not None and limit < 1:
        raise DawaError(f"The limit must be 1 or more, not {limit}.")
    rows = torch.arange(len(labels), device="cpu")
    if limit is None or limit >= len(labels):
        return rows
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    if period := _period(classes, counts):
        pictures = choose(labels[:period], limit)
        return _across_versions(pictures, period, len(labels) // period, limit)
    return (rows if _is_shuffled(classes, counts, limit) else _in_turn(classes, counts))[:limit]


def _period(classes: Tensor, counts: Tensor) -> int | None:
    """The number of pictures, if the labels show the same ones in several versions in a row.

    CIFAR-10-C is the test set five times over, from the mildest corruption to the worst.
    """
    most = math.gcd(*counts.tolist())
    for versions in range(most, 1, -1):
        if most % versions == 0 and (blocks := classes.view(versions, -1)).eq(blocks[0]).all():
            # Classes that only take turns are not that.
            return blocks.shape[1] if blocks.shape[1] > len(counts) else None
    return None


def _across_versions(pictures: Tensor, period: int, versions: int, limit: int) -> Tensor:
    """Each picture once before any comes again, and every version about equally often."""
    taken = torch.arange(limit, device="cpu")
    rounds, places = taken // period, taken % period
    spread = (places.double() * _GOLDEN_RATIO % 1 * versions).long()
    return (spread + rounds) % versions * period + pictures[places]


def _is_shuffled(classes: Tensor, counts: Tensor, limit: int) -> bool:
    """Whether the class changes often, and none is missing from the first images."""
    shares = counts / len(classes)
    runs, runs_by_chance = len(classes.unique_consecutive()), (counts * (1 - shares)).sum()
    missing = classes[:limit].bincount(minlength=len(counts)) == 0
    is_overdue = (missing & (shares * limit >= _OVERDUE)).any()
    return runs > max(len(counts), float(runs_by_chance) / 2) and not is_overdue


def _in_turn(classes: Tensor, counts: Tensor) -> Tensor:
    """An order whose every beginning has the classes in the whole set's proportions."""
    # Ties go to classes spread over the list: ImageNet's first hundred are nearly all animals.
    rows = (classes.double() * _GOLDEN_RATIO % 1).argsort(stable=True)
    sizes = counts[classes[rows].unique_consecutive()].tolist()
    progress = torch.cat([torch.arange(size, device="cpu").double() / size for size in sizes])
    return rows[progress.argsort(stable=True)]
