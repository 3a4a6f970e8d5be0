"""One set of weights from a file, with its architecture and all that is stated about it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dawa_core.core.preprocessing import InputShape
from dawa_core.models.checkpoints.architecture import OTHER_ARCHITECTURE, Architecture, Variant
from dawa_core.models.checkpoints.catalogue import libraries_with
from dawa_core.models.checkpoints.crops import MIDDLE, with_crop
from dawa_core.models.checkpoints.families import find_family, from_family
from dawa_core.models.checkpoints.layers import MismatchError, TwoLogits
from dawa_core.models.checkpoints.libraries import from_libraries
from dawa_core.models.checkpoints.options import Overrides, parse_architecture, parse_shape
from dawa_core.models.checkpoints.reading import read_contents
from dawa_core.models.checkpoints.stated import Stated, Statement, stated_size
from dawa_core.models.checkpoints.weights import (
    Weights,
    WeightSet,
    checked_weights,
    find_weight_sets,
)
from dawa_core.models.supplied import AROUND_ANY_MODEL, for_raw_images, normalization_layer
from dawa_core.support.errors import DawaError


@dataclass(frozen=True)
class Checkpoint:
    name: str
    weights: Weights
    architecture: Architecture
    stated: Stated
    device: torch.device
    is_confirmed: bool = False
    """Written by `save_defense`, so it states every setting."""

    def shape(self, variant: Variant) -> InputShape:
        shape = parse_shape(variant["size"], self.architecture.channels)
        return with_crop(shape, variant.get("crop", MIDDLE))

    def network(self, variant: Variant) -> nn.Module:
        """Takes raw [0, 1] images. A setting that is left out has its usual value."""
        usual = {name: values[0] for name, values in self.architecture.choices.items()}
        normalization = normalization_layer(variant["normalize"], self.architecture.channels)
        order = variant.get("channel_order", "rgb")
        network = for_raw_images(self.architecture.build(usual | variant), normalization, order)
        return network.to(self.device).eval()


def read_weight_sets(path: Path) -> list[WeightSet]:
    return find_weight_sets(read_contents(path), path.name, has_known_keys)


def has_known_keys(weights: Weights) -> bool:
    return bool(find_family(weights) or libraries_with(weights))


def open_checkpoint(
    name: str, found: WeightSet, device: torch.device, given: Overrides, config: Statement | None
) -> Checkpoint:
    weights = checked_weights(found.tensors, name, device)
    statements = [Statement("The file", found.beside), *([config] if config else [])]
    stated = Stated()
    architecture = recognise(name, weights, given, statements, stated)
    given.refuse_others(name, ["weights", *AROUND_ANY_MODEL, *architecture.choices])
    for statement in statements:
        stated.add(statement, architecture, given)
    return Checkpoint(name, weights, architecture, stated, device)


def recognise(
    name: str, weights: Weights, given: Overrides, statements: list[Statement], stated: Stated
) -> Architecture:
    try:
        found = _recognise(weights, given, statements, stated)
    except MismatchError as error:
        raise DawaError(f"{name} {error}. {OTHER_ARCHITECTURE}") from None
    if found.outputs > 1:
        return found
    if statements:  # A confirmed file has none, and needs no reminder.
        stated.notes.append("Its one output is read as the logit of the second of two classes.")
    return replace(
        found, outputs=2, build=lambda variant: nn.Sequential(found.build(variant), TwoLogits())
    )


def _recognise(
    weights: Weights, given: Overrides, statements: list[Statement], stated: Stated
) -> Architecture:
    """As the user says; else by a family, which needs no library; else by the catalogue."""
    size = given.size or stated_size(statements)
    if given.architecture is not None:
        return from_libraries(weights, [parse_architecture(given.architecture)], size)
    names, family = libraries_with(weights), find_family(weights)
    try:
        if family:
            return from_family(weights, family)
    except MismatchError:
        if not names:
            raise
    if not names:
        raise MismatchError(
            "is of no known family of ResNets, and no torchvision or timm architecture has its "
            f"keys, which begin with {next(iter(weights))[:60]!r}"
        )
    for statement in statements:
        if named := [name for name in names if name.endswith(f":{statement.architecture}")]:
            architecture = from_libraries(weights, named, size)
            if len(architecture.choices["architecture"]) == 1:
                stated.variant["architecture"] = architecture.name
                stated.sources["architecture"] = statement.author
            return architecture
    return from_libraries(weights, names, size)
