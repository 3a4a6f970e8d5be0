"""Asking timm, transformers and torchvision for one of their models. No remote code is run."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dawa_core.core.preprocessing import Preprocessing
from dawa_core.data.labels import class_names_in, nearest_names
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra


@dataclass(frozen=True)
class Fetched:
    """A model as its library gives it."""

    model: nn.Module
    class_names: list[str] | None
    transform: Callable[[Image.Image], Tensor]
    """The library's own way from a picture to the model's input. It has no gradient."""
    preprocessings: list[Preprocessing]
    """What the transform's resize and crop may be."""
    channels: int = 3
    as_trained: "Fetched | None" = None
    """With the size and crop of its training, where it is evaluated with others."""


def from_timm(name: str) -> Fetched:
    """By its name in timm, or by the id of a repository that timm wrote."""
    timm = import_extra("timm", "timm")
    name = re.sub("^hf[-_]hub:", "", name).removeprefix("timm/")
    if "/" in name:
        return _from_timm(f"hf-hub:{name}")
    offered = timm.list_pretrained()
    if not any(name in (each, each.partition(".")[0]) for each in offered):
        raise _unknown("timm", name, offered)
    return _from_timm(name)


def from_hugging_face(name: str) -> Fetched:
    """By a repository's id or a folder's path. Either may hold a model of timm's."""
    is_folder = Path(name).is_dir()
    if is_folder:
        config = Path(name, "config.json")
    else:
        config = Path(import_extra("huggingface_hub", "hf").hf_hub_download(name, "config.json"))
    fields = json.loads(config.read_bytes())
    if "architecture" in fields and "model_type" not in fields:
        return _from_timm(f"local-dir:{name}" if is_folder else f"hf-hub:{name}")
    return _from_transformers(name, fields)


def from_torchvision(name: str) -> Fetched:
    from torchvision import models  # Slow to import, and needed only here.

    architecture, _, version = name.partition(".")
    if (architecture := architecture.lower()) not in (offered := models.list_models(models)):
        raise _unknown("torchvision", architecture, offered)
    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise _unknown("torchvision", name, [f"{architecture}.{each}" for each in versions])
    transform = weights.transforms()
    preprocessing = Preprocessing(transform.resize_size[0], transform.interpolation.value)
    model = models.get_model(architecture, weights=weights)
    return Fetched(model, weights.meta["categories"], transform, [preprocessing])


def _from_timm(name: str) -> Fetched:
    timm = import_extra("timm", "timm")
    model = timm.create_model(name, pretrained=True)
    if not model.num_classes:
        raise _no_classifier(name.rpartition(":")[2])
    names = model.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(model)):
        names = timm.data.ImageNetInfo(subset).label_descriptions()

    def published(use_test_size: bool) -> Fetched:
        config = timm.data.resolve_model_data_config(model, use_test_size=use_test_size)
        channels, *size = config["input_size"]
        height, width = (math.floor(side / config["crop_pct"]) for side in size)
        return Fetched(
            model,
            class_names_in(names) if names else None,
            timm.data.create_transform(**config),
            [Preprocessing(each, config["interpolation"]) for each in (height, (height, width))],
            channels,
        )

    tested, own = published(use_test_size=True), model.pretrained_cfg
    has_test_size = list(own.get("test_input_size") or own["input_size"]) != list(own["input_size"])
    return replace(tested, as_trained=published(use_test_size=False) if has_test_size else None)


def _from_transformers(name: str, fields: Mapping[str, Any]) -> Fetched:
    transformers = import_extra("transformers", "hf")
    if "auto_map" in fields:
        raise DawaError(
            f"{name} comes with code of its own, which is never run. If you trust it, load it "
            "in a function, and give package.module:function."
        )
    if not any("ImageClassif" in each for each in fields.get("architectures") or ["ImageClassif"]):
        raise _no_classifier(name)
    model, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name,
        trust_remote_code=False,
        attn_implementation="eager",  # A config may name a kernel that would be downloaded.
        dtype=torch.float32,
        output_loading_info=True,
    )
    if loading["missing_keys"]:  # transformers has filled them with random numbers.
        raise DawaError(
            f"{name} has no weights for {min(loading['missing_keys'])}. "
            "Give a model that was trained for image classification."
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    return Fetched(
        _LogitsOf(model),
        None if names[0] == "LABEL_0" else names,
        lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0],
        _preprocessings_of(processor),
        getattr(model.config, "num_channels", 3),
    )


def _preprocessings_of(processor: Any) -> list[Preprocessing]:
    """Each kind of processor reads the same few fields in a way of its own."""
    size = dict(getattr(processor, "size", None) or {})
    height, width = (size.get(side) or size.get("shortest_edge") for side in ("height", "width"))
    if not height or not width:
        return []
    interpolation = Image.Resampling(processor.resample).name.lower()
    shares = (1, getattr(processor, "crop_pct", None) or 224 / 256)
    return [
        Preprocessing(resize, interpolation, crop_rounds_down=rounds_down)
        for share in shares
        for resize in (int(height / share), (int(height / share), int(width / share)))
        for rounds_down in (True, False)
    ]


class _LogitsOf(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, return_dict=True).logits


def _unknown(library: str, name: str, offered: list[str]) -> DawaError:
    nearest = nearest_names(name, offered)
    return DawaError(f"{library} has no trained classifier {name!r}. The nearest are: {nearest}.")


def _no_classifier(name: str) -> DawaError:
    return DawaError(f"{name} is not an image classifier. Give one that was trained on classes.")
