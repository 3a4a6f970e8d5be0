"""The ONNX back end: ONNX Runtime's logits, with the gradient of a checked conversion."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dawa_core.backends.foreign import Array, ForeignModule, is_converting
from dawa_core.backends.intake import Intake
from dawa_core.backends.onnx.conversion import Conversion, ConversionError
from dawa_core.backends.onnx.graph import Graph
from dawa_core.backends.onnx.operations import STEPS
from dawa_core.core.conforming import FixedBatch, agree
from dawa_core.support.devices import CPU
from dawa_core.support.extras import import_extra
from dawa_core.support.hashes import seeded_generator

# Float32 rounding through a deep network stays under 1e-5; a misread operation is far above 1e-3.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 2e-2
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"
_CUDA = "CUDAExecutionProvider"
# True float32, the same algorithms in every run, and no more memory than is needed.
_CUDA_OPTIONS: dict[str, object] = {
    "use_tf32": 0,
    "cudnn_conv_algo_search": "HEURISTIC",
    "arena_extend_strategy": "kSameAsRequested",
}
_ON_THE_CPU = (
    "ONNX Runtime cannot use this GPU, so the model's answers come from the CPU, which is slow. "
    "For CUDA, install onnxruntime-gpu in the place of onnxruntime."
)


class OnnxRuntime(ForeignModule):
    """Only ever asked for logits."""

    weight_hash = None  # The OnnxModule around it has its file's.

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__()
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads that spin would take the cores from torch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if graph.folder is not None:
            options.add_session_config_entry(_FOLDER_OF_WEIGHTS, str(graph.folder.resolve()))
        options.log_severity_level = 4  # Errors are raised as well.
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and _CUDA in runtime.get_available_providers():
            providers.insert(0, (_CUDA, _CUDA_OPTIONS | {"device_id": device.index or 0}))
        self.session = runtime.InferenceSession(graph.model.SerializeToString(), options, providers)
        number = graph.source.type.tensor_type.elem_type
        self.precision = import_extra("onnx", "onnx").helper.tensor_dtype_to_np_dtype(number)
        self.source, self.output = graph.source.name, graph.output

    def answer(self, images: Array) -> Any:
        return self.run(images, [self.output])[0]

    def run(self, images: Array, outputs: list[str]) -> list[Any]:
        return self.session.run(outputs, {self.source: images.astype(self.precision, copy=False)})


class OnnxModule(nn.Module):
    """The logits are always ONNX Runtime's, so the conversion can never decide a verdict."""

    def __init__(self, graph: Graph, intake: Intake, device: torch.device, file_hash: str) -> None:
        super().__init__()
        self.weight_hash = file_hash
        runtime = OnnxRuntime(graph, device)
        is_left_behind = device.type == "cuda" and _CUDA not in runtime.session.get_providers()
        self.notes = (_ON_THE_CPU,) if is_left_behind else ()
        self.runtime = FixedBatch(runtime, intake.batch) if intake.batch else runtime
        self.conversion: nn.Module | None = None
        self.watched: nn.Module | None = None
        self.no_gradient: str | None = None
        try:
            conversion, self.no_gradient = _checked_conversion(graph, runtime, intake)
        except ConversionError as error:
            self.no_gradient = str(error)
            return
        self.watched = FixedBatch(conversion, intake.batch) if intake.batch else conversion
        if self.no_gradient:
            return
        self.conversion = conversion
        if intake.batch:
            self.conversion = FixedBatch(conversion, intake.batch).vectorized(
                intake.example(2 * intake.batch)
            )

    def forward(self, images: Tensor) -> Tensor:
        if self.watched is not None and is_converting():
            return self.watched(images)
        logits = self.runtime(images.detach())
        if self.conversion is None or not (images.requires_grad and torch.is_grad_enabled()):
            return logits
        converted = self.conversion(images)
        return logits + (converted - converted.detach())


def _checked_conversion(
    graph: Graph, runtime: OnnxRuntime, intake: Intake
) -> tuple[Conversion, str | None]:
    """With the reason why it has no gradient, if it has none."""
    conversion = Conversion(graph)
    tolerance = _HALF_PRECISION_TOLERANCE if conversion.had_half_precision else _TOLERANCE
    noise, flows = intake.example(intake.batch or 2), False
    # Whether the model takes raw, normalised or 0..255 input is not known yet.
    for probe in (noise, 4 * noise - 2, 255 * noise):
        expected = runtime(probe)
        with torch.enable_grad():
            found = conversion(probe := probe.clone().requires_grad_())
            if not agree(found, expected, tolerance):
                blamed = _first_to_differ(graph, conversion, probe.detach(), tolerance)
                raise ConversionError(blamed, "converts to torch with another result")
            mix = torch.randn(found.shape, generator=seeded_generator("mix"))
            with suppress(RuntimeError):  # A cast to integers cuts the graph.
                flows |= bool(torch.autograd.grad(found, probe, mix)[0].any())
    steps = [node.operation for node in conversion.nodes if node.operation in STEPS]
    if steps and not flows:
        return conversion, str(ConversionError(min(steps, key=STEPS.index), "has no gradient"))
    return conversion, None


def _first_to_differ(graph: Graph, conversion: Conversion, probe: Tensor, tolerance: float) -> str:
    opened = type(graph.model)()
    opened.CopyFrom(graph.model)
    names = [node.outputs[0] for node in conversion.nodes]
    del opened.graph.output[:]
    for name in names:
        opened.graph.output.add(name=name)
    expected = OnnxRuntime(replace(graph, model=opened), CPU).run(probe.numpy(), names)
    found = conversion.values(probe)
    for node, value in zip(conversion.nodes, expected, strict=True):
        if not agree(found[node.outputs[0]], torch.tensor(np.asarray(value)), tolerance):
            return node.operation
    return conversion.nodes[-1].operation
