from collections import Counter

import pytest
import torch
from toys import EPS, GREY, distance_to_boundary, linear, random_images, trap

import dawa_core as dawa


@pytest.mark.parametrize("naive", [False, True])
def test_it_comes_within_5_percent_of_the_closed_form(naive):
    module, images = linear(2), random_images(6, low=0.4, high=0.6)
    defense = dawa.Defense(module, 2)
    options = {"queries": 2500, "early_stop": False, "naive": naive}
    result = dawa.run_attack(defense, images, defense.predict(images), "rays", **options)
    exact = torch.tensor([distance_to_boundary(module, image) for image in images])
    ratios = result.details["boundary_distance"] / exact
    found = ratios.isfinite()
    # Flipping one value at a time cannot leave a start from which no ray crosses the boundary.
    assert found.any() if naive else found.all()
    assert ((ratios[found] > 0.999) & (ratios[found] < 1.05)).all()
    assert result.adbd == pytest.approx(exact[found].mean().item(), rel=0.05)


@pytest.mark.parametrize("budget", [0, 1, 7, 60])
@pytest.mark.parametrize("early_stop", [True, False])
def test_a_counting_oracle_sees_no_image_more_than_its_budget(budget, early_stop):
    module, seen = linear(2), []
    for image in random_images(4, low=0.4, high=0.6):
        calls = Counter()

        def classify(batch, calls=calls):
            calls["images"] += len(batch)
            return module(batch).argmax(1).tolist()

        label = module(image[None]).argmax(1)
        result = dawa.run_rays(classify, image, label, 0.05, budget, early_stop=early_stop)
        assert calls["images"] == result.queries <= budget
        seen.append(calls["images"])
    assert early_stop or seen == [budget] * 4


def test_a_batch_gives_each_image_the_search_that_it_would_get_alone():
    module, images = linear(3), random_images(5)
    labels = module(images).argmax(1)

    def search(rows):
        return dawa.run_rays(lambda x: module(x).argmax(1), images[rows], labels[rows], 0.1, 150)

    together, alone = search(slice(None)), [search(slice(n, n + 1)) for n in range(5)]
    assert len(set(together.queries.tolist())) > 1
    assert together.queries.tolist() == [one.queries.item() for one in alone]
    assert together.distance.tolist() == [one.distance.item() for one in alone]


def test_the_sink_does_not_count_as_a_wrong_label():
    result = dawa.run_attack(trap(lift=0), GREY, 0, "rays", queries=100, early_stop=False)
    assert result.robust
    assert result.details["boundary_distance"].isinf()


def test_a_trace_improves_strictly_and_ends_at_the_success():
    defense, image = dawa.Defense(linear(2), 2), random_images(1, low=0.45, high=0.55)[0]
    trace = dawa.trace_attack(defense, image, defense.predict(image), "rays", eps=0.02)
    steps = list(trace)
    assert [s.linf for s in steps] == sorted({s.linf for s in steps}, reverse=True)
    assert [s.state for s in steps] == [dawa.State.OUTSIDE] * (len(steps) - 1) + [dawa.State.BROKEN]
    assert trace.result.success_at == trace.result.queries == steps[-1].iteration


def test_it_breaks_the_whole_gallery_on_the_undefended_model(undefended, gallery):
    result = dawa.run_attack(undefended, *gallery, "rays", EPS, queries=10_000)
    assert result.clean_accuracy > 0.8
    assert result.verdict.broken.all()
