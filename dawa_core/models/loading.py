"""load_defense: from a name or a file to a Defense."""

from pathlib import Path

import torch

from dawa_core.defense import Defense
from dawa_core.devices import choose_device
from dawa_core.models.bundled import BUNDLED, bundled_path
from dawa_core.models.storage import load_network


def load_defense(source: str | Path, *, device: str | torch.device | None = None) -> Defense:
    path = bundled_path(str(source)) if source in BUNDLED else Path(source)
    network, card = load_network(path)
    network.to(choose_device(device))
    smooth_output = getattr(network, "smooth_output", None)
    return Defense(
        network,
        class_names=card.class_names,
        input_shape=card.input_shape,
        smooth=smooth_output() if smooth_output else None,
        name=str(source) if source in BUNDLED else path.name,
    )
