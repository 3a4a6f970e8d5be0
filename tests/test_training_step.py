"""On the CPU, a step gives the very weights of the plain one that trained the small defenses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from toys import seeded
from training_toys import tiny_trainer

from dawa_core.backends.batchnorm import fuse_pairs
from dawa_core.support.hashes import weight_hash
from dawa_core.support.random_streams import RandomStream
from dawa_core.training.batches import crop_and_flip
from dawa_core.training.objectives import METHODS
from dawa_core.training.optimizers import _orthogonalise


class PlainMuon(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.lerp_(weight.grad, 1 - 0.9)
            update = weight.grad.lerp(velocity, 0.9)
            if weight.ndim == 4:
                update = _orthogonalise(update.flatten(1)).view(weight.shape) + 0.03 * weight
            else:
                update = 70.0 * (update + 5e-4 * weight)
            weight.sub_(update, alpha=group["lr"])


def plain_attack(step, images, labels, phase, strength, generator):
    """On a new copy of the network, with Python's numbers."""
    frozen = fuse_pairs(copy.deepcopy(step.network).eval().requires_grad_(False), step.twin.pairs)
    eps, noise = strength * (8 / 255), torch.empty_like(images)
    if step.is_published_mart:
        noise.normal_(0, 0.001, generator=generator)
    else:
        noise.uniform_(-eps, eps, generator=generator)
    lower, upper = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    attacked = (images + noise).clamp(lower, upper)
    for _ in range(phase.attack_steps):
        loss = F.cross_entropy(frozen(attacked.requires_grad_()), labels, reduction="sum")
        sign = torch.autograd.grad(loss, attacked)[0].sign()
        attacked = attacked.detach().add(sign, alpha=strength * phase.attack_step_size)
        attacked = attacked.clamp_(lower, upper)
    return attacked


def plain_step(trainer, optimizer, rows, phase, in_phase, generator):
    step, data, rows = trainer.step, trainer.data, rows.repeat(trainer.objective.views)
    attacked = images = trainer._place(crop_and_flip(data.images(rows), generator))
    precision = torch.autocast("cpu", torch.bfloat16, enabled=step.uses_bfloat16)
    if trainer.objective.attacked:
        strength = min(1, in_phase / phase.eps_ramp) if phase.eps_ramp else 1
        with precision:
            attacked = plain_attack(step, images, data.labels[rows], phase, strength, generator)
    optimizer.param_groups[0]["lr"] = phase.learning_rate * phase.rate_factor(in_phase)
    optimizer.zero_grad()
    step._loss(images, attacked, data.labels[rows], phase).backward()
    with precision:
        optimizer.step()


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_a_step_equals_the_plain_one_bit_for_bit(method, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("DAWA_DEVICE", "cpu")
    ours, plain = (tiny_trainer(monkeypatch, tmp_path / n, method, recipe) for n in "ab")
    if recipe == "quick":
        optimizer = PlainMuon(plain.network.parameters(), {})
    else:
        optimizer = torch.optim.SGD(plain.network.parameters(), momentum=0.9, weight_decay=5e-4)
    untrained, rows = weight_hash(ours.network), torch.arange(8)
    our_draws, plain_draws = seeded(0), seeded(0)
    for phase, _ in ours.epochs:
        for in_phase in (0.13, 0.7):
            with RandomStream().active():
                ours.step(ours._batch(rows, phase, in_phase, our_draws), phase)
            with RandomStream().active():
                plain_step(plain, optimizer, rows, phase, in_phase, plain_draws)
    assert weight_hash(ours.network) == weight_hash(plain.network) != untrained
