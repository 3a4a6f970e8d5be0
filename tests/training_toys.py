"""The smallest real training run."""

from dataclasses import replace
from functools import partial

import torch
from toys import random_images

from dawa_core.data.datasets import Dataset
from dawa_core.models import architectures
from dawa_core.training.objectives import METHODS
from dawa_core.training.recipes import RECIPES, TrainingSettings
from dawa_core.training.trainer import Trainer


def tiny_trainer(monkeypatch, folder, method, recipe="quick"):
    """An epoch of three equal batches for each phase, with two steps of attack."""
    tiny = partial(architectures._compact, (2, 2, 2))
    monkeypatch.setitem(architectures.ARCHITECTURES, "tiny", tiny)
    whole = RECIPES[recipe]
    first, late = (replace(phase, epochs=1, attack_steps=2) for phase in (whole.first, whole.late))
    monkeypatch.setitem(RECIPES, recipe, replace(whole, first=first, late=late))
    count = 24 if whole.as_published else 26  # The others hold out a tenth.
    pixels = (255 * random_images(count, (3, 8, 8))).byte()
    data = Dataset("noise", pixels, torch.arange(count) % 2, ["even", "odd"])
    architecture = None if METHODS[method].objective.ensemble else "tiny"
    settings = TrainingSettings(method, recipe, architecture)
    return Trainer(settings, data, folder / "model.safetensors")
