import pytest
import torch

import dawa_core as dawa

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("attack", ["pgd", "dawa", "dawa-mt", "audit"])
@pytest.mark.parametrize("inputs_on", ["cpu", "cuda"])
def test_cuda_agrees_with_the_cpu_and_answers_on_the_inputs_device(
    attack, inputs_on, flagship, gallery
):
    expected = dawa.run_attack(flagship, *gallery, attack, steps=20)
    images, labels = (part.to(inputs_on) for part in gallery)
    found = dawa.run_attack(flagship, images, labels, attack, steps=20, device="cuda")
    assert found.adversarial.device == found.robust.device == images.device
    assert (found.robust.cpu() != expected.robust).sum() <= 1
    assert flagship.device.type == "cpu"


def test_a_trace_starts_at_the_same_point_on_cuda(flagship, gallery):
    subject = flagship, gallery[0][0], gallery[1][0]
    on_cpu, on_cuda = (next(dawa.trace_attack(*subject, device=d)) for d in ("cpu", "cuda"))
    assert torch.allclose(on_cpu.image, on_cuda.image, atol=1e-7)
    assert torch.allclose(on_cpu.logits, on_cuda.logits, atol=1e-4)
