"""The defenses that ship with the product."""

from pathlib import Path

from dawa_core.support.paths import ASSETS

FOLDER = ASSETS / "defenses"
DEFAULT = "cifar10/pgd-at+ducat"
LARGE = "cifar10/pgd-at+ducat-large"
"""The default's method on the paper's own network. All the others are small."""
_METHODS = ["mart+ducat", "consistency+ducat", "pgd-at"]
BUNDLED = [
    DEFAULT,
    LARGE,
    *(f"cifar10/{method}" for method in [*_METHODS, "pgd-at+reject", "undefended"]),
    *(f"cifar100/{method}" for method in ["pgd-at+ducat", *_METHODS, "self-ensemble"]),
]


def bundled_path(name: str) -> Path:
    return FOLDER / f"{name}.safetensors"
