"""Files from `dawa train`. Their card states all; only size, classes and outputs can change."""

from dataclasses import replace
from pathlib import Path

import torch

from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape
from dawa_core.data.datasets import DataSource, load_dataset
from dawa_core.data.gallery import gallery_for
from dawa_core.models.checkpoints.architecture import count_parameters
from dawa_core.models.checkpoints.detection import Detection, Setting
from dawa_core.models.checkpoints.options import Overrides, classes_text, size_text
from dawa_core.models.storage import load_network, read_card, save_network
from dawa_core.models.supplied import Supplied, with_overrides

_MEASURED_IMAGES = 256


def from_trained(path: Path, overrides: Overrides) -> Supplied:
    network, card = load_network(path)
    smooth_output = getattr(network, "smooth_output", None)
    given = overrides.variant(card.input_shape[0])
    own = {"normalize": "none", "channel_order": "rgb"}
    agreed = [name for name in own if given.get(name) == own[name]]  # Saying so is no mistake.
    return Supplied(
        path.name,
        network,
        class_names=card.class_names,
        layout=card.layout,
        shape=InputShape(card.input_shape),
        smooth=smooth_output() if smooth_output else None,
        takes=("size", "classes", "outputs", *agreed),
    )


def save_trained(path: Path, detection: Detection, out: Path) -> None:
    network, card = load_network(path)
    card = replace(
        card,
        class_names=list(detection.class_names),
        input_shape=list(detection.input_shape),
        outputs=list(detection.layout.outputs),
    )
    save_network(out, network, card)


def describe_trained(
    path: Path, overrides: Overrides, data: DataSource | None, device: torch.device
) -> Detection:
    card = read_card(path)
    defense = with_overrides(from_trained(path, overrides), overrides, device)
    names, layout, shape = defense.class_names, defense.layout, tuple(defense.input_shape or ())
    values = {"normalize": "none", "size": size_text(shape), "classes": classes_text(names)}
    if layout != Layout.plain(layout.width):
        values["outputs"] = str(layout)
    settings = {}
    for name, value in values.items():
        is_given = getattr(overrides, name) is not None
        setting = Setting.given(value) if is_given else Setting(value, "The file states it.")
        settings[name] = replace(setting, choices=(value,))
    detection = Detection(
        name=path.name,
        architecture=f"{card.architecture}, trained by {card.method}",
        parameters=count_parameters(defense.module),
        input_shape=shape,
        class_names=tuple(names),
        layout=layout,
        declares_layout=True,
        settings=settings,
    )
    images = (
        gallery_for(names, shape)
        if data is None
        else load_dataset(data, class_names=names, shape=shape, limit=_MEASURED_IMAGES)
    )
    if images is None:
        return detection
    accuracy = int((defense.predict(images.images()).cpu() == images.labels).sum()) / len(images)
    return replace(detection, clean_accuracy=accuracy, images=len(images), measured_on=images.name)
