"""The 5,000 of ImageNet's validation images on which RobustBench measures its entries."""

import re
from dataclasses import replace

from dawa_core.data.labelled import Listing
from dawa_core.support.errors import DawaError
from dawa_core.support.paths import ASSETS


def robustbench_numbers() -> list[int]:
    """The numbers in their file names, in RobustBench's order."""
    return [int(line) for line in (ASSETS / "robustbench-imagenet.txt").read_bytes().split()]


def robustbench_images(listing: Listing) -> Listing:
    rows = {
        int(match[1]): row
        for row, file in enumerate(listing.files or ())
        if (match := re.search(r"ILSVRC2012_val_([0-9]{8})", file, re.IGNORECASE))
    }
    numbers = robustbench_numbers()
    if missing := [number for number in numbers if number not in rows]:
        raise DawaError(
            f"{listing.name} lacks {len(missing):,} of RobustBench's 5,000 images, such as "
            f"ILSVRC2012_val_{missing[0]:08}.JPEG. Give ImageNet's validation set, with its own "
            "file names. For CIFAR, leave out @robustbench: its images are the whole test set."
        )
    theirs = listing.only([rows[number] for number in numbers])
    return replace(theirs, name=f"{listing.name}@robustbench")
