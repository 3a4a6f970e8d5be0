"""A checkpoint that could be read as another function is read right, or the user is asked."""

import json
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache
from pathlib import Path

import pytest
import torch
from published_models import CifarResNet, TradesWideResNet, scrambled
from torch.nn import functional

from dawa_core.core.layout import REJECT, Layout
from dawa_core.data.datasets import Dataset
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import bundled_path
from dawa_core.models.checkpoints.options import OverrideKeywords, Overrides
from dawa_core.models.loading import inspect_checkpoint, load_defense, open_defense, save_defense
from dawa_core.support.errors import DawaError, DawaWarning

CLASSES = 12
RAW = {"normalize": "none", "size": "8", "classes": CLASSES}


def tiles(count, seed):
    """Noisy 8 x 8 tiles whose class is their hue, at any brightness."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % CLASSES
    hue = 2 * torch.pi * (labels[:, None] / CLASSES + torch.arange(3) / 3) + 0.3
    colour = 0.3 + 0.4 * torch.rand(count, 1, generator=generator) + 0.15 * hue.cos()
    noise = 0.05 * torch.randn(count, 3, 8, 8, generator=generator)
    pixels = (colour[..., None, None] + noise).clamp(0, 1)
    return Dataset("tiles", pixels, labels, [str(label) for label in range(CLASSES)])


DATA = tiles(240, 1)
IMAGES = DATA.images()
INPUTS = {
    "none": lambda x: x,
    "0-255": lambda x: 255 * x,
    "per-image": lambda x: (x - x.mean((1, 2, 3), True)) / x.std((1, 2, 3), keepdim=True),
}


@cache
def trained(normalize="none", steps=50):
    torch.manual_seed(0)
    network, data = CifarResNet(CLASSES, depths=(1, 1)), tiles(120, 0)
    optimizer, images = torch.optim.Adam(network.parameters()), INPUTS[normalize](data.images())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / steps)
        optimizer.zero_grad()
        functional.cross_entropy(network(images), data.labels).backward()
        optimizer.step()
    with torch.no_grad():
        for _ in range(60):  # The batch norms' records catch up.
            network(images)
    return network.eval().requires_grad_(False)


def with_rows(rows):
    """Its outputs in this order, where CLASSES stands for one that never wins."""
    weights = trained().state_dict()
    weight = functional.pad(weights["linear.weight"], (0, 0, 0, 1))
    bias = functional.pad(weights["linear.bias"], (0, 1), value=-30)
    return weights | {"linear.weight": weight[rows], "linear.bias": bias[rows]}


@pytest.fixture
def saved(tmp_path):
    def save(contents, **options):
        torch.save(contents, tmp_path / "model.pt", **options)
        return tmp_path / "model.pt"

    return save


def confirmed(path, detection):
    save_defense(path, detection, path.with_name("confirmed.safetensors"))
    return load_defense(path.with_name("confirmed.safetensors"))


def assert_computes(defense, function):
    # Sums of float32 in another order.
    torch.testing.assert_close(defense.logits(IMAGES), function(IMAGES), rtol=1e-4, atol=1e-4)


def assert_predicts_as_trained(defense):
    assert torch.equal(defense.predict(IMAGES), trained()(IMAGES).argmax(1))


def test_every_override_is_a_keyword():
    assert list(OverrideKeywords.__annotations__) == [field.name for field in fields(Overrides)]


@pytest.mark.parametrize("given", [{}, {"classes": CLASSES}])
def test_the_order_in_which_image_folder_sorts_numbers(saved, given):
    path = saved(with_rows([int(name) for name in sorted(DATA.class_names)]))
    defense, detection = open_defense(path, data=DATA, **given)
    assert detection.overrides["outputs"] == "0-1,10-11,2-9"
    assert_predicts_as_trained(defense)
    assert_predicts_as_trained(confirmed(path, detection))


def test_the_default_layout_is_not_declared_for_the_user(saved):
    defense, detection = open_defense(saved(trained().state_dict()), data=DATA)
    assert "outputs" not in detection.settings
    assert not defense.outputs_given
    assert_computes(defense, trained())


def test_two_swapped_classes_are_noticed(saved):
    path = saved(with_rows([0, 1, 2, 7, 4, 5, 6, 3, 8, 9, 10, 11]))
    with pytest.raises(DawaError, match=r"other outputs .* --outputs 0-2,7,4-6,3,8-11$"):
        load_defense(path, data=DATA, **RAW)
    assert_predicts_as_trained(load_defense(path, data=DATA, **RAW, outputs="0-2,7,4-6,3,8-11"))
    assert load_defense(path, data=DATA, **RAW, outputs="0-11").layout == Layout.plain(CLASSES)


def test_an_order_that_too_few_images_show_is_not_proposed(saved):
    path, few = saved(with_rows([*range(CLASSES)][::-1])), DATA.take(slice(10 * CLASSES))
    few = few.take((few.labels > 1) | (torch.arange(len(few)) < CLASSES))
    with pytest.raises(DawaError, match=r"another order .* --outputs LIST$"):
        load_defense(path, data=few, **RAW, channel_order="rgb")


def test_known_classes_in_the_order_of_the_set(saved):
    names = list(load_gallery("cifar10").class_names)[::-1]
    some = DATA.take(DATA.labels < 10)
    data = Dataset("set", some.pixels, some.labels, names)
    defense = load_defense(saved(with_rows(list(range(10)))), data=data, normalize="none")
    assert [defense.class_names[label] for label in defense.predict(IMAGES[:10])] == names


def test_interleaved_dummies_are_proposed_with_their_evidence(saved):
    rows = [row // 2 for row in range(2 * CLASSES)]
    detection = inspect_checkpoint(saved(with_rows(rows)), data=DATA, **RAW)
    assert detection.unconfirmed == ["outputs"]
    assert detection.layout.outputs == tuple(detection.proposal.outputs) == tuple(rows)
    assert detection.clean_accuracy > 0.9


def test_one_output_more_is_a_reject_only_if_the_classes_are_known(saved):
    weights = with_rows(list(range(CLASSES + 1)))
    with pytest.raises(DawaError, match=r"Confirm or correct: --outputs 0-11,reject$"):
        load_defense(saved(weights), data=DATA, classes=CLASSES)
    with pytest.raises(DawaError, match=r"give --outputs\. Confirm or correct: --classes 13$"):
        load_defense(saved(weights), data=DATA)
    weights["linear.bias"][-1] = 1000
    path = saved(weights)
    defense = confirmed(path, inspect_checkpoint(path, **RAW, outputs=[*range(CLASSES), None]))
    assert defense.outputs_given
    assert (defense.predict(IMAGES) == REJECT).all()


def test_eleven_outputs_without_evidence_get_no_reject(saved):
    detection = inspect_checkpoint(saved(scrambled(CifarResNet, 11).state_dict()))
    assert detection.question().endswith("--classes 11")
    assert "cifar10" in detection.settings["classes"].choices


def test_half_of_the_labels_do_not_make_the_other_outputs_dummies(saved):
    half = DATA.take(DATA.labels < 6)
    data = Dataset("half", half.pixels, half.labels, half.class_names[:6])
    assert "classes" in inspect_checkpoint(saved(trained().state_dict()), data=data).unconfirmed


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"outputs": "0-10"}, "12 outputs, but --outputs lists 11"),
        ({"outputs": "0-10,reject"}, "--outputs has 11 classes, but .* 12 class names"),
        ({"classes": 4}, r"as in --outputs 0-3,0-3,0-3\.$"),
        ({"weights": "ema"}, "no one set of weights 'ema'. Choose from top"),
        ({"crop": "256"}, "Cannot use the crop"),
        ({"channel_order": "gbr"}, "Choose from rgb, bgr"),
    ],
)
def test_overrides_that_do_not_fit(saved, given, message):
    with pytest.raises(DawaError, match=message):
        load_defense(saved(trained().state_dict()), **RAW | given)


def test_outputs_for_a_trained_file_and_a_function(tmp_path, monkeypatch):
    path, out = bundled_path("cifar10/pgd-at+ducat"), tmp_path / "mine.safetensors"
    layout = Layout.of("0-9,0-8,reject")
    save_defense(path, inspect_checkpoint(path, outputs=str(layout)), out)
    assert load_defense(out).layout == load_defense(path, outputs=layout).layout == layout
    assert not load_defense(path, classes=20).outputs_given

    code = "from torch import nn\nbuild = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))"
    (tmp_path / "with_a_reject.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    given = {"size": 4, "outputs": "0-1,reject"}
    rgb, bgr = (
        load_defense("with_a_reject:build", **given, channel_order=o) for o in (None, "bgr")
    )
    assert (rgb.layout, rgb.class_names) == (Layout.with_reject(2), ["0", "1"])
    assert torch.equal(bgr.logits(IMAGES[..., :4, :4]), rgb.logits(IMAGES[..., :4, :4].flip(1)))


def test_the_channel_order_is_found_and_can_be_set(saved):
    weights = trained().state_dict()
    path = saved(weights | {"conv1.weight": weights["conv1.weight"].flip(1)})
    defense, detection = open_defense(path, data=DATA)
    assert detection.overrides["channel_order"] == "bgr"
    for each in (defense, confirmed(path, detection), load_defense(path, **detection.overrides)):
        assert_computes(each, trained())


@pytest.mark.parametrize("normalize", ["0-255", "per-image"])
def test_unusual_inputs_are_found(saved, normalize):
    defense, detection = open_defense(saved(trained(normalize).state_dict()), data=DATA)
    assert detection.overrides["normalize"] == normalize
    assert_computes(defense, lambda images: trained(normalize)(INPUTS[normalize](images)))


def test_a_given_normalisation_that_the_batch_norms_contradict(saved):
    with pytest.warns(DawaWarning, match=r"and \d+% with --normalize none"):
        load_defense(saved(trained().state_dict()), data=DATA, normalize="0.5/0.5")


def test_a_head_without_a_bias_may_be_normalized(saved):
    network = scrambled(CifarResNet, CLASSES)
    unit = functional.normalize(network.linear.weight, dim=1)
    path = saved({k: v for k, v in network.state_dict().items() if k != "linear.bias"})
    with pytest.raises(DawaError, match=r"no bias.* --head linear$"):
        load_defense(path, **RAW)
    network.linear = torch.nn.Identity()
    defense = confirmed(path, inspect_checkpoint(path, **RAW, head="normalised"))
    assert_computes(defense, lambda images: functional.normalize(network(images)) @ unit.T)


@pytest.mark.parametrize(
    ("good", "bad", "taken"),
    [
        ("state_dict_ema", "state_dict", "Averaged"),
        ("last", "best", "as in RobustBench"),
        ("model", "swa_model", "far ahead"),
    ],
)
def test_of_several_sets_of_weights(saved, good, bad, taken):
    path = saved({bad: trained(steps=1).state_dict(), good: trained().state_dict()})
    with pytest.warns(DawaWarning, match=rf"Took the weights {good}\. .*{bad} \d.*{taken}"):
        assert_computes(load_defense(path, data=DATA, **RAW), trained())
    other = inspect_checkpoint(path, **RAW, weights=bad)
    assert_computes(confirmed(path, other), trained(steps=1))


def test_networks_under_prefixes(saved):
    def under(**networks):
        return {f"{p}.{k}": v for p, net in networks.items() for k, v in net.state_dict().items()}

    path = saved({"state_dict": under(model=trained(steps=1), model_ema=trained())})
    assert_computes(open_defense(path, **RAW)[0], trained())
    assert_computes(load_defense(path, **RAW, weights="state_dict.model"), trained(steps=1))
    with pytest.raises(DawaError, match=r"ensemble.* --weights first$"):
        load_defense(saved(under(first=trained(), second=trained(steps=1))), **RAW)
    with pytest.raises(DawaError, match=r"denoiser.weight, .* may need.* --weights model$"):
        load_defense(saved(under(model=trained(), denoiser=torch.nn.Conv2d(3, 3, 1))), **RAW)


@dataclass
class OwnSettings:
    rate: float = 0.1


class OwnTable(OrderedDict):
    pass


@pytest.mark.parametrize("zipped", [True, False])
def test_any_key_beside_harmless_objects(saved, zipped):
    beside = {
        "history": defaultdict(list, loss=[1.0]),
        "recent": deque([1, 2]),
        "when": datetime(2024, 1, 1),
        "others": [OwnSettings(), Path("runs"), range(3), {1, 2}],
    }
    contents = {"run": {"weights": trained().state_dict()}, **beside}
    path = saved(contents, _use_new_zipfile_serialization=zipped)
    assert_computes(load_defense(path, **RAW), trained())


def test_what_blocks_loading_is_named(saved):
    weights = trained().state_dict()
    with pytest.raises(DawaError, match=r"OwnTable, which torch's safe loader cannot read"):
        load_defense(saved({"net": weights, "table": OwnTable(a=1)}))
    with pytest.raises(DawaError, match="was saved with pickle_protocol=4"):
        load_defense(saved(weights, pickle_protocol=4))


def test_stray_tensors_are_named_and_left_out(saved):
    weights = {f"model.{key}": value for key, value in trained().state_dict().items()}
    strays = {"criterion.weight": torch.ones(CLASSES), "model.conv1.total_ops": torch.zeros(1)}
    with pytest.warns(DawaWarning, match=r"criterion\.weight, model\.conv1\.total_ops"):
        assert_computes(load_defense(saved(weights | strays), **RAW), trained())
    for key in ("model.temperature", "model.sigma"):
        with pytest.raises(DawaError, match=f"also holds '{key[6:]}'"):
            load_defense(saved(weights | {key: torch.ones(1)}), **RAW)


@pytest.mark.parametrize(
    ("config", "stated"),
    [
        ({"input_size": [3, 40.0, 40.0]}, {"size": "40"}),
        ({"input_size": [40, 24, 3]}, {"size": "40x24"}),
        ({"image_size": {"height": 40, "width": 24}}, {"size": "40x24"}),
        ({"mean": [127.5] * 3, "std": 127.5}, {"normalize": "half"}),
        ({"input_space": "BGR", "crop_pct": 0.9}, {"channel_order": "bgr", "crop": "0.9"}),
        ({"classes": CLASSES, "rate": 0.1}, {}),
    ],
)
def test_a_config_as_people_write_it(saved, config, stated):
    settings = inspect_checkpoint(saved(trained().state_dict()), config=config).settings
    assert {k: s.value for k, s in settings.items() if "config states" in s.evidence} == stated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"input_size": [3, 40, 40]\n"std": 1}', "not valid JSON at line 2, column 1"),
        ("[1, 2]", "not a JSON object"),
        (json.dumps({"input_size": 40.5}), "cannot use input_size"),
        (json.dumps({"mean": [0.5] * 3}), "needs both a mean and a std"),
        (json.dumps({"num_classes": 1000}), "1000 classes do not fit the model's 12 outputs"),
        (json.dumps({"id2label": {"0": "cat", "2": "dog"}}), "cannot use id2label"),
    ],
)
def test_a_config_that_cannot_be_used_is_an_error(saved, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(DawaError, match=f"^config.json.* {message}"):
        load_defense(saved(trained().state_dict()))


def test_the_original_resnet_pads_its_shortcuts_with_zeros(saved):
    class Padding(torch.nn.Module):
        def forward(self, features):
            zeros = torch.zeros_like(features[:, :4, ::2, ::2])
            return torch.cat([zeros, features[:, :, ::2, ::2], zeros], 1)

    network = scrambled(CifarResNet, CLASSES, depths=(1, 2, 1))
    network.layer2[0].shortcut, network.layer3[0].shortcut = Padding(), Padding()
    assert_computes(load_defense(saved(network.state_dict()), **RAW, shortcut="padded"), network)


def test_one_logit_for_two_classes(saved):
    network = scrambled(CifarResNet, 1)
    path = saved(network.state_dict())
    defense = confirmed(path, inspect_checkpoint(path, **RAW | {"classes": "cat,dog"}))
    torch.testing.assert_close(defense.logits(IMAGES).softmax(1)[:, 1:], network(IMAGES).sigmoid())


def test_the_robust_wide_resnet(saved):
    network = scrambled(TradesWideResNet, CLASSES, sub_block=False)
    names = {"conv1": "stem_conv", "block1": "blocks.0", "block2": "blocks.1", "block3": "blocks.2"}
    parts = {key: key.partition(".") for key in network.state_dict()}
    weights = {
        f"{names.get(parts[key][0], parts[key][0])}.{parts[key][2]}": tensor
        for key, tensor in network.state_dict().items()
    }
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    defense = load_defense(saved(weights), **RAW | {"size": 32})
    torch.testing.assert_close(defense.logits(images), network(images))


def test_a_confirmed_checkpoint_of_format_version_1(tmp_path):
    path = Path(__file__).parent / "released" / "confirmed-checkpoint.safetensors"
    # What the release computed. The head has no bias, and must stay linear without a question.
    expected = torch.tensor([-0.125777781, 0.618332326, -0.226447120, -0.389123082])
    save_defense(path, inspect_checkpoint(path), tmp_path / "again.safetensors")
    for defense in (load_defense(path), load_defense(tmp_path / "again.safetensors")):
        assert (defense.class_names, defense.input_shape) == (["cat", "dog"], (3, 12, 8))
        assert defense.layout == Layout.with_dummies(2)
        logits = defense.logits(torch.linspace(0, 1, 288).view(3, 12, 8))
        torch.testing.assert_close(logits, expected)
