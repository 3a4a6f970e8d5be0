import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import EPS, GREY, distance_to_boundary, linear, random_images, small_convnet, trap

import dawa_core as dawa
from dawa_core import State
from dawa_core.attacks import loop
from dawa_core.attacks.dawa import untargeted_loss
from dawa_core.backends.model import TorchModel
from dawa_core.core.calling import SafeCall
from dawa_core.core.threat import Threat
from dawa_core.support.batching import Batcher

LOOP_ATTACKS = ["pgd", "cw", "mifpe", "dawa", "dawa-mt"]


@pytest.mark.parametrize(("norm", "dual"), [("Linf", 1), ("L2", 2)])
@pytest.mark.parametrize(
    ("attack", "classes"), [*((name, 2) for name in LOOP_ATTACKS), ("dawa-mt", 4), ("audit", 10)]
)
def test_on_a_linear_model_it_succeeds_just_above_the_boundary_and_fails_below(
    attack, classes, norm, dual
):
    module = linear(classes)
    defense = dawa.Defense(module, classes)
    for image in random_images(2, low=0.4, high=0.6):
        distance, label = distance_to_boundary(module, image, dual), defense.predict(image)
        factors = (0.99, 1.3 if (attack, classes) == ("dawa-mt", 4) else 1.01)
        below, above = (
            dawa.run_attack(defense, image, label, attack, distance * f, 30, norm=norm)
            for f in factors
        )
        assert (below.robust, above.robust) == (True, False)


@pytest.mark.parametrize("attack", ["pgd", "cw", "mifpe"])
def test_blind_attacks_end_in_the_sink(attack):
    *_, last = dawa.trace_attack(trap(), GREY, 0, attack)
    assert (last.state, last.output, last.prediction) == (State.SINK, 2, 0)


def test_dawa_breaks_the_trap_exactly_when_it_can_be_broken():
    assert not dawa.run_attack(trap(lift=25), GREY, 0).robust
    assert dawa.run_attack(trap(lift=17), GREY, 0).robust  # 0.2 + 17 ε = 0.733


def test_the_update_is_the_published_one():
    defense, image, steps, nu = dawa.Defense(small_convnet(6), 3), random_images(1), 5, 0.6
    goal = dawa.Goal.of(dawa.Layout.with_dummies(3), torch.tensor([1]))
    found = [s.image for s in dawa.trace_attack(defense, image[0], 1, steps=steps, nu=nu)]

    def project(point):
        return point.clamp(image - EPS, image + EPS).clamp(0, 1)

    point = previous = found[0][None]
    for i in range(steps):
        leaf = point.clone().requires_grad_()
        (slope,) = torch.autograd.grad(untargeted_loss(defense.module(leaf), goal), leaf)
        stepped = project(point + EPS * (1 + math.cos(math.pi * i / steps)) * slope.sign())
        share = nu if i else 1
        momentum = (1 - share) * (point - previous)
        point, previous = project(point + share * (stepped - point) + momentum), point
        assert torch.allclose(point[0], found[i + 1], atol=1e-6)


@given(
    st.sampled_from(LOOP_ATTACKS),
    st.sampled_from(["Linf", "L2"]),
    st.floats(0, 0.9),
    st.integers(0, 99),
)
def test_every_iterate_is_in_budget(attack, norm, eps, seed):
    defense, image = dawa.Defense(small_convnet(6), 3), random_images(1, seed=seed)[0].round()
    order = math.inf if norm == "Linf" else 2
    for step in dawa.trace_attack(defense, image, 0, attack, eps, 3, seed, norm=norm, restarts=2):
        assert (step.image - image).norm(order) <= eps + 1e-6
        assert 0 <= step.image.min() <= step.image.max() <= 1


def test_a_trace_goes_past_its_success_and_describes_each_step(flagship, gallery):
    images, labels = gallery
    batch = dawa.run_attack(flagship, images, labels, steps=20)
    row = int(((batch.success_at > 0) & (batch.success_at < 4)).nonzero()[0])
    trace, y = dawa.trace_attack(flagship, images[row], labels[row], steps=20), int(labels[row])
    steps = list(trace)
    assert [step.iteration for step in steps] == list(range(21))
    (success,) = [step for step in steps if step.first_success]
    assert success is next(step for step in steps if step.broken)
    assert success.iteration == batch.success_at[row]
    assert torch.equal(trace.result.adversarial, success.image)
    for step in steps:
        z = flagship.logits(step.image)
        others = torch.cat([z[:y], z[y + 1 : y + 10], z[y + 11 :]])
        expected = z[y], z[y + 10], others.max(), torch.sigmoid(2 * (z[y] - z[y + 10]))
        found = step.z_true, step.z_dummy, step.runner_up, step.alpha
        assert found == pytest.approx([value.item() for value in expected], abs=1e-4)
        assert step.linf == (step.image - images[row]).abs().max().item()
        assert step.prediction == z.argmax() % 10


def test_with_no_success_the_result_is_the_lowest_margin():
    trace = dawa.trace_attack(trap(lift=5), GREY, 0, steps=12)
    lowest = min(trace, key=lambda step: step.margin)
    assert torch.equal(trace.result.adversarial, lowest.image)
    assert trace.result.success_at == -1


def test_a_trace_is_lazy_and_leaks_no_grad_mode():
    calls = []
    defense = dawa.Defense(lambda x: calls.append(1) or trap().module(x), 2)
    trace = dawa.trace_attack(defense, GREY, 0)
    next(trace)
    before = len(calls)
    next(trace)
    assert len(calls) == before + 1
    assert torch.is_grad_enabled()


def test_a_model_without_dummies_has_no_dummy_logit(undefended, gallery):
    step = next(dawa.trace_attack(undefended, gallery[0][0], 3))
    assert (step.z_dummy, step.alpha) == (None, 1)


def test_a_trace_and_a_batch_start_alike_and_seeds_repeat():
    defense, images = dawa.Defense(linear(3), 3), random_images(5)
    labels = defense.predict(images)
    starts = dawa.run_attack(defense, images, labels, steps=0, seed=7).adversarial
    assert torch.equal(
        next(dawa.trace_attack(defense, images[3], labels[3], seed=7)).image, starts[3]
    )
    first, again, other = (
        dawa.run_attack(defense, images, labels, steps=2, seed=seed).adversarial
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_broken_images_leave_the_batch():
    sizes, module, images = [], linear(2), random_images(40)
    defense = dawa.Defense(lambda x: sizes.append(len(x) * x.requires_grad) or module(x), 2)
    result = dawa.run_attack(defense, images, defense.predict(images), steps=20)
    assert 0 < result.robust.sum() < 40
    assert set(sizes) <= {0, 1, 2, 4, 8, 16, 24, 32, 40}
    assert result.gradients.sum() <= sum(sizes) < result.gradients.sum() + 8 * 20
    assert (result.gradients[result.robust] == 20).all()
    assert (result.gradients[~result.robust] == result.success_at[~result.robust] + 1).all()


def test_dropping_less_often_as_on_a_gpu_gives_the_same_result(monkeypatch):
    defense, images = dawa.Defense(linear(6), 3), random_images(40)
    labels = defense.predict(images)
    eager = dawa.run_attack(defense, images, labels, steps=25)
    monkeypatch.setattr(loop, "drop_interval", lambda _: 10)
    patient = dawa.run_attack(defense, images, labels, steps=25)
    assert torch.equal(eager.success_at, patient.success_at)
    assert torch.equal(eager.gradients, patient.gradients)
    assert torch.allclose(eager.adversarial, patient.adversarial, atol=1e-6)


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_an_iteration_never_reads_a_value_back(norm):
    """Meta tensors have no values, so whatever would make a GPU wait raises here."""
    images, layout = random_images(5).to("meta"), dawa.Layout.with_dummies(3)
    model = TorchModel(
        SafeCall(small_convnet(6).to("meta"), images.device), layout, Batcher(images, images.device)
    )
    goal = dawa.Goal.of(layout, torch.zeros(5, dtype=torch.long, device="meta"))
    ascent = loop.Ascent(model, Threat(norm), images, images, goal, untargeted_loss, 3, drops=False)
    iterates = list(ascent)
    assert [iterate.images.is_meta for iterate in iterates] == [True] * 4


def test_dawa_mt_aims_at_the_likeliest_classes_in_turn():
    defense, image = dawa.Defense(linear(24), 12), random_images(1)[0]
    label = defense.predict(image)
    stages = [s.stage for s in dawa.trace_attack(defense, image, label, "dawa-mt", 1e-5, 1)]
    assert stages[::2] == ["untargeted", *(f"target {n}" for n in range(1, 10))]


def test_a_target_draws_the_attack_to_that_class():
    defense, image = dawa.Defense(linear(10), 5), random_images(1, low=0.4, high=0.6)[0]
    label = int(defense.predict(image))
    for target in set(range(5)) - {label}:
        *_, last = dawa.trace_attack(defense, image, label, eps=0.3, steps=10, target=target)
        assert last.prediction == target
    with pytest.raises(dawa.DawaError, match="true class"):
        dawa.run_attack(defense, image, label, target=label)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "dawaa"}, "Did you mean dawa"),
        ({"steps": -1}, "steps must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"nu": 2}, "from 0 to 1"),
        ({"c": math.nan}, "c must be"),
        ({"queries": 5}, "no option queries"),
        ({"norm": "L1"}, "Linf or L2"),
        ({"device": "tpu"}, "No device"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(dawa.DawaError, match=message):
        dawa.run_attack(trap(), GREY, 0, **options)
