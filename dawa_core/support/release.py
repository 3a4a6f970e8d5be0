"""Which program made a result."""

import hashlib
import platform
from functools import cache
from pathlib import Path

import torch

from dawa_core.version import __version__

_PACKAGE = Path(__file__).resolve().parents[1]
_COMPUTING = ("attacks", "audit", "backends", "core", "models", "support")


def versions() -> dict[str, str]:
    torch_version = str(torch.__version__)
    return {"dawa-lab": __version__, "torch": torch_version, "python": platform.python_version()}


@cache
def build() -> str:
    """Of the code that computes figures, since a checkout changes while its version does not."""
    digest = hashlib.sha256(__version__.encode())
    for file in sorted(file for part in _COMPUTING for file in (_PACKAGE / part).rglob("*.py")):
        digest.update(file.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]
