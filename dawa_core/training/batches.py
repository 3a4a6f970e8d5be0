"""Making a training batch: crop and flip, and where its attack starts."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dawa_core.data.datasets import Dataset
from dawa_core.support.devices import own_memory

Draws = torch.Generator | None
"""None is the device's global generator, which the trainer seeds for each epoch."""


def draws_on(device: torch.device, generator: torch.Generator) -> Draws:
    """An accelerator draws for itself, since it would have to wait for numbers from the CPU."""
    return generator if device.type == "cpu" else None


def kept_on(device: torch.device, data: Dataset) -> Dataset:
    """The set, moved to the device unless it would take over a quarter of a card's memory."""
    if 0 < own_memory(device) < 4 * data.pixels.nbytes:
        return data
    return replace(data, pixels=data.pixels.to(device), labels=data.labels.to(device))


def crop_and_flip(images: Tensor, draws: Draws) -> Tensor:
    """Shift each image by up to an eighth of its side, over black, and mirror half of them."""
    (count, _, height, width), device = images.shape, images.device
    padding = min(height, width) // 8
    shifts = torch.randint(2 * padding + 1, (2, count, 1), generator=draws, device=device)
    mirrored = torch.rand(count, 1, generator=draws, device=device) < 0.5
    rows = shifts[0] + torch.arange(height, device=device)
    columns = shifts[1] + torch.arange(width, device=device)
    columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, (padding,) * 4).permute(0, 2, 3, 1)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def start_noise(images: Tensor, eps: float, spread: float | None, draws: Draws) -> Tensor:
    """Anywhere in the ball, or Gaussian if given its `spread`."""
    noise = torch.empty_like(images)
    if spread is None:
        return noise.uniform_(-eps, eps, generator=draws)
    return noise.normal_(0, spread, generator=draws)
