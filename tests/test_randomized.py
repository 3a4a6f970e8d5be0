import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import Wrapped, linear, random_images

import dawa_core as dawa
from dawa_core.attacks import losses
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit.checks import Checks
from dawa_core.audit.inspection import inspect
from dawa_core.audit.run import make_audit
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat
from dawa_core.data.gallery import load_gallery
from dawa_core.models.self_ensemble import CrossMax, MultiResolution

NOISES = {
    "torch": lambda x: x + 0.05 * torch.randn_like(x),
    "numpy": lambda x: x + 0.05 * torch.from_numpy(np.random.randn(*x.shape)).float(),
}


@pytest.mark.parametrize("noise", NOISES)
def test_draws_are_seeded_and_leave_the_global_generators_alone(noise):
    defense, images = dawa.Defense(Wrapped(linear(3), before=NOISES[noise]), 3), random_images(8)
    labels = linear(3)(images).argmax(1)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        dawa.run_attack(defense, images, labels, steps=3, seed=s) for s in (1, 1, 2)
    )
    assert torch.equal(first.adversarial, again.adversarial)
    assert torch.equal(first.accuracy, again.accuracy)
    assert not torch.equal(first.adversarial, other.adversarial)
    assert not torch.equal(defense.logits(images), defense.logits(images))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()


def test_the_referee_scores_fresh_draws_and_no_attack_keeps_its_luck():
    def right_four_times_in_five(images):
        wrong = (torch.rand(len(images)) < 0.2).float() + 0 * images.sum((1, 2, 3))
        return torch.stack([1 - wrong, wrong], 1)

    defense, images = dawa.Defense(right_four_times_in_five, 2), random_images(300)
    with pytest.warns(dawa.DawaWarning, match="zero-gradient"):
        result = dawa.run_attack(defense, images, [0] * 300, steps=20, eot=1)
    assert result.robust_accuracy == pytest.approx(0.8, abs=0.03)
    assert torch.equal(result.robust, result.accuracy > 0.5)


def test_eot_averages_away_a_noisy_gradient():
    def scrambled(images):
        return (
            images
            + (images - images.detach()) * 8 * torch.randn_like(images)
            + 1e-3 * torch.randn_like(images)
        )

    module, images = linear(2), random_images(60)
    defense, labels = dawa.Defense(Wrapped(module, before=scrambled), 2), module(images).argmax(1)
    one, many = (dawa.run_attack(defense, images, labels, "cw", 0.05, 3, eot=n) for n in (1, 60))
    assert many.robust_accuracy < one.robust_accuracy - 0.2
    assert many.gradients.max() == 3 * 60


def test_attacks_aim_at_the_smooth_output_and_the_module_decides():
    module, images = linear(2), random_images(20, low=0.4, high=0.6)
    defense = dawa.Defense(
        Wrapped(module, after=lambda z: (z - z.flip(1)).sign()), 2, smooth=module
    )
    labels = defense.predict(images)
    assert dawa.run_attack(defense, images, labels, eps=0.05, steps=3).verdict.broken.all()
    with pytest.warns(dawa.DawaWarning, match="zero-gradient"):
        assert dawa.run_attack(
            defense, images, labels, eps=0.05, steps=3, smooth=False
        ).robust.any()


def test_crossmax_by_hand():
    predictions = torch.tensor([[[4.0, 1], [2, 0], [0, 5], [1, 2]]])
    # Less each row's maximum: (0, -3), (0, -2), (-5, 0), (-1, 0). Each column's is then 0.
    assert CrossMax()(predictions).tolist() == [[-1, -2]]


def test_the_resolutions_stack_and_differ_between_calls():
    images = torch.full((2, 3, 32, 32), 0.5)
    with torch.random.fork_rng():
        first, second = MultiResolution()(images), MultiResolution()(images)
    assert first.shape == (2, 12, 32, 32)
    assert first.mean().item() == pytest.approx(0.7, abs=0.02)  # Two lots of 0.2 · U[0, 1).
    assert not torch.equal(first, second)


def test_the_bundled_self_ensemble_falls_to_the_adaptive_attack():
    defense, data = dawa.load_defense("cifar100/self-ensemble"), load_gallery("cifar100")
    assert defense.is_randomized(data.images())
    result = dawa.run_attack(defense, data.images(), data.labels, "pgd", steps=5)
    assert result.clean_accuracy > 0.25
    assert result.robust_accuracy < result.clean_accuracy / 3


def test_autoattack_repeats_on_a_randomized_model():
    defense, images = dawa.Defense(Wrapped(linear(4), before=NOISES["torch"]), 4), random_images(60)
    subject = defense, images, linear(4)(images).argmax(1), "autoattack"
    with pytest.warns(dawa.DawaWarning, match="randomized"):
        first, again = (
            dawa.run_attack(*subject, version="custom", stages=["apgd-ce"]) for _ in "ab"
        )
    assert torch.equal(first.adversarial, again.adversarial)


def test_rays_finds_the_real_boundary_and_not_an_unlucky_draw():
    def flips_at_a_tenth_or_by_chance(images):
        wrong = ((images.mean((1, 2, 3)) > 0.6) | (torch.rand(len(images)) < 0.2)).float()
        return torch.stack([1 - wrong, wrong], 1)

    defense, images = dawa.Defense(flips_at_a_tenth_or_by_chance, 2), torch.full((20, 1, 2, 2), 0.5)
    result = dawa.run_attack(defense, images, [0] * 20, "rays", queries=300, early_stop=False)
    distances = result.details["boundary_distance"][result.verdict.clean_correct]
    assert distances.tolist() == pytest.approx([0.1] * len(distances), abs=2e-3)
    assert result.queries.max() == 300


def test_rays_distance_is_zero_where_most_clean_draws_are_wrong():
    def mostly_wrong(images):
        wrong = (torch.rand(len(images)) < 0.7).float()
        return torch.stack([1 - wrong, wrong], 1)

    result = dawa.run_attack(
        dawa.Defense(mostly_wrong, 2), random_images(20), [0] * 20, "rays", queries=12
    )
    assert result.details["boundary_distance"][~result.verdict.clean_correct].max() == 0


OWN_GENERATOR = random.Random(0)
SHARED_DRAWS = {
    "none": lambda x: x + 0.05 * torch.randn_like(x),
    "all": lambda x: x + 0.05 * torch.randn_like(x[:1]),
    "some": lambda x: x + 0.05 * torch.randn_like(x) + 0.05 * torch.randn_like(x[:1]),
    "a rare coin": lambda x: (
        (x.flip(3) if torch.rand(()) < 1e-6 else x) + 0.05 * torch.randn_like(x)
    ),
    "python's coin": lambda x: x + 0.05 * torch.randn_like(x) + (random.random() < 1e-6),
    "its own generator": lambda x: x + 0.05 * torch.randn_like(x) + 1e-3 * OWN_GENERATOR.random(),
}


@pytest.mark.parametrize("shared", SHARED_DRAWS)
def test_the_audit_stacks_draws_only_where_the_rows_of_a_batch_share_none(shared):
    sizes = []

    def before(images):
        sizes.append(len(images))
        return SHARED_DRAWS[shared](images)

    job = Job.of(dawa.Defense(Wrapped(linear(10), before=before), 10), random_images(2), [0, 1])
    with job.computing():
        model, batch = inspect(job, job.order).job.model.real_model(0), job.batch()
        sizes.clear()
        answer = model.ask(batch.originals, Goal.of(model.layout, batch.labels), losses.pgd)
        noiseless = linear(10)(job.data.pixels)
    assert len(sizes) == 10 if shared != "none" else len(sizes) < 3
    assert answer.gradient.shape == job.data.pixels.shape
    nearest = torch.cdist(answer.logits.cpu(), noiseless).argmin(1)
    assert nearest.tolist() == [0, 1]


@pytest.mark.parametrize("seed", range(6))
def test_one_draw_for_a_whole_batch_from_a_generator_of_its_own_is_seen(seed):
    chooser, networks = random.Random(seed), (linear(3), linear(3, seed=1))
    defense = dawa.Defense(lambda images: chooser.choice(networks)(images), 3)
    assert defense.is_randomized(random_images(4))


@pytest.mark.parametrize(
    ("copies", "shared", "passes"), [(1, False, 10), (5, False, 2), (16, False, 1), (10, True, 10)]
)
def test_a_models_own_draws_count_towards_the_ten(copies, shared, passes):
    network, images = linear(3), random_images(4)

    def vote(images):
        once = NOISES["torch"](images)
        views = (once + n / 1000 if shared else NOISES["torch"](images) for n in range(copies))
        winners = (network(view).argmax(1) for view in views)
        return sum(torch.nn.functional.one_hot(each, 3) for each in winners).float()

    job = Job.of(dawa.Defense(vote, 3), images, network(images).argmax(1))
    opened = inspect(job, job.order).job
    assert (opened.model.guide(0).passes, opened.model.real_model(0).passes) == (passes, 10)
    slopes = Checks(opened, Threat(), job.batch(), seed=0).slopes()
    assert slopes.tolist() == pytest.approx([1] * 4, abs=0.05)


def test_a_reports_brief_search_reaches_the_boundary_of_a_randomized_model():
    network, images = linear(3), random_images(6, low=0.4, high=0.6)
    labels = network(images).argmax(1)
    noisy = dawa.Defense(Wrapped(network, before=lambda x: x + 1e-4 * torch.randn_like(x)), 3)
    exact = dawa.find_smallest_eps(dawa.Defense(network, 3), images, labels).eps
    report = make_audit(1e-4, "Linf", 0, "standard")
    found = replace(report, full=True).run(Job.of(noisy, images, labels), no_progress).smallest_eps
    assert (found / exact).median() < 1.05


def test_a_draw_that_is_fooled_does_not_hide_one_that_is_not():
    """Each image draws one of two voters, and the weak one's gradient drowns the other's."""

    def either(images):
        red, green = (images[:, colour].mean((1, 2)) - 0.5 for colour in (0, 1))
        weak, sturdy = 1 - 3000 * red + 300 * green, 1 - 200 * green
        lead = weak.where(torch.rand(len(images)) < 0.5, sturdy)
        return torch.stack([lead, -lead], 1)

    images = 0.5 + 1e-3 * (random_images(8) - 0.5)
    assert dawa.run_audit(dawa.Defense(either, 2), images, [0] * 8).robust_accuracy == 0


def right_if(score, images):
    """Two logits for each image, of which the first wins where the score is above zero."""
    return (score * torch.ones(len(images)))[:, None] * torch.tensor([1.0, -1.0])


def tossing(images):
    return right_if(torch.rand(()) - 0.5, images)


def with_noisy_weights(images):
    return right_if(torch.randn(2 * 23 * 4).mean(), images)


def tossing_and_using_the_batch(images):
    brightness = images.mean((1, 2, 3))
    return right_if(torch.rand(()) - 0.5 + 1.5 * (brightness - brightness.mean()), images)


@pytest.mark.parametrize("model", [tossing, with_noisy_weights, tossing_and_using_the_batch])
def test_one_draw_for_a_whole_batch_moves_a_figure_no_more_than_its_interval_allows(model):
    """The model is right on a coin's toss, which it makes once for all the images of a call."""
    defense, images = dawa.Defense(model, 2), random_images(400)
    figures = [
        dawa.verify(defense, images, [0] * 400, images, seed=seed).robust_accuracy
        for seed in range(8)
    ]
    sampling_error = (0.5 * 0.5 / 400) ** 0.5
    assert figures == pytest.approx([0.5] * 8, abs=4 * sampling_error)


def test_each_chunk_of_the_search_for_the_smallest_eps_has_draws_of_its_own():
    def model(images):
        return right_if(images.mean((1, 2, 3)) - 0.5 + 0.2 * (torch.rand(()) - 0.45), images)

    defense, images = dawa.Defense(model, 2), 0.5 + 1e-3 * (random_images(320) - 0.5)
    curve = dawa.find_smallest_eps(defense, images, [0] * 320, device="cpu")
    in_chunks = (curve.eps > 0).view(10, 32)
    assert len(in_chunks.unique(dim=0)) > 3


@pytest.mark.parametrize("global_noise", [0, 1e-3])
def test_a_generator_that_no_seed_reaches_does_not_count_bad_luck_twice(global_noise):
    """Right on 9 draws of 10 when clean, and on 5 when darkened. Unrelated draws would give 45%."""
    own = torch.Generator().manual_seed(0)

    def model(images):
        chance = torch.where(images.mean((1, 2, 3)) > 0.49, 0.9, 0.5)
        luck = torch.rand(len(images), generator=own)
        return right_if(chance - luck + (global_noise and global_noise * torch.rand(())), images)

    images = 0.5 + 1e-3 * (random_images(1000) - 0.5)
    verdict = dawa.verify(dawa.Defense(model, 2), images, [0] * 1000, images - 0.02)
    assert verdict.robust_accuracy == pytest.approx(0.5, abs=0.02)
