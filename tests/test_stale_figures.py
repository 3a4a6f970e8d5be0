"""Ways to a plausible wrong figure: a model that has changed, and a layout that nobody checked."""

from functools import partial

import pytest
import torch
from layout_toys import LAYOUTS, PLAIN, prototype_images, prototype_model
from toys import random_images, small_convnet

import dawa_core as dawa
from dawa_core.bench.plan import Plan, PlannedDefense
from dawa_core.data.datasets import Dataset


def test_a_run_with_another_detector_is_another_run():
    def doubt(_, logits):
        return 1 - logits.softmax(1).amax(1)

    def brightness(images, _):
        return images.mean((1, 2, 3))

    plain = dawa.Defense(prototype_model(PLAIN * 2), outputs=PLAIN * 2)
    data = Dataset("toy", *prototype_images(2), plain.class_names)

    def plan(*detector):
        return Plan([PlannedDefense.of("toy", dawa.add_detector(plain, *detector), data)], [])

    assert plan(doubt, 0.7).other_model(plan(doubt, 0.7)) is None
    assert plan(doubt, 0.7).other_model(plan(doubt, 0.701)) == "weights"
    assert plan(doubt, 0.7).other_model(plan(brightness, 0.7)) == "weights"


@pytest.mark.parametrize("call", [partial(dawa.run_attack, attack="audit"), dawa.find_smallest_eps])
def test_every_way_into_the_audit_stops_on_a_contradicted_layout(call):
    defense = dawa.Defense(prototype_model(LAYOUTS["interleaved"]), len(PLAIN))
    with pytest.raises(dawa.DawaError, match="contradict the default"):
        call(defense, *prototype_images(60))


def test_a_function_whose_network_is_replaced_borrows_the_new_one():
    network, images = small_convnet(3), random_images(4)
    defense = dawa.Defense(lambda x: network(x), 3)
    defense.logits(images)
    first_hash = defense.weight_hash

    network = small_convnet(3, seed=1).train()
    found, untouched = defense.logits(images), small_convnet(3, seed=1)
    assert torch.equal(found, untouched(images))
    assert torch.equal(network[1].running_mean, untouched[1].running_mean)
    assert network.training
    assert defense.weight_hash != first_hash
