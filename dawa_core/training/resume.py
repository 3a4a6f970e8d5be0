"""The checkpoint from which a killed training run goes on."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dawa_core.support.errors import DawaError
from dawa_core.support.files import write_atomically
from dawa_core.training.recipes import TrainingSettings
from dawa_core.version import __version__

FORMAT_VERSION = 2


@dataclass
class TrainingState:
    path: Path
    settings: TrainingSettings
    fingerprint: str
    """Names the command and the data, so that one run never continues another."""
    network: nn.Module
    optimizer: torch.optim.Optimizer
    history: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0

    def save(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "recipe": self.settings.resolved(),
            "fingerprint": self.fingerprint,
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
            "seconds": self.seconds,
        }
        buffer = io.BytesIO()
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, content), buffer)
        write_atomically(self.path, buffer.getvalue())

    def restore(self) -> None:
        remedy = f"choose another --out, or delete {self.path} to start again."
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise DawaError(f"The checkpoint is unreadable: {remedy}") from error
        if content["format_version"] > FORMAT_VERSION:
            raise DawaError(f"The checkpoint is from a newer DAWA Lab: upgrade, {remedy}")
        # A run that has not finished an epoch has nothing to protect.
        if not content["history"]:
            return
        if obstacle := self._obstacle(content):
            raise DawaError(f"An unfinished run {obstacle}, {remedy}")
        self.network.load_state_dict(content["network"])
        self.optimizer.load_state_dict(content["optimizer"])
        self.history, self.seconds = content["history"], content["seconds"]

    def _obstacle(self, content: dict[str, Any]) -> str | None:
        """Why going on would end in a model that neither the stored run nor this one gives."""
        if content["fingerprint"] != self.fingerprint:
            return "had other settings or data: repeat its command"
        if content["format_version"] == 1:
            # It records no recipe. Two releases wrote it, which trained alike only with `quick`.
            if self.settings.recipe == "quick":
                return None
            return (
                f"is from DAWA Lab 0.1.0, which had two {self.settings.recipe} recipes: "
                "finish it with the installation that began it"
            )
        if content["release"] != __version__:
            return f"is from DAWA Lab {content['release']}: finish it with that release"
        recipe = self.settings.resolved()
        if changed := [name for name in recipe if content["recipe"].get(name) != recipe[name]]:
            return f"had a recipe with other {', '.join(changed)}: restore that recipe"
        return None
