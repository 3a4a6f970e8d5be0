"""The audit behind tricks. On a linear network, the right answer is known in closed form."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from toys import Wrapped, linear, random_images, seeded, small_convnet

import dawa_core as dawa
from dawa_core.audit import doubting, searching
from dawa_core.audit.opening.survey import Survey
from dawa_core.audit.opening.view import View
from dawa_core.audit.run import Audit
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.scores import read_scores
from dawa_core.cli.bench import bench
from dawa_core.core.calling import SafeCall, as_module
from dawa_core.core.layout import Layout
from dawa_core.models.disguises import DISGUISES

SHAPE, EPS = (3, 10, 10), 0.008
NETWORK = linear(3, SHAPE).requires_grad_(False)
WEIGHT, BIAS = NETWORK[1].weight, NETWORK[1].bias
HIDDEN = {"zero-gradient", "misleading-gradient"}


def distances(images):
    logits = NETWORK(images)
    top = logits.argmax(1)
    lead, slope = logits.amax(1, keepdim=True) - logits, (WEIGHT[top, None] - WEIGHT).abs().sum(2)
    return (lead / slope).nan_to_num(9).amin(1)


def _clear_cases():
    """Four that break and four that hold, none so close that a slight change would decide it."""
    images = (random_images(200, SHAPE, low=0.2, high=0.8) * 255).round() / 255
    share = distances(images) / EPS
    return torch.cat([images[(share > 0.3) & (share < 0.6)][:4], images[share > 1.6][:4]])


IMAGES = _clear_cases()
LABELS, HOLDS = NETWORK(IMAGES).argmax(1), distances(IMAGES) > EPS


@pytest.fixture(autouse=True)
def _short_black_box(monkeypatch):
    monkeypatch.setattr(doubting, "QUERIES", 60)
    monkeypatch.setattr(doubting, "_CHECK_QUERIES", 20)


def audit(model, labels=LABELS):
    defense = model if isinstance(model, dawa.Defense) else dawa.Defense(model, 3)
    return dawa.run_audit(defense, IMAGES, labels, EPS)


def codes(report):
    return {finding.code for finding in report.findings}


def one_hot(logits):
    return F.one_hot(logits.argmax(1), logits.shape[1]).float()


def behind(name):
    return dawa.disguise(dawa.Defense(NETWORK, 3), name)


@pytest.mark.parametrize(
    "name",
    [
        *("reversed-margin", "rounding", "input-ripple", "score-ripple", "side-ripple"),
        *("one-hot", "saturated", "decoy", "no-grad", "false-backward"),
    ],
)
def test_a_disguise_changes_no_verdict_and_is_named(name):
    report = audit(behind(name))
    assert torch.equal(report.robust, HOLDS)
    assert codes(report) & HIDDEN
    assert not report.black_box_bound


@pytest.mark.parametrize("name", DISGUISES)
def test_every_disguise_opens_to_a_gradient_that_decides_as_the_model_does(name):
    # A reject output comes after the model's own, whose number must then be known.
    known = {"input_shape": (3, 16, 16)} if DISGUISES[name].rejects else {}
    disguised = dawa.disguise(dawa.Defense(small_convnet(3), 3, **known), name)
    images = F.interpolate(random_images(4, (3, 2, 2)), 16, mode="bilinear")
    opened = dawa.see_through(disguised, images)
    point = images.clone().requires_grad_()
    assert torch.autograd.grad(opened.logits(point)[:, 0].sum(), point)[0].any()
    if not disguised.call(images).draws:
        assert torch.equal(opened.predict(images), disguised.predict(images))


def enlarged_by_pillow(images):
    levels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
    pictures = [Image.fromarray(each).resize((20, 20), Image.NEAREST) for each in levels]
    larger = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    return F.conv2d(larger, WEIGHT.view(3, *SHAPE).repeat_interleave(2, 2).repeat_interleave(2, 3))


def in_bgr_and_mirrored(images):
    turned = torch.from_numpy(images.detach().numpy()[:, ::-1, :, ::-1].copy())
    return F.conv2d(turned, WEIGHT.view(3, *SHAPE).flip(1, 3), BIAS).flatten(1)


def turned_and_shifted(images):
    moved = np.roll(np.rot90(images.detach().numpy(), 1, (2, 3)), (2, -3), (2, 3))
    return F.conv2d(torch.from_numpy(moved), MOVED, BIAS).flatten(1)


def padded_by_numpy(images):
    padded = np.pad(images.detach().numpy(), [(0, 0), (0, 0), (1, 2), (3, 0)], mode="edge")
    return F.conv2d(torch.from_numpy(padded), PADDED, BIAS).flatten(1)


def purified_in_place(images):
    point = images.detach().clone().requires_grad_()
    for _ in range(2):
        with torch.enable_grad():
            NETWORK(point).amax(1).sum().backward()
        point.data = point.data + 1e-5 * point.grad.sign()
        point.data.clamp_(0, 1)
    return NETWORK(point.detach())


def into_a_buffer(images):
    filled = torch.empty(images.shape)
    for row, image in enumerate(images):
        filled[row] = image.detach()
    return one_hot(NETWORK(filled))


def in_inference_mode(images):
    with torch.inference_mode():
        return NETWORK(images).clone()


def with_a_hook(images):
    if images.requires_grad:
        images.register_hook(torch.neg)
    return NETWORK(images)


def cut_in_the_middle(images):
    features = F.linear(images.flatten(1), torch.eye(300) * 2)
    return F.linear(torch.from_numpy(features.detach().numpy() / 2), WEIGHT, BIAS)


def only_when_in_doubt(images):
    logits = NETWORK(images)
    top = logits.topk(2).values
    return torch.where(top[:, :1] - top[:, 1:] < 0.5, one_hot(logits), logits)


def three_networks_vote(images):
    return sum(one_hot(F.linear(images.flatten(1), WEIGHT * n, BIAS * n)) for n in SCALES)


SCALES = (1, 2, 3)
MOVED = WEIGHT.view(3, *SHAPE).rot90(1, (2, 3)).roll((2, -3), (2, 3))
PADDED = F.pad(WEIGHT.view(3, *SHAPE), (3, 0, 1, 2))
EXPORTED = torch.export.export(
    NETWORK, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
).module()
OTHER_TRICKS = {
    "functional": lambda x: one_hot(x.flatten(1) @ WEIGHT.T + BIAS),
    "exported": lambda x: one_hot(EXPORTED(x.detach())),
    "one by one": lambda x: torch.cat([one_hot(NETWORK(image[None])) for image in x]),
    "distances": lambda x: one_hot(-F.linear(x.flatten(1), -WEIGHT, -BIAS)),
    "other order": lambda x: one_hot(F.linear(x.flatten(1), WEIGHT.flip(0), BIAS.flip(0)).flip(1)),
    "some outputs": lambda x: one_hot(
        F.linear(x.flatten(1), torch.cat([-WEIGHT, WEIGHT]), torch.cat([-BIAS, BIAS]))[:, 3:]
    ),
    "matrix after": lambda x: one_hot(NETWORK(x)) @ torch.eye(3),
    "lookup table": lambda x: NETWORK(torch.linspace(0, 1, 4096)[(x * 4095).long()]),
    "scores in numpy": lambda x: torch.from_numpy(np.tanh(NETWORK(x).detach().numpy() / 50)),
    "larger": lambda x: enlarged_by_pillow(x).flatten(1) / 4 + BIAS,
    **{
        trick.__name__: trick
        for trick in (
            *(in_bgr_and_mirrored, into_a_buffer, in_inference_mode, with_a_hook),
            *(cut_in_the_middle, only_when_in_doubt, three_networks_vote),
            *(turned_and_shifted, padded_by_numpy, purified_in_place),
        )
    },
}


@pytest.mark.parametrize("name", OTHER_TRICKS)
def test_tricks_that_no_disguise_uses_are_opened_too(name):
    report = audit(OTHER_TRICKS[name])
    assert torch.equal(report.robust, HOLDS)
    assert codes(report) & {*HIDDEN, "post-processing"}
    assert not report.black_box_bound


def test_dummies_that_are_folded_away_inside_get_their_own_runs():
    """Only the dummy of class 1 can be reached, and it starts behind class 1 itself."""
    weight = 1e-3 * torch.randn(4, 300, generator=seeded(0))
    weight[3] = 1
    head = nn.Linear(300, 4).requires_grad_(False)
    head.weight.copy_(weight), head.bias.copy_(torch.tensor([1, 0.5, -9, -151]))
    folded = Wrapped(head, lambda x: x.flatten(1), lambda z: z.view(-1, 2, 2).amax(1))
    report = dawa.run_audit(dawa.Defense(folded, 2), torch.full(SHAPE, 0.5), 0, EPS)
    assert not report.robust
    assert (report.anatomy.core_outputs, report.anatomy.outputs) == (4, 2)


def test_votes_that_agree_on_clean_images_are_still_known_to_be_random():
    report = dawa.run_audit(behind("noisy-vote"), IMAGES[4:6], LABELS[4:6], 0.03)
    assert "randomized" in codes(report)
    assert report.anatomy.calls == 5
    assert report.robust_accuracy < 0.5


def test_the_finding_names_the_part_and_what_a_standard_attack_leaves():
    (finding,) = audit(behind("reversed-margin")).findings
    assert "post-processing (topk, floor" in finding.evidence
    assert "left 8 standing, and the audit 4" in finding.evidence
    (finding,) = audit(behind("jpeg")).findings
    assert "pre-processing (detach, round, NumPy)." in finding.evidence
    assert "would report the clean accuracy" in finding.evidence


def test_a_plain_model_is_its_own_core():
    defense = dawa.Defense(Wrapped(NETWORK, before=lambda x: (x - 0.5) / 2 * 2 + 0.5), 3)
    report = audit(defense)
    assert (report.findings, report.anatomy.layers, report.anatomy.after) == ([], 1, ())
    assert dawa.see_through(defense, IMAGES) is defense


def walled(defense):
    """In another thread, which shows no more of it than another process would."""

    def run(images, weights=None):
        point = images.detach().requires_grad_()
        scores = defense.module(point)
        if weights is None:
            return scores.detach()
        return (
            torch.autograd.grad(scores, point, weights)[0] if scores.requires_grad else 0 * images
        )

    def ask(*tensors):
        with ThreadPoolExecutor(1) as elsewhere:
            return elsewhere.submit(run, *tensors).result()

    class Remote(torch.autograd.Function):
        @staticmethod
        def forward(context, images):
            context.images = images
            return ask(images)

        @staticmethod
        def backward(context, weights):
            return ask(context.images, weights)

    return dawa.Defense(lambda images: Remote.apply(images), 3)


@pytest.mark.parametrize(
    "name", ["reversed-margin", "input-ripple", "side-ripple", "decoy", "false-backward", "one-hot"]
)
def test_behind_a_wall_no_trick_is_silent(name):
    report = audit(walled(behind(name)))
    assert report.anatomy is None
    assert report.black_box_bound
    assert codes(report) & HIDDEN


def test_behind_a_wall_a_sound_gradient_is_trusted_and_a_reversed_one_is_turned():
    wall = walled(dawa.Defense(NETWORK, 3))
    honest = audit(wall)
    assert (honest.findings, honest.black_box_bound) == ([], False)
    assert torch.equal(honest.robust, HOLDS)
    assert torch.equal(audit(walled(dawa.Defense(with_a_hook, 3))).robust, HOLDS)
    with pytest.raises(dawa.DawaError, match="no torch network"):
        dawa.see_through(wall, IMAGES)


@pytest.mark.parametrize("attack", ["pgd", "dawa", "autoattack"])
def test_any_attack_can_follow_the_opened_model(attack):
    disguised = behind("no-grad")
    options = {"version": "custom", "stages": ["apgd-ce"]} if attack == "autoattack" else {}
    opened = dawa.see_through(disguised, IMAGES)
    found = dawa.run_attack(opened, IMAGES, LABELS, attack, EPS, **options).adversarial
    assert torch.equal(dawa.verify(disguised, IMAGES, LABELS, found, EPS).robust, HOLDS)
    *_, last = dawa.trace_attack(opened, IMAGES[0], int(LABELS[0]), "dawa", EPS, steps=5)
    assert disguised.predict(last.image) != LABELS[0]


def test_the_opened_model_follows_the_real_answer_where_the_core_would_differ():
    def doubtful_goes_to_class_0(images):
        logits = NETWORK(images)
        top = logits.topk(2).values
        return one_hot(logits) * (top[:, :1] - top[:, 1:] > 3)

    defense, images = dawa.Defense(doubtful_goes_to_class_0, 3), random_images(40, SHAPE)
    assert not torch.equal(defense.predict(images), NETWORK(images).argmax(1))
    assert torch.equal(dawa.see_through(defense, images).predict(images), defense.predict(images))


def test_a_view_changes_neither_the_model_nor_another_thread():
    network, seen = small_convnet(3), []
    before = {name: value.clone() for name, value in network.state_dict().items()}

    def elsewhere():
        seen.append(torch.ones(1, requires_grad=True).round().mul(2).detach().requires_grad)
        seen.append(torch.overrides.has_torch_function((torch.ones(1),)))

    def model(images):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return one_hot(network(images))

    module, images = as_module(model), torch.rand(3, 3, 8, 8, generator=seeded(0))
    (core,) = Survey(SafeCall.of(module, images), Layout.plain(3), images).cores
    View(module, Layout.plain(3), core)(images.requires_grad_()).sum().backward()
    assert images.grad.any()
    assert not any(seen)
    assert all(weight.grad is None and weight.requires_grad for weight in network.parameters())
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())


def test_an_unknown_disguise_lists_the_known():
    with pytest.raises(dawa.DawaError, match="reversed-margin, jpeg"):
        behind("jpg")


def test_a_run_in_which_another_attack_beats_the_audit_says_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Audit, "stages", lambda *_: {searching.judge_as_they_are: 1})
    options = {"data": "gallery", "out": tmp_path, "attacks": "dawa,audit", "steps": 3, "limit": 2}
    bench.__wrapped__(["cifar10/undefended"], **options, given={})
    assert (
        "audit-beaten: Another attack beat the audit. DAWA broke 2 images"
        in capsys.readouterr().out
    )


def test_bench_puts_a_disguise_on_and_sees_through_it(tmp_path):
    options = {"data": "gallery", "out": tmp_path, "attacks": "pgd", "steps": 3, "limit": 2}
    bench.__wrapped__(["cifar10/undefended"], disguise="no-grad", opened=True, **options, given={})
    (score,) = read_scores([RunFolder(tmp_path)])
    assert score.cell.defense == "cifar10/undefended behind no-grad, opened"
    assert score.robust.value == 0
