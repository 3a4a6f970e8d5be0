"""Reading a model's output layout from labelled images."""

import json
from dataclasses import asdict

import pytest
import torch
from layout_toys import CLASSES, LAYOUTS, PLAIN, prototype_images, prototype_model
from toys import Wrapped, through_numpy

import dawa_core as dawa

IMAGES, LABELS = prototype_images(120)


@pytest.mark.parametrize("num_classes", [None, CLASSES])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_found(name, num_classes):
    proposal = dawa.infer_outputs(prototype_model(LAYOUTS[name]), IMAGES, LABELS, num_classes)
    assert (proposal.outputs, proposal.is_clear) == (LAYOUTS[name], True)


def test_the_evidence_counts_the_winning_outputs():
    model = prototype_model(LAYOUTS["reject"])
    proposal = dawa.infer_outputs(model, IMAGES, LABELS)
    winners = model(IMAGES).argmax(1)
    assert proposal.clean == [winners[y == LABELS].bincount(minlength=7).tolist() for y in PLAIN]
    assert proposal.clean_rejection_rate == (winners == 6).sum().item() / 120
    assert [(row.index(max(row)), sum(row)) for row in proposal.attacked] == [(6, 20)] * 6
    assert json.loads(json.dumps(asdict(proposal)))["outputs"] == LAYOUTS["reject"]


@pytest.mark.parametrize("classes", [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3, 4], [1, 4]])
def test_classes_that_the_images_lack_are_not_taken_for_a_sink(classes):
    assert (
        dawa.infer_outputs(prototype_model(PLAIN), *prototype_images(60, classes)).outputs == PLAIN
    )


def test_a_model_with_no_gradient_is_read_from_its_clean_logits():
    model = Wrapped(prototype_model(LAYOUTS["shuffled"]), before=through_numpy)
    assert dawa.infer_outputs(model, IMAGES, LABELS).outputs == LAYOUTS["shuffled"]


def test_labels_that_say_nothing_give_no_clear_proposal():
    model = prototype_model(LAYOUTS["shuffled"])
    assert not dawa.infer_outputs(model, IMAGES, LABELS.sort().values).is_clear
    assert not dawa.infer_outputs(model, IMAGES[0], LABELS[0]).is_clear


def test_the_gallery_is_enough_for_the_usual_layouts(flagship, undefended, gallery):
    interleaving = torch.arange(20).view(2, 10).T.flatten()
    interleaved = Wrapped(flagship.module, after=lambda logits: logits[:, interleaving])
    assert dawa.infer_outputs(flagship, *gallery).outputs == [*range(10)] * 2
    assert dawa.infer_outputs(interleaved, *gallery).outputs == sorted([*range(10)] * 2)
    assert dawa.infer_outputs(undefended, *gallery).outputs == [*range(10)]


def test_the_model_and_the_random_state_are_left_alone():
    model, state = prototype_model(PLAIN).train().requires_grad_(), torch.get_rng_state()
    with torch.inference_mode():
        proposal = dawa.infer_outputs(model, IMAGES.clone(), LABELS)
    assert proposal.attacked != proposal.clean
    assert model.training
    assert [(weight.requires_grad, weight.grad) for weight in model.parameters()] == [
        (True, None)
    ] * 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("images", "labels", "num_classes", "message"),
    [
        (IMAGES[:0], LABELS[:0], None, "was given none"),
        (IMAGES * 255, LABELS, None, "Divide them by 255"),
        (IMAGES, LABELS + 1, None, r"in 0\.\.5"),
        (IMAGES, LABELS, 7, "from 2 to the 6 outputs"),
        (IMAGES[:2], LABELS[:2], 4, "need images of each class"),
        (IMAGES[:, :1], LABELS, None, "fails on 1 x 8 x 8"),
    ],
)
def test_bad_input_is_named(images, labels, num_classes, message):
    with pytest.raises(dawa.DawaError, match=message):
        dawa.infer_outputs(prototype_model(PLAIN), images, labels, num_classes)
