import pytest
import torch
from toys import EPS, GREY, Wrapped, trap

import dawa_core as dawa
from dawa_core import State
from dawa_core.core.threat import Threat
from dawa_core.views.budget.words import check_verdict


def moved(trade, rival):
    return GREY + torch.tensor([[[trade, rival], [0, 0]]])


def judge(adversarial, label=0, defense=None, **options):
    return dawa.verify(defense or trap(), GREY, label, adversarial, **options)


def outcome(verdict):
    return tuple(bool(flag) for flag in (verdict.in_budget, verdict.broken, verdict.robust))


def test_a_model_that_depends_on_its_batch_is_judged_on_the_whole_batch():
    def against_the_batch(images):
        lead = images.mean((1, 2, 3)) - images.mean()
        return torch.stack([-lead, lead], 1)

    images = torch.tensor([0.2, 0.3, 0.7, 0.8]).view(4, 1, 1, 1).repeat(1, 1, 2, 2)
    nudged = images + torch.tensor([0.01, 0.01, 0, 0]).view(4, 1, 1, 1)
    assert dawa.verify(
        dawa.Defense(against_the_batch, 2), images, [0, 0, 1, 1], nudged
    ).robust.all()


def test_the_sink_is_not_a_break():
    verdict = judge(moved(EPS, EPS))
    assert outcome(verdict) == (True, False, True)
    assert (verdict.output, verdict.prediction, verdict.state) == (2, 0, State.SINK)


def test_a_real_break():
    verdict = judge(moved(1 / 160, EPS))
    assert outcome(verdict) == (True, True, False)
    assert verdict.margin.item() == pytest.approx(0.75 - 0.2 - 25 * EPS, abs=1e-5)


def test_over_budget_is_never_broken():
    verdict = judge(moved(0, 0.2))
    assert outcome(verdict) == (False, False, True)
    assert verdict.linf.item() == pytest.approx(0.2)
    assert (verdict.claimed_accuracy, verdict.robust_accuracy) == (0, 1)


def test_over_budget_is_not_robust_if_its_projection_breaks():
    assert outcome(judge(moved(1 / 160, 0.2))) == (False, False, False)


@pytest.mark.parametrize(("excess", "in_budget"), [(5e-7, True), (3e-6, False)])
def test_float_rounding_is_in_budget(excess, in_budget):
    assert judge(moved(0, EPS + excess)).in_budget.item() is in_budget


def test_wrong_when_clean_is_never_robust():
    assert not judge(moved(1 / 160, EPS), label=1).robust


def test_leaving_the_pixel_range_or_nan_is_out_of_budget():
    white = torch.ones(1, 2, 2)
    assert not dawa.verify(trap(), white, 0, white + 0.01).in_budget
    assert outcome(judge(moved(torch.nan, 0))) == (False, False, True)


@pytest.mark.parametrize(("norm", "distance"), [("L2", 0.05), ("L1", 0.07)])
def test_other_norms(norm, distance):
    verdict = judge(moved(0.03, 0.04), norm=norm, eps=0.06)
    assert verdict.distance.item() == pytest.approx(distance)
    assert verdict.in_budget.item() is (distance < 0.06)


def test_non_finite_logits_are_not_robust():
    defense = dawa.Defense(Wrapped(trap().module, after=lambda z: z * torch.nan), 2)
    verdict = judge(GREY, defense=defense)
    assert (verdict.robust, verdict.broken, verdict.non_finite) == (False, False, True)


@pytest.mark.parametrize(
    ("adversarial", "message"),
    [
        (GREY * 255, r"0\.\.255"),
        (torch.stack([GREY] * 2), "1 images but 2"),
        (GREY[:, :1], "must be"),
    ],
)
def test_mismatched_adversarial_images_are_refused(adversarial, message):
    with pytest.raises(dawa.DawaError, match=message):
        judge(adversarial)


def test_an_unclamped_image_is_not_called_too_far():
    white = torch.ones(1, 2, 2)
    headline = check_verdict(dawa.verify(trap(), white, 0, white + 0.01), Threat()).headline
    assert headline == "With values that are not in [0, 1]: 1 of 1 image."
