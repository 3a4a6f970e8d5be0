"""run_attack, the library's way in."""

import warnings
from typing import Any

from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.attacks.registry import make_attack
from dawa_core.attacks.results import AttackResult, Progress, no_progress
from dawa_core.core.defense import Defense
from dawa_core.support.devices import Device
from dawa_core.support.errors import DawaWarning


def run_attack(
    defense: Defense,
    images: Tensor,
    labels: Any,
    attack: str = "dawa",
    eps: float | str | None = None,
    steps: int = 100,
    seed: int = 0,
    *,
    norm: str = "Linf",
    device: Device = None,
    progress: Progress = no_progress,
    **options: Any,
) -> AttackResult:
    """Attack every image, and have the referee judge the outcome.

    Args:
        defense: The model to attack.
        images: In [0, 1], NCHW or one CHW image.
        labels: Their true classes.
        attack: pgd, cw, mifpe, dawa, dawa-mt, autoattack, autoattack-folded, rays, audit, or a
            name from `register_attack`.
        eps: The budget, as a number or as text such as "8/255". The default is 8/255 for L∞,
            0.5 for L2 and 12 for L1.
        steps: Iterations of each run of a gradient attack.
        seed: For the random starts, and for a randomized model's draws.
        norm: "Linf" or "L2", or "L1" for AutoAttack.
        device: Where to compute. The default is the accelerator, if there is one.
        progress: Called with the share done and the stage's name. Raising from it cancels.
        **options: The attack's own. Gradient attacks take `c`, `nu`, `restarts`, `early_stop`,
            `eot` and `smooth`, and DAWA also `target`. AutoAttack takes `version`, `stages`,
            `restarts` and `alone`; RayS `queries`, `early_stop` and `naive`; the audit `level`
            and `time_limit`.
    """
    chosen = make_attack(attack, eps, norm, seed, steps, **options)
    result = chosen.run(Job.of(defense, images, labels, device), progress)
    for note in result.warnings:
        warnings.warn(note, DawaWarning, stacklevel=2)
    return result
