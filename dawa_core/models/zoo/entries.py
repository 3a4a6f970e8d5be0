"""The table of RobustBench's L∞ and L2 entries, as of its release 1.1.1."""

import csv
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from dawa_core.core.published import Published
from dawa_core.data.labels import nearest_names
from dawa_core.support.errors import DawaError
from dawa_core.support.paths import ASSETS

PREFIX = "robustbench:"

_IMAGES = {
    "cifar10": "the 10,000 test images of CIFAR-10",
    "cifar100": "the 10,000 test images of CIFAR-100",
    "imagenet": "its 5,000 validation images of ImageNet (--data FOLDER@robustbench)",
}


@dataclass(frozen=True)
class Entry:
    """A row of assets/robustbench.csv."""

    data: str
    norm: str
    name: str
    eps: str
    clean: str
    robust: str
    """In %, the lowest that the leaderboard knows: AutoAttack's, unless another attack beat it."""
    architecture: str
    """As the leaderboard words it."""
    network: str
    """A key of NETWORKS. Empty if it cannot be built."""
    mean: str
    std: str
    """Three numbers each; or "image" for each image's own; or empty for raw input."""
    crop: str
    """How a photo is brought to its size. Empty for CIFAR."""
    file: str
    """An id on Google Drive, or a URL."""
    key: str
    """Where the file has several sets of weights, the one to take."""

    @property
    def source(self) -> str:
        return f"{PREFIX}{self.data}/{self.norm}/{self.name}"

    @property
    def published(self) -> Published:
        return Published(
            source="RobustBench",
            norm=self.norm,
            eps=float(Fraction(self.eps)),
            clean_accuracy=float(Fraction(self.clean) / 100),
            robust_accuracy=float(Fraction(self.robust) / 100),
            images=_IMAGES[self.data],
        )


@cache
def entries() -> tuple[Entry, ...]:
    with (ASSETS / "robustbench.csv").open(encoding="utf-8", newline="") as file:
        return tuple(Entry(**row) for row in csv.DictReader(file))


def names_entry(text: str) -> bool:
    return text.lower().startswith(PREFIX)


def find_entry(text: str) -> Entry:
    """From `robustbench:NAME`, where a data set and a norm may stand before the name.

    Where the name is in several lists, CIFAR-10 and then L∞ are meant, as in RobustBench.
    """
    *lists, name = (part.strip() for part in text[len(PREFIX) :].split("/"))
    named = [entry for entry in entries() if entry.name.lower() == name.lower()]
    if not named:
        nearest = nearest_names(name, sorted({entry.name for entry in entries()}))
        raise DawaError(f"RobustBench has no L∞ or L2 entry {name!r}. The nearest are: {nearest}.")
    wanted = {part.lower().replace("-", "") for part in lists}
    found = [entry for entry in named if wanted <= {entry.data, entry.norm.lower()}]
    found = [entry for entry in found if entry.data == "cifar10"] or found
    found = [entry for entry in found if entry.norm == "Linf"] or found
    if len(found) != 1:
        options = " or ".join(entry.source for entry in named)
        raise DawaError(f"{text} is not one entry of RobustBench. Give {options}.")
    return found[0]
