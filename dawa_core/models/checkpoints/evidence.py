"""The labelled images that a checkpoint is tried on, and what is known of its classes."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from dawa_core.core.layout import Layout
from dawa_core.data.datasets import DataSource, list_dataset
from dawa_core.data.gallery import GALLERIES, load_gallery
from dawa_core.data.labelled import Listing
from dawa_core.data.labels import classes_named, is_numbered, numbered_classes
from dawa_core.data.matching import label_numbers, relabelled
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.options import (
    CLASS_LISTS,
    Overrides,
    check_layout,
    known_classes,
)
from dawa_core.models.outputs.readings import Known, Reading, usual_readings
from dawa_core.models.supplied import classes_with
from dawa_core.support.errors import DawaError

ENOUGH_IMAGES = 20


@dataclass(frozen=True)
class Evidence:
    width: int
    images: Listing | None
    """With labels that are indices into `names`, or else the set's own numbers."""
    names: list[str] | None
    reason: str
    """Why these names."""
    known: Known
    knows_names: bool = False
    is_hunch: bool = False
    """Only the number of outputs suggests these images, so failing on them proves nothing."""
    has_numbers: bool = False
    """The set's labels were numbers, which may count from 1."""
    own_order: Layout | None = None
    """The order in which the set lists these classes, if it has them all."""

    @cached_property
    def readings(self) -> list[Reading]:
        """The dullest first."""
        if self.images is None:
            return usual_readings(torch.zeros(1, device="cpu"), self.width, self.known)[:1]
        usual = usual_readings(self.images.labels, self.width, self.known, self.has_numbers)
        return [*usual, Reading(self.own_order)] if self.own_order and not self.known else usual

    def names_for(self, reading: Reading) -> list[str] | None:
        """None if it has classes that nothing names."""
        count = reading.layout.num_classes
        if self.names is None:
            return numbered_classes(count, first=1 if reading.shift < 0 else 0)
        if len(self.names) == count - 1 and reading.shift > 0:
            return ["background", *self.names]
        return self.names if len(self.names) == count else None

    def lacks_classes(self, reading: Reading) -> bool:
        """Whether it takes outputs for classes that neither a label nor a name speaks for."""
        if reading.layout.has_sink or isinstance(self.known, Layout):
            return False
        if self.names is not None or self.images is None:
            return len(self.names or ()) < self.width
        return reading.shift > 0 or int(self.images.labels.max()) + reading.shift < self.width - 1

    @cached_property
    def native_sizes(self) -> set[tuple[int, ...]]:
        """The height and width of each of the first few images."""
        if self.images is None:
            return set()
        rows = range(min(8, len(self.images.labels)))
        try:
            return {tuple(self.images.read(slice(n, n + 1), None).shape[2:]) for n in rows}
        except DawaError:
            return set()


def gather_evidence(checkpoint: Checkpoint, given: Overrides, data: DataSource | None) -> Evidence:
    listing = None if data is None or data == "gallery" else list_dataset(data)
    width, channels = checkpoint.architecture.outputs, checkpoint.architecture.channels
    stated = checkpoint.stated
    names, layout = classes_with(given, stated.class_names, stated.layout)
    if layout is not None or (names and len(names) != width - 1):
        check_layout(checkpoint.name, width, names, layout)
    if names:
        source = "You chose" if given.classes is not None else f"{stated.sources['classes']} states"
        reason, known = f"{source} them.", layout or len(names)
        evidence = Evidence(width, listing, [*names], reason, known, knows_names=True)
        return _with_images(evidence, channels)
    counts = [layout.num_classes] if layout else [width, width - 1, width / 2]
    lists = {name: known_classes(name) for name, count in CLASS_LISTS.items() if count in counts}
    if listing is not None:
        return _with_images(_from_set(listing, width, layout, lists), channels)
    for name, classes in lists.items():
        reason = f"Its {width} outputs suggest the classes of {name}."
        evidence = Evidence(width, None, classes, reason, layout, is_hunch=True)
        if name not in GALLERIES:
            # timm leaves the names out of the config of every model that has ImageNet's.
            return replace(evidence, knows_names=stated.has_config and width == len(classes))
        if channels == 3:
            return _with_images(evidence, channels)
    return Evidence(width, None, None, f"Nothing names its {width} outputs.", layout)


def _from_set(
    listing: Listing, width: int, layout: Layout | None, lists: dict[str, list[str]]
) -> Evidence:
    """The set may hold only some of the model's classes, so its own count settles nothing."""
    own, numbers = listing.class_names, label_numbers(listing)
    most = layout.num_classes if layout else width
    if numbers is not None and numbers.max() < most + (numbers.min() > 0):
        reason = f"{listing.name} numbers its classes."
        return Evidence(width, replace(listing, labels=numbers), None, reason, layout)
    for name, classes in lists.items():
        places = [classes_named(each, classes) for each in own]
        if all(len(found) == 1 for found in places):
            order = [found[0] for found in places]
            is_whole = sorted(order) == list(range(width))
            reason = f"{listing.name} has classes of {name}."
            own_order = Layout(tuple(order)) if is_whole else None
            return Evidence(width, listing, classes, reason, layout, own_order=own_order)
    if len(own) > most:
        reason = f"Its {width} outputs do not fit the {len(own)} classes of {listing.name}."
        return Evidence(width, None, None, reason, layout)
    return Evidence(width, listing, own, f"{listing.name} has these {len(own)} classes.", layout)


def _with_images(evidence: Evidence, channels: int) -> Evidence:
    """The user's images, or the gallery where it has these classes and they have too few."""
    listing, names = evidence.images, evidence.names
    if channels not in (1, 3):
        return replace(evidence, images=None)
    if names and channels == 3 and (listing is None or len(listing.labels) < ENOUGH_IMAGES):
        for gallery in map(load_gallery, GALLERIES):
            by_name = all(len(classes_named(each, names)) == 1 for each in gallery.class_names)
            is_hunch = is_numbered(names) and evidence.images is None
            if len(gallery.class_names) == len(names) and (by_name or is_hunch):
                listing = Listing.of(gallery)
                evidence = replace(evidence, is_hunch=evidence.is_hunch or is_hunch)
                break
    if listing is None or names is None:
        return replace(evidence, has_numbers=True)
    images = replace(listing, labels=relabelled(listing, names))
    return replace(evidence, images=images, has_numbers=label_numbers(listing) is not None)
