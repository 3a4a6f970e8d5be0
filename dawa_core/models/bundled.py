"""The defenses that ship with the product, and what was measured on them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from dawa_core.paths import ASSETS

FOLDER = ASSETS / "defenses"
_METHODS = ["pgd-at+ducat", "mart+ducat", "consistency+ducat", "pgd-at"]
BUNDLED = [
    *(f"cifar10/{method}" for method in [*_METHODS, "undefended"]),
    *(f"cifar100/{method}" for method in [*_METHODS, "self-ensemble"]),
]
DEFAULT = BUNDLED[0]


def bundled_path(name: str) -> Path:
    return FOLDER / f"{name}.safetensors"


@cache
def measurements(name: str) -> dict[str, Any]:
    """What `benchmarks/measure_defenses.py` recorded for a bundled defense."""
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
