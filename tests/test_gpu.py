import pytest
import torch

import dawa_core as dawa
from dawa_core.support.graphs import TALLY
from dawa_core.support.hashes import pixel_noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("attack", ["pgd", "dawa", "dawa-mt", "audit"])
@pytest.mark.parametrize("inputs_on", ["cpu", "cuda"])
def test_cuda_agrees_with_the_cpu_and_answers_on_the_inputs_device(
    attack, inputs_on, flagship, gallery
):
    expected = dawa.run_attack(flagship, *gallery, attack, steps=20, device="cpu")
    images, labels = (part.to(inputs_on) for part in gallery)
    found = dawa.run_attack(flagship, images, labels, attack, steps=20, device="cuda")
    assert found.adversarial.device == found.robust.device == images.device
    assert (found.robust.cpu() != expected.robust).sum() <= 1
    assert flagship.device.type == "cpu"


def test_a_start_on_cuda_has_the_bits_that_the_same_hash_gives_on_the_cpu(gallery):
    images = gallery[0]
    assert torch.equal(pixel_noise(images.cuda(), 99, 0).cpu(), pixel_noise(images, 99, 0))


def test_a_trace_on_cuda_shows_float32_logits(flagship, gallery):
    step = next(dawa.trace_attack(flagship, gallery[0][0], gallery[1][0], device="cuda"))
    assert torch.allclose(step.logits, flagship.logits(step.image), atol=1e-4)  # Only rounding.


@pytest.mark.parametrize("attack", ["dawa", "rays", "audit"])
def test_cuda_graphs_change_nothing(attack, flagship, gallery, monkeypatch):
    options = {"device": "cuda"} | ({"queries": 100} if attack == "rays" else {})
    monkeypatch.setenv("DAWA_GRAPHS", "0")
    expected = dawa.run_attack(flagship, *gallery, attack, **options)
    monkeypatch.setenv("DAWA_GRAPHS", "1")
    before = TALLY.copy()
    found = dawa.run_attack(flagship, *gallery, attack, **options)
    assert set(TALLY - before) == {"recorded"}
    assert torch.equal(found.adversarial, expected.adversarial)
