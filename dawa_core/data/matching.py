"""Which of a defense's classes each class of a data set is."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dawa_core.data.imagenet import WORDNET_ID
from dawa_core.data.labelled import Listing
from dawa_core.data.labels import (
    MAX_CLASSES,
    classes_named,
    find_label,
    is_index,
    is_numbered,
    numbered_classes,
    string_ordered_classes,
)
from dawa_core.support.errors import DawaError

SHIFT_REMEDIES = {
    -1: "take 1 from each label, or end the data set's name in @minus1",
    1: "add 1 to each label, or end the data set's name in @plus1",
}


def shifted(listing: Listing, by: int) -> Listing:
    """The set with this added to each label."""
    numbers = listing.labels if listing.has_indices else label_numbers(listing)
    if numbers is None:
        raise DawaError(f"{listing.name} has names for labels, so nothing can be added to them.")
    if numbers.min() + by < 0:
        raise DawaError(f"{listing.name} has the label 0, so its labels do not count from 1.")
    names, needed = listing.class_names, int(numbers.max()) + by + 1
    if not listing.has_indices or is_numbered(names) or len(names) < needed:
        names = numbered_classes(needed)
    return replace(listing, labels=numbers + by, class_names=names, has_indices=True)


def label_numbers(listing: Listing) -> Tensor | None:
    """Each image's label as the number that the set gives it, unless its classes have names."""
    own = listing.class_names
    if listing.has_indices:
        return listing.labels if is_numbered(own) else None
    if not all(is_index(name) and int(name) < MAX_CLASSES for name in own):
        return None
    return torch.tensor([int(name) for name in own], device="cpu")[listing.labels]


def relabelled(listing: Listing, class_names: Sequence[str]) -> Tensor:
    """The set's labels as indices into a defense's classes."""
    own, count = listing.class_names, len(class_names)
    if own == list(class_names):
        return listing.labels
    numbers = label_numbers(listing)
    fits_from_one = numbers is not None and numbers.min() > 0 and numbers.max() == count
    if fits_from_one and str(count) not in class_names:
        raise DawaError(
            f"{listing.name} has labels up to {count} and no 0, but the defense's lie in "
            f"0..{count - 1}. If they count from 1, {SHIFT_REMEDIES[-1]}."
        )
    if _is_matched_by_name(listing, class_names):
        table = torch.zeros(len(own), dtype=torch.long, device="cpu")
        for label in listing.labels.unique().tolist():
            try:
                table[label] = _class_for(own[label], class_names)
            except DawaError as error:
                raise DawaError(f"{listing.name} does not fit the defense. {error}") from None
        return table[listing.labels]
    if not listing.has_indices and len(own) != count:
        raise DawaError(
            f"{listing.name} has {len(own)} classes, and the defense's {count} classes have "
            "no names to match them by. Name them with --classes, or label the images by number."
        )
    if (highest := int(listing.labels.max())) >= count:
        raise DawaError(
            f"{listing.name} has labels up to {highest}, but the defense's lie in 0..{count - 1}. "
            "Give the data set that it was trained for."
        )
    return listing.labels


def _is_matched_by_name(listing: Listing, class_names: Sequence[str]) -> bool:
    own, only_names = listing.class_names, not listing.has_indices
    if is_numbered(class_names):
        has_ids = all(re.fullmatch(WORDNET_ID, name) for name in own)
        is_imagenet = has_ids and bool(classes_named(own[0], class_names))
        return is_imagenet or (only_names and all(map(is_index, own)))
    if only_names or not is_numbered(own):
        return True
    # Classes that are named 1, 2, 3, or by numbers in ImageFolder's order, are named by label.
    from_one = numbered_classes(len(class_names), first=1)
    if list(class_names) in (from_one, sorted(from_one)):
        # Without the highest, they may as well be indices. The images then show a shift.
        return int(listing.labels.max()) == len(class_names)
    return list(class_names) == string_ordered_classes(len(class_names))


def _class_for(name: str, class_names: Sequence[str]) -> int:
    """Among classes that are named by numbers, a number is a name and never an index."""
    if not is_index(name) or not all(map(is_index, class_names)):
        return find_label(name, class_names)
    numbers = [int(other) for other in class_names]
    if int(name) not in numbers:
        raise DawaError(f"No class {name}: its classes are {min(numbers)}..{max(numbers)}.")
    return numbers.index(int(name))
