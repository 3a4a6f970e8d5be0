"""Whether CUDA graphs work here. A failed recording can spoil a process, so this gets its own."""

import os
import subprocess
import sys
from typing import Any

import torch

from dawa_core.attacks.run import run_attack
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import DEFAULT
from dawa_core.models.loading import load_defense
from dawa_core.support.graphs import GRAPHS_VARIABLE, TALLY

_SHORT_RUNS: dict[str, dict[str, Any]] = {"dawa": {"steps": 8}, "rays": {"queries": 8}}
_IMAGES, _SECONDS = 4, 120


def fault_of_graphs(device: torch.device) -> str | None:
    """What went wrong when they were tried, if anything did."""
    command = [sys.executable, "-P", "-m", __name__, str(device)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"The trial did not end within {_SECONDS} s."
    if done.returncode == 0:
        return None
    return (done.stderr.strip().splitlines() or [f"The trial ended with {done.returncode}."])[-1]


def difference_made_by_graphs(*attack: Any, **options: Any) -> str | None:
    """Runs `run_attack` without graphs and with them, which stay on for this process."""
    os.environ[GRAPHS_VARIABLE] = "0"
    plain = run_attack(*attack, **options)
    os.environ[GRAPHS_VARIABLE], before = "1", TALLY.copy()
    replayed = run_attack(*attack, **options)
    if set(tally := TALLY - before) != {"recorded"}:
        return f"Not all of the work could be recorded: {dict(tally)}."
    if not torch.equal(replayed.adversarial, plain.adversarial):
        return "A replayed attack gave other images than a plain one."
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    gallery, rows = load_gallery("cifar10"), slice(_IMAGES)
    subject = load_defense(DEFAULT, device=sys.argv[1]), gallery.images(rows), gallery.labels[rows]
    for name, short in _SHORT_RUNS.items():
        short |= {"device": sys.argv[1], "early_stop": False}
        if fault := difference_made_by_graphs(*subject, name, **short):
            sys.exit(fault)
