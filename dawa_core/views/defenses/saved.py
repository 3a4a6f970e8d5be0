"""The settings that a saved model is opened with, in words."""

import json
from pathlib import Path

import safetensors

from dawa_core.core.defense import Defense
from dawa_core.models.checkpoints.confirmed import CONFIRMED_KEY
from dawa_core.models.checkpoints.options import (
    NORMALIZATIONS,
    PER_IMAGE,
    classes_text,
    parse_normalization,
)
from dawa_core.models.storage import read_card
from dawa_core.views.defenses.words import setting_title


def saved_settings(file: Path, defense: Defense) -> dict[str, str]:
    """Each setting's title, and its value."""
    with safetensors.safe_open(file, "pt") as opened:
        confirmed = (opened.metadata() or {}).get(CONFIRMED_KEY)
    if confirmed:
        header = json.loads(confirmed)
        settings = {"architecture": header["architecture"], **header["settings"]}
    else:  # It is from `dawa train`, whose models take raw input.
        settings = {"architecture": read_card(file).architecture, "normalize": "none"}
    assert defense.input_shape, "A saved model knows its shape."
    settings |= {
        "normalize": _in_numbers(settings["normalize"], defense.input_shape[0]),
        "size": " x ".join(map(str, defense.input_shape)),
        "classes": classes_text(defense.class_names),
        "outputs": str(defense.layout),
    }
    return {setting_title(name): value for name, value in settings.items()}


def _in_numbers(normalize: str, channels: int) -> str:
    if normalize in ("none", PER_IMAGE):
        return normalize
    mean, std = (
        ", ".join(f"{number:.6g}" for number in numbers)
        for numbers in parse_normalization(normalize, channels)
    )
    numbers = f"mean {mean} and deviation {std}"
    return f"{normalize}: {numbers}" if normalize in NORMALIZATIONS else numbers
