"""ONNX, torch.export, TorchScript and Keras files are the same model as the net they came from."""

import os
import subprocess
import sys
import warnings
import zipfile

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from toys import linear, random_images, small_convnet

import dawa_core as dawa
from dawa_core.backends.fingerprint import model_fingerprint
from dawa_core.models.loading import save_defense
from dawa_core.support.hashes import weight_hash

SHAPE = (3, 8, 8)
IMAGES = random_images(5, SHAPE)
GIVEN = {"normalize": "none", "classes": 4, "size": 8}


class ChannelsLast(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images.permute(0, 3, 1, 2))


class OneAtATime(ChannelsLast):
    def forward(self, images):
        return self.network(images).view(1, 4)


@pytest.fixture(autouse=True)
def _quiet_exporters():
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning, torch.jit.TracerWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", "ONNX Preprocess")
        yield


def as_onnx(network, example, path, any_batch=False, **options):
    axes = {"images": {0: "batch"}} if any_batch else None
    options |= {"input_names": ["images"], "dynamic_axes": axes}
    torch.onnx.export(network, (example,), path, dynamo=False, **options)


def as_pt2(network, example, path, any_batch=False):
    shapes = [{0: torch.export.Dim("batch", max=4)}] if any_batch else None
    with path.open("wb") as file:
        torch.export.save(torch.export.export(network, (example,), dynamic_shapes=shapes), file)


def as_torchscript(network, example, path, any_batch=True):
    torch.jit.trace(network, example, check_trace=False).save(path)


def assert_same_model(defense, network, images=IMAGES):
    images = images.clone().requires_grad_()
    found, expected = defense.logits(images), network(images)
    # Each framework sums in its own order.
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(each[:, 1].sum(), images) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("export", [as_onnx, as_pt2, as_torchscript])
@pytest.mark.parametrize(
    ("batch", "any_batch", "channels_last"), [(2, True, False), (1, False, False), (3, False, True)]
)
def test_any_batch_size_and_order_of_channels(tmp_path, export, batch, any_batch, channels_last):
    network, example = small_convnet(4), IMAGES[:batch]
    exported = OneAtATime(network) if batch == 1 else network
    if channels_last:
        exported, example = ChannelsLast(network), example.permute(0, 2, 3, 1).contiguous()
    export(exported.eval(), example, tmp_path / "model.bin", any_batch)
    defense = dawa.load_defense(tmp_path / "model.bin", **GIVEN)
    assert defense.input_shape == SHAPE
    assert_same_model(defense, network)
    ours, torchs = (
        dawa.run_attack(each, IMAGES, network(IMAGES).argmax(1), "pgd", steps=3).verdict
        for each in (defense, dawa.Defense(network, 4))
    )
    torch.testing.assert_close(ours.margin, torchs.margin, atol=1e-3, rtol=0)


@pytest.mark.parametrize("export", [as_onnx, as_pt2, as_torchscript])
def test_the_hash_follows_the_weights(tmp_path, export):
    hashes = []
    for seed in (0, 1):
        export(small_convnet(4, seed=seed), IMAGES[:2], tmp_path / "model")
        hashes += [weight_hash(dawa.load_defense(tmp_path / "model", **GIVEN).module) for _ in "12"]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]


@pytest.mark.parametrize("export", [as_onnx, as_pt2, as_torchscript])
def test_stored_results_follow_the_weights_and_not_the_folder(tmp_path, export):
    paths = [tmp_path / folder / "model" for folder in "abc"]
    for path, seed in zip(paths, (0, 0, 1), strict=True):
        path.parent.mkdir()
        export(small_convnet(4, seed=seed), IMAGES[:2], path)
    paths[1].write_bytes(paths[0].read_bytes())
    prints = [model_fingerprint(dawa.load_defense(path, **GIVEN), SHAPE) for path in paths]
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("export", [as_onnx, as_pt2, as_torchscript])
def test_batch_statistics_are_never_scored(tmp_path, export):
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    options = options if export is as_onnx else {}
    export(small_convnet(4).train(), IMAGES[:2], tmp_path / "model", **options)
    with pytest.raises(dawa.DawaError, match=r"training mode.*model\.eval\(\)"):
        dawa.load_defense(tmp_path / "model", **GIVEN)


@pytest.mark.parametrize(
    ("last", "kind"), [(nn.Identity(), "logit"), (nn.Sigmoid(), "probability")]
)
def test_one_output_for_two_classes(tmp_path, last, kind):
    network, images = linear(1, SHAPE), random_images(40, SHAPE)
    as_onnx(nn.Sequential(network, last).eval(), IMAGES[:1], tmp_path / "model.onnx")
    with pytest.warns(dawa.DawaWarning, match=f"{kind} of the second class"):
        defense = dawa.load_defense(tmp_path / "model.onnx", **GIVEN | {"classes": "cat,dog"})
    assert torch.equal(defense.predict(images), (network(images)[:, 0] > 0).long())


class TakesBytes(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images / 255)


def test_an_upload_is_examined_confirmed_and_opened_again(tmp_path, undefended, gallery):
    images, labels = gallery
    as_onnx(TakesBytes(undefended.module).eval(), images[:1], tmp_path / "model.onnx")
    detection = dawa.inspect_checkpoint(tmp_path / "model.onnx")
    assert detection.overrides["normalize"] == "0-255"
    weights = sum(weight.numel() for weight in undefended.module.parameters())
    assert detection.parameters == pytest.approx(weights, rel=0.05)  # Batch norms are merged.
    assert detection.class_names == tuple(undefended.class_names)
    expected = (undefended.predict(images) == labels).float().mean().item()
    assert detection.clean_accuracy == pytest.approx(expected)
    dawa.save_defense(tmp_path / "model.onnx", detection, tmp_path / "mine.safetensors")
    (tmp_path / "model.onnx").unlink()
    defense = dawa.load_defense(tmp_path / "mine.safetensors")
    assert torch.equal(defense.predict(images), undefended.predict(images))
    assert not dawa.inspect_checkpoint(tmp_path / "mine.safetensors").unconfirmed


def test_without_evidence_the_normalisation_is_asked_for(tmp_path):
    as_onnx(small_convnet(4), IMAGES[:1], tmp_path / "model.onnx")
    with pytest.raises(dawa.DawaError, match="--normalize"):
        dawa.load_defense(tmp_path / "model.onnx", classes=4)
    with pytest.raises(dawa.DawaError, match="takes only the size 8"):
        dawa.load_defense(tmp_path / "model.onnx", **GIVEN | {"size": 32})


@pytest.mark.parametrize("entry", ["m/constants.pkl", "m/archive_format", "model.weights.h5"])
@pytest.mark.parametrize(
    ("name", "advice"),
    [("model.pt", r"dawa app --defense model\.pt"), ("model.onnx", r"does not end in \.onnx")],
)
def test_an_upload_that_can_hold_code_is_not_opened(tmp_path, entry, name, advice):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr(entry, "")
    with pytest.raises(dawa.DawaError, match=f"can hold code.*{advice}"):
        dawa.inspect_checkpoint(tmp_path / name)


def test_weights_in_another_file_load_but_not_from_an_upload(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, path = small_convnet(4), tmp_path / "model.onnx"
    as_onnx(network, IMAGES[:1], path)
    dawa.save_defense(path, dawa.inspect_checkpoint(path, **GIVEN), "mine.safetensors")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert_same_model(dawa.load_defense(path, **GIVEN), network)
    with safetensors.safe_open("mine.safetensors", "pt") as file:
        content = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        safetensors.torch.save_file({"onnx": content}, "wrapped.safetensors", file.metadata())
    for upload in (path, "wrapped.safetensors"):
        with pytest.raises(dawa.DawaError, match="an upload may not name"):
            dawa.inspect_checkpoint(upload)
    (tmp_path / "w").unlink()
    with pytest.raises(dawa.DawaError, match="Put that file beside it"):
        dawa.load_defense(path, **GIVEN)


def test_large_weights_stay_in_their_file(tmp_path, monkeypatch):
    """A message holds 2 GB at most. Here it may hold less than the one matrix."""
    path, hashes, serialize = tmp_path / "model.onnx", [], onnx.ModelProto.SerializeToString
    sizes = []
    for seed in (0, 1):
        network = linear(40, SHAPE, seed=seed)
        as_onnx(network, IMAGES[:1], path)
        (tmp_path / "w").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
        with monkeypatch.context() as patch:
            patch.setattr(
                onnx.ModelProto,
                "SerializeToString",
                lambda model: sizes.append(model.ByteSize()) or serialize(model),
            )
            defense = dawa.load_defense(path, **GIVEN | {"classes": 40})
        assert_same_model(defense, network)
        hashes.append(defense.weight_hash)
    assert max(sizes) < (tmp_path / "w").stat().st_size / 10
    assert hashes[0] != hashes[1]


class WithFeatures(ChannelsLast):
    def forward(self, images):
        logits = self.network(images)
        return images * 2, images.flatten(1)[:, :6], logits.argmax(1), logits, logits.softmax(1)


@pytest.mark.parametrize("export", [as_onnx, as_pt2, as_torchscript])
def test_the_logits_need_not_come_first(tmp_path, export):
    network = small_convnet(4)
    export(WithFeatures(network).eval(), IMAGES[:2], tmp_path / "model")
    assert_same_model(dawa.load_defense(tmp_path / "model", **GIVEN), network)


@pytest.mark.parametrize("export", [as_pt2, as_torchscript])
@pytest.mark.parametrize("name", ["model.safetensors", "model.ONNX", ".onnx"])
def test_code_is_not_opened_under_a_name_that_promises_none(tmp_path, export, name):
    export(small_convnet(4), IMAGES[:2], tmp_path / "exported")
    (tmp_path / "exported").rename(tmp_path / name)
    with pytest.raises(dawa.DawaError, match=r"is really a .* can hold code"):
        dawa.load_defense(tmp_path / name, **GIVEN)


def test_nor_is_a_saved_model_whose_folder_has_such_a_name(tmp_path):
    (tmp_path / "model.onnx").mkdir()
    (tmp_path / "model.onnx" / "saved_model.pb").touch()
    with pytest.raises(dawa.DawaError, match=r"model.onnx is really a .* can hold code"):
        dawa.load_defense(tmp_path / "model.onnx", **GIVEN)


def test_the_logits_need_not_come_first_in_a_module():
    network = small_convnet(4)
    assert_same_model(dawa.Defense(WithFeatures(network).eval(), 4), network)


def test_a_cut_off_file_is_called_that(tmp_path):
    as_onnx(small_convnet(4), IMAGES[:1], path := tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(dawa.DawaError, match="cut off"):
        dawa.load_defense(path)


KERAS_CHECK = """
import sys, numpy as np, torch, keras, dawa_core as dawa
layers = keras.layers
model = keras.Sequential([
    layers.Input((8, 6)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dropout(0.5),
    layers.Dense(4, use_bias=False),
])
model.save(sys.argv[1])
defense = dawa.load_defense(sys.argv[1], normalize="0-255", classes=4)
images = torch.rand(5, 1, 8, 6, requires_grad=True)
weight, logits = torch.tensor(model.get_weights()[0]), defense.logits(images)
torch.testing.assert_close(logits, images.flatten(1) @ weight)
torch.testing.assert_close(torch.autograd.grad(logits[0, 1], images)[0][0].flatten(), weight[:, 1])
"""


def test_keras_on_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model.keras")])
    with torch.random.fork_rng():
        exec(KERAS_CHECK, {})


def test_keras_on_torch(tmp_path):
    """In a process of its own, since Keras chooses its framework once."""
    command = [sys.executable, "-c", KERAS_CHECK, tmp_path / "model.keras"]
    done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_confirmed_onnx_model_finds_logits_that_come_second_again(tmp_path):
    class WithFeatures(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = small_convnet(3)

        def forward(self, images):
            features = self.network[:-1](images)
            return features, self.network[-1](features)

    model, images, file = WithFeatures().eval(), torch.rand(2, 3, 8, 8), tmp_path / "two.onnx"
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(model, (images,), file, dynamo=False, **axes)
    found = dawa.inspect_checkpoint(file, normalize="none", config={"label_names": list("abc")})
    save_defense(file, found, tmp_path / "two.safetensors")
    logits = dawa.load_defense(tmp_path / "two.safetensors").logits(images)
    torch.testing.assert_close(logits, model(images)[1])
