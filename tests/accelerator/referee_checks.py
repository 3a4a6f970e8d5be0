"""A module on the CPU, attacked on the stand-in accelerator: who is asked, and about what."""

import pytest
import torch
from torch import nn
from toys import linear, random_images, small_convnet

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.sweep import Store
from dawa_core.support.process_group import ProcessGroup

IMAGES = random_images(2000)


@pytest.fixture(autouse=True)
def _the_default_device(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")


class Counting(nn.Module):
    """Counts the images that it sees on the CPU. On the device, it adds `error` to its logits."""

    on_cpu = 0

    def __init__(self, network, error=lambda images: 0):
        super().__init__()
        self.network, self.error = network, error

    def forward(self, images):
        if images.is_cpu:
            Counting.on_cpu += len(images)
            return self.network(images)
        return self.network(images) + self.error(images)


@pytest.mark.parametrize("attack", ["dawa", "audit"])
def test_under_a_tenth_of_the_images_pass_through_a_module_on_the_cpu(attack):
    defense, labels = dawa.Defense(Counting(linear(6)), 3), linear(6)(IMAGES).argmax(1) % 3
    Counting.on_cpu = 0
    found = dawa.run_attack(defense, IMAGES, labels, attack, eps=0.01, steps=5)
    assert 0 < Counting.on_cpu < len(IMAGES) / 10
    assert 0.2 < found.robust_accuracy < 0.95
    untouched = dawa.verify(defense, IMAGES, labels, found.adversarial, eps=0.01)
    assert torch.equal(found.verdict.state, untouched.state)


def test_a_close_call_is_the_untouched_models():
    """Outputs 0 and 1 tie on the CPU, where the first wins. The device's rounding lifts 1."""
    network = linear(3)
    with torch.no_grad():
        network[1].weight[1], network[1].bias[1] = network[1].weight[0], network[1].bias[0]
    lift = torch.tensor([0, 1e-6, 0])
    defense = dawa.Defense(Counting(network, lambda images: lift), outputs=[0, 1, 2])
    images = IMAGES[:100]
    job = Job.of(defense, images, network(images).argmax(1))
    assert job.referee.copy is not None
    assert job.clean.attackable.all()


def test_a_copy_that_the_sample_shows_to_be_wrong_is_not_believed():
    def wrong_in_large_batches(images):
        return torch.tensor([0, 9.0, 0]) * (len(images) > 50)

    defense = dawa.Defense(Counting(linear(3), wrong_in_large_batches), outputs=[0, 1, 2])
    images = IMAGES[:128]
    job = Job.of(defense, images, linear(3)(images).argmax(1))
    assert job.referee.copy is not None
    assert job.clean.attackable.all()


def test_the_callers_autocast_on_the_cpu_changes_nothing():
    defense, images = dawa.Defense(small_convnet(6), 3), IMAGES[:6]
    subject = defense, images, defense.predict(images)
    expected = dawa.run_attack(*subject, steps=3)
    with torch.autocast("cpu"):
        found = dawa.run_attack(*subject, steps=3)
    assert found.provenance.device == "sim:0"
    assert torch.equal(found.adversarial, expected.adversarial)


def test_a_chunk_fills_the_card_but_leaves_other_processes_their_share():
    images = random_images(5000)
    job = Job.of(dawa.Defense(linear(3), 3), images, linear(3)(images).argmax(1))
    assert Store().chunk_size(job) == 5000
    assert Store(group=ProcessGroup(0, 2)).chunk_size(job) == 2500
