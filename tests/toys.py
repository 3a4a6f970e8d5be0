"""Small models whose right answers are known, and ways to run the product as a user does."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import dawa_core as dawa
from dawa_core import cli
from dawa_core.attacks.job import Job
from dawa_core.bench.runner import run_plan

ROOT = Path(__file__).parents[1]
EPS = 8 / 255


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def random_images(count, shape=(3, 4, 4), seed=0, low=0.0, high=1.0):
    return torch.empty(count, *shape).uniform_(low, high, generator=seeded(seed))


def linear(outputs, shape=(3, 4, 4), seed=0):
    """Centred on mid-grey, so that every class wins somewhere near it."""
    size = torch.Size(shape).numel()
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(size, outputs)
    layer.weight.data = torch.randn(outputs, size, generator=seeded(seed))
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), layer)


def distance_to_boundary(module, image, order=1):
    """In closed form, away from the clipping bounds. `order` is that of the dual norm."""
    logits, weight = module(image[None])[0].detach(), module[1].weight.detach()
    top = logits.argmax()
    distances = (logits[top] - logits) / (weight[top] - weight).norm(order, dim=1)
    return distances[torch.arange(len(logits)) != top].min().item()


def small_convnet(outputs, channels=3, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(24, outputs),
        )
        network[1].running_mean.normal_(0, 0.1)
        network[1].running_var.uniform_(0.02, 0.1)
    return network.eval()


class Trap(nn.Module):
    """Two classes with dummies, on a mid-grey image of 1 x 2 x 2.

    The first pixel trades class 0 against its dummy, and the larger of the two is at least 0.75.
    The second lifts class 1 by `lift` for each unit, from 0.2. At 8/255, it can be broken exactly
    when 0.2 + lift · ε > 0.75, and an attack that only flees output 0 ends on output 2.
    """

    def __init__(self, lift=25.0, dummy_at=0.5):
        super().__init__()
        self.lift, self.dummy_at = lift, dummy_at

    def forward(self, images):
        trade, rival = (images.flatten(1)[:, :2] - 0.5).unbind(1)
        other = 0.2 + self.lift * rival
        return torch.stack([1 - 40 * trade, other, self.dummy_at + 40 * trade, other - 9], 1)


GREY = torch.full((1, 2, 2), 0.5)


def trap(**options):
    return dawa.Defense(Trap(**options), class_names=["cat", "dog"], input_shape=(1, 2, 2))


class Wrapped(nn.Module):
    """A module with something done to its input or its output."""

    def __init__(self, module, before=None, after=None):
        super().__init__()
        self.module, self.before, self.after = module, before, after

    def forward(self, images):
        logits = self.module(self.before(images) if self.before else images)
        return self.after(logits) if self.after else logits


def through_numpy(images):
    return torch.from_numpy(images.detach().numpy())


def run_toy_plan(plan, loaded, folder, **options):
    """`loaded` has each defense with its data, under its name in the plan."""
    jobs = {name: Job.on(*pair) for name, pair in loaded.items()}
    run_plan(plan, jobs, folder, **options)


def command(*arguments):
    return [sys.executable, "-m", "dawa_core", *map(str, arguments)]


def run_command(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=ROOT)


def run_in_process(*arguments):
    """The command's exit status, standard output and standard error."""
    printed, said = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["dawa", *map(str, arguments)]),
        redirect_stdout(printed),
        redirect_stderr(said),
        pytest.raises(SystemExit) as end,
    ):
        cli.main()
    return end.value.code, printed.getvalue(), said.getvalue()
