"""The library on the stand-in accelerator. test_accelerator.py runs these in their own process."""

import json
import threading

import pytest
import stand_in
import torch
from stand_in import COUNT, DEVICE
from torch import nn
from toys import Wrapped, linear, random_images, small_convnet, through_numpy

import dawa_core as dawa
from dawa_core.core.threat import Threat

ATTACKS = {
    "pgd": {"steps": 3},
    "cw": {"steps": 3, "norm": "L2"},
    "mifpe": {"steps": 3},
    "dawa": {"steps": 12, "restarts": 2},
    "dawa-mt": {"steps": 3},
    "rays": {"queries": 25},
    "autoattack": {"version": "custom", "stages": ["apgd-ce"], "restarts": 1},
    "autoattack-folded": {"version": "custom", "stages": ["apgd-ce"], "restarts": 1},
    "audit": {},
}
IMAGES = random_images(6)


@pytest.fixture(autouse=True)
def _the_default_device(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")


class WithPlainAttribute(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.scale = network, torch.ones(1, 3, 1, 1)

    def forward(self, images):
        return self.network(images * self.scale)


def uncopyable(network):
    network.lock = threading.Lock()
    return network


def attack_and_count(name, module, images=IMAGES, **options):
    """The result, and how many convolutions the device computed."""
    labels, before = small_convnet(6)(IMAGES).argmax(1) % 3, COUNT["convolutions"]
    subject = dawa.Defense(module, 3), images, labels, name
    return dawa.run_attack(*subject, **ATTACKS[name] | options), COUNT["convolutions"] - before


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_runs_there_by_default_and_gives_the_cpus_verdicts(name, monkeypatch):
    # Runs of three steps depend on their start, so the CPU takes the accelerator's.
    monkeypatch.setattr(Threat, "_drawn_one_by_one", Threat._drawn_all_at_once)
    network = small_convnet(6)
    expected, strays = attack_and_count(name, network, device="cpu")
    found, convolutions = attack_and_count(name, network)
    assert (strays, expected.provenance.device) == (0, "CPU")
    assert (convolutions > 3, found.provenance.device) == (True, "sim:0")
    assert torch.equal(found.robust, expected.robust)
    assert found.adversarial.is_cpu
    assert network[0].weight.is_cpu


@pytest.mark.parametrize("name", ["dawa", "autoattack", "audit"])
@pytest.mark.parametrize("model_on", ["cpu", "sim"])
@pytest.mark.parametrize("images_on", ["cpu", "sim"])
def test_a_function_runs_there_wherever_it_and_the_images_start(name, model_on, images_on):
    expected, _ = attack_and_count(name, small_convnet(6), device="cpu")
    network = small_convnet(6).to(model_on)
    found, convolutions = attack_and_count(name, lambda x: network(x), IMAGES.to(images_on))
    assert (convolutions > 10, found.provenance.device) == (True, "sim:0")
    assert found.robust.tolist() == expected.robust.tolist()
    assert found.adversarial.device.type == found.robust.device.type == images_on
    assert network[0].weight.device.type == model_on


@pytest.mark.parametrize("wrap", [WithPlainAttribute, uncopyable])
def test_what_module_to_cannot_move_is_carried_along(wrap):
    found, convolutions = attack_and_count("dawa", wrap(small_convnet(6)))
    assert (convolutions > 12, found.provenance.device) == (True, "sim:0")


def test_a_function_over_bare_tensors_on_the_device():
    weight = linear(3)[1].weight.detach().to(DEVICE)
    defense = dawa.Defense(lambda x: (x.flatten(1) - 0.5) @ weight.T, 3)
    found = dawa.run_attack(defense, IMAGES, defense.predict(IMAGES), eps=0.5, steps=3)
    assert (found.provenance.device, bool(found.verdict.broken.all())) == ("sim:0", True)


@pytest.mark.parametrize(
    "module",
    [
        Wrapped(small_convnet(6), before=through_numpy),
        lambda x: torch.from_numpy(x.cpu().numpy().reshape(len(x), -1)[:, :6]).to(x.device),
    ],
    ids=["needs the CPU", "computes outside torch"],
)
def test_a_model_that_cannot_run_there_is_recorded_as_on_the_cpu(module):
    with pytest.warns(dawa.DawaWarning, match="cannot run on sim:0"):
        assert attack_and_count("rays", module)[0].provenance.device == "CPU"


def test_a_model_on_the_device_can_be_attacked_on_the_cpu():
    assert (
        attack_and_count("dawa", small_convnet(6).to(DEVICE), device="cpu")[0].provenance.device
        == "CPU"
    )


def test_a_randomized_model_that_rejects_and_has_a_smooth_output():
    noisy = Wrapped(linear(4), before=lambda x: x + 0.001 * torch.randn_like(x))
    defense = dawa.Defense(noisy, outputs=[0, 1, 2, None], smooth=linear(4))
    labels = linear(4)(IMAGES)[:, :3].argmax(1)
    found = dawa.run_attack(defense, IMAGES, labels, eps=0.5, steps=5, eot=3)
    assert (found.provenance.device, found.robust_accuracy) == ("sim:0", 0)


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_between_drops_an_iteration_never_waits_and_always_issues_the_same_work(norm):
    waits, work = [], []

    def watched(logits, goal):
        waits.append(COUNT["waits"])
        work.append(stand_in.CALLS)
        stand_in.CALLS = []
        return -goal.layout.margin(logits, goal.labels)

    dawa.register_attack("watched", watched)
    defense, options = dawa.Defense(small_convnet(6), 3), {"norm": norm, "early_stop": False}
    dawa.run_attack(defense, IMAGES, defense.predict(IMAGES), "watched", 0.05, 10, **options)
    stand_in.CALLS = None
    assert (len(waits), len(set(waits[1:]))) == (10, 1)
    assert len(work[2]) > 20
    assert all(calls == work[2] for calls in work[3:])


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("image_on", ["cpu", "sim"])
def test_a_traced_step_waits_once(image_on, norm):
    defense = dawa.Defense(small_convnet(6), 3)
    trace = dawa.trace_attack(defense, IMAGES[0].to(image_on), 0, steps=5, norm=norm)
    options = {"steps": 5, "norm": norm, "device": "cpu", "start": next(trace).image}
    expected = list(dawa.trace_attack(defense, IMAGES[0], 0, **options))
    for same in expected[1:]:
        before, step = COUNT["waits"], next(trace)
        assert COUNT["waits"] - before == 1
        assert step.image.device.type == image_on
        assert step.margin == pytest.approx(same.margin, abs=1e-5)  # Only rounding differs.


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_starts_are_drawn_there_without_a_wait_and_each_from_its_own_image(norm):
    threat, images = Threat(norm, 0.1), random_images(500, low=0.2, high=0.8).to(DEVICE)
    before, start = COUNT["waits"], threat.random_start(images, 0, 0)
    assert COUNT["waits"] == before
    assert torch.equal(threat.random_start(images[7:9], 0, 0), start[7:9])
    found, by_seed, by_restart, on_cpu = (
        (threat.random_start(x, *numbers) - x).cpu().flatten(1)
        for x, numbers in [
            (images, (0, 0)),
            (images, (1, 0)),
            (images, (0, 1)),
            (images.cpu(), (0, 0)),
        ]
    )
    shares = torch.linspace(0.05, 0.95, 10)
    # 24,000 values place a quantile to about 1% of their spread, and a correlation to 0.007.
    assert torch.allclose(found.quantile(shares), on_cpu.quantile(shares), atol=0.06 * found.std())
    assert torch.isclose(found.norm(dim=1).mean(), on_cpu.norm(dim=1).mean(), rtol=0.015)
    for other in (by_seed, by_restart, found.roll(1, 0), found.roll(1, 1)):
        assert torch.stack([found.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 0.03


def test_rays_waits_only_every_tenth_query():
    def waits(queries):
        before = COUNT["waits"]
        attack_and_count("rays", small_convnet(6), queries=queries, early_stop=False)
        return COUNT["waits"] - before

    waits(1)
    assert waits(120) - waits(20) == 10


@pytest.mark.parametrize("name", ["rays", "autoattack"])
def test_the_other_traces(name):
    defense = dawa.Defense(linear(6), 3)
    subject = defense, IMAGES[0], defense.predict(IMAGES[0]), name, 0.3
    found, expected = (
        dawa.trace_attack(*subject, device=device, **ATTACKS[name]) for device in (None, "cpu")
    )
    assert [step.state for step in found] == [step.state for step in expected] != []
    assert found.result.robust == expected.result.robust


@pytest.mark.parametrize("images_on", ["cpu", "sim"])
def test_a_report_is_saved_and_a_target_is_reached(images_on, tmp_path):
    defense = dawa.Defense(linear(6), 3)
    labels = defense.predict(IMAGES)
    subject = defense, IMAGES.to(images_on), labels
    report = dawa.run_audit(*subject)
    record = json.loads(report.save(tmp_path).with_name("audit.json").read_text())
    assert record["per_image"]["robust"] == report.robust.tolist()
    assert (record["provenance"]["device"], len(record["fragile"])) == ("sim:0", 6)
    assert dawa.run_attack(*subject, eps=0.4, steps=5, target=(labels + 1) % 3).targeted == (
        6,
        6,
        6,
    )
