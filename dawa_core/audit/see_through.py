"""see_through: the model as the audit opens it, for any other attack or trace to follow."""

import torch
from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.audit.inspection import inspect
from dawa_core.audit.opening.view import Opened
from dawa_core.core.defense import Defense
from dawa_core.core.tensors import as_batch
from dawa_core.support.devices import Device
from dawa_core.support.errors import DawaError


def see_through(defense: Defense, images: Tensor, *, device: Device = None) -> Defense:
    """A defense that predicts what this one does, with the scores and gradient of its core.

    Args:
        defense: The model to open. If it hides nothing, it is given back as it is.
        images: In [0, 1]. On a few of them, the ways to open it are compared.
        device: Where to compute. The default is the accelerator, if there is one.
    """
    batch = as_batch(images)
    if not len(batch):
        raise DawaError("see_through needs at least one image.")
    job = Job.of(defense, batch, torch.zeros(len(batch), dtype=torch.long, device="cpu"), device)
    with job.computing():
        opening = inspect(job, job.order).opening
    if opening.anatomy is None:
        raise DawaError(
            f"Found no torch network inside {defense.name}. Give the Defense a surrogate, "
            "or run the audit for a black-box bound."
        )
    if opening.view is None:
        return defense
    opened = Opened(opening.view.of(defense.network))
    return Defense.around(defense, opened, f"{defense.name}, opened", outputs=opened.layout)
