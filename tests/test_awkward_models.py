"""Models and settings that could give a plausible wrong number."""

import copy
import os
import subprocess
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import (
    GREY,
    ROOT,
    Wrapped,
    command,
    linear,
    random_images,
    run_in_process,
    small_convnet,
    trap,
)

import dawa_core as dawa
from dawa_core.backends import prepared
from dawa_core.support.batching import Batcher
from dawa_core.support.devices import CPU, reproducible

IMAGES = random_images(12)


def test_a_nan_in_the_gradient_changes_no_verdict(gallery):
    plain = dawa.load_defense("cifar10/pgd-at")
    rooted = dawa.Defense(Wrapped(plain.module, before=lambda x: x.sqrt() ** 2), 10)
    expected, found = (dawa.run_audit(defense, *gallery) for defense in (plain, rooted))
    assert torch.equal(found.robust, expected.robust)
    assert found.robust_accuracy == pytest.approx(0.35)
    assert [finding.code for finding in found.findings] == ["non-finite"]


def test_a_gradient_that_is_all_nan_is_told_and_the_referee_decides():
    defense = dawa.Defense(Wrapped(linear(3), before=lambda x: x + (0 * x).sqrt()), 3)
    labels = defense.predict(IMAGES)
    with pytest.warns(dawa.DawaWarning, match="non-finite: 12 images held"):
        assert dawa.run_attack(defense, IMAGES, labels, eps=1e-5, steps=2).robust.all()
    opened = dawa.run_audit(defense, IMAGES, labels, 0.5)
    assert (opened.robust_accuracy, opened.black_box_bound) == (0, False)
    assert "NaN" in opened.findings[0].evidence

    weight = linear(3)[1].weight.detach()
    no_layers = dawa.Defense(
        lambda x: ((x + (0 * x).sqrt() - 0.5).flatten(1)[:, None] * weight).sum(2), 3
    )
    report = dawa.run_audit(no_layers, IMAGES, labels, 0.5)
    assert (report.robust_accuracy, report.black_box_bound) == (0, True)


@pytest.mark.parametrize("attack", ["dawa", "audit"])
def test_nan_logits_that_an_attack_meets_reach_the_referee(attack):
    def fragile(images):
        return trap(lift=5).module(images) + (0.52 - images[:, 0, 0, 1:]).sqrt() * 1e-6

    with pytest.warns(dawa.DawaWarning, match="NaN or infinity"):
        result = dawa.run_attack(dawa.Defense(fragile, 2), GREY, 0, attack)
    assert (result.robust, result.verdict.non_finite) == (False, True)
    assert fragile(result.adversarial[None]).isnan().all()


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        raise RuntimeError("the kernel is missing")


def test_an_error_in_the_backward_pass_is_named():
    defense = dawa.Defense(Wrapped(linear(3), before=BadBackward.apply), 3)
    subject = defense, IMAGES, defense.predict(IMAGES)
    with pytest.raises(dawa.DawaError, match="backward pass fails: the kernel is missing"):
        dawa.run_attack(*subject)
    assert any(
        "the kernel is missing" in f.evidence for f in dawa.run_audit(*subject, 0.9).findings
    )


class WithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = small_convnet(3)

    def forward(self, images):
        return F.dropout(self.layers(images), training=self.training)


class InAList(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.networks = [network]

    def forward(self, images):
        return self.networks[0](images)


@pytest.mark.parametrize(
    "hide",
    [
        lambda net: lambda x: net(x),
        lambda net: lambda x: net.forward(x),
        lambda net: net.forward,
        lambda net: lambda x, nets=(net,): nets[0](x),
        InAList,
    ],
    ids=["closure", "forward in a closure", "method", "default", "plain list"],
)
@pytest.mark.parametrize("attack", ["dawa", "audit"])
def test_a_network_that_the_module_does_not_hold_is_run_in_eval_mode(hide, attack):
    network = WithDropout().train()
    before, reference = copy.deepcopy(network.state_dict()), dawa.Defense(copy.deepcopy(network), 3)
    defense, labels = dawa.Defense(hide(network), 3), reference.predict(IMAGES)
    found, expected = (dawa.run_attack(d, IMAGES, labels, attack) for d in (defense, reference))
    assert torch.equal(defense.logits(IMAGES), reference.logits(IMAGES))
    assert torch.equal(found.robust, expected.robust)
    assert all(torch.equal(before[name], value) for name, value in network.state_dict().items())
    assert all(layer.training for layer in network.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())


def test_two_closures_over_different_weights_have_different_hashes():
    def weight_hash(network):
        defense = dawa.Defense(lambda x: network(x), 3)
        return dawa.run_attack(defense, IMAGES[0], 0, steps=0).provenance.weight_hash

    assert weight_hash(linear(3)) == weight_hash(linear(3)) != weight_hash(linear(3, seed=1))


@pytest.mark.parametrize("draw", [torch.randn, lambda *size: torch.tensor(np.random.randn(*size))])
@pytest.mark.parametrize("when", ["attacked", "late"])
def test_a_model_that_draws_only_for_some_inputs_is_seeded(draw, when):
    network, images = linear(3), (IMAGES * 255).round() / 255

    def sometimes(x):
        moved = ((x * 255).round() - x * 255).abs().flatten(1).amax(1) > 0.01
        noisy = moved if when == "attacked" else (x - images[-1]).abs().flatten(1).amax(1) < 0.1
        return (
            network(x) + 3 * draw(len(x), 3).float() * noisy[:, None] if noisy.any() else network(x)
        )

    labels, outside = network(images).argmax(1), (torch.get_rng_state(), np.random.get_state()[2])
    defense = dawa.Defense(sometimes, 3)
    first, *others = (
        dawa.run_attack(each, images, labels, steps=3)
        for each in (defense, defense, dawa.Defense(sometimes, 3))
    )
    assert all(torch.equal(first.adversarial, other.adversarial) for other in others)
    assert all(torch.equal(first.accuracy, other.accuracy) for other in others)
    assert ((first.accuracy > 0) & (first.accuracy < 1)).any()
    assert torch.equal(outside[0], torch.get_rng_state())
    assert outside[1] == np.random.get_state()[2]


@pytest.mark.filterwarnings("error")
def test_a_gradient_whose_entries_sum_to_zero_is_not_zero():
    def difference(images):
        return (1 + images[:, 0, 0, :1] - images[:, 0, 0, 1:]) * torch.tensor([1.0, 0])

    assert dawa.run_attack(dawa.Defense(difference, 2), GREY, 0, steps=3).robust


def test_restarts_reach_targeted_fab():
    defense, costs = dawa.Defense(linear(2), 2), []
    subject = defense, IMAGES[0], defense.predict(IMAGES[0]), "autoattack", 1e-5
    for restarts in (1, 2):
        result = dawa.run_attack(*subject, version="custom", stages=["fab-t"], restarts=restarts)
        costs.append(int(result.gradients))
    assert costs == [100, 200]


def bench(out, *options):
    common = "--defense=cifar10/pgd-at+ducat", "--data=gallery", "--limit=4", "--steps=1"
    return run_in_process("bench", *common, "--out", out, *options)


@pytest.mark.parametrize("option", [["--c=0,2"], ["--c=0,10"], ["--norm=L2", "--eps=0,5"]])
def test_a_comma_that_could_be_decimal_or_not_is_refused(option, tmp_path):
    status, _, said = bench(tmp_path, "--attacks=dawa", *option)
    assert (status, "could be one number or several" in said) == (2, True)


def test_a_run_tunes_its_model_once(tmp_path, monkeypatch):
    tunings, speed_up = [], prepared.sped_up
    monkeypatch.setattr(prepared, "sped_up", lambda *given: tunings.append(1) or speed_up(*given))
    assert bench(tmp_path, "--attacks=pgd,dawa,audit", "--chunk=2")[0] == 0
    assert len(tunings) == 1
    assert len(list(dawa.audit_image(trap(), GREY, 0, quick=True))) == 6
    assert len(tunings) == 2


def test_an_output_that_lacks_the_symbols_gets_them_spelled():
    image = ROOT / "assets" / "gallery" / "cifar10" / "01_8.png"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    for arguments in (["--help"], [image, "--defense=cifar10/undefended"]):
        done = subprocess.run(
            command("audit", *arguments), capture_output=True, env=environment, cwd=ROOT
        )
        assert (done.returncode, b"eps" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize(
    "message", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: not enough memory"]
)
def test_every_way_of_running_out_of_memory_shrinks_the_batch(message):
    def work(rows):
        if rows.stop - rows.start > 2:
            raise RuntimeError(message)
        return rows.start

    assert Batcher(IMAGES, CPU).map(work, 7) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "reduce",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.benchmark = True",
    ],
)
def test_float32_is_true_in_both_passes_and_the_callers_settings_come_back(reduce):
    program = f"""
import torch, dawa_core as dawa
from torch.backends import cuda, cudnn, mkldnn
{reduce}
def settings():
    precisions = [part.fp32_precision for part in (cuda.matmul, cudnn.conv, mkldnn.matmul)]
    return (*precisions, cudnn.deterministic, cudnn.benchmark)
before, seen = settings(), set()
def model(images):
    seen.add(settings())
    if images.requires_grad:
        images.register_hook(lambda _: seen.add(settings()))
    return images.flatten(1) * torch.tensor([2.0, 1, 1, 1])
subject = dawa.Defense(model, 4), torch.full((1, 2, 2), 0.5), 0
dawa.run_attack(*subject, "autoattack", version="custom", stages=["apgd-ce"], restarts=1)
list(dawa.trace_attack(*subject, steps=2))
assert seen == {{("ieee", "ieee", "ieee", True, False)}}, seen
assert settings() == before
"""
    done = subprocess.run([command()[0], "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_float32_stays_true_until_the_last_thread_is_done():
    entered, released = threading.Event(), threading.Event()

    def hold():
        with reproducible(CPU):
            entered.set()
            released.wait()

    thread = threading.Thread(target=hold)
    with reproducible(CPU):
        thread.start()
        entered.wait()
    during = torch.backends.cudnn.conv.fp32_precision
    released.set()
    thread.join()
    assert (during, torch.backends.cudnn.conv.fp32_precision) == ("ieee", "tf32")


def test_a_built_in_attack_cannot_be_replaced():
    with pytest.raises(dawa.DawaError, match="built-in"):
        dawa.register_attack("DAWA", lambda logits, goal: logits[:, 0])
