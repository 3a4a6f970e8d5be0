"""Models by name and by folder give the very predictions of their own libraries."""

import json
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from toys import seeded

import dawa_core as dawa
from dawa_core.models.checkpoints.options import parse_classes
from dawa_core.views.subjects import DefenseRef

PETS = ["cat", "dog", "axolotl"]
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _same_weights_each_time():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def photo(tmp_path):
    blotches = torch.randint(256, (20, 30, 3), generator=seeded(0), dtype=torch.uint8)
    Image.fromarray(blotches.numpy()).resize((301, 200)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def logits_on(photo, defense):
    return defense.logits(dawa.read_image(photo, defense.input_shape))


def timm_folder(folder, classes=3, names=PETS, **preprocessing):
    model = timm.create_model("test_resnet", num_classes=classes).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.8} | preprocessing
    config = {"label_names": names} if names else {}
    save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return model


def vit_folder(folder, processor, kind=None):
    names = dict(enumerate(PETS))
    config = transformers.ViTConfig(image_size=32, intermediate_size=16, id2label=names, **TINY_VIT)
    model = (kind or transformers.ViTForImageClassification)(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_timm_folder(tmp_path, photo, crop_mode):
    model = timm_folder(tmp_path / "pets", crop_mode=crop_mode, mean=(0.2, 0.4, 0.6))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    defense = dawa.load_defense(tmp_path / "pets")
    assert (defense.name, defense.class_names, defense.input_shape) == ("pets", PETS, (3, 32, 32))
    expected = model(transform(Image.open(photo))[None])[0]
    torch.testing.assert_close(logits_on(photo, defense), expected)
    assert dawa.load_defense(tmp_path / "pets", size=64).input_shape.preprocessing.resize in (
        80,
        (80, 80),
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ViT", {"size": {"height": 32, "width": 32}, "do_normalize": False}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.75}),
        ("DeiT", {"size": {"height": 37, "width": 37}, "crop_size": {"height": 32, "width": 32}}),
        ("DeiT", {"do_resize": False, "crop_size": {"height": 32, "width": 32}}),
        # This one swaps red and blue.
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_a_transformers_folder(tmp_path, photo, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    model = vit_folder(tmp_path / "pets", processor)
    defense = dawa.load_defense(f"hf:{tmp_path / 'pets'}")
    assert defense.class_names == PETS
    expected = model(**processor(Image.open(photo), return_tensors="pt")).logits[0]
    torch.testing.assert_close(logits_on(photo, defense), expected)


def test_each_override_of_a_bgr_model_leaves_the_other(tmp_path, photo):
    size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    model = vit_folder(tmp_path / "pets", transformers.MobileViTImageProcessorPil(**size))
    image = torch.rand(1, 3, 32, 32, generator=seeded(0))
    for given, pixels in [
        ({"normalize": "none"}, image.flip(1)),
        ({"normalize": "half"}, 2 * image.flip(1) - 1),
        ({"channel_order": "bgr"}, image.flip(1)),
        ({"channel_order": "rgb"}, image),
    ]:
        found = dawa.load_defense(tmp_path / "pets", **given).logits(image)
        torch.testing.assert_close(found, model(pixels).logits)


def test_timms_size_and_crop_for_testing(tmp_path, photo):
    model = timm_folder(tmp_path / "pets", test_input_size=(3, 48, 48), test_crop_pct=0.96)
    for use_test_size, given in [(True, {}), (False, {"size": 32})]:
        config = timm.data.resolve_model_data_config(model, use_test_size=use_test_size)
        expected = model(timm.data.create_transform(**config)(Image.open(photo))[None])[0]
        for source in (tmp_path / "pets", tmp_path / "pets/model.safetensors"):
            defense = dawa.load_defense(source, **given)
            assert defense.input_shape[1] == (48 if use_test_size else 32)
            torch.testing.assert_close(logits_on(photo, defense), expected)


def test_timms_label_names_may_be_a_map(tmp_path):
    timm_folder(tmp_path, names={"2": PETS[2], "0": PETS[0], "1": PETS[1]})
    assert dawa.load_defense(tmp_path).class_names == PETS


def test_a_gated_repository_names_the_login(monkeypatch):
    class GatedRepoError(OSError):
        pass

    def download(*_):
        raise OSError("401 Client Error") from GatedRepoError()

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(dawa.DawaError, match=r"is gated.* hf auth login"):
        dawa.load_defense("hf:some/model")


def test_a_torchvision_name(tmp_path, photo, monkeypatch):
    """Its weights are found in torch's cache, as after a download."""
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    model = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    defense = dawa.load_defense("torchvision:squeezenet1_1")
    expected = model(weights.transforms()(Image.open(photo))[None])[0]
    torch.testing.assert_close(logits_on(photo, defense), expected)
    assert defense.class_names[0] == "tench"


def test_imagenets_folders_find_timms_classes(tmp_path):
    timm_folder(tmp_path / "model", 1000, None)
    for wordnet_id in ("n01440764", "n03126707"):  # The second is one of two called crane.
        (tmp_path / "val" / wordnet_id).mkdir(parents=True)
        Image.fromarray(np.zeros((9, 9), np.uint8)).save(tmp_path / "val" / wordnet_id / "1.png")
    defense = dawa.load_defense(tmp_path / "model")
    data = dawa.load_dataset(
        tmp_path / "val", class_names=defense.class_names, shape=defense.input_shape
    )
    assert data.labels.tolist() == [0, 517]


@pytest.mark.parametrize("subset", ["imagenet-12k", "imagenet-21k-goog"])
def test_imagenets_folders_find_their_classes_among_thousands_by_id(subset):
    info = timm.data.ImageNetInfo(subset)
    names, ids = info.label_descriptions(), info.label_names()
    in_a_file = parse_classes(
        "\n".join(f"{i} {n}" for i, n in zip(ids[1:], names[1:], strict=True))
    )
    for wordnet_id in ("n02096177", "n02012849", "n03126707"):  # The cairn terrier, and two cranes.
        assert ids[dawa.find_label(wordnet_id, names)] == wordnet_id
        assert ids[dawa.find_label(wordnet_id, in_a_file) + 1] == wordnet_id
        with pytest.raises(dawa.DawaError, match="WordNet id of each output"):
            dawa.find_label(wordnet_id, names[::-1])


def test_unnamed_outputs_are_not_guessed(tmp_path):
    timm_folder(tmp_path, 6, None)
    with pytest.raises(dawa.DawaError, match="--classes"):
        dawa.load_defense(tmp_path)
    assert dawa.load_defense(tmp_path, classes=PETS).has_dummies


def test_a_crop_that_cannot_be_copied_is_told(tmp_path):
    timm_folder(tmp_path, crop_mode="border")
    with pytest.warns(dawa.DawaWarning, match="cannot be copied"):
        dawa.load_defense(tmp_path)


def test_a_backbone_never_gets_a_random_head(tmp_path):
    vit_folder(tmp_path, transformers.ViTImageProcessorPil(), transformers.ViTModel)
    with pytest.raises(dawa.DawaError, match="not an image classifier"):
        dawa.load_defense(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(dawa.DawaError, match="no weights for classifier"):
        dawa.load_defense(tmp_path)


def test_a_models_own_code_is_neither_run_nor_passed_over(tmp_path):
    vit_folder(tmp_path, transformers.ViTImageProcessorPil())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModelForImageClassification": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(dawa.DawaError, match="code of its own"):
        dawa.load_defense(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("resnet18.a1_in1k", "Did you mean timm:resnet18.a1_in1k?"),
        ("timm/resnet18.a1_in1k", "Did you mean timm:resnet18.a1_in1k?"),
        ("microsoft/resnet-50", "Did you mean hf:microsoft/resnet-50?"),
        ("google/mobilenet_v2_1.0_224", "Did you mean hf:google/mobilenet_v2_1.0_224?"),
        ("https://huggingface.co/microsoft/resnet-50", "Did you mean hf:microsoft/resnet-50?"),
        ("resnet50", "Did you mean torchvision:resnet50 or timm:resnet50?"),
        ("vit_b_16", "Did you mean torchvision:vit_b_16?"),
        ("cifar10/pgd", "The nearest are: cifar10/pgd-at"),
        ("saved/resnet50.pt", "There is no file"),
        ("timm:resnet18.a1", "The nearest are: resnet18.a1_in1k"),
        ("torchvision:resnet-50", "The nearest are: resnet50"),
        ("torchvision:resnet18.v3", "resnet18.IMAGENET1K_V1"),
    ],
)
def test_a_near_miss_gets_the_right_suggestion(typed, told):
    with pytest.raises(dawa.DawaError) as caught:
        dawa.load_defense(typed)
    assert told in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(dawa.DawaError, match=r'needs timm.*pip install "\.\[timm\]"'):
        dawa.load_defense("timm:resnet18.a1_in1k")


def test_a_pages_command_keeps_the_whole_id():
    source = "hf:microsoft/resnet-50"
    assert DefenseRef(source, source).options["defense"] == source
