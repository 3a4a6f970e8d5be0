"""Every family, container and prefix loads exactly; everything else is named for what it is."""

import argparse
import copy
import json
import os
import pickle
import sys
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import published_models as published
import pytest
import safetensors.torch
import torch
from published_models import CifarResNet, PreActResNet, TradesWideResNet, scrambled
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from dawa_core.models.bundled import bundled_path
from dawa_core.models.checkpoints import reading
from dawa_core.models.loading import inspect_checkpoint, load_defense, open_defense, save_defense
from dawa_core.models.storage import read_card
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import weight_hash

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
NAMES = list("abcdefghij")
PLAIN = {"normalize": "none", "size": "32", "classes": ",".join(NAMES), "device": "cpu"}
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.1]).view(3, 1, 1)


def adapted_torchvision():
    network = ResNet(BasicBlock, [1, 1, 1, 1], 10)
    network.conv1, network.maxpool = published.conv(3, 64, 3), nn.Identity()
    return network


FAMILIES = {
    "CIFAR ResNet-14 (6 basic": (partial(CifarResNet, depths=(2, 1, 2, 1)), {}),
    "CIFAR ResNet-8 (3 basic": (partial(CifarResNet, depths=(1, 1, 1)), {}),
    "CIFAR ResNet-26 (8 bottleneck": (partial(CifarResNet, 20, True, depths=(2,) * 4), {}),
    "CIFAR ResNet-10": (partial(CifarResNet, activation="swish"), {"activation": "SiLU"}),
    "CIFAR ResNet-14 (4 bottleneck": (
        partial(CifarResNet, 10, True, stride=2),
        {"stem": "strided"},
    ),
    "pre-activation ResNet-10": (partial(PreActResNet, last_norm=True), {"shortcut": "activated"}),
    "pre-activation ResNet": (partial(PreActResNet, shortcut="raw"), {"shortcut": "raw"}),
    "TRADES WideResNet-16-2": (TradesWideResNet, {}),
    "TRADES WideResNet": (partial(TradesWideResNet, 20, "linear", sub_block=False), {}),
    "DeepMind WideResNet-16-1": (published.DeepMindWideResNet, {}),
    "DeepMind PreActResNet-10": (published.DeepMindPreActResNet, {}),
    "ImageNet ResNet-10": (partial(ResNet, BasicBlock, [1] * 4, 10), {}),
    "ImageNet ResNet-14": (
        partial(ResNet, Bottleneck, [1] * 4, 10, groups=4, width_per_group=2),
        {},
    ),
    "torchvision-style ResNet-10": (adapted_torchvision, {"stem": "plain"}),
}


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="best.model", **options):
        torch.save(contents, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture(scope="module")
def network():
    return scrambled(CifarResNet)


def assert_same_logits(defense, network, images=IMAGES):
    torch.testing.assert_close(defense.logits(images), network(images), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_families(saved, tmp_path, architecture):
    make, given = FAMILIES[architecture]
    network = scrambled(make)
    path = saved(network.state_dict())
    defense, detection = open_defense(path, **PLAIN, **given)
    assert detection.architecture.startswith(architecture)
    assert defense.has_dummies == detection.dummy_classes == (network(IMAGES).shape[1] == 20)
    assert_same_logits(defense, network)

    save_defense(path, detection, tmp_path / "mine.safetensors")
    again = load_defense(tmp_path / "mine.safetensors", device="cpu")
    assert torch.equal(again.logits(IMAGES), defense.logits(IMAGES))
    assert (again.class_names, again.input_shape) == (NAMES, (3, 32, 32))


@pytest.mark.parametrize(
    "container", [None, "state_dict", "net", "model", "model_state_dict", "last", "best"]
)
@pytest.mark.parametrize(
    "prefix", ["", "module.", "model.", "module.0.", "module.1.", "_orig_mod."]
)
def test_containers_and_prefixes(saved, network, container, prefix):
    contents = {prefix + key: value for key, value in network.state_dict().items()}
    if container:
        optimizer = torch.optim.SGD(network.parameters(), 0.1).state_dict()
        contents = {container: contents, "epoch": 7, "optimizer": optimizer}
    assert_same_logits(load_defense(saved(contents), **PLAIN), network)


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_on_cuda_beside_a_scripts_objects(saved, network, monkeypatch, zipped):
    beside = {"args": argparse.Namespace(lr=0.1), "accuracy": np.float64(0.9), "log": np.ones(3)}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        path = saved({"net": network.state_dict(), **beside}, _use_new_zipfile_serialization=zipped)
    assert b"cuda:3" in path.read_bytes()
    assert_same_logits(load_defense(path, **PLAIN), network)


def test_half_precision_grey_and_not_square(tmp_path):
    network = scrambled(CifarResNet, 2, channels=1).half()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "misnamed.pt")
    given = PLAIN | {"size": "28x20", "classes": "cat, dog"}
    defense = load_defense(tmp_path / "misnamed.pt", **given)
    assert (defense.input_shape, defense.class_names) == ((1, 28, 20), ["cat", "dog"])
    assert_same_logits(defense, network.float(), IMAGES[:, :1, :28, :20])


@pytest.mark.parametrize("keys", [("mu", "sigma"), ("module.0.mean", "module.0.std")])
def test_normalisation_stored_in_the_file(saved, network, keys):
    weights = {f"module.1.{key}": value for key, value in network.state_dict().items()}
    path = saved(weights | dict(zip(keys, (MEAN, STD), strict=True)))
    defense, detection = open_defense(path, **PLAIN | {"normalize": None})
    assert detection.settings["normalize"].evidence == "The file states it."
    assert_same_logits(defense, lambda images: network((images - MEAN) / STD))
    assert_same_logits(load_defense(path, **PLAIN), network)


@pytest.mark.parametrize(
    "text", ["0.4,0.5,0.6/0.2,0.3,0.1", "mean=(.4, .5, .6), std=(.2, .3, .1)", ".4 .5 .6 .2 .3 .1"]
)
def test_typed_normalisation_is_part_of_the_weights(saved, network, text):
    path = saved(network.state_dict())
    defense = load_defense(path, **PLAIN | {"normalize": text})
    assert_same_logits(defense, lambda images: network((images - MEAN) / STD))
    other = load_defense(path, **PLAIN | {"normalize": "imagenet"})
    assert weight_hash(defense.module) != weight_hash(other.module)


def test_an_imagenet_model_with_and_without_its_config(saved, tmp_path):
    path = saved(scrambled(ResNet, BasicBlock, [1] * 4).state_dict())
    with pytest.raises(DawaError, match=r"--normalize imagenet --size 224 --classes imagenet$"):
        load_defense(path)
    stated = {"input_size": [3, 160, 160], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"num_classes": 1000, "pretrained_cfg": stated}))
    defense, detection = open_defense(path)
    assert (defense.input_shape, defense.class_names[207]) == ((3, 160, 160), "golden retriever")
    assert detection.settings["normalize"].value == "half"
    assert inspect_checkpoint(path).unconfirmed == ["normalize", "size", "classes"]
    assert inspect_checkpoint(path, config=config.read_bytes()) == detection


def test_class_names_from_a_file_except_for_uploads(saved, network, tmp_path):
    path, names = saved(network.state_dict()), tmp_path / "names.txt"
    names.write_bytes(b"\xef\xbb\xbf" + "\r\n".join(["thé, tea", *NAMES[1:], ""]).encode())
    given = PLAIN | {"classes": str(names)}
    defense, detection = open_defense(path, **given)
    assert defense.class_names == ["thé, tea", *NAMES[1:]]
    assert load_defense(path, **detection.overrides).class_names == defense.class_names
    with pytest.raises(DawaError, match="Cannot use the classes"):
        inspect_checkpoint(path, **given)


def test_a_loaded_defense_is_ready_to_attack(saved, network):
    path, state = saved(network.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        defense, detection = open_defense(path, **PLAIN | {"normalize": "cifar10"})
    assert torch.equal(torch.get_rng_state(), state)
    module = copy.deepcopy(defense.module)
    assert not any(layer.training for layer in module.modules())
    assert not any(w.requires_grad or w.is_inference() for w in defense.module.parameters())
    images = IMAGES.clone().requires_grad_()
    assert torch.autograd.grad(module(images).sum(), images)[0].abs().max() > 0
    assert pickle.loads(pickle.dumps(detection)) == detection


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"classes": "cat,dog,bird"}, "10 outputs, but 3 classes need 3, or 6"),
        ({"classes": "missing.txt"}, "Cannot read missing.txt"),
        ({"normalize": "imagnet"}, "Unknown normalisation"),
        ({"normalize": "125,123,114/63,62,67"}, "divide numbers for 0..255"),
        ({"normalize": "0.5/0"}, "positive std"),
        ({"size": "big"}, "Cannot use the size"),
        ({"size": "99999"}, "from 4 to 1024"),
        ({"activation": "tanh"}, "Choose from relu"),
    ],
)
def test_bad_overrides(saved, network, given, message):
    with pytest.raises(DawaError, match=message):
        load_defense(saved(network.state_dict()), **PLAIN | given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.bn1.running_var": None}, "layer2.0.bn1.running_var is missing"),
        ({"layer1.0.se.weight": torch.ones(2)}, "also holds 'layer1.0.se.weight'"),
        ({"linear.weight": torch.ones(10, 7)}, "do not fit together"),
        ({"conv1.weight": None}, "known family.*package.module:function"),
        ({"linear.bias": torch.full([10], torch.nan)}, "'linear.bias' holds NaN"),
        ({"linear.bias": torch.ones(1).expand(2**31)}, "limit of 2 GiB"),
    ],
)
def test_loading_is_strict(saved, network, changes, message):
    weights = {k: v for k, v in (network.state_dict() | changes).items() if v is not None}
    with pytest.raises(DawaError, match=message):
        load_defense(saved(weights), **PLAIN)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_runs_code_is_refused_without_running_it(saved, network, tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for contents in ({"net": network.state_dict(), "extra": MakesAFolder()}, network):
        with pytest.raises(DawaError, match=r"^best.model .*torch.save\(model.state_dict\(\)"):
            load_defense(saved(contents, _use_new_zipfile_serialization=zipped))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "is an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a", "is a Git LFS pointer"),
        (b"\x89PNG\r\n", "is not a checkpoint"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(DawaError, match=f"^model.pt {message}"):
        inspect_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize("share", [0.002, 0.02, 0.9])
def test_cut_off_downloads(saved, network, tmp_path, share):
    weights = network.state_dict()
    legacy = saved(weights, "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(weights, tmp_path / "safe.pt")
    for path in (saved(weights), legacy, tmp_path / "safe.pt"):
        os.truncate(path, int(path.stat().st_size * share))
        with pytest.raises(DawaError, match="is cut off"):
            load_defense(path)


def test_files_over_the_limit_are_not_read(tmp_path, monkeypatch):
    huge, packed = tmp_path / "huge.pt", tmp_path / "packed.pt"
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(2**23))
    huge.touch()
    os.truncate(huge, 2 * 1024**3 + 1)
    tracemalloc.start()
    with pytest.raises(DawaError, match="over the limit of 2 GiB"):
        load_defense(huge, device="cpu")
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 2**22)
    with pytest.raises(DawaError, match="unpacks to more than"):
        load_defense(packed, device="cpu")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


def test_a_saved_file_is_versioned_and_checked(saved, network, tmp_path):
    path, out = saved(network.state_dict()), tmp_path / "mine.safetensors"
    save_defense(path, inspect_checkpoint(path, **PLAIN), out)
    whole = out.read_bytes()
    out.write_bytes(whole.replace(b'version\\": 3', b'version\\": 9'))
    with pytest.raises(DawaError, match=r"format version 9\. Upgrade"):
        load_defense(out)
    out.write_bytes(whole[:-4] + bytes(4))
    with pytest.raises(DawaError, match="is damaged"):
        load_defense(out)


def test_files_from_dawa_train(tmp_path):
    path, out = bundled_path("cifar10/undefended"), tmp_path / "renamed.safetensors"
    detection = inspect_checkpoint(path)
    assert detection.overrides == {"normalize": "none", "size": "32", "classes": "cifar10"}
    assert (detection.unconfirmed, detection.images) == ([], 20)
    assert detection.clean_accuracy >= 0.7
    save_defense(path, inspect_checkpoint(path, classes=NAMES), out)
    defense = load_defense(out)
    assert defense.class_names == NAMES
    assert weight_hash(defense.module) == read_card(path).weight_hash


def test_unknown_sources(tmp_path):
    with pytest.raises(DawaError, match="nearest are: cifar10/undefended"):
        load_defense("cifar10/undefnded")
    with pytest.raises(DawaError, match="There is no file"):
        load_defense(tmp_path / "best.model")
    with pytest.raises(DawaError, match="is a folder"):
        load_defense(tmp_path)


OWN_CODE = """
from torch import nn
from dawa_core import Defense

def module():
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, 4))

def defense():
    return Defense(module(), class_names=["cat", "dog"], input_shape=(3, 4, 4))

def broken():
    raise KeyError("weights")
"""


def test_a_function_in_the_current_directory(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    images, state = IMAGES[:, :, :4, :4], torch.get_rng_state()
    whole = load_defense("own_code:defense")
    assert (whole.name, whole.has_dummies) == ("own_code:defense", True)
    assert not whole.module.training
    assert torch.equal(torch.get_rng_state(), state)
    bare = load_defense("own_code:module", classes="4", size="4", normalize="0.5/0.5")
    torch.testing.assert_close(bare.logits(images / 2 + 0.5), whole.logits(images))
    for source, given, message in [
        ("own_code:module", {}, "needs --classes and --size"),
        ("own_code:defense", {"classes": "3"}, "4 outputs, but 3 classes"),
        ("own_code:broken", {}, "failed with KeyError: 'weights'"),
        ("own_code:absent", {}, "no function absent"),
        ("no_such_module:build", {}, "No module named"),
    ]:
        with pytest.raises(DawaError, match=message):
            load_defense(source, **given)
    with pytest.raises(DawaError, match="Cannot read"):
        inspect_checkpoint("own_code:defense")
