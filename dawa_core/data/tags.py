"""What may follow a path to say how it is read, as in `scans@12bit` or `labels.csv@val`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dawa_core.support.errors import DawaError

_SHIFTS = {"minus1": -1, "plus1": 1}


@dataclass(frozen=True)
class Tags:
    split: str | None = None
    bits: int | None = None
    """How many of a 16-bit file's bits are in use."""
    shift: int = 0
    """What is added to each label."""
    robustbench: bool = False
    """Only RobustBench's 5,000 ImageNet images, read as it reads them."""


def take_tags(source: str | Path) -> tuple[Path, Tags]:
    """A file or folder that has an @ in its own name keeps it."""
    text = str(Path(source).expanduser())
    split, bits, shift, robustbench = None, None, 0, False
    while not os.path.lexists(text) and (match := re.fullmatch(r"(.+)@([\w -]+)", text)):
        text, tag = match[1], match[2].lower()
        if depth := re.fullmatch(r"([0-9]{1,9})-?bits?", tag):
            bits = int(depth[1])
        elif tag in _SHIFTS:
            shift += _SHIFTS[tag]
        elif tag == "robustbench":
            robustbench = True
        elif split is None:
            split = tag
        else:
            raise DawaError(f"@{tag} and @{split} both name a split. Give one.")
    if bits is not None and not 8 <= bits <= 16:
        raise DawaError(f"@{bits}bit is not the depth of a 16-bit file. Give 8 to 16 bits.")
    return Path(text), Tags(split=split, bits=bits, shift=shift, robustbench=robustbench)
