"""The self-describing file that a confirmed checkpoint is saved as."""

import hashlib
import json
from pathlib import Path

import safetensors.torch
import torch

from dawa_core.core.layout import Layout
from dawa_core.models.checkpoints.architecture import Variant
from dawa_core.models.checkpoints.checkpoint import Checkpoint, recognise
from dawa_core.models.checkpoints.crops import MIDDLE
from dawa_core.models.checkpoints.detection import Detection
from dawa_core.models.checkpoints.options import Overrides
from dawa_core.models.checkpoints.reading import read_contents
from dawa_core.models.checkpoints.stated import Stated
from dawa_core.models.checkpoints.weights import Weights, checked_weights
from dawa_core.models.frameworks.files import ONNX_KEY, confirmed_onnx
from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.support.hashes import weight_hash

FORMAT_VERSION = 3
CONFIRMED_KEY = "dawa-checkpoint"
# What the network is where a header does not say. Version 1 knew no other values.
_UNSAID = {"channel_order": "rgb", "downsampling": "strided", "head": "linear", "crop": MIDDLE}
_UNCHECKED = (
    "Its checksum does not match. That of an older file can depend on the machine that wrote it, "
    "so it is opened all the same: check its clean accuracy."
)


def save_confirmed(out: Path, checkpoint: Checkpoint, detection: Detection) -> None:
    usual = {name: values[0] for name, values in checkpoint.architecture.choices.items()}
    variant = usual | {"crop": MIDDLE} | detection.variant
    # Copies, since safetensors refuses tensors that share memory.
    weights = {key: tensor.to("cpu", copy=True) for key, tensor in checkpoint.weights.items()}
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": detection.architecture,
        "settings": variant,
        "class_names": list(detection.class_names),
        "outputs": detection.overrides.get("outputs"),
        "weight_hash": _stored_hash(weights, variant),
    }
    write_atomically(out, safetensors.torch.save(weights, {CONFIRMED_KEY: json.dumps(header)}))


def open_confirmed(path: Path, header: str, device: torch.device) -> Checkpoint:
    name = path.name
    damaged = DawaError(f"{name} is damaged: its weights do not match its header. Copy it again.")
    try:
        fields = json.loads(header)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise DawaError(f"{name} has format version {version}. Upgrade DAWA Lab to open it.")
        weights = stored = read_contents(path)
        variant = _UNSAID | fields["settings"]
        if version < 3 and variant["crop"] == "none":
            variant["crop"] = MIDDLE  # What the word meant then.
        settings, stated = Overrides(**variant), Stated()
        stated.class_names = [str(class_name) for class_name in fields["class_names"]]
        if (outputs := fields.get("outputs")) is not None:
            stated.layout = Layout.of(outputs)
        if ONNX_KEY in weights:
            architecture = confirmed_onnx(weights, name, settings, stated, device)
        else:
            weights = checked_weights(weights, name, device)
            architecture = recognise(name, weights, settings, [], stated)
        stated.variant = settings.variant(architecture.channels)
        if settings.architecture is not None:
            stated.variant["architecture"] = architecture.name
        stated.sources = dict.fromkeys([*stated.variant, "classes"], "The file")
        checkpoint = Checkpoint(name, weights, architecture, stated, device, is_confirmed=True)
        checkpoint.shape(stated.variant)
        if version >= 3 and _stored_hash(stored, fields["settings"]) != fields["weight_hash"]:
            raise damaged
        # Before version 3 the hash was the built network's, and so of all that building derives.
        if version < 3 and weight_hash(checkpoint.network(stated.variant)) != fields["weight_hash"]:
            if settings.head != "normalized" and ONNX_KEY not in weights:
                raise damaged
            stated.notes.append(_UNCHECKED)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged from error
    return checkpoint


def _stored_hash(weights: Weights, variant: Variant) -> str:
    """Of the very bytes in the file, so that every device and library comes to the same."""
    digest = hashlib.sha256(json.dumps(variant, sort_keys=True).encode())
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key}{tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
