"""The audit's unlike moves, and how its own breaks decide how far each goes."""

import pytest
import torch
from toys import linear, random_images

import dawa_core as dawa
from dawa_core.attacks.base import IN_MEMORY
from dawa_core.attacks.job import Job
from dawa_core.attacks.moves import DampedMove, MixedMove, PaperMove, Point
from dawa_core.attacks.results import no_progress
from dawa_core.attacks.sweep import Store
from dawa_core.audit import searching
from dawa_core.audit.rounds import Round
from dawa_core.audit.run import Audit
from dawa_core.core.threat import Threat

STEPS = 6
GRADIENTS = (random_images(STEPS * 2) - 0.5).unflatten(0, (STEPS, 2))


def end_of(move):
    x = torch.zeros_like(GRADIENTS[0])
    memory, schedule = move.memory(x), move.rates(torch.arange(STEPS), STEPS, eps=1)
    for gradient, *rates in zip(GRADIENTS, *schedule, strict=True):
        x, memory = move.step(Point(x, gradient, gradient.sign(), lambda x: x), memory, rates)
    return x


def test_the_damped_move_is_adam_on_the_normalised_gradient():
    x = torch.zeros_like(GRADIENTS[0])
    adam = torch.optim.Adam([x], betas=(0.2, 0.9), eps=0, maximize=True)
    for i, gradient in enumerate(GRADIENTS):
        adam.param_groups[0]["lr"] = 0.1 + 2.4 * (1 - i / STEPS)
        x.grad = gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        adam.step()
    assert torch.allclose(end_of(DampedMove()), x, atol=1e-4)


def test_two_kinds_of_run_in_one_batch_go_where_they_would_alone():
    mixed = end_of(MixedMove(reaches=torch.tensor([1, 0.1]).view(2, 1, 1, 1)))
    assert torch.allclose(mixed[0], end_of(PaperMove())[0], atol=1e-5)
    assert torch.allclose(mixed[1], end_of(PaperMove(0.1))[1], atol=1e-5)


@pytest.fixture(scope="module")
def linear_case():
    """Many images near the boundary, and whether each holds, in closed form."""
    module, images = linear(2).requires_grad_(False), random_images(400, low=0.3, high=0.7)
    distances = module(images).diff().abs()[:, 0] / module[1].weight.diff(dim=0).abs().sum()
    eps = float(distances.median())
    clear = (distances / eps - 1).abs() > 0.01
    subject = dawa.Defense(module, 2), images[clear], module(images[clear]).argmax(1)
    return subject, eps, distances[clear] > eps


def approaches_of(outcomes):
    return next(stage for stage in outcomes.stages if stage.name == "Other approaches")


def test_an_approach_that_breaks_nothing_stops_at_the_closest(linear_case):
    subject, eps, holds = linear_case
    report = dawa.run_audit(*subject, eps)
    assert torch.equal(report.robust, holds)
    assert approaches_of(report).attacked < holds.sum() / 8
    assert all(stage.attacked <= len(holds) for stage in report.stages)


def test_one_that_breaks_goes_further_in_any_order_and_chunks(linear_case, monkeypatch):
    (defense, images, labels), eps, holds = linear_case
    # It leaves every break in the outer 14% of the budget to the approaches.
    timid = Round("Timid", 1, move=PaperMove(0.43), start="clean", newcomers=1)
    monkeypatch.setattr(searching, "ROUNDS", [timid])
    monkeypatch.setattr(searching, "_STILL_FALLING", 9)
    audit = Audit(threat=Threat(eps=eps))
    whole = audit.outcomes(Job.of(defense, images, labels), no_progress, IN_MEMORY)
    assert torch.equal(whole.robust, holds)
    assert approaches_of(whole).broken > 12
    backwards = Job.of(defense, images.flip(0), labels.flip(0))
    chunked = audit.outcomes(backwards, no_progress, Store(chunk=16))
    assert torch.equal(chunked.robust.flip(0), holds)
    assert approaches_of(chunked).attacked == approaches_of(whole).attacked


def test_one_nan_in_a_gradient_stops_only_its_own_pixel():
    gradient, move = GRADIENTS[0].clone(), DampedMove()
    gradient[:, 0, 0, 0] = torch.nan
    at = Point(torch.zeros_like(gradient), gradient, gradient.sign(), lambda x: x)
    x, _ = move.step(at, move.memory(at.x), move.rates(torch.tensor(0), STEPS, eps=1))
    assert torch.equal(x.sign(), gradient.sign())


def test_short_steps_find_a_break_that_long_ones_jump_over():
    def wary(images):
        """Class 1 wins at half the budget, and nothing leads back there from further out."""
        shift = (images - 0.5).mean((1, 2, 3)) / 0.1
        calm = ((images - 0.5).abs().amax((1, 2, 3)) < 0.07).float()
        return torch.stack([1 + 0 * shift, 2 * shift * calm - 0.1, 0.9 * shift - 0.05], 1)

    report = dawa.run_audit(dawa.Defense(wary, 3), torch.full((3, 16, 16), 0.5), 0, eps=0.1)
    assert [stage.name for stage in report.stages if stage.broken] == ["Other approaches"]
    assert report.verdict.prediction == 1
