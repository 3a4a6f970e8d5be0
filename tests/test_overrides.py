"""An override does what it says on every kind of source, or is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from published_models import CifarResNet, scrambled
from torch.nn import functional
from torchvision import transforms
from toys import ROOT

import dawa_core as dawa
from dawa_core.cli.common import open_all
from dawa_core.models.bundled import bundled_path
from dawa_core.models.checkpoints.options import parse_normalization

RAW = {"normalize": "none", "size": 24, "classes": 10}
BICUBIC = transforms.InterpolationMode.BICUBIC
SQUASHED = [transforms.Resize((24, 24), BICUBIC)]


@pytest.fixture
def checkpoint(tmp_path):
    torch.save(scrambled(CifarResNet).state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def function(tmp_path, monkeypatch):
    code = "from torch import nn\nbuild = nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 10))"
    (tmp_path / "flat_model.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    return "flat_model:build"


def assert_sees(defense, steps, folder):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
    picture.save(folder / "wide.png")
    expected = transforms.Compose([*steps, transforms.CenterCrop(24), transforms.ToTensor()])(
        picture
    )
    assert torch.equal(dawa.read_image(folder / "wide.png", defense.input_shape), expected)


@pytest.mark.parametrize(
    ("crop", "steps"),
    [
        ("none", SQUASHED),
        ("None, bilinear", [transforms.Resize((24, 24))]),
        ("0.75,squash", [transforms.Resize((32, 32))]),
        ("0.75,bicubic", [transforms.Resize(32, BICUBIC)]),
        (1, [transforms.Resize(24)]),
        ("unscaled", []),
    ],
)
def test_each_crop_gives_torchvisions_pixels(checkpoint, function, tmp_path, crop, steps):
    confirmed = tmp_path / "confirmed.safetensors"
    dawa.save_defense(checkpoint, dawa.inspect_checkpoint(checkpoint, **RAW, crop=crop), confirmed)
    for source, given in [(checkpoint, RAW), (function, RAW), (confirmed, None)]:
        defense = dawa.load_defense(source, **given | {"crop": crop} if given else {})
        assert_sees(defense, steps, tmp_path)


def test_a_configs_crop_mode_is_followed_or_refused(checkpoint, tmp_path):
    def write(**fields):
        config = {"crop_pct": 1.0, "interpolation": "bicubic"} | fields
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))

    write(crop_mode="squash")
    assert_sees(dawa.load_defense(checkpoint, **RAW), SQUASHED, tmp_path)
    for fields in ({"crop_mode": "border"}, {"crop_pct": 1.15}):
        write(**fields)
        with pytest.raises(dawa.DawaError, match=r"config\.json: cannot use crop_pct"):
            dawa.load_defense(checkpoint, **RAW)
        assert_sees(dawa.load_defense(checkpoint, **RAW, crop="none"), SQUASHED, tmp_path)


@pytest.mark.parametrize(
    ("text", "mean", "std"),
    [
        ("0.485,0.456,0.406/0.225", (0.485, 0.456, 0.406), (0.225,) * 3),
        ("0.5 / 0.2 0.3 0.4", (0.5,) * 3, (0.2, 0.3, 0.4)),
        ("Mean=[0.4, 0.5, 0.6], std=0.25", (0.4, 0.5, 0.6), (0.25,) * 3),
        ("(0.1307,), (0.3081,)", (0.1307,), (0.3081,)),
    ],
)
def test_one_or_three_numbers_on_each_side(text, mean, std):
    assert parse_normalization(text, 3) == (mean, std)


@pytest.mark.parametrize(
    "text",
    [",0.225,0.225", "0.225,0.225", "0,1", "0,5/0,25", "0.4,,0.5/0.2", "std=0.2, mean=0.5", "/0.2"],
)
def test_text_that_is_not_plainly_a_mean_and_a_deviation(text):
    with pytest.raises(dawa.DawaError, match="Unknown normalisation"):
        parse_normalization(text, 3)


def test_typed_numbers_are_shown_as_they_were_read(checkpoint):
    detection = dawa.inspect_checkpoint(checkpoint, **RAW | {"normalize": "0.4 0.5 0.6/0.2"})
    assert (
        "mean 0.4, 0.5, 0.6 and deviation 0.2, 0.2, 0.2" in detection.settings["normalize"].evidence
    )


def test_an_option_that_would_be_ignored_is_refused(checkpoint, function):
    for source, given, flags in [
        ("cifar10/undefended", {"normalize": "imagenet"}, "--normalize"),
        ("cifar10/undefended", {"size": 64, "outputs": "0-8,reject"}, "--size or --outputs"),
        (bundled_path("cifar10/undefended"), {"activation": "gelu"}, "--activation"),
        (bundled_path("cifar10/undefended"), {"normalize": "half"}, "--normalize"),
        (function, RAW | {"weights": "ema"}, "--weights"),
        (checkpoint, RAW | {"shortcut": "raw"}, "--shortcut"),
    ]:
        with pytest.raises(dawa.DawaError, match=f"does not take {flags}\\. Leave"):
            dawa.load_defense(source, **given)


def test_of_several_defenses_each_gets_the_options_that_it_takes(function):
    given = {name: str(value) for name, value in RAW.items()}
    (own, typed), (bundled, nothing) = open_all([function, "cifar10/undefended"], None, None, given)
    assert (own.input_shape[1], typed, bundled.input_shape[1], nothing) == (24, given, 32, {})
    with pytest.raises(dawa.DawaError, match="None of these defenses takes --size"):
        open_all(["cifar10/undefended", "cifar10/pgd-at"], None, None, {"size": "24"})


def test_a_normalized_head_opens_where_it_is_rounded_otherwise(tmp_path, monkeypatch):
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    shutil.copy(ROOT / "tests/released/confirmed-normalized-head.safetensors", old)
    dawa.save_defense(old, dawa.inspect_checkpoint(old), new)
    image, exact = torch.linspace(0, 1, 192).view(3, 8, 8), functional.normalize
    monkeypatch.setattr(functional, "normalize", lambda x, dim: exact(x, dim=dim) * (1 + 2e-7))
    with pytest.warns(dawa.DawaWarning, match="checksum does not match"):
        released = dawa.load_defense(old)
    for defense in (released, dawa.load_defense(new)):
        # What the release computed. Its crop "none" took a photo's middle.
        torch.testing.assert_close(
            defense.logits(image), torch.tensor([-0.1059306, 0.3527385, 0.5869747])
        )
        assert defense.input_shape.preprocessing is None
