"""Reading the formats that can hold code. Never for a browser's input."""

import hashlib
import warnings
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch

from dawa_core.backends.exported import ExportedModule
from dawa_core.backends.intake import Intake
from dawa_core.core.conforming import FixedBatch
from dawa_core.models.frameworks.program import Format, Program, cause_of, one_input_only
from dawa_core.models.frameworks.tensorflow_files import read_keras, read_saved_model
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream


def read_program(
    path: Path, kind: Format, widths: Collection[int], device: torch.device
) -> Program:
    read: dict[Format, Callable[[Path, Collection[int]], Program]] = {
        Format.EXPORTED: partial(_exported, device=device),
        Format.TORCHSCRIPT: partial(_torchscript, device=device),
        Format.KERAS: read_keras,
        Format.SAVED_MODEL: read_saved_model,
    }
    try:
        # A stream of its own, since Keras draws initial weights before it reads the real ones.
        with warnings.catch_warnings(action="ignore"), RandomStream("build").active():
            return read[kind](path, widths)
    except DawaError:
        raise
    except Exception as error:  # Each loader fails in many ways.
        raise DawaError(
            f"{kind.value} cannot open {path.name}: {cause_of(error)}. Save the whole model "
            "again, or load it in a function and give package.module:function."
        ) from error


def _exported(path: Path, widths: Collection[int], device: torch.device) -> Program:
    from torch.export.passes import move_to_device_pass  # Slow to import, and needed only here.

    with path.open("rb") as file:
        exported = move_to_device_pass(torch.export.load(file), device)
    if len(inputs := exported.graph_signature.user_inputs) != 1:
        raise one_input_only(path.name, len(inputs))
    declared = next(node.meta["val"] for node in exported.graph.nodes if node.name == inputs[0])
    intake, largest_batch = Intake.declared(declared.shape, path.name), None
    if not intake.batch:
        limit = exported.range_constraints[declared.shape[0].node.expr].upper
        largest_batch = int(limit) if limit.is_Integer else None
    program = exported.module().requires_grad_(False)
    module = ExportedModule(program, declared.dtype, largest_batch, _file_hash(path), widths)
    parameters = sum(weight.numel() for weight in program.parameters())
    if intake.batch:
        batched = FixedBatch(module, intake.batch).vectorized(
            intake.example(2 * intake.batch).to(device)
        )
        return Program(Format.EXPORTED, batched, intake, parameters)
    return Program(Format.EXPORTED, module, intake, parameters)


def _torchscript(path: Path, widths: Collection[int], device: torch.device) -> Program:
    """It declares nothing about its input."""
    program = torch.jit.load(path, map_location=device).eval()
    weights = [weight.requires_grad_(False) for weight in program.parameters()]
    precision = weights[0].dtype if weights else torch.float32
    channels = next((weight.shape[1] for weight in weights if weight.ndim == 4), 3)
    module = ExportedModule(program, precision, None, _file_hash(path), widths)
    intake = Intake(None, 1 if channels == 1 else 3, None)
    return Program(Format.TORCHSCRIPT, module, intake, sum(weight.numel() for weight in weights))


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
