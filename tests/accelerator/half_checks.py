"""Searching in float16 on the stand-in accelerator, and judging in float32."""

import pytest
import torch
from stand_in import DEVICE
from toys import random_images, small_convnet

from dawa_core.backends.batchnorm import find_fusable_pairs
from dawa_core.backends.half import HalfTwin

IMAGES = random_images(64)
# float16 keeps three digits, and the toy network has two layers.
ROUNDING = 0.01


@pytest.fixture(autouse=True)
def _the_default_device(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")


def twin_of(network):
    return HalfTwin(network, find_fusable_pairs(network, IMAGES[:1].to(DEVICE)))


def test_a_twin_follows_its_network_in_the_same_tensors():
    network, images = small_convnet(6).to(DEVICE), IMAGES.to(DEVICE)
    twin, other = twin_of(network), small_convnet(6, seed=1).to(DEVICE)
    weights = list(twin.parameters())
    assert [weight.dtype for weight in weights] == [torch.float16] * 4
    twin.refresh(other)
    assert all(now is before for now, before in zip(twin.parameters(), weights, strict=True))
    assert torch.allclose(twin(images).cpu(), other(images).cpu(), atol=ROUNDING)
    assert not torch.allclose(twin(images).cpu(), network(images).cpu(), atol=ROUNDING)


def test_pulls_far_outside_float16s_range_come_back_at_their_own_size():
    network, images = small_convnet(6).to(DEVICE), IMAGES[:3].to(DEVICE).requires_grad_()
    sizes = torch.tensor([[1e-20], [1], [1e20]]).to(DEVICE)
    found, expected = (
        torch.autograd.grad((model(images)[:, :1] * sizes).sum(), images)[0].flatten(1) / sizes
        for model in (twin_of(network), network)
    )
    assert ((found - expected).norm(dim=1) < ROUNDING * expected.norm(dim=1)).all()
