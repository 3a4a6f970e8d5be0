import math

import pytest
import torch
from toys import GREY, Wrapped, linear, random_images, trap

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit import rivals, searching, smallest_eps, stages
from dawa_core.audit.run import Audit

IMAGES = random_images(6, low=0.4, high=0.6)


@pytest.mark.parametrize(("norm", "dual"), [("Linf", 1), ("L2", 2)])
def test_on_a_linear_model_it_is_the_closed_form_distance(norm, dual):
    module, labels = linear(5), linear(5)(IMAGES).argmax(1)
    logits, weight = module(IMAGES).detach(), module[1].weight.detach()
    leads = logits.amax(1, keepdim=True) - logits
    exact = (leads / (weight[labels, None] - weight).norm(dual, dim=2)).nan_to_num(math.inf).amin(1)
    curve = dawa.find_smallest_eps(dawa.Defense(module, 5), IMAGES, labels, norm=norm)
    assert (curve.eps >= exact).all()
    assert torch.allclose(curve.eps, exact, rtol=3e-3)  # It aims a little past the boundary.
    assert (curve.gradients + curve.queries).max() <= 250


@pytest.mark.parametrize("outputs", [[0, 1, 0, 1], [0, 1, None, 1]])
def test_it_gets_past_the_sink_of_any_layout(outputs):
    curve = dawa.find_smallest_eps(dawa.Defense(trap().module, outputs=outputs), GREY, 0)
    # 0.2 + 25 ε must pass 0.75, where the two safe outputs meet. The search only nears that ridge.
    assert 0.022 <= curve.eps.item() < 0.0222


def test_each_distance_is_that_of_a_refereed_break_and_the_ends_are_0_and_infinity(monkeypatch):
    monkeypatch.setattr(smallest_eps, "_RAYS_QUERIES", 20)
    defense = dawa.Defense(linear(6), 3)
    labels = defense.predict(IMAGES)
    labels[0] = (labels[0] + 1) % 3
    curve = dawa.find_smallest_eps(defense, IMAGES, labels)
    verdict = dawa.verify(defense, IMAGES, labels, curve.adversarial, eps=0.99)
    assert verdict.broken.all()
    assert torch.equal(verdict.distance, curve.eps)
    assert (curve.eps[0], curve.accuracy_at(0), curve.accuracy_at("200/255")) == (0, 5 / 6, 0)
    constant = dawa.Defense(lambda x: x.flatten(1)[:, :2] * 1e-3 + torch.tensor([1.0, 0]), 2)
    never = dawa.find_smallest_eps(constant, GREY, 0)
    assert (never.eps.item(), torch.equal(never.adversarial, GREY)) == (math.inf, True)


def test_it_sees_through_a_trick():
    plain = dawa.Defense(linear(3), 3)
    hidden = dawa.Defense(Wrapped(linear(3), before=lambda x: (x * 1e5).round() / 1e5), 3)
    expected, found = (
        dawa.find_smallest_eps(d, IMAGES, plain.predict(IMAGES)) for d in (plain, hidden)
    )
    assert torch.allclose(found.eps, expected.eps, rtol=0.02)  # The rounding moves the boundary.


@pytest.mark.parametrize("stronger", ["the audit", "the search"])
def test_the_curve_and_a_figure_at_eps_never_disagree(stronger, monkeypatch):
    defense = dawa.Defense(linear(3), 3)
    subject = defense, IMAGES, defense.predict(IMAGES)
    eps = dawa.find_smallest_eps(*subject).eps.mean().item()
    expected = dawa.run_audit(*subject, eps).robust
    if stronger == "the audit":
        monkeypatch.setattr(smallest_eps, "_OVERSHOOT", 1.9)
    first = stages.STANDARD if stronger == "the audit" else {searching.judge_as_they_are: 1}
    monkeypatch.setattr(Audit, "stages", lambda *_: {**first, rivals.find_each_smallest_eps: 1})
    report = dawa.run_audit(*subject, eps)
    assert 0 < expected.sum() < len(expected)
    assert report.robust.tolist() == (report.smallest_eps > eps).tolist() == expected.tolist()


def test_a_reports_brief_search_is_near_the_whole_one_for_a_quarter_of_its_gradients(gallery):
    defense = dawa.load_defense("cifar10/pgd-at")
    whole = dawa.find_smallest_eps(defense, *gallery)
    brief = Audit(full=True).run(Job.of(defense, *gallery), no_progress)
    right = whole.eps > 0
    assert (brief.smallest_eps[right] / whole.eps[right]).median() < 1.02
    (stage,) = (each for each in brief.stages if each.name == "Smallest ε")
    assert stage.gradients < whole.gradients.sum() / 4
