"""The defense file: safetensors weights, with the model card in the header."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from dawa_core.core.layout import Layout
from dawa_core.models.architectures import build_network
from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.support.hashes import weight_hash

FORMAT_VERSION = 3
MAX_FILE_BYTES = 2 * 1024**3
HEADER_KEY = "dawa"


@dataclass(frozen=True)
class Card:
    """What a trained defense is, and how it was made."""

    method: str
    architecture: str
    class_names: list[str]
    input_shape: list[int]
    outputs: list[int | None]
    """The class that each output means, or None for a reject."""
    data: str
    data_hash: str
    training_images: int
    commands: list[str]
    """Those that made it. Empty if `dawa train` did not, and its notes then say what did."""
    seed: int
    training_seconds: float
    trained_on: str
    history: list[dict[str, float]]
    weight_hash: str
    """Of the float32 network, even where the file holds float16."""
    notes: dict[str, str] = field(default_factory=dict)
    """What else there is to say on its making, each under a title. Version 2 had none."""

    @property
    def layout(self) -> Layout:
        return Layout.of(self.outputs)


def save_network(path: Path, network: nn.Module, card: Card) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    header = json.dumps({"format_version": FORMAT_VERSION, **asdict(card)})
    write_atomically(path, safetensors.torch.save(weights, {HEADER_KEY: header}))


def read_card(path: Path) -> Card:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DawaError(f"{path.name} is over the limit of 2 GiB.")
        with safetensors.safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[HEADER_KEY])
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise DawaError(
                f"{path.name} has format version {version}. Upgrade DAWA Lab to open it."
            )
        return Card(**(_from_version_1(fields) if version == 1 else fields))
    except OSError as error:
        raise DawaError(f"Cannot read {path}: it is not a readable file.") from error
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise DawaError(
            f"{path.name} is not a whole file from `dawa train`. "
            "For other weights, build the module and pass it to dawa_core.Defense."
        ) from error


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 said only whether each class had a dummy."""
    make_layout = Layout.with_dummies if fields.pop("dummy_classes") else Layout.plain
    return {**fields, "outputs": list(make_layout(len(fields["class_names"])).outputs)}


def load_network(path: Path) -> tuple[nn.Sequential, Card]:
    """The file's network, on the CPU, frozen and in eval mode."""
    card = read_card(path)
    damaged = DawaError(
        f"{path.name} is damaged: its weights do not match its card. Copy it again."
    )
    with torch.inference_mode(False):
        # On the meta device, initialisation draws nothing from the caller's random state.
        with torch.device("meta"):
            network = build_network(card.architecture, card.input_shape[0], len(card.outputs))
        stored = safetensors.torch.load(path.read_bytes())
        widened = {name: t.float() for name, t in stored.items() if t.dtype == torch.float16}
        try:
            network.load_state_dict(stored | widened, assign=True)
        except RuntimeError as error:
            raise damaged from error
    if weight_hash(network) != card.weight_hash:
        raise damaged
    return network.eval().requires_grad_(False), card
