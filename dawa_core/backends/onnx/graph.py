"""An ONNX model, with the input and the output that are used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dawa_core.support.extras import import_extra


@dataclass(frozen=True)
class Graph:
    model: Any
    folder: Path | None
    """Where the files lie that hold its larger tensors, if it has such."""
    source: Any
    output: str

    @property
    def opset(self) -> int:
        standard = (each for each in self.model.opset_import if each.domain in ("", "ai.onnx"))
        return max(each.version for each in standard)


def with_its_values(tensor: Any, folder: Path | None) -> Any:
    """A copy that holds them itself, if the tensor keeps them in a file."""
    helper = import_extra("onnx.external_data_helper", "onnx")
    if not helper.uses_external_data(tensor):
        return tensor
    whole = type(tensor)()
    whole.CopyFrom(tensor)
    helper.load_external_data_for_tensor(whole, str(folder))
    whole.ClearField("data_location")
    whole.ClearField("external_data")
    return whole
