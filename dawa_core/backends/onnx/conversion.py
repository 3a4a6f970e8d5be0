"""An ONNX graph, run node by node in torch. No code is generated from anything in the file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dawa_core.backends.onnx.graph import Graph, with_its_values
from dawa_core.backends.onnx.operations import OPERATIONS, operation_of
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.extras import import_extra


class ConversionError(RuntimeError):
    def __init__(self, operation: str, fault: str) -> None:
        super().__init__(f"The ONNX operation {operation[:60]} {fault}.")


class Node(NamedTuple):
    operation: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Conversion(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.source, self.output = graph.source.name, graph.output
        self.opset = graph.opset
        self.had_half_precision = False
        self.nodes: list[Node] = []
        needed = {self.output}
        for node in reversed(graph.model.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                self.nodes.insert(0, self._node(node, graph.folder))
        # Shapes and indices stay on the CPU, where reading them does not stall a GPU.
        self.indices: dict[str, Tensor] = {}
        self.buffer_of: dict[str, str] = {}
        for number, stored in enumerate(graph.model.graph.initializer):
            if stored.name not in needed:
                continue
            if (tensor := self._tensor(stored, graph.folder)).dtype == torch.int64:
                self.indices[stored.name] = tensor
            else:
                self.buffer_of[stored.name] = f"constant{number}"
                self.register_buffer(f"constant{number}", tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.values(images, keep=False)[self.output]

    def values(self, images: Tensor, keep: bool = True) -> dict[str, Any]:
        """What each node gives. Without `keep`, each value is dropped after its last use."""
        values = {name: getattr(self, buffer) for name, buffer in self.buffer_of.items()}
        values |= {**self.indices, self.source: images}
        last_use = {name: node for node in self.nodes for name in node.inputs}
        for node in self.nodes:
            try:
                inputs = [values[name] if name else None for name in node.inputs]
                results = operation_of(node.operation, self.opset)(*inputs, **node.attributes)
                results = [results] if isinstance(results, Tensor) else results
                for name, result in zip(node.outputs, results, strict=False):
                    values[name] = (
                        result if result.dtype == torch.int64 else result.to(images.device)
                    )
            except Exception as error:  # An unusual form of an operation fails in any way.
                if is_out_of_memory(error):
                    raise
                raise ConversionError(node.operation, "has a form with no conversion") from error
            for name in () if keep else node.inputs:
                if last_use[name] is node:
                    values.pop(name, None)
        return values

    def _node(self, node: Any, folder: Path | None) -> Node:
        operation = f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").removeprefix(".")
        if operation not in OPERATIONS:
            raise ConversionError(operation, "has no conversion to torch")
        onnx, attributes = import_extra("onnx", "onnx"), {}
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if isinstance(value, onnx.TensorProto):
                value = self._tensor(value, folder)
            attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
        if operation == "Split":
            attributes["num_outputs"] = len(node.output)
        return Node(operation, list(node.input), list(node.output), attributes)

    def _tensor(self, stored: Any, folder: Path | None) -> Tensor:
        whole = with_its_values(stored, folder)
        array = import_extra("onnx", "onnx").numpy_helper.to_array(whole)
        self.had_half_precision |= "float16" in array.dtype.name
        kind = np.bool_ if array.dtype == bool else np.int64 if array.dtype.kind in "iu" else None
        return torch.from_numpy(array.astype(kind or np.float32))
