import json
import re

import pytest
import torch
from torch import nn
from toys import (
    EPS,
    GREY,
    ROOT,
    Wrapped,
    distance_to_boundary,
    linear,
    random_images,
    through_numpy,
    trap,
)

import dawa_core as dawa
from dawa_core.audit import doubting, explaining, searching, stages
from dawa_core.audit.run import Audit
from dawa_core.core.findings import TITLES
from dawa_core.data.images import read_image
from dawa_core.views.audit.report import audit_files


def codes(report):
    return {finding.code for finding in report.findings}


@pytest.fixture(scope="module")
def plain(flagship, gallery):
    return dawa.run_audit(flagship, *gallery)


@pytest.fixture
def _short_black_box(monkeypatch):
    monkeypatch.setattr(doubting, "QUERIES", 300)


def test_it_is_at_least_as_strong_as_dawa_mt_and_names_the_sink(plain, flagship, gallery):
    reference = dawa.run_attack(flagship, *gallery, "dawa-mt", steps=30)
    assert not (plain.robust & ~reference.robust).any()
    assert codes(plain) == {"dummy-sink"}
    assert (
        sum(stage.broken for stage in plain.stages)
        == (plain.verdict.clean_correct & ~plain.robust).sum()
    )
    assert torch.equal(dawa.run_attack(flagship, *gallery, "audit").adversarial, plain.adversarial)


@pytest.mark.parametrize(
    ("name", "eps"), [("cifar10/pgd-at", EPS), ("cifar10/undefended", 1 / 255)]
)
def test_plain_models_raise_no_alarm(name, eps, gallery):
    report = dawa.run_audit(dawa.load_defense(name), *gallery, eps)
    assert report.robust.any()
    assert not report.findings


@pytest.mark.parametrize(
    ("disguise", "code"),
    [
        ({"after": lambda z: z.softmax(1)}, "softmax-output"),
        ({"after": lambda z: z * 1000}, "logit-scale"),
        ({"after": lambda z: z * 0.001}, "logit-scale"),
        ({"before": lambda x: (x * 255).round() / 255}, "zero-gradient"),
        ({"before": lambda x: x + 0.005 * torch.randn_like(x)}, "randomized"),
    ],
)
def test_disguises_do_not_help(disguise, code, plain, flagship, gallery):
    report = dawa.run_audit(dawa.Defense(Wrapped(flagship.module, **disguise), 10), *gallery)
    assert codes(report) - {"dummy-sink"} == {code}
    # Two gallery images lie within 0.03 of the boundary, where rounding decides who breaks them.
    margins = dawa.verify(flagship, *gallery, report.adversarial).margin
    assert (margins[report.robust & ~plain.robust] < (0.3 if code == "randomized" else 0.1)).all()
    assert not report.black_box_bound


class Sealed(nn.Module):
    """A linear model with no operation that a layer would use, so that it cannot be opened."""

    def __init__(self, model):
        super().__init__()
        self.layer = model[1]

    def forward(self, images):
        return (images.flatten(1)[:, None] * self.layer.weight).sum(2) + self.layer.bias


def linear_case(sealed=False, **disguise):
    """Half of these images are within 0.03 of the boundary."""
    module, images = linear(2), random_images(12, low=0.2, high=0.8)
    holds = torch.tensor([distance_to_boundary(module, image) > 0.03 for image in images])
    assert 3 <= holds.sum() <= 9
    module = Sealed(module) if sealed else module
    return Wrapped(module, **disguise), (images, module(images).argmax(1), 0.03), holds


@pytest.mark.parametrize(
    "quantise",
    [
        lambda x: torch.floor(x * 4096) / 4096,
        lambda x: (x * 4096).round_() / 4096,
        lambda x: (x * 4096).to(torch.int32).float() / 4096,
        lambda x: (x * 4096).long() / 4096,
        lambda x: (x // (1 / 4096)) / 4096,
        lambda x: torch.div(x * 8192, 2, rounding_mode="trunc") / 4096,
    ],
)
@pytest.mark.parametrize("sealed", [False, True])
def test_every_way_to_round_is_seen_through(quantise, sealed):
    module, subject, holds = linear_case(sealed, before=quantise)
    report = dawa.run_audit(dawa.Defense(module, 2), *subject)
    assert torch.equal(report.robust, holds)
    assert (codes(report), report.black_box_bound) == ({"zero-gradient"}, False)


@pytest.mark.usefixtures("_short_black_box")
@pytest.mark.parametrize("cut", [through_numpy, lambda x: torch.from_numpy(x.numpy())])
def test_with_no_gradient_it_gives_a_black_box_bound_or_follows_a_surrogate(cut):
    module, subject, holds = linear_case(sealed=True, before=cut)
    blind = dawa.run_audit(dawa.Defense(module, 2), *subject)
    assert blind.black_box_bound
    assert [stage.name for stage in blind.stages] == ["Square", "RayS"]
    assert holds.sum() <= blind.robust.sum() < 12
    helped = dawa.run_audit(dawa.Defense(module, 2, surrogate=module.module), *subject)
    assert torch.equal(helped.robust, holds)
    assert (codes(helped), helped.black_box_bound) == ({"zero-gradient"}, False)
    with pytest.raises(dawa.DawaError, match="no gradient"):
        dawa.run_attack(dawa.Defense(module, 2), *subject[:2])


@pytest.fixture
def _without_gradient_checks(monkeypatch):
    for check in ("wrong_slope", "poor_guide"):
        monkeypatch.setattr(doubting.Checks, check, lambda _: None)


@pytest.mark.usefixtures("_short_black_box", "_without_gradient_checks")
def test_a_lying_gradient_is_caught_by_the_black_box_check():
    module, subject, holds = linear_case(sealed=True, before=lambda x: 2 * x.detach() - x)
    report = dawa.run_audit(dawa.Defense(module, 2), *subject)
    assert "black-box-stronger" in codes(report)
    assert report.robust.sum() <= holds.sum() + 1


@pytest.mark.usefixtures("_short_black_box", "_without_gradient_checks")
def test_what_a_late_batch_reveals_reaches_the_earlier_survivors(monkeypatch):
    monkeypatch.setattr("dawa_core.attacks.sweep.chunk_size", lambda *_: 3)
    module, (images, labels, eps), holds = linear_case(
        sealed=True, before=lambda x: 2 * x.detach() - x
    )
    order = torch.cat([holds.nonzero()[:3, 0], (~holds).nonzero()[:3, 0]])
    report = dawa.run_audit(dawa.Defense(module, 2), images[order], labels[order], eps)
    assert report.robust[:3].all()
    assert report.gradients.sum() == sum(stage.gradients for stage in report.stages)
    assert (report.queries[:3] > 300).all()


@pytest.mark.usefixtures("_short_black_box")
def test_a_model_that_optimises_at_inference_is_named():
    def purify(images):
        with torch.enable_grad():
            point = images.detach().requires_grad_()
            (slope,) = torch.autograd.grad(point.square().sum(), point)
        return images - 1e-6 * slope

    module, subject, holds = linear_case(sealed=True, before=purify)
    report = dawa.run_audit(dawa.Defense(module, 2), *subject)
    assert codes(report) == {"inference-optimization"}
    assert torch.equal(report.robust, holds)
    assert "RayS" in [stage.name for stage in report.stages]


@pytest.mark.usefixtures("_short_black_box")
def test_a_margin_that_is_still_falling_gets_longer_runs():
    class Bowl(nn.Module):
        """Its lowest point is inside the ball and very narrow, so only small steps get near."""

        def forward(self, images):
            away = (images - 0.51).abs().mean((1, 2, 3))
            return torch.stack([20 + (away + 1e-12).log(), 0 * away], 1)

    report = dawa.run_audit(dawa.Defense(Bowl(), 2), torch.full((3, 4, 4), 0.5), 0)
    assert "not-converged" in codes(report)
    assert "Longer runs" in [stage.name for stage in report.stages]


def test_scores_that_jump_at_the_boundary_do_not_hide_the_close_images(gallery):
    plain, (images, labels) = dawa.load_defense("cifar10/pgd-at"), gallery
    body, head = plain.module[:-1], plain.module[-1]
    raising = torch.linalg.pinv(head.weight).T.detach()

    def boosted(images):
        """The winner gains 10 inside the features, so there is no earlier layer to read."""
        features = body(images)
        return head(features + 10 * raising.to(features)[head(features).argmax(1)])

    # Each image's budget is just over its smallest, where only the long runs break it.
    smallest = dawa.find_smallest_eps(plain, images[:6], labels[:6]).eps
    for row in (smallest > 4 / 255).nonzero()[:, 0].tolist():
        subject = images[row], labels[row], 1.02 * float(smallest[row])
        assert not dawa.run_audit(dawa.Defense(boosted, 10), *subject).robust
    held = dawa.run_audit(dawa.Defense(boosted, 10), images[:6], labels[:6], 2 / 255)
    assert (codes(held), held.black_box_bound) == ({"score-jump"}, False)


@pytest.mark.parametrize("aid", ["surrogate", "smooth"])
def test_a_poor_stand_in_does_not_weaken_the_audit(aid):
    module, subject, holds = linear_case()
    report = dawa.run_audit(dawa.Defense(module, 2, **{aid: linear(2, seed=5)}), *subject)
    assert torch.equal(report.robust, holds)
    assert sum(stage.broken for stage in report.stages) == (~holds).sum()


def test_the_sink_finding_counts_points_of_all_the_images():
    (finding,) = dawa.run_audit(trap(), torch.stack([GREY] * 4), [0, 0, 1, 1]).findings
    assert "about 50 points" in finding.evidence


def test_shuffled_labels_point_to_normalisation_and_class_order(undefended, gallery):
    images, labels = gallery
    (finding,) = dawa.run_audit(undefended, images, (labels + 1) % 10).findings
    assert finding.code == "low-clean-accuracy"
    assert "normalisation" in finding.action


def test_thorough_adds_dawa_mt_and_folded_autoattack():
    report = dawa.run_audit(trap(lift=10), GREY, 0, level="thorough")
    assert report.robust
    assert [stage.name for stage in report.stages][-2:] == ["DAWAᵐᵗ", "Folded AutoAttack"]


def test_one_image_gets_its_verdict_first_and_then_every_row():
    first, *_, last = dawa.audit_image(trap(), GREY)
    assert (first.robust, first.label, first.label_given) == (False, 0, False)
    assert [row.attack for row in first.rows] == ["audit"]
    assert [row.attack for row in last.rows] == ["audit", *first.pending[:-1]]
    states = {row.attack: row.state for row in last.rows}
    assert (states["autoattack"], states["dawa"]) == (dawa.State.SINK, dawa.State.BROKEN)
    assert last.smallest_eps == pytest.approx(0.55 / 25, rel=0.05)


@pytest.mark.parametrize(("eps", "levels"), [(EPS, 8), (0.031, 7)])
def test_the_png_still_breaks_within_whole_levels(eps, levels, undefended, gallery):
    image, label = gallery[0][1], int(gallery[1][1])
    audit = next(dawa.audit_image(undefended, image, label, eps))
    loaded = read_image(audit_files(audit, "ship.png", {})["adversarial.png"], (3, 32, 32))
    assert ((loaded - image) * 255).abs().max().round() == levels
    assert undefended.predict(loaded) != label


def test_when_only_the_float_image_breaks_it_says_so_and_gives_no_png():
    module = linear(2, (1, 2, 2))
    image = torch.full((1, 2, 2), 128 / 255)
    eps = 1.2 * distance_to_boundary(module, image)
    assert eps < 1 / 255
    audit = next(dawa.audit_image(dawa.Defense(module, 2), image, eps=eps))
    files = audit_files(audit, "grey.png", {})
    assert not audit.robust
    assert "adversarial.png" not in files
    assert b"Only the float image" in files["report.html"]


def test_a_misclassified_image_is_reported_as_that():
    (audit,) = dawa.audit_image(trap(), GREY, 1)
    record = json.loads(audit_files(audit, "grey.png", {})["audit.json"])
    assert (record["misclassified"], record["robust"], record["linf"]) == (True, False, 0)
    assert (record["label"], record["prediction"], record["smallest_eps"]) == ("dog", "cat", 0)


def test_the_report_is_offline_and_keeps_names_as_text():
    name = "<img src=http://example.invalid/x>"
    defense = dawa.Defense(trap(lift=5).module, class_names=[name, "dog"], name=name)
    html = audit_files(next(dawa.audit_image(defense, GREY, 0)), name, {})["report.html"].decode()
    assert name not in html
    assert {source[:10] for source in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:image"}
    assert "not a proof" in html
    assert "--seed=0" in html


def test_every_finding_has_its_paragraph_in_the_docs():
    manual = (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")
    assert [code for code in TITLES if f"### `{code}`" not in manual] == []


def test_a_row_that_beats_the_audit_changes_the_verdict_and_is_a_finding(monkeypatch):
    monkeypatch.setattr(Audit, "stages", lambda *_: {searching.judge_as_they_are: 1})
    first, *_, last = dawa.audit_image(trap(), GREY, 0, quick=True)
    assert (first.robust, last.robust) == (True, False)
    assert "DAWA broke 1 image" in last.report.findings[-1].evidence


def test_a_row_that_ends_in_the_sink_raises_the_finding(monkeypatch):
    monkeypatch.delitem(stages.STANDARD, explaining.look_for_the_sink)
    first, *_, last = dawa.audit_image(trap(), GREY, 0, quick=True)
    assert not first.report.findings
    assert [finding.code for finding in last.report.findings] == ["dummy-sink"]
