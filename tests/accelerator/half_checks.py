"""Searching in float16 on the stand-in accelerator, and judging in float32."""

import pytest
import torch
from stand_in import COUNT, DEVICE
from toys import Wrapped, random_images, small_convnet

import dawa_core as dawa
from dawa_core.attacks.job import Job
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


def attack(module, name, images=IMAGES, **options):
    """Its result, and the share of its passes that were in float16."""
    defense, before = dawa.Defense(module, 3), COUNT.copy()
    found = dawa.run_attack(defense, images, defense.predict(images), name, steps=10, **options)
    half, full = ((COUNT - before)[f"images in {kind}"] for kind in (torch.half, torch.float))
    return found, half / (half + full)


def in_float32(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr("dawa_core.backends.prepared.in_float16", lambda *_: None)
        found, share = attack(*arguments, **options)
    assert share == 0
    return found


@pytest.mark.parametrize("name", ["pgd", "cw", "mifpe", "dawa", "dawa-mt", "audit"])
def test_each_attack_searches_in_float16_and_gives_the_float32_verdicts(name, monkeypatch):
    found, share = attack(small_convnet(6), name, eps=0.05)
    expected = in_float32(monkeypatch, small_convnet(6), name, eps=0.05)
    assert (share > 0.5, 0.1 < expected.robust_accuracy < 0.95) == (True, True)
    is_borderline = expected.verdict.margin.abs() < ROUNDING / 10
    assert torch.equal(found.robust[~is_borderline], expected.robust[~is_borderline])
    assert (found.success_at[~found.robust] >= 0).all()


class Overflowing(Wrapped):
    """An image whose first value is 1 is multiplied far beyond float16's range, and back."""

    def __init__(self):
        super().__init__(small_convnet(6))

    def forward(self, images):
        factor = torch.where(images[:, :1, :1, :1] > 0.9, 1e6, 1.0)
        bias = self.module[0].bias.view(-1, 1, 1)
        convolution = torch.conv2d(images * factor, self.module[0].weight, padding=1)
        return self.module[1:](convolution / factor + bias)


@pytest.mark.parametrize("name", ["dawa", "audit"])
def test_an_image_beyond_float16s_range_goes_to_float32_alone(name, monkeypatch):
    images = IMAGES.clone()
    images[:, 0, 0, 0] = 0.5
    images[10:14, 0, 0, 0] = 1
    found, share = attack(Overflowing(), name, images, eps=0.08)
    expected = in_float32(monkeypatch, Overflowing(), name, images, eps=0.08)
    assert (share > 0.5, bool(expected.robust[10:14].all())) == (True, False)
    assert torch.equal(found.robust, expected.robust)
    assert (bool(found.nan_gradient.any()), found.finding("non-finite")) == (False, None)


def test_at_an_eps_within_float16s_rounding_the_search_ends_in_float32(monkeypatch):
    found, _ = attack(small_convnet(6), "dawa", eps=1e-4)
    expected = in_float32(monkeypatch, small_convnet(6), "dawa", eps=1e-4)
    assert (found.verdict.margin <= expected.verdict.margin + 1e-6).all()  # float32's rounding.


def test_a_model_that_float16_changes_is_searched_in_float32():
    lifted = Wrapped(small_convnet(6), after=lambda logits: (logits + 1000) - 1000)
    assert not Job.of(dawa.Defense(lifted, 3), IMAGES, [0] * len(IMAGES)).model.has_float16()


def test_a_trace_and_autoattack_stay_in_float32():
    defense, before = dawa.Defense(small_convnet(6), 3), COUNT[f"images in {torch.half}"]
    labels = defense.predict(IMAGES)
    assert len(list(dawa.trace_attack(defense, IMAGES[0], labels[0], steps=5))) == 6
    options = {"version": "custom", "stages": ["apgd-ce"], "restarts": 1}
    dawa.run_attack(defense, IMAGES[:4], labels[:4], "autoattack", **options)
    assert COUNT[f"images in {torch.half}"] == before
