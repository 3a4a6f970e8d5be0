"""The audit on any output layout: exact answers, detectors, and the stop when none was given."""

import math
import re
import sys

import numpy as np
import pytest
import torch
from layout_toys import CLASSES, LAYOUTS, PLAIN, SHAPE, prototype_images, prototype_model, shuffled
from scipy.optimize import linprog
from torch import nn
from toys import EPS, Wrapped, linear, random_images, seeded

import dawa_core as dawa
from dawa_core import cli
from dawa_core.core.layout import Layout
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import BUNDLED
from dawa_core.models.outputs.check import check_default_layout

IMAGES, LABELS = prototype_images(120)


def exact_distance(module, image, label, outputs):
    """The least L∞ change at which a wrong output passes every safe one.

    With one safe output that is its lead over the L1 norm of the difference of their weights.
    With more it is a linear program in the change and its size.
    """
    logits, weight = module(image[None])[0].detach().numpy(), module[1].weight.detach().numpy()
    safe = [output for output, meaning in enumerate(outputs) if meaning in (label, None)]
    size = weight.shape[1]
    within = np.c_[np.r_[np.eye(size), -np.eye(size)], -np.ones(2 * size)]

    def distance(wrong):
        passes = np.c_[weight[safe] - weight[wrong], np.zeros(len(safe))]
        limits = np.r_[logits[wrong] - logits[safe], np.zeros(2 * size)]
        return linprog(np.eye(size + 1)[-1], np.r_[passes, within], limits, bounds=(None, None)).fun

    return min(distance(wrong) for wrong in range(len(outputs)) if wrong not in safe)


@pytest.mark.parametrize(
    "outputs",
    [
        [2, 0, 1],
        [1, 2, 0, 0, 2, 1],
        [0, 0, 0, 1, 2, 1],
        [0, 1, 2, None],
        [None, 1, 0, None, 2, 0, 1],
    ],
    ids=str,
)
def test_a_linear_model_breaks_just_above_its_exact_distance_and_not_below(outputs):
    module = linear(len(outputs))
    defense, images = dawa.Defense(module, outputs=outputs), random_images(12, low=0.4, high=0.6)
    labels = defense.predict(images)
    for image, label in list(zip(images[labels >= 0], labels[labels >= 0].tolist(), strict=True))[
        :4
    ]:
        exact = exact_distance(module, image, label, outputs)
        # Sign steps only approach a point where two safe outputs tie, hence the 2%.
        below, above = (dawa.run_audit(defense, image, label, k * exact) for k in (0.999, 1.02))
        assert (below.robust.item(), above.robust.item()) == (True, False)


def test_rearranging_the_outputs_with_their_layout_changes_no_verdict(flagship, gallery):
    order = shuffled([*range(20), 3, 8, 18, 16])
    module = Wrapped(flagship.module, after=lambda logits: logits[:, order])
    rearranged = dawa.Defense(module, outputs=[output % 10 for output in order])
    # Rounding decides an image that lies on the boundary, so ε goes where none is near it.
    distances = dawa.find_smallest_eps(flagship, *gallery).eps.sort().values
    distances = distances[(distances > EPS / 2) & (distances < 2 * EPS)]
    widest = int((distances[1:] / distances[:-1]).argmax())
    eps = float(distances[widest : widest + 2].mean())
    before, after = (dawa.run_audit(each, *gallery, eps).robust for each in (flagship, rearranged))
    assert before.any()
    assert torch.equal(before, after)


def doubt(_, logits):
    return 1 - logits.softmax(1).amax(1)


def survivors_by_hand(defense, images, labels, steps=12):
    """PGD on the probability of each of the two likeliest wrong classes, among all outputs."""
    clean = defense.module(images)
    standing = clean.argmax(1) == labels
    for targets in clean[:, :10].scatter(1, labels[:, None], -math.inf).topk(2).indices.T:
        attacked = images.clone()
        for step in range(steps):
            logits = defense.module(attacked.requires_grad_())
            standing &= (logits.argmax(1) == labels) | (logits.argmax(1) == 10)
            (gradient,) = torch.autograd.grad(
                nn.functional.cross_entropy(logits, targets), attacked
            )
            moved = attacked.detach() - EPS * (1 - step / steps) * gradient.sign()
            attacked = moved.clamp(images - EPS, images + EPS).clamp(0, 1)
    return standing


@pytest.mark.parametrize("kind", ["reject output", "detector"])
def test_the_audit_breaks_all_that_an_attack_by_hand_does(kind, gallery):
    if kind == "detector":
        defense = dawa.add_detector(dawa.load_defense("cifar10/pgd-at"), doubt, 0.7)
    else:
        defense = dawa.load_defense("cifar10/pgd-at+reject")
    by_hand, audit = survivors_by_hand(defense, *gallery), dawa.run_audit(defense, *gallery)
    assert by_hand.sum() < (defense.predict(gallery[0]) == gallery[1]).sum()
    assert audit.robust.any()
    assert not audit.black_box_bound
    assert not (audit.robust & ~by_hand).any()


@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
@pytest.mark.parametrize("name", ["plain", "shuffled"])
def test_a_detector_rejects_exactly_the_scores_above_its_threshold(name, scale):
    def score(images, _):
        return scale * images[:, 0, 0, 0]

    plain = dawa.Defense(prototype_model(LAYOUTS[name]), outputs=LAYOUTS[name])
    threshold = score(IMAGES, None).median()
    expected = plain.predict(IMAGES).masked_fill(score(IMAGES, None) > threshold, -1)
    assert torch.equal(dawa.add_detector(plain, score, threshold).predict(IMAGES), expected)


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_the_audit_slips_past_a_detector_in_any_units(scale):
    """The detector allows the first pixel 0.01, so the second must make up the rest of the lead."""

    def classifier(images):
        change = images.flatten(1) - 0.5
        return torch.stack([0 * change[:, 0] + 1, 40 * change[:, 0] + 20 * change[:, 1]], 1)

    def score(images, _):
        return scale * (images[:, 0, 0, 0] - 0.5)

    plain, grey = dawa.Defense(classifier, 2, input_shape=(1, 2, 2)), torch.full((1, 2, 2), 0.5)
    guarded = dawa.add_detector(plain, score, scale * 0.01)
    assert [dawa.run_audit(guarded, grey, 0, eps).robust.item() for eps in (0.029, 0.032)] == [1, 0]


@pytest.mark.parametrize(
    ("score", "threshold", "message"),
    [(0.5, 0.5, "a function"), (doubt, math.nan, "finite"), (lambda _, z: z, 0.5, "one number")],
)
def test_a_detector_that_cannot_work_is_refused(score, threshold, message):
    plain = dawa.Defense(prototype_model(PLAIN), outputs=PLAIN)
    with pytest.raises(dawa.DawaError, match=message):
        dawa.add_detector(plain, score, threshold).predict(IMAGES)


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("shuffled", CLASSES),
        ("shuffled-dummies", CLASSES),
        ("interleaved", CLASSES),
        ("dummies", 2 * CLASSES),
        ("shuffled", 2 * CLASSES),
        ("reject", CLASSES + 1),
    ],
)
def test_an_undeclared_layout_stops_the_audit_with_the_words_to_give(name, declared):
    model = prototype_model(LAYOUTS[name])
    with pytest.raises(dawa.DawaError, match="contradict") as stop:
        dawa.run_audit(dawa.Defense(model, declared), IMAGES, LABELS)
    python, flag = re.search(r"Give outputs=(.*) or --outputs (\S*\w)", str(stop.value)).groups()
    assert eval(python) == list(Layout.of(flag).outputs) == LAYOUTS[name]
    # A layout that was given is never questioned, and one image shows nothing.
    given = dawa.Defense(model, outputs=Layout.default(declared, len(LAYOUTS[name])))
    check_default_layout(given, IMAGES.__getitem__, LABELS)
    dawa.run_audit(dawa.Defense(model, declared), IMAGES[0], LABELS[0])


def test_the_gallery_stops_a_real_sink_that_was_declared_as_classes(gallery):
    for method, width, flag in [("ducat", 20, "0-9,0-9"), ("reject", 11, "0-9,reject")]:
        module = dawa.load_defense(f"cifar10/pgd-at+{method}").module
        with pytest.raises(dawa.DawaError, match=f"--outputs {flag}, with 10 classes"):
            dawa.run_audit(dawa.Defense(module, width), *gallery)


@pytest.mark.parametrize("name", [name for name in BUNDLED if "+reject" not in name])
def test_no_bundled_network_is_stopped_under_the_default_layout(name):
    bundled, data = dawa.load_defense(name), load_gallery(name.partition("/")[0])
    undeclared = dawa.Defense(bundled.module, bundled.num_classes, input_shape=(3, 32, 32))
    for below in (bundled.num_classes, 9 * bundled.num_classes // 10, bundled.num_classes // 2):
        rows = data.labels < below
        check_default_layout(undeclared, data.images()[rows].__getitem__, data.labels[rows])


def test_an_output_that_only_ever_comes_second_is_no_reject():
    def only_the_winner_is_true(images):
        logits = prototype_model(LAYOUTS["dummies"])(images)
        decoy = torch.arange(logits.shape[1]).to(logits) / 100
        return nn.functional.one_hot(logits.argmax(1), logits.shape[1]) + decoy

    defense = dawa.Defense(only_the_winner_is_true, CLASSES, input_shape=SHAPE)
    check_default_layout(defense, IMAGES.__getitem__, LABELS)


@pytest.mark.parametrize(
    "classes", [range(10), range(0, 500, 5), [0, 217, 482, 491, 497, 566, 701]]
)
def test_a_subset_of_1000_classes_is_not_stopped_and_costs_one_pass(classes):
    """Each class has a look-alike, as ImageNet's breeds do."""
    kinds = torch.randn(500, 192, generator=seeded(0)).repeat_interleave(2, 0)
    weights, seen = kinds + 0.5 * torch.randn(1000, 192, generator=seeded(1)), []

    def model(images):
        seen.append((len(images), images.requires_grad))
        return (images.flatten(1) - 0.5) @ weights.T

    labels = torch.tensor(list(classes)).repeat(20)[:100]
    defense = dawa.Defense(model, 1000, input_shape=SHAPE)
    assert not defense.has_dummies
    seen.clear()
    images = 0.5 + 0.05 * weights[labels].view(-1, *SHAPE)
    check_default_layout(defense, images.__getitem__, labels)
    assert (sum(rows for rows, _ in seen), any(tracked for _, tracked in seen)) == (100, False)


def test_a_benchmark_stops_before_it_makes_a_run_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "twenty_classes.py").write_text(
        "import dawa_core as dawa\n"
        "def build():\n"
        "    return dawa.Defense(dawa.load_defense('cifar10/pgd-at+ducat').module, 20)\n"
    )
    data = load_gallery("cifar10")
    np.savez(tmp_path / "set.npz", images=data.pixels.numpy(), labels=data.labels.numpy())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    command = "dawa bench --defense twenty_classes:build --size 32 --data set.npz --out run"
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "--outputs 0-9,0-9" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
