"""What keys cannot reveal is found by evidence, and never guessed in silence."""

from functools import partial

import pytest
import torch
from published_models import CifarResNet, PreActResNet, scrambled
from torch.nn import functional

from dawa_core.data.datasets import Dataset
from dawa_core.data.gallery import load_gallery
from dawa_core.models.loading import inspect_checkpoint, load_defense, open_defense
from dawa_core.support.errors import DawaError, DawaWarning

CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
NORMALIZATIONS = {
    "none": ((0,), (1,)),
    "cifar10": (CIFAR_MEAN, (0.2471, 0.2435, 0.2616)),
    "cifar10-narrow": (CIFAR_MEAN, (0.2023, 0.1994, 0.2010)),
    "half": ((0.5,), (0.5,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unlisted": ((0.9,), (0.05,)),
}
GALLERY = load_gallery("cifar10")


def shades(count, seed):
    """Noisy 8 x 8 tiles whose class is their shade, so that a wrong scale of input shows."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (count,), generator=generator)
    shade = 0.1 + 0.8 * (labels + torch.rand(count, generator=generator)) / 6
    noise = 0.02 * torch.randn(count, 3, 8, 8, generator=generator)
    pixels = (shade.view(-1, 1, 1, 1) + noise).clamp(0, 1)
    return Dataset("shades", pixels, labels, list("abcdef"))


@pytest.fixture
def trained(tmp_path):
    def train(make, data, normalize="none", targets=None, steps=30):
        torch.manual_seed(0)
        network = make()
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in NORMALIZATIONS[normalize])
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        # The last steps only let the batch norms' records catch up.
        for step in range(steps + 30):
            with torch.set_grad_enabled(step < steps):
                logits = network((data.images() - mean) / std)
            if step < steps:
                optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
                optimizer.zero_grad()
                functional.cross_entropy(
                    logits, data.labels if targets is None else targets
                ).backward()
                optimizer.step()
        torch.save(network.state_dict(), tmp_path / "best.model")
        return tmp_path / "best.model"

    return train


@pytest.mark.parametrize("normalize", ["none", "cifar10", "cifar10-narrow", "half", "imagenet"])
def test_each_normalisation_is_found_on_the_users_data(trained, normalize):
    path = trained(partial(CifarResNet, 6, depths=(1, 1)), shades(200, 0), normalize, steps=60)
    defense, detection = open_defense(path, data=shades(2000, 1))
    assert detection.settings["normalize"].value == normalize
    assert (defense.input_shape, defense.class_names) == ((3, 8, 8), list("abcdef"))
    assert detection.clean_accuracy > 0.85
    assert (detection.images, detection.measured_on) == (256, "shades")


@pytest.mark.parametrize("normalize", ["none", "half"])
def test_the_gallery_tells_raw_from_normalised(trained, normalize):
    defense, detection = open_defense(trained(CifarResNet, GALLERY, normalize))
    expected = {"normalize": normalize, "size": "32", "classes": "cifar10", "activation": "relu"}
    assert detection.overrides == expected | {"channel_order": "rgb"}
    assert torch.equal(defense.predict(GALLERY.images()), GALLERY.labels)
    assert "Clean accuracy 100.0% on 20 images of gallery." in detection.lines()[-1]


def test_similar_deviations_need_confirming_and_the_shortcut_is_found(trained):
    path = trained(partial(PreActResNet, shortcut="raw"), GALLERY, "cifar10")
    detection = inspect_checkpoint(path)
    assert detection.unconfirmed == ["normalize"]
    assert detection.settings["shortcut"].value == "raw"
    assert "cifar10-narrow" in detection.settings["normalize"].choices
    with pytest.raises(DawaError, match=r"cannot tell .* --normalize cifar10$"):
        load_defense(path)
    defense = load_defense(path, normalize="cifar10")
    assert torch.equal(defense.predict(GALLERY.images()), GALLERY.labels)


def test_an_unusual_activation_is_found(trained):
    path = trained(partial(CifarResNet, activation="swish"), GALLERY)
    assert inspect_checkpoint(path).settings["activation"].value == "swish"


def test_an_unlisted_normalisation_is_not_passed_off_as_a_listed_one(trained):
    assert "normalize" in inspect_checkpoint(trained(CifarResNet, GALLERY, "unlisted")).unconfirmed


def test_dummy_classes_show_as_twins(trained):
    twins = functional.one_hot(GALLERY.labels, 10).repeat(1, 2) / 2
    defense = load_defense(trained(partial(CifarResNet, 20), GALLERY, targets=twins))
    assert (defense.class_names, defense.has_dummies) == (GALLERY.class_names, True)


def test_twenty_outputs_may_be_twenty_classes(trained):
    path = trained(partial(CifarResNet, 20), GALLERY)
    with pytest.raises(DawaError, match=r"only some of its 20 outputs.* --classes 20$"):
        load_defense(path)
    twenty = Dataset("set", GALLERY.pixels, GALLERY.labels, [f"class {n}" for n in range(20)])
    assert not load_defense(path, data=twenty).has_dummies
    with pytest.raises(DawaError, match=r"names 10 classes, and the model seems to have 20"):
        load_defense(path, data=GALLERY)
    assert load_defense(path, data=GALLERY, classes="cifar10").has_dummies


def test_data_with_some_classes_absent(trained):
    path = trained(CifarResNet, GALLERY)
    some = GALLERY.take((GALLERY.labels == 3) | (GALLERY.labels == 5))
    pets = Dataset("pets", some.pixels, (some.labels == 5).long(), ["cat", "dog"])
    assert load_defense(path, data=pets).class_names == GALLERY.class_names


def test_a_model_that_guesses_is_refused(tmp_path):
    path = tmp_path / "untrained.pt"
    torch.save(scrambled(CifarResNet).state_dict(), path)
    with pytest.raises(DawaError, match=r"may be guessing.* --normalize none --size 32 --classes"):
        load_defense(path)
    with pytest.warns(DawaWarning, match="may be guessing"):
        assert open_defense(path, **inspect_checkpoint(path).overrides)[1].guesses


def test_without_labelled_images_everything_is_a_proposal(tmp_path):
    torch.save(scrambled(PreActResNet, 14).state_dict(), tmp_path / "own.pt")
    detection = inspect_checkpoint(tmp_path / "own.pt")
    assert detection.unconfirmed == ["normalize", "size", "classes", "shortcut"]
    assert detection.settings["classes"].choices == ("14", "7")
    assert (detection.clean_accuracy, detection.images) == (None, None)
