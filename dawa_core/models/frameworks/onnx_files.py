"""Reading an ONNX model, which may be an upload."""

import hashlib
import math
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from dawa_core.backends.intake import Intake
from dawa_core.backends.onnx.graph import Graph, with_its_values
from dawa_core.backends.onnx.runtime import OnnxModule
from dawa_core.core.conforming import logits_in
from dawa_core.models.frameworks.program import (
    Format,
    Program,
    cause_of,
    in_training_mode,
    one_input_only,
)
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra

# A message cannot hold more than 2 GB, but ONNX Runtime wants shapes and indices inside it.
_MOST_VALUES_INSIDE = 1024


def read_onnx(
    content: bytes,
    name: str,
    widths: Collection[int],
    device: torch.device,
    folder: Path | None = None,
) -> Program:
    """Only with its `folder` may a model keep its weights in other files, which lie there."""
    onnx = import_extra("onnx", "onnx")
    try:
        model = onnx.load_model_from_string(content)
    except import_extra("google.protobuf.message", "onnx").DecodeError as error:
        raise DawaError(f"{name} is cut off or damaged. Copy or download it again.") from error
    digest, outside = hashlib.sha256(content), list(filter(_names_a_file, _parts(model)))
    if outside and (
        folder is None or not all(isinstance(part, onnx.TensorProto) for part in outside)
    ):
        raise DawaError(
            f"{name} keeps its weights in another file, which an upload may not name. Export it "
            f"with external_data=False, or start the dashboard with: dawa app --defense "
            + shlex.quote(name)
        )
    try:
        for tensor in outside:
            whole = with_its_values(tensor, folder)
            digest.update(whole.raw_data)
            if math.prod(tensor.dims) <= _MOST_VALUES_INSIDE:
                tensor.CopyFrom(whole)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise DawaError(
            f"{name} keeps its weights in another file, which cannot be read: "
            f"{cause_of(error)}. Put that file beside it."
        ) from error
    try:
        if model.functions:
            model = import_extra("onnx.inliner", "onnx").inline_local_functions(model)
        return _program(model, folder, name, widths, device, digest.hexdigest())
    except DawaError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise DawaError(
            f"ONNX Runtime cannot run {name}: {cause_of(error).rpartition(' : ')[2]}. "
            "Export it again, with standard operations only."
        ) from error


def _program(
    model: Any,
    folder: Path | None,
    name: str,
    widths: Collection[int],
    device: torch.device,
    file_hash: str,
) -> Program:
    graph, types = model.graph, import_extra("onnx", "onnx").TensorProto
    # Old exporters list the weights among the inputs.
    stored = {each.name for each in graph.initializer}
    sources = [each for each in graph.input if each.name not in stored]
    if len(sources) != 1:
        raise one_input_only(name, len(sources))
    if _uses_batch_statistics(graph, sources[0].name):
        raise in_training_mode(name)
    floats = (types.FLOAT, types.FLOAT16, types.DOUBLE)
    declared = sources[0].type.tensor_type
    outputs = {
        each.name: SimpleNamespace(name=each.name, shape=_lengths(each) or [0, 0], dtype="float")
        for each in graph.output
        if each.type.tensor_type.elem_type in floats
    }
    if declared.elem_type not in floats or not outputs:
        raise DawaError(
            f"{name} takes or gives whole numbers. Export it from float images to logits."
        )
    intake = Intake.declared(_lengths(sources[0]) or [0] * 4, name)
    used = Graph(model, folder, sources[0], logits_in(outputs, widths).name)
    module = OnnxModule(used, intake, device, file_hash)
    weights = (each for each in graph.initializer if each.data_type != types.INT64)
    parameters = sum(math.prod(each.dims) for each in weights)
    return Program(Format.ONNX, module, intake, parameters, module.notes)


def _lengths(declared: Any) -> list[int]:
    """With 0 for one that is left open."""
    return [each.dim_value for each in declared.type.tensor_type.shape.dim]


def _parts(message: Any) -> Iterator[Any]:
    """Every message within, since a tensor can sit in a subgraph, a function or an attribute."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # A list of them.
            for each in value:
                yield from _parts(each)
        elif message.HasField(field.name):
            yield from _parts(value)


def _names_a_file(part: Any) -> bool:
    is_external = getattr(part, "data_location", 0) or getattr(part, "external_data", ())
    return bool(is_external) or getattr(part, "op_type", "") == "EPContext"


def _uses_batch_statistics(graph: Any, source: str) -> bool:
    """Of the images: some networks standardise their weights with the same operation."""
    from_images = {source}
    for node in graph.node:
        if from_images.intersection(node.input):
            from_images.update(node.output)
            # In training mode it also gives the statistics.
            if node.op_type == "BatchNormalization" and len(node.output) > 1:
                return True
    return False
